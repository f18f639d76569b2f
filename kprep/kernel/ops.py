"""The operations that the kernel is written in, for TensorFlow and for NumPy."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from kprep.columns import Array


@functools.cache
def numpy_dtype(dtype: Any) -> np.dtype:
    """NumPy's dtype for a name or any framework's dtype, bfloat16 included."""
    if isinstance(dtype, str) or not str(dtype).startswith("torch."):
        return np.dtype(tf.as_dtype(dtype).as_numpy_dtype)
    return numpy_dtype(str(dtype).removeprefix("torch."))


@functools.cache
def dtype_name(dtype: np.dtype) -> str:
    """NumPy works the name out anew each time, in Python."""
    return dtype.name


def in_xla() -> bool:
    """Whether the graph being traced is for XLA, which has no strings and cannot raise."""
    return tf.__internal__.get_enclosing_xla_context() is not None


def after_check(check: Any, then: Any) -> Any:
    """A tensor, or a list of them, that a graph gives only once `check` has passed."""
    with tf.control_dependencies([check]):
        return tf.nest.map_structure(tf.identity, then)


class TensorFlowOps:
    where = staticmethod(tf.where)
    maximum = staticmethod(tf.maximum)
    minimum = staticmethod(tf.minimum)
    floor = staticmethod(tf.floor)
    isnan = staticmethod(tf.math.is_nan)
    cast = staticmethod(tf.cast)
    bitcast = staticmethod(tf.bitcast)
    shift_left = staticmethod(tf.bitwise.left_shift)
    shift_right = staticmethod(tf.bitwise.right_shift)
    gather = staticmethod(tf.gather)
    concat = staticmethod(tf.concat)
    stack = staticmethod(tf.stack)
    cumsum = staticmethod(tf.cumsum)
    zeros_like = staticmethod(tf.zeros_like)
    ones_like = staticmethod(tf.ones_like)
    select = staticmethod(tf.boolean_mask)
    total = staticmethod(tf.reduce_sum)
    segment_sum = staticmethod(tf.math.unsorted_segment_sum)

    @staticmethod
    def dtype(x: Array) -> np.dtype:
        return numpy_dtype(x.dtype)

    @staticmethod
    def shape(x: Array) -> list[Any]:
        """Ints where known, else int64 scalars."""
        if x.shape.is_fully_defined():
            return list(x.shape)
        sizes = tf.shape(x, tf.int64)
        return [sizes[axis] if size is None else size for axis, size in enumerate(x.shape)]

    @staticmethod
    def reshape(x: Array, shape: Sequence[Any]) -> Array:
        return tf.reshape(x, tf.convert_to_tensor(list(shape), tf.int64))

    @staticmethod
    def range(size: Any) -> Array:
        return tf.range(tf.convert_to_tensor(size, tf.int64))

    @staticmethod
    def modulo(x: Array, divisor: int) -> Array:
        """The remainder of uint64 values."""
        if divisor >= 2**31 or not in_xla():
            return x % np.uint64(divisor)
        # No CPU divides vectors of integers. Folded below 2**63, a value's quotient is
        # within one of that in floats.
        high, low = tf.bitwise.right_shift(x, np.uint64(32)), x & np.uint64(2**32 - 1)
        folded = tf.bitcast(high * np.uint64(2**32 % divisor) + low, tf.int64)
        quotient = tf.cast(tf.cast(folded, tf.float64) * (1 / divisor), tf.int64)
        rest = folded - quotient * divisor
        rest = tf.where(rest < 0, rest + divisor, rest)
        return tf.bitcast(tf.where(rest >= divisor, rest - divisor, rest), tf.uint64)

    @staticmethod
    def argsort(x: Array) -> Array:
        return tf.argsort(x, stable=True)

    @staticmethod
    def longest(lengths: Array) -> Any:
        return tf.maximum(tf.reduce_max(lengths), 0)

    @staticmethod
    def row_ids(splits: Array, size: Any) -> Array:
        """The row of each of a ragged axis's `size` items."""
        # Unlike tf.repeat, this has a shape that XLA knows.
        return TensorFlowOps.search(splits[1:], TensorFlowOps.range(size))

    @staticmethod
    def search(edges: Array, values: Array) -> Array:
        """How many of the sorted `edges` are at or below each value."""
        if not in_xla():
            counts = tf.searchsorted(edges, tf.reshape(values, [-1]), "right", tf.int64)
            return TensorFlowOps.reshape(counts, TensorFlowOps.shape(values))
        # XLA's own compares every value with every edge.
        size = tf.size(edges, tf.int64)
        padded = tf.pad(edges, [[1, 0]])

        def halve(count: tf.Tensor, left: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            step = left // 2
            is_below = tf.gather(padded, count + step) <= values
            return tf.where(is_below, count + step, count), left - step

        start = (tf.zeros_like(values, tf.int64), size + 1)
        return tf.while_loop(lambda _, left: left > 1, halve, start)[0]

    @staticmethod
    def raise_if(bad: Any, values: Any, message: str, then: Array) -> Array:
        """Gives `then`, unless a value is `bad`: the first such fills the message's `{}`.

        In a graph only what is made from the result waits for the check, so `then` must list
        every tensor from which an op could fail or allocate much.

        XLA cannot raise, so callers must also make bad values harmless.
        """
        if not tf.is_tensor(bad) or tf.executing_eagerly():
            return NumpyOps.raise_if(np.asarray(bad), values, message, then)
        if in_xla():
            return then
        offenders = tf.gather_nd(tf.reshape(values, [-1]), tf.where(tf.reshape(bad, [-1])))
        before, _, after = message.rpartition("{}")
        check = tf.raw_ops.Assert(
            condition=tf.size(offenders) == 0, data=[before, offenders, after], summarize=1
        )
        return after_check(check, then)


class NumpyOps:
    where = staticmethod(np.where)
    maximum = staticmethod(np.maximum)
    minimum = staticmethod(np.minimum)
    floor = staticmethod(np.floor)
    isnan = staticmethod(np.isnan)
    shift_left = staticmethod(np.left_shift)
    shift_right = staticmethod(np.right_shift)
    concat = staticmethod(np.concatenate)
    stack = staticmethod(np.stack)
    cumsum = staticmethod(np.cumsum)
    zeros_like = staticmethod(np.zeros_like)
    ones_like = staticmethod(np.ones_like)
    total = staticmethod(np.sum)

    @staticmethod
    def dtype(x: Array) -> np.dtype:
        return x.dtype

    @staticmethod
    def shape(x: Array) -> list[Any]:
        return list(x.shape)

    @staticmethod
    def reshape(x: Array, shape: Sequence[Any]) -> Array:
        return x.reshape(shape)

    @staticmethod
    def cast(x: Array, dtype: Any) -> Array:
        return np.asarray(x, dtype)

    @staticmethod
    def bitcast(x: Array, dtype: Any) -> Array:
        return x.view(dtype)

    @staticmethod
    def modulo(x: Array, divisor: int | np.uint64) -> Array:
        # NumPy vectorises division by a scalar, but not the remainder.
        return x % divisor if x.size < 512 else x - x // divisor * divisor

    @staticmethod
    def gather(x: Array, indices: Array) -> Array:
        return x.take(indices, axis=0)

    @staticmethod
    def select(x: Array, keep: Array) -> Array:
        return x[keep]

    @staticmethod
    def range(size: Any) -> Array:
        return np.arange(size, dtype=np.int64)

    @staticmethod
    def argsort(x: Array) -> Array:
        return np.argsort(x, kind="stable")

    @staticmethod
    def longest(lengths: Array) -> Any:
        return int(lengths.max(initial=0))

    @staticmethod
    def row_ids(splits: Array, size: Any) -> Array:
        return np.repeat(np.arange(len(splits) - 1), np.diff(splits))

    @staticmethod
    def search(edges: Array, values: Array) -> Array:
        return edges.searchsorted(values, "right")

    @staticmethod
    def segment_sum(values: Array, segments: Array, count: Any) -> Array:
        sums = np.zeros(count, values.dtype)
        np.add.at(sums, segments, values)
        return sums

    @staticmethod
    def raise_if(bad: Any, values: Any, message: str, then: Array) -> Array:
        if bad is not False and np.any(bad):
            first = np.asarray(values)[bad].flat[0]
            before, _, after = message.rpartition("{}")
            shown = repr(first) if isinstance(first, str | bytes) else str(first)
            raise ValueError(before + shown + after)
        return then


def ops_for(x: Array) -> Any:
    return TensorFlowOps if type(x) is not np.ndarray and isinstance(x, tf.Tensor) else NumpyOps
