"""The base of the layers that hold a list of others."""

from typing import Self

import keras

from kprep.layers.core.base import Config, PreprocessingLayer
from kprep.plan import Value


class CompositeLayer(PreprocessingLayer):
    """Saves its `layers`, which its constructor takes under that name."""

    @property
    def layers(self) -> list[keras.Layer]:
        raise NotImplementedError

    def build(self, input_shape: Value) -> None:
        """Each layer builds itself when it is first called."""

    def shape_to_build(self, inputs: Value) -> None:
        return None

    def get_config(self) -> Config:
        layers = keras.saving.serialize_keras_object(list(self.layers))
        return {**super().get_config(), "layers": layers}

    @classmethod
    def from_checked_config(cls, config: Config) -> Self:
        layers = [keras.saving.deserialize_keras_object(layer) for layer in config["layers"]]
        return super().from_checked_config({**config, "layers": layers})
