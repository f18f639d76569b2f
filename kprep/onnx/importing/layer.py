"""`load`, and the layer that it returns."""

import base64
import os
import warnings
import zlib
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from kprep.columns import Array, Column, Shape
from kprep.columns.strings import as_text, object_array
from kprep.kernel.ops import in_xla
from kprep.layers.core import stored
from kprep.layers.core.base import ExactTensor, PreprocessingLayer, register, torch_compile
from kprep.layers.core.encoding import may_be_narrowed
from kprep.onnx.importing.arrays import as_tensor, dtype_of
from kprep.onnx.importing.feeds import by_name, fitted_shape, fitted_values, not_dense
from kprep.onnx.importing.files import make_self_contained, read_model
from kprep.onnx.importing.operators import check_supported
from kprep.onnx.importing.program import Program
from kprep.onnx.importing.tensors import NARROW_DTYPES, check_bytes, dtype_name
from kprep.shims import from_column, to_column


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
    """Runs an ONNX graph. See `kprep.onnx.load`.

    It takes a dict or a table by input name, or the bare value of an only input. It gives a
    dict by output name, or the bare tensor of an only output.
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
        self._reads = dtype_name(dtypes[0]) if dtypes else "float32"
        # The inputs that are fed by a model's 64-bit Input, until narrowing is reported.
        self._wide_inputs: frozenset[tuple[str, str]] = frozenset()
        self.supports_jit = False
        self.built = True

    @property
    def input_names(self) -> list[str]:
        return list(self._program.inputs)

    @property
    def output_names(self) -> list[str]:
        return list(self._program.outputs)

    def call(self, inputs: Any) -> Any:
        if torch_compile is not None and torch_compile.is_compiling():
            return torch_compile.call_outside_graph(self._call_known, inputs)
        return self._call_known(inputs)

    def _call_known(self, inputs: Any) -> Any:
        named = by_name(inputs, self._program, self.owner)
        if torch_compile is not None and any(map(torch_compile.is_traced, named.values())):
            raise TypeError(f"{self.owner} cannot be traced by torch. Call it on real values.")
        self._report_narrowing(named)
        columns = self._run(named)
        return _bare({name: self._deliver(column) for name, column in columns.items()})

    def _on_host(self, inputs: Any) -> Any:
        """A `Column`, or a dict of them, with no backend involved."""
        return _bare(self._run(by_name(inputs, self._program, self.owner)))

    def _features(self, inputs: Any) -> list[Any]:
        return list(by_name(inputs, self._program, self.owner).values())

    def _read(self, x: Any) -> Column:
        return to_column(x, self.owner)

    def _on_columns(self, columns: list[Column]) -> Any:
        is_bare = len(columns) == 1
        return self._on_host(
            columns[0] if is_bare else dict(zip(self.input_names, columns, strict=True))
        )

    def _run(self, named: dict[str, Any]) -> dict[str, Column]:
        if not tf.executing_eagerly() and in_xla():
            raise TypeError(
                f"{self.owner} checks values as it runs, which XLA cannot. Pass "
                "jit_compile=False, or use kprep.Model, which runs it before the compiled step."
            )
        feeds = {
            name: fitted_values(to_column(named[name], self._input_label(name)), port)
            for name, port in self._program.inputs.items()
        }
        outputs = self._program.run(feeds)
        return {name: Column(_as_texts(x), self.owner) for name, x in outputs.items()}

    def _deliver(self, column: Column) -> Any:
        dtype = dtype_of(column.values).name
        if dtype in NARROW_DTYPES and isinstance(column.values, np.ndarray):
            if self._backend == "tensorflow":
                return as_tensor(column.values)
            if self._backend == "torch":
                raise TypeError(f"{self.owner} cannot give {dtype} to torch. End with a Cast.")
        return self._on_default_device(from_column(column, self._backend))

    def _input_label(self, name: str) -> str:
        return f"Input {name!r} of {self.owner}"

    def compute_output_spec(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        named = by_name(inputs, self._program, self.owner)
        for name, x in named.items():
            if not isinstance(x, keras.KerasTensor):
                continue
            wanted = tf.as_dtype(self._program.inputs[name].dtype).name
            if x.sparse or x.ragged:
                raise not_dense(self._input_label(name))
            if (x.dtype == "string") != (wanted == "string"):
                raise TypeError(f"{self._input_label(name)} got {x.dtype}. Pass {wanted}.")
            if x.dtype in ("int64", "float64") and "64" in wanted and type(x) is not ExactTensor:
                self._wide_inputs |= {(name, x.dtype)}
        specs = self._specs({name: self._shape_of_input(x) for name, x in named.items()})
        return _bare(
            {
                name: ExactTensor(tuple(spec.shape), dtype=self._held_dtype(spec.dtype.name))
                for name, spec in specs.items()
            }
        )

    def _shape_of_input(self, x: Any) -> Shape:
        return tuple(x.shape) if isinstance(x, keras.KerasTensor) else self._shape_of(x)

    def compute_output_shape(self, input_shape: Any) -> Any:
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

    def _report_narrowing(self, named: dict[str, Any]) -> None:
        """Says so when Keras may have cut a model's 64-bit input before this layer saw it."""
        cut = sorted(name for name, wide in self._wide_inputs if may_be_narrowed(named[name], wide))
        if not cut:
            return
        message = (
            f"{self.owner} was built on 64-bit inputs {cut}, which Keras cuts to 32 bits on "
            f"{self._backend}. Use kprep.Model, which runs this layer first."
        )
        if self._program.needs_64_bits:
            raise ValueError(f"{message} The graph's own values do not fit 32 bits.")
        self._wide_inputs = frozenset()
        warnings.warn(f"{message} If 32 bits are enough, declare the Input so.", stacklevel=2)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "model": base64.b64encode(self._serialized).decode("ascii"),
            "checksum": zlib.crc32(self._serialized),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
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


def _bare(outputs: dict[str, Any]) -> Any:
    return next(iter(outputs.values())) if len(outputs) == 1 else outputs


def _as_texts(x: Array) -> Array:
    if not isinstance(x, np.ndarray) or x.dtype.kind != "O":
        return x
    return object_array(list(map(as_text, x.ravel().tolist()))).reshape(x.shape)
