"""The parts of a date, from seconds since 1970."""

import numpy as np

from kprep.columns import Array
from kprep.kernel.ops import ops_for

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
MONTH_OF_DAY = (np.arange(_CYCLE).astype("M8[D]").astype("M8[M]").view(np.int64) % 12).astype("i1")


def date_part(seconds: Array, part: str) -> Array:
    """The position of each int64 time's month, weekday or hour among `PART_LABELS`."""
    if part == "hour":
        return seconds % _DAY // 3600
    days = seconds // _DAY
    if part == "weekday":
        # 1970 began on a Thursday.
        return (days + 3) % 7
    ops = ops_for(seconds)
    return ops.cast(ops.gather(MONTH_OF_DAY, days % _CYCLE), np.int64)
