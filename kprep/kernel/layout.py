"""Changes to a column's layout, and the shape that an encoding gives."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from kprep.columns import Array, Column, Shape
from kprep.columns.features import FeatureSpec
from kprep.columns.layout import filled_out
from kprep.kernel.ops import in_xla, ops_for


def encoded_shape(shape: Sequence[Any], output_mode: str, depth: int | None) -> tuple[Any, ...]:
    """The shape that ids of `shape` encode to."""
    if output_mode == "int":
        return tuple(shape)
    if output_mode == "one_hot" and not is_single_column(shape):
        # As in Keras, a scalar is a batch of one.
        return (*(shape if len(shape) else [1]), depth)
    return (*shape[:-1], depth)


def is_single_column(shape: Sequence[Any]) -> bool:
    return len(shape) > 1 and isinstance(shape[-1], int) and shape[-1] == 1


def with_sizes(x: Array, sizes: Shape, owner: str) -> Array:
    """`x`, whose last axes a graph checks as it runs, if it did not know them when traced.

    An axis of size 1 would otherwise broadcast. None among the `sizes` is any size.
    """
    if not tf.is_symbolic_tensor(x):
        return x
    wanted = tf.TensorShape([*[None] * (len(x.shape) - len(sizes)), *sizes])
    if x.shape.is_subtype_of(wanted):
        return x
    if in_xla():
        return tf.ensure_shape(x, wanted)
    ops = ops_for(x)
    for axis, (got, size) in enumerate(zip(ops.shape(x), wanted, strict=True)):
        if size is not None:
            message = f"{owner} got {{}} values on axis {axis}, but takes {size}. Check its shape."
            x = ops.refuse(got != size, got, message, then=x)
    # From `ensure_shape` or a reshape, TensorFlow's optimizer would infer that the check passes.
    return tf.slice(x, [0] * len(wanted), [-1 if size is None else size for size in wanted])


def as_fixed_vectors(spec: FeatureSpec, column: Column) -> Column:
    """Lists as the vectors of floats that `spec` takes, if it does. An empty one is all missing."""
    if len(column.splits) != 1 or None in spec.shape or "float" not in spec.dtype:
        return column
    values, (splits,) = column.values, column.splits
    if not tf.is_symbolic_tensor(values):
        return filled_out(column, spec.shape)
    if column.is_strings or len(spec.shape) != len(values.shape):
        return column
    width, lengths = spec.shape[0], splits[1:] - splits[:-1]
    message = f"{column.owner} got a list of {{}}, but takes {width} values a row, or none."
    values = ops_for(values).refuse((lengths != width) & (lengths != 0), lengths, message, values)
    floats = values if values.dtype.is_floating else tf.cast(values, tf.float64)
    lists = tf.RaggedTensor.from_row_splits(floats, splits, validate=False)
    return Column(lists.to_tensor(np.nan, shape=[None, width, *values.shape[1:]]), column.owner)


def held_to(spec: FeatureSpec, column: Column) -> Column:
    """The column, unless its rows are of another shape than the spec's."""
    spec.check(column)
    if not column.is_dense or type(column.values) is np.ndarray:
        return column
    return column.with_values(with_sizes(column.values, spec.shape, column.owner), column.missing)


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


def ravel_index(indices: Array, shape: Sequence[Any]) -> Array:
    """The row-major position of each row of `indices`, over its first `len(shape)` axes."""
    position = ops_for(indices).zeros_like(indices[:, 0])
    for axis, size in enumerate(shape):
        position = position * size + indices[:, axis]
    return position


def sparse_column(
    values: Array, positions: Array, shape: Sequence[Any], splits: Sequence[Array], owner: str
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
