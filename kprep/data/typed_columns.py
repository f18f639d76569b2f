"""A batch's columns by name, each read with the shape that its type declares."""

import operator
import sys
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from kprep.columns.arrow import read_arrow, row_layout
from kprep.columns.column import Column, Shape
from kprep.columns.numbers import splits_of
from kprep.columns.python import read_numpy
from kprep.columns.read import read_column
from kprep.columns.tables import as_arrow, as_table, pandas_as_arrow
from kprep.columns.times import durations_as_floats
from kprep.data.sources import is_table_source

_TIME_UNITS = ("s", "ms", "us", "ns")


def batch_columns(batch: object, owner: str) -> Mapping[Any, Any] | None:
    """The columns of a dict, a DataFrame or an Arrow table. None for anything else."""
    if isinstance(batch, Mapping):
        return batch
    if is_table_source(batch):
        raise TypeError(f"{owner} got a dataset, not a batch. Stream it with kprep.to_dataset.")
    return as_table(batch)


def read_batch_column(data: object, owner: str) -> tuple[Column, Shape | None]:
    """The column, and the shape of every batch of its type if it has an Arrow type."""
    array = typed_array(data, owner)
    if array is not None:
        return read_arrow(array, owner), (None, *row_layout(array.type)[0])
    return _read_arrays(data, owner) or read_column(data, owner), None


def typed_array(data: Any, owner: str) -> pa.Array | pa.ChunkedArray | None:
    """`data` as an Arrow array, if its own type is more than a NumPy dtype."""
    pandas = sys.modules.get("pandas")
    if pandas is not None and isinstance(data, pandas.Series | pandas.Index):
        return None if isinstance(data.dtype, np.dtype) else pandas_as_arrow(data.array)
    return as_arrow(data, owner)


def in_time_unit(column: Column, unit: str | None, keeps_fractions: bool = False) -> Column:
    """Times in `unit`, rounded down. By default, those coarser than seconds become seconds."""
    if unit not in (None, *_TIME_UNITS):
        raise ValueError(f"{column.owner} got time_unit={unit!r}. Use one of {_TIME_UNITS}.")
    values = column.values
    if not isinstance(values, np.ndarray) or values.dtype.kind not in "Mm":
        return column
    if keeps_fractions and unit is not None and values.dtype.kind == "m":
        return durations_as_floats(column, unit)
    wanted = np.dtype(f"{values.dtype.kind}8[{unit or 's'}]")
    is_finer = np.can_cast(values.dtype, wanted)
    if values.dtype == wanted or (unit is None and not is_finer):
        return column
    try:
        times = values.astype(wanted)
        fits = not is_finer or np.array_equal(times.astype(values.dtype), values, equal_nan=True)
    except OverflowError:
        fits = False
    if not fits:
        raise ValueError(
            f"{column.owner} got a time that int64 cannot hold in {unit or 's'}. Pass a coarser "
            "time_unit."
        )
    return column.with_values(times, column.missing)


def warn_of_duration_ticks(column: Column) -> None:
    """An integer cannot say what it counts, and kprep's features take it for seconds."""
    dtype = column.values.dtype
    unit = np.datetime_data(dtype)[0] if isinstance(dtype, np.dtype) and dtype.kind == "m" else "s"
    if unit in _TIME_UNITS[1:]:
        warnings.warn(
            f"{column.owner} gives durations as counts of {unit}, which a FeatureSpace would read "
            f'as seconds. Pass time_unit="s", and a float dtype to keep fractions, or '
            f'time_unit="{unit}" if that is meant.',
            stacklevel=2,
        )


def warn_of_wide_decimals(data: object, column: Column) -> None:
    """For a column on its way to floats, as a schema says of any decimal type with a scale."""
    kind = row_layout(data.type)[1] if isinstance(data, pa.Array | pa.ChunkedArray) else pa.null()
    if pa.types.is_decimal(kind) and kind.scale and column.values.dtype.kind in "iu":
        warnings.warn(
            f"{column.owner} holds whole decimals that floats may round. If they are ids, pass "
            'dtype="int64" for it.',
            stacklevel=2,
        )


def _read_arrays(data: object, owner: str) -> Column | None:
    """Joins a vector of like NumPy arrays in one step. None if `data` is anything else."""
    dtype = getattr(data, "dtype", None)
    if not (isinstance(dtype, np.dtype) and dtype.kind == "O") or np.ma.isMaskedArray(data):
        return None
    objects = np.asarray(data)
    if objects.ndim != 1 or not len(objects) or type(objects[0]) is not np.ndarray:
        return None
    rows = objects.tolist()
    if set(map(type, rows)) != {np.ndarray} or not rows[0].ndim or rows[0].dtype.kind == "O":
        return None
    if len(set(map(operator.attrgetter("dtype"), rows))) > 1:
        return None
    try:
        column = read_numpy(np.concatenate(rows), owner)
    except ValueError:
        # They differ in more than their first axis.
        return None
    lengths = np.fromiter(map(len, rows), np.int64, len(rows))
    if np.ptp(lengths) == 0:
        return column.reshape((len(rows), *rows[0].shape))
    column.splits = (splits_of(lengths),)
    return column
