"""Turns a column of numbers into ids, and checks them."""

import numpy as np

from kprep.columns import Array, Column, cast_exact
from kprep.columns.numbers import is_float
from kprep.kernel.ops import NUMPY, ops_for
from kprep.kernel.ops.numpy import all_below

# An id that lights no column.
DROPPED = -1
REDUCING_MODES = ("multi_hot", "count", "tf_idf")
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
    return column.with_values(integers, ops.if_any(missing)), broken if ops.is_xla() else None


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
    return has_floats and ops.if_any(ops.isnan(column.values)) is not None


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
        if missing is None and ops is not NUMPY and not ops.is_xla():
            return column.with_values(wide)
    if missing is not None:
        outside |= missing
        if not (ignore or drops_missing(column, output_mode)):
            message = f"{column.owner} got a missing value ({{}}), which is no id. Fill it, or "
            wide = raise_if_missing(missing, message + _IGNORE_HINT, then=wide)
    return column.with_values(drop_where(broken, drop_where(outside, wide)), missing)


def raise_if_missing(missing: Array, message: str, then: Array) -> Array:
    """As `Ops.raise_if`, with "nan" in the message's `{}`."""
    ops = ops_for(then)
    return ops.raise_if(missing, ops.cast(missing, np.float32) * np.nan, message, then=then)


def cast_checked(values: Array, dtype: np.dtype, owner: str) -> Array:
    """Casts numbers on any engine. A float dtype may round them, and any other change raises."""
    if type(values) is np.ndarray and values.dtype == dtype:
        return values
    ops = ops_for(values)
    if ops is NUMPY:
        return cast_exact(np.asarray(values), dtype, owner)
    given, cast = ops.dtype(values), ops.cast(values, dtype)
    if is_float(dtype) or np.can_cast(given, dtype):
        return cast
    changed = ops.cast(cast, given) != values
    if dtype.kind != "b":
        # Between signed and unsigned integers, the way there and back keeps the bits.
        changed |= (ops.cast(cast, np.float32) < 0) != (ops.cast(values, np.float32) < 0)
    message = f"{owner} got {{}}, which {dtype} cannot hold. Use a dtype that can."
    return ops.raise_if(changed, values, message, then=cast)
