"""Between the Keras backend's tensors and the results of a plan."""

from collections.abc import Sequence
from typing import TypeAlias, cast

import keras
import numpy as np
import tensorflow as tf

from kprep.columns import Column, Shape
from kprep.columns.numbers import exact_floats
from kprep.kernel.encode import Ids
from kprep.kernel.ops import to_engine
from kprep.plan import Value, as_column
from kprep.process import in_torch_loader, in_worker
from kprep.shims import Backend, Tensor, framework_of, from_column, shim, to_column

# Loaded now, as torch.compile cannot trace an import.
BACKEND = shim(keras.backend.backend())
NESTS = (dict, list, tuple)
Symbolic: TypeAlias = keras.KerasTensor


class ExactTensor(keras.KerasTensor):
    """A kprep layer's symbolic output, which Keras's data adapters have not narrowed."""


def is_symbolic(inputs: Value) -> bool:
    if not isinstance(inputs, NESTS):
        return isinstance(inputs, keras.KerasTensor)
    if isinstance(inputs, dict):
        return any(isinstance(x, keras.KerasTensor) for x in inputs.values())
    return bool(inputs) and isinstance(inputs[0], keras.KerasTensor)


def holds_tensors(inputs: Value) -> bool:
    if isinstance(inputs, dict):
        return any(map(holds_tensors, inputs.values()))
    first = inputs[0] if isinstance(inputs, list | tuple) and inputs else inputs
    return bool(keras.ops.is_tensor(first))


def unlinked(x: Symbolic) -> Symbolic:
    """A copy, so that an inner layer that is called on it does not join the caller's graph."""
    return type(x)(x.shape, x.dtype, sparse=x.sparse, ragged=x.ragged)


def shape_of(x: Value, owner: str) -> Shape:
    is_tensor = framework_of(x) or isinstance(x, keras.Variable | keras.KerasTensor)
    if is_tensor and not getattr(x, "is_nested", False):
        return tuple(size if isinstance(size, int) else None for size in cast(Symbolic, x).shape)
    return to_column(x, owner).shape


def tracer_of(inputs: Sequence[Value]) -> Backend | None:
    """The framework that is tracing any of `inputs` for its compiled step."""
    if BACKEND.is_compiling():
        return BACKEND
    for x in inputs:
        framework = framework_of(x)
        if framework is not None and shim(framework).is_traced(x):
            return shim(framework)
    return None


def keeps_64_bits() -> bool:
    """Whether Keras has been told to leave 64-bit input as it is."""
    return keras.config.x64_mode() != "off"


def narrowest_id_dtype(largest: int) -> str:
    """int32 where ids go to the backend so and are sure to fit, else int64."""
    is_narrow = largest < 2**31 and BACKEND.held_dtype("int64") == "int32" and not in_worker()
    return "int32" if is_narrow else "int64"


def deliver(result: Value) -> Tensor:
    """A plan's result as the backend's tensor, or a dict of them."""
    if type(result) is Ids:
        ids, how = result.column, result.encoding
        is_known = type(ids.values) is np.ndarray
        if is_known and how.mode == "int":
            fits = not ids.splits and how.dtype.char in "ilq"
            if fits and narrowest_id_dtype(how.depth - 1) == "int32":
                # This spares a cast to int64, and the check that it can be undone.
                return from_column(ids.with_values(np.asarray(ids.values, np.int32)), BACKEND.name)
        elif is_known and not how.sparse and _has_device() and _has_no_ragged_axis(result):
            # Only the lit cells cross to the accelerator, where they are expanded.
            return BACKEND.densify(result.encoded(sparse=True), _new_tensor)
        result = result.encoded()
    elif isinstance(result, dict):
        return {name: deliver(part) for name, part in result.items()}
    elif not isinstance(result, Column):
        return result
    tensor = from_column(result if tf.executing_eagerly() else to_engine(result), BACKEND.name)
    return BACKEND.to_device(tensor, _new_tensor) if _has_device() else tensor


def _has_device() -> bool:
    return not in_worker() and BACKEND.has_accelerator() and not in_torch_loader()


def _new_tensor() -> Tensor:
    return keras.ops.zeros(())


def _has_no_ragged_axis(ids: Ids) -> bool:
    return ids.column.is_dense or (len(ids.column.shape) == 2 and ids.encoding.mode != "one_hot")


def call_with_tensors(layer: keras.Layer, inputs: Value) -> Value:
    """Calls any layer on columns, by way of the tensors that it expects."""
    owner = f"{type(layer).__name__} {layer.name!r}"

    def as_tensor(x: Value) -> Value:
        if isinstance(x, dict):
            return {name: as_tensor(part) for name, part in x.items()}
        if isinstance(x, list | tuple) and x and isinstance(x[0], Column | Ids):
            return list(map(as_tensor, x))
        column = with_nan(as_column(x, owner))
        column = column if tf.executing_eagerly() else to_engine(column)
        return from_column(column, "tensorflow" if column.is_strings else BACKEND.name)

    output = layer(as_tensor(inputs))
    owner = inputs.owner if isinstance(inputs, Column) else owner
    if isinstance(output, dict):
        return {name: to_column(part, owner) for name, part in output.items()}
    return to_column(output, owner)


def with_nan(column: Column) -> Column:
    """The column for code that knows no missing values but NaN and the empty string."""
    values = column.values
    if not isinstance(values, np.ndarray):
        return column
    if column.missing is not None and values.dtype.kind in "biu":
        values = np.where(column.missing, np.nan, exact_floats(values, column.owner))
    if values.dtype == np.float64 and keras.config.floatx() != "float64":
        values = values.astype(np.float32)
    return column.with_values(values)
