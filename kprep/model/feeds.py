"""Raw data in any form, as what Keras's training loop takes: encoded arrays or batches."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from kprep.columns import Column
from kprep.columns.features import without_columns
from kprep.data.batches import is_loader, is_py_dataset, is_stream, length_of, parts_of
from kprep.data.file_inputs import for_model
from kprep.data.sources import check_batch_size, is_table_source, row_count, table_batches
from kprep.model.batching import Batch, Stream, prefetched
from kprep.model.preprocess import Preprocess
from kprep.model.targets import class_weights, column_names, is_only_names, read_targets
from kprep.settings import limits
from kprep.shims.numpy import known_values

# Data in memory is encoded once if the result is no larger than this, else chunk by chunk.
MOST_BYTES_AT_ONCE = 2**29
_CHUNK_BYTES = 2**24
_SAMPLE_ROWS = 256


@dataclass
class Feeder:
    """Makes the `x`, `y` and related arguments of `fit`, `evaluate` and `predict`."""

    preprocess: Preprocess
    batch_size: int | None = None
    shuffle: bool = False
    class_weight: Any = None
    passes: int = 1
    steps: int | None = None

    def arguments(
        self, x: Any, y: Any = None, weights: Any = None, unless_labelled: bool = False
    ) -> dict[str, Any]:
        """With `unless_labelled`, `y` and `weights` give way to a stream's own labels."""
        owner = self.preprocess.owner
        x = for_model(x, self.preprocess, column_names((y, weights)))
        if not is_stream(x):
            return self.in_memory(self.rows(x, y, weights))
        if not all(target is None or is_only_names(target) for target in (y, weights)):
            raise ValueError(
                f"{owner} got y or sample_weight beside a stream of batches. Put them in the "
                "batches, as (x, y) or (x, y, sample_weight), or name their column."
            )
        if isinstance(x, tf.data.Dataset) and self._can_map(y, weights):
            return {"x": x.map(self._in_graph, tf.data.AUTOTUNE).prefetch(2)}
        elements, count = self._elements(x, y, weights)

        def encoded(element: Any) -> Batch:
            raw, labels, given = _unpacked(element, is_loader(x))
            if labels is None or not unless_labelled:
                if (y and labels is not None) or (weights and given is not None):
                    raise ValueError(
                        f"{owner} got a column's name for y or sample_weight, and batches that "
                        "hold their own. Leave the name out."
                    )
                labels, given = y or labels, weights or given
            rows = self._weighted(self.rows(raw, labels, given))
            # Copied, as the source may change its arrays while this batch waits its turn.
            return self._encoded(rows if is_table_source(x) else rows.take(np.arange(len(rows))))

        def batches() -> Iterator[Batch]:
            made = map(encoded, elements())
            return _last_after_the_end(made) if is_py_dataset(x) else made

        if isinstance(x, Iterator):
            return {"x": (batch.packed() for batch in prefetched(batches, waits=False))}
        return {"x": self._for_keras(Stream(batches, count, owner))}

    def rows(self, x: Any, y: Any = None, weights: Any = None) -> Batch:
        """Raw data in memory, read but not yet encoded."""
        preprocess, features = self.preprocess, x
        if not preprocess.is_named:
            # The whole table is its one input, which the labels must not join.
            names = set(column_names((y, weights))) - {preprocess.specs[0].name}
            features = without_columns(x, names)
        columns = [_sliceable(column) for column in preprocess.read(features)]
        count = columns[0].shape[0] or 0
        y = read_targets(y, x, count, f"{preprocess.owner}, y,")
        weights = read_targets(weights, x, count, f"{preprocess.owner}, sample_weight,")
        return Batch(columns, y, weights)

    def one_batch(self, x: Any, y: Any = None, weights: Any = None) -> tuple[Any, ...]:
        return self._encoded(self._weighted(self.rows(x, y, weights))).packed()

    def in_memory(self, rows: Batch) -> dict[str, Any]:
        """As `arguments`, for what `rows` gave."""
        rows, count, size = self._weighted(rows), len(rows), self._size
        if not count:
            raise ValueError(f"{self.preprocess.owner} got no rows. Pass data that has some.")
        if self.batch_size is None and self.steps:
            # As in Keras, the steps then share out all of the rows.
            size = math.ceil(count / self.steps)
        # No more than a batch, which may be all that memory holds.
        sample = np.linspace(0, count - 1, min(count, size, _SAMPLE_ROWS)).astype(np.int64)
        probe = self._encoded(rows if count == len(sample) else rows.take(sample))
        row_bytes = max(1, sum(map(_bytes_of, probe.columns)) // len(sample))
        is_dense = all(column.is_dense for column in probe.columns)
        if is_dense and count * row_bytes <= self._most_bytes_at_once():
            whole = probe if count == len(sample) else self._encoded(rows)
            named = zip(("x", "y", "sample_weight"), whole.packed(), strict=False)
            return {**dict(named), "batch_size": size}

        step = size * max(1, min(_CHUNK_BYTES, limits.dense_bytes) // (row_bytes * size))
        seeds = _seeds()

        def chunks() -> Iterator[Batch]:
            order = _order(count, next(seeds) if self.shuffle else None)
            for start in range(0, count, step):
                yield self._encoded(rows.take(order[start : start + step]))

        stream = Stream(chunks, math.ceil(count / size), self.preprocess.owner, size)
        return {"x": self._for_keras(stream)}

    def _most_bytes_at_once(self) -> int:
        is_even = all(None not in value.shape[1:] for value in self.preprocess.outputs.values())
        # For one pass on jax, chunks that reuse their memory cost less than a whole, fresh matrix.
        prefers_chunks = self.passes == 1 and is_even and keras.backend.backend() == "jax"
        most = min(MOST_BYTES_AT_ONCE, limits.dense_bytes)
        return min(most, _CHUNK_BYTES) if prefers_chunks else most

    @property
    def _size(self) -> int:
        size = 32 if self.batch_size is None else self.batch_size
        check_batch_size(size, self.preprocess.owner)
        return size

    def _weighted(self, rows: Batch) -> Batch:
        if self.class_weight is None:
            return rows
        return Batch(rows.columns, rows.y, class_weights(rows.y, self.class_weight, rows.weights))

    def _encoded(self, rows: Batch) -> Batch:
        return Batch(self.preprocess.encode(rows.columns), rows.y, rows.weights)

    def _for_keras(self, stream: Stream) -> Any:
        return stream.for_keras([value.shape for value in self.preprocess.outputs.values()])

    def _can_map(self, y: Any, weights: Any) -> bool:
        """Keras makes tf.data's sparse tensors dense for torch, and recompiles for each on jax."""
        is_sparse = any(value.sparse for value in self.preprocess.outputs.values())
        is_native = keras.backend.backend() == "tensorflow"
        return (is_native or not is_sparse) and y is weights is self.class_weight is None

    @tf.autograph.experimental.do_not_convert
    def _in_graph(self, *element: Any) -> Any:
        x, y, weights = _unpacked(element, from_loader=False)
        return self._encoded(Batch(self.preprocess.read(x), y, weights)).packed()

    def _elements(
        self, x: Any, y: Any, weights: Any
    ) -> tuple[Callable[[], Iterable[Any]], int | None]:
        """A function that starts a pass over a stream, and the number of its batches."""
        if is_table_source(x):
            size, seeds, count = self._size, _seeds(), row_count(x)
            wanted = [spec.name for spec in self.preprocess.specs] + column_names((y, weights))
            names = wanted if self.preprocess.is_named else None
            return (
                lambda: table_batches(x, size, names, self.shuffle, next(seeds)),
                None if count is None else math.ceil(count / size),
            )
        if is_py_dataset(x):
            seeds = _seeds()
            return lambda: _epoch_of(x, next(seeds) if self.shuffle else None), length_of(x)
        return lambda: x, length_of(x)


def first_batch(x: Any) -> tuple[Any, Any]:
    """The raw input of the first batch, and `x` as it was before that was read."""
    if not is_stream(x):
        return x, x
    if is_py_dataset(x):
        first = x[0]
    else:
        first = next(table_batches(x, 1) if is_table_source(x) else iter(x), None)
    if first is None:
        raise ValueError("The model got a stream with no batches. Pass data that has some.")
    raw, _, _ = _unpacked(first, is_loader(x))
    return raw, itertools.chain([first], x) if isinstance(x, Iterator) else x


def _unpacked(element: Any, from_loader: bool) -> tuple[Any, Any, Any]:
    parts = parts_of(element, from_loader)
    x, y, weights = (*parts, None, None)[:3] if len(parts) <= 3 else (element, None, None)
    return x, y, weights


def _epoch_of(dataset: Any, seed: int | None) -> Iterator[Any]:
    dataset.on_epoch_begin()
    count = length_of(dataset)
    order = itertools.count() if count is None else _order(count, seed).tolist()
    yield from map(dataset.__getitem__, order)
    dataset.on_epoch_end()


def _last_after_the_end(batches: Iterator[Batch]) -> Iterator[Batch]:
    """Keras starts the next pass once it has the last batch, by when this one must have ended."""
    for batch, _ in itertools.pairwise(itertools.chain(batches, [None])):
        assert batch is not None
        yield batch


def _order(count: int, seed: int | None) -> np.ndarray:
    return np.arange(count) if seed is None else np.random.default_rng(seed).permutation(count)


def _seeds() -> Iterator[int]:
    """A seed for each pass, which `keras.utils.set_random_seed` fixes."""
    return itertools.count(int(np.random.randint(2**31)))


def _sliceable(column: Column) -> Column:
    is_tensor = isinstance(column.values, tf.Tensor)
    return column.with_values(known_values(column.values), column.missing) if is_tensor else column


def _bytes_of(column: Column) -> int:
    return int(column.values.nbytes + (0 if column.indices is None else column.indices.nbytes))
