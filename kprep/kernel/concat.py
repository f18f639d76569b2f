"""Many features side by side, written into one matrix by one encoding."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kprep.columns import Array, Column
from kprep.kernel.encode import encode_ids
from kprep.kernel.ids import DROPPED, has_dropped
from kprep.kernel.layout import is_single_column
from kprep.kernel.ops import NumpyOps, ops_for

# A vector this wide is copied into place, as scattering takes an int64 for each of its values.
_WIDE = 16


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
    is_wide = [b.encoding is None and b.width >= _WIDE and b.column.is_dense for b in blocks]
    if sparse or not any(is_wide) or ops_for(blocks[0].column.values) is not NumpyOps:
        return _scattered(blocks, dtype, sparse, owner)
    unlit = Column(np.full((_row_count(blocks, owner), 1), DROPPED), owner)
    pairs = list(zip(blocks, is_wide, strict=True))
    rest = [Block(unlit, block.width, "count") if wide else block for block, wide in pairs]
    matrix, start = np.require(_scattered(rest, dtype, False, owner).values, requirements="W"), 0
    for block, wide in pairs:
        if wide:
            matrix[:, start : start + block.width] = block.column.values
        start += block.width
    return Column(matrix, owner)


def _scattered(blocks: Sequence[Block], dtype: np.dtype, sparse: bool, owner: str) -> Column:
    ops = ops_for(blocks[0].column.values)
    summing = dtype if dtype.itemsize >= 4 else np.dtype(np.float32)
    rows = _row_count(blocks, owner)
    # Single ids and dense values, each with the output columns that they start at or fill.
    singles: list[Array] = []
    starts: list[int] = []
    numbers: list[Array] = []
    places: list[int] = []
    cells: list[tuple[Array, Array, Array]] = []
    start = 0
    for block in blocks:
        column = block.column
        if block.encoding is None and column.is_dense:
            numbers.append(ops.cast(column.values, summing))
            places += range(start, start + block.width)
        elif block.encoding and column.is_dense and is_single_column(column.shape):
            singles.append(ops.cast(column.values, np.int64))
            starts.append(start)
        else:
            if block.encoding:
                column = encode_ids(column, block.encoding, block.width, summing, sparse=True)
            assert column.indices is not None
            row_of, place = column.indices[:, 0], column.indices[:, 1]
            cells.append((row_of, place + start, ops.cast(column.values, summing)))
        start += block.width

    grid: list[tuple[Array, Array]] = []
    if singles:
        ids = _shifted(ops.concat(singles, 1), np.array(starts))
        if not (numbers or cells):
            return encode_ids(Column(ids, owner), "multi_hot", start, dtype, sparse)
        grid.append((ids, ops.ones_like(ids, summing)))
    if numbers:
        weights = ops.concat(numbers, 1)
        grid.append((ops.zeros_like(weights, np.int64) + np.array(places, np.int64), weights))
    if grid:
        ids, weights = (ops.concat(list(parts), 1) for parts in zip(*grid, strict=True))
        if not cells:
            return encode_ids(Column(ids, owner), "count", start, dtype, sparse, weights)
        row_of = ops.zeros_like(ids) + ops.range(rows)[:, None]
        cells.insert(0, tuple(ops.reshape(x, [-1]) for x in (row_of, ids, weights)))
    row_of, ids, weights = (ops.concat(list(parts), 0) for parts in zip(*cells, strict=True))
    scattered = Column(ids, owner, indices=row_of[:, None], dense_shape=(rows, 1))
    return encode_ids(scattered, "count", start, dtype, sparse, weights)


def _shifted(ids: Array, starts: np.ndarray) -> Array:
    ops = ops_for(ids)
    if ops is NumpyOps and not has_dropped(ids):
        return ids + starts
    return ops.where(ids < 0, np.int64(DROPPED), ids + starts)


def _row_count(blocks: Sequence[Block], owner: str) -> Any:
    first = blocks[0].column
    ops = ops_for(first.values)
    if ops is NumpyOps:
        return first.shape[0]
    counts = [_rows_of(block.column) for block in blocks]
    stacked = ops.stack([ops.cast(count, np.int64) for count in counts])
    message = f"{owner} got columns that differ in their number of rows, one having {{}}."
    unchecked = [block.column.values for block in blocks]
    checked = ops.raise_if(stacked != stacked[0], stacked, message, then=unchecked)
    for block, values in zip(blocks, checked, strict=True):
        block.column = block.column.with_values(values, block.column.missing)
    return counts[0]


def _rows_of(column: Column) -> Any:
    if column.is_sparse:
        return column.dense_shape[0]
    ops = ops_for(column.values)
    return ops.shape(column.splits[0])[0] - 1 if column.splits else ops.shape(column.values)[0]
