"""How a kprep model's core becomes Keras's compiled steps."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from kprep.layers.core.base import PreprocessingLayer, layers_within
from kprep.layers.embedding.table import Table
from kprep.model import jax_state
from kprep.model.configs import escaped, with_portable_optimizers
from kprep.model.in_place_steps import InPlaceSteps
from kprep.model.jax_predict import JaxPredictor
from kprep.model.parts import HasHalves, host_layers_of, parts_if_made, parts_of
from kprep.model.xla_steps import Step, XlaSteps, has_no_strategy

_KERAS_JIT = keras.Model.jit_compile
# The most bytes of variables that are copied on jax ahead of a loop, and of a single step.
_MOST_COPIED_FOR_A_LOOP = 2**28
_MOST_COPIED_FOR_A_STEP = 2**20


def _is_jax() -> bool:
    return bool(keras.backend.backend() == "jax")


def _can_raise(layer: keras.Layer) -> bool:
    return isinstance(layer, PreprocessingLayer) and not isinstance(layer, Table)


class Compiling(HasHalves):
    """The methods of a model that make its steps."""

    train_function: Step

    @contextlib.contextmanager
    def _judging_the_core(self) -> Iterator[None]:
        """Keras turns jit off if any layer lacks it, even one that the compiled step never runs."""
        is_tensorflow = keras.backend.backend() == "tensorflow"
        with parts_of(self).lock:
            hidden = [
                layer
                for layer in host_layers_of(self)
                # XLA has no sparse product, so that layer's word stands.
                if not layer.supports_jit
                and not (is_tensorflow and getattr(layer, "sparse", False))
            ]
            try:
                for layer in hidden:
                    layer.supports_jit = True
                yield
            finally:
                for layer in hidden:
                    layer.supports_jit = False

    @property
    def jit_compile(self) -> Any:
        # `compile` has settled it, and each step on torch asks.
        with contextlib.nullcontext() if self.compiled else self._judging_the_core():
            return _KERAS_JIT.fget(self)

    @jit_compile.setter
    def jit_compile(self, value: Any) -> None:
        with self._judging_the_core():
            _KERAS_JIT.fset(self, value)
        if (options := parts_of(self).compile_options) is not None:
            options["jit_compile"] = value

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """As in Keras. `jit_compile` applies to the core."""
        with self._judging_the_core():
            super().compile(*args, **kwargs)

    def get_compile_config(self) -> dict[str, Any]:
        config = super().get_compile_config()
        # Keras saves what "auto" came to, and False would forbid XLA to the loaded model.
        return {**config, "jit_compile": "auto"} if config and self._may_use_xla() else config

    def compile_from_config(self, config: dict[str, Any]) -> None:
        options = keras.saving.deserialize_keras_object(escaped(with_portable_optimizers(config)))
        # Keras saves what "auto" came to. That is True on jax, which on torch means a long wait.
        is_from_elsewhere = keras.backend.backend() == "torch" != parts_of(self).saved_on
        if is_from_elsewhere and options.get("jit_compile"):
            options["jit_compile"] = "auto"
        self.compile(**options)
        if self.optimizer is not None and self.built:
            self.optimizer.build(self.trainable_variables)

    @property
    def non_trainable_variables(self) -> list[Any]:
        variables = super().non_trainable_variables
        parts = parts_if_made(self)
        if not _is_jax() or not variables or parts is None or parts.core is None:
            return list(variables)
        # On jax Keras empties these during a step, while the host goes on reading its own.
        on_host = {id(variable) for layer in parts.host_layers for variable in layer.variables}
        return [variable for variable in variables if id(variable) not in on_host]

    def make_train_function(self, force: bool = False) -> Any:
        before: Step | None = self.train_function
        made = self._followed("train_function", jax_state.TRAINING, force)
        if self.train_function is not before:
            self.train_function = self._quickened(self.train_function)
        return made

    def _quickened(self, step: Step) -> Step:
        """What is left of a fused step is mostly the optimizer's work, unless it is compiled."""
        if self._may_use_xla():
            return XlaSteps(step, self.trainable_weights, self._parts.spent_iterators)
        if keras.backend.backend() == "torch" and self._is_fused() and not self.jit_compile:
            return InPlaceSteps(step, self.optimizer)
        return step

    def _is_fused(self) -> bool:
        return parts_of(self).core is not None and bool(self.running_halves()[0].packs)

    def _may_use_xla(self) -> bool:
        """Whether the user left that open for a fused model, and Keras declined as on any CPU."""
        if keras.backend.backend() != "tensorflow" or not self._is_fused():
            return False
        is_open = (parts_of(self).compile_options or {}).get("jit_compile") == "auto"
        is_plain = is_open and self.steps_per_execution == 1 and not self.run_eagerly
        is_plain &= has_no_strategy(self)
        is_cpu = all(device.device_type == "CPU" for device in tf.config.get_visible_devices())
        is_supported = all(layer.supports_jit for layer in parts_of(self).running[1].layers)
        return is_plain and is_cpu and is_supported and not self.jit_compile

    def make_test_function(self, force: bool = False) -> Any:
        return self._followed("test_function", jax_state.TESTING, force)

    def make_predict_function(self, force: bool = False) -> Any:
        return self._followed("predict_function", jax_state.PREDICTING, force)

    def _followed(self, name: str, groups: Sequence[str], force: bool) -> Any:
        made = getattr(super(), f"make_{name}")(force)
        if _is_jax():
            setattr(self, name, parts_of(self).jax_state.follow(getattr(self, name), groups))
        return made


def keeping_state(model: Compiling, is_one_step: bool) -> contextlib.AbstractContextManager[None]:
    """Wraps one of Keras's loops, so that the variables outlive any error in it."""
    if not _is_jax():
        return contextlib.nullcontext()
    most: float = _MOST_COPIED_FOR_A_STEP if is_one_step else _MOST_COPIED_FOR_A_LOOP
    if keras.distribution.distribution() is not None:
        # No one process may hold the whole of a variable.
        most = 0
    elif any(map(_can_raise, layers_within(parts_of(model).core))):
        # One bad row can fail such a step.
        most = math.inf
    return parts_of(model).jax_state.lent(most)


def own_predictor(model: Compiling) -> JaxPredictor | None:
    """What predicts in place of Keras's loop, unless that has more to do than run the step."""
    is_stock = type(model).make_predict_function is Compiling.make_predict_function
    if not (_is_jax() and is_stock) or keras.config.is_nnx_enabled():
        return None
    return parts_of(model).jax_predictor if keras.distribution.distribution() is None else None
