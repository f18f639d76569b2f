"""`DateEncoding`."""

from collections.abc import Sequence
from typing import Any

from kprep.columns import Column, Shape
from kprep.columns.times import warn_of_fine_ticks
from kprep.kernel.arguments import check_choice
from kprep.kernel.dates import (
    EARLIEST,
    LATEST,
    PART_LABELS,
    PROBE_TIMES,
    checked_seconds,
    date_part,
)
from kprep.kernel.ids import drop_where
from kprep.kernel.layout import is_single_column
from kprep.kernel.ops import ops_for
from kprep.layers.core.base import Config, Example, register
from kprep.layers.discretization import Discretization
from kprep.plan import Reads
from kprep.stats.state import State
from kprep.stats.table import TimeQuantiles


@register
class DateEncoding(Discretization):
    """Encodes a time by its period among those that `adapt` saw, and by its calendar parts.

    It takes dates, timestamps, ISO 8601 strings, or whole seconds since 1970. A time with a zone
    is read as the local time there. Durations and times of day count in seconds.

    A row gets one id for its period, and one for each part. Each part has its own range of ids.
    A missing time has a period to itself, and no parts.

    Args:
        num_bins: The number of periods, each with about as many rows.
        parts: Any of "month", "day", "day_of_year", "weekday" and "hour".
        output_mode: "multi_hot", or "int" for the ids, with -1 for a missing time's parts.

    >>> layer = kprep.DateEncoding(num_bins=2, parts=["weekday"])
    >>> layer.adapt(["2024-01-01", "2025-01-01"])
    >>> keras.ops.convert_to_numpy(layer(["2024-01-02"])).tolist()
    [[1.0, 0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0, 0.0, 0.0]]
    """

    encoding_name = "date"
    output_modes = ("int", "multi_hot")

    def __init__(
        self,
        num_bins: int | None = 8,
        parts: Sequence[str] = ("month", "weekday", "hour"),
        output_mode: str = "multi_hot",
        **kwargs: Any,
    ) -> None:
        super().__init__(num_bins=num_bins, output_mode=output_mode, **{**kwargs, "missing": "bin"})
        for part in parts:
            check_choice(self.owner, "parts", part, tuple(PART_LABELS))
        self.parts = tuple(parts)
        self.reads = Reads("times", one_a_row=True)

    @property
    def num_ids(self) -> int:
        return super().num_ids + sum(len(PART_LABELS[part]) for part in self.parts)

    def new_state(self) -> State:
        return TimeQuantiles(self.epsilon, self.owner)

    def ids_shape(self, shapes: Sequence[Shape]) -> Shape:
        shape = shapes[0]
        return (*(shape[:-1] if is_single_column(shape) else shape), 1 + len(self.parts))

    def rule_on_columns(self, *columns: Column) -> Column:
        (column,) = columns
        if not column.is_dense:
            raise ValueError(f"{self.owner} got lists or a sparse tensor. Pass one time a row.")
        ops = ops_for(column.values)
        if not self.parts:
            warn_of_fine_ticks(column, self.bin_boundaries or ())
        column = checked_seconds(column)
        seconds = column.values
        ids = [super().rule_on_columns(Column(seconds, column.owner, column.missing)).values]
        start = super().num_ids
        for part in self.parts:
            ids.append(drop_where(column.missing, date_part(seconds, part) + start))
            start += len(PART_LABELS[part])
        stacked = ops.stack(ids, -1)
        return Column(
            stacked[..., 0, :] if is_single_column(column.shape) else stacked, column.owner
        )

    def column_names(self) -> Sequence[str]:
        periods = [f"period {number}" for number in range(self.num_regular_bins)]
        return [*periods, "missing", *(name for part in self.parts for name in PART_LABELS[part])]

    def probe_values(self) -> tuple[Sequence[float], Sequence[float]]:
        usual, edges = super().probe_values()
        return [*usual, *PROBE_TIMES], [*edges, EARLIEST, LATEST]

    @classmethod
    def examples(cls) -> Sequence[Example]:
        return [
            Example(cls(2), ["1969-12-31T23:00", None, "2024-02-29", "2025-07-01T12:30"]),
            Example(cls(3, ["weekday"], "int"), [-86_400, 0, 1_700_000_000]),
        ]

    def get_config(self) -> Config:
        return {**super().get_config(), "parts": list(self.parts)}
