"""TensorFlow's fingerprint of strings in Arrow's buffers, with no object made for any of them.

The fingerprint of a matrix's row of bytes is that of the string of them. So strings of one size
are hashed together, as a matrix.
"""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from kprep.columns import CodedStrings
from kprep.columns.packed import Packed, StringBlock
from kprep.shims.tensorflow import from_array
from kprep.threads import for_each_block

# Fewer strings of one size do not pay for the start of an op.
_LEAST_OF_A_SIZE = 256
# That bounds the copies, and a size then fits the 16 bits that NumPy sorts in linear time.
_LONGEST, _ROWS_A_BLOCK, _BYTES_A_MATRIX = 2**12, 2**18, 2**20


def fingerprints(strings: Packed, of_rest: Callable[[CodedStrings], np.ndarray]) -> np.ndarray:
    """Each string's, as int64. `of_rest` gives them for the strings of unusual sizes."""
    result, is_left = np.empty(len(strings), np.int64), np.zeros(len(strings), bool)

    def hash_block(part: tuple[slice, StringBlock]) -> None:
        place, block = part
        _by_size(block, result[place], is_left[place])

    for_each_block(hash_block, list(strings.blocks_of(_ROWS_A_BLOCK)))
    if is_left.any():
        result[is_left] = of_rest(CodedStrings.of(strings, -1)[is_left])
    return result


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
