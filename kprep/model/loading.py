"""`load_model`: opens a `.keras` file on kprep's layers in place of Keras's own."""

import json
import os
import pathlib
import shutil
import tempfile
import zipfile
from typing import Any

import keras

from kprep import layers

_CONFIG = "config.json"


def load_model(
    path: str | os.PathLike[str],
    custom_objects: dict[str, Any] | None = None,
    compile: bool = True,
    safe_mode: bool = True,
) -> Any:
    """Opens a saved model with kprep's layers in place of Keras's preprocessing layers.

    Vocabularies, statistics and weights carry over, and the file is left as it is.

    Args:
        path: A `.keras` file, or the folder that `model.save(path, zipped=False)` writes.
        custom_objects: As for `keras.saving.load_model`, like `compile` and `safe_mode`.
    """
    source = pathlib.Path(path)
    with tempfile.TemporaryDirectory() as folder:
        copy = pathlib.Path(folder, "model.keras")
        try:
            _copy_with_our_layers(source, copy)
        except (OSError, KeyError, zipfile.BadZipFile, json.JSONDecodeError) as error:
            raise ValueError(
                f"load_model cannot read {source} as a .keras model: {error}"
            ) from error
        return keras.saving.load_model(copy, custom_objects, compile, safe_mode)


def _copy_with_our_layers(source: pathlib.Path, copy: pathlib.Path) -> None:
    with zipfile.ZipFile(copy, "w") as target:
        if source.is_dir():
            config = (source / _CONFIG).read_bytes()
            for path in source.rglob("*"):
                if path.is_file() and path != source / _CONFIG:
                    target.write(path, path.relative_to(source).as_posix())
        else:
            with zipfile.ZipFile(source) as archive:
                config = archive.read(_CONFIG)
                for member in archive.infolist():
                    if member.filename != _CONFIG:
                        _copy_member(archive, member, target)
        target.writestr(_CONFIG, json.dumps(json.loads(config, object_hook=_renamed)))


def _copy_member(
    archive: zipfile.ZipFile, member: zipfile.ZipInfo, target: zipfile.ZipFile
) -> None:
    # Compressed as it was, so that Keras's own checks on its size still apply.
    entry = zipfile.ZipInfo(member.filename)
    entry.compress_type = member.compress_type
    with archive.open(member) as reader, target.open(entry, "w", force_zip64=True) as writer:
        shutil.copyfileobj(reader, writer)


def _renamed(entry: dict[str, Any]) -> dict[str, Any]:
    """Keras ignores `custom_objects` for its own classes, so the config must name ours."""
    name, module = entry.get("class_name"), entry.get("module")
    if not (isinstance(module, str) and module.split(".")[0] == "keras" and name in layers.__all__):
        return entry
    return {**entry, "module": layers.__name__, "registered_name": f"kprep>{name}"}
