"""A layer as bytes, from which each Ray worker builds it once."""

import functools
import json
import pathlib
import pickle
import tempfile
import warnings
import zipfile
from types import ModuleType

import keras

from kprep.layers import Pipeline, TextVectorization
from kprep.layers.core.base import layers_within, plan_of
from kprep.plan import Opaque

_FILE = "layer.keras"


def recipe_of(layer: keras.Layer, owner: str, cloudpickle: ModuleType) -> bytes:
    """What a worker needs to build the layer as it is now."""
    if not isinstance(layer, keras.layers.Layer):
        raise TypeError(f"{owner} got a {type(layer).__name__}. Pass a layer or a FeatureSpace.")
    parts = [part for part in layers_within(layer) if not isinstance(part, Pipeline)]
    for part in parts:
        if not part.built and isinstance(plan_of(part), Opaque) and plan_of(part).needs_tensors:
            raise ValueError(
                f"{owner} got {part.name!r} unbuilt, so each worker would make its own weights. "
                "Call the layer once first."
            )
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        # kprep's layers hold what they learned whether built or not.
        warnings.filterwarnings("ignore", "You are saving a model that has not yet been built")
        # A config alone lacks the weights and vocabularies of Keras's own layers.
        path = pathlib.Path(folder, _FILE)
        keras.saving.save_model(layer, path)
        saved = path.read_bytes()
        with zipfile.ZipFile(path) as archive:
            config = archive.read("config.json").decode()
    known = {type(part).__name__: type(part) for part in parts} | keras.saving.get_custom_objects()
    custom = {
        name: value
        for name, value in known.items()
        if json.dumps(name) in config
        and getattr(value, "__module__", "").split(".")[0] not in ("keras", "kprep")
    }
    recipe = bytes(cloudpickle.dumps((saved, custom)))
    try:
        built(recipe)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{owner} cannot build {layer.name!r} again from its config, as workers must. Register "
            "its own functions and classes with keras.saving.register_keras_serializable."
        ) from error
    return recipe


@functools.lru_cache(maxsize=4)
def built(recipe: bytes) -> keras.Layer:
    saved, custom = pickle.loads(recipe)
    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, _FILE)
        path.write_bytes(saved)
        layer = keras.saving.load_model(path, custom, compile=False)
    last: keras.Layer = plan_of(layer).flattened()[-1].layer
    is_text = isinstance(last, TextVectorization)
    if is_text and last.output_mode == "int" and last.output_sequence_length is None:
        # Padding to the longest text would make a row depend on the batch that it fell in.
        last.ragged = True
    return layer
