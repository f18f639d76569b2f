"""A Keras model as a list of steps, recorded through Keras's public cloning."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import keras

from kprep.layers import FeatureSpace, Pipeline
from kprep.layers.core.base import PreprocessingLayer

_numbers = itertools.count()


@dataclass(frozen=True)
class Placeholder:
    """Stands for a tensor between steps. Unlike Keras's symbolic ones, it pickles."""

    number: int
    shape: tuple[int | None, ...]
    dtype: str
    sparse: bool

    @classmethod
    def like(cls, tensor: Any) -> "Placeholder":
        return cls(next(_numbers), tuple(tensor.shape), tensor.dtype, bool(tensor.sparse))


@dataclass
class LayerCall:
    """One call of a layer or an op, with a `Placeholder` for each tensor in or out."""

    operation: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: Any

    @property
    def reads(self) -> list[Placeholder]:
        return values_in((self.args, self.kwargs))

    @property
    def writes(self) -> list[Placeholder]:
        return values_in(self.outputs)

    @property
    def label(self) -> str:
        return f"{type(self.operation).__name__} {self.operation.name!r}"

    def input_from(self, known: dict[Placeholder, Any]) -> Any:
        return filled_in(self.args[0], known)

    def run(self, known: dict[Placeholder, Any], call: Callable[..., Any]) -> None:
        """Adds this step's outputs to `known`."""
        result = call(*filled_in(self.args, known), **filled_in(self.kwargs, known))
        known.update(zip(self.writes, keras.tree.flatten(result), strict=True))


@dataclass
class Recording:
    inputs: Any
    input_names: list[str]
    steps: list[LayerCall]
    outputs: Any


def values_in(nest: Any) -> list[Placeholder]:
    return [leaf for leaf in keras.tree.flatten(nest) if isinstance(leaf, Placeholder)]


def filled_in(nest: Any, known: dict[Placeholder, Any]) -> Any:
    if isinstance(nest, Placeholder):
        return known[nest]
    return keras.tree.map_structure(lambda x: known[x] if isinstance(x, Placeholder) else x, nest)


def symbolic_ends(model: Any) -> tuple[Any, Any] | None:
    """A functional or built Sequential model's inputs and outputs, else None."""
    if not isinstance(model, keras.Model) or not hasattr(model, "inputs"):
        return None
    if isinstance(model, keras.Sequential):
        outputs = model.outputs
        return model.inputs[0], outputs[0] if len(outputs) == 1 else model.layers[-1].output
    return model.input, model.output


def layers_within(layer: Any) -> Iterator[Any]:
    """The layer, and those of the models, pipelines and feature spaces inside it."""
    yield layer
    inner = layer.layers if isinstance(layer, keras.Model | Pipeline) else []
    if isinstance(layer, FeatureSpace):
        inner = [*layer.preprocessors.values(), *layer.crossers.values()]
    for part in inner:
        yield from layers_within(part)


def record(inputs: Any, outputs: Any) -> Recording:
    """The steps in an order that can run, with the models that hold kprep's layers opened up."""
    values = keras.tree.map_structure(Placeholder.like, inputs)
    steps: list[LayerCall] = []
    results = _record_into(steps, inputs, outputs, values, {})
    named = keras.tree.flatten_with_path(inputs)
    names = [
        str(path[0]) if isinstance(inputs, dict) and len(path) == 1 else x.name for path, x in named
    ]
    return Recording(values, names, steps, results)


def _record_into(
    steps: list[LayerCall], inputs: Any, outputs: Any, given: Any, context: dict[str, Any]
) -> Any:
    plain = keras.Model(keras.tree.flatten(inputs), outputs)
    fresh = keras.tree.map_structure(_input_like, plain.input)
    # The tensors are kept beside their values, so that no other can take their ids.
    known = {
        id(tensor): (tensor, value)
        for tensor, value in zip(keras.tree.flatten(fresh), values_in(given), strict=True)
    }

    def as_value(x: Any) -> Any:
        return known[id(x)][1] if isinstance(x, keras.KerasTensor) else x

    def visit(operation: Any, *args: Any, **kwargs: Any) -> Any:
        result = operation(*args, **kwargs)
        args, kwargs = keras.tree.map_structure(as_value, (args, kwargs))
        values = _add(steps, operation, args, kwargs, result, context)
        for tensor, value in zip(
            keras.tree.flatten(result), keras.tree.flatten(values), strict=True
        ):
            known[id(tensor)] = (tensor, value)
        return result

    clone = keras.models.clone_model(plain, fresh, lambda layer: layer, visit)
    return keras.tree.map_structure(as_value, clone.output)


def _add(
    steps: list[LayerCall],
    operation: Any,
    args: Any,
    kwargs: Any,
    result: Any,
    context: dict[str, Any],
) -> Any:
    if isinstance(operation, keras.layers.Layer):
        kwargs = {**context, **kwargs}
    holds_ours = any(isinstance(layer, PreprocessingLayer) for layer in layers_within(operation))
    is_plain_call = len(args) == 1 and not values_in(kwargs)
    ends = _ends_of(operation, args[0]) if holds_ours and is_plain_call else None
    if ends is not None:
        inner = {key: value for key, value in kwargs.items() if key == "training"}
        return _record_into(steps, *ends, args[0], inner)
    values = keras.tree.map_structure(lambda x: None if x is None else Placeholder.like(x), result)
    steps.append(LayerCall(operation, args, kwargs, values))
    return values


def _ends_of(operation: Any, given: Any) -> tuple[Any, Any] | None:
    if not isinstance(operation, Pipeline | keras.Sequential):
        return symbolic_ends(operation)
    x = inputs = keras.tree.map_structure(_input_like, given)
    for layer in operation.layers:
        x = layer(x)
    return inputs, x


def _input_like(x: Any) -> Any:
    # Dense, as not every backend has other Inputs, and these are only ever symbolic.
    return keras.Input(batch_shape=x.shape, dtype=x.dtype)
