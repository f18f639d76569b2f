"""A core for torch, whose `Embedding` layers skip the checks that Keras makes at each call.

With no compiler, those checks cost several times what reading a batch's rows does.
"""

import keras

from kprep.layers.core.tensors import Symbolic
from kprep.model.recording import Nest
from kprep.shims import Tensor


class DirectRead(keras.Operation):
    def __init__(self, layer: keras.Layer) -> None:
        super().__init__(name=layer.name)
        self._layer = layer

    def __call__(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        if isinstance(inputs, keras.KerasTensor):
            return super().__call__(inputs)
        # torch.nn.Module's own call, which runs the hooks around `forward`.
        return super(keras.layers.Layer, self._layer).__call__(inputs)

    def compute_output_spec(self, ids: Symbolic) -> Symbolic:
        return self._layer.compute_output_spec(ids)


def with_direct_reads(core: keras.Model) -> keras.Model:
    """A model that computes what `core` does. It does not list those tables among its weights."""
    layers = [layer for layer in core.layers if _only_reads(layer)]
    if not layers:
        return core
    reads = {id(layer): DirectRead(layer) for layer in layers}

    def call(operation: keras.Operation, *args: Nest, **kwargs: Nest) -> Nest:
        read: keras.Operation = reads.get(id(operation), operation)
        return read(*args, **kwargs)

    return keras.models.clone_model(core, None, lambda layer: layer, call)


def _only_reads(layer: keras.Layer) -> bool:
    """Masks and activity losses are Keras's to pass on."""
    is_stock = type(layer) is keras.layers.Embedding
    return is_stock and not (layer.mask_zero or layer.activity_regularizer)
