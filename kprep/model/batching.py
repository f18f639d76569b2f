"""Encoded batches, made in the background and handed to Keras in a form that it can restart."""

import itertools
import queue
import sys
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from kprep.columns import Column, Shape, cast_exact
from kprep.columns.features import take_rows
from kprep.kernel.cells import padded_cells
from kprep.model.preprocess import core_dtype
from kprep.shims import from_column

# Marks input that has been through `Preprocess`.
ENCODED = "kprep_encoded"
# Within that, marks input for the core as it is before any fusion.
UNFUSED = "unfused"
_AHEAD = 4
# Keras lists a PyDataset's indices, and grain gives an endless dataset a huge length.
_MOST_LISTED = 2**22
_END = object()


@dataclass
class Batch:
    """Rows of a model's input, raw or encoded, with their labels and weights.

    Attributes:
        given: The `x` and `y` that the rows were read from, until they are taken apart.
    """

    columns: list[Column]
    y: Any
    weights: Any
    given: tuple[Any, Any] = (None, None)

    def __len__(self) -> int:
        return self.columns[0].shape[0] or 0

    def take(self, rows: np.ndarray) -> "Batch":
        columns = [take_rows(column, rows) for column in self.columns]
        return Batch(columns, _targets_of(self.y, rows), _targets_of(self.weights, rows))

    def cut(self, size: int | None) -> Iterator["Batch"]:
        """Encoded rows in batches that share their memory. Sparse columns are in row order."""
        if size is None:
            yield self
            return
        for start in range(0, len(self), size):
            rows = slice(start, min(start + size, len(self)))
            columns = [_sliced(column, rows) for column in self.columns]
            yield Batch(columns, _targets_of(self.y, rows), _targets_of(self.weights, rows))

    def packed(self, backend: str | None = None) -> tuple[Any, ...]:
        """The `(x, y, sample_weight)` that Keras takes, less what is absent."""
        x = {ENCODED: tuple(_as_tensor(padded_cells(column), backend) for column in self.columns)}
        if self.weights is not None:
            return x, self.y, self.weights
        return (x,) if self.y is None else (x, self.y)


@dataclass
class Stream:
    """Encoded data that can be read any number of times.

    Attributes:
        start: Starts a pass over its chunks.
        count: The number of batches in a pass, if it is known.
        batch_size: What to cut each chunk into. None if the chunks are batches.
        reads_ahead: Whether batches may be made before they are asked for.
    """

    start: Callable[[], Iterator[Batch]]
    count: int | None
    owner: str
    batch_size: int | None = None
    reads_ahead: bool = True

    def for_keras(self, shapes: Sequence[Shape], failures: list[Exception]) -> Any:
        """The kind of dataset that the backend reads most cheaply, for inputs of `shapes`.

        Args:
            failures: Gets any error that tf.data is about to turn into one of its own.
        """
        backend = keras.backend.backend()
        if backend == "torch":
            from kprep.shims.torch import loader

            return loader(self.in_background, self.count)
        if backend == "jax" and 0 < (self.count or 0) <= _MOST_LISTED:
            return _InOrder(self)
        return self._as_tf_data(shapes, failures)

    def in_background(self) -> Generator[tuple[Any, ...], None, None]:
        for chunk in prefetched(self.start, waits=True) if self.reads_ahead else self.start():
            yield from (batch.packed() for batch in chunk.cut(self.batch_size))

    def _as_tf_data(self, shapes: Sequence[Shape], failures: list[Exception]) -> tf.data.Dataset:
        def one_pass() -> Iterator[tuple[Any, ...]]:
            for chunk in self.start():
                yield from (batch.packed("tensorflow") for batch in chunk.cut(self.batch_size))

        elements = one_pass()
        first = next(elements, None)
        if first is None:
            raise ValueError(f"{self.owner} got a stream with no batches. Pass data that has some.")
        # The pass that shows the signature goes on as the first.
        begun = [itertools.chain([first], elements)]
        x_specs = {ENCODED: tuple(map(_input_spec, first[0][ENCODED], shapes))}
        target_specs = tf.nest.map_structure(_target_spec, first[1:])
        owner = f"{self.owner}, whose first batch set the dtype of its labels and weights,"

        def typed(target: np.ndarray, spec: tf.TensorSpec) -> np.ndarray:
            # TensorFlow would cut a later batch's fractions without a word.
            return cast_exact(target, spec.dtype.as_numpy_dtype, owner)

        def generate() -> Iterator[tuple[Any, ...]]:
            for x, *targets in begun.pop() if begun else one_pass():
                yield x, *tf.nest.map_structure(typed, tuple(targets), target_specs)

        signature = (x_specs, *target_specs)
        dataset = tf.data.Dataset.from_generator(
            lambda: noting_failure(generate(), failures), output_signature=signature
        )
        if self.count is not None:
            dataset = dataset.apply(tf.data.experimental.assert_cardinality(self.count))
        options = tf.data.Options()
        options.experimental_optimization.inject_prefetch = False
        return dataset.prefetch(_AHEAD) if self.reads_ahead else dataset.with_options(options)


def noting_failure(items: Iterator[Any], failures: list[Exception]) -> Iterator[Any]:
    try:
        yield from items
    except Exception as error:
        failures.append(error)
        raise


class _InOrder(keras.utils.PyDataset):
    """Unless it shuffles, Keras asks for rising indices, so an earlier one starts a new pass."""

    def __init__(self, stream: Stream) -> None:
        super().__init__()
        self._stream = stream
        self._batches = stream.in_background()
        self._next = 0

    def __len__(self) -> int:
        return self._stream.count or 0

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        if index < self._next:
            self._batches.close()
            self._batches, self._next = self._stream.in_background(), 0
        batch = next(itertools.islice(self._batches, index - self._next, None), None)
        if batch is None:
            raise ValueError(
                f"{self._stream.owner} got a stream that ended before the {len(self)} batches "
                "that it has by its length. Mend its __len__."
            )
        self._next = index + 1
        return batch


def _targets_of(nest: Any, rows: slice | np.ndarray) -> Any:
    if nest is None or isinstance(nest, np.ndarray):
        return None if nest is None else nest[rows]
    return keras.tree.map_structure(lambda part: _targets_of(part, rows), nest)


def _sliced(column: Column, rows: slice) -> Column:
    if column.splits:
        edges = column.splits[0][rows.start : rows.stop + 1]
        return Column(column.values[edges[0] : edges[-1]], column.owner, splits=(edges - edges[0],))
    if column.indices is None:
        return column.with_values(column.values[rows])
    first, end = np.searchsorted(column.indices[:, 0], [rows.start, rows.stop])
    indices = column.indices[first:end].copy()
    indices[:, 0] -= rows.start
    shape = (rows.stop - rows.start, *column.dense_shape[1:])
    return Column(column.values[first:end], column.owner, indices=indices, dense_shape=shape)


def _as_tensor(column: Column, backend: str | None) -> Any:
    """Known values as a NumPy array, which every backend takes, or `backend`'s sparse tensor."""
    if tf.is_symbolic_tensor(column.values):
        return from_column(column, "tensorflow")
    if column.indices is None:
        return from_column(column, "numpy")
    if keras.backend.backend() == "jax":
        # jax compiles for each number of stored values, so zeros round that up to a power of two.
        spare = (1 << max(len(column.values) - 1, 0).bit_length()) - len(column.values)
        last = np.array(column.dense_shape) - 1
        indices = np.concatenate([column.indices, np.tile(last, (spare, 1))])
        column = Column(
            np.pad(column.values, (0, spare)),
            column.owner,
            indices=indices,
            dense_shape=column.dense_shape,
        )
    return from_column(column, backend or keras.backend.backend())


def prefetched(start: Callable[[], Iterator[Any]], waits: bool) -> Iterator[Any]:
    """The items of `start()`, made by a thread that stays a few ahead.

    Args:
        waits: Whether a pass that is left early waits for its thread, so that the next pass has
            the source to itself.
    """
    ready: queue.Queue[Any] = queue.Queue(_AHEAD)
    is_abandoned = threading.Event()

    def produce() -> None:
        try:
            for item in start():
                ready.put(item)
                if is_abandoned.is_set():
                    return
            ready.put(_END)
        except BaseException as error:
            ready.put(error)

    thread = threading.Thread(target=produce, daemon=True, name="kprep-prefetch")
    thread.start()
    try:
        while (item := ready.get()) is not _END:
            if isinstance(item, BaseException):
                raise item
            yield item
    finally:
        is_abandoned.set()
        # Room for the producer's last puts, so that it ends.
        while not ready.empty():
            ready.get_nowait()
        # The garbage collector may end a pass from any thread, or as Python exits.
        if waits and thread is not threading.current_thread() and not sys.is_finalizing():
            thread.join()


def _target_spec(target: np.ndarray) -> tf.TensorSpec:
    # Keras picks a metric by the last axis of a matrix, and sequences may vary in length.
    shape = (None,) * target.ndim if target.ndim > 2 else (None, *target.shape[1:])
    return tf.TensorSpec(shape, core_dtype(target.dtype.name))


def _input_spec(tensor: Any, shape: Shape) -> Any:
    kind = tf.SparseTensorSpec if isinstance(tensor, tf.SparseTensor) else tf.TensorSpec
    return kind((None, *shape[1:]), tensor.dtype)
