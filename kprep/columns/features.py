"""Named features, read from a table, a dict of columns, a list of records or one record."""

import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from kprep.columns.column import Column, Shape
from kprep.columns.layout import dense_if_even, missing_as_empty, pad_missing_rows
from kprep.columns.numbers import splits_of
from kprep.columns.read import read_column
from kprep.columns.tables import Table, as_arrow, as_table, check_columns, exports_arrow
from kprep.columns.times import durations_as_floats

Reader = Callable[[object, str], Column]
# The dtype of a feature that takes strings or numbers, until its layer has seen which.
LEARNED_DTYPE = "learned"


@dataclass(frozen=True)
class FeatureSpec:
    """What one input holds.

    Attributes:
        shape: That of one row: `(1,)` for a single value, `(None,)` for a list.
    """

    name: str
    dtype: str
    shape: Shape

    @property
    def is_single(self) -> bool:
        return self.shape in ((), (1,))

    def conform(self, column: Column) -> Column:
        """The column with this spec's rank. A float dtype rounds, and counts durations' seconds."""
        if "float" in self.dtype:
            column = durations_as_floats(column)
        values = column.values
        if (
            self.dtype == "float32"
            and isinstance(values, np.ndarray)
            and values.dtype == np.float64
        ):
            with np.errstate(over="ignore"):
                column = column.rearranged(values.astype(np.float32), column.missing)
        if column.splits and None not in self.shape:
            column = dense_if_even(column)
        if column.is_dense and not column.shape:
            column = column.indexed((None,))
        if not self.is_single and None not in self.shape:
            column = pad_missing_rows(column, self.shape)
        shape = column.shape
        if column.is_dense and len(shape) == len(self.shape) and self.shape[-1] in (1, None):
            column = column.indexed((..., None))
            column.from_lists = self.shape[-1] is None
            if self.shape == (None,):
                # A batch whose lists are all missing is read as one missing value a row.
                column = missing_as_empty(column)
        elif column.is_dense and len(shape) == len(self.shape) + 2 and shape[-1] == 1:
            column = column.indexed((..., 0))
        if self.is_single and column.from_lists and column.is_dense:
            column = column.rearranged(column.values, column.missing)
            column.from_lists = False
        return column

    def check(self, column: Column) -> Column:
        shape = column.shape
        if len(shape) != len(self.shape) + 1 or any(
            None not in (wanted, got) and wanted != got
            for wanted, got in zip(self.shape, shape[1:], strict=True)
        ):
            raise ValueError(
                f"{column.owner} got shape {shape}, but takes {(None, *self.shape)}, rows first."
            )
        return column


def named_columns(data: Any, owner: str) -> Mapping[Any, Any] | None:
    """`data` as columns by name, or None if it has no names."""
    if isinstance(data, Mapping):
        return data
    if isinstance(data, tuple) and hasattr(data, "_asdict"):
        return dict(data._asdict())
    if isinstance(data, list | tuple):
        return _from_records(data, owner) if data and isinstance(data[0], Mapping) else None
    if isinstance(data, np.ndarray):
        return {name: data[name] for name in data.dtype.names} if data.dtype.names else None
    return as_table(data)


def without_columns(data: Any, names: Collection[str]) -> Any:
    """A table or a dict less the named columns. Anything else is given back."""
    if isinstance(data, Mapping):
        return {name: column for name, column in data.items() if name not in names}
    table = as_table(data) if names else None
    if table is None:
        return data
    kept = [position for position, name in enumerate(table.names) if name not in names]
    if hasattr(data, "iloc"):
        return data.iloc[:, kept]
    left = [table.names[at] for at in kept]
    arrays = [as_arrow(table.fetch(at), f"Column {table.names[at]!r}") for at in kept]
    return pa.table(arrays, left)


def _from_records(records: Sequence[Any], owner: str) -> Table:
    if not all(isinstance(record, Mapping) for record in records):
        raise TypeError(f"{owner} got records beside other things. Make every row a dict.")
    names = list(dict.fromkeys(itertools.chain.from_iterable(records)))
    # A key that only some records lack is a missing value, as in JSON.
    return Table(names, lambda position: [record.get(names[position]) for record in records])


def read_features(
    data: Any,
    specs: Sequence[FeatureSpec],
    owner: str,
    read: Reader = read_column,
    is_batch: bool = False,
) -> tuple[dict[str, Column], bool]:
    """A column for each spec, and whether `data` was one record. Other columns are ignored.

    Args:
        is_batch: Whether to take it for a batch where it could be either.
    """
    # A row of a DataFrame is a Series.
    is_row = hasattr(data, "to_dict") and getattr(data, "ndim", None) == 1
    table = data.to_dict() if is_row else named_columns(data, owner)
    if table is None:
        raise TypeError(
            f"{owner} got a {type(data).__name__}. Pass a DataFrame, an Arrow table, a dict of "
            "columns, a list of records or one record."
        )
    check_columns([spec.name for spec in specs], table, owner)
    if is_row:
        _check_unrounded(table, specs, owner)
    columns = [read(table[spec.name], f"{owner}, column {spec.name!r},") for spec in specs]
    is_record = not isinstance(table, Table) and _is_record(table, columns, specs, is_batch)
    if is_record:
        columns = list(map(_as_only_row, columns))
    named = {spec.name: spec.conform(column) for column, spec in zip(columns, specs, strict=True)}
    check_same_rows(named, owner)
    return named, is_record


def could_be_record(ranks: Sequence[int], specs: Sequence[FeatureSpec]) -> bool:
    """Whether inputs of these ranks lack a batch axis."""
    pairs = zip(ranks, specs, strict=True)
    return 0 in ranks or all(not spec.is_single and rank == len(spec.shape) for rank, spec in pairs)


def _is_record(
    table: Mapping[str, object], columns: list[Column], specs: Sequence[FeatureSpec], is_batch: bool
) -> bool:
    ranks = [len(column.shape) for column in columns]
    if 0 in ranks or not could_be_record(ranks, specs):
        return 0 in ranks
    # A batch has a record's rank too, if each of its lists is missing or a single value.
    return not is_batch and not any(
        exports_arrow(table[spec.name])
        or (column.is_blank and column.values.size and column.shape != spec.shape)
        for column, spec in zip(columns, specs, strict=True)
    )


def _check_unrounded(row: Mapping[str, object], specs: Sequence[FeatureSpec], owner: str) -> None:
    for spec in specs:
        value = row[spec.name]
        if "int" in spec.dtype and isinstance(value, float) and abs(value) >= 2**53:
            raise ValueError(
                f"{owner}, column {spec.name!r}, got {value} in a row that pandas has rounded to "
                "floats. Pass the row as a DataFrame, as in frame.iloc[[0]]."
            )


def _as_only_row(column: Column) -> Column:
    if not column.is_dense:
        raise ValueError(f"{column.owner} got many rows beside the single values of one record.")
    return column.indexed((None,))


def check_same_rows(columns: Mapping[str, Column], owner: str) -> None:
    rows = {name: column.shape[0] for name, column in columns.items() if column.shape}
    if len(set(rows.values()) - {None}) > 1:
        raise ValueError(f"{owner} got columns of unequal length: {rows}. Give each the same rows.")


def take_rows(column: Column, rows: np.ndarray) -> Column:
    """The given rows of a column whose values are NumPy's or coded strings."""
    if column.indices is not None:
        order = np.argsort(column.indices[:, 0], kind="stable")
        starts = np.searchsorted(column.indices[order, 0], np.arange(column.dense_shape[0] + 1))
        items, splits = _items_of(starts, rows)
        taken = column.indexed(order[items])
        taken.indices = column.indices[order[items]]
        taken.indices[:, 0] = np.repeat(np.arange(len(rows)), np.diff(splits))
        taken.dense_shape = (len(rows), *column.dense_shape[1:])
        return taken
    levels = []
    for edges in column.splits:
        rows, splits = _items_of(edges, rows)
        levels.append(splits)
    taken = column.indexed(rows)
    taken.splits = tuple(levels)
    return taken


def _items_of(edges: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The positions of the items in `rows`, and their new row splits."""
    lengths = edges[rows + 1] - edges[rows]
    splits = splits_of(lengths)
    return np.arange(splits[-1]) + np.repeat(edges[rows] - splits[:-1], lengths), splits
