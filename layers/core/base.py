"""The base of every kprep layer: the call protocol, without Keras's conversion of inputs."""

import inspect
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from kprep.columns import Column, Shape
from kprep.columns.numbers import exact_floats
from kprep.layers.core import stored
from kprep.process import in_worker
from kprep.shims import framework_of, from_column, shim, to_column, to_kernel_column
from kprep.shims import tensorflow as tf_shim

# Loaded now, as torch.compile cannot trace an import.
torch_compile: Any = None
if keras.backend.backend() == "torch":
    from kprep.shims import torch_compile

_NESTS = (dict, list, tuple)
register = keras.saving.register_keras_serializable(package="kprep")


class ExactTensor(keras.KerasTensor):
    """A kprep layer's symbolic output, which Keras's data adapters have not narrowed."""


class PreprocessingLayer(keras.layers.Layer):
    """Sends symbolic inputs through Keras, and all others straight to `call`.

    Keras would convert those to its backend's tensors first, which rejects strings, narrows
    64-bit numbers and walks every item of a list.
    """

    # What a Sequential with no Input casts its data to, when this layer comes first.
    _reads: str = "float32"

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        self._backend = keras.backend.backend()
        self.owner = f"{type(self).__name__} {self.name!r}"
        self._takes_training = "training" in inspect.signature(self.call).parameters
        if self._backend != "tensorflow":
            tf_shim.leave_accelerators_alone()

    @property
    def compute_dtype(self) -> str:
        return self._reads

    @property
    def variable_dtype(self) -> str:
        return self._reads

    @property
    def dtype(self) -> str:
        return str(self.dtype_policy.variable_dtype)

    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if (torch_compile is not None and torch_compile.is_compiling()) or tf.executing_eagerly():
            return self._invoke(inputs, *args, **kwargs)
        return self._invoke_without_autograph(inputs, *args, **kwargs)

    def _invoke(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if is_symbolic(inputs) or self._needs_keras_call(inputs, kwargs):
            return super().__call__(inputs, *args, **kwargs)
        if not self.built and not (torch_compile is not None and torch_compile.is_compiling()):
            self.build(self._input_shape(inputs))
        if not self._takes_training:
            kwargs.pop("training", None)
        if torch_compile is None:
            return self.call(inputs, *args, **kwargs)
        # torch.nn.Module's own call, which runs the hooks around `forward`.
        return super(keras.layers.Layer, self).__call__(inputs, *args, **kwargs)

    _invoke_without_autograph = tf.autograph.experimental.do_not_convert(_invoke)

    def forward(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if is_symbolic(inputs):
            return super().forward(inputs, *args, **kwargs)
        return self.call(inputs, *args, **kwargs)

    def _needs_keras_call(self, inputs: Any, kwargs: dict[str, Any]) -> bool:
        """Masks, activity losses and an enclosing model's `training` are Keras's to pass on."""
        inherits_training = self._takes_training and kwargs.get("training") is None
        if not (inherits_training or self.supports_masking or self.activity_regularizer):
            return False
        if not isinstance(inputs, _NESTS):
            return bool(keras.ops.is_tensor(inputs))
        parts = inputs.values() if isinstance(inputs, dict) else inputs
        return bool(parts) and all(map(keras.ops.is_tensor, parts))

    def _features(self, inputs: Any) -> list[Any]:
        """The separate inputs that make up `inputs`."""
        return [inputs]

    def _on_columns(self, columns: list[Column]) -> Column:
        """The layer's result with no backend involved, for the layers that chain others."""
        raise NotImplementedError

    def _on_host(self, inputs: Any) -> Any:
        """As `call`, but giving columns, and taking them too."""
        if runs_on_columns(self):
            return self._on_columns([self._read(x) for x in self._features(inputs)])
        return call_with_columns(self, inputs, self.owner)

    def _on_default_device(self, output: Any) -> Any:
        if self._backend == "torch" and has_device("torch") and framework_of(output) == "torch":
            return output.to(keras.ops.zeros(()).device)
        return output

    def _input_shape(self, inputs: Any) -> Any:
        return self._shape_of(inputs)

    def _shape_of(self, x: Any) -> Shape:
        if (framework_of(x) or isinstance(x, keras.Variable)) and not getattr(
            x, "is_nested", False
        ):
            return tuple(size if isinstance(size, int) else None for size in x.shape)
        return to_column(x, self.owner).shape

    def _read(self, x: Any) -> Column:
        return to_kernel_column(x, self.owner)

    def _held_dtype(self, dtype: str) -> str:
        """The dtype in which the backend holds values of `dtype`."""
        if dtype in ("int64", "float64") and self._backend == "jax":
            return dtype if shim("jax").holds_64_bits() else dtype.replace("64", "32")
        return dtype

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), stored.VERSION_KEY: stored.FORMAT_VERSION}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        owner = f"{cls.__name__} {config.get('name')!r}"
        # Keras's own configs have no version.
        stored.check_version(config.get(stored.VERSION_KEY, stored.FORMAT_VERSION), owner)
        with stored.reading(owner):
            layer = cls._from_config(config)
            # A subclass's from_config may have taken keys out.
            if stored.VERSION_KEY in config and cls.__module__.startswith("kprep.layers."):
                # A later Keras may add keys of its own, which no older file has.
                theirs = keras.layers.Layer.get_config(layer)
                ours = {k: value for k, value in layer.get_config().items() if k not in theirs}
                stored.check_config(config, ours, owner)
        return layer

    @classmethod
    def _from_config(cls, config: dict[str, Any]) -> Any:
        config = {key: value for key, value in config.items() if key != stored.VERSION_KEY}
        if isinstance(config.get("dtype"), dict):
            config["dtype"] = keras.dtype_policies.deserialize(config["dtype"]).name
        return cls(**config)


def runs_on_columns(layer: Any) -> bool:
    """Whether `_on_columns` is all that a call does, which a user's subclass may change."""
    if not isinstance(layer, PreprocessingLayer):
        return False
    is_ours = type(layer).call.__module__.startswith("kprep.")
    return is_ours and all(map(runs_on_columns, vars(layer).get("_pipeline_layers", ())))


def call_with_columns(layer: Any, inputs: Any, owner: str) -> Column:
    """Calls any layer on columns, by way of the tensors that it expects."""
    backend = keras.backend.backend()

    def as_tensor(x: Any) -> Any:
        if not isinstance(x, Column):
            return x
        column = filled(x)
        return from_column(column, "tensorflow" if column.is_strings else backend)

    is_several = isinstance(inputs, list | tuple) and isinstance(inputs[0], Column)
    output = layer([as_tensor(x) for x in inputs] if is_several else as_tensor(inputs))
    return to_column(output, owner)


def filled(column: Column) -> Column:
    """The column for code that knows no missing values but NaN and the empty string."""
    values = column.values
    if not isinstance(values, np.ndarray):
        return column
    if column.missing is not None and values.dtype.kind in "biu":
        values = np.where(column.missing, np.nan, exact_floats(values, column.owner))
    if values.dtype == np.float64 and keras.config.floatx() != "float64":
        values = values.astype(np.float32)
    return column.with_values(values)


def has_device(backend: str) -> bool:
    return not in_worker() and shim(backend).has_accelerator()


def is_symbolic(inputs: Any) -> bool:
    if not isinstance(inputs, _NESTS):
        return isinstance(inputs, keras.KerasTensor)
    if isinstance(inputs, dict):
        return any(isinstance(x, keras.KerasTensor) for x in inputs.values())
    return bool(inputs) and isinstance(inputs[0], keras.KerasTensor)
