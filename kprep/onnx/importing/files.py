"""Reads a model and its external data, trusting neither."""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kprep.onnx.dependencies import require_onnx
from kprep.onnx.importing.sizes import cell_count
from kprep.onnx.importing.tensors import (
    check_bytes,
    checked_shape,
    computable_type,
    damaged,
    stored_bytes,
)

if TYPE_CHECKING:
    import onnx


def read_model(source: Any) -> tuple["onnx.ModelProto", Path | None]:
    """A `ModelProto` that is ours to change, and the folder that it came from."""
    model, folder, what = require_onnx().ModelProto(), None, "The ONNX model"
    if isinstance(source, str | os.PathLike):
        path = Path(source)
        folder, what = path.parent, f"The ONNX model {str(path)!r}"
        size = path.stat().st_size
        if not path.is_file():
            raise ValueError(f"{what} is not a regular file. Pass the path of an .onnx file.")
        check_bytes(size, what)
        source = path.read_bytes()
    if not isinstance(source, bytes | type(model)):
        raise TypeError(
            f"kprep.onnx.load got {type(source).__name__}. Pass a path, an onnx.ModelProto, or "
            "the bytes of one."
        )
    from google.protobuf.message import Error

    try:
        # A message is parsed anew too, as only the parser bounds how deeply it nests.
        data = source if isinstance(source, bytes) else source.SerializeToString()
        check_bytes(len(data), what)
        model.ParseFromString(data)
    except Error:
        reason = "it is cut short, nested too deeply, or not in ONNX's binary format"
        raise damaged(what, reason) from None
    if not model.graph.output or not model.opset_import:
        raise damaged(what, "it lacks a graph with outputs, or the opsets that the graph uses")
    return model, folder


def make_self_contained(model: "onnx.ModelProto", folder: str | os.PathLike[str] | None) -> None:
    """Checks every declared size, and only then reads external data into the model."""
    graph = model.graph
    held = [(tensor, f"Tensor {tensor.name!r}") for tensor in graph.initializer]
    held += [(sparse, f"Tensor {sparse.values.name!r}") for sparse in graph.sparse_initializer]
    for node in graph.node:
        held += tensors_of(node)
    total = 0
    for tensor, what in held:
        is_sparse = isinstance(tensor, require_onnx().SparseTensorProto)
        dtype = computable_type((tensor.values if is_sparse else tensor).data_type, what)
        # Operators take a sparse tensor in its dense form.
        size = cell_count(checked_shape(tensor.dims, what)) * dtype.itemsize
        if is_sparse:
            size += sum(stored_bytes(part, what) for part in _parts(tensor))
        check_bytes(size, f"{what} of shape {list(tensor.dims)}")
        total += size
    check_bytes(total, "The sum of the model's tensors")
    read_external_data(held, folder)


def node_label(node: "onnx.NodeProto") -> str:
    if node.name or not node.output:
        return f"node {node.name!r} ({node.op_type})"
    return f"the {node.op_type} node that makes {node.output[0]!r}"


def tensors_of(node: "onnx.NodeProto") -> Iterator[tuple["onnx.TensorProto", str]]:
    """The dense and sparse tensors among a node's attributes, each with what to call it."""
    for attribute in node.attribute:
        for field in ("t", "sparse_tensor"):
            if attribute.HasField(field):
                yield getattr(attribute, field), f"The {attribute.name} of {node_label(node)}"


def read_external_data(
    tensors: Iterable[tuple["onnx.TensorProto", str]], folder: str | os.PathLike[str] | None
) -> None:
    """Moves the external data of each tensor into the tensor."""
    external = require_onnx().TensorProto.EXTERNAL
    digests: dict[Path, str] = {}
    for tensor, what in tensors:
        for part in _parts(tensor):
            if part.data_location == external:
                part.raw_data = _external_bytes(part, what, folder, digests)
                part.ClearField("data_location")
                part.ClearField("external_data")


def _parts(tensor: "onnx.TensorProto") -> list["onnx.TensorProto"]:
    if isinstance(tensor, require_onnx().TensorProto):
        return [tensor]
    return [getattr(tensor, field) for field in ("values", "indices") if tensor.HasField(field)]


def _external_bytes(
    tensor: "onnx.TensorProto",
    what: str,
    folder: str | os.PathLike[str] | None,
    digests: dict[Path, str],
) -> bytes:
    # Its `basepath` entry is not followed, as the file would then choose its own folder.
    entries = {entry.key: entry.value for entry in tensor.external_data}
    if len(entries) < len(tensor.external_data):
        raise damaged(what, "its external data has one key twice")
    if tensor.data_type == require_onnx().TensorProto.STRING:
        raise damaged(what, "it holds strings, which cannot be external data")
    size = stored_bytes(tensor, what)
    check_bytes(size, what)
    path = _file_inside(folder, entries.get("location"), what)
    offset, length = _number(entries, "offset", 0, what), _number(entries, "length", size, what)
    if length != size:
        raise damaged(what, f"its length is {length:,} bytes, but its shape needs {size:,}")
    with path.open("rb") as file:
        end = file.seek(0, os.SEEK_END)
        if offset + length > end:
            raise damaged(
                what, f"its offset {offset:,} and length {length:,} pass the end of {path.name!r}"
            )
        file.seek(offset)
        data = file.read(length)
        checksum = entries.get("checksum")
        # ONNX defines the digest of the whole file. That of the tensor's bytes proves as much.
        if checksum is None or checksum.lower() == hashlib.sha1(data).hexdigest():
            return data
        if path not in digests:
            check_bytes(end, f"The data file {path.name!r}")
            file.seek(0)
            digests[path] = hashlib.file_digest(file, "sha1").hexdigest()
    if checksum.lower() != digests[path]:
        raise damaged(what, f"its SHA-1 checksum does not match {path.name!r}")
    return data


def _file_inside(folder: str | os.PathLike[str] | None, location: object, what: str) -> Path:
    if not isinstance(location, str) or not location or "\0" in location:
        raise damaged(what, f"the location of its external data is {location!r}")
    if folder is None:
        raise ValueError(
            f"{what} is in the external file {location!r}, and the model's folder is not known. "
            "Load the model by its path, or pass base_dir."
        )
    root = Path(os.path.realpath(folder))
    path = Path(os.path.realpath(root / location))
    if os.path.isabs(location) or not path.is_relative_to(root):
        raise ValueError(
            f"{what} has its data at {location!r}, which leads outside the model's folder or is "
            "absolute. Put the file itself in that folder, and refer to it by a relative path."
        )
    if not os.path.isfile(path):
        raise ValueError(
            f"{what} has its data at {location!r}, but {str(root)!r} has no such regular file. "
            "Copy it there with the model."
        )
    return path


def _number(entries: dict[str, str], key: str, default: int, what: str) -> int:
    text = entries.get(key, str(default))
    if not isinstance(text, str) or not re.fullmatch(r"[0-9]{1,19}", text):
        raise damaged(what, f"the {key} of its external data is {text!r}")
    return int(text)
