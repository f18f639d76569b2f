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
from kprep.threads import for_each_block

# A block is zeroed and then written while it is still in the cache.
_BLOCK_BYTES = 2**21
_ALL = slice(0, None)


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
    starts = np.arange(0, dense.size, depth)[:, None] if rows is None else rows * depth
    cells, flat = (starts + ids).ravel(), dense.ravel()
    weights = None if weights is None else weights.ravel()
    lit = ids.ravel() >= 0 if has_dropped(ids) else None
    step = max(1, _BLOCK_BYTES // (depth * dtype.itemsize))

    def write(area: slice, items: slice) -> None:
        flat[area].view(np.uint8).fill(0)
        chosen: Any = items if lit is None else np.flatnonzero(lit[items]) + items.start
        if is_binary:
            flat[cells[chosen]] = 1
        else:
            np.add.at(flat, cells[chosen], dtype.type(1) if weights is None else weights[chosen])
        if idf_weights is not None:
            flat[cells[chosen]] *= idf_weights[cells[chosen] % depth]

    def write_rows(first: int) -> None:
        write(*(slice(first * width, (first + step) * width) for width in (depth, ids.shape[1])))

    if rows is None and count > step:
        for_each_block(write_rows, range(0, count, step))
    else:
        write(_ALL, _ALL)
    return dense
