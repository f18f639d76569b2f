"""`DateEncoding`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from kprep.columns import Column, Shape
from kprep.columns.times import as_seconds, warn_of_fine_ticks
from kprep.kernel.arguments import check_choice
from kprep.kernel.dates import EARLIEST, LATEST, PART_LABELS, date_part
from kprep.kernel.ids import as_integers, drop_where
from kprep.kernel.layout import is_single_column
from kprep.kernel.ops import ops_for
from kprep.layers.core.base import register
from kprep.layers.discretization import Discretization
from kprep.stats.state import State
from kprep.stats.table import TimeQuantiles


@register
class DateEncoding(Discretization):
    """Encodes a time by its period among those that `adapt` saw, and by its calendar parts.

    It takes dates, timestamps, ISO 8601 strings, or whole seconds since 1970. A time with a zone
    is read on its own wall clock. Durations and times of day count in seconds.

    A row gets one id for its period, then one for each part, from a range of its own. A missing
    time has a period to itself, and no parts.

    Args:
        num_bins: The number of periods, each with a like share of the rows.
        parts: Any of "month", "weekday" and "hour".
        output_mode: "multi_hot", or "int" for the ids, with -1 for a missing time's parts.

    >>> layer = kprep.DateEncoding(num_bins=2, parts=["weekday"])
    >>> layer.adapt(["2024-01-01", "2025-01-01"])
    >>> keras.ops.convert_to_numpy(layer(["2024-01-02"])).tolist()
    [[1.0, 0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0, 0.0, 0.0]]
    """

    _output_modes = ("int", "multi_hot")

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
        self._reads = "int64"

    @property
    def _depth(self) -> int:
        return super()._depth + sum(len(PART_LABELS[part]) for part in self.parts)

    @property
    def _vector_is_row(self) -> bool:
        return False

    def _new_state(self) -> State:
        return TimeQuantiles(self.epsilon, self.owner)

    def _ids_shape(self, shapes: Sequence[Shape]) -> Shape:
        shape = shapes[0]
        return (*(shape[:-1] if is_single_column(shape) else shape), 1 + len(self.parts))

    def _ids(self, *columns: Column) -> Column:
        (column,) = columns
        if not column.is_dense:
            raise ValueError(f"{self.owner} got lists or a sparse tensor. Pass one time a row.")
        is_traced = tf.is_symbolic_tensor(column.values)
        given = column
        column, broken = as_integers(column if is_traced else as_seconds(column))
        ops = ops_for(column.values)
        seconds = ops.cast(column.values, np.int64)
        message = (
            f"{self.owner} got {{}}, which as seconds since 1970 is outside the years 1 to 9999. "
            "Pass dates, or divide finer ticks down to seconds."
        )
        seconds = ops.raise_if((seconds < EARLIEST) | (seconds > LATEST), seconds, message, seconds)
        if not self.parts:
            warn_of_fine_ticks(given, self.bin_boundaries or ())
        ids = [super()._ids(Column(seconds, column.owner, column.missing)).values]
        start = super()._depth
        for part in self.parts:
            ids.append(drop_where(column.missing, date_part(seconds, part) + start))
            start += len(PART_LABELS[part])
        stacked = ops.stack([drop_where(broken, one) for one in ids], -1)
        return Column(
            stacked[..., 0, :] if is_single_column(column.shape) else stacked, column.owner
        )

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "parts": list(self.parts)}
