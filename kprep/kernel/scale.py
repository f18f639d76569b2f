"""Standardising and rescaling, written with operators so that any backend's tensors can run it."""

import math
from collections.abc import Sequence

import numpy as np

from kprep.columns import Array, Column
from kprep.columns.numbers import check_numbers, is_float
from kprep.kernel.ops import Ops, ops_for


def as_numbers(column: Column) -> Column:
    """The column with real values, NaN being marked as missing."""
    values = column.values
    if column.is_strings and column.is_blank:
        return column.with_values(np.full(values.shape, np.nan), np.ones(values.shape, bool))
    ops = ops_for(values)
    dtype = None if column.is_strings else ops.dtype(values)
    check_numbers(dtype, column.owner)
    if dtype is None or not is_float(dtype):
        return column
    return column.with_values(values, ops.if_any(ops.isnan(values)))


def as_vectors(lists: Column, factor_shape: Sequence[int]) -> Array:
    """A ragged column's values, in a shape that factors of `factor_shape` line up with."""
    values = lists.values
    ops = ops_for(values)
    count, *inner = ops.shape(values)
    *outer, width = [1, *factor_shape[: max(len(factor_shape) - len(inner), 0)]]
    if math.prod(outer) != 1:
        raise ValueError(
            f"{lists.owner} has factors of shape {tuple(factor_shape)}, but got lists of shape "
            f"{lists.shape}. Pass a dense array."
        )
    if width == 1:
        return values
    lengths = lists.splits[-1][1:] - lists.splits[-1][:-1]
    message = (
        f"{lists.owner} has factors for {width} features, but got a list of {{}}. Give each row "
        "a value for every feature."
    )
    values = ops.raise_if((lengths != width) & (lengths != 0), lengths, message, then=values)
    return ops.reshape(values, [count // width, width, *inner])


def working_dtype(input_dtype: str, output_dtype: str) -> str:
    """float64 where float32 would round the input or the output."""
    is_wide = input_dtype in ("int32", "uint32", "int64", "uint64", "float64")
    return "float64" if is_wide or output_dtype == "float64" else "float32"


def deviation_of(ops: Ops, variance: Array, floor: float, dtype: str) -> Array:
    """The square root of `variance`, or `floor` if that is more."""
    deviation = ops.sqrt(variance)
    # With operators, as `keras.ops.maximum` cuts float64 to 32 bits on torch.
    return deviation + ops.cast(deviation < floor, dtype) * (floor - deviation)


def standardize(
    ops: Ops, x: Array, mean: Array, residue: Array, deviation: Array, invert: bool, fill: bool
) -> Array:
    """Standardises `x`, or undoes that.

    Args:
        residue: What `mean` lost when it was rounded to the dtype of a weight.
        fill: Whether NaN stands for the mean.
    """
    centred = x if invert else (x - mean) - residue
    if fill:
        gaps = ops.if_any(ops.isnan(centred))
        if gaps is not None:
            centred = ops.where(gaps, ops.zeros_like(centred), centred)
    return (centred * deviation + residue) + mean if invert else centred / deviation
