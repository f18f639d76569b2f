"""Ids to one-hot, multi-hot, count and tf-idf vectors, dense or sparse."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from kprep.columns import Array, Column, cast_exact
from kprep.columns.numbers import is_float
from kprep.kernel.ids import REDUCING_MODES, cast_checked, drop_where, drops_missing
from kprep.kernel.layout import (
    encoded_shape,
    ravel_index,
    sparse_column,
    without_missing,
)
from kprep.kernel.ops import NUMPY, from_engine, ops_for, to_engine
from kprep.kernel.ops.protocol import Size
from kprep.settings import limits

OUTPUT_MODES = ("int", "one_hot", *REDUCING_MODES)
Arrays = TypeVar("Arrays", bound=Array | list[Array])


@dataclass(slots=True)
class Encoding:
    """How ids are to be given.

    Attributes:
        depth: The number of ids there are. In "int" mode, one more than the largest.
        column_weights: For "tf_idf", gives each column's factor in the engine of its argument.
    """

    mode: str
    depth: int
    dtype: np.dtype
    sparse: bool = False
    column_weights: Callable[[Array], Array] | None = None


@dataclass(slots=True)
class Ids:
    """Ids with their encoding still to come, so that no matrix is made unless one is wanted.

    Attributes:
        weights: What each id counts for, if not 1.
        is_taped: Whether the weights may be under a gradient tape, which NumPy would lose.
    """

    column: Column
    encoding: Encoding
    weights: Array | None = None
    is_taped: bool = False

    def encoded(self, sparse: bool | None = None) -> Column:
        """The ids themselves in "int" mode, else their vectors: `sparse` or as declared."""
        column, how = self.column, self.encoding
        if how.mode == "int":
            if how.dtype != np.int64 and ops_for(column.values).is_xla():
                # XLA cannot raise, so any id that might not fit is refused now.
                cast_exact(np.array([how.depth - 1]), how.dtype, column.owner)
            return encode_ids(from_engine(column), "int", 0, how.dtype)
        column = to_engine(column)
        sparse = how.sparse and ops_for(column.values).has_sparse if sparse is None else sparse
        factors = how.column_weights and how.column_weights(column.values)
        vectors = encode_ids(column, how.mode, how.depth, how.dtype, sparse, self.weights, factors)
        return vectors if self.is_taped else from_engine(vectors)


@dataclass(slots=True)
class _Rows:
    """Ids grouped by the output vector that they light.

    Attributes:
        ids: One row for each vector, or flat with `of_id` giving each id's vector.
        shape: The sizes of the axes that the vectors are laid out on.
        count: The number of vectors.
        splits: Ragged axes that remain around those.
    """

    ids: Array
    of_id: Array | None
    shape: list[Size]
    count: Size
    splits: tuple[Array, ...]


def encode_ids(
    column: Column,
    output_mode: str,
    depth: int,
    dtype: np.dtype,
    sparse: bool = False,
    count_weights: Array | None = None,
    idf_weights: Array | None = None,
) -> Column:
    """Encodes ids that are in `[0, depth)` or `DROPPED`.

    `count_weights` has the shape of `column.values`, and `idf_weights` has `depth` values.
    """
    if column.missing is not None and drops_missing(column, output_mode):
        if output_mode in REDUCING_MODES:
            column = column.with_values(drop_where(column.missing, column.values))
        elif not ops_for(column.values).is_xla():
            column = without_missing(column)
    if output_mode == "int":
        return column.with_values(cast_checked(column.values, dtype, column.owner))

    rows = _group(column, output_mode)
    ops = ops_for(rows.ids)
    is_binary = output_mode in ("one_hot", "multi_hot")
    # Sums in 16 bits stall at 256 or 2,048, and in 8 bits they wrap.
    summing = dtype if dtype.itemsize >= 4 else np.dtype("f4" if is_float(dtype) else "i8")
    if count_weights is not None:
        count_weights = ops.reshape(
            cast_checked(count_weights, summing, column.owner), ops.shape(rows.ids)
        )
    if idf_weights is not None:
        idf_weights = cast_checked(idf_weights, summing, column.owner)
    rows.ids = within_limit(rows.count, depth, dtype, sparse, column.owner, then=rows.ids)

    if sparse:
        positions, values = _cells(rows, depth, summing, is_binary, count_weights, idf_weights)
        values = cast_checked(values, dtype, column.owner)
        return sparse_column(values, positions, [*rows.shape, depth], rows.splits, column.owner)
    dense = ops.scatter(
        rows.ids,
        rows.of_id,
        (rows.count, depth),
        dtype if is_binary and ops is NUMPY else summing,
        is_binary,
        count_weights,
        idf_weights,
    )
    dense = ops.cast(dense, dtype) if is_binary else cast_checked(dense, dtype, column.owner)
    dense = dense if len(rows.shape) == 1 else ops.reshape(dense, [*rows.shape, depth])
    return Column(dense, column.owner, splits=rows.splits)


def _group(column: Column, output_mode: str) -> _Rows:
    ids, splits = column.values, column.splits
    ops = ops_for(ids)
    if column.indices is not None:
        shape = list(encoded_shape(column.dense_shape, output_mode, None)[:-1])
        # BCOO pads with indices past its shape.
        is_padding = column.indices[:, 0] >= column.dense_shape[0]
        rows = ravel_index(column.indices, shape)
        return _Rows(drop_where(is_padding, ids), rows, shape, math.prod(shape), ())
    sizes = ops.shape(ids)
    if splits and len(sizes) == 1 and output_mode != "one_hot":
        count = ops.shape(splits[-1])[0] - 1
        return _Rows(ids, ops.row_ids(splits[-1], sizes[0]), [count], count, splits[:-1])
    shape = list(encoded_shape(sizes, output_mode, None)[:-1])
    count = math.prod(shape)
    is_grid = len(sizes) == 2 and len(shape) == 1
    grid = ids if is_grid else ops.reshape(ids, [count, math.prod(sizes[len(shape) :])])
    return _Rows(grid, None, shape, count, splits)


def within_limit(
    count: Size, depth: int, dtype: np.dtype, sparse: bool, owner: str, then: Arrays
) -> Arrays:
    """Gives `then`, one array or several, unless a matrix of `count` rows would be too large."""
    most = (2**63 - 1 if sparse else limits.dense_bytes // dtype.itemsize) // max(depth, 1)
    if isinstance(count, int) and count <= most:
        return then
    fix = (
        "more cells than int64 can number. Use smaller batches or fewer columns."
        if sparse
        else f"more than the {limits.dense_bytes:,} bytes of kprep.limits.dense_bytes. Pass "
        "sparse=True, use smaller batches, or raise that limit."
    )
    message = f"{owner} would make {{}} rows of {depth:,} {dtype} values, {fix}"
    ops = ops_for(then[0] if isinstance(then, list) else then)
    return ops.raise_if_too_large(count > most, count, message, then=then)


def _cells(
    rows: _Rows,
    depth: int,
    dtype: np.dtype,
    is_binary: bool,
    weights: Array | None,
    idf_weights: Array | None,
) -> tuple[Array, Array]:
    """The sorted row-major positions of the lit cells, and their values."""
    ops = ops_for(rows.ids)
    positions = ops.cell_positions(rows.ids, rows.of_id, depth)
    order = ops.argsort(positions)
    positions = ops.gather(positions, order)
    starts = positions != ops.concat([np.full(1, -2, np.int64), positions], 0)[:-1]
    values = ops.cast(ops.ones_like(positions), dtype)
    if not is_binary:
        if weights is not None:
            values = ops.gather(ops.reshape(weights, [-1]), order)
        cell = ops.cumsum(ops.cast(starts, np.int64)) - 1
        values = ops.gather(ops.segment_sum(values, cell, ops.shape(cell)[0]), cell)
    if idf_weights is not None:
        values = values * ops.gather(idf_weights, positions % depth)
    lit = starts & (positions >= 0)
    if ops.is_xla():
        # XLA fixes the number of stored values, so the spare ones are zeros.
        return ops.maximum(positions, 0), ops.where(lit, values, ops.zeros_like(values))
    return ops.select(positions, lit), ops.select(values, lit)
