"""The parts of a date, from seconds since 1970."""

from kprep.columns import Array

PART_LABELS = {
    "month": ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec"),
    "weekday": ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"),
    "hour": tuple(f"{hour}h" for hour in range(24)),
}
# The years 1 to 9999.
EARLIEST, LATEST = -62_135_596_800, 253_402_300_799
_DAY = 86_400
# The calendar repeats after this many days, which are 400 years.
_CYCLE = 146_097
# From the first of March of the year 0 to 1970.
_DAYS_SINCE_MARCH = 719_468


def date_part(seconds: Array, part: str) -> Array:
    """The position of each int64 time's month, weekday or hour among `PART_LABELS`."""
    if part == "hour":
        return seconds % _DAY // 3600
    days = seconds // _DAY
    if part == "weekday":
        # 1970 began on a Thursday.
        return (days + 3) % 7
    # Counted from March within the cycle, so that a leap day ends its year.
    day = (days + _DAYS_SINCE_MARCH) % _CYCLE
    year = (day - day // 1460 + day // 36_524 - day // 146_096) // 365
    day = day - (year * 365 + year // 4 - year // 100)
    return ((day * 5 + 2) // 153 + 2) % 12
