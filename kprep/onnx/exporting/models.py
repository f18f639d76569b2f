"""A whole model: its host steps as our nodes, joined to Keras's export of its core."""

import os
import tempfile
import warnings
from typing import Any

import keras
import numpy as np

from kprep.columns import Column, Shape
from kprep.layers import FeatureSpace, HashedCrossing, Pipeline
from kprep.layers.core.base import PreprocessingLayer
from kprep.layers.core.scaling import ScalingLayer
from kprep.model.preprocess import Preprocess, core_dtype
from kprep.model.recording import LayerCall, Placeholder, layers_within
from kprep.onnx.dependencies import require_onnx
from kprep.onnx.exporting.checks import Run, dense_values
from kprep.onnx.exporting.fields import Field, cast_exact, held_dtype, padded
from kprep.onnx.exporting.graph import OPSETS, Graph, Tensor, cannot_export
from kprep.onnx.exporting.lowering import label_of, lower
from kprep.onnx.exporting.plans import Plan, feed_of
from kprep.shims import from_column

# The package that Keras exports with on each backend, and the opset to ask it for.
_CONVERTERS = {"tensorflow": ("tf2onnx", 18), "jax": ("jax2onnx", None), "torch": ("onnx", 20)}
_PREFIX = "keras/"
# Keras exports these as nodes that do not load, or as constants.
_NOT_FOR_KERAS = ("HashedCrossing", "Hashing", "IntegerLookup", "StringLookup", "TextVectorization")


def host_plan(preprocess: Preprocess, example: Any) -> Plan:
    """The plan of the steps that come before the core."""
    owner = preprocess.owner
    on_host = {value for step in preprocess.steps for value in step.reads}
    feeds = [
        feed_of(spec, spec.shape == (None,) and value in on_host, owner)
        for spec, value in zip(preprocess.specs, preprocess._inputs, strict=True)
    ]

    def lowered(graph: Graph, fields: list[Field]) -> dict[str, Field]:
        known = dict(zip(preprocess._inputs, fields, strict=True))
        for step in preprocess.steps:
            graph.owner = ""
            result = _lower_step(graph, step, step.input_from(known))
            known.update(zip(step.writes, keras.tree.flatten(result), strict=True))
        graph.owner = owner
        return {
            f"{name}.encoded": _for_core(known[value], value, value in preprocess._masked)
            for name, value in preprocess.outputs.items()
        }

    columns = None if example is None else preprocess.read(example)
    return Plan(owner, feeds, columns, lowered, preprocess.encode)


def _lower_step(graph: Graph, step: LayerCall, inputs: Any) -> Any:
    operation = step.operation
    if isinstance(operation, HashedCrossing):
        inputs = list(inputs.values() if isinstance(inputs, dict) else inputs)
    if isinstance(operation, PreprocessingLayer):
        return lower(graph, operation, inputs)
    if isinstance(operation, keras.layers.Identity):
        return inputs
    graph.owner = step.label
    fields, shape = keras.tree.flatten(inputs), step.writes[0].shape
    if any(field.absent is not None for field in fields):
        raise graph.cannot("it gets lists, which may differ in length. Fix their length.")
    if isinstance(operation, keras.layers.Concatenate):
        return _joined(graph, fields, operation.axis, shape)
    (field,) = fields
    sizes = [field.values.size(0), *shape[1:]]
    if None in shape[1:]:
        # Not -1, which an empty batch leaves open.
        row = field.values.shape(1).apply("ReduceProd", keepdims=1)
        open_size = row // int(np.prod([size for size in shape[1:] if size is not None]))
        sizes = [open_size if size is None else size for size in sizes]
    missing = None if field.missing is None else field.missing.reshape(*sizes)
    return Field(field.values.reshape(*sizes), shape, missing, feeds=field.feeds)


def _joined(graph: Graph, fields: list[Field], axis: int, shape: Shape) -> Field:
    if len({field.is_strings for field in fields}) > 1:
        raise graph.cannot("it gets strings beside numbers. Join only one kind.")
    dtypes = [field.values.dtype for field in fields]
    dtype = np.result_type(*dtypes)
    if dtype.kind == "f" and any(one.kind in "iu" for one in dtypes):
        dtype = np.dtype(np.float64)
    parts = [field.values.cast(dtype) for field in fields]
    feeds = tuple(feed for field in fields for feed in field.feeds)
    if all(field.missing is None for field in fields):
        return Field(graph.concat(parts, axis), shape, feeds=feeds)
    marks = [
        graph.zeros(bool, f.values.shape()) if f.missing is None else f.missing for f in fields
    ]
    values, missing = graph.concat(parts, axis), graph.concat(marks, axis)
    if dtype.kind == "f":
        return Field(missing.where(np.nan, values), shape, feeds=feeds)
    return Field(values, shape, missing, feeds=feeds)


def _for_core(field: Field, value: Placeholder, is_masked: bool) -> Field:
    graph = field.graph
    if field.absent is not None:
        field = padded(field, 0)
        if not is_masked and field.absent is not None:
            problem = "got lists of unequal length, and no mask to pad them with"
            field = field.giving(graph.raise_if(field.absent, problem, field.values))
    values = field.values
    if field.missing is not None:
        problem = "got a missing value for an input of Keras's layers"
        values = graph.raise_if(field.missing, problem, values.cast(np.int64))
    if is_masked and value.shape[1:] == (None,):
        # As on the host, rows that are all empty get one step of padding.
        lacking = (values.size(1) == 0).cast(np.int64)
        values = graph.concat([values, graph.zeros(values.dtype, values.size(0), lacking)], 1)
    return Field(cast_exact(values, held_dtype(graph, core_dtype(value.dtype))), field.shape)


class Core:
    """A model's compiled part, with flat inputs and outputs."""

    def __init__(self, preprocess: Preprocess, core: Any) -> None:
        self._owner = preprocess.owner
        for layer in layers_within(core):
            for name in _NOT_FOR_KERAS:
                if isinstance(layer, getattr(keras.layers, name)):
                    raise cannot_export(label_of(layer), f"it is Keras's own. Use kprep.{name}.")
            is_plain = isinstance(layer, ScalingLayer | Pipeline | FeatureSpace)
            if isinstance(layer, PreprocessingLayer) and not is_plain:
                raise cannot_export(
                    label_of(layer),
                    "it trains or comes after one of Keras's layers, whose export cannot hold it. "
                    "Put it ahead of them.",
                )
        inputs = [
            keras.Input(batch_shape=value.shape, dtype=core_dtype(value.dtype), name=f"core_{n}")
            for n, value in enumerate(preprocess.outputs.values())
        ]
        outputs = core(preprocess.pack(inputs))
        self._inputs, self._outputs = inputs, keras.tree.flatten(outputs)
        self._model = keras.Model(_one_or_all(inputs), _one_or_all(self._outputs))
        paths = [".".join(map(str, path)) for path, _ in keras.tree.flatten_with_path(outputs)]
        if isinstance(outputs, dict):
            self._names = paths
        else:
            self._names = ["output"] if len(paths) == 1 else [f"output_{path}" for path in paths]

    def after(self, preprocess: Run) -> Run:
        """Runs the whole model, given a function that runs its preprocessing."""

        def run(columns: list[Column]) -> list[Column]:
            dense = (Column(dense_values(column)) for column in preprocess(columns))
            tensors = [from_column(column, keras.backend.backend()) for column in dense]
            results = keras.tree.flatten(self._model(_one_or_all(tensors), training=False))
            return [Column(keras.ops.convert_to_numpy(result)) for result in results]

        return run

    def join(self, graph: Graph, fields: list[Field]) -> dict[str, Field]:
        """Adds the core's nodes after `fields`, and gives the model's outputs by name."""
        model = require_onnx().compose.add_prefix(self._exported(), _PREFIX)
        for x, field in zip(self._inputs, fields, strict=True):
            graph.rename(field.values, _PREFIX + x.name)
        graph.nodes += model.graph.node
        graph.initializers += model.graph.initializer
        graph.functions += model.functions
        for opset in model.opset_import:
            graph.opsets[opset.domain] = max(opset.version, graph.opsets.get(opset.domain, 0))
        to_dtype = require_onnx().helper.tensor_dtype_to_np_dtype
        return {
            name: Field(
                Tensor(graph, info.name, to_dtype(info.type.tensor_type.elem_type)), x.shape
            )
            for name, info, x in zip(self._names, model.graph.output, self._outputs, strict=True)
        }

    def _exported(self) -> Any:
        onnx, backend = require_onnx(), keras.backend.backend()
        package, opset = _CONVERTERS[backend]
        specs = [keras.InputSpec(dtype=x.dtype, shape=x.shape, name=x.name) for x in self._inputs]
        try:
            with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
                # The converters warn of what might go wrong, and the result is checked for that.
                warnings.simplefilter("ignore")
                path = os.path.join(folder, "core.onnx")
                self._model.export(
                    path,
                    format="onnx",
                    verbose=False,
                    input_signature=[_one_or_all(specs)],
                    opset_version=opset,
                )
                model = onnx.load(path)
            version = max(one.version for one in model.opset_import if not one.domain)
            if version < OPSETS[""]:
                model = onnx.version_converter.convert_version(model, OPSETS[""])
        except ImportError as error:
            raise ImportError(
                f"{self._owner} has layers for Keras to export, which on {backend} needs "
                f"{package}: pip install {package}. ({error})"
            ) from error
        # Each converter has errors of its own.
        except Exception as error:
            raise ValueError(
                f"{self._owner} has layers that Keras cannot export to ONNX on {backend}. Load the "
                f"model on another backend, or export its preprocessing alone. ({error})"
            ) from error
        return model


def _one_or_all(parts: list[Any]) -> Any:
    return parts[0] if len(parts) == 1 else parts
