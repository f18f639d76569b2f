"""`Pipeline`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import keras

from kprep.columns import Shape
from kprep.layers.category_encoding import CategoryEncoding
from kprep.layers.core.base import (
    Example,
    PreprocessingLayer,
    follows_plan,
    plan_of,
    register,
)
from kprep.layers.core.composite import CompositeLayer
from kprep.layers.core.layer_calls import ChainCalls, OutputSpecs
from kprep.layers.core.tensors import deliver, unlinked
from kprep.layers.discretization import Discretization
from kprep.layers.hashing import Hashing
from kprep.layers.rescaling import Rescaling
from kprep.plan import Chain, Value
from kprep.shims import Tensor


@register
class Pipeline(CompositeLayer):
    """Applies layers one after another, kprep's or any of Keras's.

    Unlike a `Sequential` it is not a model, takes whatever its first layer takes, and runs in
    tf.data. Between kprep's layers, ids keep 64 bits on every backend.

    Args:
        layers: The layers, in the order to apply them. They are kept in the attribute `layers`.
        name: The pipeline's name.

    >>> layer = kprep.Pipeline([kprep.Hashing(3), kprep.CategoryEncoding(3, "count")])
    >>> keras.ops.convert_to_numpy(layer([["A", "B", "C"], ["E"]])).tolist()
    [[1.0, 2.0, 0.0], [0.0, 0.0, 1.0]]
    """

    def __init__(
        self, layers: Sequence[keras.Layer], name: str | None = None, **kwargs: Any
    ) -> None:
        super().__init__(name=name, **kwargs)
        layers = list(layers)
        if not layers or not all(isinstance(layer, keras.layers.Layer) for layer in layers):
            raise ValueError(
                f"{self.owner} got layers={layers}. Pass a list of one or more layers."
            )
        self._pipeline_layers = layers
        self.plan = Chain(self, plan_of)
        if isinstance(layers[0], PreprocessingLayer):
            self.reads = replace(layers[0].reads, dtype=layers[0].compute_dtype)

    @property
    def layers(self) -> list[keras.Layer]:
        return self._pipeline_layers

    @follows_plan
    def call(self, inputs: Value, training: bool | None = True, mask: Tensor = None) -> Value:
        return deliver(self.plan.run(inputs, ChainCalls(training, mask)))

    def compute_mask(self, inputs: Value, previous_mask: Tensor) -> None:
        """The last layer has put its own mask on the output, if it has one."""

    def compute_output_spec(self, inputs: Value, *args: object, **kwargs: object) -> Value:
        copies = keras.tree.map_structure(unlinked, inputs)
        return keras.tree.map_structure(unlinked, self.plan.run(copies, OutputSpecs()))

    def compute_output_shape(self, input_shape: Value) -> Shape:
        for layer in self._pipeline_layers:
            input_shape = layer.compute_output_shape(input_shape)
        return tuple(cast(Shape, input_shape))

    @classmethod
    def examples(cls) -> Sequence[Example]:
        return [
            Example(cls([Hashing(3), CategoryEncoding(3, "count")]), [["A", "B", "C"], ["E"]]),
            Example(cls([Rescaling(0.5), Discretization([1], output_mode="one_hot")]), [1.0, 4.0]),
        ]
