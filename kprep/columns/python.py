"""Python scalars, nested lists and NumPy arrays, read as columns."""

import contextlib
import itertools
import math
import numbers
import sys
from collections.abc import Sequence
from datetime import date, time, timedelta
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa

from kprep.columns.arrow import read_arrow
from kprep.columns.column import CodedStrings, Column, decoded, placeholder
from kprep.columns.numbers import exact_decimals, exact_floats, splits_of
from kprep.columns.packed import Packed
from kprep.columns.strings import shortened
from kprep.columns.times import zone_of

_TEXT = frozenset({str, bytes})
_SCALARS = (str, bytes, numbers.Number, np.generic, date, time, timedelta, type(None))
_MAX_RANK = 32
# Fewer strings than this are quicker left as Python objects.
_WORTH_ARROW = 2048
_SAMPLE = 128
# Longer strings are converted more quickly by Arrow than by joining them.
_SHORT = 16


def read_numpy(array: np.ndarray, owner: str) -> Column:
    if isinstance(array, np.ma.MaskedArray):
        return _read_masked(array, owner)
    kind = array.dtype.kind
    if kind in "US":
        return Column(array.astype(object), owner)
    if kind in "Mm":
        missing = np.isnat(array)
        return Column(array, owner, missing if missing.any() else None)
    if array.dtype.names is not None:
        raise TypeError(f"{owner} got a structured array. Pass one of {array.dtype.names}.")
    if kind not in "OT":
        if not array.dtype.isnative:
            array = array.astype(array.dtype.newbyteorder("="))
        return Column(np.asarray(array), owner)
    if kind == "O" and array.size >= _WORTH_ARROW and isinstance(array.flat[0], str):
        with contextlib.suppress(pa.ArrowException, TypeError, ValueError):
            return _read_many_strings(array.ravel(), owner).reshape(array.shape)
    items = array.ravel().tolist()
    types = set(map(type, items))
    if types <= _TEXT:
        return Column(array.astype(object, copy=False), owner)
    if any(map(_is_sequence, types)):
        return read_python(array.tolist(), owner)
    return _read_scalars(items, types, owner).reshape(array.shape)


def _read_many_strings(objects: np.ndarray, owner: str) -> Column:
    """Raises unless the objects are text or missing."""
    # An object array's bytes are addresses, and readers of files give equal strings one address.
    # Where addresses repeat, only one string for each needs to be converted.
    sample = np.frombuffer(objects[:_SAMPLE].tobytes(), np.uintp).tolist()
    if len(set(sample)) < _SAMPLE * 3 // 4:
        places, codes = _by_address(np.frombuffer(objects.tobytes(), np.uintp))
        strings = pa.array(objects[places], pa.large_string(), from_pandas=True)
        if strings.null_count:
            return read_arrow(strings.dictionary_encode().take(codes), owner)
        return Column(CodedStrings(strings, codes), owner)
    are_short = sum(len(x) for x in objects[:_SAMPLE] if isinstance(x, str)) < _SHORT * _SAMPLE
    packed = Packed.of_objects(objects) if are_short else None
    if packed is None:
        return read_arrow(pa.array(objects, pa.large_string(), from_pandas=True), owner)
    return Column(CodedStrings.of(packed, -1, objects), owner)


def _by_address(addresses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """One place for each distinct address, and each item's number among those."""
    coded = pa.array(addresses).dictionary_encode()
    codes = coded.indices.to_numpy().astype(np.intp)
    places = np.empty(len(coded.dictionary), np.intp)
    places[codes] = np.arange(len(codes))
    return places, codes


def read_python(data: object, owner: str) -> Column:
    """Reads a scalar or nested lists, a level at a time. Unequal lengths give a ragged column."""
    items: Sequence[Any] = [data]
    levels: list[np.ndarray] = []
    has_missing_list = False
    while True:
        types = set(map(type, items))
        if not any(map(_is_sequence, types)):
            column = _read_scalars(items, types, owner)
            break
        if len(levels) == _MAX_RANK:
            raise ValueError(f"{owner} got lists nested more than {_MAX_RANK} deep.")
        if not types <= {list, tuple}:
            items = [_as_list_or_scalar(item) for item in items]
            if not any(isinstance(item, list | tuple | np.ndarray) for item in items):
                continue
            has_missing_list |= any(map(is_missing, items))
            items = [_as_row(item, owner) for item in items]
        levels.append(np.fromiter(map(len, items), np.int64, len(items)))
        if _are_like_vectors(items):
            column = read_numpy(np.concatenate(items), owner)
            break
        items = items[0] if len(items) == 1 else list(itertools.chain.from_iterable(items))

    column.from_lists = bool(levels)
    inner: list[int] = []
    # A missing list is an empty row, which only a ragged column can hold.
    while levels and (len(levels) == 1 or not has_missing_list) and np.ptp(levels[-1]) == 0:
        inner.insert(0, int(levels.pop()[0]))
    if not levels:
        return column.reshape(inner)
    column = column.reshape([int(levels[-1].sum()), *inner])
    column.splits = tuple(splits_of(lengths) for lengths in levels[1:])
    return column


def is_missing(value: object) -> bool:
    if value is None:
        return True
    if isinstance(value, float | np.floating | Decimal):
        return math.isnan(value)
    if isinstance(value, np.datetime64 | np.timedelta64):
        return bool(np.isnat(value))
    pandas = sys.modules.get("pandas")
    return pandas is not None and (value is pandas.NA or value is pandas.NaT)


def _is_sequence(kind: type) -> bool:
    if issubclass(kind, _SCALARS):
        return False
    return issubclass(kind, list | tuple | range) or hasattr(kind, "__array__")


def _as_list_or_scalar(item: Any) -> object:
    if isinstance(item, list | tuple) or not _is_sequence(type(item)):
        return item
    if isinstance(item, np.ma.MaskedArray):
        return item.tolist()
    array = np.asarray(item.detach().cpu() if hasattr(item, "detach") else item)
    return array if array.ndim else array[()]


def _as_row(item: object, owner: str) -> Sequence[object] | np.ndarray:
    if isinstance(item, list | tuple | np.ndarray):
        return item
    if is_missing(item):
        return ()
    raise ValueError(
        f"{owner} got lists beside the single value {shortened(item)}. Make every row a list."
    )


def _are_like_vectors(rows: Sequence[object]) -> bool:
    """Whether NumPy can join the rows without changing a dtype."""
    first = rows[0]
    return isinstance(first, np.ndarray) and all(
        isinstance(row, np.ndarray) and row.ndim == 1 and row.dtype == first.dtype for row in rows
    )


def _read_scalars(items: Sequence[object], types: set[type], owner: str) -> Column:
    if types and types <= _TEXT:
        return Column(np.fromiter(items, object, len(items)), owner)
    if types <= {float}:
        return Column(np.array(items, np.float64), owner)
    missing, has_floats = None, float in types
    if not types <= {int, bool}:
        marks = np.fromiter(map(is_missing, items), bool, len(items))
        if marks.any():
            missing = marks
            items = list(itertools.compress(items, (~marks).tolist()))
            types = set(map(type, items))
    present = _typed_array(items, types, owner)
    zone = zone_of(items) if present.dtype.kind == "M" else None
    if missing is None:
        return Column(present, owner, time_zone=zone)
    if has_floats and present.dtype == np.int64 and np.abs(present / 2**53).max() < 1:
        # Small integers beside a NaN are floats, as they are to NumPy.
        present = present.astype(np.float64)
    values = np.full(len(missing), placeholder(present.dtype), present.dtype)
    values[~missing] = present
    return Column(values, owner, missing, time_zone=zone)


def _typed_array(items: Sequence[Any], types: set[type], owner: str) -> np.ndarray:
    def all_are(*bases: type) -> bool:
        return all(issubclass(kind, bases) for kind in types)

    if not types:
        return np.empty(0, np.float64)
    if all_are(str, bytes):
        return np.fromiter(items, object, len(items))
    if all_are(bool, np.bool_) or (len(types) == 1 and all_are(np.generic)):
        return np.array(items)
    if all_are(int, np.integer, np.bool_):
        return _integers(items, owner)
    if all_are(numbers.Real, Decimal, np.bool_):
        whole = [item for item in items if isinstance(item, int | np.integer)]
        exact_floats(_integers(whole, owner), owner)
        floats = np.array(items, np.float64)
        has_decimals = any(issubclass(kind, Decimal) for kind in types)
        return exact_decimals(floats, lambda: items, owner) if has_decimals else floats
    if all_are(numbers.Complex):
        return np.array(items, np.complex128)
    if all_are(date, np.datetime64):
        # Dates keep their wall-clock time, as they do when read through Arrow.
        naive = [x.replace(tzinfo=None) if getattr(x, "tzinfo", None) else x for x in items]
        return np.array(naive, "datetime64[us]")
    if all_are(timedelta, np.timedelta64):
        if any(getattr(x, "nanoseconds", 0) for x in items):
            # NumPy reads a pandas Timedelta only to the microsecond.
            return np.array([getattr(x, "asm8", x) for x in items], "timedelta64[ns]")
        return np.array(items, "timedelta64[us]")
    if all_are(time):
        seconds = [(x.hour * 60 + x.minute) * 60 + x.second for x in items]
        ticks = [whole * 10**6 + x.microsecond for whole, x in zip(seconds, items, strict=True)]
        return np.array(ticks, "timedelta64[us]")
    names = ", ".join(sorted(kind.__name__ for kind in types))
    raise TypeError(f"{owner} got values of type {names}. Pass only strings or only numbers.")


def _integers(items: Sequence[Any], owner: str) -> np.ndarray:
    whole = list(map(int, items))
    for dtype in (np.int64, np.uint64):
        try:
            return np.array(whole, dtype)
        except OverflowError:
            continue
    raise ValueError(
        f"{owner} got integers from {min(whole)} to {max(whole)}, which 64 bits cannot hold. "
        "Pass them as strings."
    )


def _read_masked(array: np.ma.MaskedArray, owner: str) -> Column:
    column = read_numpy(np.asarray(array.data), owner)
    missing = np.ma.getmaskarray(array)
    if column.missing is not None:
        missing = missing | column.missing
    values = decoded(column.values).copy()
    values[missing] = placeholder(values.dtype)
    return column.rearranged(values, missing)
