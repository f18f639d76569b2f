"""The label's mean and spread for each value of a column, or each combination of several."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeAlias, cast

import numpy as np
import pyarrow as pa

from kprep.columns import Column, as_table, read_column
from kprep.columns.times import as_seconds
from kprep.settings import check_bytes
from kprep.stats import labels as label_rules
from kprep.stats.groups import Coded, Numbering, summed
from kprep.stats.labels import Class, Label, Labels, classes_in, one_a_row
from kprep.stats.state import State, as_float64

Resolution: TypeAlias = float | tuple[float | None, ...] | None
ONE_VALUE_ADVICE = "To encode the combinations of several columns, adapt it to a tuple of them."
# Steps of a resolution are counted up to here, which int64 holds.
MOST_STEPS = 2.0**62
_MIN_PENDING = 2**14
_MAX_PARTS = 256


@dataclass(frozen=True)
class Groups:
    """Rows that agree in every column, and in their class if the label has classes.

    Attributes:
        counts: The rows in each group.
        means: For a real label, its mean in each group.
        squares: For a real label, its squared distances from that mean, summed.
    """

    columns: list[Coded]
    counts: np.ndarray
    classes: Coded | None = None
    means: np.ndarray | None = None
    squares: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.counts)

    def as_real(self) -> "Groups":
        if self.classes is None:
            return self
        numbers = self.classes.tokens.to_numpy(zero_copy_only=False).astype(np.float64)
        means = numbers.take(self.classes.codes)
        return Groups(self.columns, self.counts, None, means, np.zeros(len(self)))

    def merged(self) -> "Groups":
        """With each combination once."""
        if self.classes is not None:
            keys, (counts,) = summed([*self.columns, self.classes], len(self), [self.counts])
            return Groups(keys[:-1], counts, keys[-1])
        assert self.means is not None
        middle = _middle(self.means, self.counts)
        gaps = self.means - middle
        sums = [self.counts, self.counts * gaps, self.squares + self.counts * gaps**2]
        return _of_real_sums(*summed(self.columns, len(self), sums), middle)


def _middle(numbers: np.ndarray, weights: np.ndarray | None = None) -> float:
    """What to measure labels from, so that no digits cancel. Equal labels are at no distance."""
    return float(numbers[0] + np.average(numbers - numbers[0], weights=weights))


def _of_real_sums(columns: list[Coded], sums: list[np.ndarray], middle: float) -> Groups:
    counts, gaps, squares = sums
    means = gaps / counts
    return Groups(columns, counts, None, middle + means, np.maximum(squares - gaps * means, 0))


class LabelMeans(State):
    """Memory follows the number of distinct combinations. A row with no label is `missing`.

    Args:
        resolution: The step that numbers are rounded down to: for all columns, or for each.
        target_type: One of `TARGET_TYPES`.
        needs_labels: If not, it only counts the combinations.
    """

    def __init__(
        self,
        resolution: Resolution = None,
        target_type: str = "auto",
        owner: str = "LabelMeans",
        needs_labels: bool = True,
    ) -> None:
        super().__init__(owner)
        # A plain tuple, as a layer holds its own in a wrapper that pickles with TensorFlow.
        self.resolution = (*resolution,) if isinstance(resolution, tuple) else resolution
        self.target_type = target_type
        self.needs_labels = needs_labels
        self._label_name: str | None = None
        self._is_real = target_type == "continuous"
        self._is_bool = self._is_joined = False
        self._times: set[int] = set()
        self._parts: list[Groups] = []
        self._numbered: tuple[Numbering, np.ndarray] | None = None

    def update(self, data: Any) -> Self:
        if self.needs_labels:
            raise ValueError(
                f"{self.owner} learns from labels, and got none. Pass them to adapt, as in "
                'layer.adapt(x, labels=y) or space.adapt(table, label="y").'
            )
        return self.update_with_labels(data, None)

    def update_with_labels(self, data: Any, labels: Labels | None) -> Self:
        """Takes a column, or a table or a list of them. With none, it describes the label alone."""
        table = data if isinstance(data, list | Mapping) else as_table(data)
        if isinstance(table, Mapping):
            self.origin = self.origin.with_names(list(table))
            table = [table[name] for name in self.origin.in_order(list(table), self.owner)]
        given = [data] if table is None else table
        columns = [one_a_row(read_column(x, self.owner), ONE_VALUE_ADVICE) for x in given]
        if labels is None or not self.needs_labels:
            labels = Labels(Column(np.zeros(columns[0].shape[0] or 0, np.int8)))
        if strays := [column.shape[0] for column in columns if column.shape[0] != labels.count]:
            raise ValueError(
                f"{self.owner} got {strays[0]} rows and {labels.count} labels. Give one a row."
            )
        coded = []
        for place, step in enumerate(resolutions_for(self.resolution, len(columns), self.owner)):
            if holds_times(columns[place], step) and not columns[place].is_blank:
                self._times.add(place)
            coded.append(_coded_once(given[place], columns[place], step, labels))
        if labels.present.shape[0]:
            self._add([self._as_groups(coded, labels)])
        self._label_name = labels.name
        self.seen += labels.count
        self.missing += labels.count - (labels.present.shape[0] or 0)
        return self

    def _as_groups(self, columns: list[Coded], labels: Labels) -> Groups:
        rows, is_strings = labels.present.shape[0] or 0, labels.present.is_strings
        self._is_bool |= not is_strings and labels.present.values.dtype.kind == "b"
        has_classes = is_strings or (labels.is_whole and not self._is_real)
        if has_classes and not is_strings and self.target_type == "auto":
            has_classes = not _are_too_many(len(labels.coded.tokens))
        if has_classes:
            keys, (counts,) = summed([*columns, labels.coded], rows, [None])
            return Groups(keys[:-1], counts, keys[-1])
        middle, gaps, squares = labels.once("gaps", lambda: _gaps(labels.numbers))
        return _of_real_sums(*summed(columns, rows, [None, gaps, squares]), middle)

    @property
    def has_times(self) -> bool:
        return bool(self._times)

    def _settings(self) -> object:
        return self.resolution, self.target_type

    def _merge(self, other: Self) -> None:
        self._is_bool |= other._is_bool
        self._times |= other._times
        self._label_name = self._label_name or other._label_name
        self._add(other._parts)

    def _add(self, parts: Sequence[Groups]) -> None:
        self._parts, self._numbered = [*self._parts, *parts], None
        self._is_real |= any(part.classes is None for part in parts)
        # Joined only once they outgrow what they are joined to, which keeps the work linear.
        pending = sum(map(len, self._parts[1:]))
        if pending > _MIN_PENDING and pending > len(self._parts[0]):
            self.groups()
        elif len(self._parts) > _MAX_PARTS:
            self._parts = [self._parts[0], self._joined(self._parts[1:])]

    def groups(self) -> Groups:
        if len(self._parts) > 1 or not self._is_joined:
            self._parts, self._is_joined = [self._joined(self._parts)], True
        return self._parts[0]

    def _joined(self, parts: list[Groups]) -> Groups:
        labelled = [part.classes for part in parts if part.classes is not None]
        classes = Coded.joined(labelled, f"{self.owner} in its labels,") if labelled else None
        self._settle_type(classes)
        if len(parts) == 1 and (parts[0].classes is None) == self._is_real:
            return parts[0]
        if len({len(part.columns) for part in parts}) > 1:
            raise ValueError(f"{self.owner} got batches that differ in their number of columns.")
        by_column = zip(*(part.columns for part in parts), strict=True)
        columns = [Coded.joined(pieces, self.owner) for pieces in by_column]
        counts = np.concatenate([part.counts for part in parts])
        if not self._is_real:
            return Groups(columns, counts, classes).merged()
        reals = [part.as_real() for part in parts]
        means = np.concatenate([part.means for part in reals])
        squares = np.concatenate([part.squares for part in reals])
        return Groups(columns, counts, None, means, squares).merged()

    def _settle_type(self, classes: Coded | None) -> None:
        count = 0 if classes is None else np.count_nonzero(np.bincount(classes.codes))
        is_strings = classes is not None and classes.is_strings
        if self.target_type == "auto" and not is_strings:
            self._is_real |= _are_too_many(int(count))
        if self._is_real and is_strings:
            raise TypeError(f"{self.owner} got strings among real labels. Pass only numbers.")
        if self._is_real and self.target_type in ("binary", "multiclass"):
            raise ValueError(
                f"{self.owner} got labels that are not whole numbers, for target_type="
                f'{self.target_type!r}. Pass classes, or target_type="continuous".'
            )
        most = 2 if self.target_type == "binary" else label_rules.MOST_CLASSES
        if count > most and not self._is_real:
            raise ValueError(
                f"{self.owner} got labels of {count:,} classes, and takes up to {most:,} for "
                f"target_type={self.target_type!r}. Group the classes, or if they are numbers in "
                "text, convert them."
            )

    def class_ids(self) -> tuple[list[Class], np.ndarray]:
        """The classes in order, and each group's position among them."""
        coded = self.groups().classes
        assert coded is not None
        names = classes_in(coded)
        used = sorted(np.flatnonzero(np.bincount(coded.codes)).tolist(), key=names.__getitem__)  # type: ignore[arg-type]
        positions = np.zeros(len(names), np.int64)
        positions[used] = np.arange(len(used))
        classes = cast("list[Class]", [names[at] for at in used])
        is_bool = self._is_bool and set(classes) <= {0, 1}
        return list(map(bool, classes)) if is_bool else classes, positions.take(coded.codes)

    def label(self) -> Label:
        groups, rows = self.groups(), self.seen - self.missing
        if groups.classes is None:
            whole = Groups([], groups.counts, None, groups.means, groups.squares).merged()
            assert whole.means is not None and whole.squares is not None
            if not np.isfinite(whole.squares).all():
                raise ValueError(f"{self.owner} got labels too large to square. Scale them down.")
            figures = whole.means.tolist(), (whole.squares / rows).tolist()
            return Label(self._label_name, None, rows, *figures)
        classes, ids = self.class_ids()
        shares = (np.bincount(ids, groups.counts) / rows)[-label_rules.width_for(len(classes)) :]
        variances = shares * (1 - shares)
        return Label(self._label_name, classes, rows, shares.tolist(), variances.tolist())

    def numbered(self) -> tuple[Numbering, np.ndarray]:
        """The numbering of the combinations, and the number of each group."""
        if self._numbered is None:
            self._numbered = Numbering.of(self.groups().columns)
        return self._numbered

    def sums(self, label: Label) -> tuple[Numbering, np.ndarray]:
        """The numbering of the combinations, and the sums of each as `label_sums` lays them out."""
        groups = self.groups()
        numbering, ids = self.numbered()
        size, prior = numbering.size, np.array(label.means)
        check_bytes(8 * size * (1 + 2 * label.width), self.owner, "the means of its values")
        counts = np.bincount(ids, groups.counts, size)[:, None]
        if label.classes is None:
            gaps = groups.means - prior
            totals = np.bincount(ids, groups.counts * gaps, size)[:, None]
            squares = np.bincount(ids, groups.squares + groups.counts * gaps**2, size)[:, None]
        else:
            kinds = len(label.classes)
            hits = np.bincount(ids * kinds + self.class_ids()[1], groups.counts, size * kinds)
            hits = hits.reshape(size, kinds)[:, -label.width :]
            totals = hits - counts * prior
            squares = hits * (1 - prior) ** 2 + (counts - hits) * prior**2
        return numbering, np.concatenate([counts, totals, squares], axis=1)

    def dtypes(self, numbering: Numbering) -> list[str]:
        """For each column, the dtype of an input that holds its values. A time is in seconds."""
        steps = resolutions_for(self.resolution, len(numbering.tokens), self.owner)
        return [
            "string"
            if tokens.type == pa.large_binary()
            else "int64"
            if step is None or place in self._times
            else "float64"
            for place, (tokens, step) in enumerate(zip(numbering.tokens, steps, strict=True))
        ]


def _gaps(numbers: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
    # What overflows is not finite in the end, which `LabelMeans.label` refuses.
    with np.errstate(over="ignore", invalid="ignore"):
        middle = _middle(numbers)
        gaps = numbers - middle
        return middle, gaps, gaps**2


def _coded_once(given: object, column: Column, step: float | None, labels: Labels) -> Coded:
    """The labelled rows of a column, which may be in many crosses."""

    def code() -> tuple[object, Coded]:
        coded = Coded.of(_in_steps(column, step))
        # With `given`, so that no other object takes its id.
        return given, coded if labels.kept is None else coded.take(labels.kept)

    return labels.once((id(given), step), code)[1]


def _are_too_many(numbered_classes: int) -> bool:
    return bool(numbered_classes > label_rules.MOST_NUMBERED_CLASSES)


def resolutions_for(given: Resolution, count: int, owner: str) -> Sequence[float | None]:
    if not isinstance(given, tuple):
        return [given] * count
    if len(given) != count:
        raise ValueError(
            f"{owner} got {count} columns, and a resolution for {len(given)}. Give one for each."
        )
    return given


def holds_times(column: Column, resolution: float | None) -> bool:
    """Strings are dates if they are to be rounded."""
    if column.is_strings:
        return resolution is not None
    return column.is_in_numpy and column.values.dtype.kind in "Mm"


def _in_steps(column: Column, resolution: float | None) -> Column:
    if holds_times(column, resolution):
        column = as_seconds(column)
    if resolution is None:
        return column
    values = column.values
    if values.dtype == np.int64 and values.size and resolution.is_integer():
        is_exact = max(-int(values.min()), int(values.max()), resolution) < 2**40
        if is_exact:
            steps = values if resolution == 1 else values // int(resolution)
            return column.with_values(steps, column.missing)
    steps = np.floor(as_float64(column) / resolution)
    return column.with_values(np.clip(steps, -MOST_STEPS, MOST_STEPS))
