"""`export`: writes a layer or a model as an ONNX graph, once it has checked that graph."""

import os
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import keras

from kprep.model import fusion
from kprep.model.cut import halves_of
from kprep.model.parts import HasHalves
from kprep.onnx.exporting.builder import GraphBuilder, value_info
from kprep.onnx.exporting.checks import Comparison
from kprep.onnx.exporting.executor import GraphExecutor
from kprep.onnx.exporting.exportable import Exportable, of_layer, of_preprocess
from kprep.onnx.exporting.files import write_model
from kprep.onnx.exporting.models import ModelCore, as_model_if_embedded
from kprep.onnx.exporting.ops import GraphOps
from kprep.onnx.exporting.probes import Probe, example_batch, unusual_batches, usual_batch
from kprep.onnx.exporting.tensor import GraphTensor

if TYPE_CHECKING:
    import onnx


def export(
    obj: keras.Layer,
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
        obj: The layer or model. It must have learned all that it needs.
        path: The file to write. Large tables go to a second file beside it.
        example: A batch of input, in any form that `obj` takes. For a single layer it also sets
            the input's dtype and shape.
        standard_only: Whether to refuse layers that need onnxruntime's own operators: those that
            hash, clean, split or parse strings by their characters.
        nullable: The inputs that get a boolean one beside them, "<name>.missing", to mark
            missing values. List features always do.

    Raises:
        ValueError: If a layer has no exact ONNX form, or the graph's results differ.

    >>> import pathlib, tempfile
    >>> path = pathlib.Path(tempfile.mkdtemp(), "cities.onnx")
    >>> kprep.onnx.export(kprep.StringLookup(vocabulary=["Oslo", "Rome"]), path)
    >>> path.exists()
    True
    """
    if not isinstance(obj, keras.layers.Layer):
        raise TypeError(
            f"export got a {type(obj).__name__}. Pass a layer, a Pipeline, a FeatureSpace or a "
            "model."
        )
    target = Path(path)
    if target.is_dir() or not target.parent.is_dir():
        raise ValueError(f"export got the path {target}. Name a file in a folder that exists.")
    obj = as_model_if_embedded(obj)
    if isinstance(obj, keras.Model):
        preprocess, compiled = obj.halves(example) if isinstance(obj, HasHalves) else halves_of(obj)
        preprocess, compiled = fusion.fuse(preprocess, compiled, fusion.NARROWEST)
        source, core = of_preprocess(preprocess, example), ModelCore(preprocess, compiled)
    else:
        source, core = of_layer(obj, example), None
    _mark_nullable(source, nullable)
    graph = GraphBuilder(standard_only)
    ops = GraphOps(graph)
    outputs = GraphExecutor(ops, source.feeds).build(source.owner, source.run)
    # In the same folder, so that the finished files move into place in one step.
    with tempfile.TemporaryDirectory(prefix=".kprep-", dir=target.parent) as folder:
        draft = Path(folder, target.name)
        files = write_model(_model(graph, source, outputs), draft)
        _check(
            Comparison(draft, outputs, source.results, source.owner),
            source,
            unusual_batches(source.feeds),
        )
        if core is not None:
            outputs = core.join(ops, list(outputs.values()))
            files = write_model(_model(graph, source, outputs), draft)
            # The preprocessing has met the unusual values, which a network need not survive.
            whole = Comparison(
                draft, outputs, core.after(source.results), source.owner, is_network=True
            )
            _check(whole, source)
        for file in files:
            file.replace(target.with_name(file.name))


def _mark_nullable(source: Exportable, nullable: Iterable[str]) -> None:
    feeds = {feed.name: feed for feed in source.feeds}
    for name in [nullable] if isinstance(nullable, str) else nullable:
        if name not in feeds:
            raise ValueError(
                f"{source.owner} has no input {name!r} to make nullable. Its inputs are {[*feeds]}."
            )
        feeds[name].is_nullable = True
    for feed in source.feeds:
        if not feed.name or (feed.is_nullable and feed.marks_name in feeds):
            raise ValueError(
                f"{source.owner} has an input named {feed.name and feed.marks_name!r}, which its "
                "graph cannot give that name. Rename it."
            )


def _model(
    graph: GraphBuilder, source: Exportable, outputs: dict[str, GraphTensor]
) -> "onnx.ModelProto":
    inputs = [info for feed in source.feeds for info in feed.value_infos()]
    taken, ends = {info.name for info in inputs}, []
    for name, x in outputs.items():
        while name in taken:
            name += "_"
        taken.add(name)
        shape = ["batch", *x.shape[1:]] if x.shape[:1] == (None,) else x.shape
        ends.append((x.name, value_info(name, x.dtype, shape)))
    return graph.model(inputs, ends)


def _check(comparison: Comparison, source: Exportable, unusual: Iterable[Probe] = ()) -> None:
    if source.example is not None:
        comparison.agree_on(example_batch(source.feeds, source.example), may_refuse=False)
    usual = usual_batch(source.feeds)
    for batch in (usual, usual[:1], *unusual):
        comparison.agree_on(batch)
    comparison.agree_on_no_rows(usual)
    if not comparison.rows_compared:
        raise ValueError(
            f"{source.owner} was not exported, as it refused every probe and so its graph is "
            "unchecked. Pass an example that it takes."
        )
