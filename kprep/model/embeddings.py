"""Cuts each embedding in two: the host makes its ids, and the core holds its table."""

import warnings
from collections.abc import Sequence

import keras

from kprep.layers import EmbeddingBag, TextVectorization
from kprep.layers.embedding.inputs import BagIds, BagWeights, GridLayer
from kprep.model.recording import LayerCall, Placeholder, values_in


def with_bags_laid_out(
    host: list[LayerCall], rest: list[LayerCall]
) -> tuple[list[LayerCall], list[LayerCall]]:
    """Has the host check and pad the lists of each `EmbeddingBag` that it alone feeds."""
    made_later = {value for step in rest for value in step.writes}
    makers = {value: step.operation for step in host for value in step.writes}
    host, core = list(host), []
    for step in rest:
        bag = step.operation
        # A subclass's own `call` may not know of grids.
        is_bag = type(bag).call is EmbeddingBag.call and not step.kwargs.get("is_grid")
        if not is_bag or not made_later.isdisjoint(step.reads):
            core.append(step)
            continue
        ids, *weights = values_in([step.args, step.kwargs.get("weights")])
        _warn_if_padding_counts(bag, makers.get(ids))
        how = (bag.input_dim, ids.shape[-1] is None, bag.mask_zero, bag.owner)
        grids = [_call_of(BagIds(*how, name=f"{bag.name}_ids"), [ids])]
        if weights:
            layer = BagWeights(*how, dtype=bag.dtype, name=f"{bag.name}_weights")
            grids.append(_call_of(layer, [ids, *weights]))
        host += grids
        core.append(
            LayerCall(bag, tuple(x.outputs for x in grids), {"is_grid": True}, step.outputs)
        )
    return host, core


def _call_of(layer: GridLayer, inputs: Sequence[Placeholder]) -> LayerCall:
    shape = layer.output_shape_for([inputs[0].shape])
    output = Placeholder.like(keras.KerasTensor(shape, layer.output_dtype))
    return LayerCall(layer, (list(inputs) if layer.reads.several else inputs[0],), {}, output)


def _warn_if_padding_counts(bag: EmbeddingBag, source: keras.Operation | None) -> None:
    if isinstance(source, TextVectorization) and not source.ragged and not bag.mask_zero:
        warnings.warn(
            f"{bag.owner} would count the zeros that {source.owner} pads with, so a text's vector "
            "would depend on the longest one in its batch. Give the bag mask_zero=True.",
            stacklevel=5,
        )
