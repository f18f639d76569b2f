"""Gives `fit` target encodings in which no row's own label has a part.

They join a batch as columns after the model's inputs, so they stay with their rows however those
are shuffled or cut, and `Preprocess.encode` uses them in place of the layers' own results.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import keras
import numpy as np

from kprep.columns import Column
from kprep.columns.features import named_columns
from kprep.layers.core import cross_fitting
from kprep.layers.core.cross_fitting import Rows, cross_fitted_within
from kprep.model.batching import Batch
from kprep.model.preprocess import Preprocess
from kprep.model.recording import LayerCall, Placeholder
from kprep.stats.label_sums import RunningSums

# With fewer than one in so many of the rows that adapt saw, training sees far noisier encodings.
_FEW_ROWS = 5
# A stream's labels are compared with those that adapt saw once it has given this many.
_TELLING_ROWS = 2000

Start = Callable[[], Iterable[Batch]]
Encode = Callable[[Rows], np.ndarray]


class AsAdapted:
    """Leaves rows as they are, for the layers to encode by what `adapt` learned.

    Attributes:
        needs_host: Whether rows have to pass through Python, and cannot be mapped in tf.data.
    """

    needs_host = False

    def column_names(self, present: Callable[[], Sequence[str]]) -> list[str]:
        """The columns to read from a table source, beside the inputs and the targets."""
        return []

    def in_memory(self, rows: Batch, cut: int | None = None) -> Batch:
        """The rows from `cut` on are held out."""
        return rows

    def on_stream(self, start: Start, restarts: bool, may_repeat: bool) -> Start:
        """What starts a pass over the batches that `start` gives.

        Args:
            restarts: Whether `start` can be called again.
            may_repeat: Whether the pass may be endless, and give its rows again and again.
        """
        return start


def fitters_for(preprocess: Preprocess, is_validated: bool) -> tuple[AsAdapted, AsAdapted]:
    """What encodes the rows to train on in one call of `fit`, and what those to validate on."""
    if not preprocess.cross_fitted:
        return AsAdapted(), AsAdapted()
    held_out = _HeldOut(preprocess)
    return _Training(preprocess, held_out if is_validated else None), held_out


class _Fitter(AsAdapted):
    needs_host = True

    def __init__(self, preprocess: Preprocess) -> None:
        self._preprocess = preprocess
        self._layers = preprocess.cross_fitted
        self._steps = _leading_to_encoders(preprocess.steps)

    def column_names(self, present: Callable[[], Sequence[str]]) -> list[str]:
        return [layer.time for layer in self._layers if layer.time is not None]

    def _met(self, batch: Batch) -> list[Rows]:
        met = cross_fitting.rows_met(
            lambda executor: self._preprocess.run_steps(self._steps, batch.columns, executor)
        )
        cross_fitting.add_times(met, self._table(batch))
        return met

    def _table(self, batch: Batch) -> Mapping[str, object]:
        return named_columns(batch.given[0], self._preprocess.owner) or {}

    def _with(self, batch: Batch, encodings: Iterable[np.ndarray]) -> Batch:
        added = [Column(values, self._preprocess.owner) for values in encodings]
        return Batch([*batch.columns, *added], batch.y, batch.weights)


class _HeldOut(_Fitter):
    """Encodes rows by the labels of the training rows alone, once it has been given those."""

    encoders: list[Encode] | None = None

    def in_memory(self, rows: Batch, cut: int | None = None) -> Batch:
        if self.encoders is None:
            return rows
        pairs = zip(self.encoders, self._met(rows), strict=True)
        return self._with(rows, (encode(own) for encode, own in pairs))

    def on_stream(self, start: Start, restarts: bool, may_repeat: bool) -> Start:
        return lambda: (self.in_memory(batch) for batch in start())


class _Training(_Fitter):
    def __init__(self, preprocess: Preprocess, held_out: _HeldOut | None) -> None:
        super().__init__(preprocess)
        self._held_out = held_out
        self._histories: dict[int, Encode] = {}
        self._warned: set[str] = set()

    def column_names(self, present: Callable[[], Sequence[str]]) -> list[str]:
        labels = {layer.label.name for layer in self._layers} & set(present())
        return [*super().column_names(present), *labels]

    def _labelled(self, batch: Batch, are_all: bool) -> list[Rows]:
        met = self._met(batch)
        cross_fitting.add_labels(met, self._table(batch), batch.given[1], are_all)
        reached = {id(rows.layer) for rows in met}
        for layer in self._layers:
            if id(layer) not in reached:
                # It is inside a `call` that kprep cannot follow.
                layer.warn_of_plain_training()
        return met

    def in_memory(self, rows: Batch, cut: int | None = None) -> Batch:
        if not len(rows):
            return rows
        met = self._labelled(rows, are_all=True)
        self._check_count(len(rows))
        cross_fitting.warn_if_rows_may_repeat(met)
        if cut is not None:
            parts = [(x[:cut].from_each_other(), x[:cut].for_other_rows()(x[cut:])) for x in met]
            return self._with(rows, map(np.concatenate, parts))
        if self._held_out is not None:
            self._held_out.encoders = [own.for_other_rows() for own in met]
        return self._with(rows, (own.from_each_other() for own in met))

    def on_stream(self, start: Start, restarts: bool, may_repeat: bool) -> Start:
        is_timed = any(layer.time is not None for layer in self._layers)
        if restarts and not may_repeat and (is_timed or self._held_out is not None):
            self._read_ahead(start)
        return lambda: self._one_pass(start, may_repeat)

    def _one_pass(self, start: Start, may_repeat: bool) -> Iterator[Batch]:
        """A stream's rows have no identity that lasts, so each sees those before it in its pass."""
        untimed = [layer for layer in self._layers if layer.time is None]
        if may_repeat and untimed:
            self._warn(untimed[0], _REPEATS)
        running: dict[int, _Running] = {}
        count = 0
        for batch in start():
            met, encodings = self._labelled(batch, are_all=False), []
            for place, rows in enumerate(met):
                if place in self._histories:
                    encodings.append(self._histories[place](rows))
                    continue
                if place not in running:
                    running[place] = _Running(rows.layer)
                encodings.append(running[place].advance(rows))
                if running[place].has_started_over:
                    self._warn(rows.layer, _REPEATS)
            count += len(batch)
            if count - len(batch) < _TELLING_ROWS <= count:
                self._check_scale(running.values())
            yield self._with(batch, encodings)
        self._check_count(count)
        if self._held_out is not None and self._held_out.encoders is None:
            for layer in self._layers:
                if count != layer.label.rows:
                    self._warn(layer, _OTHER_ROWS.format(layer.label.rows, count))
        if count < _TELLING_ROWS:
            self._check_scale(running.values())

    def _read_ahead(self, start: Start) -> None:
        """Lets timed rows come in any order, and validation see the training labels alone."""
        gathered: list[_Gathered] = []
        for batch in start():
            met = self._labelled(batch, are_all=False)
            gathered = gathered or [_Gathered(rows.layer) for rows in met]
            for one, rows in zip(gathered, met, strict=True):
                one.add(rows)
        encoders = [one.encoder() for one in gathered]
        self._histories = {n: encoders[n] for n, one in enumerate(gathered) if one.timed}
        if self._held_out is not None and gathered:
            self._held_out.encoders = encoders

    def _check_count(self, count: int) -> None:
        for layer in self._layers:
            if 0 < count * _FEW_ROWS < layer.label.rows:
                self._warn(layer, _FEW.format(layer.label.rows, count))

    def _check_scale(self, running: Iterable["_Running"]) -> None:
        for one in running:
            if cross_fitting.is_of_another_scale(one.layer.label, one.overall):
                cross_fitting.warn_of_labels(one.layer, cross_fitting.UNLIKE)
                return

    def _warn(self, layer: keras.Layer, problem: str) -> None:
        if problem not in self._warned:
            self._warned.add(problem)
            warnings.warn(f"{layer.owner} {problem}", stacklevel=2)


_REPEATS = (
    "got a stream that may give a row twice in one pass, which then sees its own label. Pass a "
    "stream that ends after the rows that adapt saw, and let fit start it again in each epoch."
)
_OTHER_ROWS = (
    "was adapted to {:,} rows, and trains on a stream of {:,}. If adapt saw the validation rows, "
    "their labels are in their encodings, and their score is too good. Adapt it to the stream, or "
    "pass one that can start again."
)
_FEW = (
    "was adapted to {:,} rows, and is cross-fitted on only {:,}, so it trains on noisier encodings "
    "than it predicts with. If adapt did not see these rows, pass num_folds=None."
)


class _Running:
    """Encodes each row of a pass by the rows before it: earlier in time, or else in the pass."""

    def __init__(self, layer: keras.Layer) -> None:
        self.layer = layer
        self.has_started_over = False
        self.overall = np.zeros(1 + 2 * layer.label.width)
        self._start()

    def _start(self) -> None:
        self._sums, self._count = RunningSums(self.layer.index_size, len(self.overall)), 0

    def advance(self, rows: Rows) -> np.ndarray:
        if rows.sums is None or not len(rows.ids):
            return rows.as_adapted()
        if rows.times is not None:
            return self._by_time(rows, rows.sums, rows.times)
        room = self.layer.label.rows - self._count
        if len(rows.ids) > room:
            # If the stream repeats what adapt saw, this is where its rows come round again.
            first, rest = self.advance(rows[:room]), rows[room:]
            self.has_started_over = True
            self._start()
            return np.concatenate([first, self.advance(rest)])
        self.overall += rows.sums.sum(0)
        places = np.arange(self._count, self._count + len(rows.ids))
        self._count += len(rows.ids)
        return rows.encodings(*self._sums.advance(rows.ids, places, rows.sums))

    def _by_time(self, rows: Rows, sums: np.ndarray, times: np.ndarray) -> np.ndarray:
        if times.min() < self._sums.latest_time:
            raise ValueError(
                f"{self.layer.owner} got a batch with times before those of the last one, from a "
                "stream that it cannot read twice. Sort it by time, or pass a stream that ends and "
                "can start again."
            )
        self.overall += sums.sum(0)
        order = np.argsort(times, kind="stable")
        found = self._sums.advance(rows.ids[order], times[order], sums[order])
        return rows[order].encodings(*found)[np.argsort(order)]


class _Gathered:
    """A stream's labels: every row's if they have times, and else their sums by id."""

    def __init__(self, layer: keras.Layer) -> None:
        self._layer = layer
        self.timed: list[Rows] = []
        self._by_id: np.ndarray | None = None

    def add(self, rows: Rows) -> None:
        if rows.sums is None:
            return
        if rows.times is not None:
            # Copied, as the source may reuse its arrays.
            self.timed.append(rows[np.arange(len(rows.ids))])
            return
        if self._by_id is None:
            self._by_id = np.zeros((self._layer.index_size, rows.sums.shape[1]))
        np.add.at(self._by_id, rows.ids, rows.sums)

    def encoder(self) -> Encode:
        if not self.timed:
            ids = np.arange(self._layer.index_size)
            return Rows(self._layer, ids, self._by_id).for_other_rows()
        parts = zip(*((x.ids, x.sums, x.times) for x in self.timed), strict=True)
        ids, sums, times = map(np.concatenate, parts)
        return Rows(self._layer, ids, sums, times).for_other_rows()


def _leading_to_encoders(steps: Sequence[LayerCall]) -> list[LayerCall]:
    wanted: set[Placeholder] = set()
    kept: list[LayerCall] = []
    for step in reversed(steps):
        if wanted.intersection(step.writes) or cross_fitted_within(step.operation):
            wanted.update(step.reads)
            kept.append(step)
    return kept[::-1]
