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
from kprep.model.cut import split
from kprep.model.raw_input import RawInput

_CONFIG = "config.json"
_MODEL_CLASSES = {"Functional": "Model", "Sequential": "Sequential"}


def load_model(
    path: str | os.PathLike[str],
    custom_objects: dict[str, Any] | None = None,
    compile: bool = True,
    safe_mode: bool = True,
) -> Any:
    """Opens a saved model with kprep's layers in place of Keras's preprocessing layers.

    Vocabularies, statistics and weights carry over, and the file is left as it is. A model that
    starts with preprocessing comes back as a `kprep.Model` or `kprep.Sequential`, so that it takes
    raw data on every backend; any other stays a plain Keras model.

    Args:
        path: A `.keras` file, or the folder that `model.save(path, zipped=False)` writes.
        custom_objects: As for `keras.saving.load_model`, like `compile` and `safe_mode`.
    """
    source = pathlib.Path(path)

    def load(takes_raw_input: bool, compile: bool) -> Any:
        with tempfile.TemporaryDirectory() as folder:
            copy = pathlib.Path(folder, "model.keras")
            try:
                _copy_with_our_layers(source, copy, takes_raw_input)
            except (OSError, KeyError, zipfile.BadZipFile, json.JSONDecodeError) as error:
                raise ValueError(
                    f"load_model cannot read {source} as a .keras model: {error}"
                ) from error
            return keras.saving.load_model(copy, custom_objects, compile, safe_mode)

    # Only the loaded model shows whether it can be cut, and only a new load can change its class.
    model = load(False, compile)
    return load(True, compile) if _gains_from_a_cut(model) else model


def _gains_from_a_cut(model: Any) -> bool:
    if type(model).__name__ not in _MODEL_CLASSES or isinstance(model, RawInput):
        return False
    try:
        preprocess, _ = split(model)
    except ValueError:
        return False
    return bool(preprocess.steps)


def _copy_with_our_layers(source: pathlib.Path, copy: pathlib.Path, takes_raw_input: bool) -> None:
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
        model = json.loads(config, object_hook=_renamed)
        if takes_raw_input:
            model = _as_ours(model, _MODEL_CLASSES[model["class_name"]])
        target.writestr(_CONFIG, json.dumps(model))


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
    if not isinstance(module, str) or module.split(".")[0] != "keras":
        return entry
    if name in (*layers.__all__, "Feature", "Cross"):
        return _as_ours(entry, name)
    # A FeatureSpace's own helper layers.
    if name == "TFDIdentity":
        return _as_ours({**entry, "config": {**entry["config"], "scale": 1.0}}, "Rescaling")
    if name == "TFDConcat":
        return {
            **entry,
            "module": "keras.layers",
            "class_name": "Concatenate",
            "registered_name": None,
        }
    return entry


def _as_ours(entry: dict[str, Any], name: str) -> dict[str, Any]:
    return {**entry, "module": "kprep", "class_name": name, "registered_name": f"kprep>{name}"}
