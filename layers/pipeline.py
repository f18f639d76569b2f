"""`Pipeline`."""

import inspect
from collections.abc import Sequence
from typing import Any

import keras

from kprep.columns import Column, Shape
from kprep.layers.core.base import PreprocessingLayer, register, runs_on_columns


@register
class Pipeline(PreprocessingLayer):
    """Applies layers one after another, kprep's or any of Keras's.

    Unlike a `Sequential` it is not a model, takes whatever its first layer takes, and runs in
    tf.data. Between kprep's layers, ids keep 64 bits on every backend.

    >>> layer = kprep.Pipeline([kprep.Hashing(3), kprep.CategoryEncoding(3, "count")])
    >>> keras.ops.convert_to_numpy(layer([["A", "B", "C"], ["E"]])).tolist()
    [[1.0, 2.0, 0.0], [0.0, 0.0, 1.0]]
    """

    def __init__(self, layers: Sequence[Any], name: str | None = None, **kwargs: Any) -> None:
        super().__init__(name=name, **kwargs)
        layers = list(layers)
        if not layers or not all(isinstance(layer, keras.layers.Layer) for layer in layers):
            raise ValueError(
                f"{self.owner} got layers={layers}. Pass a list of one or more layers."
            )
        self._pipeline_layers = layers
        first = layers[0]
        self._reads = first.compute_dtype if isinstance(first, PreprocessingLayer) else "float32"

    @property
    def layers(self) -> list[Any]:
        return self._pipeline_layers

    def build(self, input_shape: Any) -> None:
        """Each layer builds itself when it is first called."""

    def _input_shape(self, inputs: Any) -> Any:
        return None

    def call(self, inputs: Any, training: bool | None = True, mask: Any = None) -> Any:
        x, layers = inputs, self._pipeline_layers
        # A backend's own tensor may be traced or carry a gradient, which a column would lose.
        stays_on_host = not keras.ops.is_tensor(_first(inputs))
        for layer, following in zip(layers, [*layers[1:], None], strict=True):
            if stays_on_host and _chains(layer) and _chains(following):
                x = layer._on_columns([layer._read(feature) for feature in layer._features(x)])
                continue
            # Later layers get their masks from the tensors.
            takes_mask = mask is not None and layer is layers[0] and _takes_mask(layer)
            x = layer(x, training=training, **({"mask": mask} if takes_mask else {}))
            stays_on_host = False
        return x

    def compute_mask(self, inputs: Any, previous_mask: Any) -> None:
        """The last layer has put its own mask on the output, if it has one."""

    def _on_columns(self, columns: list[Column]) -> Column:
        for layer in self._pipeline_layers:
            columns = [layer._on_columns(columns)]
        return columns[0]

    def _features(self, inputs: Any) -> list[Any]:
        first = self._pipeline_layers[0]
        return first._features(inputs) if runs_on_columns(first) else [inputs]

    def compute_output_spec(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        # On copies, so that the inner layers do not join the caller's graph.
        x = keras.tree.map_structure(_unlinked, inputs)
        for layer in self._pipeline_layers:
            x = layer(x)
        return keras.tree.map_structure(_unlinked, x)

    def compute_output_shape(self, input_shape: Any) -> Shape:
        for layer in self._pipeline_layers:
            input_shape = layer.compute_output_shape(input_shape)
        return tuple(input_shape)

    def get_config(self) -> dict[str, Any]:
        layers = keras.saving.serialize_keras_object(list(self._pipeline_layers))
        return {**super().get_config(), "layers": layers}

    @classmethod
    def _from_config(cls, config: dict[str, Any]) -> Any:
        layers = [keras.saving.deserialize_keras_object(layer) for layer in config["layers"]]
        return super()._from_config({**config, "layers": layers})


def _chains(layer: Any) -> bool:
    """Whether it maps columns to a column, as a layer that reads a table by name does not."""
    if isinstance(layer, Pipeline):
        return runs_on_columns(layer) and all(map(_chains, layer.layers))
    return runs_on_columns(layer) and type(layer)._on_columns is not PreprocessingLayer._on_columns


def _takes_mask(layer: Any) -> bool:
    return "mask" in inspect.signature(layer.call).parameters


def _first(inputs: Any) -> Any:
    return inputs[0] if isinstance(inputs, list | tuple) and inputs else inputs


def _unlinked(x: Any) -> Any:
    return type(x)(x.shape, x.dtype, sparse=x.sparse, ragged=x.ragged)
