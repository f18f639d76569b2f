"""Each layer as graph nodes. To export one more kind of layer, add a function to `LOWERINGS`."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from kprep import layers
from kprep.columns.strings import as_text
from kprep.kernel import fingerprint
from kprep.kernel.cross import crossed_shape
from kprep.kernel.dates import EARLIEST, LATEST, PART_LABELS
from kprep.kernel.hashing import _known_bins
from kprep.kernel.ids import DROPPED
from kprep.kernel.layout import is_single_column
from kprep.kernel.ops import NumpyOps
from kprep.kernel.scale import standardize, working_dtype
from kprep.layers.encoding import EncodingLayer
from kprep.onnx.graph_builder import Graph, GraphOps, Tensor
from kprep.onnx.lower_fields import (
    Field,
    as_integers,
    as_numbers,
    cast_exact,
    checked_ids,
    either,
    encoded,
    held_dtype,
    require_numbers,
)
from kprep.onnx.lower_hashes import hash_bins, hash_strings
from kprep.onnx.lower_lookups import encoded_by, is_text, lookup, spread, text_vectorization

# Up to this many boundaries, comparing with each takes less time than a binary search's nodes.
_FEW_BOUNDARIES = 64
_DAY = 86_400


def lower(graph: Graph, layer: Any, inputs: Any) -> Any:
    """Adds a layer's nodes. It takes and gives fields where the layer does tensors."""
    outer = graph.owner
    graph.owner = f"{type(layer).__name__} {layer.name!r}" + (outer and f" in {outer}")
    # By exact type, as a subclass may compute something else.
    if type(layer) not in LOWERINGS:
        raise graph.cannot(
            f"kprep has no ONNX form for {type(layer).__module__}.{type(layer).__name__}. Use "
            "kprep's own layers, and put any others after them in a kprep.Model."
        )
    result = LOWERINGS[type(layer)](layer, inputs)
    graph.owner = outer
    return result


def _category_encoding(layer: Any, field: Field) -> Field:
    field.suggest(spread(range(layer.num_tokens)), [layer.num_tokens])
    return encoded_by(layer, checked_ids(field, layer.num_tokens, layer.out_of_range == "ignore"))


def _hashing(layer: Any, field: Field) -> Field:
    graph, mask, salt = field.graph, layer.mask_value, layer._salt
    salt = None if salt is None else tuple(salt)
    has_mask = mask is not None and layer.num_bins > 1
    bins = layer.num_bins - has_mask
    if has_mask and field.is_strings != isinstance(mask, str | bytes):
        raise graph.cannot(
            f"its input can never equal mask_value={mask!r}. Give a mask_value of the input's type."
        )
    is_bool = field.values.dtype == bool
    field = field if field.is_strings else as_integers(field)
    if is_bool:
        ids = graph.tensor(_known_bins(("false", "true"), bins, salt)).take(field.values)
    else:
        ids = hash_bins(field.values, bins, salt)
    if has_mask:
        ids = ids + 1
        if is_text(mask) if field.is_strings else -(2**63) <= mask < 2**63:
            mask = as_text(mask) if field.is_strings else mask
            field.suggest(edges=[mask])
            ids = (field.values == mask).where(0, ids)
    if field.missing is not None:
        ids = field.missing.where(0 if has_mask else _known_bins(("",), bins, salt)[0], ids)
    return encoded_by(layer, field.giving(ids))


def _hashed_crossing(layer: Any, fields: list[Field]) -> Field:
    graph = fields[0].graph
    shape = crossed_shape([field.shape for field in fields], layer.output_mode, graph.owner)
    keys = [_cross_keys(field) for field in fields]
    if len(shape) > 1:
        keys = [k if len(k.shape) > 1 else Field(k.values.unsqueeze(1), (None, 1)) for k in keys]
    # A batch of one would broadcast against the others.
    rows = graph.concat([key.values.size(0) for key in keys], 0)
    is_grid = len(shape) > 1 and not all(is_single_column(key.shape) for key in keys)

    def on_own_axis(x: Tensor, axis: int) -> Tensor:
        others = [other - len(keys) for other in range(len(keys)) if other != axis]
        return x.unsqueeze(*others) if is_grid else x

    crossed: Any = fingerprint.CROSS_SEED
    for axis, key in enumerate(keys):
        crossed = fingerprint.concatenate(GraphOps, crossed, on_own_axis(key.values, axis))
    ids = (crossed % layer.num_bins).cast(np.int64)
    problem = "got inputs that differ in their number of rows"
    ids = graph.refuse(~(rows == rows.slice(0, 1)), problem, ids)
    absent = either(*(on_own_axis(k.absent, n) for n, k in enumerate(keys) if k.absent is not None))
    if is_grid:
        sizes = (keys[0].values.shape(0, -1), math.prod([key.values.size(-1) for key in keys]))
        absent = None if absent is None else absent.expand(ids.shape()).reshape(*sizes)
        ids = ids.reshape(*sizes)
    return encoded_by(layer, Field(ids, shape, absent=absent))


def _cross_keys(field: Field) -> Field:
    if field.is_strings:
        return field.giving(hash_strings(field.values))
    field = as_integers(field)
    keys = field.values.cast(np.uint64)
    if field.missing is not None:
        keys = field.missing.where(fingerprint.EMPTY_STRING, keys)
    return field.giving(keys)


def _discretization(layer: Any, field: Field) -> Field:
    return encoded_by(layer, _bins(layer, as_numbers(field)))


def _bins(layer: Any, field: Field) -> Field:
    graph = field.graph
    if layer.bin_boundaries is None:
        raise graph.cannot("it has no boundaries yet. Call adapt first, or pass bin_boundaries.")
    dtype = field.values.dtype
    form = "int64" if dtype.kind != "f" else "float64" if dtype.itemsize == 8 else "float32"
    x, edges = field.values.cast(form), layer._boundaries._edges(form)
    some = np.array(spread(edges), form)
    with np.errstate(all="ignore"):
        near = [some + d if form == "int64" else np.nextafter(some, d * np.inf) for d in (-1, 1)]
    field.suggest(some[np.isfinite(some)].tolist(), np.concatenate([some, *near]).tolist())
    if not len(edges):
        ids = graph.zeros(np.int64, x.shape())
    elif len(edges) <= _FEW_BOUNDARIES:
        ids = (x.unsqueeze(-1) >= edges).cast(np.int64).sum(len(field.shape))
    else:
        table, ids, left = graph.tensor(edges), graph.tensor(0), len(edges) + 1
        while left > 1:
            step = left // 2
            ids = (x >= table.take(ids + (step - 1))).where(ids + step, ids)
            left -= step
    if field.missing is None:
        return field.giving(ids)
    if layer.missing == "error":
        return field.giving(field.refuse(field.missing, "got a missing value", ids))
    missing_bin = layer._num_regular_bins if layer.missing == "bin" else len(layer.bin_boundaries)
    return field.giving(field.missing.where(missing_bin, ids))


def _date_encoding(layer: Any, field: Field) -> Field:
    graph = field.graph
    if field.is_strings or field.absent is not None:
        raise graph.cannot("it takes one time a row there, as seconds since 1970. Feed it int64.")
    field = as_integers(field)
    # The days around the ends of February 1900 and 2000, and the middle of each month of 1969.
    days = [*range(-25_510, -25_506), *range(11_014, 11_019), *range(-350, 0, 30)]
    times = [day * _DAY + shift for day in days for shift in (-1, 0)]
    field.suggest(times, [EARLIEST - 1, EARLIEST, LATEST, LATEST + 1])
    seconds = field.values
    outside = (seconds < EARLIEST) | (seconds > LATEST)
    seconds = field.refuse(outside, "got seconds outside the years 1 to 9999", seconds)
    ids = [_bins(layer, dataclasses.replace(field, values=seconds)).values]
    start = layer._num_regular_bins + 1
    for part in layer.parts:
        found = _date_part(seconds - EARLIEST, part) + start
        ids.append(found if field.missing is None else field.missing.where(DROPPED, found))
        start += len(PART_LABELS[part])
    columns = ids if is_single_column(field.shape) else [x.unsqueeze(-1) for x in ids]
    return encoded_by(layer, Field(graph.concat(columns, -1), layer._ids_shape([field.shape])))


def _date_part(seconds: Tensor, part: str) -> Tensor:
    """From seconds since the year 1, which began on a Monday."""
    if part == "hour":
        return seconds % _DAY // 3600
    days = seconds // _DAY
    if part == "weekday":
        return days % 7
    # Counted from March within the 400-year cycle, so that a leap day ends its year.
    day = (days + 306) % 146_097
    year = (day - day // 1460 + day // 36_524 - day // 146_096) // 365
    day = day - (year * 365 + year // 4 - year // 100)
    return ((day * 5 + 2) // 153 + 2) % 12


def _working_floats(layer: Any, field: Field) -> Tensor:
    require_numbers(field)
    x = field.values.cast(working_dtype(field.values.dtype.name, layer.dtype))
    return x if field.missing is None else field.missing.where(np.nan, x)


def _rescaling(layer: Any, field: Field) -> Field:
    x = _working_floats(layer, field)
    scaled = layer._scaled(NumpyOps, x, x.dtype.name, field.shape)
    sizes = [1 if size is None else size for size in field.shape]
    grown = layer._scaled(NumpyOps, np.zeros(sizes), "float64", field.shape).shape
    shape = field.shape if list(grown) == sizes else (None, *grown[1:])
    values = scaled.cast(held_dtype(field.graph, layer._output_dtype))
    return Field(values, shape, absent=field.absent)


def _normalization(layer: Any, field: Field) -> Field:
    graph, x = field.graph, _working_floats(layer, field)
    if layer._axes is None:
        if layer.input_mean is None:
            raise graph.cannot("it has no statistics yet. Call adapt first.")
        layer.build(field.shape)
    if layer.missing == "error":
        x = field.refuse(GraphOps.isnan(x), "got a missing value", x)
    lined_up = layer._lined_up(field.shape)
    mean, variance = (np.reshape(v, lined_up) for v in layer._statistics())
    rounded = mean.astype(x.dtype)
    # Rounded as the layer rounds it, or results near zero would differ in every digit.
    deviation, floor = variance.astype(x.dtype) ** 0.5, keras.config.epsilon()
    deviation = deviation + (deviation < floor) * (floor - deviation)
    if math.prod(lined_up) == 1 and not layer.invert:
        field.suggest([(mean + deviation * steps).item() for steps in (0, -1, 2)])
    fill = layer.missing == "mean"
    scaled = standardize(GraphOps, x, rounded, mean - rounded, deviation, layer.invert, fill)
    return field.giving(scaled.cast(held_dtype(graph, layer._output_dtype)))


def _pipeline(pipeline: Any, inputs: Any) -> Any:
    graph = keras.tree.flatten(inputs)[0].graph
    for layer in pipeline.layers:
        inputs = lower(graph, layer, inputs)
    return inputs


def _feature_space(space: Any, fields: dict[str, Field]) -> Any:
    space._require_adapted()
    encoder, graph = space._encoder, next(iter(fields.values())).graph
    dtype = held_dtype(graph, space._held_dtype(space.dtype))
    results: dict[str, Field] = {}
    outputs: dict[str, Field] = {}
    for output in encoder.outputs:
        layer = output.layer
        graph.owner = f"feature {output.name!r} of {space._label}"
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


LOWERINGS: dict[type, Callable[[Any, Any], Any]] = {
    layers.CategoryEncoding: _category_encoding,
    layers.DateEncoding: _date_encoding,
    layers.Discretization: _discretization,
    layers.FeatureSpace: _feature_space,
    layers.HashedCrossing: _hashed_crossing,
    layers.Hashing: _hashing,
    layers.IntegerLookup: lookup,
    layers.Normalization: _normalization,
    layers.Pipeline: _pipeline,
    layers.Rescaling: _rescaling,
    layers.StringLookup: lookup,
    layers.TextVectorization: text_vectorization,
}
