"""Crosses of features: each row's Cartesian product, hashed to bins."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import cast

import numpy as np

from kprep.columns import Array, Column, Shape
from kprep.kernel import fingerprint
from kprep.kernel.blocks import Blockwise, can_compile, in_cache
from kprep.kernel.declared import with_same_rows
from kprep.kernel.ids import REDUCING_MODES, as_integers, drop_where
from kprep.kernel.in_tf_data import Compiled, in_pieces
from kprep.kernel.layout import (
    as_lists,
    is_single_column,
    sparse_column,
    splits_from,
    without_missing,
)
from kprep.kernel.ops import NUMPY, TENSORFLOW, Ops, in_tf_data, ops_for
from kprep.kernel.ops.protocol import Size, T
from kprep.payback import Payback
from kprep.settings import limits

# XLA beats NumPy from this many ids a call, and compiling costs as much as so many in all.
_LEAST_COMPILED = 2**17
_payback = Payback(2**22)
_EMPTY_KEY = fingerprint.EMPTY_STRING.astype(np.int64)


def crossed_shape(shapes: Sequence[Shape], output_mode: str, owner: str) -> Shape:
    """The shape of the crossed ids. Past rank 1, an input's last axis is its row's list."""
    rank = max(map(len, shapes))
    leading = [tuple(shape[:-1] if len(shape) > 1 else shape) for shape in shapes]
    known = [[size for size in axis if size is not None] for axis in zip(*leading, strict=False)]
    if len({len(shape) for shape in leading}) > 1 or any(
        size != sizes[0] for sizes in known for size in sizes
    ):
        raise ValueError(
            f"{owner} got inputs of shapes {[tuple(shape) for shape in shapes]}. Give every "
            "input the same rows; only the last axis, a row's list, may differ."
        )
    rows = tuple(sizes[0] if sizes else None for sizes in known)
    if rank < 2:
        return (*rows, 1) if output_mode in REDUCING_MODES else rows
    lengths: list[Size] = [shape[-1] for shape in shapes if len(shape) > 1]
    return (*rows, None if any(n is None for n in lengths) else math.prod(lengths))


def cross_columns(
    columns: Sequence[Column], num_bins: int, output_mode: str, dtype: str = "int64"
) -> Column:
    """The crossed ids. `dtype` holds any bin, and is a hint that spares large batches a cast."""
    owner = columns[0].owner
    shape = crossed_shape([column.shape for column in columns], output_mode, owner)
    keyed, broken = zip(*map(_keys, columns), strict=True)
    is_reducing = output_mode in REDUCING_MODES
    lose_items = [
        column.missing is not None
        and (bool(column.splits) or column.from_lists)
        and len(column.shape) == 2
        and (is_reducing or not is_single_column(column.shape))
        for column in keyed
    ]
    if any(lose_items) or not all(column.is_dense for column in keyed):
        return _cross_lists(keyed, lose_items, num_bins, output_mode)

    ops = ops_for(keyed[0].values)
    keys = _combinations([column.values for column in keyed], owner)
    ids = _bins(keys, num_bins, dtype)
    if any(marks is not None for marks in broken):
        marks = [
            ops.zeros_like(column.values, bool) if marks is None else marks
            for column, marks in zip(keyed, broken, strict=True)
        ]
        ids = drop_where(functools.reduce(operator.or_, _combinations(marks, owner)), ids)
    if len(shape) > len(ids.shape):
        ids = ids[..., None]
    return Column(ids, owner)


def is_one_id_a_row(column: Column) -> bool:
    """Whether `cross_together` takes it."""
    is_plain = column.is_dense and column.missing is None and not column.is_strings
    return is_plain and column.shape[1:] == (1,) and column.values.dtype == np.int64


def cross_together(crosses: Sequence[Sequence[Column]], num_bins: int, owner: str) -> list[Array]:
    """The ids of crosses of equally many features, in about the ops that one of them takes."""
    ops, count = ops_for(crosses[0][0].values), len(crosses[0])
    columns = with_same_rows([column for cross in crosses for column in cross], owner)
    keys = [ops.concat([x.values for x in columns[place::count]], 1) for place in range(count)]
    ids = _fold(keys, num_bins)
    return [ids[:, place : place + 1] for place in range(len(crosses))]


def _keys(column: Column) -> tuple[Column, Array | None]:
    """What stands for each value in a cross: an integer itself, or a string's fingerprint."""
    if column.is_strings:
        keys = ops_for(column.values).fingerprint_strings(column.values)
        return column.with_values(keys, column.missing), None
    column, broken = as_integers(column)
    if column.missing is None:
        return column, broken
    ops = ops_for(column.values)
    keys = ops.where(column.missing, _EMPTY_KEY, ops.cast(column.values, np.int64))
    return column.with_values(keys, column.missing), broken


def _combinations(features: list[Array], owner: str) -> list[Array]:
    """Each dense feature repeated to line up with the others, the last varying fastest."""
    ops = ops_for(features[0])
    if max(len(feature.shape) for feature in features) < 2:
        return _with_same_rows(features, owner) if features[0].shape else features
    features = [x if len(x.shape) > 1 else x[:, None] for x in _with_same_rows(features, owner)]
    if all(is_single_column(feature.shape) for feature in features):
        return features
    rows = ops.shape(features[0])[:-1]
    lengths = [ops.shape(feature)[-1] for feature in features]
    size = math.prod([n if isinstance(n, int) else ops.cast(n, np.float64) for n in rows + lengths])
    features = _within_limit(ops, size, features, owner)
    combined = []
    for axis, feature in enumerate(features):
        alone = [length if other == axis else 1 for other, length in enumerate(lengths)]
        grid = ops.broadcast_to(ops.reshape(feature, rows + alone), rows + lengths)
        combined.append(ops.reshape(grid, [*rows, math.prod(lengths)]))
    return combined


def _with_same_rows(features: list[Array], owner: str) -> list[Array]:
    """In a graph the batch sizes are not known yet, and a batch of one would broadcast."""
    ops, rows = ops_for(features[0]), slice(max(len(features[0].shape) - 1, 1))
    if ops is NUMPY or all(None not in tuple(x.shape[rows]) for x in features):
        return features
    message = f"{owner} got inputs that differ in their number of rows, one having {{}}."
    for first, *others in zip(*(ops.shape(x)[rows] for x in features), strict=True):
        for size in others:
            differs = size != first
            features = ops.raise_if(differs, size, message, then=features)
    return features


def _cross_lists(
    columns: Sequence[Column], lose_items: list[bool], num_bins: int, output_mode: str
) -> Column:
    owner, ops = columns[0].owner, ops_for(columns[0].values)
    if any(len(column.shape) > 2 for column in columns):
        raise ValueError(
            f"{owner} got shapes {[column.shape for column in columns]}. Ragged and sparse "
            "features cross as one list a row, so give them rank 2."
        )
    if ops.is_xla():
        raise ValueError(
            f"{owner} cannot cross ragged or sparse features under XLA, as the number of ids is "
            "not fixed. Cross them before the compiled step, or pass jit_compile=False."
        )
    lists = [
        without_missing(as_lists(column)) if loses else as_lists(column)
        for column, loses in zip(columns, lose_items, strict=True)
    ]
    lengths = _with_same_rows([c.splits[0][1:] - c.splits[0][:-1] for c in lists], owner)
    # In floats, as a product of lengths can wrap in int64.
    size = ops.total(math.prod([ops.cast(length, np.float64) for length in lengths]))
    splits = splits_from(_within_limit(ops, size, cast(Array, math.prod(lengths)), owner))
    count = splits[-1]
    rows = ops.row_ids(splits, count)
    rank_in_row = ops.range(count) - ops.gather(splits, rows)
    keys: list[Array] = []
    for column, length in zip(lists[::-1], lengths[::-1], strict=True):
        length = ops.gather(length, rows)
        item = ops.gather(column.splits[0], rows) + rank_in_row % length
        keys.insert(0, ops.gather(column.values, item))
        rank_in_row = rank_in_row // length
    ids = _bins(keys, num_bins)
    if output_mode in REDUCING_MODES or not any(column.is_sparse for column in columns):
        return Column(ids, owner, splits=(splits,))
    sizes = ops.shape(ids)
    crossed = sparse_column(ids, ops.range(sizes[0]), sizes, (splits,), owner)
    crossed_width = crossed_shape([column.shape for column in columns], "int", owner)[-1]
    if crossed_width is not None:
        crossed.dense_shape = (crossed.dense_shape[0], crossed_width)
    return crossed


def _within_limit(ops: Ops, size: Size, then: T, owner: str) -> T:
    message = (
        f"{owner} would cross lists into {{}} ids, more than the {limits.crossed_ids:,} of "
        "kprep.limits.crossed_ids. Shorten the lists, use smaller batches, or raise that limit "
        "(with sparse=True for a wide output)."
    )
    shown = int(size) if ops_for(size) is NUMPY else size
    return ops.raise_if_too_large(size > limits.crossed_ids, shown, message, then=then)


def _bins(keys: list[Array], num_bins: int, dtype: str = "int64") -> Array:
    if ops_for(keys[0]) is TENSORFLOW and in_tf_data():
        return _in_tf_data(num_bins)(keys)
    if ops_for(keys[0]) is not NUMPY:
        return _fold(keys, num_bins)
    size = keys[0].size
    if size >= _LEAST_COMPILED and can_compile() and _payback.is_due((num_bins, dtype), size):
        return _compiled(num_bins, dtype)(keys)
    return in_cache(lambda *parts: _fold(parts, num_bins), keys)


def _fold(keys: Sequence[Array], num_bins: int) -> Array:
    ops = ops_for(keys[0])
    crossed: Array = fingerprint.CROSS_SEED
    for key in keys:
        crossed = fingerprint.concatenate(
            ops, crossed, ops.bitcast(ops.cast(key, np.int64), "uint64")
        )
    return ops.bitcast(ops.modulo(crossed, num_bins), np.int64)


@functools.lru_cache(maxsize=256)
def _compiled(num_bins: int, dtype: str) -> Blockwise:
    return Blockwise(lambda *keys: _fold(keys, num_bins), dtype)


@functools.lru_cache(maxsize=256)
def _in_tf_data(num_bins: int) -> Compiled:
    def fold(*keys: Array) -> Array:
        return _fold(keys, num_bins)

    return Compiled(lambda *keys: in_pieces(fold, keys), fold)
