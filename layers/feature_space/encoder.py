"""How a `FeatureSpace` computes its output: fused in the kernel, or layer by layer."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from kprep.columns import Column
from kprep.columns.features import FeatureSpec, could_be_record, read_features
from kprep.data.blank_tensors import blanks_as_declared
from kprep.kernel.concat import Block, side_by_side
from kprep.kernel.declared import as_fixed_vectors, check_shape
from kprep.kernel.encode import encode_ids
from kprep.kernel.ids import REDUCING_MODES, checked_ids, may_miss
from kprep.kernel.layout import as_lists
from kprep.kernel.ops import numpy_dtype
from kprep.layers.category_encoding import CategoryEncoding
from kprep.layers.core.base import ExactTensor, call_with_columns, runs_on_columns, torch_compile
from kprep.layers.core.encoding import EncodingLayer, is_jax_tracer
from kprep.layers.core.scaling import ScalingLayer
from kprep.layers.feature_space.column_labels import column_labels
from kprep.layers.vocabulary.lookup import LookupLayer
from kprep.shims import to_kernel_column


@dataclass(frozen=True)
class Output:
    """A feature or a cross, as it is in the result.

    Attributes:
        sources: The features that a cross reads. Empty for a feature.
        encoding: "multi_hot" or "count" if the layer's ids are encoded, else None.
    """

    name: str
    layer: Any
    sources: tuple[str, ...]
    encoding: str | None


class FeatureEncoder:
    """A plain object, so that Keras neither tracks nor saves what it holds a second time."""

    def __init__(self, space: Any, names: list[str]) -> None:
        self.space = space
        features = space.features
        self.specs = [
            FeatureSpec(name, features[name].dtype, features[name].shape) for name in names
        ]
        self._spec_of = {spec.name: spec for spec in self.specs}
        described = [
            (name, features[name], space.preprocessors[name], ()) for name in sorted(names)
        ]
        described += [
            (name, cross, space.crossers[name], cross.feature_names)
            for name, cross in sorted(space.crosses_by_name.items())
        ]
        encodings = {"one_hot": "multi_hot", "multi_hot": "multi_hot", "count": "count"}
        self.outputs = [
            Output(name, layer, sources, encodings.get(how.output_mode))
            for name, how, layer, sources in described
        ]
        self.profiles: dict[str, Any] = {}
        self.encoded: Any = None
        self._inputs: dict[str, Any] | None = None
        self._expanders: dict[str, CategoryEncoding] = {}
        self._check(described)

    def _check(self, described: list[tuple[Any, ...]]) -> None:
        space = self.space
        names = [output.name for output in self.outputs]
        if len(set(names)) < len(self.specs) + len(space.crosses):
            raise ValueError(
                f"{space.owner} got a cross twice, or a feature named as one: {names}."
            )
        if len({id(output.layer) for output in self.outputs}) < len(names):
            raise ValueError(
                f"{space.owner} got one feature for several columns. Make one for each."
            )
        for name, how, *_ in described:
            if how.output_mode == "int" and space.output_mode == "concat":
                raise ValueError(
                    f"{space.owner} cannot join the plain ids of {name!r} to other features. Give "
                    'it output_mode="one_hot", or the space output_mode="dict".'
                )

    def forget(self) -> None:
        self._expanders = {}

    def inputs(self) -> dict[str, Any]:
        if self._inputs is None:
            self._inputs = {
                spec.name: keras.Input(
                    spec.shape, dtype=spec.dtype, name=spec.name.replace("/", "_")
                )
                for spec in self.specs
            }
        return self._inputs

    def depth(self, output: Output) -> int:
        """The number of ids that an output's layer gives."""
        layer = output.layer
        if isinstance(layer, EncodingLayer):
            return layer._depth
        if hasattr(layer, "vocabulary_size"):
            return int(layer.vocabulary_size())
        if getattr(layer, "bin_boundaries", None) is not None:
            return len(layer.bin_boundaries) + 1
        if hasattr(layer, "num_bins"):
            return int(layer.num_bins)
        raise ValueError(
            f"{self.space.owner} cannot encode {output.name!r}, as it does not know how many ids "
            f'{type(layer).__name__} gives. Use output_mode="int" or "float".'
        )

    def width(self, output: Output) -> int | None:
        if output.encoding:
            return self.depth(output)
        if output.sources:
            return 1
        spec = self._spec_of[output.name]
        if runs_on_columns(output.layer):
            return output.layer.compute_output_shape((None, *spec.shape))[-1]
        return output.layer(keras.KerasTensor((None, *spec.shape), spec.dtype)).shape[-1]

    def column_names(self) -> list[str]:
        return [
            label
            for output in self.outputs
            for label in column_labels(
                output.name, output.layer, self.width(output), output.encoding
            )
        ]

    def _hold_widths(self) -> None:
        for output in self.outputs:
            is_vector = output.encoding or getattr(output.layer, "output_mode", "int") != "int"
            if isinstance(output.layer, LookupLayer) and is_vector:
                output.layer._hold_width()

    def read(self, inputs: Any) -> tuple[dict[str, Column], bool]:
        if not tf.executing_eagerly():
            self._hold_widths()
            inputs = blanks_as_declared(inputs, self.specs, self.space.owner)
        return read_features(inputs, self.specs, self.space.owner, to_kernel_column)

    def report_narrowing(self, inputs: Any) -> None:
        """A plain Keras model may have cut 64-bit input, which the layers would have told."""
        if isinstance(inputs, dict) and self.space._backend != "tensorflow":
            for output in self.outputs:
                if getattr(output.layer, "_wide_input", None) and output.name in inputs:
                    output.layer._report_narrowing([inputs[output.name]])

    def encode(self, columns: dict[str, Column]) -> Any:
        """One column, or one for each output."""
        space, blocks = self.space, {}
        results: dict[str, Column] = {}
        is_joined = space.output_mode == "concat"
        dtype = numpy_dtype(space._held_dtype(space.dtype))
        for output in self.outputs:
            if output.sources:
                result = output.layer._on_columns([results[name] for name in output.sources])
            else:
                result = self._preprocessed(output, columns[output.name], is_joined or space.sparse)
            results[output.name] = result
            if output.encoding:
                blocks[output.name] = Block(result, self.depth(output), output.encoding)
            elif is_joined:
                blocks[output.name] = Block(result, self._joined_width(result), None)
        if is_joined:
            return side_by_side(list(blocks.values()), dtype, space.sparse, space.owner)
        for name, block in blocks.items():
            results[name] = encode_ids(
                block.column, str(block.encoding), block.width, dtype, space.sparse
            )
        return results

    def _preprocessed(self, output: Output, column: Column, wants_cells: bool) -> Column:
        layer = output.layer
        if len(column.shape) != 2 and (output.encoding or wants_cells):
            raise ValueError(
                f"{column.owner} got shape {column.shape}. Give a value or a list a row."
            )
        if isinstance(layer, ScalingLayer):
            # Or it would broadcast, and shift the columns after it.
            spec = self._spec_of[output.name]
            column = check_shape(spec, as_fixed_vectors(spec, column))
        if not runs_on_columns(layer):
            result = call_with_columns(layer, column, column.owner)
        elif not isinstance(layer, EncodingLayer):
            result = layer._on_columns([column])
        else:
            if output.encoding and column.from_lists and column.is_dense and may_miss(column):
                column = as_lists(column)
            # Not `_on_columns`, whose errors would name the layer in place of the column.
            result = layer._encode(
                layer._ids(column), wants_cells and layer.output_mode in REDUCING_MODES
            )
            if layer.output_mode == "int":
                return result
        if output.encoding is None:
            return result
        return checked_ids(result, output.encoding, self.depth(output), False, "its number of ids")

    def _joined_width(self, result: Column) -> int:
        shape = result.shape
        if len(shape) != 2 or shape[1] is None or result.is_strings:
            raise ValueError(
                f"{result.owner} gives {'strings' if result.is_strings else shape}, which "
                'cannot be joined to other features. Encode it, or use output_mode="dict".'
            )
        return shape[1]

    @staticmethod
    def only_row(column: Column) -> Column:
        """The result for one record, which has no batch axis."""
        if column.indices is not None:
            indices, shape = column.indices[:, 1:], column.dense_shape[1:]
            return Column(column.values, column.owner, indices=indices, dense_shape=shape)
        if column.splits:
            return Column(column.values, column.owner, splits=column.splits[1:])
        return Column(column.values[0], column.owner)

    def needs_layer_calls(self, inputs: Any) -> bool:
        """Whether a compiled step or a gradient rules out the fused call."""
        if torch_compile is not None and torch_compile.is_compiling():
            return True
        if not isinstance(inputs, Mapping):
            return False
        is_traced = is_jax_tracer if torch_compile is None else torch_compile.is_traced
        if any(map(is_traced, inputs.values())):
            return True
        foreign = (output.layer for output in self.outputs if not runs_on_columns(output.layer))
        return any(layer.trainable_weights for layer in foreign)

    def layer_by_layer(self, inputs: Mapping[str, Any]) -> Any:
        """The same result from a call of each layer, which any tracer can follow."""
        space, encoded = self.space, {}
        results: dict[str, Any] = {}
        self._prepare_layer_calls()
        given = [inputs[spec.name] for spec in self.specs]
        are_tensors = all(hasattr(x, "shape") for x in given)
        if are_tensors and could_be_record([len(x.shape) for x in given], self.specs):
            batch = {spec.name: x[None] for spec, x in zip(self.specs, given, strict=True)}
            return keras.tree.map_structure(lambda x: x[0], self.layer_by_layer(batch))
        for output in self.outputs:
            if output.sources:
                result = output.layer([results[name] for name in output.sources])
            else:
                x = inputs[output.name]
                result = output.layer(x[:, None] if len(getattr(x, "shape", ())) == 1 else x)
            results[output.name] = result
            encoded[output.name] = (
                self._expanders[output.name](result) if output.encoding else result
            )
        if space.output_mode == "dict":
            return encoded
        dtype = space._held_dtype(space.dtype)
        return keras.ops.concatenate([keras.ops.cast(x, dtype) for x in encoded.values()], -1)

    def _prepare_layer_calls(self) -> None:
        self._hold_widths()
        for output in self.outputs:
            if output.encoding and output.name not in self._expanders:
                self._expanders[output.name] = CategoryEncoding(
                    self.depth(output),
                    output.encoding,
                    # Keras cannot join torch's sparse tensors to dense ones.
                    self.space.sparse and self.space.output_mode == "dict",
                    out_of_range="ignore",
                    dtype=self.space.dtype,
                )

    if torch_compile is not None:
        _prepare_layer_calls = torch_compile.run_while_tracing(_prepare_layer_calls)

    def output_spec(self, inputs: Any) -> Any:
        space = self.space
        if not isinstance(inputs, Mapping) or not all(spec.name in inputs for spec in self.specs):
            raise ValueError(
                f"{space.owner} needs an input for each of {space.input_names}, as a dict."
            )
        self._prepare_layer_calls()
        results: dict[str, Any] = {}
        specs = {}
        dtype = space._held_dtype(space.dtype)
        for output in self.outputs:
            if output.sources:
                result = output.layer([results[name] for name in output.sources])
            else:
                x = inputs[output.name]
                shape = (*x.shape, 1) if len(x.shape) == 1 else x.shape
                # On a copy, so that the inner layer does not join the caller's graph.
                result = output.layer(type(x)(shape, x.dtype, ragged=x.ragged))
            results[output.name] = result
            is_vector = (
                output.encoding or getattr(output.layer, "output_mode", None) in REDUCING_MODES
            )
            specs[output.name] = ExactTensor(
                (result.shape[0], self.depth(output)) if output.encoding else result.shape,
                dtype if output.encoding else result.dtype,
                sparse=space.sparse and bool(is_vector),
            )
        if space.output_mode == "dict":
            return specs
        for name, spec in specs.items():
            if len(spec.shape) != 2 or spec.shape[1] is None:
                raise ValueError(
                    f"{space.owner} cannot join {name!r}, of shape {spec.shape}, to other "
                    'features. Encode it, or use output_mode="dict".'
                )
        rows = next(iter(specs.values())).shape[0]
        width = sum(spec.shape[1] for spec in specs.values())
        return ExactTensor((rows, width), dtype, sparse=space.sparse)
