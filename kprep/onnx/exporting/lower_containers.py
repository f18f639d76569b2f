"""The layers that hold others, as graph nodes."""

from typing import Any

import keras
import numpy as np

from kprep import layers
from kprep.layers.core.encoding import EncodingLayer
from kprep.onnx.exporting.fields import (
    Field,
    cast_exact,
    check_width,
    checked_ids,
    encoded,
    held_dtype,
)
from kprep.onnx.exporting.lowering import lower, lowers


@lowers(layers.Pipeline)
def _pipeline(pipeline: Any, inputs: Any) -> Any:
    graph = keras.tree.flatten(inputs)[0].graph
    for layer in pipeline.layers:
        inputs = lower(graph, layer, inputs)
    return inputs


@lowers(layers.FeatureSpace)
def _feature_space(space: Any, fields: dict[str, Field]) -> Any:
    space._require_adapted()
    encoder, graph = space._encoder, next(iter(fields.values())).graph
    dtype = held_dtype(graph, space._held_dtype(space.dtype))
    results: dict[str, Field] = {}
    outputs: dict[str, Field] = {}
    for output in encoder.outputs:
        layer = output.layer
        graph.owner = f"feature {output.name!r} of {space.owner}"
        if output.sources:
            result = lower(graph, layer, [results[name] for name in output.sources])
        else:
            result = lower(graph, layer, _with_row_axis(fields[output.name]))
        gives_ids = isinstance(layer, EncodingLayer) and layer.output_mode == "int"
        if output.encoding and not gives_ids:
            result = checked_ids(result, encoder.depth(output), ignore=False)
        results[output.name] = outputs[output.name] = result
        if output.encoding:
            ids = result.giving(result.values.cast(np.int64))
            outputs[output.name] = encoded(ids, output.encoding, encoder.depth(output), dtype)
            check_width(outputs[output.name])
        elif space.output_mode == "concat":
            if len(result.shape) != 2 or result.shape[1] is None or result.is_strings:
                raise graph.cannot('it has no fixed width. Encode it, or use output_mode="dict".')
            outputs[output.name] = result.giving(cast_exact(result.values, dtype))
    if space.output_mode == "dict":
        return outputs
    width = sum(field.shape[1] or 0 for field in outputs.values())
    return Field(graph.concat([field.values for field in outputs.values()], 1), (None, width))


def _with_row_axis(field: Field) -> Field:
    if len(field.shape) > 1:
        return field
    missing = None if field.missing is None else field.missing.unsqueeze(1)
    return Field(field.values.unsqueeze(1), (None, 1), missing, feeds=field.feeds)
