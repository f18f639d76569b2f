"""What operators need beyond the kernel's ops. As there, known values are NumPy's, and only
traced ones TensorFlow's, whose numeric ops hang in a forked worker.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from kprep.columns import Array
from kprep.columns.numbers import is_float
from kprep.kernel.ops import ops_for
from kprep.shims.numpy import known_values
from kprep.shims.tensorflow import from_array
from kprep.size_limits import limits


def is_traced(x: Array) -> bool:
    return isinstance(x, tf.Tensor)


def dtype_of(x: Array) -> np.dtype:
    dtype: np.dtype = ops_for(x).dtype(x)
    return dtype


def as_tensor(x: Array) -> tf.Tensor:
    # Dtypes that NumPy does not have itself cannot cross by DLPack.
    if isinstance(x, np.ndarray) and x.dtype.isbuiltin == 2 and x.dtype.itemsize == 1:
        return tf.constant(x)
    return from_array(x)


def beside(other: Array, values: Any, dtype: Any = None) -> Array:
    """Known `values` in the form of `other`."""
    values = np.asarray(values, dtype)
    return as_tensor(values) if is_traced(other) else values


def known(x: Array) -> np.ndarray | None:
    """The values, if they do not depend on what a graph is fed."""
    values = tf.get_static_value(x) if is_traced(x) else x
    return None if values is None else np.asarray(values)


def through_tf(function: Callable[[tf.Tensor], Any], x: Array) -> Any:
    """Applies TensorFlow's string ops, which use no thread pool. Known values stay known."""
    if is_traced(x):
        return function(x)
    return tf.nest.map_structure(known_values, function(from_array(np.asarray(x))))


def widened(x: Array) -> Array:
    """Floats of under 32 bits as float32, which holds each of them."""
    dtype = dtype_of(x)
    return ops_for(x).cast(x, np.float32) if dtype.itemsize < 4 and is_float(dtype) else x


def checked_axis(axis: int, x: Array) -> int:
    rank = len(x.shape)
    if not -rank <= axis < rank:
        raise ValueError(f"Axis {axis} is outside rank {rank}. Use one in [{-rank}, {rank}).")
    return int(axis) % rank


def length_of(vector: Array, what: str) -> int:
    if len(vector.shape) != 1 or vector.shape[0] is None:
        raise ValueError(f"Its {what} must be a vector of a fixed length. Make it a constant.")
    return int(vector.shape[0])


def within_limit(sizes: Sequence[Any], dtype: Any, then: Array) -> Array:
    """Gives `then`, unless a result of these sizes would be too large."""
    size = math.prod(int(n) for n in sizes if not is_traced(n)) * np.dtype(dtype).itemsize
    unknown = [tf.cast(n, tf.float64) for n in sizes if is_traced(n)]
    if not size or (not unknown and size <= limits.dense_bytes):
        return then
    message = (
        f"bytes are more than the {limits.dense_bytes:,} of kprep.limits.dense_bytes. Use "
        "smaller batches, or raise that limit."
    )
    if not unknown:
        raise ValueError(f"The result's {size:,} {message}")
    size = math.prod(unknown, start=float(size))
    check = tf.raw_ops.Assert(condition=size <= limits.dense_bytes, data=[size, message])
    with tf.control_dependencies([check]):
        return tf.identity(then)


def check_broadcast(operands: Sequence[Array], dtype: np.dtype) -> None:
    """Checks what is known of the shapes."""
    shapes = [[1 if size is None else size for size in x.shape] for x in operands]
    rank = max(map(len, shapes))
    sizes = []
    for along in zip(*([1] * (rank - len(shape)) + shape for shape in shapes), strict=True):
        others = set(along) - {1}
        if len(others) > 1:
            raise ValueError("The shapes do not broadcast. Each axis needs equal sizes, or 1.")
        sizes.append(others.pop() if others else 1)
    within_limit(sizes, dtype, operands[0])
