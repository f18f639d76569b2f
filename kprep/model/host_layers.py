"""Keras's own layers that only move values, run on columns so that ids and strings stay whole."""

import math
from typing import cast

import keras
import numpy as np
import tensorflow as tf

from kprep.columns import Column, Shape
from kprep.columns.layout import cells_in_row
from kprep.columns.numbers import exact_floats, is_float
from kprep.kernel.ops import NUMPY, ops_for, to_engine
from kprep.kernel.ops.protocol import Size
from kprep.model.recording import LayerCall
from kprep.plan import Executor, Plan, Value, as_columns
from kprep.shims.numpy import known_values

_RESHAPING = (keras.layers.Reshape, keras.layers.Flatten)
_RESHAPING_OPS = ("Reshape", "Squeeze", "ExpandDims")


def only_moves_values(step: LayerCall) -> bool:
    """Whether `move` can do this step, and each row's values stay in their row."""
    operation = step.operation
    if type(operation) is keras.layers.Identity:
        return True
    if type(operation) is keras.layers.Concatenate:
        return bool(operation.axis % len(step.writes[0].shape))
    is_layer = isinstance(operation, keras.layers.Layer)
    if type(operation) not in _RESHAPING and (
        is_layer or type(operation).__name__ not in _RESHAPING_OPS
    ):
        return False
    before, after = step.reads[0].shape, step.writes[0].shape
    is_transposing = getattr(operation, "data_format", None) == "channels_first"
    keeps_rows = is_layer or (before[:1] == after[:1] and _cells(before) == _cells(after))
    return keeps_rows and not is_transposing and after[1:].count(None) < 2


def _cells(shape: Shape) -> int | None:
    return None if None in shape[1:] else cells_in_row(shape)


class Move(Plan):
    """A step that `only_moves_values`, which gives rows of `shape`."""

    def __init__(self, operation: keras.Operation, shape: Shape) -> None:
        self.layer, self._shape = operation, shape

    def run(self, inputs: Value, executor: Executor) -> Value:
        if isinstance(self.layer, keras.layers.Identity):
            return inputs
        columns = [
            self._dense(x) for x in (inputs if isinstance(inputs, list | tuple) else [inputs])
        ]
        if isinstance(self.layer, keras.layers.Concatenate):
            return _joined(columns, self.layer.axis, self.label)
        (column,) = columns
        ops, row = ops_for(column.values), self._shape[1:]
        sizes: list[Size] = [-1, *row]
        if None in row:
            # Not -1, which an empty batch leaves open.
            rows, *given = ops.shape(column.values)
            rest = math.prod(given) // math.prod(size for size in row if size is not None)
            sizes = [rows, *(rest if size is None else size for size in row)]
        missing = None if column.missing is None else ops.reshape(column.missing, sizes)
        return Column(ops.reshape(column.values, sizes), column.owner, missing)

    def _dense(self, x: Value) -> Column:
        column = cast(Column, as_columns(x))
        if not column.is_dense:
            raise ValueError(
                f"{self.label} got lists of unequal length or a sparse tensor. Give it dense input."
            )
        return known_or_traced(column)


def known_or_traced(column: Column) -> Column:
    """The column in NumPy's arrays, or in those of the graph that is being built."""
    if not tf.executing_eagerly():
        return to_engine(column)
    if not ops_for(column.values).is_eager():
        return column
    return column.with_values(known_values(column.values), column.missing)


def _joined(columns: list[Column], axis: int, label: str) -> Column:
    ops, values = ops_for(columns[0].values), [column.values for column in columns]
    dtypes = list(map(ops.dtype, values))
    kinds = {dtype.kind for dtype in dtypes}
    if "O" in kinds and len(kinds) > 1:
        raise TypeError(f"{label} got strings beside numbers. Join only one kind.")
    if kinds & {"i", "u"} and ("f" in kinds or kinds >= {"i", "u"}):
        values = [exact_floats(x, label) if ops is NUMPY else ops.cast(x, "f8") for x in values]
    elif len(set(dtypes)) > 1:
        values = [ops.cast(x, np.result_type(*dtypes)) for x in values]
    missing = None
    if any(column.missing is not None for column in columns):
        marks = [
            ops.zeros_like(c.values, bool) if c.missing is None else c.missing for c in columns
        ]
        missing = ops.concat(marks, axis)
    joined = Column(ops.concat(values, axis), label, missing)
    has_floats = is_float(ops.dtype(joined.values))
    if missing is None or not has_floats:
        return joined
    return joined.with_values(ops.where(missing, np.nan, joined.values), missing)
