"""Reads vocabularies in the forms in which Keras's own lookup layers save them."""

import pathlib
from typing import Any

import keras

from kprep.columns.strings import as_text
from kprep.layers.core import stored
from kprep.layers.core.base import Config


def read(path: str, kind: str, size: int | None, owner: str) -> list[Any]:
    """The tokens of an adapted layer, which Keras joins with line breaks."""
    text = as_text(pathlib.Path(path).read_bytes())
    is_from_windows = "\r\n" in text and text.count("\r\n") == text.count("\n")
    lines = text.split("\r\n" if is_from_windows else "\n")
    if size is not None and len(lines) != size:
        raise ValueError(
            f"{owner} was saved with {size} tokens, but the file holds {len(lines)} lines. Keras "
            "splits a token that has a line break, so the ids are lost. Adapt the layer again."
        )
    if kind == "string":
        return lines
    try:
        return [None if line == "None" else int(line) for line in lines]
    except ValueError as error:
        raise stored.damaged(owner, "its vocabulary holds more than integers") from error


def plain_config(config: Config) -> Config:
    """A config with the arrays, tuples and bytes that Keras wraps in dicts unwrapped."""

    def unwrapped(value: object) -> object:
        if isinstance(value, list) and any(isinstance(item, dict) for item in value):
            return list(map(unwrapped, value))
        return keras.saving.deserialize_keras_object(value) if isinstance(value, dict) else value

    names = ("vocabulary", "idf_weights", "mask_token", "oov_token", "salt", "ngrams")
    return {**config, **{name: unwrapped(config[name]) for name in names if name in config}}
