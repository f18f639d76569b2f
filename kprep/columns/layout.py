"""Moves known columns between dense and ragged layouts, by their offsets alone."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from kprep.columns.column import Column, Shape, decoded, placeholder
from kprep.columns.numbers import is_float
from kprep.settings import check_bytes


def ragged_rank(shape: Shape) -> int:
    """The last axis past the batch whose size varies, or 0."""
    return max((axis for axis, size in enumerate(shape) if size is None), default=0)


def with_layout(column: Column, shape: Shape | None, ragged_axes: int) -> Column:
    """The same rows with splits for the first `ragged_axes` axes past the batch, and no more."""
    got = column.shape
    if shape is not None and 0 < len(got) < len(shape) and column.is_blank:
        column = _all_missing(column, (*column.values.shape, *shape[len(got) :]))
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
    """Known vectors as a dense column. An empty row becomes a vector of missing values.

    `shape` is that of a vector, and the longest row's by default. If some row is neither empty
    nor of that shape, the column is given back.
    """
    got = column.shape
    if not got or got[1:] == shape or column.is_sparse:
        return column
    if shape is not None and cells_in_row(got) == 1 and column.is_blank:
        return _as_vectors(_all_missing(column, (got[0], *shape)))
    column = dense_if_even(column)
    if len(column.splits) != 1 or not column.is_in_numpy:
        return column
    lengths = np.diff(column.splits[0])
    width = (shape[0] or 0) if shape else int(lengths.max(initial=0))
    is_given = lengths == width
    if not len(lengths) or lengths[~is_given].any():
        return column
    given = column.reshape((int(is_given.sum()), width, *column.values.shape[1:]))
    return _as_vectors(spread_rows(given, is_given))


def spread_rows(given: Column, is_given: np.ndarray) -> Column:
    """Known rows in the places that `is_given` marks, with rows of missing values between."""
    sizes, dtype = (len(is_given), *given.values.shape[1:]), given.values.dtype
    _check_size(sizes, given.owner)
    values = np.full(sizes, placeholder(dtype), dtype)
    values[is_given] = decoded(given.values)
    # One mark for each row takes no memory for each value.
    missing = np.broadcast_to(~is_given, sizes[::-1]).T
    if given.missing is not None:
        missing = missing.copy()
        missing[is_given] = given.missing
    return given.rearranged(values, missing)


def map_rows(function: Callable[[Column], Column], column: Column) -> Column:
    """`function` of a column, for one that gives dense rows and treats each row by itself.

    Where most rows are missing vectors, it sees only one of those, to keep its temporaries small.
    """
    missing = column.missing
    if not isinstance(missing, np.ndarray) or missing.ndim != 2 or not column.is_dense:
        return function(column)
    is_given = np.asarray(~missing.all(1))
    if missing.shape[1] < 2 or 2 * np.count_nonzero(is_given) >= len(is_given):
        return function(column)
    rows = np.append(np.argmin(is_given), np.flatnonzero(is_given))
    return function(column.indexed(rows)).indexed(np.cumsum(is_given) * is_given)


def _as_vectors(column: Column) -> Column:
    column.splits, column.from_lists = (), True
    return column


def _all_missing(blank: Column, shape: Shape) -> Column:
    """Missing values in `shape`. Rows that hold no value cannot show their own depth or width."""
    sizes = [size or 0 for size in shape]
    _check_size(sizes, blank.owner)
    return blank.with_values(np.full(sizes, np.nan), np.ones(sizes, bool))


def _check_size(sizes: Sequence[int], owner: str) -> None:
    # Counted as float32, so that whatever gives an output within the limit passes.
    rows, width = sizes[0], math.prod(sizes[1:])
    check_bytes(4 * rows * width, owner, f"{rows:,} rows of {width:,} values")


def missing_as_empty(singles: Column) -> Column:
    """Lists of one item each, with those whose item is missing made empty."""
    missing = missing_of(singles) if singles.is_in_numpy else None
    if missing is None:
        return singles
    return drop_items(with_layout(singles, None, 1), missing.ravel())


def missing_of(column: Column) -> np.ndarray | None:
    """Marks the missing values, NaN among them. None if there are none."""
    missing = column.missing
    if is_float(column.values.dtype):
        missing = np.isnan(column.values) if missing is None else missing | np.isnan(column.values)
    return np.asarray(missing) if missing is not None and missing.any() else None


def drop_items(column: Column, missing: np.ndarray) -> Column:
    """A ragged column with its innermost lists shortened by the `missing` items."""
    kept_before = np.concatenate([[0], np.cumsum(~missing)])
    result = column.rearranged(column.values[~missing], None)
    result.splits = (*column.splits[:-1], kept_before[column.splits[-1]])
    return result


def cells_in_row(shape: Shape) -> int:
    """The values in one row, with each ragged axis counted as one."""
    return math.prod(size or 1 for size in shape[1:])


def _shape_error(owner: str, got: Shape, wanted: Shape | None) -> ValueError:
    return ValueError(
        f"{owner} got shape {got}, but its spec has shape {wanted}. Pass a spec that fits it."
    )
