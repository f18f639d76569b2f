"""Checks that input has the shape that is declared for it, also in a running graph."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from kprep.columns import Array, Column, Shape
from kprep.columns.features import FeatureSpec
from kprep.columns.layout import pad_missing_rows
from kprep.columns.numbers import is_float
from kprep.kernel.ops import NUMPY, in_xla, ops_for
from kprep.kernel.ops.protocol import Size
from kprep.kernel.padding import fit_to_length


def with_sizes(x: Array, sizes: Shape, owner: str) -> Array:
    """`x`, whose last axes a graph checks as it runs, if it did not know them when traced.

    An axis of size 1 would otherwise broadcast. None among the `sizes` is any size.
    """
    if not tf.is_symbolic_tensor(x):
        return x
    wanted = tf.TensorShape([*[None] * (len(x.shape) - len(sizes)), *sizes])
    if tf.TensorShape(x.shape).is_subtype_of(wanted):
        return x
    if in_xla():
        return tf.ensure_shape(x, wanted)
    ops = ops_for(x)
    for axis, (got, size) in enumerate(zip(ops.shape(x), wanted, strict=True)):
        if size is not None:
            message = f"{owner} got {{}} values on axis {axis}, but takes {size}. Check its shape."
            x = ops.raise_if(got != size, got, message, then=x)
    # From `ensure_shape` or a reshape, TensorFlow's optimizer would infer that the check passes.
    return tf.slice(x, [0] * len(wanted), [-1 if size is None else size for size in wanted])


def as_fixed_vectors(spec: FeatureSpec, column: Column) -> Column:
    """Lists as the vectors of floats that `spec` takes, if it does. An empty one is all missing."""
    if len(column.splits) != 1 or None in spec.shape or "float" not in spec.dtype:
        return column
    values, (splits,) = column.values, column.splits
    ops = ops_for(values)
    if ops is NUMPY:
        return pad_missing_rows(column, spec.shape)
    if column.is_strings or len(spec.shape) != len(values.shape):
        return column
    width, lengths = spec.shape[0], splits[1:] - splits[:-1]
    message = f"{column.owner} got a list of {{}}, but takes {width} values a row, or none."
    values = ops.raise_if((lengths != width) & (lengths != 0), lengths, message, values)
    floats = values if is_float(ops.dtype(values)) else ops.cast(values, np.float64)
    return fit_to_length(column.with_values(floats), width, padding=np.nan)


def check_shape(spec: FeatureSpec, column: Column) -> Column:
    """The column, unless its rows are of another shape than the spec's."""
    spec.check(column)
    if not column.is_dense or type(column.values) is np.ndarray:
        return column
    return column.with_values(with_sizes(column.values, spec.shape, column.owner), column.missing)


def row_count(column: Column) -> Size:
    if column.is_sparse:
        return column.dense_shape[0]
    edges = column.splits[0] if column.splits else column.values
    size = ops_for(edges).shape(edges)[0]
    return size - 1 if column.splits else size


def with_same_rows(columns: Sequence[Column], owner: str) -> list[Column]:
    """The columns, checked to be of one length when the graph that they are in runs."""
    ops = ops_for(columns[0].values)
    counts = list(map(row_count, columns))
    if len(counts) == 1 or all(isinstance(n, int) and n == counts[0] for n in counts):
        return list(columns)
    first, *others = [ops.cast(count, np.int64) for count in counts]
    rest = others[0] if len(others) == 1 else ops.stack(others, 0)
    message = f"{owner} got columns that differ in their number of rows, one having {{}}."
    checked = ops.raise_if(rest != first, rest, message, [c.values for c in columns])
    return [c.with_values(values, c.missing) for c, values in zip(columns, checked, strict=True)]
