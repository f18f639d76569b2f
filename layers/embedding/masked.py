"""Attaches a history's mask to its vectors."""

from typing import Any

import keras

from kprep.layers.core.base import register
from kprep.layers.core.tensors import Symbolic
from kprep.shims import Tensor


@register
class Masked(keras.layers.Layer):
    """Takes `[vectors, mask]`. Keras lets a layer make its mask only from its own inputs."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "autocast": False})

    def call(self, inputs: list[Tensor]) -> Tensor:
        return inputs[0]

    def compute_mask(self, inputs: list[Tensor], previous_mask: object) -> Tensor:
        return inputs[1]

    def compute_output_spec(self, inputs: list[Symbolic]) -> Symbolic:
        return keras.KerasTensor(inputs[0].shape, inputs[0].dtype)
