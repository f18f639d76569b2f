"""`kprep.Model` and `kprep.Sequential`."""

from typing import Any

import keras

from kprep.columns import Column, as_table
from kprep.columns.features import without_columns
from kprep.data.file_inputs import for_one_input
from kprep.layers import EmbeddingBag, FeatureSpace
from kprep.layers.core.base import Config, PreprocessingLayer, layers_within, register
from kprep.layers.core.rules import RuleLayer
from kprep.layers.core.stored import ORIGIN_KEY
from kprep.model.cloning import clone_being_made
from kprep.model.configs import with_calls_escaped
from kprep.model.cut import split_graph
from kprep.model.feeds import first_batch, try_first_row
from kprep.model.parts import SAVED_ON, Parts
from kprep.model.preprocess import Preprocess
from kprep.model.raw_input import RawInput
from kprep.model.recording import Nest, symbolic_ends
from kprep.model.row_updates.mixin import RowUpdates
from kprep.model.targets import column_names
from kprep.shims import to_column


@register
class Model(RowUpdates, RawInput, keras.Model):
    """A functional Keras model that takes raw data on every backend.

    Its preprocessing layers run on the host, where strings, missing values, lists and 64-bit ids
    stay whole, and the rest runs as Keras's compiled step. `kprep.split` gives the two halves.

    `fit`, `evaluate` and `predict` take tables, arrays, files and streams. `y` and `sample_weight`
    may be the names of columns.

    Args:
        inputs: A `keras.Input`, or a list or dict of them, as `FeatureSpace.get_inputs` gives.
        outputs: The symbolic outputs, as for `keras.Model`.
        name: The model's name.

    >>> space = kprep.FeatureSpace.from_data({"city": ["Oslo", "Rome"], "age": [30, None]})
    >>> output = keras.layers.Dense(1)(space.get_encoded_features())
    >>> model = kprep.Model(space.get_inputs(), output)
    >>> model.predict([{"city": "Bern", "age": 41}], verbose=0).shape
    (1, 1)
    """

    def __init__(self, inputs: Any, outputs: Any, name: str | None = None, **kwargs: Any) -> None:
        super().__init__(inputs=inputs, outputs=outputs, name=name, **kwargs)
        self._parts = Parts(self)
        self._parts.set_halves(*split_graph(self.input, self.output, self.name))

    def halves(self, x: Any = None) -> tuple[Preprocess, keras.Model]:
        return self._parts.preprocess, self._parts.core

    @classmethod
    def from_config(cls, config: Config, custom_objects: Any = None) -> keras.Model:
        plain = {key: x for key, x in config.items() if key not in (SAVED_ON, ORIGIN_KEY)}
        if "layers" in plain:
            plain["layers"] = list(map(with_calls_escaped, plain["layers"]))
        model = super().from_config(plain, custom_objects)
        model._parts.restore(config)
        return model


@register
class Sequential(RowUpdates, RawInput, keras.Sequential):
    """A `keras.Sequential` that takes raw data on every backend, as `kprep.Model` does.

    It needs no `Input`: the first data that it sees settles that. It may start with a
    `FeatureSpace`, and then takes a table.

    Args:
        layers: The layers, in order. `add` appends more.
        trainable: Whether training changes its weights.
        name: The model's name.

    >>> model = kprep.Sequential([kprep.Hashing(8, output_mode="count"), keras.layers.Dense(1)])
    >>> model.predict([["a", "b"], ["c"]], verbose=0).shape
    (2, 1)
    """

    def __init__(self, layers: Any = None, trainable: bool = True, name: str | None = None) -> None:
        super().__init__(trainable=trainable, name=name)
        self._parts = Parts(self)
        for layer in layers or ():
            self.add(layer)

    @property
    def compiled(self) -> bool:
        clone = clone_being_made(self)
        if clone is not None:
            clone.__class__ = Sequential
            clone._parts = Parts(clone)
        return bool(vars(self).get("compiled"))

    @compiled.setter
    def compiled(self, value: bool) -> None:
        self.__dict__["compiled"] = value

    def add(self, layer: keras.Layer, rebuild: bool = True) -> None:
        count = len(self.layers)
        try:
            super().add(layer, rebuild)
        except BaseException:
            # Keras keeps a layer that does not fit.
            if len(self.layers) > count:
                super().pop(rebuild)
            raise
        self._forget_parts()

    def pop(self, rebuild: bool = True) -> keras.Layer:
        layer = super().pop(rebuild)
        self._forget_parts()
        return layer

    def _forget_parts(self) -> None:
        self._parts.set_halves(None, None)
        if not self.layers:
            self._parts.inputs = None

    def _known_inputs(self) -> Nest:
        ends = symbolic_ends(self)
        if ends is not None:
            return ends[0]
        if self._parts.inputs is None and self.layers and isinstance(self.layers[0], FeatureSpace):
            return self.layers[0].get_inputs()
        return self._parts.inputs

    def halves(self, x: Any = None) -> tuple[Preprocess, keras.Model]:
        if self._parts.core is None:
            # Threads that each made the weights would predict with different ones.
            with self._parts.lock:
                if self._parts.core is None:
                    self._cut(x)
        return self._parts.preprocess, self._parts.core

    def _cut(self, x: Any) -> None:
        known = self._known_inputs()
        if not self.layers or (known is None and x is None):
            raise ValueError(
                f"Sequential {self.name!r} has no layers, or does not know its input yet. "
                "Start it with an Input, or call it on some data first."
            )
        outputs = inputs = self._inputs_for(x) if known is None else known
        for layer in self.layers:
            outputs = layer(outputs)
        preprocess, core = split_graph(inputs, outputs, self.name)
        if known is None:
            # Data that the layers refuse must not settle what the model takes.
            try_first_row(preprocess, x)
            self._parts.inputs = inputs
        self.built = True
        self._parts.set_halves(preprocess, core)

    def _with_known_input(self, x: Any, *targets: Any) -> Any:
        if self._known_inputs() is None:
            first = self.layers[0] if self.layers else None
            dtype = first.reads.required_dtype if isinstance(first, PreprocessingLayer) else None
            x = for_one_input(x, dtype, f"Sequential {self.name!r}", labels=column_names(targets))
            sample, x = first_batch(x)
            self.halves(without_columns(sample, column_names(targets)))
        return x

    def _inputs_for(self, x: Any) -> Nest:
        first, owner = self.layers[0], f"Sequential {self.name!r}"
        if not (isinstance(first, RuleLayer) and first.reads.several):
            is_pooled = any(isinstance(layer, EmbeddingBag) for layer in layers_within(self))
            return _input_for(to_column(x, owner), first, None, is_pooled)
        table = x if isinstance(x, dict) else as_table(x)
        if table is None:
            return [
                _input_for(to_column(part, owner), first, None) for part in first.split_inputs(x)
            ]
        names = first.origin.in_order(list(table), owner)
        return [_input_for(to_column(table[name], owner), first, name) for name in names]

    def _host_layers(self) -> list[keras.Layer]:
        if self._known_inputs() is not None and self.layers:
            return super()._host_layers()
        leading: list[keras.Layer] = []
        for layer in self.layers:
            if not isinstance(layer, PreprocessingLayer) or isinstance(layer, EmbeddingBag):
                break
            leading += layers_within(layer)
        return leading

    def _build_if_known(self) -> None:
        if self.layers and self._known_inputs() is not None:
            self.halves()

    def summary(self, *args: Any, **kwargs: Any) -> None:
        self._build_if_known()
        super().summary(*args, **kwargs)

    def load_weights(self, *args: Any, **kwargs: Any) -> None:
        self._build_if_known()
        super().load_weights(*args, **kwargs)

    def get_config(self) -> Config:
        self._build_if_known()
        inputs = self._parts.inputs
        described = [
            [x.name, list(x.shape), x.dtype] for x in keras.tree.flatten(inputs) if x is not None
        ]
        return {**super().get_config(), "learned_inputs": described}

    @classmethod
    def from_config(cls, config: Config, custom_objects: Any = None) -> keras.Model:
        model = super().from_config(config, custom_objects)
        for first in config["layers"][:1]:
            if first["class_name"] == "InputLayer" and not model.built:
                # Keras leaves this to the loading of a file, and the Input would go unseen.
                model.build(tuple(first["config"]["batch_shape"]))
        inputs = [
            keras.Input(batch_shape=shape, dtype=dtype, name=name)
            for name, shape, dtype in config.get("learned_inputs", ())
        ]
        model._parts.inputs = inputs[0] if len(inputs) == 1 else inputs or None
        model._parts.restore(config)
        model._build_if_known()
        return model


def _input_for(
    column: Column, layer: keras.Layer, name: str | None, is_pooled: bool = False
) -> keras.KerasTensor:
    """An Input as wide as any of the column's kind, with the length of its lists left open."""
    shape = column.shape[1:] or (1,)
    is_ours = isinstance(layer, PreprocessingLayer)
    is_pooled |= getattr(layer, "output_mode", None) in ("multi_hot", "count", "tf_idf")
    if is_pooled and shape[-1] != 1:
        shape = (*shape[:-1], None)
    if column.is_strings:
        dtype = "string"
    elif column.values.dtype.kind in "biu":
        dtype = "int64"
    else:
        dtype = "float64" if is_ours and column.values.dtype.itemsize == 8 else "float32"
    return keras.Input(shape, dtype=dtype, name=name)
