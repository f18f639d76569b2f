"""Lists cut and padded to one length."""

import math

import numpy as np

from kprep.columns import Array, Column
from kprep.kernel.layout import splits_from
from kprep.kernel.ops import ops_for
from kprep.kernel.ops.protocol import Size
from kprep.settings import limits


def fit_to_length(
    lists: Column, length: int | None, keep_ragged: bool = False, padding: object = 0
) -> Column:
    """Cuts each list to `length`, and unless `keep_ragged` pads it to that or to the longest."""
    ops, values = ops_for(lists.values), lists.values
    if lists.is_sparse or not values.shape or (length is None and (keep_ragged or lists.is_dense)):
        return lists
    filler = np.array(padding, ops.dtype(values))
    if lists.is_dense:
        values = values[..., :length]
        if keep_ragged:
            return lists.with_values(values)
        *outer, size = ops.shape(values)
        spare = _allowed_width(length, math.prod(outer), lists) - size
        padded = ops.concat([values, ops.broadcast_to(filler, [*outer, spare])], -1)
        return lists.with_values(ops.reshape(padded, [*outer, length]))

    splits = lists.splits[-1]
    lengths = splits[1:] - splits[:-1]
    width = ops.longest(lengths) if length is None else length
    count, *inner = ops.shape(values)
    if keep_ragged:
        place = ops.range(count) - ops.gather(splits, ops.row_ids(splits, count))
        cut = (*lists.splits[:-1], splits_from(ops.minimum(lengths, width)))
        return Column(ops.select(values, place < width), lists.owner, splits=cut)
    rows = ops.shape(lengths)[0]
    steps = ops.range(_allowed_width(width, rows, lists))[None, :]
    is_filled, places = steps < lengths[:, None], splits[:-1, None] + steps
    values = ops.concat([values, ops.broadcast_to(filler, [1, *inner])], 0)
    grid = ops.gather(values, ops.where(is_filled, places, splits[-1]))
    return Column(ops.reshape(grid, [rows, width, *inner]), lists.owner, splits=lists.splits[:-1])


def _allowed_width(width: Size, rows: Size, lists: Column) -> Array:
    most = limits.dense_bytes // 8
    message = (
        f"{lists.owner} would pad every row to {{}} ids, more than the {limits.dense_bytes:,} "
        "bytes of kprep.limits.dense_bytes. Use shorter rows or smaller batches, or raise that "
        "limit."
    )
    is_known = isinstance(width, int)
    is_past = (is_known and width > most) or rows * width > most
    shown = then = np.int64(width) if is_known else width
    if is_known and not isinstance(rows, int):
        # TensorFlow's optimizer would make what follows from a constant, ahead of the check.
        then = ops_for(rows).minimum(rows, 0) + then
    return ops_for(lists.values).raise_if_too_large(is_past, shown, message, then=then)
