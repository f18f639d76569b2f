"""Sums of labels by value, over the rows that each row is allowed to see.

A matrix of sums has the count in its first column, then the sum of each target, then the sum of
each one's square. Targets are measured from the label's mean, so that no digits cancel.
"""

from collections.abc import Iterator

import numpy as np

from kprep.columns import Array

# Any seed but those that users shuffle their own rows with.
_FOLD_SEED = 0x7A6E7


def as_sums(targets: np.ndarray) -> np.ndarray:
    """The sums of each row by itself. A row of NaN has none."""
    sums = np.concatenate([np.ones((len(targets), 1)), targets, targets**2], axis=1)
    sums[np.isnan(targets[:, 0])] = 0
    return sums


def sums_by(ids: np.ndarray, sums: np.ndarray, size: int) -> np.ndarray:
    return np.stack([np.bincount(ids, column, size) for column in sums.T], axis=1)


def mean_and_variance(sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Both are 0 where there is no row."""
    means, squares = np.split(sums[..., 1:] / np.maximum(sums[..., :1], 1), 2, axis=-1)
    variances = squares - means**2
    # What is left of equal labels is rounding.
    return means, np.where(variances > 1e-12 * squares, variances, 0)


def smoothed(sums: np.ndarray, overall: np.ndarray, smooth: float | str) -> np.ndarray:
    """Each mean, drawn toward the mean of `overall` as if by `smooth` more rows."""
    counts = sums[:, :1]
    means, variances = mean_and_variance(sums)
    prior, prior_variance = mean_and_variance(overall)
    if isinstance(smooth, str):
        evidence, doubt = counts * prior_variance, variances
    else:
        evidence, doubt = counts, np.array(smooth, np.float64)
    weights = evidence / np.where(evidence > 0, evidence + doubt, 1)
    return prior + weights * (means - prior)


def folds_of(rows: int, num_folds: int) -> np.ndarray:
    """By position alone, and mixed, as rows often come in a cycle."""
    return np.random.default_rng(_FOLD_SEED).permutation(rows) % num_folds


def from_other_folds(
    ids: np.ndarray, sums: np.ndarray, num_folds: int
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """For each fold: its rows, and the other folds' sums for each row's id and for all ids."""
    folds, size = folds_of(len(ids), num_folds), int(ids.max(initial=0)) + 1
    for fold in range(min(num_folds, len(ids))):
        rows, others = np.flatnonzero(folds == fold), np.flatnonzero(folds != fold)
        by_id = sums_by(ids[others], sums[others], size)
        yield rows, by_id[ids[rows]], by_id.sum(0)


class History:
    """Rows with times, which tells the sums of those that came strictly before a given time."""

    def __init__(self, ids: np.ndarray, times: np.ndarray, sums: np.ndarray) -> None:
        self._times, ranks = np.unique(times, return_inverse=True)
        places = self._place(ids, ranks)
        order = np.argsort(places, kind="stable")
        self._places, self._running = places[order], _running(sums[order])
        self._overall = _running(sums_by(ranks, sums, len(self._times)))

    def _place(self, ids: np.ndarray, ranks: np.ndarray | int) -> np.ndarray:
        return ids.astype(np.int64) * (len(self._times) + 1) + ranks

    def before(self, ids: np.ndarray, times: Array) -> tuple[np.ndarray, np.ndarray]:
        """The sums for each id, and those for all ids."""
        ranks = np.searchsorted(self._times, times)
        first, end = (np.searchsorted(self._places, self._place(ids, at)) for at in (0, ranks))
        return self._running[end] - self._running[first], self._overall[ranks]


def _running(sums: np.ndarray) -> np.ndarray:
    return np.concatenate([np.zeros((1, sums.shape[1])), np.cumsum(sums, axis=0)])


class RunningSums:
    """`History` for batches that come in the order of their times. Memory follows the ids."""

    def __init__(self, num_ids: int, width: int) -> None:
        self._by_id, self._overall = np.zeros((num_ids, width)), np.zeros(width)
        # Rows of the latest time, which the next batch may share.
        self._latest: list[tuple[np.ndarray, np.ndarray]] = []
        self.latest_time = -np.inf

    def advance(
        self, ids: np.ndarray, times: np.ndarray, sums: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Gives what `History.before` would for these rows, and takes them in."""
        by_id, overall = History(ids, times, sums).before(ids, times)
        tied = int(np.searchsorted(times, self.latest_time, "right"))
        by_id[:tied] += self._by_id[ids[:tied]]
        overall[:tied] += self._overall
        if tied == len(ids):
            self._latest.append((ids, sums))
            return by_id, overall
        for earlier in self._latest:
            self._add(*earlier)
        by_id[tied:] += self._by_id[ids[tied:]]
        overall[tied:] += self._overall
        self.latest_time = times[-1]
        last = int(np.searchsorted(times, self.latest_time))
        self._add(ids[:last], sums[:last])
        self._latest = [(ids[last:], sums[last:])]
        return by_id, overall

    def _add(self, ids: np.ndarray, sums: np.ndarray) -> None:
        np.add.at(self._by_id, ids, sums)
        self._overall += sums.sum(0)
