"""A fixed map from strings, integers or floats to values, on the kernel's tables."""

import numpy as np
import pyarrow as pa
import tensorflow as tf

from kprep.columns import Array
from kprep.columns.numbers import is_float
from kprep.columns.strings import binary_array
from kprep.kernel.ops import ops_for
from kprep.kernel.tables import NOT_FOUND, IntegerTable, StringTable
from kprep.onnx.importing.arrays import beside, dtype_of, is_traced
from kprep.onnx.importing.nodes import Node
from kprep.onnx.importing.sizes import picked
from kprep.onnx.importing.tensors import dtype_name

_ANY_NAN = np.float64("nan").view(np.int64)


class KeyMap:
    """Gives each element's value, or `default`. Of equal keys, the last counts.

    Attributes:
        count: The number of distinct keys.
    """

    def __init__(
        self, node: Node, keys: np.ndarray, values: np.ndarray, default: bytes | float
    ) -> None:
        self._dtype = keys.dtype
        positions = {key: position for position, key in enumerate(_comparable(keys).tolist())}
        distinct = list(positions)
        self.count = len(distinct)
        is_strings = keys.dtype.kind == "O"
        self._table = StringTable("utf-8") if is_strings else IntegerTable()
        self._table.assign(binary_array(distinct) if is_strings else pa.array(distinct, pa.int64()))
        kept = values[np.array(list(positions.values()), np.int64)]
        self._values = np.concatenate([np.array([default], values.dtype), kept])
        node.state.append(self._table.traced_state)

    @classmethod
    def of_positions(cls, node: Node, keys: np.ndarray, default: int = NOT_FOUND) -> "KeyMap":
        return cls(node, keys, np.arange(len(keys), dtype=np.int64), default)

    def __call__(self, x: Array) -> Array:
        dtype, ops = dtype_of(x), ops_for(x)
        if dtype != self._dtype and not dtype.kind == self._dtype.kind == "i":
            raise TypeError(f"Its keys are {dtype_name(self._dtype)}. Cast the input to that.")
        found = self._table.find(_comparable(ops.reshape(x, [-1])))
        values = picked(lambda table: ops.gather(table, found - NOT_FOUND), beside(x, self._values))
        return (
            tf.reshape(values, tf.shape(x, tf.int64)) if is_traced(x) else values.reshape(x.shape)
        )


def _comparable(x: Array) -> Array:
    """Floats as their bits, with one pattern for every NaN and one for both zeros."""
    if not is_float(dtype_of(x)):
        return x
    ops = ops_for(x)
    x = ops.cast(x, np.float64)
    bits = ops.where(x == 0, np.int64(0), ops.bitcast(x, np.int64))
    return ops.where(ops.isnan(x), _ANY_NAN, bits)
