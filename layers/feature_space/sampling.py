"""A random sample of a table's rows, from which `from_data` picks features for a label."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from kprep.columns import CodedStrings, Column
from kprep.columns.features import FeatureSpec, named_columns, read_features
from kprep.columns.strings import binary_array
from kprep.data.table_streams import joined
from kprep.layers.feature_space.choice import Survey
from kprep.shims import to_column
from kprep.shims.numpy import known_values
from kprep.stats.labels import Labels
from kprep.threads import map_columns

OWNER = "FeatureSpace.from_data"
SAMPLE_ROWS = 2**15
# No column has this name, as all must have one.
_LABEL = ""


class Sample:
    """Keeps up to `SAMPLE_ROWS` of the rows that have a label, each as likely as any other.

    Attributes:
        names: Every column but the label.
        rows: The number of labelled rows that it was given.
        categorical: The columns whose source declared categories.
        surveys: For each column of lists or durations, which get the features that they would
            with no label.
    """

    def __init__(self, skipped: Collection[str]) -> None:
        self._skipped = skipped
        self.names: list[str] = []
        self.rows = 0
        self.categorical: set[str] = set()
        self.surveys: dict[str, Survey] = {}
        self._parts: list[pa.Table] = []
        # The rows with the lowest draws are the sample.
        self._draws: list[np.ndarray] = []
        self._highest_draw = 1.0
        self._random = np.random.default_rng(0)

    def update(self, batch: Any, labels: Labels) -> dict[str, Column]:
        """Gives the columns of single values as it read them, which spares reading them again."""
        columns = self._read(batch, labels.count)
        count = labels.present.shape[0] or 0
        self.rows += count
        draws = self._random.random(count)
        if count > SAMPLE_ROWS:
            self._highest_draw = min(self._highest_draw, _nth_lowest(draws, SAMPLE_ROWS))
        taken = np.flatnonzero(draws < self._highest_draw)
        if len(taken):
            rows = taken if labels.kept is None else labels.kept[taken]
            arrays = {name: _as_arrow(column, rows) for name, column in columns.items()}
            self._parts.append(pa.table({**arrays, _LABEL: _as_arrow(labels.present, taken)}))
            self._draws.append(draws[taken])
            if sum(map(len, self._draws)) > 2 * SAMPLE_ROWS or len(self._parts) > 256:
                self._thin()
        return columns

    def _read(self, batch: Any, count: int) -> dict[str, Column]:
        table = named_columns(batch, OWNER)
        if table is None:
            read_features(batch, [], OWNER)
        self._check_names(list(table or ()))
        given: dict[str, Column] = {}
        for name in self.names:
            if name not in self._skipped:
                given[name] = _column_of(table or {}, name)
        singles = {}
        for name, column in given.items():
            if column.shape[:1] != (count,):
                raise ValueError(
                    f"{column.owner} got shape {column.shape} beside {count} labels. Give each "
                    "column a value for every row."
                )
            is_list = column.from_lists and len(column.shape) > 1
            is_duration = column.is_in_numpy and column.values.dtype.kind == "m"
            if is_list or is_duration or column.shape[1:] not in ((), (1,)) or name in self.surveys:
                self.surveys.setdefault(name, Survey({})).update({name: column})
                continue
            self.categorical |= {name} if column.is_categorical else set()
            singles[name] = column
        coded = zip(singles, map_columns(_coded, list(singles.values()), count), strict=True)
        return {name: FeatureSpec(name, "", (1,)).conform(column) for name, column in coded}

    def _check_names(self, names: list[str]) -> None:
        if not names or not all(isinstance(name, str) and name for name in names):
            raise ValueError(
                f"{OWNER} got the columns {names} beside the label. Pass one or more, each with a "
                "string as its name."
            )
        self.names = self.names or names
        if set(names) != set(self.names):
            raise ValueError(
                f"{OWNER} got the columns {names} after {self.names}. Give every batch the same."
            )

    def _thin(self) -> None:
        names = [name for name in self._parts[-1].column_names if name not in self.surveys]
        table, draws = joined([x.select(names) for x in self._parts]), np.concatenate(self._draws)
        if len(draws) > SAMPLE_ROWS:
            self._highest_draw = _nth_lowest(draws, SAMPLE_ROWS)
            is_kept = draws < self._highest_draw
            table, draws = table.filter(is_kept), draws[is_kept]
        self._parts, self._draws = [table.combine_chunks()], [draws]

    def arrays(self) -> tuple[dict[str, pa.Array], pa.Array]:
        """The sampled values of each column, and the labels."""
        if not self.rows:
            raise ValueError(f"{OWNER} got no rows with a label. Pass a table that has some.")
        self._thin()
        (table,) = self._parts
        arrays = {name: table[name].combine_chunks() for name in table.column_names}
        labels = arrays.pop(_LABEL)
        return arrays, labels


def _column_of(table: Mapping[str, object], name: str) -> Column:
    try:
        return to_column(table[name], f"{OWNER}, column {name!r},")
    except TypeError as error:
        raise TypeError(f"{error} Or drop the column, with None for it in overrides.") from None


def _nth_lowest(draws: np.ndarray, place: int) -> float:
    return float(np.partition(draws, place)[place])


def _coded(column: Column) -> Column:
    """Strings as codes alone, so that every encoding of the column works on those."""
    values = column.values
    if isinstance(values, CodedStrings):
        values = CodedStrings(values.distinct, values.codes)
    elif column.is_strings:
        coded = binary_array(known_values(values).ravel()).dictionary_encode()
        values = CodedStrings(coded.dictionary, coded.indices.to_numpy().reshape(values.shape))
    else:
        values = known_values(values)
    return column.rearranged(values, column.missing)


def _as_arrow(column: Column, rows: np.ndarray) -> pa.Array:
    """These rows of a column of single values, in memory of their own."""
    column = _coded(column).reshape((-1,)).indexed(rows)
    values, missing = column.values, column.missing
    if column.is_blank:
        return pa.nulls(len(rows))
    if isinstance(values, CodedStrings):
        return values.distinct.cast(pa.large_binary()).take(pa.array(values.codes, mask=missing))
    kind = values.dtype.kind
    wide = "M8[s]" if kind == "M" else values.dtype if kind in "biu" else np.float64
    return pa.array(values.astype(wide, copy=False), mask=missing, from_pandas=True)
