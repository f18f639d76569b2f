"""What a layer takes and gives: its graph's inputs, and how to run it for comparison."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from kprep import layers
from kprep.columns import Column, Shape, as_table
from kprep.columns.features import FeatureSpec
from kprep.kernel.ids import REDUCING_MODES
from kprep.kernel.ops import numpy_dtype
from kprep.onnx.exporting.checks import Run
from kprep.onnx.exporting.fields import Field, GraphInput
from kprep.onnx.exporting.graph import STRING, Graph
from kprep.onnx.exporting.lowering import label_of, lower, lowering_of
from kprep.shims import to_column


@dataclass
class Plan:
    """One thing to export.

    Attributes:
        example: The caller's example, as a column for each feed.
        lower: Adds the nodes, given a field for each feed, and gives the outputs by name.
        run: Gives the same outputs as columns, from the layer itself.
    """

    owner: str
    feeds: list[GraphInput]
    example: list[Column] | None
    lower: Callable[[Graph, list[Field]], dict[str, Field]]
    run: Run


def layer_plan(layer: Any, example: Any) -> Plan:
    owner = label_of(layer)
    chain = _chain(layer)
    first = chain[0]
    # A layer with no lowering is refused ahead of any complaint about the example.
    for one in chain:
        lowering_of(one, label_of(one))
    columns: list[Column] | None = None
    if isinstance(first, layers.FeatureSpace):
        first._require_adapted()
        feeds = [feed_of(spec, spec.shape == (None,), owner) for spec in first._encoder.specs]
        if example is not None:
            columns = list(first._encoder.read(example)[0].values())
    elif example is None:
        feeds = [_usual_feed(chain, owner)]
    else:
        named = _named_parts(first, example)
        columns = [to_column(x, f"{owner}, in its example,") for x in named.values()]
        feeds = [_feed_like(*pair, chain, owner) for pair in zip(named, columns, strict=True)]

    def packed(parts: list[Any]) -> Any:
        if isinstance(first, layers.FeatureSpace):
            return {feed.name: part for feed, part in zip(feeds, parts, strict=True)}
        return parts if isinstance(first, layers.HashedCrossing) else parts[0]

    def lowered(graph: Graph, fields: list[Field]) -> dict[str, Field]:
        result = lower(graph, layer, packed(fields))
        if isinstance(result, Field):
            return {"output": result}
        return {f"{name}.encoded": field for name, field in result.items()}

    def run(columns: list[Column]) -> list[Column]:
        result = packed(columns)
        for one in chain:
            result = one._on_host(result)
        return [result] if isinstance(result, Column) else list(result.values())

    return Plan(owner, feeds, columns, lowered, run)


def feed_of(spec: FeatureSpec, is_list: bool, owner: str) -> GraphInput:
    dtype = STRING if spec.dtype == "string" else numpy_dtype(spec.dtype)
    if dtype == np.uint64 or dtype.kind not in "biufO" or dtype == np.float16:
        raise TypeError(
            f"{owner} cannot be exported to ONNX with {spec.dtype} input {spec.name!r}. Use "
            "int64, float32 or float64."
        )
    return GraphInput(spec.name, dtype, tuple(spec.shape), is_list, is_nullable=is_list)


def _chain(layer: Any) -> list[Any]:
    if type(layer) is not layers.Pipeline:
        return [layer]
    return [inner for part in layer.layers for inner in _chain(part)]


def _named_parts(first: Any, example: Any) -> dict[str, Any]:
    if not isinstance(first, layers.HashedCrossing):
        return {"input": example}
    table = example if isinstance(example, Mapping) else as_table(example)
    parts = first._features(example if table is None else list(table.values()))
    names = [f"input_{n}" for n in range(len(parts))] if table is None else map(str, table)
    return dict(zip(names, parts, strict=True))


def _takes_any_width(chain: list[Any]) -> bool:
    """Whether the last axis is reduced with no layer depending on its size."""
    for layer in chain:
        tokenizer = getattr(layer, "_tokenizer", None)
        is_split = tokenizer is not None and tokenizer.split is not None
        if is_split or isinstance(layer, layers.DateEncoding | layers.HashedCrossing):
            return False
        if getattr(layer, "output_mode", None) != "int":
            return getattr(layer, "output_mode", None) in REDUCING_MODES
    return False


def _feed_like(name: str, column: Column, chain: list[Any], owner: str) -> GraphInput:
    shape = column.shape
    if not shape or column.is_sparse or (column.splits and len(shape) != 2):
        raise ValueError(
            f"{owner} got an example that is sparse, or of shape {shape}. Pass a batch: a dense "
            "array with the rows first, or one list a row."
        )
    if isinstance(chain[0], layers.DateEncoding):
        dtype = "int64"
    else:
        dtype = "string" if column.is_strings else column.values.dtype.name
    row = shape[1:]
    if row and _takes_any_width(chain):
        row = (*row[:-1], None)
    has_gaps = column.from_lists and column.missing is not None and row == (None,)
    return feed_of(FeatureSpec(name, dtype, row), bool(column.splits) or has_gaps, owner)


def _usual_feed(chain: list[Any], owner: str) -> GraphInput:
    first = chain[0]
    if isinstance(first, layers.HashedCrossing):
        raise ValueError(
            f"{owner} does not know how many features it crosses, or their types. Pass an "
            'example, as in example={"city": ["Oslo"], "hour": [7]}.'
        )
    if isinstance(first, layers.Hashing):
        dtype = "int64" if isinstance(first.mask_value, int | float) else "string"
    elif isinstance(first, layers.StringLookup) and not first.invert:
        dtype = "string"
    else:
        dtype = "int64" if isinstance(first, layers.CategoryEncoding) else first.compute_dtype
    row: Shape = (None,) if _takes_any_width(chain) else (1,)
    if isinstance(first, layers.Normalization):
        given = () if first.input_mean is None else first.input_mean.shape
        row = (given if first._axes is None else first._axes.shape[1:]) or (1,)
    elif isinstance(first, layers.Rescaling):
        row = np.broadcast_shapes(np.shape(first.scale), np.shape(first.offset)) or (1,)
    return feed_of(FeatureSpec("input", dtype, row), False, owner)
