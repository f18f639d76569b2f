"""Runs elementwise integer arithmetic through XLA inside `Dataset.map`, where that pays.

XLA compiles anew for each shape, so a batch is padded to a power of two. A small batch takes
TensorFlow's own ops, and so never waits for the compiler.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
import tensorflow as tf

Elementwise = Callable[..., tf.Tensor]
_Traced: TypeAlias = tf.types.experimental.PolymorphicFunction
# XLA would share a longer loop among threads, which costs more than it saves: tf.data keeps them
# busy with other batches.
_PIECE = 256
_PADDED_SIZES = _PIECE * 2 ** np.arange(48)


def in_pieces(function: Elementwise, tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    """Applies `function` under XLA, to the padded tensors that `Compiled` hands over."""
    pieces = [tf.reshape(tensor, [-1, _PIECE]) for tensor in tensors]
    ids = tf.map_fn(lambda parts: function(*parts), pieces, fn_output_signature=tf.int64)
    return tf.reshape(ids, tf.shape(tensors[0]))


class Compiled:
    """A function of integer tensors of one shape to int64 ids.

    Args:
        for_xla: The function as XLA is to compile it.
        plain: The same in ops that need no compiler.
        least: The number of ids from which XLA is quicker.
    """

    def __init__(self, for_xla: Elementwise, plain: Elementwise, least: int) -> None:
        self._function = tf.function(for_xla, jit_compile=True, autograph=False)
        # Kept apart, as a graph takes time even over the ops of a branch that it skips.
        self._run_padded = tf.function(
            self._padded, autograph=False, experimental_attributes={"_noinline": True}
        )
        self._plain, self._least = plain, least

    def __call__(self, tensors: Sequence[tf.Tensor]) -> tf.Tensor:
        known = tensors[0].shape.num_elements()
        size = tf.size(tensors[0], tf.int64) if known is None else known

        def compiled() -> tf.Tensor:
            # The usual batch is a power of two, and is spared the ops that pad.
            is_full = size & (size - 1) == 0
            return _either(
                is_full,
                lambda: _call(self._function, tensors),
                lambda: _call(self._run_padded, tensors),
            )

        ids = _either(size < self._least, lambda: self._plain(*tensors), compiled)
        ids.set_shape(tensors[0].shape)
        return ids

    def _padded(self, *tensors: tf.Tensor) -> tf.Tensor:
        size = tf.size(tensors[0], tf.int64)
        padded = tf.gather(_PADDED_SIZES, tf.math.count_nonzero(size > _PADDED_SIZES))
        widths = (padded - size) * np.array([[0, 1]], np.int64)
        ids = _call(self._function, [tf.pad(tf.reshape(x, [-1]), widths) for x in tensors])
        return tf.reshape(ids[:size], tf.shape(tensors[0]))


def _call(function: _Traced, tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    """Traces once for all sizes."""
    specs = [tf.TensorSpec([None] * x.shape.rank, x.dtype) for x in tensors]
    return function.get_concrete_function(*specs)(*tensors)


def _either(is_first: tf.Tensor | bool, first: Elementwise, second: Elementwise) -> tf.Tensor:
    if isinstance(is_first, bool):
        return first() if is_first else second()
    return tf.cond(is_first, first, second)
