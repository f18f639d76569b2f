"""The base of the layers that give numbers."""

import math
from collections.abc import Sequence

import keras
import numpy as np

from kprep.columns import Array, Column, Shape
from kprep.columns.numbers import is_float
from kprep.kernel.declared import with_same_rows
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
        values = values_for_rule(self.reads, columns)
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


def values_for_rule(reads: Reads, columns: Sequence[Column]) -> list[Array]:
    """Each column's values, in one dtype for each kind, so that all engines compute alike."""
    if len(columns) > 1:
        columns = _lined_up(columns)
    if reads.kind == "numbers":
        return [as_floats(column, "float64") for column in columns]
    if reads.kind in ("integers", "times"):
        return list(map(_as_int64, columns))
    return [column.values for column in columns]


def _lined_up(columns: Sequence[Column]) -> list[Column]:
    """Refuses inputs that would broadcast, and so pair one row's value with another's."""
    owner, shapes = columns[0].owner, [column.shape for column in columns]
    are_alike = len(set(map(len, shapes))) == 1 and all(
        len(set(sizes) - {None}) <= 1 for sizes in zip(*shapes, strict=True)
    )
    if not (are_alike and all(column.is_dense for column in columns)):
        raise ValueError(f"{owner} got inputs of shapes {shapes}. Give them one dense shape.")
    return with_same_rows(columns, owner) if shapes[0] else list(columns)


def _as_int64(column: Column) -> Array:
    ops = ops_for(column.values)
    values = ops.cast(column.values, np.int64)
    if ops.dtype(column.values) != np.uint64:
        return values
    message = f"{column.owner} got {{}}, which is past int64. Pass smaller integers."
    return ops.raise_if(values < 0, column.values, message, then=values)


def as_floats(column: Column, dtype: str) -> Array:
    """A column's numbers, with NaN for the missing ones."""
    ops = ops_for(column.values)
    floats = ops.cast(column.values, dtype)
    if column.missing is None or is_float(ops.dtype(column.values)):
        return floats
    return ops.where(column.missing, numpy_dtype(dtype).type("nan"), floats)


def sparse_refusal(owner: str) -> TypeError:
    return TypeError(f"{owner} got a sparse tensor, whose gaps it would fill. Make it dense.")
