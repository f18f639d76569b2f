"""Changes to a column's layout, and the shape that an encoding gives."""

import math
from collections.abc import Sequence

import numpy as np

from kprep.columns import Array, Column
from kprep.kernel.ops import ops_for
from kprep.kernel.ops.protocol import Size


def encoded_shape(shape: Sequence[Size], output_mode: str, depth: int | None) -> tuple[Size, ...]:
    """The shape that ids of `shape` encode to."""
    if output_mode == "int":
        return tuple(shape)
    if output_mode == "one_hot" and not is_single_column(shape):
        # As in Keras, a scalar is a batch of one.
        return (*(shape if len(shape) else [1]), depth)
    return (*shape[:-1], depth)


def is_single_column(shape: Sequence[Size]) -> bool:
    return len(shape) > 1 and isinstance(shape[-1], int) and shape[-1] == 1


def has_one_id_a_vector(ids: Column) -> bool:
    may_lose_items = ids.from_lists and ids.missing is not None
    return ids.is_dense and is_single_column(ids.shape) and not may_lose_items


def without_missing(column: Column) -> Column:
    """Shortens a ragged column's rows by their missing values."""
    if column.missing is None or len(column.values.shape) > 1:
        return column
    ops = ops_for(column.missing)
    keep = ~column.missing
    kept_before = ops.concat([np.zeros(1, np.int64), ops.cumsum(ops.cast(keep, np.int64))], 0)
    result = column.with_values(ops.select(column.values, keep))
    result.splits = (*column.splits[:-1], ops.gather(kept_before, column.splits[-1]))
    return result


def as_lists(column: Column) -> Column:
    """A column of rank 1 or 2 as one list a row."""
    if column.splits:
        return column
    ops = ops_for(column.values)
    values, missing = column.values, column.missing
    if column.indices is None:
        rows, *rest = ops.shape(values)
        splits = ops.range(rows + 1) * math.prod(rest)
        values = ops.reshape(values, [-1])
        missing = None if missing is None else ops.reshape(missing, [-1])
    else:
        order = ops.argsort(ravel_index(column.indices, column.dense_shape))
        values = ops.gather(values, order)
        missing = None if missing is None else ops.gather(missing, order)
        rows = column.indices[:, 0]
        splits = splits_from(ops.segment_sum(ops.ones_like(rows), rows, column.dense_shape[0]))
    return Column(values, column.owner, missing, (splits,), from_lists=True)


def splits_from(lengths: Array) -> Array:
    ops = ops_for(lengths)
    return ops.concat([np.zeros(1, np.int64), ops.cumsum(lengths)], 0)


def ravel_index(indices: Array, shape: Sequence[Size]) -> Array:
    """The row-major position of each row of `indices`, over its first `len(shape)` axes."""
    position = ops_for(indices).zeros_like(indices[:, 0])
    for axis, size in enumerate(shape):
        position = position * size + indices[:, axis]
    return position


def sparse_column(
    values: Array, positions: Array, shape: Sequence[Size], splits: Sequence[Array], owner: str
) -> Column:
    """A sparse column of `values` at row-major `positions` in `shape`.

    `splits` group the first axis into ragged rows, which take the size of the longest.
    """
    ops = ops_for(positions)
    coordinates: list[Array] = []
    for size in shape[:0:-1]:
        size = max(size, 1) if isinstance(size, int) else ops.maximum(size, 1)
        coordinates.insert(0, positions % size)
        positions = positions // size
    sizes = list(shape)
    for edges in reversed(splits):
        rows = ops.gather(ops.row_ids(edges, sizes[0]), positions)
        coordinates.insert(0, positions - ops.gather(edges, rows))
        positions = rows
        sizes[:1] = [ops.shape(edges)[0] - 1, ops.longest(edges[1:] - edges[:-1])]
    indices = ops.stack([positions, *coordinates], 1)
    return Column(values, owner, indices=indices, dense_shape=tuple(sizes))
