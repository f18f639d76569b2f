"""Quantiles: exact for up to `EXACT_VALUES` distinct values, then from a mergeable sketch."""

import copy
import heapq
import itertools
import math
from collections.abc import Sequence
from typing import Self

import numpy as np

from kprep.columns import Column
from kprep.columns.times import durations_as_floats, share_in_one_second
from kprep.stats.state import State, as_float64

EXACT_VALUES = 2**17
# No stream is long enough to pass this many levels, each of which doubles the count.
_MAX_LEVELS = 64
_MIN_PENDING = 2**14
_MAX_PARTS = 256

# Sorted distinct values, and how many values each stands for.
Weighted = tuple[np.ndarray, np.ndarray]


class Quantiles(State):
    """The quantiles of a column: exact for up to 131,072 distinct values, and then estimated.

    It counts each distinct value until there are too many, and then thins them out.
    Thinning to `size` values moves no rank by more than 1 / `size` of the values thinned. As in
    a binary counter, only summaries of one level are joined and thinned again, so the errors add
    up to less than `epsilon` in any order of merging.

    Args:
        epsilon: The largest error in a quantile's rank, as a share of all values.
        owner: The name that its errors give.

    >>> np.asarray(kprep.stats.Quantiles().update([1, 2, 3, 4]).boundaries(2)).tolist()
    [2.5]
    """

    def __init__(self, epsilon: float = 0.01, owner: str = "Quantiles") -> None:
        super().__init__(owner)
        if not 0 < epsilon <= 1:
            raise ValueError(f"{owner} got epsilon={epsilon!r}. Pass a share above 0, up to 1.")
        self.epsilon = epsilon
        self._size = max(EXACT_VALUES // 8, math.ceil(min(_MAX_LEVELS / epsilon, 2**60)))
        self.most_exact_values = max(EXACT_VALUES, 2 * self._size)
        self._exact: list[Weighted] = [(np.zeros(0), np.zeros(0, np.int64))]
        self._levels: dict[int, Weighted] = {}

    @property
    def is_exact(self) -> bool:
        """Whether it still holds every distinct value, so that no quantile is an estimate."""
        self._join_exact_parts()
        return not self._levels

    def weighted(self) -> Weighted:
        """The sorted distinct values that are kept, and how many values each stands for."""
        self._join_exact_parts()
        return _joined([*self._exact, *self._levels.values()])

    def boundaries(self, num_bins: int) -> list[float]:
        """The edges of up to `num_bins` bins of about equal size. Each lies between two values."""
        values, weights = self.weighted()
        starts = np.array(_bin_starts(weights, num_bins), np.int64)
        below, above = values[starts - 1], values[starts]
        with np.errstate(over="ignore", invalid="ignore"):
            middle = below / 2 + above / 2
            # float32 input meets the edge rounded, which must not bring it down to `below`.
            is_between = middle.astype(np.float32) > below.astype(np.float32)
        return np.where(is_between & np.isfinite(middle), middle, above).tolist()

    def _settings(self) -> object:
        return self.epsilon

    def _update(self, column: Column) -> None:
        values, weights = _tallied(column)
        size = math.prod(column.values.shape)
        self.seen += size
        self.missing += size - int(weights.sum())
        self._add([(values, weights)])

    def _merge(self, other: Self) -> None:
        for level, summary in list(other._levels.items()):
            self._carry(summary, level)
        self._add(other._exact)

    def _add(self, parts: Sequence[Weighted]) -> None:
        self._exact = [*self._exact, *parts]
        pending = sum(len(values) for values, _ in self._exact[1:])
        if pending > max(len(self._exact[0][0]), _MIN_PENDING) or len(self._exact) > _MAX_PARTS:
            self._join_exact_parts()

    def _join_exact_parts(self) -> None:
        values, weights = _joined(self._exact)
        if len(values) > self.most_exact_values:
            self._carry(_thinned((values, weights), self._size), 0)
            values, weights = values[:0].copy(), weights[:0].copy()
        self._exact = [(values, weights)]

    def _carry(self, summary: Weighted, level: int) -> None:
        while level in self._levels:
            summary = _thinned(_joined([self._levels.pop(level), summary]), self._size)
            level += 1
        self._levels[level] = summary


class DurationQuantiles(Quantiles):
    """Quantiles of durations, in seconds with their fractions."""

    def _update(self, column: Column) -> None:
        super()._update(durations_as_floats(column))

    def in_whole_seconds(self, num_bins: int) -> Quantiles | None:
        """The same, rounded down. None if that would merge more values than one bin holds."""
        values, weights = self.weighted()
        if share_in_one_second(values, weights) * num_bins > 1:
            return None
        whole = copy.copy(self)
        whole._exact = [_summed(np.floor(part), counts) for part, counts in self._exact]
        whole._levels = {n: _summed(np.floor(v), w) for n, (v, w) in self._levels.items()}
        return whole


def cut_points(state: Quantiles, parts: int) -> np.ndarray:
    """The finite values' quantiles at 0, 1 / `parts` and so on up to 1, as NumPy interpolates."""
    values, weights = state.weighted()
    values, ranks = values[np.isfinite(values)], np.cumsum(weights[np.isfinite(values)])
    if not len(values):
        raise ValueError(f"{state.owner} got no finite number to adapt to. Pass data that has one.")
    # In integers, so that a cut that falls on a value is that value exactly.
    steps, (whole, rest) = np.arange(parts + 1), divmod(int(ranks[-1]) - 1, parts)
    places, shares = steps * whole + steps * rest // parts, steps * rest % parts / parts
    low, high = (values[np.searchsorted(ranks, places + up, "right")] for up in (0, shares > 0))
    return np.where(low == high, low, low * (1 - shares) + high * shares)


def _tallied(column: Column) -> Weighted:
    values = column.values
    if (
        not column.is_strings
        and values.dtype.kind == "i"
        and column.missing is None
        and values.size
    ):
        lowest, highest = int(values.min()), int(values.max())
        # Integers that lie close together are counted without a sort.
        if highest - lowest < values.size and max(-lowest, highest) < 2**53:
            counts = np.bincount(np.subtract(values.ravel(), lowest, dtype=np.int64))
            held = np.flatnonzero(counts)
            return (held + lowest).astype(np.float64), counts[held]
    # float32 sorts in half the time, and NaN comes last.
    is_narrow = values.dtype == np.float32 and column.missing is None
    floats = np.sort(values if is_narrow else as_float64(column), axis=None)
    floats = floats[: floats.searchsorted(floats.dtype.type("nan"))].astype(np.float64, copy=False)
    starts = _run_starts(floats)
    return floats[starts], np.diff(starts, append=len(floats))


def _joined(parts: Sequence[Weighted]) -> Weighted:
    parts = [part for part in parts if len(part[0])] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    values, weights = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
    order = np.argsort(values, kind="stable")
    return _summed(values[order], weights[order])


def _summed(values: np.ndarray, weights: np.ndarray) -> Weighted:
    """Sorted values, each once, with the weights of equal ones added."""
    starts = _run_starts(values)
    return values[starts], np.add.reduceat(weights, starts)


def _run_starts(values: np.ndarray) -> np.ndarray:
    return np.flatnonzero(np.concatenate([[True], values[1:] != values[:-1]])[: len(values)])


def _thinned(summary: Weighted, size: int) -> Weighted:
    """Keeps the values at evenly spaced ranks, each with the weight of those dropped below it."""
    values, weights = summary
    ranks = np.cumsum(weights)
    kept = np.unique(np.searchsorted(ranks, np.linspace(0, ranks[-1], size + 1)))
    return values[kept], np.diff(ranks[kept], prepend=0)


def _bin_starts(weights: np.ndarray, num_bins: int) -> list[int]:
    """Where each bin but the first starts. A value that would fill a bin has one to itself."""
    if len(weights) <= num_bins:
        return list(range(1, len(weights)))
    heavy = _heavy_values(weights, num_bins)
    edges = [-1, *heavy, len(weights)]
    runs = [(a + 1, b) for a, b in itertools.pairwise(edges) if b > a + 1]
    shares = _share_out(num_bins - len(heavy), [weights[a:b] for a, b in runs])
    starts = set(heavy)
    for (first, end), bins in zip(runs, shares, strict=True):
        if bins:
            starts.update([first, *(first + cut for cut in _even_cuts(weights[first:end], bins))])
    # A run with no bin joins the one before it, and the first run the one after.
    return sorted(starts)[1:]


def _heavy_values(weights: np.ndarray, num_bins: int) -> list[int]:
    heavy: list[int] = []
    rest = int(weights.sum())
    if int(weights.max()) * num_bins < rest:
        return heavy
    for position in np.argsort(-weights, kind="stable")[: num_bins - 1].tolist():
        if int(weights[position]) * (num_bins - len(heavy)) < rest:
            break
        heavy.append(position)
        rest -= int(weights[position])
    return sorted(heavy)


def _share_out(bins: int, runs: list[np.ndarray]) -> list[int]:
    """Gives each run of light values a bin, heaviest first, and the rest to the fullest bins."""
    totals, shares = [int(run.sum()) for run in runs], [0] * len(runs)
    queue = [(-math.inf, -total, index) for index, total in enumerate(totals)]
    heapq.heapify(queue)
    for _ in range(bins):
        *_, index = heapq.heappop(queue)
        shares[index] += 1
        if shares[index] < len(runs[index]):
            heapq.heappush(queue, (-totals[index] / shares[index], 0, index))
    return shares


def _even_cuts(weights: np.ndarray, bins: int) -> list[int]:
    """The gaps between values that are nearest to even ranks, each used once."""
    ranks = np.concatenate([[0], np.cumsum(weights)])
    targets = np.arange(1, bins) * (ranks[-1] / bins)
    above = np.searchsorted(ranks, targets)
    nearest = above - (targets - ranks[above - 1] < ranks[above] - targets)
    steps = np.arange(1, bins)
    slack = np.maximum.accumulate(np.clip(nearest - steps, 0, len(weights) - bins))
    return (slack + steps).tolist()
