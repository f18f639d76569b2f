"""Known columns as Arrow arrays."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa

from kprep.columns.column import Column, decoded
from kprep.columns.numbers import splits_of
from kprep.columns.strings import as_text, binary_array


def arrow_columns(
    name: str, column: Column, tensors: Callable[[np.ndarray], pa.Array]
) -> dict[str, pa.Array]:
    """One array with a row for each of the column's, or two if it is sparse.

    Args:
        tensors: Makes the array for numbers that have more than one axis.
    """
    values = np.asarray(decoded(column.values), object if column.is_strings else None)
    if values.dtype.name == "bfloat16":
        values = values.astype(np.float32)
    if column.indices is not None:
        order = np.argsort(column.indices[:, 0], kind="stable")
        rows, places = column.indices[order, 0], column.indices[order, 1:]
        splits = splits_of(np.bincount(rows, minlength=column.dense_shape[0]))
        parts = {
            "indices": places[:, 0] if places.shape[1] == 1 else places,
            "values": values[order],
        }
        return {f"{name}_{key}": _lists(part, (splits,)) for key, part in parts.items()}
    if column.is_dense and values.ndim > 1 and not column.is_strings:
        return {name: tensors(np.ascontiguousarray(values))}
    return {name: _lists(values, column.splits)}


def _lists(values: np.ndarray, splits: tuple[np.ndarray, ...]) -> pa.Array:
    flat = values.ravel()
    array = _texts(flat) if flat.dtype.kind == "O" else pa.array(flat)
    for size in reversed(values.shape[1:]):
        array = pa.FixedSizeListArray.from_arrays(array, size)
    for edges in reversed(splits):
        array = pa.LargeListArray.from_arrays(np.asarray(edges), array)
    return array


def _texts(strings: np.ndarray) -> pa.Array:
    """As text, or as bytes if some are not UTF-8."""
    try:
        return pa.array(list(map(as_text, strings)), pa.large_string())
    except UnicodeEncodeError:
        return binary_array(strings)
