"""The inputs that steer an operator, and that tracing tries to know: shapes, axes and indices."""

import numpy as np
import tensorflow as tf

from kprep.columns import Array
from kprep.onnx.importing.arrays import is_traced
from kprep.onnx.importing.sizes import MOST_AXES

# How much work is worth doing to know a traced value.
_MOST_OPS = 128
_MOST_VALUES = 1024


def resolved(x: Array) -> Array:
    """A NumPy array, if the values do not depend on what a graph is fed. Otherwise a tensor."""
    if not is_traced(x):
        return x
    if not _is_cheap(x):
        # TensorFlow would work it out while tracing, with no bound on time, memory or recursion.
        # It does not look behind a placeholder.
        return tf.raw_ops.PlaceholderWithDefault(input=x, shape=x.shape)
    values = tf.get_static_value(x)
    return x if values is None else np.asarray(values)


def one_for_each_axis(vector: Array, what: str) -> Array:
    """A shape or a list of axes, `resolved`."""
    if len(vector.shape) != 1 or vector.shape[0] is None:
        raise ValueError(f"Its {what} must be a vector of a fixed length. Make it a constant.")
    if vector.shape[0] > MOST_AXES:
        raise ValueError(f"It has {vector.shape[0]:,} values as {what}. Use at most {MOST_AXES}.")
    return resolved(vector)


def _is_cheap(x: tf.Tensor) -> bool:
    pending = [x]
    for _ in range(_MOST_OPS):
        tensor = pending.pop()
        if tensor.op.type not in ("Const", "Shape"):
            count = tensor.shape.num_elements()
            if count is None or count > _MOST_VALUES or tensor.dtype == tf.string:
                return False
            pending += tensor.op.inputs
        if not pending:
            return True
    return False
