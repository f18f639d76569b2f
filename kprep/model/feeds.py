"""Raw data in any form, as what Keras's training loop takes: encoded arrays or batches."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from kprep.columns import Column
from kprep.columns.features import without_columns
from kprep.data import sources
from kprep.data.batches import is_loader, is_py_dataset, is_stream, length_of, parts_of
from kprep.data.collating import loader_batches
from kprep.data.distributed import undistributed
from kprep.data.file_inputs import for_model
from kprep.data.sources import check_batch_size, is_table_source, row_count, table_batches
from kprep.kernel.bags import round_length
from kprep.model.batching import ENCODED, Batch, Stream, noting_failure, prefetched
from kprep.model.classes import by_class_position, string_labels
from kprep.model.cross_fitting import AsAdapted
from kprep.model.padding import CoreShapes, longest_rows, padded_to
from kprep.model.preprocess import Preprocess
from kprep.model.py_datasets import PyDatasetReader, stopped_early
from kprep.model.targets import (
    column_names,
    is_only_names,
    read_targets,
    warn_if_label_is_a_feature,
    with_class_weights,
)
from kprep.process import has_peers
from kprep.settings import limits
from kprep.shims.numpy import known_values

# Data in memory is encoded once if the result is no larger than this, else chunk by chunk.
MOST_BYTES_AT_ONCE = 2**29
_CHUNK_BYTES = 2**24
_SAMPLE_ROWS = 256
# Past these sizes, a few long rows do not set the length of every batch. The second is for a core
# whose results may depend on that length.
_MOST_PADDED_BYTES = 2**22
_MOST_PADDED_BYTES_IF_SEEN = 2**26
_FEW_SLOTS, _MOST_SLOTS_A_CELL = 16, 3


@dataclass
class Feeder:
    """Makes the `x`, `y` and related arguments of one call of `fit`, `evaluate` or `predict`.

    Attributes:
        steps: The batches in an epoch, if the caller set that.
        steps_at_once: The model's `steps_per_execution`.
        fitter: Gives rows their target encodings.
    """

    preprocess: Preprocess
    core: CoreShapes
    batch_size: int | None = None
    shuffle: bool = False
    class_weight: Any = None
    passes: int = 1
    steps: int | None = None
    steps_at_once: int = 1
    needs_labels: bool = False
    is_training: bool = False
    fitter: AsAdapted = field(default_factory=AsAdapted)
    _is_for_keras: bool = True
    _failures: list[Exception] = field(default_factory=list)
    _reader: PyDatasetReader | None = None
    _has_seen_labels: bool = False

    @contextlib.contextmanager
    def feeding(self) -> Iterator[None]:
        """Wraps the loop that reads the data."""
        try:
            yield
        except tf.errors.OpError:
            if self._failures:
                raise self._failures[0] from self._failures[0].__cause__
            raise
        if self._reader is not None and self.steps:
            self._reader.end_epoch()

    def batches(self, x: Any) -> tuple[Iterable[Any], int | None]:
        """Encoded batches with no labels, for a loop other than Keras's, and their number."""
        batches, count = self._all_batches(x)
        return batches, min(filter(None, (self.steps, count)), default=None)

    def _all_batches(self, x: Any) -> tuple[Iterable[Any], int | None]:
        self._is_for_keras = False
        arguments = self.arguments(x)
        data, size = arguments["x"], arguments.get("batch_size")
        if isinstance(data, Stream):
            return data.in_background(), data.count
        if isinstance(data, tf.data.Dataset):
            return data.as_numpy_iterator(), length_of(data)
        if size is None:
            return data, None
        starts = range(0, len(data[ENCODED][0]), size)
        cuts = (tuple(part[at : at + size] for part in data[ENCODED]) for at in starts)
        return (({ENCODED: cut},) for cut in cuts), len(starts)

    def arguments(
        self, x: Any, y: Any = None, weights: Any = None, unless_labelled: bool = False
    ) -> dict[str, Any]:
        """With `unless_labelled`, `y` and `weights` give way to a stream's own labels."""
        owner = self.preprocess.owner
        x = for_model(undistributed(x, owner), self.preprocess, column_names((y, weights)))
        if not is_stream(x):
            return self.in_memory(self.fitter.in_memory(self.rows(x, y, weights)))
        if not all(target is None or is_only_names(target) for target in (y, weights)):
            raise ValueError(
                f"{owner} got y or sample_weight beside a stream of batches. Put them in the "
                "batches, as (x, y) or (x, y, sample_weight), or name their column."
            )
        if isinstance(x, tf.data.Dataset) and self._can_map(y, weights):
            return {"x": x.map(self._in_graph, tf.data.AUTOTUNE).prefetch(2)}
        elements, count = self._elements(x, y, weights)

        def read(element: Any) -> Batch:
            raw, labels, given = _unpacked(element, is_loader(x))
            if labels is None or not unless_labelled:
                if (y and labels is not None) or (weights and given is not None):
                    raise ValueError(
                        f"{owner} got a column's name for y or sample_weight, and batches that "
                        "hold their own. Leave the name out."
                    )
                labels, given = y or labels, weights or given
            return self.rows(raw, labels, given)

        def encoded(rows: Batch) -> Batch:
            rows = self._weighted(rows)
            # Copied, as the source may change its arrays while this batch waits its turn.
            own = rows if is_table_source(x) else rows.take(np.arange(len(rows)))
            return self._rounded(self._encoded(own))

        # Batches of a later epoch must not be read before the dataset hears that this one ended.
        reads_ahead = not (is_py_dataset(x) and self.steps)

        fitted = self.fitter.on_stream(
            lambda: (read(element) for element in elements()),
            restarts=not isinstance(x, Iterator),
            may_repeat=bool(self.steps) and count is None and not is_table_source(x),
        )

        def batches() -> Iterator[Batch]:
            # Not `map`, which would take a StopIteration from a user's layer for the end.
            made = (encoded(rows) for rows in fitted())
            return _last_after_the_end(made) if is_py_dataset(x) and reads_ahead else made

        if isinstance(x, Iterator):
            rest = prefetched(batches, waits=False)
            is_open = any(None in value.shape[1:] for value in self.preprocess.outputs.values())
            if is_open and keras.backend.backend() == "tensorflow":
                # Keras would take a length that the first two batches share for a fixed one.
                return {"x": self._for_keras(Stream(lambda: rest, None, owner))}
            packed = (batch.packed() for batch in rest)
            return {"x": noting_failure(packed, self._failures)}
        return {"x": self._for_keras(Stream(batches, count, owner, reads_ahead=reads_ahead))}

    def rows(self, x: Any, y: Any = None, weights: Any = None) -> Batch:
        """Raw data in memory, read but not yet encoded."""
        preprocess, features = self.preprocess, x
        if not preprocess.is_named:
            # The whole table is its one input, which the labels must not join.
            names = set(column_names((y, weights))) - {preprocess.specs[0].name}
            features = without_columns(x, names)
        columns = [_sliceable(column) for column in preprocess.read(features, self.is_training)]
        count = columns[0].shape[0] or 0
        self._check_labelled(y)
        labels = read_targets(y, x, count, f"{preprocess.owner}, y,", preprocess)
        if self.is_training and not self._has_seen_labels:
            self._has_seen_labels = True
            warn_if_label_is_a_feature(y, labels, features, columns, preprocess)
        weights = read_targets(weights, x, count, f"{preprocess.owner}, sample_weight,")
        return Batch(columns, labels, weights, (x, y))

    def _check_labelled(self, y: Any) -> None:
        if y is None and self.needs_labels:
            raise ValueError(
                f"{self.preprocess.owner} got no labels, and its loss needs them. Pass y, as "
                "values or as the name of a column, or give batches of (x, y)."
            )

    def one_batch(self, x: Any, y: Any = None, weights: Any = None) -> tuple[Any, ...]:
        return self._rounded(self._encoded(self._weighted(self.rows(x, y, weights)))).packed()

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
        is_lopsided = False
        if self.core.takes_any_length and count > len(sample):
            longest, is_lopsided = longest_rows(rows.columns)
            sample = np.concatenate([longest, sample])[: len(sample)]
        probe = self._encoded(rows if count == len(sample) else rows.take(sample))
        row_bytes = max(1, sum(map(_bytes_of, probe.columns)) // len(sample))
        is_dense = not any(column.is_sparse for column in probe.columns)
        pads_each_batch = is_lopsided and count * row_bytes > self._most_padded_bytes()
        whole = None
        if is_dense and count * row_bytes <= self._most_bytes_at_once() and not pads_each_batch:
            whole = probe if count == len(sample) else self._encoded(rows)
            whole = self._rounded(whole) if count <= size else whole
            is_even = count <= size or all(map(_pads_cheaply, whole.columns))
            if is_even and _keras_takes_arrays():
                named = zip(("x", "y", "sample_weight"), whole.packed(), strict=False)
                return {**dict(named), "batch_size": size}

        fitting = min(_CHUNK_BYTES, limits.dense_bytes) // (row_bytes * size)
        step = size if pads_each_batch else size * max(1, fitting)
        seeds = _seeds()

        def chunks() -> Iterator[Batch]:
            order = _order(count, next(seeds) if self.shuffle else None)
            for start in range(0, count, step):
                chosen = order[start : start + step]
                chunk = self._encoded(rows.take(chosen)) if whole is None else whole.take(chosen)
                if self.core.gives_each_step:
                    # Its labels, and its outputs once joined, have the length of the longest row.
                    yield self._padded(chunk, lambda _, most: most, probe)
                elif pads_each_batch and (self.is_training or self._rounds_lengths()):
                    yield self._padded(chunk, lambda own, most: min(round_length(own), most), probe)
                else:
                    yield chunk

        stream = Stream(chunks, math.ceil(count / size), self.preprocess.owner, size)
        return {"x": self._for_keras(stream)}

    def _most_padded_bytes(self) -> float:
        if self.core.gives_each_step:
            return math.inf
        return _MOST_PADDED_BYTES if self.core.ignores_padding else _MOST_PADDED_BYTES_IF_SEEN

    def _rounds_lengths(self) -> bool:
        return keras.backend.backend() == "jax" and self.core.ignores_padding

    def _rounded(self, batch: Batch) -> Batch:
        if not self._rounds_lengths():
            return batch
        return self._padded(batch, lambda own, _: round_length(own), batch)

    def _padded(self, batch: Batch, length_for: Callable[[int, int], int], widest: Batch) -> Batch:
        """Pads each input of open length to `length_for` its own length and that in `widest`."""
        columns = list(batch.columns)
        for place, value in enumerate(self.preprocess.outputs.values()):
            is_open = value.shape[1:2] == (None,) and value not in self.preprocess.cells
            if is_open and columns[place].is_dense:
                own, most = (one.columns[place].values.shape[1] for one in (batch, widest))
                columns[place] = padded_to(columns[place], length_for(own, most))
        return Batch(columns, batch.y, batch.weights)

    def _most_bytes_at_once(self) -> int:
        is_even = not self.core.takes_any_length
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
        outputs, owner = self.core.outputs, self.preprocess.owner
        by_class = by_class_position(self.class_weight, self.preprocess)
        targets = with_class_weights(rows.y, rows.weights, by_class, outputs[0], owner)
        return Batch(rows.columns, *targets)

    def _encoded(self, rows: Batch) -> Batch:
        return Batch(self.preprocess.encode(rows.columns), rows.y, rows.weights)

    def _for_keras(self, stream: Stream) -> Any:
        shapes = [value.shape for value in self.preprocess.outputs.values()]
        return stream.for_keras(shapes, self._failures) if self._is_for_keras else stream

    def _can_map(self, y: Any, weights: Any) -> bool:
        """Keras makes tf.data's sparse tensors dense for torch, and recompiles for each on jax."""
        if self.fitter.needs_host or string_labels(self.preprocess):
            return False
        is_sparse = any(value.sparse for value in self.preprocess.outputs.values())
        is_native = keras.backend.backend() == "tensorflow"
        return (is_native or not is_sparse) and y is weights is self.class_weight is None

    @tf.autograph.experimental.do_not_convert
    def _in_graph(self, *element: Any) -> Any:
        x, y, weights = _unpacked(element, from_loader=False)
        self._check_labelled(y)
        return self._encoded(Batch(self.preprocess.read(x), y, weights)).packed()

    def _elements(
        self, x: Any, y: Any, weights: Any
    ) -> tuple[Callable[[], Iterable[Any]], int | None]:
        """A function that starts a pass over a stream, and the number of its batches."""
        if is_table_source(x):
            size, seeds, count = self._size, _seeds(), row_count(x)
            wanted = [spec.name for spec in self.preprocess.specs] + column_names((y, weights))
            wanted += self.fitter.column_names(lambda: sources.column_names(x))
            names = wanted if self.preprocess.is_named else None
            return (
                lambda: table_batches(x, size, names, self.shuffle, next(seeds)),
                None if count is None else math.ceil(count / size),
            )
        if is_py_dataset(x):
            seeds, at_once = _seeds(), self.steps_at_once
            steps = math.ceil(self.steps / at_once) * at_once if self.steps else None
            reader = self._reader = PyDatasetReader(x, steps, self.preprocess.owner)

            def order_of(count: int) -> Iterable[int]:
                return _order(count, next(seeds)).tolist() if self.shuffle else range(count)

            return lambda: reader.one_pass(order_of), length_of(x)
        return lambda: loader_batches(x), length_of(x)


def first_batch(x: Any) -> tuple[Any, Any]:
    """The raw input of the first batch, and `x` as it was before that was read."""
    if not is_stream(x):
        return x, x
    x = undistributed(x, "The model")
    if is_py_dataset(x):
        try:
            first = x[0]
        except StopIteration as error:
            raise stopped_early(x, 0, "The model") from error
    else:
        first = next(table_batches(x, 1) if is_table_source(x) else iter(loader_batches(x)), None)
    if first is None:
        raise ValueError("The model got a stream with no batches. Pass data that has some.")
    raw, _, _ = _unpacked(first, is_loader(x))
    return raw, itertools.chain([first], x) if isinstance(x, Iterator) else x


def try_first_row(preprocess: Preprocess, x: Any) -> None:
    """Raises if `x` is of a kind that the layers refuse."""
    if tf.executing_eagerly():
        rows = Batch(list(map(_sliceable, preprocess.read(x))), None, None)
        preprocess.encode(rows.take(np.arange(min(len(rows), 1))).columns)


def _unpacked(element: Any, from_loader: bool) -> tuple[Any, Any, Any]:
    parts = parts_of(element, from_loader)
    x, y, weights = (*parts, None, None)[:3] if len(parts) <= 3 else (element, None, None)
    return x, y, weights


def _last_after_the_end(batches: Iterator[Batch]) -> Iterator[Batch]:
    """Keras starts the next pass once it has the last batch, by when this one must have ended."""
    for batch, _ in itertools.pairwise(itertools.chain(batches, [None])):
        assert batch is not None
        yield batch


def _order(count: int, seed: int | None) -> np.ndarray:
    return np.arange(count) if seed is None else np.random.default_rng(seed).permutation(count)


def _seeds() -> Iterator[int]:
    """A seed for each pass, which `keras.utils.set_random_seed` fixes."""
    # Keras gives each process every nth batch, so all must agree on the order of the rows.
    return itertools.count(0 if has_peers() else int(np.random.randint(2**31)))


def _keras_takes_arrays() -> bool:
    """Among several processes, Keras shares out only a dataset."""
    spread = keras.distribution.distribution()
    return spread is None or spread.num_processes == 1 or not spread.auto_shard_dataset


def _sliceable(column: Column) -> Column:
    is_tensor = isinstance(column.values, tf.Tensor)
    return column.with_values(known_values(column.values), column.missing) if is_tensor else column


def _pads_cheaply(column: Column) -> bool:
    """Whether all rows of lit cells may be padded to the longest. Each slot costs a gather."""
    if not column.splits:
        return True
    lengths = np.diff(column.splits[0])
    return bool(lengths.max() <= max(_FEW_SLOTS, _MOST_SLOTS_A_CELL * lengths.mean()))


def _bytes_of(column: Column) -> int:
    return int(column.values.nbytes + (0 if column.indices is None else column.indices.nbytes))
