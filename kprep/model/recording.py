"""A Keras model as a list of steps, recorded through Keras's public cloning."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias, TypeVar, cast

import keras

from kprep.layers import FeatureSpace, Pipeline
from kprep.layers.core.base import PreprocessingLayer, layers_within, plan_of
from kprep.layers.core.tensors import Symbolic

_numbers = itertools.count()
# Placeholders or symbolic tensors, alone or in dicts, lists and tuples.
Nest: TypeAlias = object
T = TypeVar("T")


@dataclass(frozen=True)
class Placeholder:
    """Stands for a tensor between steps. Unlike Keras's symbolic ones, it pickles."""

    number: int
    shape: tuple[int | None, ...]
    dtype: str
    sparse: bool

    @property
    def row_sizes(self) -> tuple[int, ...]:
        """The sizes after the batch axis, for a caller that has found them all known."""
        return cast("tuple[int, ...]", self.shape[1:])

    @classmethod
    def like(cls, tensor: Symbolic) -> "Placeholder":
        return cls(next(_numbers), tuple(tensor.shape), tensor.dtype, bool(tensor.sparse))


Opens: TypeAlias = Callable[[keras.Operation, list[Placeholder]], bool]


@dataclass
class LayerCall:
    """One call of a layer or an op, with a `Placeholder` for each tensor in or out."""

    operation: keras.Operation
    args: tuple[Nest, ...]
    kwargs: dict[str, Nest]
    outputs: Nest

    @property
    def reads(self) -> list[Placeholder]:
        return values_in((self.args, self.kwargs))

    @property
    def writes(self) -> list[Placeholder]:
        return values_in(self.outputs)

    @property
    def label(self) -> str:
        return f"{type(self.operation).__name__} {self.operation.name!r}"

    def input_from(self, known: dict[Placeholder, Nest]) -> Nest:
        return filled_in(self.args[0], known)

    def run(self, known: dict[Placeholder, Nest], call: Callable[..., Nest]) -> None:
        """Adds this step's outputs to `known`."""
        result = call(*filled_in(self.args, known), **filled_in(self.kwargs, known))
        known.update(zip(self.writes, keras.tree.flatten(result), strict=True))


@dataclass
class Recording:
    inputs: Nest
    input_names: list[str]
    steps: list[LayerCall]
    outputs: Nest


def values_in(nest: Nest) -> list[Placeholder]:
    return [leaf for leaf in keras.tree.flatten(nest) if isinstance(leaf, Placeholder)]


def filled_in(nest: T, known: dict[Placeholder, Nest]) -> T:
    if isinstance(nest, Placeholder):
        return cast(T, known[nest])
    return keras.tree.map_structure(lambda x: known[x] if isinstance(x, Placeholder) else x, nest)


def symbolic_ends(model: object) -> tuple[Nest, Nest] | None:
    """A functional or built Sequential model's inputs and outputs, else None."""
    if not isinstance(model, keras.Model) or not hasattr(model, "inputs"):
        return None
    if isinstance(model, keras.Sequential):
        outputs = model.outputs
        return model.inputs[0], outputs[0] if len(outputs) == 1 else model.layers[-1].output
    return model.input, model.output


def holds_ours(operation: keras.Operation, reads: list[Placeholder]) -> bool:
    return any(isinstance(layer, PreprocessingLayer) for layer in layers_within(operation))


def record(
    inputs: Nest, outputs: Nest, values: Nest = None, opens: Opens = holds_ours
) -> Recording:
    """The steps in an order that can run.

    Args:
        values: What is to stand for the inputs. By default, new placeholders.
        opens: Tells the nested models whose layers are to be steps of their own.
    """
    values = keras.tree.map_structure(Placeholder.like, inputs) if values is None else values
    steps: list[LayerCall] = []
    results = _record_into(steps, inputs, outputs, values, {}, opens)
    named = keras.tree.flatten_with_path(inputs)
    names = [
        str(path[0]) if isinstance(inputs, dict) and len(path) == 1 else x.name for path, x in named
    ]
    return Recording(values, names, steps, results)


def _record_into(
    steps: list[LayerCall],
    inputs: Nest,
    outputs: Nest,
    given: Nest,
    context: dict[str, Nest],
    opens: Opens,
) -> Nest:
    plain = keras.Model(keras.tree.flatten(inputs), outputs)
    fresh = keras.tree.map_structure(_input_like, plain.input)
    # The tensors are kept beside their values, so that no other can take their ids.
    known = {
        id(tensor): (tensor, value)
        for tensor, value in zip(keras.tree.flatten(fresh), values_in(given), strict=True)
    }

    def as_value(x: Symbolic) -> Nest:
        return known[id(x)][1] if isinstance(x, keras.KerasTensor) else x

    def visit(operation: keras.Operation, *args: Nest, **kwargs: Nest) -> Nest:
        result = operation(*args, **kwargs)
        args, kwargs = keras.tree.map_structure(as_value, (args, kwargs))
        values = _add(steps, operation, args, kwargs, result, context, opens)
        for tensor, value in zip(
            keras.tree.flatten(result), keras.tree.flatten(values), strict=True
        ):
            known[id(tensor)] = (tensor, value)
        return result

    clone = keras.models.clone_model(plain, fresh, lambda layer: layer, visit)
    return keras.tree.map_structure(as_value, clone.output)


def _add(
    steps: list[LayerCall],
    operation: keras.Operation,
    args: tuple[Nest, ...],
    kwargs: dict[str, Nest],
    result: Nest,
    context: dict[str, Nest],
    opens: Opens,
) -> Nest:
    if isinstance(operation, keras.layers.Layer):
        kwargs = {**context, **kwargs}
    is_plain_call = len(args) == 1 and not values_in(kwargs)
    is_opened = is_plain_call and opens(operation, values_in(args))
    ends = _ends_of(operation, args[0]) if is_opened else None
    if ends is not None:
        inner = {key: value for key, value in kwargs.items() if key == "training"}
        return _record_into(steps, *ends, args[0], inner, opens)
    values = keras.tree.map_structure(lambda x: None if x is None else Placeholder.like(x), result)
    steps.append(LayerCall(operation, args, kwargs, values))
    return values


def _ends_of(operation: keras.Operation, given: Nest) -> tuple[Nest, Nest] | None:
    if isinstance(operation, FeatureSpace) and plan_of(operation) is operation.outer_plan:
        # Its ids are the host's to make, and its tables belong in the core.
        inputs = keras.tree.map_structure(_input_like, given)
        return inputs, operation.embedded.symbolic(inputs)
    if not isinstance(operation, Pipeline | keras.Sequential):
        return symbolic_ends(operation)
    x = inputs = keras.tree.map_structure(_input_like, given)
    for layer in operation.layers:
        x = layer(x)
    return inputs, x


def _input_like(x: Symbolic) -> Nest:
    # Dense, as not every backend has other Inputs, and these are only ever symbolic.
    return keras.Input(batch_shape=x.shape, dtype=x.dtype)
