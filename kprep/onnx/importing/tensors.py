"""ONNX's tensors, types and attributes as NumPy's. Strings are object arrays of bytes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from kprep.columns.strings import object_array
from kprep.onnx.dependencies import require_onnx
from kprep.onnx.importing.sizes import MOST_AXES, cell_count
from kprep.settings import limits

if TYPE_CHECKING:
    import onnx

# An imported layer keeps its model as one protobuf message, which can be no larger.
_PROTOBUF_BYTES = 2**31 - 1
# TensorFlow can cast these, though it does no arithmetic in them.
NARROW_DTYPES = ("float8_e4m3fn", "float8_e5m2", "int4", "uint4")


@dataclass(frozen=True)
class Sparse:
    """Values, and their coordinates in row-major order."""

    values: np.ndarray
    indices: np.ndarray
    shape: tuple[int, ...]

    def dense(self) -> np.ndarray:
        dtype = self.values.dtype
        array = np.full(self.shape, b"" if dtype.kind == "O" else 0, dtype)
        array[tuple(self.indices.T)] = self.values
        return array


def damaged(what: str, reason: str) -> ValueError:
    return ValueError(f"{what} is damaged: {reason}. Restore the model or export it again.")


def check_bytes(size: int, what: str) -> None:
    most = min(_PROTOBUF_BYTES, limits.dense_bytes)
    if size > most:
        raise ValueError(
            f"{what} takes {size:,} bytes, past the limit of {most:,}: the lesser of 2 GiB and "
            "kprep.limits.dense_bytes. If the model is sound, split it, or raise that setting."
        )


def dtype_name(dtype: np.dtype) -> str:
    return "string" if dtype.kind == "O" else dtype.name


def numpy_type(data_type: int, what: str) -> np.dtype:
    try:
        return np.dtype(require_onnx().helper.tensor_dtype_to_np_dtype(data_type))
    except KeyError:
        raise damaged(what, f"its element type is {data_type}, which ONNX does not have") from None


def computable_type(data_type: int, what: str) -> np.dtype:
    """NumPy's dtype for an ONNX type that TensorFlow can work on."""
    dtype = numpy_type(data_type, what)
    if dtype.isbuiltin == 2 and dtype.name not in ("bfloat16", *NARROW_DTYPES):
        raise TypeError(
            f"{what} has dtype {dtype.name}, which TensorFlow cannot compute with. Export the "
            "model with a wider type."
        )
    return dtype


def checked_shape(dims: Sequence[int], what: str) -> tuple[int, ...]:
    if len(dims) > MOST_AXES:
        raise damaged(what, f"it has {len(dims):,} axes")
    if any(size < 0 for size in dims) or cell_count(dims) >= 2**63:
        raise damaged(what, f"its shape is {list(dims)}")
    return tuple(dims)


def stored_bytes(tensor: "onnx.TensorProto", what: str) -> int:
    """The size of a tensor's raw data, in which types of under 8 bits are packed."""
    dtype = numpy_type(tensor.data_type, what)
    packed = {"int2": 2, "int4": 4, "float4": 4, "float6": 6}
    bits = packed.get(dtype.name.removeprefix("u").partition("_")[0], 8 * dtype.itemsize)
    return (math.prod(checked_shape(tensor.dims, what)) * bits + 7) // 8


def read_tensor(tensor: "onnx.TensorProto", what: str) -> np.ndarray:
    """The values of a tensor whose external data, if any, has been read in."""
    onnx = require_onnx()
    size, shape = stored_bytes(tensor, what), tuple(tensor.dims)
    check_bytes(size, what)
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        # Or onnx would look for the file in the working directory, unchecked.
        raise damaged(what, "its external data is not where a tensor can have any")
    try:
        if tensor.data_type == onnx.TensorProto.STRING:
            return object_array(list(tensor.string_data)).reshape(shape)
        if tensor.HasField("raw_data") and len(tensor.raw_data) != size:
            raise ValueError(f"it has {len(tensor.raw_data):,} bytes, not {size:,}")
        array = np.asarray(onnx.numpy_helper.to_array(tensor))
    except (ValueError, TypeError, IndexError) as error:
        raise damaged(what, f"its data does not fill shape {list(shape)} ({error})") from None
    # NumPy and TensorFlow disagree on a boolean whose byte is neither 0 nor 1.
    return np.asarray(array.view(np.uint8) != 0) if array.dtype == bool else array


def read_sparse(sparse: "onnx.SparseTensorProto", what: str) -> Sparse:
    values, shape = read_tensor(sparse.values, what), checked_shape(sparse.dims, what)
    count = math.prod(shape)
    if not shape:
        raise damaged(what, f"a sparse tensor cannot have shape {list(shape)}")
    has_indices = sparse.HasField("indices")
    indices = read_tensor(sparse.indices, what) if has_indices else np.zeros(0, np.int64)
    layouts = [(values.size,), (values.size, len(shape))]
    if values.ndim != 1 or indices.shape not in layouts or indices.dtype.kind != "i":
        raise damaged(
            what,
            f"values of shape {values.shape} have {indices.dtype} indices of shape "
            f"{indices.shape}, not one position or one row of coordinates each",
        )
    indices = indices.astype(np.int64)
    outside = (indices < 0) | (indices >= (count if indices.ndim == 1 else np.array(shape)))
    if outside.any():
        first = indices[np.nonzero(outside)[0][0]].tolist()
        raise damaged(what, f"index {first} is outside shape {list(shape)}")
    if not values.size:
        return Sparse(values, np.zeros((0, len(shape)), np.int64), shape)
    places = indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), shape)
    places, order = np.unique(places, return_index=True)
    if len(places) < len(values):
        raise damaged(what, "two of its values have the same index")
    return Sparse(values[order], np.stack(np.unravel_index(places, shape), 1), shape)


def read_attribute(attribute: "onnx.AttributeProto", what: str) -> Any:
    """A number or bytes, an array for a list or a tensor, or a `Sparse`."""
    match require_onnx().AttributeProto.AttributeType.Name(attribute.type):
        case "INT":
            return attribute.i
        case "FLOAT":
            return attribute.f
        case "STRING":
            return attribute.s
        case "INTS":
            return np.array(attribute.ints, np.int64)
        case "FLOATS":
            return np.array(attribute.floats, np.float32)
        case "STRINGS":
            return object_array(list(attribute.strings))
        case "TENSOR":
            return read_tensor(attribute.t, what)
        case "SPARSE_TENSOR":
            return read_sparse(attribute.sparse_tensor, what)
        case other:
            raise damaged(what, f"it is of kind {other}")
