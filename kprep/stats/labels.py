"""What a label is, and a column of labels as numbers."""

import json
from dataclasses import asdict, dataclass
from typing import Self, TypeAlias

import numpy as np

from kprep.columns import Column
from kprep.columns.layout import dense_if_even
from kprep.columns.strings import as_text
from kprep.stats.groups import Coded
from kprep.stats.state import as_float64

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

    def targets(self, column: Column) -> np.ndarray:
        """What is averaged, a row for each label: the number, or which class it is."""
        if self.classes is None:
            return as_float64(column).reshape(-1, 1)
        return indicators(self.class_ids(column), len(self.classes))

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        label = cls(**json.loads(text))
        width = 1 if label.classes is None else width_for(len(label.classes))
        if not len(label.means) == len(label.variances) == width or label.rows < 1:
            raise ValueError("its label's figures do not fit its classes")
        return label


def width_for(num_classes: int) -> int:
    """Of two classes, only the second has a column."""
    return num_classes if num_classes > 2 else 1


def indicators(ids: np.ndarray, num_classes: int) -> np.ndarray:
    shown = np.arange(num_classes)[-width_for(num_classes) :]
    return (ids[:, None] == shown).astype(np.float64)


def classes_in(coded: Coded) -> list[Class | None]:
    return [as_text(x) if isinstance(x, bytes) else x for x in coded.tokens.to_pylist()]


def one_a_row(column: Column, advice: str) -> Column:
    """The column, unless a row of it holds anything but one value."""
    column = dense_if_even(column) if column.splits else column
    if not column.is_dense or column.shape[1:] not in ((), (1,)):
        raise ValueError(
            f"{column.owner} got shape {column.shape}, but takes one value a row. {advice}"
        )
    return column if column.shape else column.reshape((1,))


def checked_labels(column: Column) -> tuple[Column, np.ndarray | None]:
    """The labels as a vector, and marks on those that are missing."""
    column = one_a_row(column, "Pass classes as such, not one-hot.").reshape((-1,))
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
