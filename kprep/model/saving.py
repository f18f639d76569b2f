"""Saving that never harms the old file, and loading of weights that never harms the model."""

import contextlib
import functools
import json
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import h5py
import keras
import numpy as np

from kprep.drafts import draft_of, is_local_path
from kprep.layers.core.base import Config, PreprocessingLayer, layers_within
from kprep.model.parts import HasHalves, parts_of

_H5_CONFIG = "model_config"


class Saving(HasHalves):
    """The methods of a model that write or read its state."""

    def save(
        self, filepath: Any, overwrite: bool = True, zipped: bool | None = None, **kwargs: Any
    ) -> None:
        """As in Keras. If it fails, a file that was there stays as it was."""
        keras_save = super().save
        is_folder = zipped is not None and not zipped
        writes_h5 = is_h5(filepath) and not is_folder
        if writes_h5:
            os.makedirs(os.path.dirname(os.path.abspath(filepath)), exist_ok=True)

        def save(draft: Any, overwrite: bool) -> None:
            parts_of(self).names_its_class = writes_h5
            try:
                keras_save(draft, overwrite, zipped, **kwargs)
            finally:
                parts_of(self).names_its_class = False
            if writes_h5:
                name_class_in_h5(draft, keras.saving.get_registered_name(type(self)))

        _write(save, filepath, overwrite, is_folder)

    def save_weights(
        self, filepath: Any, overwrite: bool = True, max_shard_size: float | None = None
    ) -> None:
        """As in Keras. If it fails, a file that was there stays as it was."""
        save = functools.partial(super().save_weights, max_shard_size=max_shard_size)
        _write(save, filepath, overwrite, is_folder=False)

    def load_weights(self, filepath: Any, skip_mismatch: bool = False, **kwargs: Any) -> None:
        """As in Keras, with vocabularies and statistics. If it fails, the model stays as it was."""
        warning = _warning_of_new_vocabularies(self) if skip_mismatch else contextlib.nullcontext()
        with warning, _all_or_nothing(self):
            super().load_weights(filepath, skip_mismatch, **kwargs)

    def set_weights(self, weights: Any) -> None:
        with _all_or_nothing(self):
            super().set_weights(weights)

    def get_config(self) -> Config:
        config = super().get_config()
        # Only the format of .h5 files leaves out each layer's module.
        is_for_h5 = any("module" not in layer for layer in config.get("layers", ()))
        if is_for_h5 and not parts_of(self).names_its_class:
            warnings.warn(
                f"Keras will open this .h5 file of model {self.name!r} as a plain Keras model, "
                "which takes no raw data. Write it with model.save, or open it with "
                "kprep.load_model.",
                stacklevel=2,
            )
        return config | parts_of(self).config() if "layers" in config else config


def _write(save: Callable[[Any, bool], None], path: Any, overwrite: bool, is_folder: bool) -> None:
    """Calls `save(path, overwrite)` on a draft of `path`."""
    if not overwrite and is_local_path(path) and os.path.exists(path):
        # Keras would ask this, but sees only the draft.
        answer = ""
        while answer not in ("y", "n"):
            answer = input(f"{path} exists. Overwrite it? [y/n] ").strip().lower()
        if answer == "n":
            return
        overwrite = True
    with draft_of(path, is_folder) as draft:
        save(draft, overwrite)


def is_h5(path: Any) -> bool:
    return is_local_path(path) and str(path).endswith((".h5", ".hdf5"))


def name_class_in_h5(path: Any, name: str) -> None:
    """Keras stores a model's bare class name there, and would read "Model" as its own."""
    with h5py.File(path, "r+") as file:
        config = json.loads(file.attrs[_H5_CONFIG])
        file.attrs[_H5_CONFIG] = json.dumps({**config, "class_name": name}).encode()


@contextlib.contextmanager
def _all_or_nothing(model: keras.Model) -> Iterator[None]:
    """Undoes what was loaded before an error. Keras loads all that it can, and then raises."""
    optimizer = getattr(model, "optimizer", None)
    variables = [*model.variables, *getattr(optimizer, "variables", ())]
    values = [np.array(variable.numpy()) for variable in variables]
    stores = [(layer, _stored_by(layer)) for layer in _our_layers(model)]
    try:
        yield
    except BaseException:
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)
        for layer, store in stores:
            layer.load_own_variables(store)
        raise


@contextlib.contextmanager
def _warning_of_new_vocabularies(model: keras.Model) -> Iterator[None]:
    lookups = [
        layer
        for layer in _our_layers(model)
        if hasattr(layer, "get_vocabulary") and layer.get_vocabulary(False)
    ]
    before = [layer.get_vocabulary() for layer in lookups]
    yield
    changed = [
        f"{layer.owner} (from {len(old)} ids to {layer.vocabulary_size()})"
        for layer, old in zip(lookups, before, strict=True)
        if layer.get_vocabulary() != old
    ]
    if changed:
        warnings.warn(
            f"load_weights replaced the vocabulary of {', '.join(changed)}. Weights that it "
            "skipped still follow the old ids. To keep a vocabulary, pass its layer in "
            "objects_to_skip, or call set_vocabulary afterwards.",
            stacklevel=4,
        )


def _our_layers(model: keras.Model) -> list[keras.Layer]:
    ours = (layer for layer in layers_within(model) if isinstance(layer, PreprocessingLayer))
    return list({id(layer): layer for layer in ours}.values())


def _stored_by(layer: keras.layers.Layer) -> dict[str, np.ndarray]:
    store: dict[str, np.ndarray] = {}
    layer.save_own_variables(store)
    # A subclass may store its live variables.
    return {
        key: np.array(value.numpy()) if isinstance(value, keras.Variable) else value
        for key, value in store.items()
    }
