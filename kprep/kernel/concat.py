"""Many features side by side, written into one matrix by one encoding."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kprep.columns import Array, Column
from kprep.kernel.encode import encode_ids
from kprep.kernel.ids import DROPPED
from kprep.kernel.layout import is_single_column
from kprep.kernel.ops import NumpyOps, ops_for


@dataclass(slots=True)
class Block:
    """One feature's columns of the output.

    Attributes:
        column: Ids to light, or with `encoding` None, the values themselves.
        encoding: "multi_hot", "count" or None.
    """

    column: Column
    width: int
    encoding: str | None


def side_by_side(blocks: Sequence[Block], dtype: np.dtype, sparse: bool, owner: str) -> Column:
    ops = ops_for(blocks[0].column.values)
    summing = dtype if dtype.itemsize >= 4 else np.dtype(np.float32)
    rows = _row_count(blocks, owner)
    grid: list[tuple[Array, Array | None]] = []
    cells: list[tuple[Array, Array, Array]] = []
    start = 0
    for block in blocks:
        column = block.column
        values = column.values
        if block.encoding is None and column.is_dense:
            places = ops.zeros_like(values, np.int64) + np.arange(start, start + block.width)
            grid.append((places, ops.cast(values, summing)))
        elif block.encoding and column.is_dense and is_single_column(column.shape):
            ids = ops.cast(values, np.int64)
            has_dropped = ops is not NumpyOps or (ids.size and ids.min() < 0)
            places = (
                ops.where(ids < 0, np.int64(DROPPED), ids + start) if has_dropped else ids + start
            )
            grid.append((places, None))
        else:
            if block.encoding:
                column = encode_ids(column, block.encoding, block.width, summing, sparse=True)
            assert column.indices is not None
            row_of, place = column.indices[:, 0], column.indices[:, 1]
            cells.append((row_of, place + start, ops.cast(column.values, summing)))
        start += block.width

    if grid:
        ids = ops.concat([places for places, _ in grid], 1)
        if not cells and all(weights is None for _, weights in grid):
            return encode_ids(Column(ids, owner), "multi_hot", start, dtype, sparse)
        weights = ops.concat([ops.ones_like(p, summing) if w is None else w for p, w in grid], 1)
        if not cells:
            return encode_ids(Column(ids, owner), "count", start, dtype, sparse, weights)
        row_of = ops.zeros_like(ids) + ops.range(rows)[:, None]
        cells.insert(0, tuple(ops.reshape(x, [-1]) for x in (row_of, ids, weights)))
    row_of, ids, weights = (ops.concat(list(parts), 0) for parts in zip(*cells, strict=True))
    scattered = Column(ids, owner, indices=row_of[:, None], dense_shape=(rows, 1))
    return encode_ids(scattered, "count", start, dtype, sparse, weights)


def _row_count(blocks: Sequence[Block], owner: str) -> Any:
    first = blocks[0].column
    ops = ops_for(first.values)
    if ops is NumpyOps:
        return first.shape[0]
    counts = [_rows_of(block.column) for block in blocks]
    stacked = ops.stack([ops.cast(count, np.int64) for count in counts])
    message = f"{owner} got columns that differ in their number of rows, one having {{}}."
    first.values = ops.refuse(stacked != stacked[0], stacked, message, then=first.values)
    return counts[0]


def _rows_of(column: Column) -> Any:
    if column.is_sparse:
        return column.dense_shape[0]
    ops = ops_for(column.values)
    return ops.shape(column.splits[0])[0] - 1 if column.splits else ops.shape(column.values)[0]
