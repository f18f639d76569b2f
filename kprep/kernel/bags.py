"""Lists of ids as the dense grids in which they reach an embedding table.

A grid holds each id plus one, so that 0 is no id. Zeros then pad it, as they do any other input
of a model's compiled part.
"""

import numpy as np

from kprep.columns import Array, Column
from kprep.columns.layout import dense_if_even
from kprep.kernel.declared import with_same_rows
from kprep.kernel.ids import DROPPED, as_integers, drop_where, raise_if_missing
from kprep.kernel.layout import as_lists, splits_from
from kprep.kernel.ops import ops_for
from kprep.kernel.ops.protocol import Size
from kprep.kernel.padding import fit_to_length
from kprep.kernel.scale import as_numbers
from kprep.settings import limits

_SHORTEST = 8
_DOUBLINGS = _SHORTEST << np.arange(40, dtype=np.int64)
# SplitMix64's step and factors. A saved table depends on them.
_STEP = np.uint64(0x9E3779B97F4A7C15)
_FACTORS = (np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB))


def round_length(length: Size) -> Size:
    """The next power of two, from 8. XLA compiles a step again for each length that it meets."""
    if isinstance(length, int):
        return max(_SHORTEST, 1 << (length - 1).bit_length())
    ops = ops_for(length)
    return ops.total(ops.cast(length > _DOUBLINGS, np.int64) * _DOUBLINGS) + _SHORTEST


def as_bags(column: Column) -> Column:
    """The column as dense or ragged lists on its last axis."""
    rank = len(column.shape)
    if rank == 1 and column.is_dense and column.is_blank:
        # Lists that are all missing are read as one missing value a row.
        empty = np.zeros(column.values.shape[0] + 1, np.int64)
        return Column(np.zeros(0, np.int64), column.owner, splits=(empty,))
    is_nested = not column.is_dense and rank > 2 and (column.is_sparse or column.values.shape[1:])
    if rank < 2 or is_nested:
        raise _not_bags(column)
    return as_lists(column) if column.is_sparse else column


def _not_bags(column: Column) -> ValueError:
    return ValueError(
        f"{column.owner} got shape {column.shape}. Give a list of ids for each row, as in "
        "[[3, 1], [2]]. Only the last axis may vary in length."
    )


def ids_below(column: Column, depth: int, mask_zero: bool) -> Column:
    """Int64 ids in `[0, depth)`, with `DROPPED` for padding and for what is missing."""
    column, broken = as_integers(column)
    given = column.values
    ops = ops_for(given)
    ids = drop_where(broken, drop_where(column.missing, ops.cast(given, np.int64)))
    outside = (ids < DROPPED) | (ids >= depth)
    if ops.dtype(given) == np.uint64:
        outside |= given >= np.uint64(2**63)
    message = (
        f"{column.owner} got id {{}}, outside [0, {depth}). Give its table a row for every id, "
        "and pad with -1 if at all."
    )
    ids = ops.raise_if(outside, given, message, then=ids)
    return column.with_values(drop_where(outside | (ids == 0) if mask_zero else outside, ids))


def each_once(ids: Column) -> Column:
    """The ids of each row in rising order, with those that repeat dropped."""
    lists = as_lists(ids)
    ops, (splits,) = ops_for(lists.values), lists.splits
    (count,) = ops.shape(lists.values)
    rows, order = ops.row_ids(splits, count), ops.argsort(lists.values)
    values = ops.gather(lists.values, ops.gather(order, ops.argsort(ops.gather(rows, order))))
    before = ops.concat([np.full(1, DROPPED, np.int64), values], 0)[:-1]
    repeats = (values == before) & (ops.range(count) != ops.gather(splits, rows))
    return ids.with_values(ops.reshape(drop_where(repeats, values), ops.shape(ids.values)))


def id_grid(ids: Column, rounds: bool) -> Array:
    """Every id. With `rounds`, and always for ragged lists, the width is one of a few."""
    return _padded(ids.with_values(ids.values + 1), rounds)


def history_grid(ids: Column, length: int) -> Array:
    """The last `length` ids of each row, in their order and from the left."""
    lists = as_lists(ids)
    values, (splits,) = lists.values, lists.splits
    ops = ops_for(values)
    count, rows = ops.shape(values)[0], ops.shape(splits)[0] - 1
    message = f"{ids.owner} would make {{}} histories of {length:,} ids, {_past_the_limit()}"
    is_past = rows > limits.dense_bytes // (8 * length)
    values = ops.raise_if_too_large(is_past, rows, message, then=values)
    # By sums and not by selecting, as XLA must know every size.
    is_kept, of_id = values >= 0, ops.row_ids(splits, count)
    kept_before = splits_from(ops.cast(is_kept, np.int64))
    edges = ops.gather(kept_before, splits)
    first = ops.maximum(edges[:-1], edges[1:] - length)
    places = kept_before[:-1] - ops.gather(first, of_id)
    is_kept &= places >= 0
    zero = np.int64(0)
    cells = ops.where(is_kept, of_id * length + places, zero)
    flat = ops.segment_sum(ops.where(is_kept, values + 1, zero), cells, rows * length)
    return ops.reshape(flat, [rows, length])


def _past_the_limit() -> str:
    return (
        f"more than the {limits.dense_bytes:,} bytes of kprep.limits.dense_bytes. Use shorter "
        "histories or smaller batches, or raise that limit."
    )


def several_hashes(grid: Array, count: int, depth: int) -> Array:
    """A grid of wide hashes as `count` independent ids below `depth` each, on a new last axis."""
    ops = ops_for(grid)
    steps = np.arange(1, count + 1, dtype=np.uint64) * _STEP
    mixed = ops.bitcast(grid, np.uint64)[..., None] + steps
    for bits, factor in zip((30, 27), _FACTORS, strict=True):
        mixed = (mixed ^ ops.shift_right(mixed, np.uint64(bits))) * factor
    mixed = mixed ^ ops.shift_right(mixed, np.uint64(31))
    ids = ops.bitcast(ops.modulo(mixed, depth), np.int64)
    return ops.where(grid[..., None] > 0, ids + 1, np.int64(0))


def weight_grid(ids: Column, weights: Column, rounds: bool, dtype: str) -> Array:
    """The weights of what `ids_below` gave, in the places of `id_grid`."""
    weights = as_numbers(weights)
    message = (
        f"{ids.owner} got weights of shape {weights.shape} for ids of shape {ids.shape}. Give one "
        "weight for each id, in lists of the same lengths."
    )
    pairs = zip(ids.shape, weights.shape, strict=False)
    if len(ids.shape) != len(weights.shape) or any(None not in p and p[0] != p[1] for p in pairs):
        raise ValueError(message)
    ops, layout = ops_for(ids.values), ids
    ids, weights = with_same_rows([_all_ragged(ids), _all_ragged(weights)], ids.owner)
    values = weights.values
    for ours, theirs in zip(ids.splits, weights.splits, strict=True):
        lengths = ours[1:] - ours[:-1]
        detail = f"{message} A list of {{}} ids has another number."
        values = ops.raise_if(lengths != theirs[1:] - theirs[:-1], lengths, detail, then=values)
    values = ops.cast(values, dtype)
    is_missing = ops.isnan(values)
    is_missing = is_missing if weights.missing is None else is_missing | weights.missing
    detail = f"{ids.owner} got a missing weight ({{}}) for an id. Fill it, or leave the id out."
    values = raise_if_missing(is_missing & (ids.values >= 0), detail, then=values)
    return _padded(layout.with_values(ops.reshape(values, ops.shape(layout.values))), rounds)


def _all_ragged(column: Column) -> Column:
    """The column with flat values, and splits for every axis past the first."""
    ops, splits = ops_for(column.values), column.splits
    count, *sizes = ops.shape(column.values)
    for size in sizes:
        splits, count = (*splits, ops.range(count + 1) * size), count * size
    missing = None if column.missing is None else ops.reshape(column.missing, [count])
    return Column(ops.reshape(column.values, [count]), column.owner, missing, splits)


def _padded(lists: Column, rounds: bool) -> Array:
    ops = ops_for(lists.values)
    if lists.is_dense:
        width = ops.shape(lists.values)[-1]
        return fit_to_length(lists, round_length(width)).values if rounds else lists.values
    splits = lists.splits[-1]
    grid = dense_if_even(fit_to_length(lists, round_length(ops.longest(splits[1:] - splits[:-1]))))
    if not grid.is_dense:
        raise _not_bags(lists)
    return grid.values
