"""Many features side by side, as the lit cells of one matrix."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from kprep.columns import Array, Column
from kprep.kernel.declared import row_count, with_same_rows
from kprep.kernel.encode import Encoding, Ids, within_limit
from kprep.kernel.ids import DROPPED, REDUCING_MODES
from kprep.kernel.layout import has_one_id_a_vector
from kprep.kernel.ops import NUMPY, has_dropped, ops_for, to_engine, uses_tensorflow

# A vector this wide is copied into place, as a lit cell takes an int64 beside its value.
_WIDE = 16


def side_by_side(
    features: Sequence[Ids | Column], dtype: np.dtype, sparse: bool, owner: str
) -> Ids | Column:
    """Each feature gets the next columns: one for each of its ids, or for each of its numbers.

    The result is lit cells, unless wide vectors fill so much of it that the matrix is smaller.
    """
    features = [x if _is_one_vector_a_row(x) else as_matrix(x) for x in features]
    vectors = {n: x for n, x in enumerate(features) if isinstance(x, Column) and _is_wide(x)}
    if sparse or not vectors or uses_tensorflow():
        return _lit_cells(features, dtype, sparse, owner)
    widths = [x.encoding.depth if isinstance(x, Ids) else x.shape[1] or 0 for x in features]
    if 3 * sum(widths[n] for n in vectors) < sum(widths):
        return _lit_cells(features, dtype, sparse, owner)
    for n, vector in vectors.items():
        unlit = Column(np.full((len(vector.values), 1), DROPPED), owner)
        features[n] = Ids(unlit, Encoding("count", widths[n], dtype))
    matrix = np.require(_lit_cells(features, dtype, False, owner).encoded().values, None, "W")
    with np.errstate(over="ignore"):
        for n, vector in vectors.items():
            matrix[:, sum(widths[:n]) : sum(widths[: n + 1])] = vector.values
    return Column(matrix, owner)


def _is_wide(column: Column) -> bool:
    return column.is_in_numpy and column.is_dense and column.values.shape[1] >= _WIDE


def _lit_cells(features: Sequence[Ids | Column], dtype: np.dtype, sparse: bool, owner: str) -> Ids:
    columns = [to_engine(x.column if isinstance(x, Ids) else x) for x in features]
    ops = ops_for(columns[0].values)
    summing = dtype if dtype.itemsize >= 4 else np.dtype(np.float32)
    rows = row_count(columns[0])
    if ops is not NUMPY:
        columns = with_same_rows(columns, owner)

    # Single ids and dense numbers, each with the output columns that they start at or fill.
    singles: list[Array] = []
    starts: list[int] = []
    numbers: list[Array] = []
    places: list[int] = []
    cells: list[tuple[Array, Array, Array]] = []
    start = 0
    for feature, column in zip(features, columns, strict=True):
        how = feature.encoding if isinstance(feature, Ids) else None
        width = how.depth if how else column.shape[1] or 0
        if how is None and column.is_dense:
            numbers.append(ops.cast(column.values, summing))
            places += range(start, start + width)
        elif how and how.mode != "tf_idf" and has_one_id_a_vector(column):
            singles.append(ops.cast(column.values, np.int64))
            starts.append(start)
        else:
            if isinstance(feature, Ids):
                own = replace(feature.encoding, dtype=summing)
                column = to_engine(Ids(column, own, feature.weights).encoded(sparse=True))
            assert column.indices is not None
            row_of, place = column.indices[:, 0], column.indices[:, 1]
            cells.append((row_of, place + start, ops.cast(column.values, summing)))
        start += width

    counts = Encoding("count", start, dtype, sparse)
    grid: list[tuple[Array, Array]] = []
    if singles:
        ids = _shifted(ops.concat(singles, 1), np.array(starts))
        if not (numbers or cells):
            return Ids(Column(ids, owner), Encoding("multi_hot", start, dtype, sparse))
        grid.append((ids, ops.ones_like(ids, summing)))
    if numbers:
        weights = ops.concat(numbers, 1)
        grid.append((ops.zeros_like(weights, np.int64) + np.array(places, np.int64), weights))
    if grid:
        ids, weights = (ops.concat(list(parts), 1) for parts in zip(*grid, strict=True))
        if not cells:
            return Ids(Column(ids, owner), counts, weights)
        row_of = ops.zeros_like(ids) + ops.range(rows)[:, None]
        cells.insert(
            0, (ops.reshape(row_of, [-1]), ops.reshape(ids, [-1]), ops.reshape(weights, [-1]))
        )
    row_of, ids, weights = (ops.concat(list(parts), 0) for parts in zip(*cells, strict=True))
    return Ids(Column(ids, owner, indices=row_of[:, None], dense_shape=(rows, 1)), counts, weights)


def within_limit_together(features: Sequence[Ids | Column], owner: str) -> list[Ids | Column]:
    """Features that stay apart, checked to have the same rows and to fit the limit as one."""
    columns = [x.column if isinstance(x, Ids) else x for x in features]
    if not all(isinstance(column, Column) and column.shape for column in columns):
        return list(features)
    if not all(ops_for(column.values).is_eager() for column in columns):
        columns = with_same_rows(list(map(to_engine, columns)), owner)
    encodings = [x.encoding if isinstance(x, Ids) else None for x in features]
    dense = {
        n: how for n, how in enumerate(encodings) if how and how.mode != "int" and not how.sparse
    }
    if len(dense) > 1:
        width, dtype = sum(how.depth for how in dense.values()), dense[min(dense)].dtype
        rows, ids = row_count(columns[min(dense)]), [columns[n].values for n in dense]
        checked = within_limit(rows, width, dtype, False, owner, ids)
        for n, values in zip(dense, checked, strict=True):
            columns[n] = columns[n].with_values(values, columns[n].missing)
    return [
        replace(x, column=column) if isinstance(x, Ids) else column
        for x, column in zip(features, columns, strict=True)
    ]


def _is_one_vector_a_row(feature: Ids | Column) -> bool:
    if not isinstance(feature, Ids):
        return False
    shape, mode = feature.column.shape, feature.encoding.mode
    return len(shape) == 2 and (mode in REDUCING_MODES or (mode == "one_hot" and shape[1] == 1))


def as_matrix(feature: Ids | Column) -> Column:
    column = feature.encoded() if isinstance(feature, Ids) else feature
    shape = column.shape
    if len(shape) != 2 or shape[1] is None or column.is_strings:
        raise ValueError(
            f"{column.owner} gives {'strings' if column.is_strings else shape}, which cannot be "
            'joined to other features. Encode it, or use output_mode="dict".'
        )
    return column


def _shifted(ids: Array, starts: np.ndarray) -> Array:
    ops = ops_for(ids)
    if ops is NUMPY and not has_dropped(ids):
        return ids + starts
    return ops.where(ids < 0, np.int64(DROPPED), ids + starts)
