"""Constant nodes, in each of their forms."""

import copy
import os
from typing import TYPE_CHECKING

import numpy as np
import tensorflow as tf
from numpy.typing import DTypeLike

from kprep.onnx.dependencies import require_onnx
from kprep.onnx.importing.arrays import as_tensor
from kprep.onnx.importing.files import node_label, read_external_data, tensors_of
from kprep.onnx.importing.tensors import Sparse, read_attribute

if TYPE_CHECKING:
    import onnx

# The opset that brought each form, the kind of attribute that holds it, and its dtype.
_FORMS: dict[str, tuple[int, str, DTypeLike | None]] = {
    "value": (1, "TENSOR", None),
    "sparse_value": (11, "SPARSE_TENSOR", None),
    "value_float": (12, "FLOAT", np.float32),
    "value_floats": (12, "FLOATS", np.float32),
    "value_int": (12, "INT", np.int64),
    "value_ints": (12, "INTS", np.int64),
    "value_string": (12, "STRING", object),
    "value_strings": (12, "STRINGS", object),
}


def constant(
    node: "onnx.NodeProto",
    opset: int | None = None,
    *,
    base_dir: str | os.PathLike[str] | None = None,
) -> tf.Tensor | tf.SparseTensor:
    """Turns a Constant node into a tf tensor, or a `tf.SparseTensor` for `sparse_value`.

    Args:
        node: An `onnx.NodeProto` with exactly one of the forms.
        opset: The version of the standard operators, which must have that form. The newest
            by default.
        base_dir: The folder that holds the value, if that is external data.

    >>> from onnx.helper import make_node
    >>> kprep.onnx.constant(make_node("Constant", [], ["sizes"], value_ints=[2, 3]))
    <tf.Tensor: shape=(2,), dtype=int64, numpy=array([2, 3])>
    """
    if not isinstance(node, require_onnx().NodeProto):
        raise TypeError(f"constant got {type(node).__name__}. Pass an onnx.NodeProto.")
    if node.op_type != "Constant" or node.domain not in ("", "ai.onnx"):
        raise ValueError(f"constant got {node_label(node)}. Pass a standard Constant node.")
    is_version = isinstance(opset, int | np.integer) and not isinstance(opset, bool) and opset > 0
    if opset is not None and not is_version:
        raise ValueError(f"constant got opset={opset!r}. Pass an integer of 1 or more, or None.")
    node = copy.deepcopy(node)
    read_external_data(tensors_of(node), base_dir)
    value = constant_value(node, opset)
    values = value.values if isinstance(value, Sparse) else value
    try:
        tf.as_dtype(values.dtype)
    except TypeError:
        raise TypeError(
            f"The value of {node_label(node)} has dtype {values.dtype.name}, which TensorFlow "
            "lacks. Export the model with a wider type."
        ) from None
    if isinstance(value, Sparse):
        return tf.SparseTensor(value.indices, as_tensor(values), value.shape)
    return as_tensor(values)


def constant_value(node: "onnx.NodeProto", opset: int | None) -> np.ndarray | Sparse:
    what = f"The value of {node_label(node)}"
    forms = [name for name, (since, _, _) in _FORMS.items() if opset is None or since <= opset]
    names = [attribute.name for attribute in node.attribute]
    if len(names) != 1 or names[0] not in _FORMS:
        raise ValueError(f"{what} is given as {names or 'nothing'}. Set exactly one of {forms}.")
    (attribute,) = node.attribute
    since, kind, dtype = _FORMS[attribute.name]
    if attribute.name not in forms:
        raise ValueError(
            f"{what} is given as {attribute.name}, which needs opset {since}, but the opset is "
            f"{opset}. Raise the opset, or use one of {forms}."
        )
    found = require_onnx().AttributeProto.AttributeType.Name(attribute.type)
    if found != kind:
        raise TypeError(f"{what} has a {attribute.name} of kind {found}. Make it {kind}.")
    value = read_attribute(attribute, what)
    return value if dtype is None else np.asarray(value, dtype)
