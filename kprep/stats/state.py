"""What all states have in common."""

from typing import TYPE_CHECKING, Self

import numpy as np

from kprep.columns import Column, read_column
from kprep.columns.numbers import check_numbers

if TYPE_CHECKING:
    from kprep.stats.labels import Labels


class State:
    """Statistics of the values seen so far.

    Attributes:
        owner: The layer or column to name in an error.
        seen: The number of values, missing ones included.
        missing: The number of missing values, which are skipped.
    """

    def __init__(self, owner: str) -> None:
        self.owner = owner
        self.seen = 0
        self.missing = 0

    def update(self, data: object) -> Self:
        """Takes in a batch: a list, a NumPy array, or a pandas, Polars or Arrow column."""
        self._update(read_column(data, self.owner))
        return self

    def update_with_labels(self, data: object, labels: "Labels") -> Self:
        """As `update`, with the batch's labels, for a state that has a use for them."""
        return self.update(data)

    def merge(self, other: Self) -> Self:
        """Takes in another state of the same kind, and leaves that one as it is."""
        if type(other) is not type(self) or other._settings() != self._settings():
            raise ValueError(f"{self.owner} can merge only states made with the same arguments.")
        self._merge(other)
        self.seen += other.seen
        self.missing += other.missing
        return self

    def _update(self, column: Column) -> None:
        raise NotImplementedError

    def _merge(self, other: Self) -> None:
        raise NotImplementedError

    def _settings(self) -> object:
        """The arguments on which two states must agree to be merged."""
        raise NotImplementedError


def as_float64(column: Column) -> np.ndarray:
    """A column's numbers, with NaN where one is missing."""
    values = column.values
    if column.is_blank:
        return np.full(values.shape, np.nan)
    check_numbers(None if column.is_strings else values.dtype, column.owner)
    floats = values.astype(np.float64, copy=False)
    return floats if column.missing is None else np.where(column.missing, np.nan, floats)
