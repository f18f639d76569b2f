"""Columns as NumPy arrays, or SciPy's where sparse."""

import numpy as np

from kprep.columns import Array, CodedStrings, Column
from kprep.shims.backend import Backend, Tensor


def known_values(values: Array) -> np.ndarray:
    if isinstance(values, np.ndarray):
        return values
    if isinstance(values, CodedStrings):
        return values.decode()
    # Or a scalar tf string would become NumPy's own, which drops trailing NULs.
    return np.asarray(values, object if getattr(values, "dtype", None) == "string" else None)


def summed(column: Column) -> Column:
    """A sparse column in row-major order, with the values at one place added up."""
    indices, places = np.unique(np.asarray(column.indices), axis=0, return_inverse=True)
    values = np.zeros(len(indices), column.values.dtype)
    np.add.at(values, places.ravel(), column.values)
    return Column(values, column.owner, indices=indices, dense_shape=column.dense_shape)


class NumpyBackend(Backend):
    def from_column(self, column: Column) -> Tensor:
        values = known_values(column.values)
        if column.indices is None:
            return values if values.flags.writeable else values.copy()
        from scipy.sparse import coo_array

        return coo_array((values, tuple(column.indices.T)), shape=column.dense_shape)


BACKEND = NumpyBackend()
