"""Writes a model, with its large numeric tables in a file beside it."""

import hashlib
import numbers
import os
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import TYPE_CHECKING

from kprep.onnx.dependencies import require_onnx

if TYPE_CHECKING:
    import onnx

_LARGE_BYTES = 2**18
# Protobuf holds 2 GiB. Short of half of that, Keras's weights stay in the model's own file.
_LARGE_MODEL_BYTES = 2**30
# Offsets on page boundaries let a runtime map the file.
_PAGE = 4096


def external_tensor(
    name: str,
    data_type: int,
    dims: Sequence[int],
    location: str | os.PathLike[str],
    offset: int | None = None,
    length: int | None = None,
    checksum: str | None = None,
    basepath: str | os.PathLike[str] | None = None,
) -> "onnx.TensorProto":
    """An `onnx.TensorProto` whose values are in another file, which is not opened.

    Args:
        name: The tensor's name in the graph.
        data_type: The element type, such as `onnx.TensorProto.INT64`.
        dims: The tensor's shape.
        location: The file, relative to the model's folder and inside it.
        offset: The first byte. By default the file's first.
        length: The number of bytes. By default up to the file's end.
        checksum: The SHA-1 of the whole file, in hexadecimal.
        basepath: The folder that `location` is relative to, for tools that read this key.

    >>> tensor = kprep.onnx.external_tensor("ids", 7, [3], "ids.bin", offset=0, length=24)
    >>> {entry.key: entry.value for entry in tensor.external_data}
    {'location': 'ids.bin', 'offset': '0', 'length': '24'}
    """
    proto, owner = require_onnx().TensorProto, f"external_tensor {name!r}"
    if data_type not in set(proto.DataType.values()) - {proto.UNDEFINED, proto.STRING}:
        raise ValueError(
            f"{owner} got data_type={data_type!r}. Pass a numeric one, such as "
            "onnx.TensorProto.FLOAT."
        )
    sizes = [*dims, *(size for size in (offset, length) if size is not None)]
    if not all(isinstance(size, numbers.Integral) and int(size) >= 0 for size in sizes):
        raise ValueError(
            f"{owner} got dims={dims}, offset={offset} and length={length}. Pass integers of 0 or "
            "more."
        )
    if not isinstance(checksum, str | None):
        raise ValueError(f"{owner} got checksum={checksum!r}. Pass the digest in hexadecimal.")
    location = os.fspath(location)
    forms = (PurePosixPath(location), PureWindowsPath(location))
    if not location or any(form.anchor or ".." in form.parts for form in forms):
        raise ValueError(
            f"{owner} got location={location!r}. Pass a relative path inside the model's folder."
        )
    tensor = proto(name=name, data_type=data_type, dims=dims, data_location=proto.EXTERNAL)
    entries = {
        "location": location,
        "offset": offset,
        "length": length,
        "checksum": checksum,
        "basepath": None if basepath is None else os.fspath(basepath),
    }
    for key, value in entries.items():
        if value is not None:
            tensor.external_data.add(key=key, value=str(value))
    return tensor


def write_model(model: "onnx.ModelProto", path: Path) -> list[Path]:
    """Writes `model`, moving its large tables out of it. Gives the files, with `path` last."""
    tables = [tensor for tensor in _tables(model) if len(tensor.raw_data) >= _LARGE_BYTES]
    files = [_write_tables(tables, path)] if tables else []
    path.write_bytes(model.SerializeToString())
    return [*files, path]


def _tables(model: "onnx.ModelProto") -> Iterator["onnx.TensorProto"]:
    initializers = model.graph.initializer
    is_large = sum(len(tensor.raw_data) for tensor in initializers) >= _LARGE_MODEL_BYTES
    yield from (x for x in initializers if is_large or x.name.startswith("kprep/"))
    for node in model.graph.node:
        if node.op_type == "LabelEncoder":
            yield from (attribute.t for attribute in node.attribute)


def _write_tables(tables: list["onnx.TensorProto"], path: Path) -> Path:
    digest, offsets = hashlib.sha1(usedforsecurity=False), []
    unnamed = path.with_name(f"{path.name}.data")
    with unnamed.open("wb") as file:
        for tensor in tables:
            gap = bytes(-file.tell() % _PAGE)
            offsets.append(file.tell() + len(gap))
            for data in (gap, tensor.raw_data):
                file.write(data)
                digest.update(data)
    checksum = digest.hexdigest()
    # Named for its content, so that an earlier model never reads a later one's tables.
    named = unnamed.rename(path.with_name(f"{path.name}.{checksum[:12]}.data"))
    for tensor, offset in zip(tables, offsets, strict=True):
        place = (named.name, offset, len(tensor.raw_data), checksum)
        tensor.CopyFrom(external_tensor(tensor.name, tensor.data_type, list(tensor.dims), *place))
    return named
