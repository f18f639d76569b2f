"""`adapt` and saving, for the layers that learn from data."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from kprep.columns import Array, Column
from kprep.columns.features import take_rows
from kprep.columns.origin import Origin
from kprep.data import file_inputs
from kprep.data.batches import Batches, VectorMeaning, batches_of
from kprep.kernel.ops import TENSORFLOW, ops_for
from kprep.layers.core import profiles, stored
from kprep.layers.core.base import Config, PreprocessingLayer
from kprep.layers.core.labelled import check_labels_suit, split_labels
from kprep.layers.core.numbers import values_for_rule
from kprep.plan import Reads, Value
from kprep.shims import to_column
from kprep.stats.state import State
from kprep.stats.table import feed

_QUIET_SECONDS = 1.0
_LEARNED_KEY = "kprep_learned"


@dataclass(frozen=True)
class _Learned:
    """Keeps the dict from Keras, which would wrap it and look through it."""

    arrays: dict[str, np.ndarray]


@dataclass(frozen=True)
class _Refusal:
    source: object
    error: Exception


class Adaptable(PreprocessingLayer):
    """Adds `adapt` and saving to a layer, which declares `new_state` and `learn`.

    `adapt` gathers the state in one pass, and only then changes the layer.

    Attributes:
        lists_hold_batches: Whether a list of arrays is batches, as for Keras's numeric layers.
        rows_a_step: Data in memory is read so many rows at a time, or with None all at once.
        stored_forms: The dtype and rank of each learned array, to check a saved one against.
    """

    lists_hold_batches = False
    rows_a_step: int | None = 2**22
    stored_forms: ClassVar[stored.Forms | None] = None
    _learned: "_Learned | None" = None
    _profile = profiles.LayerProfile()
    _gathered: State | None = None
    _refusal: _Refusal | None = None

    def new_state(self) -> State:
        """An empty state, which is given every batch."""
        raise NotImplementedError(f"{self.owner} needs a new_state.")

    def learn(self, state: Any) -> Mapping[str, ArrayLike]:
        """Arrays of numbers by name, from the state. They are saved, and passed to the rule."""
        raise NotImplementedError(f"{self.owner} needs a learn.")

    def prepare(self, state: Any) -> Callable[[], None]:
        """Checks what `state` shows, and gives a step that takes it on and cannot fail."""
        arrays = {name: np.array(values) for name, values in self.learn(state).items()}
        if strays := [name for name, array in arrays.items() if array.dtype.kind not in "biuf"]:
            raise TypeError(f"{self.owner} learned {strays}, which are not arrays of numbers.")
        return lambda: self.restore(arrays)

    def learned_arrays(self) -> dict[str, np.ndarray]:
        """What is saved of what was learned, or nothing before then."""
        return {} if self._learned is None else self._learned.arrays

    def restore(self, arrays: dict[str, np.ndarray]) -> None:
        """Takes on `learned_arrays`. It may check that they make sense, which no checksum shows."""
        self._learned = _Learned(arrays)
        self.traced_state.refresh()

    def learned_for(self, values: Array) -> dict[str, Array]:
        if self._learned is None:
            raise ValueError(f"{self.owner} has learned nothing yet. Call adapt first.")
        arrays = {
            name: self.traced_state.array_for(values, name, lambda n=name: self.learned_arrays()[n])
            for name in self._learned.arrays
        }
        if ops_for(values) is not TENSORFLOW:
            return arrays
        # TensorFlow would cast a NumPy operand to the other's dtype, and so cut 2.5 to 2.
        return {name: tf.convert_to_tensor(array) for name, array in arrays.items()}

    def why_fixed(self) -> str | None:
        """The argument that leaves nothing to learn, if one was given."""
        return None

    def as_rows(self, column: Column, vector: VectorMeaning) -> Column:
        return column

    def checked_new_state(self) -> State:
        argument = self.why_fixed()
        if argument is not None:
            raise ValueError(
                f"{self.owner} was given {argument}, so there is nothing to adapt. Create it "
                "without, to learn from data."
            )
        state = self.new_state()
        if type(state).add is not State.add:
            state.owner, state.convert = self.owner, functools.partial(_as_read, self.reads)
        return state

    def adapt(self, data: Any, steps: int | None = None, *, verbose: int = 1) -> None:
        """Learns from `data` in one pass, in place of what was learned before.

        Missing values are skipped. If this fails, the layer stays as it was.

        Args:
            data: A list, array, tensor, or pandas, Polars or Arrow column; or batches of them
                from tf.data, grain, a `PyDataset`, a torch `DataLoader` or a generator; or files.
                Of an `(x, y)` batch, `x` is used.
            steps: The most batches to read.
            verbose: 0 for no progress bar. Otherwise one appears after a second.
        """
        state = self.checked_new_state()
        batches = self.adapt_batches(data, steps)
        for batch in with_progress(batches, verbose):
            state.update(self.read_batch(batch, batches.vector_of(batch)))
        self.learn_from(state)
        self.reset_state()

    def adapt_with_labels(self, data: Any, labels: Any, steps: int | None, verbose: int) -> None:
        """As `adapt`. `labels` are values, a column's name, or None for the batches' own."""
        state = self.checked_new_state()
        batches = self.labelled_batches(data, steps, labels if isinstance(labels, str) else None)
        check_labels_suit(data, labels, self.owner)
        for batch in with_progress(batches, verbose):
            x, own = split_labels(batch, labels, self.owner)
            feed(state, self.read_batch(x, batches.vector_of(x)), own)
        self.learn_from(state)
        self.reset_state()

    def labelled_batches(self, data: Any, steps: int | None, label: str | None) -> Batches:
        return batches_of(data, steps, self.owner, keeps_labels=True)

    def adapt_batches(self, data: Any, steps: int | None) -> Batches:
        data = file_inputs.for_one_input(data, self.reads.required_dtype, self.owner)
        batches = batches_of(data, steps, self.owner, self.lists_hold_batches)
        step = self.rows_a_step
        if step is None or not isinstance(batches.elements, list):
            return batches
        # Data in memory is cut up too, so that a long run shows its progress.
        column = to_column(batches.elements[0], self.owner)
        rows = (column.shape[0] or 0) if column.shape else 0
        if rows <= step or isinstance(column.values, tf.Tensor):
            return Batches([column], 1, VectorMeaning.COLUMN)
        starts = range(0, rows, step)
        parts = (take_rows(column, np.arange(at, min(at + step, rows))) for at in starts)
        return Batches(parts, len(starts), VectorMeaning.COLUMN)

    def read_batch(self, batch: Value, vector: VectorMeaning) -> Value:
        return self.as_rows(to_column(batch, self.owner), vector)

    def learn_from(self, state: State) -> None:
        self.checked_step(state)()
        # A space keeps the profiles of its own layers, and so does not come this way.
        self._profile = profiles.LayerProfile.of(self, state)

    def adapted_profile(self) -> profiles.Profile:
        """The figures of the data that it learned from, for a model's `check`. May be empty."""
        return self._profile.figures(self)

    def checked_step(self, state: State) -> Callable[[], None]:
        if state.seen == state.missing:
            raise ValueError(
                f"{state.owner} got {'only missing values' if state.seen else 'no data'} to adapt "
                "to. Pass data that holds values, and a generator that is not used up."
            )
        step = self.prepare(state)

        def take_on() -> None:
            step()
            self.origin, self._profile = state.origin, profiles.LayerProfile()

        return take_on

    def update_state(self, data: Any) -> None:
        """Counts in one batch of `data`. Call `finalize_state` after the last, to learn."""
        batches = self.adapt_batches(iter([data]), None)
        batches.vector = VectorMeaning.UNSIZED
        (batch,) = batches
        # Gathered apart first, so that a bad batch adds nothing.
        state = self.checked_new_state().update(self.read_batch(batch, batches.vector_of(batch)))
        self._gathered = state if self._gathered is None else self._gathered.merge(state)

    def finalize_state(self) -> None:
        """Learns from the batches that `update_state` gathered."""
        if self._gathered is not None:
            self.learn_from(self._gathered)

    def reset_state(self) -> None:
        """Forgets the batches gathered so far, and keeps what was learned."""
        self._gathered = None

    def shared_config(self) -> Config:
        config = super().shared_config()
        if self._learned is not None:
            config[_LEARNED_KEY] = stored.as_json(self._learned.arrays)
        if self.origin:
            config[stored.ORIGIN_KEY] = self.origin.to_json()
        return config

    @classmethod
    def from_checked_config(cls, config: Config) -> Self:
        shared = (_LEARNED_KEY, stored.ORIGIN_KEY)
        layer = super().from_checked_config({k: x for k, x in config.items() if k not in shared})
        if _LEARNED_KEY in config:
            layer.restore(stored.from_json(config[_LEARNED_KEY], cls.stored_forms, layer.owner))
        if stored.ORIGIN_KEY in config:
            layer.origin = Origin.from_json(config[stored.ORIGIN_KEY])
        return layer

    def load_keras_variables(self, store: stored.Store) -> None:
        """Reads what Keras's own layer of this name saves."""

    def save_own_variables(self, store: stored.Store) -> None:
        arrays = dict(self.learned_arrays())
        if self.origin:
            arrays[stored.ORIGIN_KEY] = np.frombuffer(self.origin.to_json().encode(), np.uint8)
        if figures := self.adapted_profile():
            arrays[stored.PROFILE_KEY] = np.frombuffer(stored.json_text(figures).encode(), np.uint8)
        stored.write_arrays(store, arrays)

    def load_own_variables(self, store: stored.Store) -> None:
        with self.remembering_failure(store, is_empty=not store.keys()):
            self._load_variables(store)
        self.usage.note_weights()

    @contextlib.contextmanager
    def remembering_failure(self, source: object, is_empty: bool) -> Iterator[None]:
        """Keras forgets an error if it meets the layer again, where nothing is stored for it."""
        refusal = self._refusal
        if is_empty and refusal is not None and refusal.source is source:
            raise refusal.error
        try:
            yield
        except Exception as error:
            self._refusal = _Refusal(source, error)
            raise

    def _load_variables(self, store: stored.Store) -> None:
        arrays = stored.read_arrays(store, self.stored_forms, self.owner)
        if arrays is None:
            self.load_keras_variables(store)
        elif arrays:
            text = arrays.pop(stored.ORIGIN_KEY, None)
            figures = bytes(arrays.pop(stored.PROFILE_KEY, b"{}")).decode(errors="replace")
            profile = profiles.LayerProfile.from_text(figures, self.owner)
            with stored.reading(self.owner):
                origin = Origin() if text is None else Origin.from_json(text.tobytes())
            try:
                self.restore(arrays)
            except KeyError as error:
                raise stored.of_another_kind(self.owner, arrays) from error
            self.origin, self._profile = origin, profile


def _as_read(reads: Reads, column: Column) -> Column:
    """The column as a rule would get it."""
    column, _ = reads.convert(column)
    return column.with_values(values_for_rule(reads, [column])[0], column.missing)


def with_progress(batches: Batches, verbose: int) -> Iterator[Value]:
    start, bar, done = time.monotonic(), None, 0
    for batch in batches:
        yield batch
        done += 1
        is_last = done == batches.count
        if bar is None and verbose and not is_last and time.monotonic() - start > _QUIET_SECONDS:
            bar = keras.utils.Progbar(batches.count, unit_name="batch")
        if bar is not None and not is_last:
            bar.update(done, finalize=False)
    if bar is not None:
        bar.update(done, finalize=True)
