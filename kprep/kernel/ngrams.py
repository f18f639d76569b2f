"""Strings to the hash bins of their character n-grams."""

import numpy as np

from kprep.columns import Array, Column
from kprep.kernel.characters import SPACE, Characters
from kprep.kernel.fingerprint import K1, K2, U
from kprep.kernel.layout import splits_from
from kprep.kernel.ops import ops_for
from kprep.kernel.unicode_forms import replacements


def ngram_bins(strings: Array, size: int, num_bins: int, owner: str) -> Column:
    """A list of bins for each string, which is folded in case and has a space put at each end."""
    text = Characters.of(strings).replaced(replacements(True, False))
    ops, lengths = text.ops, text.lengths
    # A string that is shorter than an n-gram has one all the same, unless it is empty.
    counts = ops.where(lengths > 0, ops.maximum(lengths + (3 - size), np.int64(1)), np.int64(0))
    splits = splits_from(counts)
    rows = ops.row_ids(splits, splits[-1])
    start, end = ops.gather(text.splits, rows), ops.gather(text.splits, rows + 1)
    first = start + ops.range(splits[-1]) - ops.gather(splits, rows) - 1
    hashed = ops.zeros_like(first, U) + K2
    for offset in range(size):
        places = first + offset
        points = text.at(places, (places >= start) & (places < end))
        points = ops.where(points < 0, np.int64(SPACE), points)
        hashed = (hashed ^ ops.cast(points, U)) * K1
        hashed = hashed ^ ops.shift_right(hashed, U(32))
    return Column(ops.bitcast(ops.modulo(hashed, num_bins), np.int64), owner, splits=(splits,))


def unit_weights(bins: Column, num_bins: int) -> Array:
    """What each of a list's bins must count for, so that their counts have length 1."""
    ops = ops_for(bins.values)
    (size,) = ops.shape(bins.values)
    rows = ops.row_ids(bins.splits[0], size) if bins.splits else ops.zeros_like(bins.values)
    cells = rows * num_bins + bins.values
    cells = ops.gather(cells, ops.argsort(cells))
    is_new = cells != ops.concat([np.full(1, -1, np.int64), cells], 0)[:-1]
    numbers = ops.cumsum(ops.cast(is_new, np.int64)) - 1
    # A cell that is lit n times adds n for each, and so its square.
    repeats = ops.gather(ops.segment_sum(ops.ones_like(numbers), numbers, size), numbers)
    count = ops.shape(bins.splits[0])[0] if bins.splits else 1
    squares = ops.gather(ops.segment_sum(repeats, rows, count), rows)
    return 1 / ops.sqrt(ops.cast(squares, np.float64))
