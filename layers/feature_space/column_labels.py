"""Names for the columns that a layer's output has."""

import itertools
from typing import Any

from kprep.kernel.dates import PART_LABELS
from kprep.layers.date_encoding import DateEncoding
from kprep.layers.discretization import Discretization
from kprep.size_limits import check_bytes

_BYTES_A_NAME = 64


def column_labels(name: str, layer: Any, width: int | None, encoding: str | None) -> list[str]:
    """`name=value` where a column stands for a value, else `name` and the column's number."""
    if width is None:
        raise ValueError(f"The feature {name!r} has no fixed width, so its columns have no names.")
    check_bytes(_BYTES_A_NAME * width, f"The feature {name!r}", "the names of its columns")
    is_vector = encoding is not None or getattr(layer, "output_mode", "int") != "int"
    values = _values(layer) if is_vector else []
    if width == 1 and not values:
        return [name]
    # A token that repeats, such as that of several OOV ids, is told apart by its number.
    seen: set[str] = set()
    labels = []
    for number, value in enumerate(map(str, values[:width])):
        labels.append(f"{name}={value}#{number}" if value in seen else f"{name}={value}")
        seen.add(value)
    return labels + [f"{name}#{number}" for number in range(len(labels), width)]


def _values(layer: Any) -> list[Any]:
    if hasattr(layer, "get_vocabulary"):
        return list(layer.get_vocabulary())
    if not isinstance(layer, Discretization):
        return []
    bins = layer._num_regular_bins
    if isinstance(layer, DateEncoding):
        parts = [label for part in layer.parts for label in PART_LABELS[part]]
        return [*(f"period {number}" for number in range(bins)), "missing", *parts]
    edges = ["-inf", *(f"{edge:.10g}" for edge in layer.bin_boundaries or ()), "inf"]
    ranges = [f"[{low}, {high})" for low, high in itertools.pairwise(edges)]
    return [*ranges, *["unused"] * (bins - len(ranges)), "missing"]
