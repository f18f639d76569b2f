"""Fits what a caller passes to the inputs that a graph declares."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from kprep.columns import Array, CodedStrings, Column, Shape, as_table
from kprep.columns.layout import missing_of
from kprep.columns.strings import as_bytes, object_array
from kprep.data.convert import typed_column
from kprep.kernel.ops import ops_for
from kprep.onnx.importing.missing import EMPTY_OR_MISSING, MISSING, marked
from kprep.onnx.importing.program import Port, Program
from kprep.shims.numpy import known_values


def by_name(inputs: object, program: Program, owner: str) -> dict[str, Any]:
    """One value for each of the graph's inputs, in their order."""
    names = list(program.inputs)
    named = inputs if isinstance(inputs, Mapping) else as_table(inputs)
    if named is None:
        if len(names) != 1:
            raise TypeError(
                f"{owner} got {type(inputs).__name__}. Pass a dict or a table with {names}."
            )
        return {names[0]: inputs}
    if absent := [name for name in names if name not in named]:
        hint = f", as in {{{names[0]!r}: table}}" if len(names) == 1 else ""
        raise ValueError(
            f"{owner} needs the inputs {absent}, but got {list(named)}. Pass each under its "
            f"name{hint}."
        )
    if fixed := [name for name in program.fixed_inputs if name in named]:
        raise ValueError(f"{owner} got {fixed}, which its graph holds as constants. Drop them.")
    return {name: named[name] for name in names}


def fitted_shape(shape: Shape, port: Port, owner: str) -> Shape:
    """`shape` as the graph takes it. A column may gain or lose a last axis of size 1."""
    wanted, fitted = port.shape, shape
    if wanted is None:
        return shape
    if (len(shape), len(wanted)) == (1, 2) and wanted[1] == 1:
        fitted = (*shape, 1)
    elif (len(shape), len(wanted)) == (2, 1) and shape[1] == 1:
        fitted = shape[:1]
    if not tf.TensorShape(fitted).is_compatible_with(wanted):
        raise ValueError(f"{owner} got shape {shape}. Pass shape {wanted}.")
    return tuple(tf.TensorShape(fitted).merge_with(wanted))


def fitted_values(column: Column, port: Port) -> Array:
    """The values in the declared dtype and shape, with strings as bytes."""
    if not column.is_dense:
        raise not_dense(column.owner)
    shape = fitted_shape(column.shape, port, column.owner)
    dtype, is_traced = tf.as_dtype(port.dtype), tf.is_symbolic_tensor(column.values)
    values = _traced(column, dtype) if is_traced else _known(typed_column(column, dtype).values)
    if dtype == tf.string and not is_traced:
        values = _with_markers(values, column)
    if len(shape) != len(values.shape):
        values = ops_for(values).reshape(values, [-1, 1][: len(shape)])
    return tf.ensure_shape(values, shape) if is_traced else values


def not_dense(owner: str) -> TypeError:
    return TypeError(f"{owner} got ragged or sparse values, which ONNX lacks. Make them dense.")


def _traced(column: Column, dtype: tf.DType) -> tf.Tensor:
    values = column.values if column.values.dtype == dtype else typed_column(column, dtype).values
    if column.missing is None or dtype == tf.string:
        return values
    if dtype.is_floating:
        return tf.where(column.missing, tf.constant(np.nan, dtype), values)
    message = f"{column.owner} got a missing value, which {dtype.name} cannot hold. Fill it.{{}}"
    return ops_for(values).raise_if(column.missing, tf.fill(tf.shape(values), ""), message, values)


def _known(values: Array) -> np.ndarray:
    if isinstance(values, CodedStrings):
        return np.asarray(values.map(_encoded), object)
    array = known_values(values)
    if array.dtype.kind == "O":
        return _encoded(array.ravel()).reshape(array.shape)
    # The shims copy what is read-only, so an output never shares the caller's memory.
    view = array.view()
    view.flags.writeable = False
    return view


def _with_markers(strings: np.ndarray, column: Column) -> np.ndarray:
    missing = missing_of(column) if column.is_in_numpy else None
    if missing is not None:
        return marked(strings, missing, MISSING)
    # Strings that have been in a tf tensor are bytes.
    values = column.values
    was_tensor = not column.is_in_numpy or (
        isinstance(values, np.ndarray) and values.size and isinstance(values.flat[0], bytes)
    )
    return marked(strings, strings == b"", EMPTY_OR_MISSING) if was_tensor else strings


def _encoded(strings: np.ndarray) -> np.ndarray:
    return object_array(list(map(as_bytes, strings.tolist())))
