"""The base of the layers that turn values into ids, and ids into vectors."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from kprep.columns import Column, Shape, cast_exact
from kprep.kernel.arguments import check_choice, check_sparse
from kprep.kernel.encode import encode_ids
from kprep.kernel.ids import REDUCING_MODES
from kprep.kernel.layout import encoded_shape
from kprep.kernel.ops import numpy_dtype
from kprep.kernel.traced_state import tracing_for_jax
from kprep.layers.core.base import ExactTensor, PreprocessingLayer, has_device, torch_compile
from kprep.process import in_worker
from kprep.shims import framework_of, from_column, shim

_MODE_ALIASES = {"binary": "multi_hot", "tf-idf": "tf_idf"}


class EncodingLayer(PreprocessingLayer):
    """Decides where a call runs: on known values, in a tf graph, or inside a compiled step.

    A subclass gives `_ids`, one kernel call, and `_depth`, the number of ids there are.
    """

    _output_modes: tuple[str, ...] = ("int", "one_hot", "multi_hot", "count")
    _reads = "int64"

    def __init__(self, output_mode: str, sparse: bool, **kwargs: Any) -> None:
        output_mode = _MODE_ALIASES.get(str(output_mode), output_mode)
        super().__init__(**kwargs)
        check_choice(self.owner, "output_mode", output_mode, self._output_modes)
        check_sparse(self.owner, sparse, output_mode)
        self.output_mode = output_mode
        self.sparse = bool(sparse)
        # The 64-bit dtype of the model input that feeds this layer, until narrowing is reported.
        self._wide_input: str | None = None
        if torch_compile is not None:
            self._torch_key = torch_compile.register(self._run_known)
        # Keras multiplies a SparseTensor with ops that XLA lacks.
        self.supports_jit = not (self.sparse and self._backend == "tensorflow")

    @property
    def _depth(self) -> int:
        raise NotImplementedError

    def _ids(self, *columns: Column) -> Column:
        """Ids in `[0, depth)`, or `DROPPED`."""
        raise NotImplementedError

    def _ids_shape(self, shapes: Sequence[Shape]) -> Shape:
        return shapes[0]

    def _idf_weights(self, ids: Column) -> Any:
        return None

    def _needs_64_bits(self) -> bool:
        """Whether the layer's own state shows that inputs do not fit 32 bits."""
        return False

    def _largest_output(self) -> int:
        return self._depth - 1

    @property
    def _vector_is_row(self) -> bool:
        return self.output_mode in REDUCING_MODES

    @property
    def _output_dtype(self) -> str:
        dtype = self.dtype
        if self.output_mode != "int":
            return self._held_dtype(dtype)
        return "int64" if "float" in dtype else dtype

    def compute_output_shape(self, input_shape: Any) -> Shape:
        return self._output_shape([tuple(shape) for shape in self._features(input_shape)])

    def _output_shape(self, shapes: Sequence[Shape]) -> Shape:
        depth = None if self.output_mode == "int" else self._depth
        return encoded_shape(self._ids_shape(shapes), self.output_mode, depth)

    def compute_output_spec(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        features = self._features(inputs)
        for x in features:
            if x.dtype == "string" or x.ragged or (x.sparse and self._backend == "tensorflow"):
                self.supports_jit = False
            if x.dtype in ("int64", "float64") and not isinstance(x, ExactTensor):
                self._wide_input = x.dtype
        shape = self._output_shape([x.shape for x in features])
        sparse = self.sparse or (self.output_mode == "int" and any(x.sparse for x in features))
        inner = shape[1:] if self.output_mode == "int" else shape[1:-1]
        ragged = not sparse and None in inner and any(x.ragged for x in features)
        dtype = self._held_dtype(self._output_dtype)
        return ExactTensor(shape, dtype=dtype, sparse=sparse, ragged=ragged)

    def call(self, inputs: Any) -> Any:
        return self._run(self._features(inputs))

    def _run(self, features: list[Any]) -> Any:
        if torch_compile is not None and torch_compile.is_tracing(features):
            return self._run_in_torch(features)
        for x in features:
            if is_jax_tracer(x):
                return self._run_in_jax(features, self._on_columns, self.output_mode, self.sparse)
        return self._run_known(features)

    def _run_in_torch(self, features: list[Any]) -> Any:
        is_strings = self._output_dtype == "string"
        if self.sparse or is_strings or not all(map(torch_compile.is_dense, features)):
            return torch_compile.call_outside_graph(self._run_known, features)
        shape = self._output_shape([tuple(x.shape) for x in features])
        return torch_compile.call(self._torch_key, features, shape, self._output_dtype)

    def _run_known(self, features: list[Any]) -> Any:
        """Runs on known values, or on the tensors of a tf graph."""
        if self._wide_input is not None:
            self._report_narrowing(features)
        return self._deliver(self._ids(*map(self._read, features)))

    def _deliver(self, ids: Column, count_weights: Any = None) -> Any:
        """Encodes ids as the backend's tensor."""
        is_known = isinstance(ids.values, np.ndarray)
        if is_known and self.output_mode == "int":
            if not (ids.splits or ids.is_strings) and self._ids_dtype == "int32":
                return from_column(ids.with_values(np.asarray(ids.values, np.int32)), "jax")
        elif is_known and not self.sparse and has_device(self._backend) and self._is_dense(ids):
            # Only the lit cells cross to the accelerator, where they are expanded.
            cells = self._encode(ids, True, count_weights)
            device = [keras.ops.zeros(()).device] if self._backend == "torch" else []
            return shim(self._backend).densify(cells, *device)
        output = from_column(self._encode(ids, self.sparse, count_weights), self._backend)
        return self._on_default_device(output)

    def _is_dense(self, ids: Column) -> bool:
        """Whether the vectors for `ids` have no ragged axis."""
        return ids.is_dense or (len(ids.shape) == 2 and self.output_mode != "one_hot")

    @property
    def _ids_dtype(self) -> str:
        """int32 where ids go to jax so and are sure to fit, else int64."""
        is_narrow = self._backend == "jax" and not shim("jax").holds_64_bits() and not in_worker()
        return "int32" if is_narrow and self._largest_output() < 2**31 else "int64"

    def _on_columns(self, columns: list[Column]) -> Column:
        ids = self._ids(*(column.owned_by(self.owner) for column in columns))
        return self._encode(ids, self.sparse)

    def _encode(self, ids: Column, sparse: bool, count_weights: Any = None) -> Column:
        dtype = numpy_dtype(self._output_dtype)
        if self.output_mode == "int":
            if isinstance(ids.values, tf.Tensor) and dtype != np.int64:
                cast_exact(np.array([self._largest_output()]), dtype, self.owner)
            return encode_ids(ids, "int", 0, dtype)
        idf_weights = self._idf_weights(ids)
        return encode_ids(
            ids, self.output_mode, self._depth, dtype, sparse, count_weights, idf_weights
        )

    def _run_in_jax(
        self,
        features: list[Any],
        transform: Callable[[list[Column]], Column],
        output_mode: str,
        sparse: bool,
    ) -> Any:
        from kprep.shims import jax_jit

        if self._wide_input is not None:
            self._report_narrowing(features)
        dtype = self._output_dtype if output_mode == self.output_mode else "int64"
        if "string" in (dtype, self._reads):
            raise TypeError(
                f"{self.owner} works on strings, which jax cannot trace. Call it outside jit."
            )
        is_narrow = dtype == "int64" and not shim("jax").holds_64_bits()
        if is_narrow and output_mode == "int" and self._largest_output() >= 2**31:
            raise shim("jax").too_wide(self.owner, f"results up to {self._largest_output()}")

        def run(columns: list[Column]) -> Column:
            with tracing_for_jax():
                result = transform(columns)
            return result.with_values(tf.cast(result.values, tf.int32)) if is_narrow else result

        kernel = jax_jit.Kernel(
            run,
            self._output_shape if output_mode == self.output_mode else self._ids_shape,
            "int32" if is_narrow else dtype,
            sparse,
            self._vector_is_row,
            self.owner,
        )
        return jax_jit.call(kernel, features)

    def _report_narrowing(self, features: list[Any]) -> None:
        """Says so when Keras may have cut a model's 64-bit input before this layer saw it."""
        wide = self._wide_input
        if wide is None or not any(may_be_narrowed(x, wide) for x in features):
            return
        message = (
            f"{self.owner} was built on {wide} input, which Keras cuts to 32 bits on "
            f"{self._backend}. Use kprep.Model, which runs this layer first, or keep 64 bits with "
            'keras.config.set_x64_mode("explicit_x64") or, on jax, JAX_ENABLE_X64=1.'
        )
        if self._needs_64_bits():
            raise ValueError(f"{message} Its own values do not fit 32 bits.")
        self._wide_input = None
        warnings.warn(f"{message} If 32 bits are enough, declare the Input so.", stacklevel=2)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "output_mode": self.output_mode, "sparse": self.sparse}


def is_jax_tracer(x: Any) -> bool:
    return framework_of(x) == "jax" and bool(shim("jax").is_traced(x))


def may_be_narrowed(x: Any, wide: str) -> bool:
    framework = framework_of(x)
    if framework == "jax":
        return x.dtype.name == wide.replace("64", "32") and not shim("jax").holds_64_bits()
    if framework != "torch" or keras.config.x64_mode() != "off":
        return False
    # On torch a model widens its input again, so only a value past 32 bits shows it is whole.
    values = shim("torch").to_column(x, "").values
    with np.errstate(over="ignore"):
        narrow = values.astype(wide.replace("64", "32"))
    return values.dtype.kind == wide[0] and np.array_equal(narrow, values, equal_nan=True)
