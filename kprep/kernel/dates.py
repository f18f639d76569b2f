"""The parts of a date, from seconds since 1970."""

import numpy as np

from kprep.columns import Array, Column
from kprep.columns.times import NOT_A_TIME
from kprep.kernel.ops import ops_for

PART_LABELS = {
    "month": ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec"),
    "day": tuple(f"day {day}" for day in range(1, 32)),
    "day_of_year": tuple(f"day {day} of the year" for day in range(1, 367)),
    "weekday": ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"),
    "hour": tuple(f"{hour}h" for hour in range(24)),
}
# The years 1 to 9999.
EARLIEST, LATEST = -62_135_596_800, 253_402_300_799
DAY = 86_400
# The days around the ends of February 1900 and 2000, and the middle of each month of 1969.
_PROBE_DAYS = (*range(-25_510, -25_506), *range(11_014, 11_019), *range(-350, 0, 30))
PROBE_TIMES = tuple(day * DAY + shift for day in _PROBE_DAYS for shift in (-1, 0))
# The calendar repeats after this many days, which are 400 years.
_CYCLE = 146_097
# From the first of March of the year 0 to 1970.
_DAYS_SINCE_MARCH = 719_468
_MARCH_TO_JANUARY = 306


def checked_seconds(column: Column) -> Column:
    """Integer times as int64, with NaT marked as missing. Those past any calendar raise."""
    ops = ops_for(column.values)
    seconds = ops.cast(column.values, np.int64)
    gaps = seconds == NOT_A_TIME
    seconds = ops.where(gaps, np.int64(0), seconds)
    message = (
        f"{column.owner} got {{}}, which as seconds since 1970 is outside the years 1 to 9999. "
        'Pass dates, or divide finer ticks down to seconds, as time_unit="s" does in to_dataset.'
    )
    seconds = ops.raise_if((seconds < EARLIEST) | (seconds > LATEST), seconds, message, seconds)
    missing = gaps if column.missing is None else gaps | column.missing
    return column.with_values(seconds, ops.if_any(missing))


def date_part(seconds: Array, part: str) -> Array:
    """The position of a part of each int64 time among its `PART_LABELS`."""
    if part == "hour":
        return seconds % DAY // 3600
    days = seconds // DAY
    if part == "weekday":
        # 1970 began on a Thursday.
        return (days + 3) % 7
    # Counted from March within the cycle, so that a leap day ends its year.
    day = (days + _DAYS_SINCE_MARCH) % _CYCLE
    year = (day - day // 1460 + day // 36_524 - day // 146_096) // 365
    since_march = day - _days_before_year(year)
    month = (since_march * 5 + 2) // 153
    if part == "month":
        return (month + 2) % 12
    if part == "day":
        return since_march - _days_before_month(month)
    january = _days_before_year(year - 1 + since_march // _MARCH_TO_JANUARY) + _MARCH_TO_JANUARY
    return day - january


def days_since_1970(year: Array, month: Array, day: Array) -> Array:
    """Months and days count from 1."""
    months = year * 12 + month - 3
    days = _days_before_year(months // 12) + _days_before_month(months % 12)
    return days + day - (1 + _DAYS_SINCE_MARCH)


# In both, years start in March.
def _days_before_year(year: Array) -> Array:
    return year * 365 + year // 4 - year // 100 + year // 400


def _days_before_month(month: Array) -> Array:
    return (month * 153 + 2) // 5
