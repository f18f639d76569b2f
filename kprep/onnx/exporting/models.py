"""A whole model: the nodes of its host steps, joined to Keras's export of its core."""

import os
import tempfile
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeVar

import keras

from kprep.columns import Column
from kprep.layers import FeatureSpace, Pipeline, TextVectorization
from kprep.layers.core.base import PreprocessingLayer, layers_within, plan_of
from kprep.layers.core.scaling import ScalingLayer
from kprep.layers.embedding.table import Table
from kprep.model import Model
from kprep.model.preprocess import Preprocess, core_dtype
from kprep.onnx.dependencies import require_onnx
from kprep.onnx.exporting.builder import OPSETS
from kprep.onnx.exporting.checks import Run, dense_values
from kprep.onnx.exporting.executor import NotExportable
from kprep.onnx.exporting.ops import GraphOps
from kprep.onnx.exporting.tensor import GraphTensor
from kprep.plan import Reads
from kprep.shims import from_column

if TYPE_CHECKING:
    import onnx

T = TypeVar("T")
# The package that Keras exports with on each backend, and the opset to ask it for.
_CONVERTERS = {"tensorflow": ("tf2onnx", 18), "jax": ("jax2onnx", None), "torch": ("onnx", 20)}
_PREFIX = "keras/"
# Keras exports these as nodes that do not load, or as constants.
_NOT_FOR_KERAS = ("HashedCrossing", "Hashing", "IntegerLookup", "StringLookup", "TextVectorization")


def as_model_if_embedded(layer: keras.Layer) -> keras.Layer:
    """A layer that holds a table as a model, whose core Keras exports. Any other is given back."""
    holds_table = any(
        isinstance(x, Table) or getattr(x, "tables", None) for x in layers_within(layer)
    )
    if isinstance(layer, keras.Model) or not holds_table:
        return layer
    first = plan_of(layer).flattened()[0].layer
    if isinstance(first, FeatureSpace):
        inputs = first.get_inputs()
    else:
        reads = getattr(first, "reads", Reads("integers"))
        shape = (1,) if isinstance(first, TextVectorization) else (None,)
        inputs = keras.Input(shape, dtype=reads.dtype, name="input")
    outputs = layer(inputs)
    if isinstance(outputs, dict):
        outputs = {f"{name}.encoded": x for name, x in outputs.items()}
    return Model(inputs, outputs, name=layer.name)


class ModelCore:
    """A model's compiled part, with flat inputs and outputs."""

    def __init__(self, preprocess: Preprocess, core: keras.Model) -> None:
        self._owner = preprocess.owner
        for layer in layers_within(core):
            label = plan_of(layer).label
            for name in _NOT_FOR_KERAS:
                if isinstance(layer, getattr(keras.layers, name)):
                    raise NotExportable(label, f"it is Keras's own. Use kprep.{name}.")
            is_plain = isinstance(layer, ScalingLayer | Pipeline | FeatureSpace | Table)
            if isinstance(layer, PreprocessingLayer) and not is_plain:
                raise NotExportable(
                    label,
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

    def join(self, ops: GraphOps, encoded: Sequence[GraphTensor]) -> dict[str, GraphTensor]:
        """Adds the core's nodes after `encoded`, and gives the model's outputs by name."""
        model = require_onnx().compose.add_prefix(self._exported(), _PREFIX)
        for x, tensor in zip(self._inputs, encoded, strict=True):
            ops.graph.add("Identity", [tensor.name], [_PREFIX + x.name])
        ops.graph.include(model)
        to_dtype = require_onnx().helper.tensor_dtype_to_np_dtype
        return {
            name: GraphTensor(ops, info.name, to_dtype(info.type.tensor_type.elem_type), x.shape)
            for name, info, x in zip(self._names, model.graph.output, self._outputs, strict=True)
        }

    def _exported(self) -> "onnx.ModelProto":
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


def _one_or_all(parts: list[T]) -> T | list[T]:
    return parts[0] if len(parts) == 1 else parts
