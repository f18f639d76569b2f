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
from kprep.layers.core import stored
from kprep.layers.core.base import Config, layers_within
from kprep.layers.vocabulary.lookup import LookupLayer
from kprep.model.configs import with_calls_escaped
from kprep.model.cut import halves_of
from kprep.model.raw_input import RawInput
from kprep.model.saving import is_h5, name_class_in_h5

_CONFIG = "config.json"
_MOST_EXPANSION = 100
_MOST_SWOLLEN_BYTES = 2**26
_MODEL_CLASSES = {"Functional": "Model", "Sequential": "Sequential"}


def load_model(
    path: str | os.PathLike[str],
    custom_objects: dict[str, Any] | None = None,
    compile: bool = True,
    safe_mode: bool = True,
) -> keras.Model:
    """Opens a saved model with kprep's layers in place of Keras's preprocessing layers.

    Vocabularies, statistics and weights carry over, and the file is left as it is. A model that
    starts with preprocessing comes back as a `kprep.Model` or `kprep.Sequential`, so that it takes
    raw data on every backend; any other stays a plain Keras model.

    Args:
        path: A `.keras` file, or the folder that `model.save(path, zipped=False)` writes. Or
            an `.h5` file, in which Keras's own preprocessing layers stay as they are.
        custom_objects: Your own classes and functions by name, if they are not registered.
        compile: Whether to restore the optimizer, loss and metrics.
        safe_mode: Whether to refuse a file that would run code, such as a saved lambda.

    >>> import pathlib, tempfile
    >>> path = pathlib.Path(tempfile.mkdtemp(), "old.keras")
    >>> keras.Sequential([keras.Input((1,)), keras.layers.Rescaling(2.0)]).save(path)
    >>> isinstance(kprep.load_model(path).layers[0], kprep.Rescaling)
    True
    """
    owner = f"Model file {os.fspath(path)}"
    if is_h5(path) and os.path.isfile(path):
        with stored.reading(owner):
            return _load_h5(path, custom_objects, compile, safe_mode)
    with tempfile.TemporaryDirectory() as folder:
        copy = pathlib.Path(folder, "model")
        config = _unpacked(pathlib.Path(path), copy)

        def load(config: Any) -> keras.Model:
            (copy / _CONFIG).write_text(json.dumps(config))
            return keras.saving.load_model(copy, custom_objects, compile, safe_mode)

        with stored.reading(owner):
            # Only a loaded model shows whether it can be cut, and only a new load changes class.
            model = load(config)
            _check_vocabularies(model)
            if not _gains_from_a_cut(model):
                return model
            return load(_as_ours(config, _MODEL_CLASSES[config["class_name"]]))


def _load_h5(path: str | os.PathLike[str], *options: Any) -> keras.Model:
    model = keras.saving.load_model(path, *options)
    if not _gains_from_a_cut(model):
        return model
    with tempfile.TemporaryDirectory() as folder:
        copy = shutil.copyfile(path, pathlib.Path(folder, "model.h5"))
        name_class_in_h5(copy, f"kprep>{_MODEL_CLASSES[type(model).__name__]}")
        return keras.saving.load_model(copy, *options)


def _unpacked(source: pathlib.Path, folder: pathlib.Path) -> keras.Model:
    """Puts the model's files in `folder`, and gives its config with kprep's layers named in it."""
    try:
        if source.is_dir():
            # Read first, so that a folder that is no model is not copied.
            text = (source / _CONFIG).read_bytes()
            shutil.copytree(source, folder, copy_function=shutil.copyfile)
            folder.chmod(0o700)
        else:
            with zipfile.ZipFile(source) as archive:
                _check_expansion(archive)
                text = archive.read(_CONFIG)
                archive.extractall(folder)
        return json.loads(text, object_hook=_renamed)
    except Exception as error:
        # zipfile passes on each decompressor's own errors.
        raise ValueError(f"load_model cannot read {source} as a .keras model: {error}") from error


def _check_expansion(archive: zipfile.ZipFile) -> None:
    """Keras makes a like check on the archives that it opens, and this one it never sees."""
    swollen = (m for m in archive.infolist() if m.file_size > _MOST_EXPANSION * m.compress_size)
    size = sum(member.file_size for member in swollen)
    if size > _MOST_SWOLLEN_BYTES:
        raise ValueError(f"it would swell to {size:,} bytes, far more than it holds.")


def _check_vocabularies(model: keras.Model) -> None:
    """Keras keeps an adapted vocabulary in a file of its own, and does not miss a lost one."""
    for layer in layers_within(model):
        if isinstance(layer, LookupLayer) and layer.awaits_saved_tokens:
            raise stored.damaged(layer.owner, "its vocabulary file is absent")


def _gains_from_a_cut(model: keras.Model) -> bool:
    if type(model).__name__ not in _MODEL_CLASSES or isinstance(model, RawInput):
        return False
    try:
        preprocess, _ = halves_of(model)
    except ValueError:
        return False
    return bool(preprocess.steps)


def _renamed(entry: Config) -> Config:
    """Keras ignores `custom_objects` for its own classes, so the config must name ours."""
    name, module = entry.get("class_name"), entry.get("module")
    if isinstance(name, str) and "inbound_nodes" in entry:
        entry = with_calls_escaped(entry)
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


def _as_ours(entry: Config, name: str) -> Config:
    return {**entry, "module": "kprep", "class_name": name, "registered_name": f"kprep>{name}"}
