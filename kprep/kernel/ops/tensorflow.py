"""The reference engine: TensorFlow's ops, eagerly, in graphs and under XLA."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from kprep.columns import Array
from kprep.columns.strings import as_bytes
from kprep.kernel.ops.protocol import Ops, Salt, Size, T, raise_if_known
from kprep.shims.tensorflow import has_gpu, in_xla, numpy_dtype


def in_tf_data() -> bool:
    """Whether the graph being traced is a dataset's own function.

    That runs on this machine's CPU and has no gradient, and no export holds it, so it may use ops
    that other graphs cannot. Only speed depends on the answer.
    """
    if tf.executing_eagerly() or in_xla():
        return False
    return getattr(tf.compat.v1.get_default_graph(), "name", "").startswith("Dataset_")


def after_check(check: Array, then: T) -> T:
    """A tensor, or a list of them, that a graph gives only once `check` has passed."""
    with tf.control_dependencies([check]):
        return tf.nest.map_structure(tf.identity, then)


class TensorFlowOps(Ops):
    where = staticmethod(tf.where)
    maximum = staticmethod(tf.maximum)
    minimum = staticmethod(tf.minimum)
    floor = staticmethod(tf.floor)
    isnan = staticmethod(tf.math.is_nan)
    log = staticmethod(tf.math.log)
    sqrt = staticmethod(tf.sqrt)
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
    def shape(x: Array) -> list[Size]:
        known = list(x.shape)
        if None not in known:
            return known
        if known.count(None) == 1 and set(known) <= {None, 1}:
            # One op, where a size out of the shape takes two.
            return [tf.size(x, tf.int64) if size is None else size for size in known]
        sizes = tf.shape(x, tf.int64)
        return [sizes[axis] if size is None else size for axis, size in enumerate(x.shape)]

    @staticmethod
    def reshape(x: Array, shape: Sequence[Size]) -> Array:
        return tf.reshape(x, tf.convert_to_tensor(list(shape), tf.int64))

    @staticmethod
    def broadcast_to(x: Array, shape: Sequence[Size]) -> Array:
        return tf.broadcast_to(x, tf.convert_to_tensor(list(shape), tf.int64))

    @staticmethod
    def range(size: Size) -> Array:
        return tf.range(tf.convert_to_tensor(size, tf.int64))

    @staticmethod
    def modulo(x: Array, divisor: int) -> Array:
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

    def divide(self, x: Array, divisor: int) -> tuple[Array, Array]:
        # As in `modulo`. Halved, the values fit int64.
        half = tf.bitcast(tf.bitwise.right_shift(x, np.uint64(1)), tf.int64)
        quotient = tf.cast(tf.cast(half, tf.float64) * (2 / divisor), tf.int64)
        rest = tf.bitcast(x, tf.int64) - quotient * divisor
        error = tf.cast(rest >= divisor, tf.int64) - tf.cast(rest < 0, tf.int64)
        quotient, rest = quotient + error, rest - error * divisor
        return tf.bitcast(quotient, tf.uint64), tf.bitcast(rest, tf.uint64)

    @staticmethod
    def argsort(x: Array) -> Array:
        return tf.argsort(x, stable=True)

    @staticmethod
    def longest(lengths: Array) -> Array:
        return tf.maximum(tf.reduce_max(lengths), 0)

    @staticmethod
    def row_ids(splits: Array, size: Size) -> Array:
        # Unlike tf.repeat, this has a shape that XLA knows.
        return TensorFlowOps.search(splits[1:], TensorFlowOps.range(size))

    @staticmethod
    def search(edges: Array, values: Array) -> Array:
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
    def hash_strings(strings: Array, bins: int, salt: Salt) -> Array:
        if salt is None:
            return tf.raw_ops.StringToHashBucketFast(input=strings, num_buckets=bins)
        # The op takes its key as signed integers.
        key = [(part + 2**63) % 2**64 - 2**63 for part in salt]
        return tf.raw_ops.StringToHashBucketStrong(input=strings, num_buckets=bins, key=key)

    @staticmethod
    def fingerprint_strings(strings: Array) -> Array:
        words = tf.bitcast(tf.fingerprint(tf.reshape(strings, [-1])), tf.int64)
        return tf.reshape(words, tf.shape(strings))

    @staticmethod
    def equals_string(strings: Array, string: str | bytes) -> Array:
        return strings == as_bytes(string)

    @staticmethod
    def flatten_strings(strings: Array) -> Array:
        return tf.reshape(strings, [-1])

    @staticmethod
    def code_points(strings: Array) -> tuple[Array, Array]:
        flat = tf.reshape(strings, [-1])
        splits, points = tf.raw_ops.UnicodeDecode(input=flat, input_encoding="UTF-8")
        return tf.cast(points, tf.int64), splits

    def spell(
        self, points: Array, splits: Array, source: Array, origins: Array, added: np.ndarray
    ) -> Array:
        return tf.raw_ops.UnicodeEncode(
            input_values=tf.cast(points, tf.int32), input_splits=splits, output_encoding="UTF-8"
        )

    def is_eager(self) -> bool:
        return tf.executing_eagerly()

    def is_xla(self) -> bool:
        return not tf.executing_eagerly() and in_xla()

    def if_any(self, marks: Array | None) -> Array | None:
        is_known = marks is not None and tf.executing_eagerly()
        return None if is_known and not tf.reduce_any(marks) else marks

    def raise_if(self, bad: Array, values: Array, message: str, then: T) -> T:
        if not tf.is_tensor(bad) or tf.executing_eagerly():
            return raise_if_known(np.asarray(bad), values, message, then)
        if in_xla():
            return then
        if bad.shape == ():
            is_sound, offenders = ~bad, values
        else:
            offenders = tf.gather_nd(_flat(values), tf.where(_flat(bad)))
            is_sound = tf.size(offenders) == 0
        before, _, after = message.rpartition("{}")
        check = tf.raw_ops.Assert(condition=is_sound, data=[before, offenders, after], summarize=1)
        return after_check(check, then)

    def scatter(
        self,
        ids: Array,
        rows: Array | None,
        shape: tuple[Size, int],
        dtype: np.dtype,
        is_binary: bool,
        weights: Array | None,
        factors: Array | None,
    ) -> Array:
        if factors is not None:
            return self.scatter(ids, rows, shape, dtype, is_binary, weights, None) * factors
        count, depth = shape
        # DenseBincount has no gradient, gives a row for an empty batch in XLA, and refuses
        # deterministic mode on a GPU. TensorFlow has no public way to ask whether that mode is on.
        is_plain_count = weights is None and not (in_xla() or has_gpu())
        if rows is None and dtype.kind in "if" and (is_plain_count or in_tf_data()):
            ids = tf.cast(ids, tf.int64)
            size = tf.constant(depth, tf.int64)
            # This op skips ids past the size, but raises on negative ones.
            return tf.raw_ops.DenseBincount(
                input=tf.where(ids < 0, size, ids),
                size=size,
                weights=tf.zeros([0], dtype) if weights is None or is_binary else weights,
                binary_output=is_binary,
            )
        cells = self.cell_positions(ids, rows, depth)
        values = tf.ones_like(cells, dtype) if weights is None else tf.reshape(weights, [-1])
        size = tf.convert_to_tensor(count * depth, tf.int64)
        if is_binary and in_xla():
            # XLA drops writes that are out of range, which spares a pass over the output.
            dense = tf.tensor_scatter_nd_max(tf.zeros([size], dtype), cells[:, None], values)
        else:
            dense = tf.math.unsorted_segment_sum(values, cells, size)
            dense = tf.minimum(dense, 1) if is_binary else dense
        return self.reshape(dense, shape)


TENSORFLOW = TensorFlowOps()


def _flat(x: Array) -> tf.Tensor:
    return x if tf.is_tensor(x) and tf.TensorShape(x.shape).rank == 1 else tf.reshape(x, [-1])
