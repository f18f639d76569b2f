"""The base of the layers that give numbers."""

import math
from collections.abc import Sequence

import keras
import numpy as np

from kprep.columns import Array, Column, Shape
from kprep.columns.numbers import is_float
from kprep.kernel.layout import encoded_shape, is_single_column
from kprep.kernel.ops import NUMPY, from_engine, numpy_dtype, ops_for
from kprep.layers.core.rules import RuleLayer
from kprep.layers.core.tensors import BACKEND, ExactTensor, Symbolic
from kprep.plan import Reads
from kprep.settings import limits


class NumberLayer(RuleLayer):
    """A layer that gives floats. It declares `reads` and a `rule`, and perhaps a `width`.

    Numbers reach the rule as float64, with NaN for a missing one, and the rule decides what that
    gives. A missing value of any other kind gives NaN. No gradient passes through the layer.

    Attributes:
        width: If set, the rule gives so many numbers for each value, on a new last axis. In the
            output that takes the place of a last axis of size 1.
    """

    reads = Reads("numbers")
    width: int | None = None

    def rule_on_columns(self, *columns: Column) -> Column:
        column = columns[0]
        ops, has_numbers = ops_for(column.values), self.reads.kind == "numbers"
        values = [as_floats(x, "float64") if has_numbers else x.values for x in columns]
        if self.width is not None:
            values[0] = self._within_limit(values[0], self.width, column.owner)
        result = self.rule(ops, *values, **self.learned_for(column.values))
        result = ops.cast(result, np.float64)
        for x in columns:
            if x.missing is not None and not has_numbers:
                marks = x.missing if self.width is None else x.missing[..., None]
                result = ops.where(marks, np.float64("nan"), result)
        if self.width is not None and column.is_dense:
            if is_single_column(column.shape):
                result = result[..., 0, :]
            elif not column.shape:
                result = result[None]
        return column.with_values(result)

    def _within_limit(self, values: Array, width: int, owner: str) -> Array:
        ops = ops_for(values)
        count = math.prod(ops.shape(values))
        most = limits.dense_bytes // numpy_dtype(self.output_dtype).itemsize // max(width, 1)
        message = (
            f"{owner} would make {{}} rows of {width:,} numbers, more than the "
            f"{limits.dense_bytes:,} bytes of kprep.limits.dense_bytes. Use smaller batches, or "
            "raise that limit."
        )
        return ops.raise_if_too_large(count > most, count, message, then=values)

    def as_output(self, result: Column) -> Column:
        if result.is_sparse:
            raise sparse_refusal(result.owner)
        ops, dtype = ops_for(result.values), numpy_dtype(self.output_dtype)
        if ops is not NUMPY:
            return from_engine(result.with_values(ops.cast(result.values, dtype)))
        values = np.asarray(result.values)
        if values.dtype != dtype:
            with np.errstate(over="ignore"):
                values = values.astype(dtype)
        return result.with_values(values)

    @property
    def output_dtype(self) -> str:
        dtype = self.dtype_policy.compute_dtype
        return BACKEND.held_dtype(dtype if "float" in dtype else keras.config.floatx())

    def output_shape_for(self, shapes: Sequence[Shape]) -> Shape:
        return encoded_shape(shapes[0], "int" if self.width is None else "one_hot", self.width)

    def output_spec_for(self, inputs: list[Symbolic]) -> Symbolic:
        shape = self.output_shape_for([x.shape for x in inputs])
        return ExactTensor(shape, self.output_dtype, ragged=inputs[0].ragged)


def as_floats(column: Column, dtype: str) -> Array:
    """A column's numbers, with NaN for the missing ones."""
    ops = ops_for(column.values)
    floats = ops.cast(column.values, dtype)
    if column.missing is None or is_float(ops.dtype(column.values)):
        return floats
    return ops.where(column.missing, numpy_dtype(dtype).type("nan"), floats)


def sparse_refusal(owner: str) -> TypeError:
    return TypeError(f"{owner} got a sparse tensor, whose gaps it would fill. Make it dense.")
