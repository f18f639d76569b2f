"""Keras's own layers that only move values, run on columns so that ids and strings stay whole."""

from typing import Any

import keras
import tensorflow as tf

from kprep.columns import Column, Shape
from kprep.columns.layout import cells_in_row
from kprep.columns.numbers import exact_floats
from kprep.kernel.ops import NumpyOps, ops_for
from kprep.model.recording import LayerCall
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


def move(operation: Any, inputs: Any, shape: Shape) -> Column:
    if isinstance(operation, keras.layers.Identity):
        return inputs
    label = f"{type(operation).__name__} {operation.name!r}"
    columns = [_plain(x, label) for x in (inputs if isinstance(inputs, list | tuple) else [inputs])]
    ops = ops_for(columns[0].values)
    if isinstance(operation, keras.layers.Concatenate):
        return _joined(columns, operation.axis, ops, label)
    (column,) = columns
    first = ops.shape(column.values)[0] if None in shape[1:] else -1
    sizes = [first, *(-1 if size is None else size for size in shape[1:])]
    missing = None if column.missing is None else ops.reshape(column.missing, sizes)
    return Column(ops.reshape(column.values, sizes), column.owner, missing)


def _plain(column: Column, label: str) -> Column:
    if not column.is_dense:
        raise ValueError(
            f"{label} got lists of unequal length or a sparse tensor. Give it dense input."
        )
    is_traced = tf.is_symbolic_tensor(column.values)
    return column if is_traced else column.with_values(known_values(column.values), column.missing)


def _joined(columns: list[Column], axis: int, ops: Any, label: str) -> Column:
    values = [column.values for column in columns]
    if ops is NumpyOps:
        kinds = {x.dtype.kind for x in values}
        if "O" in kinds and len(kinds) > 1:
            raise TypeError(f"{label} got strings beside numbers. Join only one kind.")
        if "f" in kinds or kinds >= {"i", "u"}:
            values = [exact_floats(x, label) if x.dtype.kind in "iu" else x for x in values]
    missing = None
    if any(column.missing is not None for column in columns):
        marks = [
            ops.zeros_like(c.values, bool) if c.missing is None else c.missing for c in columns
        ]
        missing = ops.concat(marks, axis)
    return Column(ops.concat(values, axis), label, missing)
