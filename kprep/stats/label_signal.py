"""How much of a label the values of columns explain, and which combinations explain more.

Every figure comes from predicting each row by the other rows of its group, so a column of noise
scores nothing however many values it has.
"""

import heapq
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kprep.stats.groups import numbered

# Standard errors above chance. With some hundred candidates, few pass this by luck.
CLEAR = 3.0
# The share of the label's variance that a combination must add.
LEAST_GAIN = 5e-4
# A combination must have this many times the groups of its finest part, or it is that part again.
_FINER = 1.1
_USUAL_SMOOTHING = 5.0
_SMOOTHINGS = (1.0, 3.0, 10.0, 30.0)
# Labels further out than so many standard deviations would let a few rows decide.
_FAR = 4
_SLOTS_A_ROW = 8
_MIXER = np.int64(-0x61C8864680B583EB)


@dataclass(frozen=True)
class Grouping:
    """A group for each row, numbered below `size`."""

    ids: np.ndarray
    size: int

    @classmethod
    def of(cls, values: np.ndarray) -> "Grouping":
        distinct, ids = numbered(values.astype(np.int64, copy=False))
        return cls(ids.astype(np.intp, copy=False), len(distinct))

    def counts(self) -> np.ndarray:
        return np.bincount(self.ids, minlength=self.size)

    def crossed(self, other: "Grouping") -> "Grouping":
        """Many combinations are hashed, and the few that then collide only add a little noise."""
        ids, size = self.ids * other.size + other.ids, self.size * other.size
        bits = (_SLOTS_A_ROW * len(ids)).bit_length() - 1
        if size <= 2**bits:
            return Grouping(ids, size)
        ids *= _MIXER
        return Grouping((ids.view(np.uint64) >> np.uint64(64 - bits)).view(np.intp), 2**bits)


@dataclass(frozen=True)
class Effect:
    """Attributes:
    gain: The share of the label's variance that it explains.
    clarity: Its distance above chance, in standard errors.
    groups: The number of groups that have rows.
    """

    values: np.ndarray
    gain: float
    clarity: float
    groups: int


class Residuals:
    """What is left to explain of a label, which has a row for each of its targets."""

    def __init__(self, values: np.ndarray, total: float) -> None:
        self.values, self._total = values, total

    @classmethod
    def of(cls, targets: np.ndarray, clips: bool) -> "Residuals":
        values = np.ascontiguousarray(targets.T) - targets.mean(0)[:, None]
        if clips:
            values = np.clip(values, -_FAR * values.std(), _FAR * values.std())
            values -= values.mean()
        values /= values.std() or 1
        return cls(values, float(np.square(values).sum()) or 1.0)

    def _of_others(self, grouping: Grouping) -> tuple[np.ndarray, np.ndarray]:
        """For each row, the sums and the number of the other rows in its group."""
        ids = grouping.ids
        sums = np.stack([np.bincount(ids, own).take(ids) for own in self.values])
        sums -= self.values
        return sums, np.bincount(ids).take(ids) - 1.0

    def effect_of(self, grouping: Grouping, smooth: float = _USUAL_SMOOTHING) -> Effect:
        means, others = self._of_others(grouping)
        groups = round((1 / (others + 1)).sum())
        means /= others + smooth
        products = means * self.values
        agreement = products.sum()
        if agreement <= 1e-9 * self._total:
            return Effect(0 * means, 0.0, 0.0, groups)
        factor = agreement / np.einsum("ij,ij", means, means)
        # Each pair of rows in a group counts twice.
        error = np.sqrt(2 * np.einsum("ij,ij", products, products))
        means *= factor
        return Effect(means, factor * agreement / self._total, agreement / error, groups)

    def best_smoothing(self, grouping: Grouping) -> float:
        """The weight of the prior, in rows, with which the other rows predict a row best."""
        sums, others = self._of_others(grouping)
        errors = [np.square(self.values - sums / (others + k)).sum() for k in _SMOOTHINGS]
        return _SMOOTHINGS[int(np.argmin(errors))]

    def less(self, effect: Effect) -> "Residuals":
        return Residuals(self.values - effect.values, self._total) if effect.gain else self


@dataclass(frozen=True)
class Combination:
    """`members` are positions among the groupings that were searched."""

    members: tuple[int, ...]
    grouping: Grouping
    gain: float


def helpful_combinations(
    left: Residuals,
    groupings: Sequence[Grouping],
    columns: Sequence[str],
    most: int,
    most_tries: int,
) -> list[Combination]:
    """Takes the combination that explains most of what is `left`, again and again.

    It tries pairs, and then each one that it took with a further member.

    Args:
        groupings: The most promising first.
        columns: Where each comes from. No combination has a column twice.
        most_tries: A bound on the combinations that it scores, which bounds its cost.
    """
    sizes = {(n,): np.count_nonzero(one.counts()) for n, one in enumerate(groupings)}
    queue: list[tuple[float, tuple[int, ...], int]] = []
    tried: set[tuple[int, ...]] = set()
    taken: list[Combination] = []

    def grouping_of(members: tuple[int, ...]) -> Grouping:
        grouping = groupings[members[0]]
        for member in members[1:]:
            grouping = grouping.crossed(groupings[member])
        return grouping

    def score(members: tuple[int, ...]) -> Effect:
        effect = left.effect_of(grouping_of(members))
        sizes[members] = effect.groups
        parts = itertools.combinations(members, len(members) - 1)
        is_finer = effect.groups > _FINER * max(sizes.get(part, 0) for part in parts)
        if is_finer and effect.clarity > CLEAR and effect.gain > LEAST_GAIN:
            heapq.heappush(queue, (-effect.gain, members, len(taken)))
        return effect

    def try_out(members: tuple[int, ...], limit: int) -> None:
        is_apart = len({columns[n] for n in members}) == len(members)
        if is_apart and members not in tried and len(tried) < limit:
            tried.add(members)
            score(members)

    for last in range(len(groupings)):
        for first in range(last):
            try_out((first, last), most_tries * 2 // 3)
    while queue and len(taken) < most:
        _, members, scored_at = heapq.heappop(queue)
        if scored_at < len(taken):
            # Gains only shrink as others are taken, so only the leader is scored again.
            score(members)
            continue
        grouping = grouping_of(members)
        effect = left.effect_of(grouping)
        taken.append(Combination(members, grouping, effect.gain))
        left = left.less(effect)
        for further in range(len(groupings)) if len(members) < 3 else ():
            try_out(tuple(sorted((*members, further))), most_tries)
    return taken
