"""Cast, with the same result for known and traced values even where ONNX leaves it open."""

import numpy as np
import tensorflow as tf

from kprep.columns import Array
from kprep.columns.numbers import is_float
from kprep.kernel.ops import ops_for
from kprep.onnx.dependencies import require_onnx
from kprep.onnx.importing.arrays import beside, dtype_of, is_traced, through_tf, widened
from kprep.onnx.importing.nodes import Node, Operator, Run
from kprep.onnx.importing.sizes import within_limit
from kprep.onnx.importing.tensors import computable_type

_LARGEST_FLOAT8 = {"float8_e4m3fn": 448.0, "float8_e5m2": 57344.0}
_FOUR_BITS = {"int4": (-8, 7), "uint4": (0, 15)}


def cast(x: Array, dtype: np.dtype, saturate: bool = True) -> Array:
    x = x if is_traced(x) else np.asarray(x)
    if dtype_of(x) == dtype:
        return x
    ops = ops_for(x)
    if dtype_of(x).kind == "O":
        x = _parsed(x, dtype)
    x = ops.cast(x, np.int32) if dtype_of(x).name in _FOUR_BITS else widened(x)
    if dtype.kind == "O":
        return _printed(x)
    if dtype.kind == "b":
        return x != beside(x, 0, dtype_of(x))
    if dtype.name in _LARGEST_FLOAT8:
        x = x if is_float(dtype_of(x)) else ops.cast(x, np.float32)
        if saturate:
            most = beside(x, _LARGEST_FLOAT8[dtype.name], dtype_of(x))
            x = ops.where(x > most, most, ops.where(x < -most, -most, x))
    elif is_float(dtype_of(x)) and not is_float(dtype):
        x = _truncated(x, dtype)
        if dtype.name in _FOUR_BITS:
            # A float out of range gives 0, as ONNX's own cases expect. Only integers wrap.
            low, high = _FOUR_BITS[dtype.name]
            x = ops.where((x >= low) & (x <= high), x, ops.zeros_like(x))
    if dtype.name in _FOUR_BITS:
        x = ops.cast(x, np.int32)
    return ops.cast(x, dtype)


def _truncated(x: Array, dtype: np.dtype) -> Array:
    """NaN and values out of range give the lowest integer, as on x86. ARM would give 0 for NaN,
    which skl2onnx's encoders would take for a category.
    """
    ops = ops_for(x)
    via = np.int32 if dtype.itemsize < 4 else np.int64 if dtype == np.uint32 else dtype
    low, end = (
        beside(x, float(n), dtype_of(x)) for n in (np.iinfo(via).min, np.iinfo(via).max + 1)
    )
    return ops.cast(ops.where((x >= low) & (x < end), x, low), via)


def _parsed(strings: Array, dtype: np.dtype) -> Array:
    via = tf.float64 if is_float(dtype) else tf.uint64 if dtype == np.uint64 else tf.int64
    return through_tf(lambda x: tf.strings.to_number(x, via), strings)


def _printed(x: Array) -> Array:
    ops, dtype = ops_for(x), dtype_of(x)
    if not is_float(dtype):
        return through_tf(tf.as_string, ops.cast(x, dtype if dtype == np.uint64 else np.int64))
    # Eight digits, as onnxruntime prints.
    text = through_tf(lambda floats: tf.as_string(floats, precision=8, shortest=True), x)
    for found, word in ((ops.isnan(x), b"NaN"), (x == np.inf, b"INF"), (x == -np.inf, b"-INF")):
        text = ops.where(found, beside(x, word, object), text)
    return text


def _cast(node: Node) -> Run:
    target = node.get("to")
    if isinstance(target, bytes):
        target = require_onnx().TensorProto.DataType.Value(target.decode())
    dtype = computable_type(target, "Its target")
    if dtype.kind == "c":
        raise TypeError(f"ONNX has no cast to {dtype}. Use a real dtype.")
    saturate = node.flag("saturate", True)

    def run(x: Array) -> Array:
        if dtype.kind == "O":
            x = within_limit(ops_for(x).shape(x), dtype, x)
        return cast(x, dtype, saturate)

    return run


OPERATORS: dict[str, Operator] = {"Cast": _cast}
