"""The base of the layers that hold a trainable table, and how its rows are read and pooled."""

import functools
from types import ModuleType
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from kprep.columns import Shape
from kprep.kernel.arguments import checked_size
from kprep.kernel.ops import numpy_dtype
from kprep.layers.core.base import PreprocessingLayer
from kprep.layers.core.row_reads import take_rows
from kprep.layers.core.tensors import BACKEND, call_with_tensors
from kprep.plan import Opaque, Reads, Value
from kprep.shims import Tensor

COMBINERS = ("sum", "mean", "sqrtn")
# Ids reach a table as int32, the widest that every backend holds.
MOST_ROWS = 2**31 - 1


def read_rows(table: keras.Variable, ids: Tensor) -> Tensor:
    """The row of each id, or zeros for a negative one. Training follows no other read."""
    return _without_padding(keras.ops, take_rows(table, keras.ops.maximum(ids, 0)), ids)


def _without_padding(xp: ModuleType, rows: Tensor, ids: Tensor) -> Tensor:
    return xp.where(xp.expand_dims(ids >= 0, -1), rows, xp.zeros_like(rows))


def pooled(xp: ModuleType, rows: Tensor, ids: Tensor, weights: Tensor, combiner: str) -> Tensor:
    """The rows of each list as one vector. `xp` is `keras.ops` or NumPy."""
    if weights is None and combiner == "sum":
        return xp.sum(rows, axis=-2)
    dtype = keras.backend.standardize_dtype(rows.dtype)
    amounts = xp.ones_like(ids, dtype=dtype) if weights is None else weights
    amounts = xp.expand_dims(xp.where(ids >= 0, amounts, xp.zeros_like(amounts)), -1)
    total = xp.sum(rows if weights is None else rows * amounts, axis=-2)
    if combiner == "sum":
        return total
    divisor = xp.sum(amounts if combiner == "mean" else amounts * amounts, axis=-2)
    # Replaced ahead of the division and the root, or the gradient would still be NaN.
    is_zero = xp.equal(divisor, 0)
    divisor = xp.where(is_zero, xp.ones_like(divisor), divisor)
    total = total / (divisor if combiner == "mean" else xp.sqrt(divisor))
    return xp.where(is_zero, xp.zeros_like(total), total)


class Table(PreprocessingLayer):
    """A layer with a row of weights for each id. In a `kprep.Model` it is always in the core.

    Attributes:
        embeddings: The variable, of shape `(input_dim, output_dim)`.
    """

    reads = Reads("integers", shape=(None,))
    embeddings: keras.Variable

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.plan = Opaque(self, functools.partial(call_with_tensors, self), is_ours=False)

    def make_rows(self, input_dim: object, output_dim: object, **options: Any) -> None:
        """Makes the variable. `options` are those of `add_weight`."""
        self.input_dim = checked_size(self.owner, "input_dim", input_dim)
        self.output_dim = checked_size(self.owner, "output_dim", output_dim)
        if self.input_dim > MOST_ROWS:
            raise ValueError(
                f"{self.owner} would have {self.input_dim:,} rows, and a table holds at most "
                f"{MOST_ROWS:,}. Hash the ids into fewer bins."
            )
        shape = (self.input_dim, self.output_dim)
        # Under mixed precision, autocasting would copy the whole table at every step.
        self.embeddings = self.add_weight(
            shape=shape, dtype=self.dtype, autocast=False, name="embeddings", **options
        )
        self.built = True

    @property
    def output_dtype(self) -> str:
        return BACKEND.held_dtype(str(self.dtype_policy.compute_dtype))

    def combined(
        self, xp: ModuleType, rows: Tensor, ids: Tensor, weights: Tensor, combiner: str | None
    ) -> Tensor:
        """The output, from the rows of `ids`."""
        return rows if combiner is None else pooled(xp, rows, ids, weights, combiner)

    def vectors(self, ids: Tensor, weights: Tensor, combiner: str | None) -> Tensor:
        """The output for dense ids that are in range or -1."""
        if not BACKEND.is_compiling():
            given = [ids] if weights is None else [ids, weights]
            if isinstance(ids, np.ndarray):
                # In a loader's forked worker, where the backend would hang.
                return self._in_numpy(combiner, *given)
            if not BACKEND.weights_are_tf and tf.is_symbolic_tensor(ids):
                # tf.data cannot read another backend's variable, and a copy would go stale.
                function = functools.partial(self._in_numpy, combiner)
                result = tf.numpy_function(function, given, self.output_dtype)
                return tf.ensure_shape(result, self.shape_for(tuple(ids.shape), combiner))
        rows = read_rows(self.embeddings, ids)
        # Sums in 16 bits stall at 256 or 2,048.
        dtype = BACKEND.held_dtype("float64") if self.dtype == "float64" else "float32"
        weights = None if weights is None else keras.ops.cast(weights, dtype)
        result = self.combined(keras.ops, keras.ops.cast(rows, dtype), ids, weights, combiner)
        return keras.ops.cast(result, self.output_dtype)

    def _in_numpy(self, combiner: str | None, ids: np.ndarray, weights: Tensor = None) -> Tensor:
        rows = _without_padding(np, self.embeddings.numpy()[np.maximum(ids, 0)], ids)
        rows = rows if rows.itemsize > 2 else rows.astype(np.float32)
        result = self.combined(np, rows, ids, weights, combiner)
        return result.astype(numpy_dtype(self.output_dtype))

    def shape_for(self, ids_shape: Shape, combiner: str | None) -> Shape:
        return (*(ids_shape if combiner is None else ids_shape[:-1]), self.output_dim)

    def shape_to_build(self, inputs: Value) -> None:
        return None
