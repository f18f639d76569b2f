"""The layers that scale numbers, as graph nodes."""

import math
from typing import Any

import numpy as np

from kprep import layers
from kprep.kernel.ops import NUMPY
from kprep.kernel.scale import standardize, working_dtype
from kprep.onnx.exporting.fields import Field, held_dtype, require_numbers
from kprep.onnx.exporting.graph import GraphOps, Tensor
from kprep.onnx.exporting.lowering import lowers


@lowers(layers.Rescaling)
def _rescaling(layer: Any, field: Field) -> Field:
    x = _working_floats(layer, field)
    scaled = layer._scaled(NUMPY, x, x.dtype.name, field.shape)
    sizes = [1 if size is None else size for size in field.shape]
    grown = layer._scaled(NUMPY, np.zeros(sizes), "float64", field.shape).shape
    shape = field.shape if list(grown) == sizes else (None, *grown[1:])
    values = scaled.cast(held_dtype(field.graph, layer._output_dtype))
    return Field(values, shape, absent=field.absent)


@lowers(layers.Normalization)
def _normalization(layer: Any, field: Field) -> Field:
    graph, x = field.graph, _working_floats(layer, field)
    if layer._axes is None:
        if layer.input_mean is None:
            raise graph.cannot("it has no statistics yet. Call adapt first.")
        layer.build(field.shape)
    if layer.missing == "error":
        x = field.raise_if(GraphOps.isnan(x), "got a missing value", x)
    lined_up = layer._factor_shape(field.shape)
    mean, residue, deviation = (np.reshape(v, lined_up) for v in layer._known_terms(x.dtype.name))
    if math.prod(lined_up) == 1 and not layer.invert:
        field.suggest([(mean + deviation * steps).item() for steps in (0, -1, 2)])
    fill = layer.missing == "mean"
    scaled = standardize(GraphOps, x, mean, residue, deviation, layer.invert, fill)
    return field.giving(scaled.cast(held_dtype(graph, layer._output_dtype)))


def _working_floats(layer: Any, field: Field) -> Tensor:
    require_numbers(field)
    x = field.values.cast(working_dtype(field.values.dtype.name, layer.dtype))
    return x if field.missing is None else field.missing.where(np.nan, x)
