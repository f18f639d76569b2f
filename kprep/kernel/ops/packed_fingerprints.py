"""TensorFlow's fingerprint of strings in Arrow's buffers, with no object made for any of them.

XLA computes it from the bytes as they lie, once compiling has paid for itself. Until then, strings
of one size are hashed together, as the fingerprint of a matrix's row is that of a string of it.
"""

import functools
import itertools
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from kprep.columns import CodedStrings, empty_aligned
from kprep.columns.packed import Packed, StringBlock
from kprep.kernel import string_fingerprint as formulas
from kprep.kernel.blocks import can_compile
from kprep.kernel.fingerprint import U
from kprep.kernel.ops.tensorflow import TENSORFLOW
from kprep.kernel.string_fingerprint import BLOCK
from kprep.payback import Payback
from kprep.shims.tensorflow import from_array, view
from kprep.threads import for_each_block

# Fewer strings of one size do not pay for the start of an op.
_LEAST_OF_A_SIZE = 256
# That bounds the copies, and a size then fits the 16 bits that NumPy sorts in linear time.
_LONGEST, _ROWS_A_BLOCK, _BYTES_A_MATRIX = 2**12, 2**18, 2**20
# XLA takes this many strings a call, and each costs as much as the longest that it allows for.
_COMPILED_ROWS, _COMPILED_SIZES = 2**15, (BLOCK, 2 * BLOCK, 4 * BLOCK)
_SHARE_LEFT = 1 / 64
# Compiling for the shortest of those sizes costs as much as hashing this many strings without.
_payback = Payback(2**21)


def fingerprints(strings: Packed, of_rest: Callable[[CodedStrings], np.ndarray]) -> np.ndarray:
    """Each string's, as int64. `of_rest` gives them for the strings of unusual sizes."""
    result, is_left = np.empty(len(strings), np.int64), np.zeros(len(strings), bool)
    longest = _size_to_compile(strings)
    hash_block = functools.partial(_in_xla, _compiled(longest), longest) if longest else _by_size
    blocks = list(strings.blocks_of(_COMPILED_ROWS if longest else _ROWS_A_BLOCK))
    for_each_block(lambda part: hash_block(part[1], result[part[0]], is_left[part[0]]), blocks)
    if is_left.any():
        result[is_left] = of_rest(CodedStrings.of(strings, -1)[is_left])
    return result


def _size_to_compile(strings: Packed) -> int | None:
    """One that holds nearly all of the first strings, if XLA is to take them."""
    if len(strings) < _COMPILED_ROWS // 2 or not can_compile():
        return None
    sizes = next(strings.blocks_of(_COMPILED_ROWS))[1].sizes
    for size in _COMPILED_SIZES:
        if np.count_nonzero(sizes > size) <= _SHARE_LEFT * len(sizes):
            return size if _payback.is_due(size, len(strings) * BLOCK // size) else None
    return None


def _in_xla(
    compiled: Callable[..., tf.Tensor],
    longest: int,
    block: StringBlock,
    result: np.ndarray,
    is_left: np.ndarray,
) -> None:
    (starts, ends), count = block.bounds, len(result)
    data = block.data[starts[0] : ends[-1]]
    # With margins, every formula can read from every string, whichever one it then takes.
    padded = empty_aligned((_COMPILED_ROWS * (longest + 1) + BLOCK + 2 * longest,), data.dtype)
    if count < _COMPILED_ROWS // 4 or len(data) > _COMPILED_ROWS * (longest + 1):
        _by_size(block, result, is_left)
        return
    padded[BLOCK : BLOCK + len(data)] = data
    bounds = empty_aligned((2, _COMPILED_ROWS), np.dtype(np.int32))
    bounds[0, :count], bounds[1, :count] = starts - (starts[0] - BLOCK), block.sizes
    bounds[:, count:] = BLOCK
    with tf.device("CPU:0"):
        result[:] = view(compiled(from_array(padded.view(U)), from_array(bounds)))[:count]
    np.greater(bounds[1, :count], longest, out=is_left)


@functools.cache
def _compiled(longest: int) -> Callable[..., tf.Tensor]:
    ops = TENSORFLOW

    def hashed(data: tf.Tensor, bounds: tf.Tensor) -> tf.Tensor:
        def words(place: tf.Tensor, count: int) -> list[tf.Tensor]:
            # XLA reads only whole words, so each is cut from two. A shift of 64 bits is undefined.
            first, skip = tf.bitwise.right_shift(place, 3), tf.cast(place & 7, U) * U(8)
            whole = [tf.gather(data, first + index) for index in range(count + 1)]
            return [
                ops.shift_right(low, skip) | ops.shift_left(high * U(2), skip ^ U(63))
                for low, high in itertools.pairwise(whole)
            ]

        start, end, length = bounds[0], bounds[0] + bounds[1], tf.cast(bounds[1], U)
        head, tail = words(start, 8), words(end - BLOCK, 8)
        short = formulas.up_to_32(ops, length, head, tail)
        hashes = tf.where(length > 32, formulas.up_to_64(ops, length, head, tail[4:]), short)
        if longest > BLOCK:
            state = formulas.after_block(ops, formulas.first_state(ops, head[0]), head)
            for done in range(BLOCK, longest - BLOCK, BLOCK):
                taken = formulas.after_block(ops, state, words(start + done, 8))
                goes_on = length > done + BLOCK
                state = [tf.where(goes_on, *both) for both in zip(taken, state, strict=True)]
            hashes = tf.where(length > BLOCK, formulas.past_64(ops, length, state, tail), hashes)
        return tf.bitcast(hashes, tf.int64)

    specs = tf.TensorSpec([None], U), tf.TensorSpec([2, _COMPILED_ROWS], tf.int32)
    function = tf.function(hashed, jit_compile=True, autograph=False)
    compiled: Callable[..., tf.Tensor] = function.get_concrete_function(*specs)
    return compiled


def _by_size(block: StringBlock, result: np.ndarray, is_left: np.ndarray) -> None:
    sizes = np.minimum(block.sizes, _LONGEST).astype(np.uint16)
    counts, order = np.bincount(sizes), np.argsort(sizes, kind="stable")
    is_usual = counts >= _LEAST_OF_A_SIZE
    is_usual[::_LONGEST] = False
    method, end = tf.constant("farmhash64"), 0
    for size in np.flatnonzero(counts).tolist():
        first, end = end, end + int(counts[size])
        if not is_usual[size]:
            is_left[order[first:end]] = True
            continue
        for start in range(first, end, _BYTES_A_MATRIX // size):
            rows = order[start : min(start + _BYTES_A_MATRIX // size, end)]
            data = from_array(block.first_bytes(size, rows))
            hashes = tf.raw_ops.Fingerprint(data=data, method=method)
            result[rows] = np.asarray(hashes).view("<i8")[:, 0]
