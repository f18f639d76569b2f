"""Turns a column of numbers into ids, and checks them."""

import numpy as np

from kprep.columns import Array, Column
from kprep.columns.numbers import is_float
from kprep.kernel.ops import NumpyOps, in_xla, ops_for

# An id that lights no column.
DROPPED = -1
REDUCING_MODES = ("multi_hot", "count", "tf_idf")
_UNSIGNED = {width: np.dtype(f"u{width}") for width in (1, 2, 4, 8)}
# Under this many values, `argmax` is quicker than `max`, which is slow to start.
_FEW = 4096
_IGNORE_HINT = 'pass out_of_range="ignore" to drop such ids.'


def as_integers(column: Column) -> tuple[Column, Array | None]:
    """The column with integer values, NaN being missing.

    A float that is no whole number raises. Under XLA it cannot, and the second result marks it.
    """
    values = column.values
    if column.is_strings:
        if not column.is_blank:
            raise TypeError(
                f"{column.owner} got strings, but takes integers. Turn them into ids first, "
                "with StringLookup or Hashing."
            )
        return column.with_values(np.zeros(values.shape, np.int64), column.missing), None
    ops = ops_for(values)
    dtype = ops.dtype(values)
    if dtype.kind in "iu":
        return column, None
    if dtype.kind == "b":
        return column.with_values(ops.cast(values, np.int64), column.missing), None
    if not is_float(dtype):
        raise TypeError(f"{column.owner} got {dtype} values, but takes integers. Convert them.")
    if dtype.itemsize < 4:
        values = ops.cast(values, np.float32)
    missing = ops.isnan(values)
    whole = (ops.floor(values) == values) & (values >= -(2.0**63)) & (values < 2.0**63)
    broken = ~(whole | missing)
    values = ops.raise_if(
        broken,
        values,
        f"{column.owner} got {{}}, which is not a whole number within int64. Round such values, "
        "or put them in bins with Discretization.",
        then=values,
    )
    integers = ops.cast(ops.where(whole, values, ops.zeros_like(values)), np.int64)
    if ops is NumpyOps:
        return column.with_values(integers, missing if missing.any() else None), None
    return column.with_values(integers, missing), broken if in_xla() else None


def drop_where(marks: Array | None, ids: Array) -> Array:
    if marks is None:
        return ids
    ops = ops_for(ids)
    return ops.where(marks, np.int64(DROPPED), ops.cast(ids, np.int64))


def drops_missing(column: Column, output_mode: str) -> bool:
    """Whether missing values stand in lists, and so are left out instead of given an id."""
    return bool(column.splits) or (column.from_lists and output_mode in REDUCING_MODES)


def may_miss(column: Column) -> bool:
    """Whether it holds a missing value, NaN among them, or in a graph might."""
    if column.missing is not None or column.is_strings:
        return column.missing is not None
    ops = ops_for(column.values)
    has_floats = is_float(ops.dtype(column.values))
    return has_floats and (ops is not NumpyOps or bool(np.isnan(column.values).any()))


def checked_ids(column: Column, output_mode: str, depth: int, ignore: bool, size: str) -> Column:
    """The column as ids that are in `[0, depth)` or `DROPPED`.

    Args:
        ignore: Whether to drop ids that are missing or out of range, instead of raising.
        size: The caller's name for `depth`.
    """
    ids = column.values
    is_plain = type(ids) is np.ndarray and ids.dtype.kind in "iu" and column.missing is None
    if is_plain and all_below(ids, depth):
        return column
    column, broken = as_integers(column)
    ids, missing = column.values, column.missing
    ops = ops_for(ids)
    wide = ops.cast(ids, np.int64)
    outside = (wide < 0) | (wide >= depth)
    if not ignore:
        message = f"{column.owner} got id {{}}, outside [0, {depth}). Raise {size}, or "
        wide = ops.raise_if(outside, ids, message + _IGNORE_HINT, then=wide)
        if missing is None and ops is not NumpyOps and not in_xla():
            return column.with_values(wide)
    if missing is not None:
        outside |= missing
        if not (ignore or drops_missing(column, output_mode)):
            message = f"{column.owner} got a missing value ({{}}), which is no id. Fill it, or "
            nan = ops.cast(wide, np.float32) * np.float32("nan")
            wide = ops.raise_if(missing, nan, message + _IGNORE_HINT, then=wide)
    return column.with_values(drop_where(broken, drop_where(outside, wide)), missing)


def all_below(ids: np.ndarray, depth: int) -> bool:
    """Whether all ids are in `[0, depth)`, in one pass: unsigned, a negative id is a huge one."""
    if not ids.size:
        return True
    width = ids.itemsize
    unsigned = ids.view(_UNSIGNED[width])
    largest = unsigned.item(unsigned.argmax()) if ids.size < _FEW else int(unsigned.max())
    return largest < depth and largest < 1 << (8 * width - (ids.dtype.kind == "i"))


def has_dropped(ids: np.ndarray) -> bool:
    if not ids.size:
        return False
    return bool((ids.item(ids.argmin()) if ids.size < _FEW else ids.min()) < 0)
