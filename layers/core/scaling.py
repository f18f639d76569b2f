"""The base of the layers that map numbers to numbers, and keep their gradient."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from kprep.columns import Array, Column, Shape
from kprep.columns.layout import map_rows
from kprep.kernel.ops import Ops, dtype_name, ops_for
from kprep.kernel.scale import as_vectors, working_dtype
from kprep.layers.core.base import follows_plan
from kprep.layers.core.numbers import NumberLayer, as_floats, sparse_refusal
from kprep.layers.core.tensors import BACKEND, ExactTensor, Symbolic, deliver
from kprep.plan import ON_COLUMNS, Reads, Value
from kprep.process import in_worker
from kprep.shims import Tensor


class KerasOps(Ops):
    """The few operations that scaling needs, on the backend's own tensors."""

    def __init__(self) -> None:
        for name in ("where", "isnan", "zeros_like", "cast", "reshape", "sqrt"):
            setattr(self, name, BACKEND.exact_ops.get(name, getattr(keras.ops, name)))

    def constant(self, values: np.ndarray, dtype: str, like: Array) -> Array:
        return BACKEND.constant(values, dtype, like)


KERAS = KerasOps()


class ScalingLayer(NumberLayer):
    """Runs on the backend's own tensors with its own ops, and on anything else in the kernel.

    It computes in float32 or float64, whatever the dtype policy, and casts only the result.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.supports_masking = True
        self.reads = Reads("numbers", "float64" if self.dtype == "float64" else "float32")

    def scaled(self, ops: Ops, x: Array, dtype: str, shape: Shape, low_bits: Array = None) -> Array:
        """The result for `x`, which is in `dtype`, and the last axes of an input of `shape`.

        Args:
            low_bits: What must be added to `x` to make the input, where `dtype` cannot hold that.
        """
        raise NotImplementedError

    def factor_shape(self, shape: Shape) -> Sequence[int]:
        """The shape in which the layer's factors broadcast against input of `shape`."""
        raise NotImplementedError

    def rule_on_columns(self, *columns: Column) -> Column:
        (column,) = columns
        if column.is_sparse:
            raise sparse_refusal(column.owner)
        if not self.built:
            self.build(column.shape)
        # Factors may differ by row, and then each row must stay in its place.
        may_skip_rows = column.missing is not None and column.is_in_numpy and len(column.shape) == 2
        if may_skip_rows and math.prod(self.factor_shape(column.shape)[:-1]) == 1:
            return map_rows(lambda rows: self.as_output(self._scaled_column(rows)), column)
        return self._scaled_column(column)

    def _scaled_column(self, column: Column) -> Column:
        ops = ops_for(column.values)
        dtype = working_dtype(dtype_name(ops.dtype(column.values)), self.dtype)
        x = as_floats(column, dtype)
        if not column.splits:
            return column.with_values(self.scaled(ops, x, dtype, column.shape))
        rows = as_vectors(column.with_values(x), self.factor_shape(column.shape))
        scaled = self.scaled(ops, rows, dtype, column.shape)
        return column.with_values(ops.reshape(scaled, ops.shape(x)))

    def output_shape_for(self, shapes: Sequence[Shape]) -> Shape:
        return tuple(shapes[0])

    def compute_output_spec(self, inputs: Symbolic, *args: object, **kwargs: object) -> Symbolic:
        return ExactTensor(inputs.shape, self.output_dtype, ragged=inputs.ragged)

    @follows_plan
    def call(self, inputs: Value) -> Tensor:  # type: ignore[override]
        # A worker cannot reach an accelerator, where weights may be.
        is_for_numpy = not BACKEND.tracks_gradient(inputs) and in_worker()
        if isinstance(inputs, keras.Variable) or (BACKEND.is_dense(inputs) and not is_for_numpy):
            return self.on_tensor(inputs.value if isinstance(inputs, keras.Variable) else inputs)
        return deliver(self.plan.run(inputs, ON_COLUMNS))

    def on_tensor(self, x: Tensor) -> Tensor:
        given = keras.backend.standardize_dtype(x.dtype)
        dtype = working_dtype(given, self.dtype) if BACKEND.has_float64(x) else "float32"
        low_bits = None
        if dtype == "float32" and given in ("int32", "uint32"):
            # jax and Apple's GPUs have no float64 to hold them, but float32 holds the top 24 bits.
            low_bits = x % 256
            x, low_bits = x - low_bits, keras.ops.cast(low_bits, dtype)
        elif dtype == "float32" and given == "int64":
            rounded = keras.ops.cast(x, dtype)
            x, low_bits = rounded, keras.ops.cast(x - keras.ops.cast(rounded, given), dtype)
        scaled = self.scaled(KERAS, keras.ops.cast(x, dtype), dtype, tuple(x.shape), low_bits)
        return keras.ops.cast(scaled, self.output_dtype)


def split_rounded(values: np.ndarray, dtype: str) -> list[np.ndarray]:
    """`values` rounded to `dtype`, and what that took from them."""
    rounded = values.astype(dtype)
    return [rounded, (values - rounded).astype(dtype)]
