"""`export`: writes a layer or a model as an ONNX graph, once it has checked that graph."""

import os
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import keras

from kprep.model import split
from kprep.onnx.exporting.checks import Comparison
from kprep.onnx.exporting.fields import Field, padded, padding_for, read_feed
from kprep.onnx.exporting.files import write_model
from kprep.onnx.exporting.graph import Graph, value_info
from kprep.onnx.exporting.models import Core, host_plan
from kprep.onnx.exporting.plans import Plan, layer_plan
from kprep.onnx.exporting.probes import Probe, example_batch, unusual_batches, usual_batch


def export(
    obj: Any,
    path: str | os.PathLike[str],
    example: Any = None,
    *,
    standard_only: bool = False,
    nullable: Iterable[str] = (),
) -> None:
    """Writes a fitted layer, `Pipeline`, `FeatureSpace` or model as a graph for onnxruntime.

    The graph is run against `obj` first, on `example` and on probes made from its state. If
    anything fails, an earlier file at `path` stays as it was.

    Args:
        path: The file to write. Large tables go to a second file beside it.
        example: A batch of input, in any form that `obj` takes. For a single layer it also sets
            the input's dtype and shape.
        standard_only: Whether to refuse string hashing, which needs onnxruntime's own operators.
        nullable: The inputs that get a boolean one beside them, "<name>.missing", to mark
            missing values. List features always do.

    Raises:
        ValueError: If a layer has no exact ONNX form, or the graph's results differ.
    """
    if not isinstance(obj, keras.layers.Layer):
        raise TypeError(
            f"export got a {type(obj).__name__}. Pass a layer, a Pipeline, a FeatureSpace or a "
            "model."
        )
    target = Path(path)
    if target.is_dir() or not target.parent.is_dir():
        raise ValueError(f"export got the path {target}. Name a file in a folder that exists.")
    if isinstance(obj, keras.Model):
        preprocess, compiled = obj.halves(example) if hasattr(obj, "halves") else split(obj)
        plan, core = host_plan(preprocess, example), Core(preprocess, compiled)
    else:
        plan, core = layer_plan(obj, example), None
    _mark_nullable(plan, nullable)
    graph = Graph(standard_only)
    outputs = plan.lower(graph, [read_feed(graph, feed) for feed in plan.feeds])
    # In the same folder, so that the finished files move into place in one step.
    with tempfile.TemporaryDirectory(prefix=".kprep-", dir=target.parent) as folder:
        draft = Path(folder, target.name)
        files = write_model(_model(graph, plan, outputs), draft)
        _check(Comparison(draft, outputs, plan.run, plan.owner), plan, unusual_batches(plan.feeds))
        if core is not None:
            outputs = core.join(graph, list(outputs.values()))
            files = write_model(_model(graph, plan, outputs), draft)
            # The preprocessing has met the unusual values, which a network need not survive.
            whole = Comparison(draft, outputs, core.after(plan.run), plan.owner, is_network=True)
            _check(whole, plan)
        for file in files:
            file.replace(target.with_name(file.name))


def _mark_nullable(plan: Plan, nullable: Iterable[str]) -> None:
    feeds = {feed.name: feed for feed in plan.feeds}
    for name in [nullable] if isinstance(nullable, str) else nullable:
        if name not in feeds:
            raise ValueError(
                f"{plan.owner} has no input {name!r} to make nullable. Its inputs are {[*feeds]}."
            )
        feeds[name].is_nullable = True
    for feed in plan.feeds:
        if not feed.name or (feed.is_nullable and feed.marks_name in feeds):
            raise ValueError(
                f"{plan.owner} has an input named {feed.name and feed.marks_name!r}, which its "
                "graph cannot give that name. Rename it."
            )


def _model(graph: Graph, plan: Plan, outputs: dict[str, Field]) -> Any:
    inputs = []
    for feed in plan.feeds:
        row = [f"{feed.name}.{axis}" if n is None else n for axis, n in enumerate(feed.shape, 1)]
        inputs.append(value_info(feed.name, feed.dtype, ["batch", *row]))
        if feed.is_nullable:
            inputs.append(value_info(feed.marks_name, bool, ["batch", *row]))
    taken, infos = {info.name for info in inputs}, []
    count = len(graph.nodes)
    for name, field in outputs.items():
        while name in taken:
            name += "_"
        taken.add(name)
        if field.absent is not None:
            field = padded(field, padding_for(field.values.dtype))
        graph.rename(field.values, name)
        shape = ["batch", *field.shape[1:]] if field.shape[:1] == (None,) else field.shape
        infos.append(value_info(name, field.values.dtype, shape))
    model = graph.model(inputs, infos)
    # The graph may go on to be joined to a core, which has outputs of its own.
    del graph.nodes[count:]
    return model


def _check(comparison: Comparison, plan: Plan, unusual: Iterable[Probe] = ()) -> None:
    if plan.example is not None:
        comparison.agree_on(example_batch(plan.feeds, plan.example), may_refuse=False)
    usual = usual_batch(plan.feeds)
    for batch in (usual, usual[:1], *unusual):
        comparison.agree_on(batch)
    comparison.agree_on_no_rows(usual)
    if not comparison.rows_compared:
        raise ValueError(
            f"{plan.owner} was not exported, as it refused every probe and so its graph is "
            "unchecked. Pass an example that it takes."
        )
