"""Copies a model layer by layer, with its grown vocabularies and the weights that follow them."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np

from kprep.layers import FeatureSpace, Pipeline
from kprep.layers.core.base import PreprocessingLayer, layers_within
from kprep.model.extending.following import Changes
from kprep.model.extending.new_tokens import Growth
from kprep.model.parts import parts_of
from kprep.model.recording import Nest, symbolic_ends


def grown_copy(
    model: keras.Model, growths: Sequence[Growth], changes: Changes
) -> tuple[keras.Model, dict[int, np.ndarray]]:
    """Gives the copy, and by the `id` of each of its grown weights, the old row for each row."""
    copier = _Copier({id(growth.lookup): growth for growth in growths}, changes)
    if isinstance(model, keras.Sequential):
        copy = copier.sequential(model)
        if parts_of(model).inputs is not None:
            parts_of(copy).inputs = _inputs_like(parts_of(model).inputs)
    else:
        copy = copier.functional(model, _inputs_like(model.input), type(model))
    copy.dtype_policy = model.dtype_policy
    parts_of(copy).restore(parts_of(model).config())
    copy.halves()
    if not model.trainable:
        copy.trainable = False
    return copy, copier.copy_state()


@dataclass
class _Copier:
    """Makes one copy of each layer, however many models and calls share it.

    Attributes:
        copies: By the `id` of each layer that has been met, it and its copy.
    """

    growths: dict[int, Growth]
    changes: Changes
    copies: dict[int, tuple[keras.Layer, keras.Layer]] = field(default_factory=dict)

    def functional(self, model: keras.Model, inputs: Nest, kind: type) -> keras.Model:
        def call(operation: keras.Operation, *args: Nest, **kwargs: Nest) -> Nest:
            return self._copy_of(operation, args[0] if args else None)(*args, **kwargs)

        # A plain model of the same graph, as Keras would compile the clone of a compiled one.
        plain = keras.Model(keras.tree.flatten(model.input), model.output)
        flat = keras.tree.pack_sequence_as(plain.input, keras.tree.flatten(inputs))
        outputs = keras.models.clone_model(plain, flat, lambda layer: layer, call).output
        outputs = keras.tree.pack_sequence_as(model.output, keras.tree.flatten(outputs))
        try:
            return kind(inputs=inputs, outputs=outputs, name=model.name)
        except TypeError as error:
            raise TypeError(
                f"extend cannot copy {kind.__name__} {model.name!r}. Let its class take inputs, "
                "outputs and name, as kprep.Model does."
            ) from error

    def sequential(self, model: keras.Sequential, given: Nest = None) -> keras.Sequential:
        """A nested model takes the `given` tensor, which may be wider than its own Input."""
        ends = symbolic_ends(model)
        x = None if ends is None and given is None else _inputs_like(ends[0] if ends else given)
        if given is not None:
            x = _widened(x, given)
        layers: list[keras.Layer] = [x] if ends else []
        for layer in model.layers:
            layers.append(self._copy_of(layer, x))
            x = None if x is None else layers[-1](x)
        return type(model)(layers, name=model.name)

    def _copy_of(self, layer: keras.Operation, given: Nest) -> keras.Operation:
        # These hold no state, and a lambda's config could not be read back.
        if not isinstance(layer, keras.layers.Layer) or type(layer) is keras.layers.Lambda:
            return layer
        if id(layer) not in self.copies:
            self.copies[id(layer)] = layer, self._made_like(layer, given)
        return self.copies[id(layer)][1]

    def _made_like(self, layer: keras.Layer, given: Nest) -> keras.Layer:
        if isinstance(layer, keras.Sequential):
            return self.sequential(layer, given)
        if symbolic_ends(layer) is not None:
            inputs = _inputs_like(layer.input)
            is_own_call = not type(layer).call.__module__.startswith("keras.")
            kind = type(layer) if is_own_call else keras.Model
            return self.functional(
                layer, inputs if given is None else _widened(inputs, given), kind
            )
        if type(layer) is Pipeline:
            return Pipeline([self._copy_of(inner, None) for inner in layer.layers], layer.name)
        inside = list(layers_within(layer))
        sizes = {x.name: self.changes.sizes[id(x)] for x in inside if id(x) in self.changes.sizes}
        try:
            config = layer.get_config()
            copy = type(layer).from_config(_resized(config, sizes) if sizes else config)
        except (NotImplementedError, TypeError, ValueError) as error:
            raise TypeError(
                f"extend cannot copy {type(layer).__name__} {layer.name!r} from its config. Give "
                "it a get_config, and register the functions and classes in that with "
                "keras.saving.register_keras_serializable."
            ) from error
        for old, new in _pairs_within(layer, copy):
            if id(old) in self.growths:
                self.growths[id(old)].give_to(new)
        for inner in layers_within(copy):
            if isinstance(inner, FeatureSpace):
                inner.embedded.settle()
        return copy

    def copy_state(self) -> dict[int, np.ndarray]:
        """To be called once the copies are built."""
        copied: dict[int, keras.Variable] = {}
        rows = {}
        for layer, copy in self.copies.values():
            if isinstance(layer, Pipeline) or symbolic_ends(layer) is not None:
                if not layer.trainable:
                    copy.trainable = False
                continue
            for old, new in _pairs_within(layer, copy):
                _copy_what_was_learned(old, new)
            label = f"{type(layer).__name__} {layer.name!r}"
            if len(layer.variables) != len(copy.variables):
                raise ValueError(f"extend cannot copy {label}, as its config makes other weights.")
            for old, new in zip(layer.variables, copy.variables, strict=True):
                if copied.setdefault(id(old), new) is not new:
                    raise ValueError(
                        f"extend cannot copy {label}, which shares {old.path} with another layer "
                        "in a way that its config does not keep. Hold both in one layer."
                    )
                sources = self.changes.rows.get(id(old))
                if sources is not None:
                    rows[id(new)] = sources
                new.assign(old.numpy() if sources is None else old.numpy()[sources])
                new.trainable = old.trainable
        return rows


def _pairs_within(layer: keras.Layer, copy: keras.Layer) -> list[tuple[keras.Layer, keras.Layer]]:
    pairs = zip(layers_within(layer), layers_within(copy), strict=True)
    return list({id(new): (old, new) for old, new in pairs}.values())


def _copy_what_was_learned(old: keras.Layer, new: keras.Layer) -> None:
    if isinstance(old, PreprocessingLayer):
        # Its config held the rest.
        new.usage.is_trained = old.usage.is_trained
    elif hasattr(old, "adapt"):
        store: dict[str, np.ndarray] = {}
        old.save_own_variables(store)
        new.load_own_variables(store)
        if hasattr(old, "save_assets"):
            with tempfile.TemporaryDirectory() as folder:
                old.save_assets(folder)
                new.load_assets(folder)


def _resized(config: Any, sizes: dict[str, dict[str, int]]) -> Any:
    """A config in which the layers that `sizes` names have those values, and are not yet built."""
    if isinstance(config, list | tuple):
        return type(config)(_resized(part, sizes) for part in config)
    if not isinstance(config, dict):
        return config
    config = {key: _resized(part, sizes) for key, part in config.items() if key != "build_config"}
    if not isinstance(name := config.get("name"), str) or name not in sizes:
        return config
    for key in config.keys() & {"embeddings_initializer", "kernel_initializer"}:
        value = config[key]["config"].get("value") if isinstance(config[key], dict) else None
        if isinstance(value, dict | list):
            # It is a matrix of the old size. The weights are copied anyway.
            config[key] = "zeros"
    return config | sizes[name]


def _inputs_like(tensors: Nest) -> Nest:
    def like(x: keras.KerasTensor) -> keras.KerasTensor:
        options = {"dtype": x.dtype, "sparse": x.sparse, "ragged": x.ragged, "name": x.name}
        return keras.Input(batch_shape=x.shape, **options)

    return keras.tree.map_structure(like, tensors)


def _widened(inputs: Nest, given: Nest) -> Nest:
    """A nested model's inputs, each as wide as the tensor that it is now given."""

    def widened(x: keras.KerasTensor, like: keras.KerasTensor) -> keras.KerasTensor:
        if len(x.shape) != len(like.shape) or None in (x.shape[-1], like.shape[-1]):
            return x
        shape = (*x.shape[:-1], like.shape[-1])
        return _inputs_like(keras.KerasTensor(shape, x.dtype, x.sparse, x.ragged, name=x.name))

    if isinstance(inputs, dict) and isinstance(given, dict):
        given = {name: given[name] for name in inputs}
    parts = map(widened, keras.tree.flatten(inputs), keras.tree.flatten(given))
    return keras.tree.pack_sequence_as(inputs, list(parts))
