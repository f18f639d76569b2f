"""`load`, and the layer that it returns."""

import base64
import os
import zlib
from collections.abc import Mapping
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from kprep.columns import Array, Column, Shape
from kprep.columns.strings import as_text, object_array
from kprep.kernel.ops import in_xla
from kprep.layers.core import stored
from kprep.layers.core.base import Config, PreprocessingLayer, follows_plan, register
from kprep.layers.core.narrowing import Narrowing
from kprep.layers.core.tensors import BACKEND, ExactTensor, deliver, shape_of
from kprep.onnx.importing.arrays import as_tensor, dtype_of
from kprep.onnx.importing.feeds import by_name, fitted_shape, fitted_values, not_dense
from kprep.onnx.importing.files import make_self_contained, read_model
from kprep.onnx.importing.operators import check_supported
from kprep.onnx.importing.program import Program
from kprep.onnx.importing.tensors import NARROW_DTYPES, check_bytes, dtype_name
from kprep.plan import Opaque, Reads, Value, as_column


def load(
    path_or_model: Any, *, base_dir: str | os.PathLike[str] | None = None, name: str | None = None
) -> "OnnxGraph":
    """Turns an ONNX preprocessing graph into a Keras layer, on any backend.

    Args:
        path_or_model: The path of an .onnx file, an `onnx.ModelProto`, or the bytes of one.
        base_dir: The folder of the model's external data. For a path, the file's by default.
        name: The layer's name.

    >>> import onnx.parser
    >>> model = onnx.parser.parse_model('''
    ...     <opset_import: ["": 21]>
    ...     speed (float[N] miles, float[N] hours) => (float[N] mph) { mph = Div(miles, hours) }
    ... ''')
    >>> layer = kprep.onnx.load(model)
    >>> keras.ops.convert_to_numpy(layer({"miles": [900, 300], "hours": [2, 1]})).tolist()
    [450.0, 300.0]
    """
    return OnnxGraph(path_or_model, base_dir=base_dir, name=name)


@register
class OnnxGraph(PreprocessingLayer):
    """A layer that runs an ONNX graph. `kprep.onnx.load` makes one, and has an example.

    It takes a dict or a table by input name, or the bare value of an only input. It gives a
    dict by output name, or the bare tensor of an only output.

    Args:
        model: The path of an .onnx file, an `onnx.ModelProto`, or the bytes of one.
        base_dir: The folder of the model's external data. For a path, the file's by default.
    """

    def __init__(
        self, model: Any, *, base_dir: str | os.PathLike[str] | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        proto, folder = read_model(model)
        check_supported(proto)
        make_self_contained(proto, folder if base_dir is None else base_dir)
        check_bytes(proto.ByteSize(), "The ONNX model")
        self._serialized = proto.SerializeToString()
        with tf.init_scope():
            program = self._program = Program(proto, self.owner)
        self._state = program.state
        shapes = {name: port.shape for name, port in program.inputs.items()}
        ranked = {name: shape for name, shape in shapes.items() if shape is not None}
        if ranked == shapes:
            # So that a node whose dtypes or shapes cannot work fails now, and not in training.
            program.infer(ranked)
        dtypes = [port.dtype for port in program.inputs.values() if port.dtype is not None]
        self.reads = Reads(dtype=dtype_name(dtypes[0]) if dtypes else "float32")
        self.plan = Opaque(self, self._on_columns, is_ours=True)
        self._narrowing = Narrowing(self)
        self.supports_jit = False
        self.built = True

    @property
    def input_names(self) -> list[str]:
        return list(self._program.inputs)

    @property
    def output_names(self) -> list[str]:
        return list(self._program.outputs)

    @follows_plan
    def call(self, inputs: Value) -> Value:
        if BACKEND.is_compiling():
            return BACKEND.outside_graph(self._call_known, inputs)
        return self._call_known(inputs)

    def _call_known(self, inputs: Value) -> Value:
        named = by_name(inputs, self._program, self.owner)
        if BACKEND.has_module_hooks and any(map(BACKEND.is_traced, named.values())):
            raise TypeError(f"{self.owner} cannot be traced by torch. Call it on real values.")
        self._narrowing.report(named.items())
        columns = self._run(named)
        return _bare({name: self._deliver(column) for name, column in columns.items()})

    def _on_columns(self, inputs: Value) -> Value:
        return _bare(self._run(by_name(inputs, self._program, self.owner)))

    def needs_64_bits(self) -> bool:
        return self._program.needs_64_bits

    def _run(self, named: dict[str, Value]) -> dict[str, Column]:
        if not tf.executing_eagerly() and in_xla():
            raise TypeError(
                f"{self.owner} checks values as it runs, which XLA cannot. Pass "
                "jit_compile=False, or use kprep.Model, which runs it before the compiled step."
            )
        feeds = {
            name: fitted_values(as_column(named[name], self._input_label(name)), port)
            for name, port in self._program.inputs.items()
        }
        outputs = self._program.run(feeds)
        return {name: Column(_as_texts(x), self.owner) for name, x in outputs.items()}

    def _deliver(self, column: Column) -> Value:
        dtype = dtype_of(column.values).name
        if dtype in NARROW_DTYPES and isinstance(column.values, np.ndarray):
            if BACKEND.name == "tensorflow":
                return as_tensor(column.values)
            if BACKEND.name == "torch":
                raise TypeError(f"{self.owner} cannot give {dtype} to torch. End with a Cast.")
        return deliver(column)

    def _input_label(self, name: str) -> str:
        return f"Input {name!r} of {self.owner}"

    def compute_output_spec(self, inputs: Value, *args: Value, **kwargs: Value) -> Value:
        named = by_name(inputs, self._program, self.owner)
        for name, x in named.items():
            if not isinstance(x, keras.KerasTensor):
                continue
            wanted = tf.as_dtype(self._program.inputs[name].dtype).name
            if x.sparse or x.ragged:
                raise not_dense(self._input_label(name))
            if (x.dtype == "string") != (wanted == "string"):
                raise TypeError(f"{self._input_label(name)} got {x.dtype}. Pass {wanted}.")
            if "64" in wanted:
                self._narrowing.note(name, x)
        specs = self._specs({name: shape_of(x, self.owner) for name, x in named.items()})
        return _bare(
            {
                name: ExactTensor(tuple(spec.shape), dtype=BACKEND.held_dtype(spec.dtype.name))
                for name, spec in specs.items()
            }
        )

    def compute_output_shape(self, input_shape: Value) -> Value:
        specs = self._specs(by_name(input_shape, self._program, self.owner))
        return _bare({name: tuple(spec.shape) for name, spec in specs.items()})

    def _specs(self, shapes: dict[str, Shape]) -> dict[str, tf.TensorSpec]:
        ports = self._program.inputs
        return self._program.infer(
            {
                name: fitted_shape(tuple(shape), ports[name], self._input_label(name))
                for name, shape in shapes.items()
            }
        )

    def get_config(self) -> Config:
        return {
            **super().get_config(),
            "model": base64.b64encode(self._serialized).decode("ascii"),
            "checksum": zlib.crc32(self._serialized),
        }

    @classmethod
    def from_config(cls, config: Config) -> Self:
        config, owner = dict(config), f"{cls.__name__} {config.get('name')!r}"
        stored.check_version(config.get(stored.VERSION_KEY), owner)
        try:
            model = base64.b64decode(config.pop("model", None), validate=True)
        except (ValueError, TypeError):
            raise stored.damaged(owner, "its graph is missing or not base64") from None
        if config.pop("checksum", None) != zlib.crc32(model):
            raise stored.damaged(owner, "its checksum does not match")
        # A saved file must never name files to read.
        return super().from_config({**config, "model": model, "base_dir": None})


def _bare(outputs: Mapping[str, Value]) -> Value:
    return next(iter(outputs.values())) if len(outputs) == 1 else outputs


def _as_texts(x: Array) -> Array:
    if not isinstance(x, np.ndarray) or x.dtype.kind != "O":
        return x
    return object_array(list(map(as_text, x.ravel().tolist()))).reshape(x.shape)
