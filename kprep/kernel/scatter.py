"""Writes ids into a dense matrix, with no memory beyond the input and the output.

`ids` is either a matrix with one row for each output row, or flat, with `rows` giving each id's
output row. A negative id lights nothing.
"""

from typing import Any

import numpy as np
import tensorflow as tf

from kprep.columns import Array, empty_aligned
from kprep.kernel.ids import has_dropped
from kprep.kernel.ops import in_xla, ops_for
from kprep.kernel.threads import for_each_block

# A block is zeroed and then written while it is still in the core's cache.
_BLOCK_BYTES = 2**20


def positions(ids: Array, rows: Array | None, depth: int) -> Array:
    """The flat row-major position of each id, or -1."""
    ops = ops_for(ids)
    ids = ops.cast(ids, np.int64)
    if rows is None:
        rows = ops.range(ops.shape(ids)[0])[:, None]
    return ops.reshape(ops.where(ids < 0, np.int64(-1), rows * depth + ids), [-1])


def in_tensorflow(
    ids: tf.Tensor,
    rows: tf.Tensor | None,
    shape: tuple[Any, int],
    dtype: np.dtype,
    is_binary: bool,
    weights: tf.Tensor | None,
    idf_weights: Array | None,
) -> tf.Tensor:
    count, depth = shape
    # XLA's DenseBincount gives a row for an empty batch.
    if rows is None and weights is None and dtype.kind in "if" and not in_xla():
        ids = tf.cast(ids, tf.int64)
        size = tf.constant(depth, tf.int64)
        # This op skips ids past the size, but raises on negative ones.
        dense = tf.raw_ops.DenseBincount(
            input=tf.where(ids < 0, size, ids),
            size=size,
            weights=tf.zeros([0], dtype),
            binary_output=is_binary,
        )
    else:
        cells = positions(ids, rows, depth)
        values = tf.ones_like(cells, dtype) if weights is None else tf.reshape(weights, [-1])
        size = tf.convert_to_tensor(count * depth, tf.int64)
        if is_binary and in_xla():
            # XLA drops writes that are out of range, which spares a pass over the output.
            dense = tf.tensor_scatter_nd_max(tf.zeros([size], dtype), cells[:, None], values)
        else:
            dense = tf.math.unsorted_segment_sum(values, cells, size)
            dense = tf.minimum(dense, 1) if is_binary else dense
        dense = ops_for(cells).reshape(dense, shape)
    return dense if idf_weights is None else dense * idf_weights


def in_numpy(
    ids: np.ndarray,
    rows: np.ndarray | None,
    shape: tuple[int, int],
    dtype: np.dtype,
    is_binary: bool,
    weights: np.ndarray | None,
    idf_weights: np.ndarray | None,
) -> np.ndarray:
    count, depth = shape
    dense = empty_aligned(shape, dtype)
    if not dense.size:
        return dense
    if ids.dtype == np.uint64:
        ids = ids.view(np.int64)
    step = max(1, _BLOCK_BYTES // (depth * dtype.itemsize))
    if rows is not None or count <= step:
        starts = np.arange(0, count * depth, depth)[:, None] if rows is None else rows * depth
        _write(dense, ids, starts, is_binary, weights, idf_weights)
        return dense
    starts = np.arange(0, step * depth, depth)[:, None]

    def write_block(first: int) -> None:
        part = slice(first, first + step)
        some = None if weights is None else weights[part]
        _write(dense[part], ids[part], starts[: count - first], is_binary, some, idf_weights)

    for_each_block(write_block, range(0, count, step))
    return dense


def _write(
    block: np.ndarray,
    ids: np.ndarray,
    starts: np.ndarray,
    is_binary: bool,
    weights: np.ndarray | None,
    idf_weights: np.ndarray | None,
) -> None:
    """Zeroes `block`, and lights the cell that is each id past its row's start."""
    cells = (starts + ids).ravel()
    if weights is not None:
        weights = weights.ravel()
    if has_dropped(ids):
        lit = ids.ravel() >= 0
        cells, weights = cells[lit], None if weights is None else weights[lit]
    flat = block.ravel()
    flat.view(np.uint8).fill(0)
    if is_binary:
        flat[cells] = 1
    else:
        np.add.at(flat, cells, flat.dtype.type(1) if weights is None else weights)
    if idf_weights is not None:
        flat[cells] *= idf_weights[cells % block.shape[1]]
