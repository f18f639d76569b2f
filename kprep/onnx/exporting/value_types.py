"""ONNX types for example values."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from kprep.columns import Shape
from kprep.onnx.dependencies import require_onnx
from kprep.onnx.exporting.builder import element_type
from kprep.shims import tensor_spec

if TYPE_CHECKING:
    import onnx

# bool first, as it is an int too.
_PYTHON_DTYPES = {
    bool: "bool",
    int: "int64",
    float: "float64",
    complex: "complex128",
    str: "object",
    bytes: "object",
}


def value_infos(
    named_values: Mapping[str, Any] | Iterable[tuple[str, Any]],
) -> list["onnx.ValueInfoProto"]:
    """An `onnx.ValueInfoProto` for each value that is not None, in order.

    Args:
        named_values: A dict, or pairs of a name and a value. Arrays and dense tensors of any
            backend keep their dtype and shape. Python numbers and strings are scalars, with
            integers as int64 and floats as float64. A list is a sequence, in whose type the sizes
            that differ are left open.

    >>> [info.name for info in kprep.onnx.value_infos({"x": np.ones(3), "y": None, "z": ["a"]})]
    ['x', 'z']
    """
    pairs = named_values.items() if isinstance(named_values, Mapping) else named_values
    helper = require_onnx().helper
    return [
        helper.make_value_info(name, _type_of([value], name))
        for name, value in pairs
        if value is not None
    ]


def _type_of(values: list[Any], name: str) -> "onnx.TypeProto":
    """The one type that all of `values` have."""
    helper = require_onnx().helper
    if not values:
        raise ValueError(
            f"value_infos got an empty list in {name!r}, which shows no type. Give it an item."
        )
    if all(isinstance(value, list) for value in values):
        items = [item for value in values for item in value]
        return helper.make_sequence_type_proto(_type_of(items, name))
    types, shapes = zip(*(_tensor_type(value, name) for value in values), strict=True)
    if len(set(types)) > 1:
        raise TypeError(f"value_infos got items of several dtypes in {name!r}. Give them one.")
    if None in shapes or len(set(map(len, shapes))) > 1:
        return helper.make_tensor_type_proto(types[0], None)
    shape = [sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes, strict=True)]
    return helper.make_tensor_type_proto(types[0], shape)


def _tensor_type(value: Any, name: str) -> tuple[int, Shape | None]:
    spec = None if isinstance(value, list) else tensor_spec(value)
    if isinstance(spec, tf.TensorSpec):
        holds_objects = isinstance(value, np.ndarray) and value.dtype == object
        if holds_objects and not all(isinstance(x, str | bytes) for x in value.flat):
            raise TypeError(
                f"value_infos got an object array for {name!r} that holds more than strings. Give "
                "it a numeric dtype, or strings alone."
            )
        if spec.dtype == tf.string or (
            spec.dtype.is_numpy_compatible and not spec.dtype.is_quantized
        ):
            shape = None if spec.shape.rank is None else tuple(spec.shape)
            return element_type(spec.dtype.as_numpy_dtype), shape
    for kind, dtype in _PYTHON_DTYPES.items():
        if isinstance(value, kind):
            if isinstance(value, int) and not -(2**63) <= value < 2**63:
                raise ValueError(f"value_infos got {value} for {name!r}. Pass one within int64.")
            return element_type(dtype), ()
    raise TypeError(
        f"value_infos got a {type(value).__name__} in {name!r}, which has no ONNX type. Pass a "
        "dense array or tensor, a number, a string, or a list of one kind of those."
    )
