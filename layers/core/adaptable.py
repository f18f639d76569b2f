"""`adapt` and saving, for the layers that learn from data."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import keras
import numpy as np
import tensorflow as tf

from kprep.columns import Column
from kprep.columns.features import take_rows
from kprep.data import file_inputs
from kprep.data.batches import Batches, VectorMeaning, batches_of
from kprep.layers.core import stored
from kprep.layers.core.base import PreprocessingLayer
from kprep.shims import to_column
from kprep.stats.state import State

_QUIET_SECONDS = 1.0


@dataclass(frozen=True)
class _Refusal:
    source: Any
    error: Exception


class Adaptable(PreprocessingLayer):
    """Gathers a mergeable state in one pass, and only then changes the layer."""

    # Keras's numeric layers read a list of arrays as batches, and its lookups as rows.
    _lists_hold_batches = False
    _rows_a_step: int | None = 2**22
    _stored_forms: ClassVar[stored.Forms]
    _gathered: Any = None
    _refusal: _Refusal | None = None

    def _new_state(self) -> State:
        raise NotImplementedError

    def _prepare(self, state: Any) -> Callable[[], None]:
        """Checks what `state` shows, and gives a step that takes it on and cannot fail."""
        raise NotImplementedError

    def _why_fixed(self) -> str | None:
        """The argument that leaves nothing to learn, if one was given."""
        raise NotImplementedError

    def _as_rows(self, column: Column, vector: VectorMeaning) -> Column:
        return column

    def _checked_new_state(self) -> State:
        argument = self._why_fixed()
        if argument is not None:
            raise ValueError(
                f"{self.owner} was given {argument}, so there is nothing to adapt. Create it "
                "without, to learn from data."
            )
        return self._new_state()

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
        state = self._checked_new_state()
        batches = self._batches_of(data, steps)
        for batch in with_progress(batches, verbose):
            state.update(self._read_batch(batch, batches.vector_of(batch)))
        self._learn_from(state)
        self.reset_state()

    def _batches_of(self, data: Any, steps: int | None) -> Batches:
        data = file_inputs.for_one_input(data, self._reads, self.owner)
        batches = batches_of(data, steps, self.owner, self._lists_hold_batches)
        step = self._rows_a_step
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

    def _read_batch(self, batch: Any, vector: VectorMeaning) -> Any:
        return self._as_rows(to_column(batch, self.owner), vector)

    def _learn_from(self, state: State) -> None:
        self._checked_step(state)()

    def _checked_step(self, state: State) -> Callable[[], None]:
        if state.seen == state.missing:
            raise ValueError(
                f"{state.owner} got {'only missing values' if state.seen else 'no data'} to adapt "
                "to. Pass data that holds values, and a generator that is not used up."
            )
        return self._prepare(state)

    def update_state(self, data: Any) -> None:
        """Gathers one batch, to be learned from by `finalize_state`."""
        batches = self._batches_of(iter([data]), None)
        batches.vector = VectorMeaning.UNSIZED
        (batch,) = batches
        # Gathered apart first, so that a bad batch adds nothing.
        state = self._checked_new_state().update(self._read_batch(batch, batches.vector_of(batch)))
        self._gathered = state if self._gathered is None else self._gathered.merge(state)

    def finalize_state(self) -> None:
        """Learns from the batches that `update_state` gathered."""
        if self._gathered is not None:
            self._learn_from(self._gathered)

    def reset_state(self) -> None:
        """Forgets the batches gathered so far, and keeps what was learned."""
        self._gathered = None

    def _state_arrays(self) -> dict[str, np.ndarray]:
        """What was learned, in `_stored_forms`, or nothing before then."""
        raise NotImplementedError

    def _load_state_arrays(self, arrays: dict[str, np.ndarray]) -> None:
        """Checks that the arrays make sense, which no checksum shows, and takes them on."""
        raise NotImplementedError

    def _load_keras_variables(self, store: Any) -> None:
        """Reads what Keras's own layer of this name saves."""

    def save_own_variables(self, store: Any) -> None:
        stored.write_arrays(store, self._state_arrays())

    def load_own_variables(self, store: Any) -> None:
        with self._loading(store, is_empty=not store.keys()):
            self._load_variables(store)

    @contextlib.contextmanager
    def _loading(self, source: Any, is_empty: bool) -> Iterator[None]:
        """Keras forgets an error if it meets the layer again, where nothing is stored for it."""
        refusal = self._refusal
        if is_empty and refusal is not None and refusal.source is source:
            raise refusal.error
        try:
            yield
        except Exception as error:
            self._refusal = _Refusal(source, error)
            raise

    def _load_variables(self, store: Any) -> None:
        arrays = stored.read_arrays(store, self._stored_forms, self.owner)
        if arrays is None:
            self._load_keras_variables(store)
        elif arrays:
            try:
                self._load_state_arrays(arrays)
            except KeyError as error:
                raise stored.of_another_kind(self.owner, arrays) from error


def with_progress(batches: Batches, verbose: Any) -> Iterator[Any]:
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
