"""Standardising and rescaling, written with operators so that any backend's tensors can run it."""

from typing import Any

import numpy as np

from kprep.columns import Array, Column
from kprep.columns.numbers import is_float
from kprep.kernel.ops import NumpyOps, ops_for


def as_numbers(column: Column) -> Column:
    """The column with real values, NaN being marked as missing."""
    values = column.values
    if column.is_strings and column.is_blank:
        return column.with_values(np.full(values.shape, np.nan), np.ones(values.shape, bool))
    ops = ops_for(values)
    dtype = None if column.is_strings else ops.dtype(values)
    if dtype is None or not (dtype.kind in "biu" or is_float(dtype)):
        got = "strings" if dtype is None else f"{dtype} values"
        raise TypeError(f"{column.owner} got {got}, but takes numbers. Convert them first.")
    if not is_float(dtype):
        return column
    missing = ops.isnan(values)
    return column.with_values(values, None if ops is NumpyOps and not missing.any() else missing)


def working_dtype(input_dtype: str, output_dtype: str) -> str:
    """float64 where float32 would round the input or the output."""
    is_wide = input_dtype in ("int32", "uint32", "int64", "uint64", "float64")
    return "float64" if is_wide or output_dtype == "float64" else "float32"


def standardize(
    ops: Any, x: Array, mean: Array, residue: Array, deviation: Array, invert: bool, fill: bool
) -> Array:
    """Standardises `x`, or undoes that.

    Args:
        residue: What `mean` lost when it was rounded to the dtype of a weight.
        fill: Whether NaN stands for the mean.
    """
    centred = x if invert else (x - mean) - residue
    if fill:
        centred = ops.where(ops.isnan(centred), ops.zeros_like(centred), centred)
    return (centred * deviation + residue) + mean if invert else centred / deviation
