"""The layers that put numbers and times into bins, as graph nodes."""

import dataclasses
from typing import Any

import numpy as np

from kprep import layers
from kprep.kernel.dates import EARLIEST, LATEST, PART_LABELS
from kprep.kernel.ids import DROPPED
from kprep.kernel.layout import is_single_column
from kprep.onnx.exporting.fields import (
    Field,
    as_integers,
    as_numbers,
    encoded_by,
    spread,
)
from kprep.onnx.exporting.graph import Tensor
from kprep.onnx.exporting.lowering import lowers

# Up to this many boundaries, comparing with each takes less time than a binary search's nodes.
_FEW_BOUNDARIES = 64
_DAY = 86_400


@lowers(layers.Discretization)
def _discretization(layer: Any, field: Field) -> Field:
    return encoded_by(layer, _bins(layer, as_numbers(field)))


def _bins(layer: Any, field: Field) -> Field:
    graph = field.graph
    if layer.bin_boundaries is None:
        raise graph.cannot("it has no boundaries yet. Call adapt first, or pass bin_boundaries.")
    dtype = field.values.dtype
    form = "int64" if dtype.kind != "f" else "float64" if dtype.itemsize == 8 else "float32"
    x, edges = field.values.cast(form), layer._boundaries.edges(form)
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
        return field.giving(field.raise_if(field.missing, "got a missing value", ids))
    missing_bin = layer._num_regular_bins if layer.missing == "bin" else len(layer.bin_boundaries)
    return field.giving(field.missing.where(missing_bin, ids))


@lowers(layers.DateEncoding)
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
    seconds = field.raise_if(outside, "got seconds outside the years 1 to 9999", seconds)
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
