"""Runs elementwise integer arithmetic through XLA inside `Dataset.map`, where that pays.

XLA compiles anew for each shape, so it gets only the usual sizes of large batches. Padding others
to those costs about what XLA saves, so they take TensorFlow's own ops.
"""

from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

Elementwise = Callable[..., tf.Tensor]
_SIZES = np.array([*2 ** np.arange(12, 21), 5000, 8000, 10_000, 20_000, 50_000, 100_000], np.int64)
# One of these divides each size. XLA would share a longer loop among threads, which costs more
# than it saves: tf.data keeps them busy with other batches.
_PIECE, _DECIMAL_PIECE = 256, 200


def in_pieces(function: Elementwise, tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    """Applies `function` under XLA, to tensors that `Compiled` hands over."""
    piece = tf.where(tf.size(tensors[0]) % _PIECE == 0, _PIECE, _DECIMAL_PIECE)
    pieces = [tf.reshape(tensor, [-1, piece]) for tensor in tensors]
    ids = tf.map_fn(lambda parts: function(*parts), pieces, fn_output_signature=tf.int64)
    return tf.reshape(ids, tf.shape(tensors[0]))


class Compiled:
    """A function of integer tensors of one shape to int64 ids.

    Args:
        for_xla: The function as XLA is to compile it. TensorFlow optimizes its graph anew for each
            pass over the data, so it should be small.
        plain: The same in ops that need no compiler.
        suits: Whether `for_xla` is right for the given tensors, if it is not for all.
    """

    def __init__(
        self, for_xla: Elementwise, plain: Elementwise, suits: Elementwise | None = None
    ) -> None:
        self._function = tf.function(for_xla, jit_compile=True, autograph=False)
        self._plain, self._suits = plain, suits

    def __call__(self, tensors: Sequence[tf.Tensor]) -> tf.Tensor:
        def compiled() -> tf.Tensor:
            specs = [tf.TensorSpec([None] * x.shape.rank, x.dtype) for x in tensors]
            return self._function.get_concrete_function(*specs)(*tensors)

        shape = tensors[0].shape
        if shape.is_fully_defined() and shape.num_elements() not in _SIZES:
            return self._plain(*tensors)
        is_usual = tf.reduce_any(tf.size(tensors[0], tf.int64) == _SIZES)
        may_compile = is_usual if self._suits is None else is_usual & self._suits(*tensors)
        ids = tf.cond(may_compile, compiled, lambda: self._plain(*tensors))
        ids.set_shape(shape)
        return ids
