"""Keras takes any dict with "class_name" and "config" for a saved object, even one of columns."""

import re
from typing import Any

import keras

from kprep.layers.core.base import Config


@keras.saving.register_keras_serializable(package="kprep")
class _Pairs:
    """Gives a plain dict when Keras reads it from a config. It is never saved."""

    def get_config(self) -> Config:
        raise NotImplementedError

    @classmethod
    def from_config(cls, config: Config) -> object:
        return dict(keras.saving.deserialize_keras_object(config["pairs"]))


def escaped(saved: Any) -> Any:
    """Part of a config, in a form from which Keras reads its dicts of columns back."""
    if isinstance(saved, list | tuple):
        return type(saved)(map(escaped, saved))
    if not isinstance(saved, dict):
        return saved
    kind = saved.get("class_name")
    if kind == "__tuple__":
        return {**saved, "config": escaped(saved["config"])}
    # A loss for an output named "class_name" is a string too, but has neither mark.
    if isinstance(kind, str) and (kind.startswith("__") or "registered_name" in saved):
        return saved
    parts = {key: escaped(part) for key, part in saved.items()}
    if not {"class_name", "config"} <= parts.keys():
        return parts
    name = keras.saving.get_registered_name(_Pairs)
    return {"class_name": name, "registered_name": name, "config": {"pairs": list(parts.items())}}


def with_portable_optimizers(saved: Any) -> Any:
    """On torch Keras saves the classes of its own optimizers for torch, which run nowhere else."""
    if isinstance(saved, list | tuple):
        return type(saved)(map(with_portable_optimizers, saved))
    if not isinstance(saved, dict):
        return saved
    parts = {key: with_portable_optimizers(part) for key, part in saved.items()}
    module = parts.get("module")
    if isinstance(module, str) and re.match(r"keras\..*\.torch\.optimizers\.", module):
        parts |= {"module": "keras.optimizers", "registered_name": None}
    return parts


def with_calls_escaped(layer: Config) -> Config:
    """A layer's entry in a functional model's config, with the inputs of its calls escaped."""
    return {**layer, "inbound_nodes": escaped(layer["inbound_nodes"])}
