"""What is exported: a layer, or the host half of a model. Each has its inputs and a way to run."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import cast

import keras

from kprep.columns import Column, Shape, as_table
from kprep.columns.features import FeatureSpec
from kprep.layers.core.base import plan_of
from kprep.model.preprocess import Preprocess
from kprep.onnx.exporting.executor import check_supported
from kprep.onnx.exporting.inputs import GraphInput
from kprep.plan import ON_COLUMNS, Apply, Executor, Features, Plan, Reads, Value, as_columns
from kprep.shims import to_column


@dataclass
class Exportable:
    """One thing to export.

    Attributes:
        example: The caller's example, as a column for each feed.
        run: Gives the outputs by name, from a column for each feed. It writes the graph, and with
            another executor gives what the graph is checked against.
    """

    owner: str
    feeds: list[GraphInput]
    example: list[Column] | None
    run: Callable[[list[Column], Executor], dict[str, Column]]

    def results(self, columns: list[Column]) -> list[Column]:
        return list(self.run(columns, ON_COLUMNS).values())


def of_preprocess(preprocess: Preprocess, example: Value) -> Exportable:
    owner = preprocess.owner
    on_host = {value for step in preprocess.steps for value in step.reads}
    feeds = [
        GraphInput.of(spec, spec.shape == (None,) and value in on_host, owner)
        for spec, value in zip(preprocess.specs, preprocess.inputs, strict=True)
    ]

    def run(columns: list[Column], executor: Executor) -> dict[str, Column]:
        names = [f"{name}.encoded" for name in preprocess.outputs]
        return dict(zip(names, preprocess.encode(columns, executor), strict=True))

    return Exportable(owner, feeds, None if example is None else preprocess.read(example), run)


def of_layer(layer: keras.Layer, example: Value) -> Exportable:
    plan = plan_of(layer)
    owner, chain = plan.label, plan.flattened()
    # Ahead of any complaint about the example.
    for step in chain:
        check_supported(step, step.label)
    first, columns = chain[0], None
    if isinstance(first, Features):
        first.layer.require_adapted()
        feeds = [GraphInput.of(spec, spec.shape == (None,), owner) for spec in first.specs]
        if example is not None:
            columns = list(ON_COLUMNS.read_table(first, example)[0].values())
    elif example is None:
        feeds = [_usual_feed(chain, owner)]
    else:
        named = _named_parts(first.layer, example)
        columns = [to_column(x, f"{owner}, in its example,") for x in named.values()]
        feeds = [_feed_like(*pair, chain, owner) for pair in zip(named, columns, strict=True)]

    def run(columns: list[Column], executor: Executor) -> dict[str, Column]:
        inputs: Value
        if isinstance(first, Features):
            inputs = {feed.name: column for feed, column in zip(feeds, columns, strict=True)}
        else:
            inputs = columns if _reads(first).several else columns[0]
        result = as_columns(executor.run(plan, inputs))
        if isinstance(result, Column):
            return {"output": result}
        return {
            f"{name}.encoded": column for name, column in cast("dict[str, Column]", result).items()
        }

    return Exportable(owner, feeds, columns, run)


def _reads(plan: Plan) -> Reads:
    return cast(keras.Layer, plan.layer).reads


def _named_parts(layer: keras.Layer, example: Value) -> dict[str, Value]:
    if not layer.reads.several:
        return {"input": example}
    table = example if isinstance(example, Mapping) else as_table(example)
    parts = layer.split_inputs(example if table is None else list(table.values()))
    names = [f"input_{n}" for n in range(len(parts))] if table is None else map(str, table)
    return dict(zip(names, parts, strict=True))


def _opened(row: Shape, chain: list[Plan]) -> Shape:
    """`row`, with a last axis of any size if that is reduced before a layer depends on it."""
    for step in chain:
        layer: keras.Layer = step.layer
        if not (row and isinstance(step, Apply)) or layer.reads.one_a_row or layer.reads.several:
            break
        if getattr(layer, "output_mode", None) != "int":
            return (*row[:-1], None) if layer.vector_is_row else row
    return row


def _feed_like(name: str, column: Column, chain: list[Plan], owner: str) -> GraphInput:
    shape = column.shape
    if not shape or column.is_sparse or (column.splits and len(shape) != 2):
        raise ValueError(
            f"{owner} got an example that is sparse, or of shape {shape}. Pass a batch: a dense "
            "array with the rows first, or one list a row."
        )
    if _reads(chain[0]).kind == "times":
        dtype = "int64"
    else:
        dtype = "string" if column.is_strings else column.values.dtype.name
    row = _opened(shape[1:], chain)
    has_gaps = column.from_lists and column.missing is not None and row == (None,)
    return GraphInput.of(FeatureSpec(name, dtype, row), bool(column.splits) or has_gaps, owner)


def _usual_feed(chain: list[Plan], owner: str) -> GraphInput:
    reads = _reads(chain[0])
    if reads.several:
        raise ValueError(
            f"{owner} does not know how many features it takes, or their types. Pass an "
            'example, as in example={"city": ["Oslo"], "hour": [7]}.'
        )
    return GraphInput.of(
        FeatureSpec("input", reads.dtype, _opened(reads.shape, chain)), False, owner
    )
