"""What a label is, and a column of labels as numbers."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Self, TypeAlias, TypeVar, cast

import numpy as np

from kprep.columns import Column
from kprep.columns.features import take_rows
from kprep.columns.layout import dense_if_even
from kprep.columns.strings import as_text
from kprep.stats.groups import Coded
from kprep.stats.state import as_float64

T = TypeVar("T")
Class: TypeAlias = str | int | bool
TARGET_TYPES = ("auto", "binary", "multiclass", "continuous")
# Whole numbers of more distinct values than this are a quantity, such as a count or a price.
MOST_NUMBERED_CLASSES = 32
MOST_CLASSES = 1000


@dataclass(frozen=True)
class Label:
    """The label that `adapt` saw.

    Attributes:
        name: Its column, if it came from a table.
        classes: In sorted order. None for a real number.
        rows: The number of rows that had a label.
        means: Over those rows, the mean of each column of `targets`.
        variances: Likewise.
    """

    name: str | None
    classes: list[Class] | None
    rows: int
    means: list[float]
    variances: list[float]

    @property
    def width(self) -> int:
        return len(self.means)

    @property
    def has_string_classes(self) -> bool:
        return self.classes is not None and isinstance(self.classes[0], str)

    @property
    def scales(self) -> np.ndarray:
        """The standard deviations, with 1 for a label that never varies."""
        return np.sqrt(np.where(np.array(self.variances) > 0, self.variances, 1))

    def class_ids(self, column: Column) -> np.ndarray:
        """Each label's position in `classes`, or -1."""
        coded = Coded.of(column)
        positions = {value: position for position, value in enumerate(self.classes or ())}
        found = [positions.get(value, -1) for value in classes_in(coded)]  # type: ignore[arg-type]
        return np.array(found, np.int64).take(coded.codes)

    def targets(self, labels: "Labels", by_position: bool) -> np.ndarray | None:
        """What is averaged, a row for each label: the number, or which class it is.

        A missing label gives NaN. The result is None if the labels are of another kind.

        Args:
            by_position: Whether numbers that are no classes may stand for them, in their order.
        """
        present = labels.present
        if self.classes is None:
            found = None if present.is_strings else labels.numbers[:, None]
        else:
            ids = self.class_ids(present) if labels.is_whole or present.is_strings else None
            if by_position and not present.is_strings and (ids is None or (ids < 0).any()):
                positions = _positions(labels.numbers, len(self.classes))
                ids = ids if positions is None else positions
            is_alien = ids is None or 2 * np.count_nonzero(ids < 0) > len(ids)
            found = None if ids is None or is_alien else indicators(ids, len(self.classes))
        if found is None or labels.kept is None:
            return found
        targets = np.full((labels.count, self.width), np.nan)
        targets[labels.kept] = found
        return targets

    def as_dict(self) -> dict[str, object]:
        return dict(vars(self))

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Self:
        label = cls(**fields)
        width = 1 if label.classes is None else width_for(len(label.classes))
        if not len(label.means) == len(label.variances) == width or label.rows < 1:
            raise ValueError("its label's figures do not fit its classes")
        return label


def _positions(numbers: np.ndarray, count: int) -> np.ndarray | None:
    """Which of `count` classes each number stands for, if that is plain."""
    distinct, places = np.unique(numbers, return_inverse=True)
    if len(distinct) == count:
        return places
    return numbers.astype(np.int64) if np.isin(distinct, np.arange(count)).all() else None


class Labels:
    """A batch's labels, read once for all the states that take them.

    Attributes:
        name: Their column, if they came from a table.
        count: The number of rows.
        kept: The rows that have a label, or None if all do.
        present: The labels of those rows, as a vector.
    """

    def __init__(self, column: Column, name: str | None = None) -> None:
        column, missing = _checked_labels(column)
        self.name, self.count = name, column.shape[0] or 0
        self.kept = None if missing is None else np.flatnonzero(~missing)
        self.present = column if self.kept is None else take_rows(column, self.kept)
        self._made: dict[Hashable, object] = {}

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """What `make` gives, for the states that would each compute it for this batch."""
        if key not in self._made:
            self._made[key] = make()
        return cast(T, self._made[key])

    @functools.cached_property
    def numbers(self) -> np.ndarray:
        return as_float64(self.present)

    @functools.cached_property
    def is_whole(self) -> bool:
        if self.present.is_strings or self.present.values.dtype.kind in "biu":
            return not self.present.is_strings
        numbers = self.numbers
        return bool(((np.floor(numbers) == numbers) & (np.abs(numbers) < 2.0**63)).all())

    @functools.cached_property
    def coded(self) -> Coded:
        return Coded.of(self.present)


def width_for(num_classes: int) -> int:
    """Of two classes, only the second has a column."""
    return num_classes if num_classes > 2 else 1


def indicators(ids: np.ndarray, num_classes: int) -> np.ndarray:
    shown = np.arange(num_classes)[-width_for(num_classes) :]
    return (ids[:, None] == shown).astype(np.float64)


def classes_in(coded: Coded) -> list[Class | None]:
    return [as_text(x) if isinstance(x, bytes) else x for x in coded.tokens.to_pylist()]


def one_a_row(column: Column, advice: str) -> Column:
    """The column as a vector in NumPy, unless a row of it holds anything but one value."""
    column = dense_if_even(column) if column.splits else column
    if not column.is_dense or column.shape[1:] not in ((), (1,)):
        raise ValueError(
            f"{column.owner} got shape {column.shape}, but takes one value a row. {advice}"
        )
    if not column.is_in_numpy:
        values = np.asarray(column.values, object if column.is_strings else None)
        column = column.with_values(values, column.missing)
    return column.reshape((-1,))


def _checked_labels(column: Column) -> tuple[Column, np.ndarray | None]:
    """The labels as a vector, and marks on those that are missing."""
    column = one_a_row(column, "Pass classes as such, not one-hot.")
    if column.is_strings:
        coded = Coded.of(column)
        missing = coded.tokens.is_null().to_numpy(zero_copy_only=False).take(coded.codes)
    elif column.values.dtype.kind in "biu":
        return column, column.missing
    else:
        numbers = as_float64(column)
        if np.isinf(numbers).any():
            raise ValueError(f"{column.owner} got an infinite label. Drop such rows, or clip them.")
        missing = np.isnan(numbers)
    return column, missing if missing.any() else None
