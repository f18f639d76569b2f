"""Whether two profiles of a feature differ by more than chance.

Each test compares a share in the two samples. A report's allowance for false alarms is split evenly
among its features, and each feature's among its tests.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from numpy.typing import ArrayLike

from kprep.layers.core.profiles import Profile, sketch_of, unseen_to_expect
from kprep.layers.feature_space.watching import Watched, moving_with_time

FALSE_ALARMS = 0.05
# The most by which a share can be off, once `Quantiles` has thinned its values.
_THINNING_ERROR = 0.001
_LARGEST_DENOMINATOR = 10**7
# An unknown share varies more than a plain one, as the vocabulary was chosen from the same data.
_VOCABULARY_SPREAD = 4
MISSING, UNSEEN, UNKNOWN = "missing values", "new values", "unknown values"
SHARES, EARLIER = "distribution", "earlier times"


@dataclass(frozen=True)
class Evidence:
    """A bound on the chance that unchanged data differs so much, and in what it differs."""

    chance: float
    reason: str


def verdicts(features: Sequence[Watched], new: Mapping[str, Profile]) -> dict[str, str | None]:
    """For each feature, in what it has drifted: "" if it has not, and None if that is unknown."""
    dated = moving_with_time(features)
    found = {one.name: evidence(one.adapted, new[one.name], one.name in dated) for one in features}
    tested = {name: one for name, one in found.items() if one is not None}
    reasons: dict[str, str | None] = {}
    for one in features:
        own = tested.get(one.name)
        if own is not None and own.chance * len(tested) < FALSE_ALARMS:
            reasons[one.name] = own.reason
        else:
            reasons[one.name] = "" if own is not None and one.adapted else None
    for one in features:
        # A cross, or a feature of several columns, goes by the features of its parts.
        if not new[one.name]:
            parts = [x.name for x in features if x.name in one.sources or _is_part(x, one)]
            known = [reason for name in parts if (reason := reasons[name]) is not None]
            reasons[one.name] = max(known, key=bool, default=None)
    return reasons


def _is_part(feature: Watched, whole: Watched) -> bool:
    return len(feature.specs) == 1 < len(whole.specs) and feature.specs[0] in whole.specs


def evidence(old: Profile, new: Profile, moves_on: bool) -> Evidence | None:
    """What speaks most for drift, or None if there is nothing to compare `new` with."""
    if not new or not old:
        return _mostly_unknown(new)
    tests = list(_tests(old, new, moves_on))
    # The tests come in the order of how well they explain, for where several are beyond doubt.
    best = min(tests, key=lambda test: max(test.chance, 1e-9))
    return Evidence(min(test.chance for test in tests) * len(tests), best.reason)


def distance(old: Profile, new: Profile, moves_on: bool) -> float | None:
    """The share of values that would have to change for the two to agree, or a bound below it."""
    if not new or not old:
        return None
    if moves_on:
        has_order = "edges" in old and new["missing"] < 1
        earlier = _below_edges(new) - _below_edges(old) if has_order else np.zeros(0)
        return max(abs(new["missing"] - old["missing"]), float(earlier.max(initial=0)))
    moved = float(np.abs(np.subtract(old["shares"], new["shares"])).sum() / 2)
    # Groups of hashes hold new values as they did the old ones.
    is_hashed = "edges" not in old and "unknown" not in old
    return max(moved, new.get("unseen", 0) * (1 - new["missing"])) if is_hashed else moved


def _mostly_unknown(new: Profile) -> Evidence | None:
    """A vocabulary that misses most values does not suit the data, whatever it was made from."""
    if new.get("unknown", 0) <= 0.5:
        return None
    present = new["sample"] * (1 - new["missing"])
    return Evidence(math.exp(-present * _divergence(new["unknown"], 0.5).item()), UNKNOWN)


def _tests(old: Profile, new: Profile, moves_on: bool) -> Iterator[Evidence]:
    old_sample = old["sample"] if "sample" in old else _least_sample(old, new)
    yield Evidence(_chance(old["missing"], old_sample, new["missing"], new["sample"]), MISSING)
    m, n = old_sample * (1 - old["missing"]), new["sample"] * (1 - new["missing"])
    if "edges" in old:
        yield from _number_tests(old, m, new, n, moves_on)
    elif moves_on:
        # These are days or hours as categories, and every later one is new.
        return
    elif "sketch" in old:
        yield from _token_tests(old, m, new, n)
    else:
        yield from _tests_without_sketch(old, m, new, n)


def _number_tests(
    old: Profile, m: float, new: Profile, n: float, moves_on: bool
) -> Iterator[Evidence]:
    slack = 0 if old.get("is_exact") and new["is_exact"] else _THINNING_ERROR
    if "unseen" in old and "unseen" in new:
        yield Evidence(_chance_of_rise(old["unseen"] + slack, m, new["unseen"], n), UNSEEN)
    if moves_on:
        chance = _chance_of_rise(_below_edges(old) + slack, m, _below_edges(new), n)
        yield Evidence(chance, EARLIER)
    else:
        # The shares below the edges show a shift best, and those between them a change of shape.
        before, after = (np.append(_below_edges(x), _present_shares(x)) for x in (old, new))
        after -= np.clip(after - before, -2 * slack, 2 * slack)
        yield Evidence(_chance(before, m, after, n), SHARES)


def _token_tests(old: Profile, m: float, new: Profile, n: float) -> Iterator[Evidence]:
    sketch, unseen = sketch_of(old), unseen_to_expect(old, new) or 0
    if sketch is not None:
        expected, found = (share * sketch.free_share for share in (unseen, new.get("unseen", 0)))
        yield Evidence(_chance_of_rise(expected, old.get("unseen_sample", 0), found, n), UNSEEN)
    if "unknown" in old and "unknown" in new and (old["unknown"] or sketch is None):
        expected = old["unknown"] + old.get("rarely_known", 0) + unseen
        chance = _chance_of_rise(expected, m / _VOCABULARY_SPREAD, new["unknown"], n)
        yield Evidence(chance, UNKNOWN)
    yield Evidence(_chance(old["hash_shares"], m, new["hash_shares"], n), SHARES)
    if old.get("commonest") and new.get("commonest"):
        chance = _chance(old["commonest_shares"], m, new["commonest_shares"], n)
        # They were picked for being common, partly by luck, from among all the others.
        yield Evidence(chance * old["distinct"] / len(old["commonest"]), SHARES)


def _tests_without_sketch(old: Profile, m: float, new: Profile, n: float) -> Iterator[Evidence]:
    before, after = _present_shares(old), _present_shares(new)
    if "unknown" not in old or "unknown" not in new:
        yield Evidence(_chance(before, m, after, n), SHARES)
        return
    # It does not say how many values were seen once, or were near the vocabulary's cut-off.
    expected = 2 * old["unknown"] + old["distinct"] / max(m, 1)
    yield Evidence(_chance_of_rise(expected, m / _VOCABULARY_SPREAD, new["unknown"], n), UNKNOWN)
    # The groups were chosen from the old data, which luck in its rare values has swayed.
    sway = min(old["distinct"] / max(m, 1), 1)
    after -= np.clip(after - before, -sway, sway)
    yield Evidence(_chance(before[:-1], m, after[:-1], n), SHARES)


def _least_sample(old: Profile, new: Profile) -> float:
    """For a profile that does not hold its size: each of its shares is a count over that size."""
    fractions = (Fraction(share).limit_denominator(_LARGEST_DENOMINATOR) for share in old["shares"])
    size = min(math.lcm(*(share.denominator for share in fractions)), _LARGEST_DENOMINATOR)
    # Its rows are taken to be as long as the new ones.
    values_a_row = new.get("values", 0) / max(new["sample"] * (1 - new["missing"]), 1)
    return float(max(size, old["distinct"]) / max(values_a_row, 1))


def _present_shares(figures: Profile) -> np.ndarray:
    shares = np.array(figures["shares"][:-1], float)
    return shares / (shares.sum() or 1)


def _below_edges(figures: Profile) -> np.ndarray:
    return np.cumsum(_present_shares(figures))[:-1]


def _chance_of_rise(before: ArrayLike, m: float, after: ArrayLike, n: float) -> float:
    return _chance(before, m, np.maximum(before, after), n)


def _chance(before: ArrayLike, m: float, after: ArrayLike, n: float) -> float:
    """Bounds the chance that any of these pairs of shares, in samples of m and n, is so far apart.

    One pair's is Chernoff's bound, from the likelihood ratio. Unlike a normal approximation, it
    does not overstate what a few rare values show.
    """
    before, after = np.clip(before, 0, 1), np.clip(after, 0, 1)
    if not (m > 0 and n > 0 and before.size):
        return 1.0
    pooled = (before * m + after * n) / (m + n)
    surprise = m * _divergence(before, pooled) + n * _divergence(after, pooled)
    return float(before.size * np.exp(-surprise.max()))


def _divergence(share: ArrayLike, expected: ArrayLike) -> np.ndarray:
    """Kullback and Leibler's, between two coins."""
    p, q = (np.clip(x, 1e-15, 1 - 1e-15) for x in (share, expected))
    return np.asarray(p * np.log(p / q) + (1 - p) * np.log((1 - p) / (1 - q)))
