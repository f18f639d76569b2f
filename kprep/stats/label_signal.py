"""How much of a label the values of columns explain, and which combinations explain more.

Every figure comes from predicting each row by the other rows of its group, so a column of noise
scores nothing however many values it has.
"""

import heapq
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from kprep.stats.groups import numbered
from kprep.threads import map_columns

# Standard errors above chance. With some hundred candidates, few pass this by luck.
CLEAR = 3.0
# The share of the label's variance that a combination must add.
LEAST_GAIN = 5e-4
# A combination must have this many times the groups of its finest part, or it is that part again.
_FINER = 1.1
# An encoding that differs less than this from those of the model differs by rounding alone.
_LEAST_NEW = 1e-3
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
    """What a grouping's target encoding adds to a linear model of the label.

    Attributes:
        direction: The part of the encoding that is new to the model, at unit length.
        gain: The share of the label's variance that this explains.
        clarity: Its distance above chance, in standard errors.
        groups: The number of groups that have rows.
    """

    direction: np.ndarray | None
    gain: float
    clarity: float
    groups: int


@dataclass(frozen=True)
class Residuals:
    """A label, and what a linear model of some target encodings leaves of it.

    Attributes:
        label: Centred, at unit length, with a row for each of its targets.
        left: Flat.
        model: The directions of the encodings, a row each.
    """

    label: np.ndarray
    left: np.ndarray
    model: np.ndarray

    @classmethod
    def of(cls, targets: np.ndarray, clips: bool) -> "Residuals":
        values = np.ascontiguousarray(targets.T) - targets.mean(0)[:, None]
        if clips:
            values = np.clip(values, -_FAR * values.std(), _FAR * values.std())
            values -= values.mean()
        values /= np.sqrt(np.square(values).sum()) or 1
        return cls(
            values, values.ravel().astype(np.float32), np.zeros((0, values.size), np.float32)
        )

    def _of_others(self, grouping: Grouping) -> tuple[np.ndarray, np.ndarray]:
        """For each row, the label's sums over the other rows of its group, and their number."""
        ids, sums = grouping.ids, np.empty(self.label.shape, np.float32)
        # The label has unit length, so at this scale no sum of it is further than a quarter from 0.
        scale = 0.25 / math.sqrt(len(ids))
        for target, own in zip(self.label, sums, strict=True):
            # One pass both counts and sums: the count is the whole part.
            weights = target * scale + 1
            both = np.bincount(ids, weights).take(ids, mode="wrap")
            both -= weights
            others = np.rint(both)
            both -= others
            np.multiply(both, 1 / scale, own, casting="same_kind")
        return sums, others.astype(np.float32)

    def effect_of(
        self, grouping: Grouping, smooth: float = _USUAL_SMOOTHING, least_gain: float = 0
    ) -> Effect:
        """An effect below `least_gain` counts as none, which spares measuring its clarity."""
        sums, others = self._of_others(grouping)
        groups = round(float((1 / (others + 1)).sum()))
        return self._effect_along((sums / (others + smooth)).ravel(), groups, least_gain)

    def beyond_model(self, effect: Effect) -> Effect:
        """What this model lacks of an effect that was measured with none."""
        direction = effect.direction
        return effect if direction is None else self._effect_along(direction.copy(), effect.groups)

    def _effect_along(self, new: np.ndarray, groups: int, least_gain: float = 0) -> Effect:
        # Not `@`, whose threads take longer to wake than this takes.
        agreement, whole = _dot(new, self.left), _dot(new, new)
        if agreement <= 0:
            return Effect(None, 0.0, 0.0, groups)
        known = np.einsum("kn,n", self.model, new)
        size = whole - _dot(known, known)
        if size < _LEAST_NEW * whole or agreement**2 < least_gain * size:
            return Effect(None, 0.0, 0.0, groups)
        new -= np.einsum("k,kn", known, self.model)
        size = _dot(new, new)
        products = new * self.left
        # Each pair of rows in a group counts twice.
        clarity = agreement / (math.sqrt(2 * _dot(products, products)) or math.inf)
        return Effect(new / math.sqrt(size), agreement**2 / size, clarity, groups)

    def best_smoothing(self, grouping: Grouping) -> float:
        """The weight of the prior, in rows, with which the other rows predict a row best."""
        sums, others = self._of_others(grouping)
        label = self.label.astype(np.float32)
        gaps = ((label - sums / (others + k)).ravel() for k in _SMOOTHINGS)
        return _SMOOTHINGS[int(np.argmin([_dot(gap, gap) for gap in gaps]))]

    def less(self, effect: Effect) -> "Residuals":
        """With the effect in the model."""
        direction = effect.direction
        if direction is None:
            return self
        left = self.left - _dot(self.left, direction) * direction
        return Residuals(self.label, left, np.concatenate([self.model, direction[None]]))


def _dot(a: np.ndarray, b: np.ndarray) -> float:
    return float(np.einsum("n,n", a, b))


@dataclass(frozen=True)
class Combination:
    """`members` are positions among the groupings that were searched."""

    members: tuple[int, ...]
    grouping: Grouping
    gain: float


def helpful_combinations(
    left: Residuals,
    groupings: Sequence[Grouping],
    may_try: Callable[[tuple[int, ...]], bool],
    most: int,
    most_tries: int,
) -> list[Combination]:
    """Takes the combination that explains most of what is `left`, again and again.

    It tries pairs, and then each one that it took with a further member.

    Args:
        groupings: The most promising first.
        may_try: Whether a combination of those at these positions could be of use.
        most_tries: A bound on the combinations that it scores, which bounds its cost.
    """
    sizes: dict[tuple[int, ...], int] = {
        (n,): int(np.count_nonzero(one.counts())) for n, one in enumerate(groupings)
    }
    queue: list[tuple[float, tuple[int, ...], int]] = []
    tried: set[tuple[int, ...]] = set()
    taken: list[Combination] = []
    # Those that were scored since the last one was taken.
    effects: dict[tuple[int, ...], Effect] = {}

    def grouping_of(members: tuple[int, ...]) -> Grouping:
        grouping = groupings[members[0]]
        for member in members[1:]:
            grouping = grouping.crossed(groupings[member])
        return grouping

    def effect_of(members: tuple[int, ...]) -> Effect:
        return left.effect_of(grouping_of(members), least_gain=LEAST_GAIN)

    def score(candidates: list[tuple[int, ...]]) -> None:
        found = map_columns(effect_of, candidates, left.label.shape[1])
        for members, effect in zip(candidates, found, strict=True):
            sizes[members] = effect.groups
            parts = itertools.combinations(members, len(members) - 1)
            is_finer = effect.groups > _FINER * max(sizes.get(part, 0) for part in parts)
            if is_finer and effect.clarity > CLEAR:
                heapq.heappush(queue, (-effect.gain, members, len(taken)))
                effects[members] = effect

    def try_out(candidates: Iterable[tuple[int, ...]], limit: int) -> None:
        new = (members for members in candidates if members not in tried and may_try(members))
        chosen = list(itertools.islice(new, limit - len(tried)))
        tried.update(chosen)
        score(chosen)

    places = range(len(groupings))
    try_out(((first, last) for last in places for first in range(last)), most_tries * 2 // 3)
    while queue and len(taken) < most:
        _, members, scored_at = heapq.heappop(queue)
        if scored_at < len(taken):
            # Gains only shrink as others are taken, so only the leader is scored again.
            score([members])
            continue
        taken.append(Combination(members, grouping_of(members), effects[members].gain))
        left = left.less(effects[members])
        effects.clear()
        if len(members) < 3:
            try_out((tuple(sorted((*members, further))) for further in places), most_tries)
    return taken
