"""Runs an elementwise function on large arrays a block at a time, in NumPy or through XLA.

XLA compiles anew for each shape, so batches of any length are cut to two shapes.
"""

from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from kprep.columns import empty_aligned
from kprep.process import in_worker
from kprep.shims.tensorflow import from_array, own

_SMALL_BLOCK, _LARGE_BLOCK = 2**15, 2**18
_CACHED_BLOCK = 2**13


def can_compile() -> bool:
    return tf.executing_eagerly() and not in_worker()


def in_cache(function: Callable[..., np.ndarray], arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Applies a `function` of vectors to int64, in blocks whose temporaries stay in the cache."""
    shape = arrays[0].shape
    # Flat, as NumPy warns of the intended overflow in scalars.
    flat = [array.reshape(-1) for array in arrays]
    if len(flat[0]) <= _CACHED_BLOCK:
        return function(*flat).reshape(shape)
    result = empty_aligned(flat[0].shape, np.dtype(np.int64))
    for start in range(0, len(result), _CACHED_BLOCK):
        part = slice(start, start + _CACHED_BLOCK)
        result[part] = function(*(array[part] for array in flat))
    return result.reshape(shape)


class Blockwise:
    """An elementwise function of integer vectors to ids, compiled on first use."""

    def __init__(self, function: Callable[..., tf.Tensor], dtype: str) -> None:
        self._function = lambda *tensors: tf.cast(function(*tensors), dtype)
        self._compiled: dict[tuple[tf.DType, ...], Callable[..., tf.Tensor]] = {}

    def __call__(self, arrays: Sequence[np.ndarray]) -> np.ndarray:
        shape, size = arrays[0].shape, arrays[0].size
        flat = [array if array.ndim == 1 else array.reshape(-1) for array in arrays]
        start, parts = 0, []
        while start < size:
            block = _LARGE_BLOCK if size - start > _LARGE_BLOCK // 2 else _SMALL_BLOCK
            tensors = [_block_of(array, start, block) for array in flat]
            with tf.device("CPU:0"):
                result = own(self._compiled_for(tensors)(*tensors))
            parts.append(result if size - start >= block else result[: size - start])
            start += block
        joined = parts[0] if len(parts) == 1 else np.concatenate(parts)
        return joined if joined.shape == shape else joined.reshape(shape)

    def _compiled_for(self, tensors: list[tf.Tensor]) -> Callable[..., tf.Tensor]:
        key = tuple(tensor.dtype for tensor in tensors)
        if key not in self._compiled:
            function = tf.function(self._function, jit_compile=True, autograph=False)
            specs = [tf.TensorSpec([None], dtype) for dtype in key]
            self._compiled[key] = function.get_concrete_function(*specs)
        return self._compiled[key]


def _block_of(array: np.ndarray, start: int, size: int) -> tf.Tensor:
    if start or len(array) > size:
        array = array[start : start + size]
    if len(array) < size:
        block = empty_aligned((size,), array.dtype)
        block[: len(array)], block[len(array) :] = array, 0
        array = block
    return from_array(array)
