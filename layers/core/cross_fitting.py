"""Encodings to train on, in which no row's own label has a part.

They come from the labels of the rows that are being trained on, and nothing is subtracted from
what `adapt` learned, so it does not matter which of those rows it saw.
"""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

import keras
import numpy as np

from kprep.columns import Array, Column
from kprep.columns.times import as_seconds
from kprep.layers.core.base import layers_within
from kprep.layers.core.parsing import ParsingLayer
from kprep.plan import ON_COLUMNS, Apply, Executor, Features, Plan, Value
from kprep.shims import to_column
from kprep.stats import label_sums
from kprep.stats.labels import Label, Labels, one_a_row
from kprep.stats.state import as_float64

# With fewer rows, their mean and spread say too little about the labels' scale.
_TELLING_ROWS = 200


class CrossFitted:
    """What cross-fitting asks of a layer."""

    owner: str
    num_folds: int | None
    time: str | None

    @property
    def label(self) -> Label:
        raise NotImplementedError

    @property
    def index_size(self) -> int:
        """A bound on the ids that `find` gives."""
        raise NotImplementedError

    def find(self, columns: Sequence[Column]) -> tuple[Array, Array | None]:
        raise NotImplementedError

    def encodings_from(self, sums: np.ndarray, overall: np.ndarray) -> np.ndarray:
        """Its result for rows whose values have these sums, among rows that have `overall`."""
        raise NotImplementedError

    def adapted_encodings(self) -> np.ndarray:
        """Its result for each id."""
        raise NotImplementedError


def is_cross_fitted(layer: object) -> bool:
    return isinstance(layer, CrossFitted) and layer.num_folds is not None


def cross_fitted_within(layer: keras.Layer) -> list[keras.Layer]:
    return list(filter(is_cross_fitted, layers_within(layer)))


@dataclass
class Rows:
    """Rows as one layer sees them.

    Attributes:
        sums: Those of each row's label by itself, or None if the layer's label is not to be had.
        time_parser: What a feature reads the layer's time column with, if that holds text.
    """

    layer: CrossFitted
    ids: np.ndarray
    sums: np.ndarray | None = None
    times: np.ndarray | None = None
    time_parser: ParsingLayer | None = None

    def __getitem__(self, rows: slice | np.ndarray) -> "Rows":
        sums, times = (None if x is None else x[rows] for x in (self.sums, self.times))
        return Rows(self.layer, self.ids[rows], sums, times)

    def encodings(self, sums: np.ndarray, overall: np.ndarray) -> np.ndarray:
        """A value that `adapt` did not see gets the prior, as it will in a call."""
        return self.layer.encodings_from(sums * (self.ids > 0)[:, None], overall)

    def as_adapted(self) -> np.ndarray:
        return self.layer.adapted_encodings()[self.ids]

    def from_each_other(self) -> np.ndarray:
        if self.sums is None or self.times is not None:
            return self.for_other_rows()(self)
        result = np.empty((len(self.ids), self.layer.label.width))
        folds = label_sums.from_other_folds(self.ids, self.sums, self.layer.num_folds or 0)
        for rows, sums, overall in folds:
            result[rows] = Rows(self.layer, self.ids[rows]).encodings(sums, overall)
        return result

    def for_other_rows(self) -> Callable[["Rows"], np.ndarray]:
        """A function that encodes rows by the labels of these: of all, or of the earlier ones."""
        if self.sums is None:
            return Rows.as_adapted
        if self.times is not None:
            history = label_sums.History(self.ids, self.times, self.sums)
            return lambda rows: rows.encodings(*history.before(rows.ids, rows.times))
        by_id = label_sums.sums_by(self.ids, self.sums, self.layer.index_size)
        encodings = Rows(self.layer, np.arange(len(by_id))).encodings(by_id, by_id.sum(0))
        return lambda rows: encodings[rows.ids]


@dataclass
class _OnlyCrossFitted(Executor):
    """Leaves out a table's other features, whose matrix may be too large for all rows at once.

    Attributes:
        spaces: The feature spaces that it has met.
    """

    spaces: list[keras.Layer] = field(default_factory=list)

    def run(self, plan: Plan, inputs: Value) -> Value:
        if isinstance(plan, Features):
            self.spaces.append(plan.layer)
            if plan.is_joined:
                own, crossed = (
                    [one for one in outputs if cross_fitted_within(one.layer)]
                    for outputs in (plan.features, plan.only_crossed)
                )
                plan = Features(plan.layer, plan.specs, own, [])
                plan.only_crossed = crossed
        return plan.run(inputs, self)

    def join(self, table: Features, parts: dict[str, Value]) -> Value:
        return Column(np.zeros((0, 0)), table.owner)

    def collect(self, table: Features, parts: dict[str, Value]) -> Value:
        return parts


def rows_met(run: Callable[[Executor], object]) -> list[Rows]:
    """The ids that each cross-fitted layer finds as `run` walks a plan, in the walk's order."""
    met: list[Rows] = []

    def note(layer: keras.Layer, columns: Sequence[Column]) -> Column | None:
        if not is_cross_fitted(layer):
            return None
        met.append(Rows(layer, np.asarray(layer.find(columns)[0], np.int64)))
        return Column(met[-1].as_adapted(), columns[0].owner)

    executor = _OnlyCrossFitted(substitute=note)
    run(executor)
    for rows in met:
        if rows.layer.time is not None:
            rows.time_parser = _parser_of(rows.layer.time, executor.spaces)
    return met


def _parser_of(column: str, spaces: Sequence[keras.Layer]) -> ParsingLayer | None:
    features = (one for space in spaces for one in space.plan.features)
    readers = (one.plan for one in features if [spec.name for spec in one.specs] == [column])
    firsts = (plan.flattened()[0].layer for plan in readers)
    return next((layer for layer in firsts if isinstance(layer, ParsingLayer)), None)


def giving(results: Iterable[Column], executor: Executor = ON_COLUMNS) -> Executor:
    """An executor for one walk, in which the cross-fitted layers give `results`, in order."""
    left = iter(results)
    return replace(executor, substitute=lambda x, _: next(left) if is_cross_fitted(x) else None)


def add_times(met: Sequence[Rows], table: Mapping[str, object]) -> None:
    read: dict[str, np.ndarray] = {}
    for rows in met:
        name = rows.layer.time
        if name is not None:
            read[name] = rows.times = read[name] if name in read else _times(rows, name, table)


def _times(rows: Rows, name: str, table: Mapping[str, object]) -> np.ndarray:
    owner = f"{rows.layer.owner}, in its time column {name!r},"
    if name not in table:
        raise ValueError(
            f"{owner} got nothing. Give the rows to train and validate on that column."
        )
    column = one_a_row(to_column(table[name], owner), "Give each row one time.")
    if column.is_strings and rows.time_parser is not None:
        parsed = ON_COLUMNS.run(Apply(rows.time_parser, owner), column)
        column = one_a_row(to_column(parsed, owner), "")
    column = as_seconds(column)
    # Integers stay so, as float64 would make close nanoseconds equal.
    is_whole = column.values.dtype.kind in "iu" and column.missing is None
    times = column.values if is_whole else as_float64(column)
    if len(times) != len(rows.ids) or np.isnan(times).any():
        raise ValueError(
            f"{owner} got {np.count_nonzero(~np.isnan(times))} times for {len(rows.ids)} rows. "
            "Give every row a time."
        )
    return times


def add_labels(met: Sequence[Rows], table: Mapping[str, object], y: Any, are_all: bool) -> None:
    """Takes the label from the column that `adapt` read if the table has it, and else from `y`.

    Args:
        are_all: Whether these are all of the rows to train on, and not one batch.
    """
    done: list[Rows] = []
    for rows in met:
        like = next((one for one in done if one.layer.label == rows.layer.label), None)
        rows.sums = like.sums if like else _sums(rows, table, y, are_all)
        done.append(rows)


def _sums(rows: Rows, table: Mapping[str, object], y: Any, are_all: bool) -> np.ndarray | None:
    label, owner = rows.layer.label, f"{rows.layer.owner}, in its labels,"
    is_named = label.name is not None and label.name in table
    given = table[cast(str, label.name)] if is_named else _given_labels(label, table, y)
    targets = None
    if given is not None:
        column = to_column(given, owner)
        is_one_hot = label.classes is not None and column.shape[1:] == (len(label.classes),)
        if is_one_hot and not column.is_strings:
            column = Column(np.argmax(column.values, 1), owner)
        if column.shape[1:] in ((), (1,)):
            targets = label.targets(Labels(column), by_position=not is_named)
    if targets is None:
        warn_of_labels(
            rows.layer, "got no labels like those that adapt saw, so it cannot cross-fit"
        )
        return None
    if len(targets) != len(rows.ids):
        raise ValueError(f"{owner} got {len(targets)} for {len(rows.ids)} rows. Give one a row.")
    sums = label_sums.as_sums(targets - label.means)
    if are_all and not is_named and is_of_another_scale(label, sums.sum(0)):
        return _rescaled(rows, targets, sums)
    return sums


def _given_labels(label: Label, table: Mapping[str, object], y: Any) -> object:
    if isinstance(y, Mapping):
        y = next(iter(y.values())) if len(y) == 1 else y.get(label.name)
    if isinstance(y, list | tuple) and y and isinstance(y[0], np.ndarray) and y[0].size > 1:
        # The labels of several outputs, unless they are rows of one.
        return y[0] if len(y) == 1 else None
    if isinstance(y, str):
        return table[y] if label.name is None else None
    return y


def is_of_another_scale(label: Label, overall: np.ndarray) -> bool:
    """Whether labels of these sums are too unlike those that `adapt` saw to be the same thing."""
    count = overall[0]
    gap, variance = label_sums.mean_and_variance(overall)
    gap, spread = np.abs(gap) / label.scales, np.sqrt(variance) / label.scales
    if count == label.rows and label.classes is None and all(label.variances):
        # Most likely the very same rows.
        return bool(gap[0] > 1e-4 or abs(spread[0] - 1) > 1e-4)
    is_stretched = label.classes is None and all(label.variances) and not 1 / 3 < spread[0] < 3
    return bool(count >= _TELLING_ROWS and (is_stretched or (gap > 0.5).any()))


def _rescaled(rows: Rows, targets: np.ndarray, sums: np.ndarray) -> np.ndarray:
    """People often train on a standardized label, from which the label itself follows."""
    layer, spread = rows.layer, np.nanstd(targets, 0)
    if layer.label.classes is None and spread.all():
        sums = label_sums.as_sums((targets - np.nanmean(targets, 0)) / spread * layer.label.scales)
        again = Rows(layer, rows.ids, sums).for_other_rows()(rows)
        gaps = np.abs(again - rows.as_adapted())
        if gaps.max() <= 1e-3 * np.ptp(layer.adapted_encodings()) + 1e-9:
            return sums
    warn_of_labels(layer, UNLIKE)
    return sums


UNLIKE = "got labels unlike those that adapt saw, so it may train on other encodings than it gives"


def warn_of_labels(layer: CrossFitted, problem: str) -> None:
    name = layer.label.name
    fix = "Adapt it to these labels" if name is None else f"Keep the column {name!r} in the table"
    warnings.warn(f"{layer.owner} {problem}. {fix}.", stacklevel=3)


def cross_fit(plan: Plan, inputs: Value, table: Mapping[str, object], y: Any, owner: str) -> Value:
    """The plan's result to train on. `table` may hold the labels, and holds any times."""
    executor = cross_fitting_for(lambda executor: executor.run(plan, inputs), table, y, owner)
    return executor.run(plan, inputs)


def cross_fitting_for(
    run: Callable[[Executor], object], table: Mapping[str, object], y: Any, owner: str
) -> Executor:
    """An executor with which one more `run` gives the result to train on."""
    met = rows_met(run)
    if y is None and (lacking := [x for x in met if x.layer.label.name not in table]):
        name = lacking[0].layer.label.name
        column = "" if name is None else f", or keep the column {name!r} in the table"
        raise ValueError(f"{owner} got no labels to cross-fit with. Pass them{column}.")
    add_labels(met, table, y, are_all=True)
    add_times(met, table)
    warn_if_rows_may_repeat(met)
    return giving(Column(rows.from_each_other(), owner) for rows in met)


def warn_if_rows_may_repeat(met: Sequence[Rows]) -> None:
    """Copies of a row fall in several folds, and so tell each other their label."""
    for rows in met:
        seen = rows.layer.label.rows
        if rows.sums is not None and rows.times is None and (count := rows.sums[:, 0].sum()) > seen:
            warnings.warn(
                f"{rows.layer.owner} was adapted to {seen:,} rows, and is cross-fitted on "
                f"{int(count):,}. If any row is there twice, it sees its own label. Weigh rows in "
                "place of repeating them, or if they all differ, adapt it to them.",
                stacklevel=2,
            )
            return
