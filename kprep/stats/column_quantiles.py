"""The quantiles of each column of a matrix."""

from typing import Self

from kprep.columns import Column
from kprep.columns.layout import pad_missing_rows
from kprep.stats.quantiles import Quantiles


class ColumnQuantiles(Quantiles):
    """Quantiles of all values, and of each place on the last axis. A vector is one column."""

    def __init__(self, epsilon: float = 0.01, owner: str = "ColumnQuantiles") -> None:
        super().__init__(epsilon, owner)
        self._count: int | None = None
        # A lone column needs no state beside that of all values.
        self._several: list[Quantiles] = []

    @property
    def columns(self) -> list[Quantiles]:
        return self._several or [self]

    def _update(self, column: Column) -> None:
        self.origin = self.origin.with_names_of(column)
        column = as_fixed_rows(self.origin.lined_up(column), None)
        if not column.is_blank:
            if not column.is_dense:
                raise ValueError(
                    f"{self.owner} got a sparse tensor, or lists of several lengths. Give each "
                    "row a value for every feature."
                )
            self._expect((column.shape[-1] or 0) if len(column.shape) > 1 else 1)
            for place, state in enumerate(self._several):
                state.update(column.indexed((..., place)))
        super()._update(column)

    def _merge(self, other: Self) -> None:
        if other._count is not None:
            self._expect(other._count)
        for ours, theirs in zip(self._several, other._several, strict=False):
            ours.merge(theirs)
        super()._merge(other)

    def _expect(self, count: int) -> None:
        if self._count is None:
            self._count = count
            self._several = [Quantiles(self.epsilon, self.owner) for _ in range(count) if count > 1]
        if count != self._count:
            raise ValueError(
                f"{self.owner} got rows of {count} features after rows of {self._count}. Give "
                "every batch the same features."
            )


def as_fixed_rows(column: Column, count: int | None) -> Column:
    """Known lists of `count` values, or of none where a row is missing, as a matrix."""
    if not (column.splits and column.is_in_numpy):
        return column
    return pad_missing_rows(column, None if count is None else (count,))
