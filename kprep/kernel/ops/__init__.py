"""The operations that rules are written in, and the engines that run them."""

import numpy as np
import tensorflow as tf

from kprep.columns import Array, Column
from kprep.kernel.ops.numpy import NUMPY, has_dropped
from kprep.kernel.ops.protocol import Ops, Salt
from kprep.kernel.ops.tensorflow import TENSORFLOW, after_check, in_tf_data, in_xla
from kprep.process import in_worker
from kprep.settings import config
from kprep.shims.tensorflow import as_tensors, dtype_name, numpy_dtype, view

__all__ = [
    "NUMPY",
    "TENSORFLOW",
    "Ops",
    "Salt",
    "after_check",
    "dtype_name",
    "from_engine",
    "has_dropped",
    "in_tf_data",
    "in_xla",
    "numpy_dtype",
    "ops_for",
    "to_engine",
    "uses_tensorflow",
]


def ops_for(x: Array) -> Ops:
    """The engine that computes on `x`. Any other engine's tensors name it, as their `ops`."""
    if type(x) is np.ndarray:
        return NUMPY
    if not isinstance(x, tf.Tensor):
        return getattr(x, "ops", NUMPY)
    # Known strings stay in a tf tensor if they came in one, whichever the engine.
    is_known_text = x.dtype is tf.string and not tf.is_symbolic_tensor(x)
    return NUMPY if is_known_text and not uses_tensorflow() else TENSORFLOW


def uses_tensorflow() -> bool:
    """Whether known values go to TensorFlow too. In a forked worker its threads would hang."""
    return not tf.executing_eagerly() or (config.engine == "tensorflow" and not in_worker())


def to_engine(column: Column) -> Column:
    """The column in the arrays of the engine that is to run."""
    if not uses_tensorflow() or ops_for(column.values) not in (NUMPY, TENSORFLOW):
        return column
    # TensorFlow has no dates or complex ids, so those stay for the rule to refuse.
    return (
        column
        if getattr(column.values.dtype, "kind", "") in ("M", "m", "c")
        else as_tensors(column)
    )


def from_engine(column: Column) -> Column:
    """Undoes `to_engine` outside a graph, with no copy."""
    if not isinstance(column.values, tf.Tensor) or tf.is_symbolic_tensor(column.values):
        return column

    def known(x: Array) -> Array:
        return view(x) if isinstance(x, tf.Tensor) and x.dtype is not tf.string else x

    column = column.with_values(known(column.values), NUMPY.if_any(known(column.missing)))
    column.splits, column.indices = tuple(map(known, column.splits)), known(column.indices)
    column.dense_shape = tuple(map(int, column.dense_shape))
    return column
