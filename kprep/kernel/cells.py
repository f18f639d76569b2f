"""Encoded features as the cells that they light: the column of each, and its value."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from kprep.columns import Array, Column
from kprep.kernel.declared import row_count, with_same_rows
from kprep.kernel.encode import Encoding, Ids
from kprep.kernel.ids import cast_checked
from kprep.kernel.layout import (
    has_one_id_a_vector,
    ravel_index,
    splits_from,
    without_missing,
)
from kprep.kernel.ops import NUMPY, from_engine, ops_for, to_engine
from kprep.kernel.padding import fit_to_length

_FIX = 'For lists of any length, use output_mode="multi_hot" or "count".'
# A compiled step is compiled again for each length, so lists are padded to one of these.
_LENGTHS = np.concatenate([[1, 2], np.sort(np.outer([2, 3], 2 ** np.arange(1, 40)), None)])


@dataclass(frozen=True)
class Block:
    """Where a feature's vectors are in a matrix.

    Attributes:
        start: Its first column.
        width: The length of a vector.
        count: The number of vectors that it has side by side in each row.
    """

    start: int
    width: int
    count: int = 1


def lit_cells(
    features: Sequence[Ids | Column], blocks: Sequence[Block], dtype: np.dtype, owner: str
) -> tuple[Column, Column]:
    """The ids of the lit columns of a matrix, and their values, as a row for each of its rows.

    The two are ragged if any feature holds lists. A slot that lights nothing has the value 0.
    """
    grids: list[tuple[Array, Array]] = []
    lists: list[tuple[Array, Array, Array]] = []
    columns = [to_engine(x.column if isinstance(x, Ids) else x) for x in features]
    ops = ops_for(columns[0].values)
    if ops is not NUMPY and len(columns) > 1:
        columns = with_same_rows(columns, owner)
    for feature, column, block in zip(features, columns, blocks, strict=True):
        is_ids = isinstance(feature, Ids) and feature.encoding.mode != "int"
        ids = replace(feature, column=column) if isinstance(feature, Ids) else None
        if ids is None or not is_ids:
            column = column if ids is None else to_engine(ids.encoded())
            ids = _as_ids(column, block, dtype)
        if ids.encoding.mode == "one_hot":
            grids.append(_grid(replace(ids, column=_dense_ids(ids.column, block)), block, dtype))
        elif has_one_id_a_vector(ids.column):
            grids.append(_grid(ids, block, dtype))
        else:
            lists.append(_list(ids, block, dtype))
    rows = row_count(columns[0])
    if grids:
        places, values = (ops.concat(list(parts), 1) for parts in zip(*grids, strict=True))
        if not lists:
            return from_engine(Column(places, owner)), from_engine(Column(values, owner))
        row_of = ops.zeros_like(places) + ops.range(rows)[:, None]
        lists.insert(
            0, (ops.reshape(row_of, [-1]), ops.reshape(places, [-1]), ops.reshape(values, [-1]))
        )
    row_of, places, values = (ops.concat(list(parts), 0) for parts in zip(*lists, strict=True))
    if len(lists) > 1:
        order = ops.argsort(row_of)
        places, values = ops.gather(places, order), ops.gather(values, order)
    splits = (splits_from(ops.segment_sum(ops.ones_like(row_of), row_of, rows)),)
    first, second = (from_engine(Column(x, owner, splits=splits)) for x in (places, values))
    return first, second


def padded_cells(column: Column) -> Column:
    """Ragged ids or values as a matrix of one of a few widths, filled up with zeros."""
    if not column.splits:
        return column
    ops, (splits,) = ops_for(column.values), column.splits
    longest = ops.longest(splits[1:] - splits[:-1])
    if ops is NUMPY:
        return fit_to_length(column, int(_LENGTHS[_LENGTHS.searchsorted(longest)]))
    lengths = ops.cast(_LENGTHS, np.int64)
    place = ops.search(lengths, ops.reshape(longest - 1, [1]))
    return fit_to_length(column, ops.gather(lengths, place)[0])


def _as_ids(column: Column, block: Block, dtype: np.dtype) -> Ids:
    """Vectors that are made already, as counts of their columns."""
    ops, how = ops_for(column.values), Encoding("count", block.width, dtype)
    if column.indices is None:
        places = ops.zeros_like(column.values, np.int64) + ops.range(block.width)
        return Ids(column.with_values(places), how, column.values)
    return Ids(column.with_values(column.indices[:, -1]), how, column.values)


def _dense_ids(column: Column, block: Block) -> Column:
    """One id for each one-hot vector, so that those of a sequence keep their slots."""
    if column.is_dense:
        return column
    ops, shape = ops_for(column.values), [row_count(column), block.count]
    if column.indices is not None:
        _check_count(column.shape[1:], block, column.owner)
        places = ravel_index(column.indices, column.dense_shape)
        raised = ops.cast(column.values, np.int64) + 1
        ids = ops.segment_sum(raised, places, shape[0] * block.count) - 1
        return Column(ops.reshape(ids, shape), column.owner)
    splits = (column := without_missing(column)).splits[0]
    lengths = splits[1:] - splits[:-1]
    message = f"{column.owner} got a list of {{}}, where the model takes {block.count}. {_FIX}"
    ids = ops.raise_if(lengths != block.count, lengths, message, then=column.values)
    return Column(ops.reshape(ids, shape), column.owner)


def _grid(ids: Ids, block: Block, dtype: np.dtype) -> tuple[Array, Array]:
    column, how = ids.column, ids.encoding
    ops = ops_for(column.values)
    _check_count(column.shape[1:], block, column.owner)
    shape = [row_count(column), block.count]
    places = ops.reshape(ops.cast(column.values, np.int64), shape)
    is_lit = places >= 0
    places, values = places * ops.cast(is_lit, np.int64), ops.cast(is_lit, dtype)
    if ids.weights is not None:
        weights = ops.cast(ops.reshape(ids.weights, shape), dtype)
        values = ops.where(is_lit, weights, values)
    if how.column_weights is not None:
        values = values * ops.cast(ops.gather(how.column_weights(places), places), dtype)
    if ids.weights is not None or how.column_weights is not None:
        values = ops.cast(cast_checked(values, how.dtype, column.owner), dtype)
    return places + (block.start + block.width * np.arange(block.count)), values


def _list(ids: Ids, block: Block, dtype: np.dtype) -> tuple[Array, Array, Array]:
    """The row, the column and the value of each lit cell, in the order of the rows."""
    cells = to_engine(ids.encoded(sparse=True))
    ops, indices = ops_for(cells.values), cells.indices
    assert indices is not None
    inner = cells.shape[1:-1]
    _check_count(inner if len(cells.shape) > 1 else (0,), block, cells.owner)
    places, stride = indices[:, -1] + block.start, block.width
    for axis in range(len(inner), 0, -1):
        places = places + indices[:, axis] * stride
        stride = stride * cells.dense_shape[axis]
    return indices[:, 0], places, ops.cast(cells.values, dtype)


def _check_count(sizes: Sequence[int | None], block: Block, owner: str) -> None:
    if None in sizes or np.prod(np.array(sizes)) != block.count:
        raise ValueError(
            f"{owner} gives vectors in the shape {tuple(sizes)} for each row, where the model "
            f"takes {block.count}. {_FIX}"
        )
