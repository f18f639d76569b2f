"""`DateDifference`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kprep.columns import Array, Column
from kprep.columns.times import as_seconds
from kprep.kernel.arguments import check_choice
from kprep.kernel.dates import DAY, PROBE_TIMES, checked_seconds
from kprep.kernel.ops import Ops
from kprep.layers.core.base import Example, register
from kprep.layers.core.numbers import NumberLayer
from kprep.plan import Reads, Value
from kprep.shims import to_column

_SECONDS = {"seconds": 1, "minutes": 60, "hours": 3600, "days": DAY, "weeks": 7 * DAY}


@register
class DateDifference(NumberLayer):
    """Gives the time from one date to another: `layer((end, start))` is `end - start`.

    It takes what `DateEncoding` takes, and reads the wall clock: pass times in UTC where a change
    to summer time must not count. A missing time gives NaN.

    Args:
        unit: "seconds", "minutes", "hours", "days" or "weeks".
        since: A date that is every row's start. The layer then takes one input.
        floor: Whether to round down to whole units.

    >>> ends, starts = ["2024-03-01", None], ["2024-02-27T12:00", "2024-01-01"]
    >>> keras.ops.convert_to_numpy(kprep.DateDifference()((ends, starts))).tolist()
    [2.5, nan]
    """

    encoding_name = "difference"

    def __init__(
        self, unit: str = "days", since: Any = None, *, floor: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        check_choice(self.owner, "unit", unit, tuple(_SECONDS))
        self.unit, self.floor = unit, bool(floor)
        self.reads = Reads("times", several=since is None)
        self._start = 0 if since is None else _seconds_of(since, self.owner)
        self.since = None if since is None else str(np.datetime64(self._start, "s"))

    def split_inputs(self, inputs: Value) -> list[Value]:
        parts = super().split_inputs(inputs)
        if len(parts) > 2:
            raise ValueError(
                f"{self.owner} got {len(parts)} inputs. Call it on two, as in (end, start)."
            )
        return parts

    def rule_on_columns(self, *columns: Column) -> Column:
        zones = [column.time_zone for column in columns if not column.is_blank]
        if len(set(zones)) > 1:
            raise ValueError(
                f"{columns[0].owner} got times in the zones {zones}, whose clocks differ. Convert "
                'both to one, as with dt.tz_convert("UTC").'
            )
        return super().rule_on_columns(*map(checked_seconds, columns))

    def rule(self, ops: Ops, values: Array, /, *start: Array) -> Array:  # type: ignore[override]
        seconds, unit = values - (start[0] if start else self._start), _SECONDS[self.unit]
        return seconds // unit if self.floor else ops.cast(seconds, np.float64) / unit

    def probe_values(self) -> tuple[Sequence[int], Sequence[int]]:
        return PROBE_TIMES, [self._start]

    @classmethod
    def examples(cls) -> Sequence[Example]:
        return [
            Example(cls("hours"), ([3600, None, 0, 9], [-1800, 5, 1_700_000_000, None])),
            Example(cls(since="2024-01-01", floor=True), ["2023-12-31T23:00", None, "2024-03-01"]),
        ]


def _seconds_of(since: Any, owner: str) -> int:
    column = as_seconds(to_column([since], owner))
    is_time = column.shape == (1,) and column.values.dtype.kind == "i"
    if not is_time or checked_seconds(column).missing is not None:
        raise ValueError(f'{owner} got since={since!r}. Pass one date, as in "2024-12-31".')
    return int(column.values[0])
