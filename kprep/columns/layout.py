"""Moves known columns between dense and ragged layouts, by their offsets alone."""

import math
from typing import Any

import numpy as np

from kprep.columns.column import CodedStrings, Column, Shape
from kprep.columns.numbers import is_float, splits_of
from kprep.columns.python import placeholder


def ragged_rank(shape: Shape) -> int:
    """The last axis past the batch whose size varies, or 0."""
    return max((axis for axis, size in enumerate(shape) if size is None), default=0)


def with_layout(column: Column, shape: Shape | None, ragged_axes: int) -> Column:
    """The same rows with splits for the first `ragged_axes` axes past the batch, and no more."""
    got = column.shape
    if shape is not None and 0 < len(got) < len(shape) and column.is_blank:
        # Rows that are all missing or empty show nothing of the axes within them.
        sizes = (*column.values.shape, *(size or 0 for size in shape[len(got) :]))
        column = column.with_values(np.full(sizes, np.nan), np.ones(sizes, bool))
    rank = len(column.shape)
    if 0 < ragged_axes >= rank or (shape is not None and len(shape) != rank):
        raise _shape_error(column.owner, got, shape)
    while len(column.splits) < ragged_axes:
        rows, length, *inner = column.values.shape
        splits = (*column.splits, np.arange(rows + 1, dtype=np.int64) * length)
        column = column.reshape((rows * length, *inner))
        column.splits = splits
    for axis in range(len(column.splits), 0, -1):
        wanted = None if shape is None else shape[axis]
        if axis <= ragged_axes and wanted is None:
            continue
        lengths = np.diff(column.splits[axis - 1])
        length = int(lengths[0]) if len(lengths) else wanted or 0
        if (lengths != length).any():
            raise ValueError(
                f"{column.owner} got lists of {lengths.min()} to {lengths.max()} items on axis "
                f"{axis}, where its spec takes one length. Pass a spec that is ragged there."
            )
        if wanted not in (None, length):
            raise _shape_error(column.owner, (*got[:axis], length, *got[axis + 1 :]), shape)
        if axis > ragged_axes:
            column = column.reshape((len(lengths), length, *column.values.shape[1:]))
            column.splits = column.splits[:-1]
    return column


def dense_if_even(column: Column) -> Column:
    """Known lists of one length as a dense column. Any other column is given back."""
    if len(column.splits) != 1 or not isinstance(column.splits[0], np.ndarray):
        return column
    lengths = np.diff(column.splits[0])
    if not len(lengths) or np.ptp(lengths) or not hasattr(column.values, "reshape"):
        return column
    dense = column.reshape((len(lengths), int(lengths[0]), *column.values.shape[1:]))
    dense.splits = ()
    return dense


def pad_missing_rows(column: Column, shape: Shape | None = None) -> Column:
    """Known vectors as a dense column, in which each value of a missing one is missing.

    Lists that are neither empty nor of `shape`, by default the longest's, are given back.
    """
    got = column.shape
    if not got or got[1:] == shape or column.is_sparse:
        return column
    if shape is not None and cells_in_row(got) == 1 and column.is_blank:
        # Rows that are all missing show nothing of the axes within them.
        sizes: Any = (got[0], *shape)
        return Column(np.full(sizes, np.nan), column.owner, np.ones(sizes, bool), from_lists=True)
    column = dense_if_even(column)
    values = column.values
    if len(column.splits) != 1 or not isinstance(values, np.ndarray | CodedStrings):
        return column
    lengths = np.diff(column.splits[0])
    width: Any = shape[0] if shape else lengths.max(initial=0)
    is_whole = lengths == width
    if not len(lengths) or lengths[~is_whole].any():
        return column
    sizes, is_given = (len(lengths), width, *values.shape[1:]), np.repeat(is_whole, width)
    dense = np.full((len(is_given), *sizes[2:]), placeholder(values.dtype), values.dtype)
    missing = np.ones(dense.shape, bool)
    dense[is_given] = values.decode() if isinstance(values, CodedStrings) else values
    missing[is_given] = False if column.missing is None else column.missing
    return Column(dense, column.owner, missing, from_lists=True).reshape(sizes)


def missing_as_empty(singles: Column) -> Column:
    """One value a row as lists, since a batch whose lists are all missing looks just so."""
    is_known = isinstance(singles.values, np.ndarray | CodedStrings)
    missing = missing_of(singles) if is_known else None
    if missing is None:
        return singles
    is_given = ~missing
    lengths = is_given[:, 0].astype(np.int64)
    return Column(
        singles.values[is_given], singles.owner, splits=(splits_of(lengths),), from_lists=True
    )


def missing_of(column: Column) -> np.ndarray | None:
    """Marks the missing values, NaN among them. None if there are none."""
    missing = column.missing
    if is_float(column.values.dtype):
        missing = np.isnan(column.values) if missing is None else missing | np.isnan(column.values)
    return np.asarray(missing) if missing is not None and missing.any() else None


def drop_items(column: Column, missing: np.ndarray) -> Column:
    """A ragged column with its innermost lists shortened by the `missing` items."""
    kept_before = np.concatenate([[0], np.cumsum(~missing)])
    result = column.with_values(column.values[~missing])
    result.splits = (*column.splits[:-1], kept_before[column.splits[-1]])
    return result


def cells_in_row(shape: Shape) -> int:
    """The values in one row, with each ragged axis counted as one."""
    return math.prod(size or 1 for size in shape[1:])


def _shape_error(owner: str, got: Shape, wanted: Shape | None) -> ValueError:
    return ValueError(
        f"{owner} got shape {got}, but its spec has shape {wanted}. Pass a spec that fits it."
    )
