"""The base of every kprep layer: how it is called, without Keras's conversion of inputs."""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeAlias, TypeVar

import keras
import tensorflow as tf

from kprep.columns.origin import Origin
from kprep.layers.core import stored
from kprep.layers.core.tensors import (
    BACKEND,
    NESTS,
    call_with_tensors,
    holds_tensors,
    is_symbolic,
    shape_of,
)
from kprep.layers.core.usage import Usage, if_training
from kprep.plan import Opaque, Plan, Reads, Value
from kprep.shims.tensorflow import leave_accelerators_alone

F = TypeVar("F", bound=Callable[..., object])
# A layer's config: JSON, with whatever users' arguments hold.
Config: TypeAlias = dict[str, Any]
register = keras.saving.register_keras_serializable(package="kprep")


@dataclass(frozen=True)
class Example:
    """A new layer, and input that it takes. A layer that has to learn adapts to that first.

    Attributes:
        inputs: A list with an item for each row; or a tuple or a dict of such lists.
        labels: One for each row, if the layer's `adapt` needs them.
    """

    layer: "PreprocessingLayer"
    inputs: Value
    labels: Sequence[object] | None = None


def follows_plan(call: F) -> F:
    """Marks a `call` that does just what the layer's plan says. A subclass's own is not marked."""
    call.follows_plan = True  # type: ignore[attr-defined]
    return call


def plan_of(layer: keras.Layer) -> Plan:
    """What any layer computes."""
    if getattr(type(layer).call, "follows_plan", False):
        return layer.outer_plan or layer.plan
    return Opaque(layer, functools.partial(call_with_tensors, layer), is_ours=False)


def layers_within(layer: keras.Layer) -> Iterator[keras.Layer]:
    """The layer, and those of the models, pipelines and feature spaces inside it."""
    yield layer
    if isinstance(layer, PreprocessingLayer):
        inner = [part.layer for part in layer.plan.parts()]
    else:
        inner = layer.layers if isinstance(layer, keras.Model) else []
    for part in inner:
        yield from layers_within(part)


class PreprocessingLayer(keras.layers.Layer):
    """Sends symbolic inputs through Keras, and all others straight to `call`.

    Keras would convert those to its backend's tensors first, which rejects strings, narrows
    64-bit numbers and walks every item of a list.

    Attributes:
        owner: How errors name the layer.
        plan: What it computes.
        outer_plan: What other plans run in place of that, if weights come after it.
        reads: The input that it takes.
        origin: The column names or time zones of the data that it adapted to.
    """

    plan: Plan
    outer_plan: Plan | None = None
    reads = Reads(dtype="float32")
    origin = Origin()

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        self.owner = f"{type(self).__name__} {self.name!r}"
        self._takes_training = "training" in inspect.signature(self.call).parameters
        self.usage = Usage()
        leave_accelerators_alone()

    @classmethod
    def examples(cls) -> Sequence[Example]:
        """What kprep's conformance tests run through every context."""
        return ()

    @property
    def compute_dtype(self) -> str:
        """What a Sequential with no Input casts its data to, when this layer comes first."""
        return self.reads.dtype

    @property
    def variable_dtype(self) -> str:
        return self.compute_dtype

    @property
    def dtype(self) -> str:
        return str(self.dtype_policy.variable_dtype)

    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if BACKEND.is_compiling() or tf.executing_eagerly():
            return self._invoke(inputs, *args, **kwargs)
        return self._invoke_without_autograph(inputs, *args, **kwargs)

    def _invoke(self, inputs: Value, *args: object, **kwargs: object) -> Value:
        if is_symbolic(inputs):
            self.usage.is_in_model = True
            return super().__call__(inputs, *args, **kwargs)
        listens = not BACKEND.is_compiling() and (
            self.usage.awaits_training or self.warns_in_training
        )
        if listens and holds_tensors(inputs):
            if_training(notify=self._note_plain_training)
        if self._needs_keras_call(inputs, kwargs):
            return super().__call__(inputs, *args, **kwargs)
        if not self.built and not BACKEND.is_compiling():
            self.build(self.shape_to_build(inputs))
        if not self._takes_training:
            kwargs.pop("training", None)
        if not BACKEND.has_module_hooks:
            return self.call(inputs, *args, **kwargs)
        # torch.nn.Module's own call, which runs the hooks around `forward`.
        return super(keras.layers.Layer, self).__call__(inputs, *args, **kwargs)

    @tf.autograph.experimental.do_not_convert
    def _invoke_without_autograph(self, inputs: Value, *args: object, **kwargs: object) -> Value:
        if getattr(tf.compat.v1.get_default_graph(), "name", "").startswith("Dataset_map"):
            for layer in layers_within(self):
                if isinstance(layer, PreprocessingLayer) and layer.warns_in_training:
                    layer.warn_of_mapping()
                    break
        return self._invoke(inputs, *args, **kwargs)

    def note_training(self) -> None:
        """Tells this layer, and those inside it, that weights are learning from their output."""
        for layer in layers_within(self):
            if isinstance(layer, PreprocessingLayer):
                layer.usage.note_weights()

    def forward(self, inputs: Value, *args: object, **kwargs: object) -> Value:
        if is_symbolic(inputs):
            return super().forward(inputs, *args, **kwargs)
        return self.call(inputs, *args, **kwargs)

    def _needs_keras_call(self, inputs: Value, kwargs: dict[str, object]) -> bool:
        """Masks, activity losses and an enclosing model's `training` are Keras's to pass on."""
        inherits_training = self._takes_training and kwargs.get("training") is None
        if not (inherits_training or self.supports_masking or self.activity_regularizer):
            return False
        if not isinstance(inputs, NESTS):
            return bool(keras.ops.is_tensor(inputs))
        parts = inputs.values() if isinstance(inputs, dict) else inputs
        return bool(parts) and all(map(keras.ops.is_tensor, parts))

    def _note_plain_training(self) -> None:
        self.note_training()
        self.warn_of_plain_training()

    @property
    def warns_in_training(self) -> bool:
        """Whether `warn_of_plain_training` may have something to say."""
        return False

    def warn_of_plain_training(self) -> None:
        """For a layer whose plain results a model must not be trained on."""

    def warn_of_mapping(self) -> None:
        """For such a layer in `Dataset.map`, which cannot tell what its results are for."""

    def split_inputs(self, inputs: Value) -> list[Value]:
        """The separate inputs that make up `inputs`."""
        return [inputs]

    def shape_to_build(self, inputs: Value) -> Value:
        """What `build` is given, on a first call that Keras does not see."""
        return shape_of(inputs, self.owner)

    def needs_64_bits(self) -> bool:
        """Whether the layer's own state shows that its inputs do not fit 32 bits."""
        return False

    def get_config(self) -> Config:
        config = {**super().get_config(), stored.VERSION_KEY: stored.FORMAT_VERSION}
        if type(self).get_config is PreprocessingLayer.get_config:
            config |= self._arguments()
        return config | self.shared_config()

    def shared_config(self) -> Config:
        """What the base classes add to the config."""
        return {}

    def _arguments(self) -> Config:
        """A layer with no `get_config` saves the attributes that are named as its arguments."""
        names = {
            name
            for kind in type(self).__mro__
            if issubclass(kind, PreprocessingLayer)
            for name, parameter in inspect.signature(kind.__init__).parameters.items()
            if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        } - {"self", "dtype"}
        if lacking := sorted(name for name in names if not hasattr(self, name)):
            raise TypeError(
                f"{self.owner} cannot be saved, as it does not keep its arguments {lacking}. Keep "
                "each in an attribute of the same name, or write get_config."
            )
        return {name: getattr(self, name) for name in sorted(names)}

    @classmethod
    def from_config(cls, config: Config) -> Self:
        owner = f"{cls.__name__} {config.get('name')!r}"
        # Keras's own configs have no version.
        stored.check_version(config.get(stored.VERSION_KEY, stored.FORMAT_VERSION), owner)
        with stored.reading(owner):
            layer = cls.from_checked_config(config)
            # A subclass's from_config may have taken keys out.
            if stored.VERSION_KEY in config and cls.__module__.startswith("kprep.layers."):
                # A later Keras may add keys of its own, which no older file has.
                theirs = keras.layers.Layer.get_config(layer)
                ours = {k: value for k, value in layer.get_config().items() if k not in theirs}
                stored.check_config(config, ours, owner)
        return layer

    @classmethod
    def from_checked_config(cls, config: Config) -> Self:
        """Makes the layer. `from_config` checks the version before, and the result after."""
        config = {key: value for key, value in config.items() if key != stored.VERSION_KEY}
        if isinstance(config.get("dtype"), dict):
            config["dtype"] = keras.dtype_policies.deserialize(config["dtype"]).name
        return cls(**config)
