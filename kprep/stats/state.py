"""What all states have in common."""

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Self

import numpy as np

from kprep.columns import CodedStrings, Column, read_column
from kprep.columns.numbers import check_numbers, is_float
from kprep.columns.origin import Origin
from kprep.columns.strings import as_text, object_array

if TYPE_CHECKING:
    from kprep.stats.labels import Labels


class State:
    """Statistics of the values seen so far. A state of your own writes `add` and `combine`.

    Attributes:
        owner: The layer or column to name in an error.
        seen: The number of values, missing ones included.
        missing: The number of missing values, which are skipped.
        origin: The column names or time zones of the data, where they matter to the state.
        convert: Turns a batch into what the state's layer reads, ahead of `add`.
    """

    # So that a subclass's own `__init__` need not call this one's.
    owner, seen, missing = "State", 0, 0
    origin = Origin()
    # The lengths of the rows, and their squares, summed.
    _lengths = _squared_lengths = 0.0
    convert: Callable[[Column], Column] | None = None

    def __init__(self, owner: str | None = None) -> None:
        self.owner = type(self).__name__ if owner is None else owner
        self.seen = 0
        self.missing = 0

    def add(self, values: np.ndarray) -> None:
        """Takes in the values of a batch that are not missing: flat, and one or more."""
        raise NotImplementedError(f"{type(self).__name__} needs an add.")

    def combine(self, other: Self) -> None:
        """Takes in what another state has gathered, and leaves that one as it is."""
        raise NotImplementedError(f"{type(self).__name__} needs a combine.")

    def update(self, data: object) -> Self:
        """Takes in a batch: a list, a NumPy array, or a pandas, Polars or Arrow column."""
        column = read_column(data, self.owner)
        self._update(column)
        lengths, squared_lengths = _summed_lengths(column)
        self._lengths += lengths
        self._squared_lengths += squared_lengths
        return self

    @property
    def independent_values(self) -> float:
        """What `seen` is worth as a sample, if the values of one list may all go together."""
        return self.seen * self._lengths / self._squared_lengths if self._lengths else self.seen

    def update_with_labels(self, data: object, labels: "Labels") -> Self:
        """As `update`, with the batch's labels, for a state that has a use for them."""
        return self.update(data)

    def merge(self, other: Self) -> Self:
        """Takes in another state of the same kind, and leaves that one as it is."""
        if type(other) is not type(self) or other._settings() != self._settings():
            raise ValueError(f"{self.owner} can merge only states made with the same arguments.")
        origin = self.origin.merged(other.origin, self.owner)
        self._merge(other)
        self.origin = origin
        self.seen += other.seen
        self.missing += other.missing
        self._lengths += other._lengths
        self._squared_lengths += other._squared_lengths
        return self

    def _update(self, column: Column) -> None:
        """kprep's own states replace this and `_merge`, to work on whole columns."""
        column = column if self.convert is None else self.convert(column)
        values = _present_values(column)
        if values.size:
            self.add(values)
        count = math.prod(column.values.shape)
        self.seen += count
        self.missing += count - values.size

    def _merge(self, other: Self) -> None:
        if other.seen > other.missing:
            self.combine(other)

    def _settings(self) -> object:
        """The arguments on which two states must agree to be merged."""
        return None


def _summed_lengths(column: Column) -> tuple[float, float]:
    rows, *inner = column.values.shape or (1,)
    width = math.prod(inner)
    if column.indices is not None:
        lengths = np.unique(column.indices[:, 0], return_counts=True)[1].astype(float)
    elif column.splits:
        lengths = np.diff(functools.reduce(lambda outer, edges: edges[outer], column.splits))
        lengths = lengths * float(width)
    else:
        return float(rows * width), float(rows * width**2)
    return float(lengths.sum()), float(np.square(lengths).sum())


def _present_values(column: Column) -> np.ndarray:
    values = column.values.decode() if isinstance(column.values, CodedStrings) else column.values
    values = np.asarray(values, object if column.is_strings else None).ravel()
    if column.missing is not None:
        values = values[~column.missing.ravel()]
    if column.is_strings:
        return object_array(list(map(as_text, values)))
    return values[~np.isnan(values)] if is_float(values.dtype) else values


def as_float64(column: Column) -> np.ndarray:
    """A column's numbers, with NaN where one is missing."""
    values = column.values
    if column.is_blank:
        return np.full(values.shape, np.nan)
    check_numbers(None if column.is_strings else values.dtype, column.owner)
    floats = values.astype(np.float64, copy=False)
    return floats if column.missing is None else np.where(column.missing, np.nan, floats)
