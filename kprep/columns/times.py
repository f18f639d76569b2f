"""Dates, times and durations: on the wall clock, and in seconds."""

import warnings
from collections.abc import Sequence
from datetime import datetime
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kprep.columns.column import CodedStrings, Column
from kprep.columns.strings import shortened

# A missing time among integers, as NumPy's NaT is held.
NOT_A_TIME = np.int64(-(2**63))
# Arrow follows a zone's listed changes, which end here, and not its rule for the years after.
_LAST_LISTED = np.datetime64("2037-12-31")
# The last that Python's dates hold in every zone.
_LAST_IN_PYTHON = np.datetime64("9999-12-30")
# By their number of digits. Ten digits are left out, as today's seconds since 1970 have ten.
_DIGIT_FORMS = {len(form): form for form in ("YYYY", "YYYYMM", "YYYYMMDD", "YYYYMMDDhhmm")}
# The digits, least and most of a year, month, day, hour and minute.
_DIGIT_PARTS = ((4, 1900, 2100), (2, 1, 12), (2, 1, 31), (2, 0, 23), (2, 0, 59))


def on_wall_clock(times: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """Timestamps that have a zone, as its clocks show them."""
    local, utc = (x.to_numpy(zero_copy_only=False) for x in (pc.local_timestamp(times), times))
    is_late, zone = utc > _LAST_LISTED, times.type.tz
    if zone.startswith(("+", "-")) or not is_late.any():
        return local
    # Clocks change only on a quarter of an hour.
    late = np.minimum(utc[is_late].astype("M8[s]"), _LAST_IN_PYTHON).view(np.int64)
    starts, places = np.unique(late - late % 900, return_inverse=True)
    offsets = [datetime.fromtimestamp(at, ZoneInfo(zone)).utcoffset() for at in starts.tolist()]
    local = local.copy()
    local[is_late] = utc[is_late] + np.array(offsets, "m8[s]")[places]
    return local


def zone_of(times: Sequence[object]) -> str | None:
    """The zone that Python's times share, by Arrow's name for it. None if they share none."""
    zones = {id(zone): zone for zone in (getattr(time, "tzinfo", None) for time in times)}
    first = next(iter(zones.values()), None)
    if first is None or len(set(map(str, zones.values()))) > 1:
        return None
    try:
        return pa.scalar(datetime(2000, 1, 1, tzinfo=first)).type.tz
    except (pa.ArrowException, NotImplementedError):
        return str(first)


def durations_as_floats(column: Column, unit: str = "s") -> Column:
    """Known durations as float64 counts of `unit`, with fractions. Others are given back."""
    values = column.values
    if not isinstance(values, np.ndarray) or values.dtype.kind != "m":
        return column
    return column.with_values(np.asarray(values / np.array(1, f"m8[{unit}]")), column.missing)


def share_in_one_second(seconds: np.ndarray, weights: np.ndarray) -> float:
    """The largest share of the weights that flooring merges, of sorted and distinct `seconds`."""
    _, places, sizes = np.unique(np.floor(seconds), return_inverse=True, return_counts=True)
    return np.bincount(places, weights)[sizes > 1].max(initial=0) / max(weights.sum(), 1)


def warn_of_merged_durations(column: Column) -> None:
    """Warns if whole seconds would make many of these durations equal."""
    floats = durations_as_floats(column)
    if floats is column:
        return
    seconds = floats.values[~np.isnan(floats.values)]
    if share_in_one_second(*np.unique(seconds, return_counts=True)) > 0.25:
        warnings.warn(
            f"{column.owner} counts whole seconds, in which many of its durations are equal. Use "
            "FeatureSpace.float_discretized, which keeps fractions of a second.",
            stacklevel=2,
        )


def warn_of_fine_ticks(column: Column, boundaries: Sequence[float]) -> None:
    """Warns if most known integers are too far past `boundaries`, in seconds, to be seconds."""
    values, longest = column.values, max(map(abs, boundaries), default=0)
    if not isinstance(values, np.ndarray) or values.dtype.kind not in "iu" or not longest:
        return
    if 2 * np.count_nonzero(np.abs(values) > 100 * longest) > np.count_nonzero(values):
        warnings.warn(
            f"{column.owner} got values that are mostly far past its last boundary, {longest:g} s. "
            "It reads integers as seconds: if they count a finer unit, pass durations, or "
            'time_unit="s" to to_tf.',
            stacklevel=2,
        )


def as_seconds(column: Column) -> Column:
    """Known times as int64 seconds, since 1970 for dates. Numbers are given back as they are.

    Strings are read as ISO 8601. A zone is dropped, so times are those on the wall clock.
    """
    values = column.values
    if column.is_strings:
        if isinstance(values, CodedStrings):
            values = values.in_use().map(lambda strings: _parsed(strings, column.owner))
        else:
            strings = np.asarray(values, object)
            values = _parsed(strings.ravel(), column.owner).reshape(strings.shape)
    if values.dtype.kind not in "Mm":
        _warn_of_dates_in_digits(column)
        return column
    missing = np.isnat(values)
    seconds = values.astype(f"{values.dtype.kind}8[s]").view(np.int64)
    result = column.with_values(np.where(missing, 0, seconds), missing if missing.any() else None)
    result.time_zone = column.time_zone
    return result


def _warn_of_dates_in_digits(column: Column) -> None:
    """Warns if every number reads as a year, and perhaps its month, day, hour and minute."""
    numbers = np.asarray(column.values).ravel()
    if column.missing is not None:
        numbers = numbers[~column.missing.ravel()]
    if numbers.dtype.kind not in "iuf" or not numbers.size:
        return
    highest = np.fmax.reduce(numbers)
    form = _DIGIT_FORMS.get(len(str(int(highest)))) if np.isfinite(highest) else None
    if form is None:
        return
    distinct = np.unique(numbers[~np.isnan(numbers)]).astype(np.int64)
    # A few durations may look like years or months by chance.
    if len(distinct) < (4 if len(form) <= len("YYYYMM") else 1):
        return
    digits_left = len(form)
    for width, least, most in _DIGIT_PARTS[: len(form) // 2 - 1]:
        digits_left -= width
        part = distinct // 10**digits_left % 10**width
        if part.min() < least or part.max() > most:
            return
    warnings.warn(
        f"{column.owner} got numbers such as {distinct[0]}, which look like dates in the form "
        f"{form}. It reads integers as seconds since 1970: convert them to dates first.",
        stacklevel=2,
    )


def _parsed(strings: np.ndarray, owner: str) -> np.ndarray:
    return np.array([_parsed_one(string, owner) for string in strings.tolist()], "M8[s]")


def _parsed_one(string: str | bytes, owner: str) -> object:
    if not string:
        return "NaT"
    try:
        text = string.decode() if isinstance(string, bytes) else string
        return datetime.fromisoformat(text).replace(tzinfo=None, microsecond=0)
    except ValueError:
        raise ValueError(
            f"{owner} got {shortened(string)}, which is not a date. Write it as 2024-12-31 or "
            "2024-12-31T23:59, or pass a column of dates."
        ) from None
