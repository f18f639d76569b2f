"""Named features, read from a table, a dict of columns, a list of records or one record."""

import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import pyarrow as pa

from kprep.columns.arrays import GraphArray
from kprep.columns.column import Column, Shape
from kprep.columns.layout import dense_if_even, missing_as_empty, pad_missing_rows
from kprep.columns.numbers import splits_of
from kprep.columns.presence import OPTIONAL, REQUIRED, lacks_a_value, misspelling_hint
from kprep.columns.read import read_column
from kprep.columns.tables import Table, as_arrow, as_table, check_columns, exports_arrow
from kprep.columns.times import durations_as_floats
from kprep.columns.transposed import unequal_rows_hint, warn_of_transposed_strings
from kprep.settings import check_bytes

Reader = Callable[[object, str], Column]
# The dtype of a feature that takes strings or numbers, until its layer has seen which.
LEARNED_DTYPE = "learned"


@dataclass(frozen=True)
class FeatureSpec:
    """What one input holds.

    Attributes:
        shape: That of one row: `(1,)` for a single value, `(None,)` for a list.
        presence: `REQUIRED` or `OPTIONAL`, if either was declared.
    """

    name: str
    dtype: str
    shape: Shape
    presence: str = ""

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


def columns_or_record(data: Any, owner: str) -> Mapping[Any, Any]:
    """As `named_columns`, but it takes a DataFrame's row too, and refuses anything else."""
    table = data.to_dict() if _is_series(data) else named_columns(data, owner)
    if table is None:
        raise TypeError(
            f"{owner} got a {type(data).__name__}. Pass a DataFrame, an Arrow table, a dict of "
            "columns, a list of records or one record."
        )
    return table


def _is_series(data: object) -> bool:
    return hasattr(data, "to_dict") and getattr(data, "ndim", None) == 1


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
    table = columns_or_record(data, owner)
    given = [spec for spec in specs if spec.presence != OPTIONAL or spec.name in table]
    check_columns([spec.name for spec in given], table, owner)
    if _is_series(data):
        _check_unrounded(table, given, owner)
    columns = [read(table[spec.name], f"{owner}, column {spec.name!r},") for spec in given]
    is_record = not isinstance(table, Table) and _is_record(table, columns, given, is_batch)
    if is_record:
        columns, is_record = _with_batch_axis(columns, given)
    named = {spec.name: spec.conform(column) for column, spec in zip(columns, given, strict=True)}
    check_same_rows(named, owner, table)
    for spec in given:
        column = named[spec.name]
        is_required = spec.presence == REQUIRED
        if is_required and lacks_a_value(table[spec.name], column, spec.is_single, is_record):
            hint = misspelling_hint(spec.name, set(table) - {one.name for one in specs})
            raise ValueError(
                f"{column.owner} is required, but a row has no value for it. Give it one, or "
                f"declare the column optional.{hint}"
            )
        if column.from_lists and not isinstance(table, Table):
            warn_of_transposed_strings(table, spec.name, column.owner)
    if len(given) < len(specs):
        rows = next(iter(named.values())).shape[0] if named else _row_count(data, table)
        named = {x.name: named.get(x.name) or _all_missing(x, rows, table, owner) for x in specs}
    return named, is_record


def _row_count(data: Any, table: Mapping[Any, Any]) -> int:
    """For data that has none of the columns."""
    return len(data) if isinstance(table, Table) else 1


def _all_missing(spec: FeatureSpec, rows: int | None, table: Collection[str], owner: str) -> Column:
    if rows is None:
        # A graph does not know how many rows to fill.
        check_columns([spec.name], table, owner)
    return spec.conform(read_column([None] * (rows or 0), f"{owner}, column {spec.name!r},"))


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


def _with_batch_axis(
    columns: list[Column], specs: Sequence[FeatureSpec]
) -> tuple[list[Column], bool]:
    """One record's values as a row, or repeated for each row of the columns beside them.

    The second result is whether they were one record.
    """
    counts = list(map(_rows_in, columns, specs))
    # A record may hold a single value as a list of one.
    several = [n for n, spec in zip(counts, specs, strict=True) if n != 1 or not spec.is_single]
    rows = next((count for count in several if count is not None), None)
    if rows is None:
        return list(map(_as_only_row, columns)), True
    pairs = zip(columns, counts, strict=True)
    return [_repeated(column, rows) if n is None else column for column, n in pairs], False


def _rows_in(column: Column, spec: FeatureSpec) -> int | None:
    """The number of its rows, or None if it is the value of one."""
    shape = column.shape
    return shape[0] if len(shape) > (0 if spec.is_single else len(spec.shape)) else None


def _as_only_row(column: Column) -> Column:
    if not column.is_dense:
        raise ValueError(f"{column.owner} got many rows beside the single values of one record.")
    return column.indexed((None,))


def _repeated(column: Column, rows: int) -> Column:
    row = _as_only_row(column)
    if row.is_in_numpy:
        check_bytes(8 * rows * row.values.size, row.owner, f"its value in each of {rows:,} rows")
        return row.indexed(np.zeros(rows, np.intp))
    if not hasattr(row.values, "numpy"):
        raise ValueError(
            f"{row.owner} got one value beside columns of {rows} rows. In a graph, repeat it."
        )
    return _repeated(read_column(cast(GraphArray, column.values).numpy(), column.owner), rows)


def check_same_rows(
    columns: Mapping[str, Column], owner: str, given: Mapping[str, Any] | None = None
) -> None:
    """`given` is what the columns were read from."""
    rows = {name: column.shape[0] for name, column in columns.items() if column.shape}
    if len(set(rows.values()) - {None}) > 1:
        raise ValueError(
            f"{owner} got columns of unequal length: {rows}. Give each the same rows."
            + unequal_rows_hint(given or {}, rows)
        )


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
