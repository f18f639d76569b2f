"""Raw data in any form, as what Keras's training loop takes: encoded arrays or batches."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from kprep.columns import Column
from kprep.columns.features import take_rows
from kprep.columns.sources import is_table_source, row_count, table_batches
from kprep.model.batching import Batch, as_dataset, as_tensor, prefetched, sliced
from kprep.model.preprocess import Preprocess
from kprep.model.targets import class_weights, read_targets
from kprep.shims import from_column
from kprep.shims.batches import is_py_dataset, is_stream
from kprep.shims.numpy import known_values

# Marks input that has been through `Preprocess`.
ENCODED = "kprep_encoded"
# Data in memory is encoded once if the result is no larger than this, else chunk by chunk.
MOST_BYTES_AT_ONCE = 2**29
_CHUNK_BYTES = 2**24
_SAMPLE_ROWS = 256


@dataclass
class Rows:
    """Raw data in memory, with its labels and weights."""

    columns: list[Column]
    y: Any
    weights: Any

    def __len__(self) -> int:
        return self.columns[0].shape[0] or 0

    def take(self, rows: np.ndarray) -> "Rows":
        targets = keras.tree.map_structure(
            lambda a: None if a is None else a[rows], (self.y, self.weights)
        )
        return Rows([take_rows(column, rows) for column in self.columns], *targets)


@dataclass
class Feed:
    """Makes the `x`, `y` and related arguments of `fit`, `evaluate` and `predict`."""

    preprocess: Preprocess
    batch_size: int | None = None
    shuffle: bool = False
    class_weight: Any = None

    def rows(self, x: Any, y: Any = None, weights: Any = None) -> Rows:
        owner = self.preprocess.owner
        columns = [_sliceable(column) for column in self.preprocess.read(x)]
        count = columns[0].shape[0] or 0
        y = read_targets(y, x, count, f"{owner}, y,")
        weights = read_targets(weights, x, count, f"{owner}, sample_weight,")
        return self.weighted(Rows(columns, y, weights))

    def weighted(self, rows: Rows) -> Rows:
        if self.class_weight is None:
            return rows
        return Rows(rows.columns, rows.y, class_weights(rows.y, self.class_weight, rows.weights))

    def arguments(self, x: Any, y: Any = None, weights: Any = None) -> dict[str, Any]:
        if isinstance(x, Rows):
            return self._in_memory(x)
        if not is_streamed(x):
            return self._in_memory(self.rows(x, y, weights))
        if not all(target is None or isinstance(target, str) for target in (y, weights)):
            raise ValueError(
                f"{self.preprocess.owner} got y or sample_weight beside a stream of batches. Put "
                "them in the batches, as (x, y) or (x, y, sample_weight), or name their column."
            )
        if isinstance(x, tf.data.Dataset) and self._can_map(y, weights):
            return {"x": x.map(self._in_graph, tf.data.AUTOTUNE).prefetch(2)}
        elements, count = self._elements(x, y, weights)

        def batches() -> Iterator[Batch]:
            for element in elements():
                raw, labels, given = _unpacked(element)
                yield self.batch(self.rows(raw, y or labels, weights or given))

        if isinstance(x, Iterator):
            return {"x": (self._packed(batch, as_tensor) for batch in prefetched(batches))}
        return {"x": self._dataset(batches, count)}

    def batch(self, rows: Rows) -> Batch:
        return Batch(self.preprocess.encode(rows.columns), rows.y, rows.weights)

    def one_batch(self, x: Any, y: Any = None, weights: Any = None) -> tuple[Any, ...]:
        return self._packed(self.batch(self.rows(x, y, weights)), as_tensor)

    @staticmethod
    def _packed(batch: Batch, convert: Callable[[Column], Any]) -> tuple[Any, ...]:
        x = {ENCODED: tuple(map(convert, batch.columns))}
        if batch.weights is not None:
            return x, batch.y, batch.weights
        return (x,) if batch.y is None else (x, batch.y)

    def _dataset(self, batches: Callable[[], Iterator[Batch]], count: int | None) -> Any:
        shapes = [value.shape for value in self.preprocess.outputs.values()]
        return as_dataset(batches, self._packed, shapes, count, self.preprocess.owner)

    def _in_memory(self, rows: Rows) -> dict[str, Any]:
        count, size = len(rows), self.batch_size or 32
        if not count:
            raise ValueError(f"{self.preprocess.owner} got no rows. Pass data that has some.")
        sample = np.linspace(0, count - 1, min(count, _SAMPLE_ROWS)).astype(np.int64)
        probe = self.batch(rows if count <= _SAMPLE_ROWS else rows.take(sample))
        row_bytes = max(1, sum(map(_bytes_of, probe.columns)) // len(sample))
        if all(c.is_dense for c in probe.columns) and count * row_bytes <= MOST_BYTES_AT_ONCE:
            whole = probe if count <= _SAMPLE_ROWS else self.batch(rows)
            x, *targets = self._packed(whole, as_tensor)
            named = dict(zip(("y", "sample_weight"), targets, strict=False))
            return {"x": x, **named, "batch_size": size}

        chunk = size * max(1, _CHUNK_BYTES // (row_bytes * size))
        seeds = _seeds()

        def batches() -> Iterator[Batch]:
            order = (
                np.random.default_rng(next(seeds)).permutation(count)
                if self.shuffle
                else np.arange(count)
            )
            for start in range(0, count, chunk):
                yield from sliced(self.batch(rows.take(order[start : start + chunk])), size)

        return {"x": self._dataset(batches, math.ceil(count / size))}

    def _can_map(self, y: Any, weights: Any) -> bool:
        """Keras makes tf.data's sparse tensors dense for torch, and recompiles for each on jax."""
        is_sparse = any(value.sparse for value in self.preprocess.outputs.values())
        is_native = keras.backend.backend() == "tensorflow"
        return (is_native or not is_sparse) and y is weights is self.class_weight is None

    @tf.autograph.experimental.do_not_convert
    def _in_graph(self, *element: Any) -> Any:
        x, y, weights = _unpacked(element)
        batch = Batch(self.preprocess.encode(self.preprocess.read(x)), y, weights)
        return self._packed(batch, lambda column: from_column(column, "tensorflow"))

    def _elements(self, x: Any, y: Any, weights: Any) -> tuple[Callable[[], Any], int | None]:
        """A function that starts a pass over a stream, and the number of its batches."""
        if is_table_source(x):
            size, seeds, count = self.batch_size or 32, _seeds(), row_count(x)
            wanted = [spec.name for spec in self.preprocess.specs] + [n for n in (y, weights) if n]
            names = list(dict.fromkeys(wanted)) if self.preprocess.is_named else None
            return (
                lambda: table_batches(x, size, names, self.shuffle, next(seeds)),
                None if count is None else math.ceil(count / size),
            )
        if is_py_dataset(x):
            seeds = _seeds()
            return lambda: _epoch_of(x, next(seeds) if self.shuffle else None), x.num_batches
        if isinstance(x, tf.data.Dataset):
            return lambda: x, int(x.cardinality()) if x.cardinality() >= 0 else None
        try:
            return lambda: x, len(x)
        except TypeError:
            return lambda: x, None


def is_streamed(x: Any) -> bool:
    return isinstance(x, tf.data.Dataset) or is_table_source(x) or is_stream(x)


def first_batch(x: Any) -> tuple[Any, Any]:
    """The raw input of the first batch, and `x` as it was before that was read."""
    if not is_streamed(x):
        return x, x
    if is_table_source(x):
        return next(table_batches(x, 1)), x
    first = x[0] if is_py_dataset(x) else next(iter(x))
    return _unpacked(first)[0], itertools.chain([first], x) if isinstance(x, Iterator) else x


def _unpacked(element: Any) -> tuple[Any, Any, Any]:
    """As in Keras, a tuple is `(x, y, sample_weight)`. So is the list that a DataLoader makes."""
    if not isinstance(element, tuple | list) or not 1 <= len(element) <= 3:
        return element, None, None
    first, last = element[0], element[-1]
    if isinstance(element, list):
        is_rows = not (isinstance(last, Mapping) or len(getattr(last, "shape", ())) > 0)
        is_records = (
            isinstance(first, Mapping) and isinstance(last, Mapping) and first.keys() & last
        )
        if is_rows or (is_records and len(element) > 1):
            return element, None, None
    x, y, weights = (*element, None, None)[:3]
    return x, y, weights


def _epoch_of(dataset: Any, seed: int | None) -> Iterator[Any]:
    count = dataset.num_batches
    order: Any = itertools.count() if count is None else range(count)
    if seed is not None and count is not None:
        order = np.random.default_rng(seed).permutation(count).tolist()
    dataset.on_epoch_begin()
    yield from map(dataset.__getitem__, order)
    dataset.on_epoch_end()


def _seeds() -> Iterator[int]:
    """A seed for each pass, which `keras.utils.set_random_seed` fixes."""
    return itertools.count(int(np.random.randint(2**31)))


def _sliceable(column: Column) -> Column:
    is_tensor = isinstance(column.values, tf.Tensor)
    return column.with_values(known_values(column.values), column.missing) if is_tensor else column


def _bytes_of(column: Column) -> int:
    return int(column.values.nbytes + (0 if column.indices is None else column.indices.nbytes))
