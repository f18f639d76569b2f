"""What operators need beyond the kernel's ops. As there, known values are NumPy's, and only
traced ones TensorFlow's, whose numeric ops hang in a forked worker.
"""

from collections.abc import Callable

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike, DTypeLike

from kprep.columns import Array
from kprep.columns.numbers import is_float
from kprep.kernel.ops import ops_for
from kprep.shims.numpy import known_values
from kprep.shims.tensorflow import from_array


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


def beside(other: Array, values: ArrayLike, dtype: DTypeLike | None = None) -> Array:
    """Known `values` in the form of `other`."""
    values = np.asarray(values, dtype)
    return as_tensor(values) if is_traced(other) else values


def through_tf(function: Callable[[tf.Tensor], Array], x: Array) -> Array:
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
