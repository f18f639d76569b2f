"""`CyclicDateEncoding`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kprep.columns import Array, Column
from kprep.kernel.arguments import check_choice
from kprep.kernel.dates import PART_LABELS, PROBE_TIMES, checked_seconds, date_part
from kprep.kernel.ops import Ops, ops_for
from kprep.layers.core.base import Config, Example, register
from kprep.layers.core.numbers import NumberLayer
from kprep.plan import Reads


@register
class CyclicDateEncoding(NumberLayer):
    """Puts parts of a time on circles, so that 23h lies next to 0h, and December next to January.

    It takes what `DateEncoding` takes. Each part gives the sine and cosine of `2 * pi * k / n`,
    where k counts from 0 among n values. A missing time gives zeros.

    Args:
        parts: Any of "month" (n is 12), "day" (31), "day_of_year" (366), "weekday" (7, from
            Monday) and "hour" (24).

    >>> layer = kprep.CyclicDateEncoding(["hour"])
    >>> keras.ops.convert_to_numpy(layer(["2024-01-01T06:00", None])).round(6).tolist()
    [[1.0, 0.0], [0.0, 0.0]]
    """

    encoding_name = "cyclic date"
    reads = Reads("times")

    def __init__(
        self, parts: Sequence[str] = ("day_of_year", "weekday", "hour"), **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        if isinstance(parts, str) or not parts:
            raise ValueError(f"{self.owner} got parts={parts!r}. Pass a list of one or more.")
        for part in parts:
            check_choice(self.owner, "parts", part, tuple(PART_LABELS))
        self.parts = tuple(parts)
        self.width = 2 * len(self.parts)

    def rule_on_columns(self, *columns: Column) -> Column:
        result = super().rule_on_columns(checked_seconds(columns[0]))
        ops = ops_for(result.values)
        return result.with_values(ops.where(ops.isnan(result.values), np.float64(0), result.values))

    def rule(self, ops: Ops, values: Array, /) -> Array:  # type: ignore[override]
        pairs = [ops.gather(_circle(part), date_part(values, part)) for part in self.parts]
        return ops.concat(pairs, -1)

    def column_names(self) -> Sequence[str]:
        return [f"{wave}({part})" for part in self.parts for wave in ("sin", "cos")]

    def probe_values(self) -> tuple[Sequence[int], Sequence[int]]:
        return PROBE_TIMES, ()

    @classmethod
    def examples(cls) -> Sequence[Example]:
        return [
            Example(cls(), ["1969-12-31T23:00", None, "2024-02-29", "2025-07-01T12:30"]),
            Example(cls(["month", "day"]), [-86_400, 0, 1_700_000_000]),
        ]

    def get_config(self) -> Config:
        return {**super().get_config(), "parts": list(self.parts)}


def _circle(part: str) -> np.ndarray:
    angles = np.linspace(0, 2 * np.pi, len(PART_LABELS[part]), endpoint=False)
    return np.stack([np.sin(angles), np.cos(angles)], 1)
