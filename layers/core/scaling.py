"""The base of the layers that map numbers to numbers, and keep their gradient."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from kprep.columns import Array, Column, Shape
from kprep.columns.layout import dense_if_even, map_rows
from kprep.kernel.ops import NumpyOps, dtype_name, numpy_dtype, ops_for
from kprep.kernel.scale import as_numbers, as_vectors, working_dtype
from kprep.layers.core.base import ExactTensor, PreprocessingLayer, torch_compile
from kprep.process import in_worker
from kprep.shims import framework_of, from_column, shim


class KerasOps:
    """The operations that scaling needs, on the backend's own tensors."""

    where: Any = staticmethod(keras.ops.where)
    isnan = staticmethod(keras.ops.isnan)
    zeros_like: Any = staticmethod(keras.ops.zeros_like)
    cast = staticmethod(keras.ops.cast)
    reshape: Any = staticmethod(keras.ops.reshape)
    if torch_compile is not None:
        # There Keras's own would cut float64 to 32 bits.
        where = staticmethod(lambda marks, chosen, other: chosen.where(marks, other))
        zeros_like = staticmethod(lambda x: x.new_zeros(x.shape))
        reshape = staticmethod(lambda x, shape: x.reshape(shape))


class ScalingLayer(PreprocessingLayer):
    """Runs on the backend's own tensors with its own ops, and on anything else in the kernel.

    It computes in float32 or float64, whatever the dtype policy, and casts only the result.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.supports_masking = True
        self._reads = "float64" if self.dtype == "float64" else "float32"

    def _scaled(
        self, ops: Any, x: Array, dtype: str, shape: Shape, low_bits: Array = None
    ) -> Array:
        """The result for `x`, which is in `dtype`, and the last axes of an input of `shape`.

        Args:
            low_bits: What must be added to `x` to make the input, where `dtype` cannot hold that.
        """
        raise NotImplementedError

    def _factor_shape(self, shape: Shape) -> Sequence[int]:
        """The shape in which the layer's factors broadcast against input of `shape`."""
        raise NotImplementedError

    def _takes_vectors(self) -> bool:
        """Whether lists of one length are a matrix, as the factors may differ along them."""
        raise NotImplementedError

    def _checked(self, column: Column) -> Column:
        return column

    @property
    def _output_dtype(self) -> str:
        dtype = self.dtype_policy.compute_dtype
        return self._held_dtype(dtype if "float" in dtype else keras.config.floatx())

    def compute_output_shape(self, input_shape: Any) -> Shape:
        return tuple(input_shape)

    def compute_output_spec(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        return ExactTensor(inputs.shape, self._output_dtype, ragged=inputs.ragged)

    def call(self, inputs: Any) -> Any:
        if self._is_native(inputs):
            return self._on_tensor(inputs)
        output = from_column(self._on_columns([self._read(inputs)]), self._backend)
        return self._on_default_device(output)

    def _is_native(self, x: Any) -> bool:
        if isinstance(x, keras.Variable):
            return True
        if self._backend == "tensorflow":
            return (
                isinstance(x, tf.Tensor | tf.Variable) and x.dtype != tf.string and not in_worker()
            )
        if self._backend == "torch":
            return bool(torch_compile.is_dense(x))
        return framework_of(x) == "jax" and shim("jax").is_dense(x) and not in_worker()

    def _on_tensor(self, x: Any) -> Any:
        given = keras.backend.standardize_dtype(x.dtype)
        dtype = self._held_dtype(working_dtype(given, self.dtype))
        low_bits = None
        if dtype == "float32" and given in ("int32", "uint32"):
            # jax has no float64 to hold them, but float32 holds their top 24 bits.
            low_bits = x % 256
            x, low_bits = x - low_bits, keras.ops.cast(low_bits, dtype)
        scaled = self._scaled(KerasOps, keras.ops.cast(x, dtype), dtype, tuple(x.shape), low_bits)
        return keras.ops.cast(scaled, self._output_dtype)

    def _on_columns(self, columns: list[Column]) -> Column:
        column = columns[0].owned_by(self.owner)
        if column.splits and self._takes_vectors():
            # Arrow holds vectors as lists.
            column = dense_if_even(column)
        # Factors may differ by row, and then each row must stay in its place.
        is_by_row = self.built and column.missing is not None and len(column.shape) == 2
        if is_by_row and math.prod(self._factor_shape(column.shape)[:-1]) == 1:
            return map_rows(self._on_column, column)
        return self._on_column(column)

    def _on_column(self, column: Column) -> Column:
        column = self._checked(as_numbers(column))
        if column.is_sparse:
            raise TypeError(
                f"{self.owner} got a sparse tensor, whose gaps it would fill. Make it dense."
            )
        if not self.built:
            self.build(column.shape)
        ops = ops_for(column.values)
        given = ops.dtype(column.values)
        dtype = working_dtype(dtype_name(given), self.dtype)
        x = ops.cast(column.values, dtype)
        if column.missing is not None and given.kind in "biu":
            x = ops.where(column.missing, numpy_dtype(dtype).type("nan"), x)
        if column.splits:
            rows = as_vectors(column.with_values(x), self._factor_shape(column.shape))
            scaled = ops.reshape(self._scaled(ops, rows, dtype, column.shape), ops.shape(x))
        else:
            scaled = self._scaled(ops, x, dtype, column.shape)
        if ops is not NumpyOps:
            return column.with_values(tf.cast(scaled, self._output_dtype))
        scaled, wanted = np.asarray(scaled), numpy_dtype(self._output_dtype)
        if scaled.dtype != wanted:
            with np.errstate(over="ignore"):
                scaled = scaled.astype(wanted)
        return column.with_values(scaled)


def constant(ops: Any, values: np.ndarray, dtype: str, beside: Array) -> Array:
    """Known `values` in `dtype`, in the form that `ops` computes with."""
    if ops is not KerasOps:
        return np.asarray(values, dtype)
    if torch_compile is not None:
        return torch_compile.constant(values, dtype, beside)
    return keras.ops.convert_to_tensor(values, dtype)


def split_rounded(values: np.ndarray, dtype: str) -> list[np.ndarray]:
    """`values` rounded to `dtype`, and what that took from them."""
    rounded = values.astype(dtype)
    return [rounded, (values - rounded).astype(dtype)]
