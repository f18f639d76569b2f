"""The encoders, scalers and imputer of the `ai.onnx.ml` domain."""

import numpy as np
import tensorflow as tf

from kprep.columns import Array, Column, cast_exact
from kprep.columns.numbers import is_float
from kprep.kernel.encode import encode_ids
from kprep.kernel.ids import DROPPED
from kprep.kernel.ops import NUMPY, ops_for
from kprep.onnx.importing.arrays import beside, checked_axis, dtype_of, is_traced
from kprep.onnx.importing.key_map import KeyMap
from kprep.onnx.importing.missing import missing_to_category
from kprep.onnx.importing.nodes import Node, Operator, Run
from kprep.onnx.importing.ops_cast import cast
from kprep.onnx.importing.ops_math import absolute, largest, total
from kprep.onnx.importing.ops_shape import take
from kprep.onnx.importing.sizes import within_limit
from kprep.onnx.importing.tensors import dtype_name

_FLOAT32 = np.dtype(np.float32)
_UNUSED = b"_Unused"
_LABEL_DTYPES = ("string", "int16", "int32", "int64", "float32", "float64")
# By the kind of the values: the attribute for their default, its dtype, and its own default.
_DEFAULT_LABELS = {
    "O": ("default_string", object, _UNUSED),
    "f": ("default_float", np.float32, -0.0),
    "i": ("default_int64", np.int64, -1),
}


def vectors(ids: Array, mode: str, depth: int) -> Array:
    """One float32 vector for each row of ids."""
    ops = ops_for(ids)
    rows = ops.shape(ids)[0]
    if not depth:
        return ops.reshape(ops.cast(ids[:, :0], _FLOAT32), [rows, 0])
    ids = within_limit([rows, depth], _FLOAT32, ids)
    return encode_ids(Column(ids, "It"), mode, depth, _FLOAT32).values


def _array_feature_extractor(x: Array, indices: Array) -> Array:
    ops = ops_for(x)
    if len(indices.shape) != 1:
        indices = ops.reshape(indices, [-1])
    taken = take(x, indices, checked_axis(-1, x), False)
    return taken[None] if len(x.shape) == 1 else taken


def _binarizer(node: Node) -> Run:
    def run(x: Array) -> Array:
        threshold = beside(x, node.get("threshold", 0.0), np.float64)
        ops = ops_for(x)
        if is_float(dtype_of(x)):
            x = ops.raise_if(ops.isnan(x), x, "It cannot compare {}. Impute it first.", then=x)
        return ops.cast(ops.cast(x, np.float64) > threshold, dtype_of(x))

    return run


def _imputer(node: Node) -> Run:
    imputed = node.one_of("imputed_value_floats", "imputed_value_int64s")
    takes_floats = is_float(imputed.dtype)
    replaced = node.get("replaced_value_float" if takes_floats else "replaced_value_int64", 0)

    def run(x: Array) -> Array:
        dtype, ops = dtype_of(x), ops_for(x)
        if is_float(dtype) != takes_floats:
            raise TypeError(f"Its imputed values are {imputed.dtype}. Cast the input to that.")
        x, fill = _for_each_column(x, cast_exact(imputed, dtype, "It"), "imputed values")
        old = cast_exact(np.array(replaced), dtype, "It")
        return ops.where(ops.isnan(x) if np.isnan(old) else x == beside(x, old), fill, x)

    return run


def _scaler(node: Node) -> Run:
    offsets = node.get("offset", np.zeros(1, np.float32))
    scales = node.get("scale", np.ones(1, np.float32))

    def run(x: Array) -> Array:
        x = _as_floats(x)
        x, offset = _for_each_column(x, offsets.astype(dtype_of(x)), "offsets")
        x, scale = _for_each_column(x, scales.astype(dtype_of(x)), "scales")
        return cast((x - offset) * scale, _FLOAT32)

    return run


def _normalizer(node: Node) -> Run:
    norm = node.choice("norm", ("MAX", "L1", "L2"))

    def run(x: Array) -> Array:
        if len(x.shape) not in (1, 2):
            raise ValueError("It takes one row or a batch of rows. Reshape the input.")
        x, ops = _as_floats(x), ops_for(x)
        if norm == "MAX":
            size = largest(x, (-1,), True)
        elif norm == "L1":
            size = total(absolute(x), (-1,), True)
        else:
            size = (tf.sqrt if is_traced(x) else np.sqrt)(total(x * x, (-1,), True))
        return cast(x / ops.where(size == 0, ops.ones_like(size), size), _FLOAT32)

    return run


def _as_floats(x: Array) -> Array:
    return x if dtype_of(x) == np.float64 else cast(x, _FLOAT32)


def _for_each_column(x: Array, values: np.ndarray, what: str) -> tuple[Array, Array]:
    """`x` and `values`, once it is sure that broadcasting them adds no column."""
    if values.size == 1:
        return x, beside(x, values.reshape(()))
    if not len(x.shape) or x.shape[-1] not in (None, values.size):
        raise ValueError(f"It has {values.size} {what}. Pass that many columns.")
    if x.shape[-1] is None:
        x = tf.ensure_shape(x, [*x.shape[:-1], values.size])
    return x, beside(x, values)


def _one_hot_encoder(node: Node) -> Run:
    categories = node.one_of("cats_int64s", "cats_strings")
    find = KeyMap.of_positions(node, categories, DROPPED)
    takes_unknown = node.flag("zeros", True)
    named = missing_to_category(node, categories)

    def run(x: Array) -> Array:
        ops, x = ops_for(x), named(x)
        is_number = dtype_of(x).kind != "O" and categories.dtype.kind != "O"
        ids = find(cast(x, categories.dtype) if is_number else x)
        if not takes_unknown:
            message = 'It has no category {}. Fit the encoder with handle_unknown="ignore".'
            ids = ops.raise_if(ids == DROPPED, x, message, then=ids)
        hot = vectors(ops.reshape(ids, [-1, 1]), "multi_hot", len(categories))
        return ops.reshape(hot, [*ops.shape(x), len(categories)])

    return run


def _label_encoder(node: Node) -> Run:
    if node.version == 1:
        return _class_encoder(node)
    keys, values = (
        node.one_of(*(f"{side}_{kind}" for kind in ("strings", "int64s", "floats", "tensor")))
        for side in ("keys", "values")
    )
    for array in (keys, values):
        if dtype_name(array.dtype) not in _LABEL_DTYPES:
            raise TypeError(f"It has keys or values of {array.dtype}. Use one of {_LABEL_DTYPES}.")
    if keys.ndim != 1 or keys.shape != values.shape:
        raise ValueError(
            f"It has keys of shape {keys.shape} and values of shape {values.shape}. Give one "
            "value for each key."
        )
    # Of equal keys onnxruntime takes the first. Version 4 says the last, so there they must agree.
    default = _default_label(node, values.dtype)
    find = KeyMap(node, keys[::-1], values[::-1], default)
    if node.version >= 4 and find.count < len(keys):
        found = find(keys)
        # Both are NaN where neither equals itself.
        differs = (found != values) & ((found == found) | (values == values))
        NUMPY.raise_if(differs, keys, "It has several values for the key {}. Keep one.", None)
    named = missing_to_category(node, keys, values)
    return lambda x: find(named(x))


def _default_label(node: Node, dtype: np.dtype) -> bytes | float:
    tensor = node.get("default_tensor")
    if tensor is not None:
        if tensor.size != 1 or tensor.dtype != dtype:
            raise TypeError(f"Its default_tensor does not fit. Make it one {dtype_name(dtype)}.")
        return tensor.item()
    name, own_dtype, fallback = _DEFAULT_LABELS[dtype.kind]
    if name in node.attributes and dtype != own_dtype:
        # onnxruntime would ignore it.
        raise TypeError(f"Its {name} does not fit values of {dtype}. Use default_tensor.")
    return node.get(name, fallback)


def _class_encoder(node: Node) -> Run:
    """LabelEncoder's first version, which maps either way according to its input."""
    classes = node.one_of("classes_strings")
    forward = KeyMap.of_positions(node, classes, node.get("default_int64", -1))
    back = KeyMap(node, np.arange(len(classes)), classes, node.get("default_string", _UNUSED))
    return lambda x: forward(x) if dtype_of(x).kind == "O" else back(x)


OPERATORS: dict[str, Operator] = {
    "ArrayFeatureExtractor": lambda node: _array_feature_extractor,
    "Binarizer": _binarizer,
    "Imputer": _imputer,
    "LabelEncoder": _label_encoder,
    "Normalizer": _normalizer,
    "OneHotEncoder": _one_hot_encoder,
    "Scaler": _scaler,
}
