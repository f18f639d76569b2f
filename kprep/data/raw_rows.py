"""A table's rows as they came, so that any of them can be read without the others."""

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kprep.columns import Column, Table
from kprep.columns.features import (
    FeatureSpec,
    columns_or_record,
    could_be_record,
    take_rows,
)
from kprep.columns.presence import OPTIONAL, misspelling_hint
from kprep.columns.tables import check_columns
from kprep.columns.transposed import as_rows
from kprep.shims import to_column
from kprep.shims.numpy import known_values


class RawRows:
    """Each column is a list of Python's values, or a `Column` if its source has one type.

    Args:
        data: A table in any form. One record is one row.
        fills_keys: Whether a key that no record has is missing from each, and not an error.

    Raises:
        ValueError, TypeError: If `data` is no table with the same rows in each column.
    """

    def __init__(
        self, data: Any, specs: Sequence[FeatureSpec], owner: str, fills_keys: bool = False
    ) -> None:
        data = {spec.name: [] for spec in specs} if isinstance(data, list) and not data else data
        table = columns_or_record(data, owner)
        self.specs = {spec.name: spec for spec in specs}
        self._records = data if isinstance(data, list) else None
        self._keys, self._owner = list(table), owner
        given = {name: table[name] for name in self.specs if name in table}
        self._given = given
        singles = set() if isinstance(table, Table) else self._single_values(given, owner)
        self._columns = {
            name: _sliceable(raw, f"{owner}, column {name!r},")
            for name, raw in given.items()
            if name not in singles
        }
        counts = {name: _length(column) for name, column in self._columns.items()}
        if len(set(counts.values())) > 1:
            raise ValueError(
                f"{owner} got columns of unequal length: {counts}. Give each the same rows."
            )
        self.count = next(iter(counts.values()), len(data) if isinstance(table, Table) else 1)
        is_records = self._records is not None or not given or bool(singles)
        absent = self.specs.keys() - given.keys() if fills_keys and is_records else ()
        self._columns |= {name: [given.get(name)] * self.count for name in (*singles, *absent)}
        self._values: dict[str, list[Any]] = {}

    def _single_values(self, given: Mapping[str, Any], owner: str) -> set[str]:
        """The columns of a dict that hold the value of one row."""
        specs = [self.specs[name] for name in given]
        ranks = [_rank(raw, owner) for raw in given.values()]
        if not could_be_record(ranks, specs):
            return set()
        pairs = zip(specs, ranks, strict=True)
        return {x.name for x, rank in pairs if rank <= (0 if x.is_single else len(x.shape))}

    @property
    def names(self) -> list[str]:
        """The wanted columns that it has."""
        return [name for name in self.specs if name in self._columns]

    def check_columns(self) -> None:
        """Raises if a column is absent that is not optional, which is no fault of any one row."""
        wanted = [name for name, spec in self.specs.items() if spec.presence != OPTIONAL]
        check_columns(
            [name for name in wanted if name not in self._columns], self._keys, self._owner
        )

    def take(self, rows: np.ndarray, replaced: Mapping[str, list[Any]] | None = None) -> Table:
        """These rows, with other values in the `replaced` columns."""
        names, places = self.names, rows.tolist()

        def fetch(position: int) -> Any:
            name = names[position]
            if replaced and name in replaced:
                return replaced[name]
            column = self._columns[name]
            if isinstance(column, Column):
                return take_rows(column, rows)
            return [column[row] for row in places]

        if not names:
            return Table(["rows"], lambda _: places)
        return Table(names, fetch)

    def is_typed(self, name: str) -> bool:
        """Whether the column's source has one type for all of its rows."""
        return isinstance(self._columns[name], Column)

    def values(self, name: str) -> list[Any]:
        """Each row's value, with None for a missing one."""
        column = self._columns[name]
        if not isinstance(column, Column):
            return column
        if name not in self._values:
            given = self._given[name]
            # Arrow tells a missing list from an empty one, and a column does not.
            as_list = getattr(given, "to_pylist", None) or getattr(given, "to_list", None)
            self._values[name] = as_list() if as_list and column.splits else _as_python(column)
        return self._values[name]

    def misspelling_hint(self, name: str, row: int) -> str:
        keys = self._keys if self._records is None else self._records[row]
        strays = [key for key in keys if key not in self.specs]
        return "" if name in keys else misspelling_hint(name, strays)


def _sliceable(raw: Any, owner: str) -> list[Any] | Column:
    if isinstance(raw, list | tuple):
        return list(as_rows(raw, owner) if isinstance(raw, list) else raw)
    if str(getattr(raw, "dtype", "")) == "object":
        return list(raw.tolist())
    column = to_column(raw, owner)
    if column.is_in_numpy:
        return column
    return column.rearranged(known_values(column.values), column.missing)


def _length(column: list[Any] | Column) -> int:
    return (column.shape[0] or 0) if isinstance(column, Column) else len(column)


def _rank(raw: Any, owner: str) -> int:
    """The number of its axes, whether or not its values can be read."""
    if isinstance(raw, list | tuple):
        nested = (item for item in raw if isinstance(item, list | tuple) or hasattr(item, "shape"))
        return 1 + _rank(next(nested, None), owner)
    if raw is None or isinstance(raw, str | bytes | int | float | Mapping):
        return 0
    with contextlib.suppress(ValueError, TypeError):
        return len(to_column(raw, owner).shape)
    return int(getattr(raw, "ndim", 0))


def _as_python(column: Column) -> list[Any]:
    values = known_values(column.values)
    # NumPy would turn its finest times into integers.
    values = (values.astype(str) if values.dtype.kind in "Mm" else values).astype(object)
    if column.missing is not None:
        values[column.missing] = None
    items = values.tolist()
    if column.indices is not None:
        rows: list[list[Any]] = [[] for _ in range(column.dense_shape[0])]
        for row, item in zip(column.indices[:, 0].tolist(), items, strict=True):
            rows[row].append(item)
        return rows
    for edges in reversed(column.splits):
        items = [items[start:end] for start, end in itertools.pairwise(edges)]
    return list(items)
