"""Picks the reader for whatever holds a column."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from kprep.columns.arrow import read_arrow
from kprep.columns.column import Column, decoded, placeholder
from kprep.columns.numbers import exact_floats
from kprep.columns.python import read_numpy, read_python
from kprep.columns.tables import Table, as_arrow, as_table, pandas_as_arrow
from kprep.columns.transposed import as_rows


def read_column(data: Any, owner: str) -> Column:
    """Reads anything but a framework's tensor. A table's columns become the last axis."""
    if isinstance(data, np.ndarray):
        return read_numpy(data, owner)
    if isinstance(data, list):
        return read_python(as_rows(data, owner), owner)
    if isinstance(data, tuple | str | bytes | int | float):
        return read_python(data, owner)
    if isinstance(data, Column):
        return data.owned_by(owner)
    pandas = sys.modules.get("pandas")
    if pandas is not None and isinstance(data, pandas.Series | pandas.Index):
        if isinstance(data.dtype, np.dtype):
            return read_numpy(data.to_numpy(), owner)
        return _read_pandas_array(data.array, owner)
    if pandas is not None and isinstance(data, pandas.api.extensions.ExtensionArray):
        return _read_pandas_array(data, owner)
    table = as_table(data)
    if table is not None:
        return _read_table(table, owner)
    array = as_arrow(data, owner)
    if array is not None:
        return read_arrow(array, owner)
    if isinstance(data, Mapping):
        raise TypeError(f"{owner} got a dict with keys {list(data)}. Pass one of its columns.")
    sparse = sys.modules.get("scipy.sparse")
    if sparse is not None and sparse.issparse(data):
        return _read_scipy(data, owner)
    if hasattr(data, "__array__"):
        return read_numpy(np.asarray(data), owner)
    return read_python(data, owner)


def _read_pandas_array(array: Any, owner: str) -> Column:
    converted = pandas_as_arrow(array)
    if converted is None:
        # Python objects that Arrow has no type for get our own reading, and our own error.
        return read_numpy(np.asarray(array, dtype=object), owner)
    return read_arrow(converted, owner)


def _read_scipy(matrix: Any, owner: str) -> Column:
    matrix = matrix.tocoo(copy=True)
    matrix.sum_duplicates()
    indices = np.stack(matrix.coords, axis=1).astype(np.int64)
    return Column(matrix.data, owner, indices=indices, dense_shape=tuple(map(int, matrix.shape)))


def _read_table(table: Table, owner: str) -> Column:
    columns = [read_column(table.fetch(position), owner) for position in range(len(table))]
    if len(columns) == 1 and len(columns[0].shape) != 1:
        return columns[0]
    matrix = columns[0].reshape((-1, 1)) if len(columns) == 1 else _stacked(columns, table, owner)
    matrix.is_categorical = all(column.is_categorical for column in columns)
    matrix.names = tuple(table.names)
    return matrix


def _stacked(columns: list[Column], table: Table, owner: str) -> Column:
    typed = [column for column in columns if not column.is_blank] or columns[:1]
    kinds = {column.values.dtype.kind for column in typed}
    if not (kinds <= set("biuf") or kinds == {"O"}) or {len(c.shape) for c in columns} != {1}:
        raise TypeError(
            f"{owner} got a table whose columns {table.names} are not all numbers or all "
            "strings. Pass one column, or columns of one kind."
        )
    dtype = np.result_type(*(column.values.dtype for column in typed))
    values = np.full((columns[0].values.size, len(columns)), placeholder(dtype), dtype)
    missing = np.zeros(values.shape, bool)
    for position, column in enumerate(columns):
        if column.is_blank:
            missing[:, position] = True
            continue
        part = decoded(column.values)
        values[:, position] = exact_floats(part, owner) if dtype.kind == "f" else part
        if column.missing is not None:
            missing[:, position] = column.missing
    values[missing] = placeholder(dtype)
    return Column(values, owner, missing if missing.any() else None)
