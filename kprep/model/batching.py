"""Encoded batches, made in the background and handed to Keras in a form that it can restart."""

import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from kprep.columns import Column, Shape
from kprep.shims import from_column, shim

_AHEAD = 4
_END = object()


@dataclass
class Batch:
    columns: list[Column]
    y: Any
    weights: Any


def sliced(chunk: Batch, size: int) -> Iterator[Batch]:
    """Cuts a chunk into batches. Its sparse columns are in row order."""
    count = chunk.columns[0].shape[0] or 0
    for start in range(0, count, size):
        rows = slice(start, min(start + size, count))
        y, weights = (_sliced_targets(nest, rows) for nest in (chunk.y, chunk.weights))
        yield Batch([_sliced_column(column, rows) for column in chunk.columns], y, weights)


def _sliced_targets(nest: Any, rows: slice) -> Any:
    if nest is None or isinstance(nest, np.ndarray):
        return None if nest is None else nest[rows]
    return keras.tree.map_structure(lambda part: _sliced_targets(part, rows), nest)


def _sliced_column(column: Column, rows: slice) -> Column:
    if column.indices is None:
        return column.with_values(column.values[rows])
    first, end = np.searchsorted(column.indices[:, 0], [rows.start, rows.stop])
    indices = column.indices[first:end].copy()
    indices[:, 0] -= rows.start
    shape = (rows.stop - rows.start, *column.dense_shape[1:])
    return Column(column.values[first:end], column.owner, indices=indices, dense_shape=shape)


def as_tensor(column: Column, backend: str | None = None) -> Any:
    """A NumPy array, which every backend takes, or the sparse tensor of `backend`."""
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


def prefetched(start: Callable[[], Iterator[Any]]) -> Iterator[Any]:
    """The items of `start()`, made by a thread that stays a few ahead."""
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

    threading.Thread(target=produce, daemon=True, name="kprep-prefetch").start()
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


def as_dataset(
    batches: Callable[[], Iterator[Batch]],
    pack: Callable[[Batch, Callable[[Column], Any]], tuple[Any, ...]],
    shapes: Sequence[Shape],
    count: int | None,
    owner: str,
) -> Any:
    """A torch `DataLoader` or a tf.data dataset, which starts `batches` anew for each pass."""
    if keras.backend.backend() == "torch":
        return shim("torch").loader(
            lambda: prefetched(lambda: (pack(b, as_tensor) for b in batches())), count
        )

    def elements() -> Iterator[Any]:
        return (pack(batch, lambda column: as_tensor(column, "tensorflow")) for batch in batches())

    first = next(elements(), None)
    if first is None:
        raise ValueError(f"{owner} got a stream with no batches. Pass data that has some.")
    x, *targets = first
    x_specs = {key: tuple(map(_spec, tensors, shapes)) for key, tensors in x.items()}
    target_specs = tf.nest.map_structure(
        lambda a: _spec(a, (None,) * a.ndim if a.ndim > 2 else a.shape), targets
    )
    dataset = tf.data.Dataset.from_generator(elements, output_signature=(x_specs, *target_specs))
    if count is not None:
        dataset = dataset.apply(tf.data.experimental.assert_cardinality(count))
    return dataset.prefetch(_AHEAD)


def _spec(tensor: Any, shape: Shape) -> Any:
    kind = tf.SparseTensorSpec if isinstance(tensor, tf.SparseTensor) else tf.TensorSpec
    return kind((None, *shape[1:]), tensor.dtype)
