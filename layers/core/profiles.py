"""Figures that describe a layer's input, from the state that was gathered of it."""

import functools
import math
from typing import Any, TypeAlias

import keras
import numpy as np
import pyarrow as pa

from kprep.columns import CodedStrings, Column
from kprep.columns.strings import as_text
from kprep.kernel.hashing import hash_column
from kprep.kernel.tables import NOT_FOUND
from kprep.layers.core import stored
from kprep.layers.core.rules import RuleLayer
from kprep.layers.core.target_profiles import combinations_in
from kprep.stats import Quantiles, TokenCounts
from kprep.stats.label_means import LabelMeans
from kprep.stats.sketch import GROUPS, ValueSketch, token_hashes
from kprep.stats.state import State
from kprep.stats.table import CappedCounts

# Drift is measured over this many groups of values, and one more each for unknown and missing.
_GROUPS = 10
_EXAMPLES = 3
_COMMONEST = 32
# Past this, counts take too much memory to be kept until their profile is needed.
_MOST_KEPT_TOKENS = 2**18
# With less of it free, a sketch says too little about new values.
_LEAST_FREE = 0.01
# A value that occurs this often may still be in only one list or text.
_REPEATS_IN_A_ROW = 3
_DOUBLINGS = 8
# A feature's figures, as JSON holds them. Beside those that a report shows:
#   shares      of each group of values, and last of missing ones; for numbers, cut at `edges`
#   values      how many there were that are not missing
#   sample      how many independent values the data is worth: see `State.independent_values`
#   range       the least and the greatest number
#   sketch      a `ValueSketch`'s slots, and `hash_shares` the share of each of its groups
#   commonest   the hashes of the commonest tokens, and `commonest_shares` theirs
#   unseen      the share of values that the reference lacks. With none, the share to expect
#   unseen_by_repeats  that to expect of lists that hold each value once, twice, 4 times and so on
#   repeats     in new data's lists or texts, how often a value occurs in one that holds it
#   rarely_known  the share of known values that other data might have left out of the vocabulary
#   has_times   whether a target encoding groups its rows by day, hour or the like
# Release 0.1 saved only the first.
Profile: TypeAlias = dict[str, Any]


def can_report(state: State | None) -> bool:
    return isinstance(state, TokenCounts | Quantiles | LabelMeans)


def profile(
    layer: keras.Layer, states: dict[str, State], reference: Profile | None, moves_on: bool = False
) -> Profile:
    """Plain figures, fit for JSON.

    Args:
        reference: The adapted profile, whose groups are kept.
        moves_on: Whether the values are points in time, so that later ones are to be expected.
    """
    state = states.get("report", states.get("learn"))
    if isinstance(state, LabelMeans):
        return _of_combinations(layer, state, reference) if state.seen else {}
    if isinstance(state, Quantiles):
        figures, sizes = _of_numbers(state, reference, moves_on)
    elif isinstance(state, TokenCounts):
        figures, sizes = _of_tokens(layer, state, reference)
    else:
        return {}
    return figures | _sized(sizes, state.missing / max(state.seen, 1), state.independent_values)


def _sized(sizes: np.ndarray, missing: float, sample: float) -> Profile:
    shares = [*(_shares(sizes) * (1 - missing)).tolist(), missing]
    return {"values": int(sizes.sum()), "sample": sample, "missing": missing, "shares": shares}


def holds_dates(layer: keras.Layer, figures: Profile | None) -> bool:
    """Whether its values are points in time, which move on, and not durations."""
    if figures and figures.get("has_times"):
        return True
    if not isinstance(layer, RuleLayer) or layer.reads.kind != "times" or not figures:
        return False
    seconds = [*figures.get("edges", ()), *figures.get("range", ())]
    is_far_from_1970 = bool(seconds) and abs(np.median(seconds)) > 365 * 86_400
    return bool(getattr(layer, "parts", ())) or bool(is_far_from_1970)


@functools.lru_cache(maxsize=64)
def _sketch_from(text: str) -> ValueSketch:
    return ValueSketch.from_text(text)


def sketch_of(figures: Profile | None) -> ValueSketch | None:
    """The values that were seen, if the profile can tell new ones from them."""
    sketch = _sketch_from(figures["sketch"]) if figures and "sketch" in figures else None
    return sketch if sketch is not None and sketch.free_share >= _LEAST_FREE else None


def token_values(tokens: pa.Array) -> np.ndarray | CodedStrings:
    if pa.types.is_integer(tokens.type):
        return tokens.to_numpy()
    return CodedStrings(tokens, np.arange(len(tokens)))


def vocabulary_places(layer: keras.Layer, tokens: pa.Array) -> tuple[np.ndarray, np.ndarray] | None:
    """Each token's place in the layer's vocabulary, if it has one, and marks on the unknown."""
    found = layer.find_tokens(tokens) if isinstance(layer, RuleLayer) else None
    if found is None:
        return None
    is_unknown, mask = found == NOT_FOUND, getattr(layer, "mask_token", None)
    if mask is not None and is_unknown.any():
        places = np.flatnonzero(is_unknown)
        is_unknown[places] = [as_text(x) != mask for x in tokens.take(places).to_pylist()]
    return found, is_unknown


def _shares(sizes: np.ndarray) -> np.ndarray:
    return sizes / max(sizes.sum(), 1)


def _of_numbers(
    state: Quantiles, reference: Profile | None, moves_on: bool
) -> tuple[Profile, np.ndarray]:
    values, weights = state.weighted()
    edges = reference["edges"] if reference else state.boundaries(_GROUPS)
    ranks = np.append(0, np.cumsum(weights))
    sizes = np.diff(ranks[values.searchsorted(edges)], prepend=0, append=ranks[-1])
    distinct = len(values) if state.is_exact else state.most_exact_values
    figures: Profile = {"distinct": distinct, "is_exact": state.is_exact, "edges": edges}
    if len(values):
        figures["range"] = [float(values[0]), float(values[-1])]
    if reference and "range" in reference:
        low, high = reference["range"]
        with np.errstate(over="ignore"):
            # As float32, since the same number may come in either width.
            rounded, (low, high) = values.astype(np.float32), np.array([low, high], np.float32)
        is_outside = (rounded < low) | ((rounded > high) & (not moves_on))
        figures["unseen"] = float(_shares(weights)[is_outside].sum())
    elif not reference:
        # The next value is the least or the greatest so far with this chance.
        figures["unseen"] = min(1.0, 2 / (_independent_present(state) + 1))
    return figures, sizes


def _independent_present(state: State) -> float:
    return state.independent_values * (1 - state.missing / max(state.seen, 1))


def _of_tokens(
    layer: keras.Layer, state: TokenCounts, reference: Profile | None
) -> tuple[Profile, np.ndarray]:
    tally = state.tally()
    tokens, counts = tally.tokens, tally.counts[:, 0]
    is_capped = isinstance(state, CappedCounts) and state.is_capped
    hashes, shares = token_hashes(tokens), _shares(counts)
    figures: Profile = {"distinct": len(tokens), "is_exact": not is_capped}
    uncounted = state.uncounted if isinstance(state, CappedCounts) else None
    figures |= _sketched(hashes, counts, reference, uncounted)
    seen_before = sketch_of(reference)
    is_new = np.zeros(len(tokens), bool) if seen_before is None else seen_before.lacks(hashes)
    if not reference:
        has_lists = not state.independent_values == state.seen >= counts.sum()
        figures |= _expected_unseen(counts, _independent_present(state), has_lists)

    places = vocabulary_places(layer, tokens)
    if places is None:
        # With no vocabulary to group the values by, their hashes serve.
        column = Column(token_values(tokens), state.owner)
        is_hashed = isinstance(layer, RuleLayer) and layer.hashes_values
        hashed = (
            layer.rule_on_columns(column) if is_hashed else hash_column(column, _GROUPS, None, None)
        )
        bins = np.asarray(hashed.values)
        if is_hashed:
            _, sharers = np.unique(bins, return_counts=True)
            figures["collisions"] = float(sharers[sharers > 1].sum() / max(len(tokens), 1))
        sizes = np.bincount(bins % _GROUPS, counts, _GROUPS)
    else:
        found, is_new = places
        figures["unknown"] = float(counts[is_new].sum() / max(counts.sum(), 1))
        if is_new.any() and not is_new.all():
            cut_off = min(counts[~is_new].min(), counts[is_new].max()) + 1
            figures["rarely_known"] = float(shares[~is_new & (counts <= cut_off)].sum())
        groups = np.where(found == NOT_FOUND, _GROUPS, np.minimum(found, _GROUPS - 1))
        sizes = np.bincount(groups, counts, _GROUPS + 1)
    if places is not None or seen_before is not None:
        new = np.flatnonzero(is_new)
        commonest = new[np.argsort(-counts[new], kind="stable")[:_EXAMPLES]]
        figures["examples"] = state.plain_values(tokens.take(commonest))
    return figures, sizes


def _of_combinations(layer: keras.Layer, state: LabelMeans, reference: Profile | None) -> Profile:
    found = combinations_in(state, layer, _GROUPS)
    sizes = np.bincount(found.groups, found.counts, _GROUPS + 1)
    figures: Profile = {"distinct": len(found.counts), "is_exact": True}
    figures |= {"unknown": float(_shares(sizes)[-1]), "has_times": state.has_times}
    figures |= _sketched(found.hashes, found.counts, reference)
    if not reference:
        figures |= _expected_unseen(found.counts, sizes.sum(), has_lists=False)
    return figures | _sized(sizes, float(1 - sizes.sum() / found.rows), found.rows)


def _sketched(
    hashes: np.ndarray,
    counts: np.ndarray,
    reference: Profile | None,
    uncounted: ValueSketch | None = None,
) -> Profile:
    sketch = ValueSketch.of(hashes, counts)
    sketch = sketch if uncounted is None else sketch.merged(uncounted)
    figures: Profile = {"sketch": sketch.slots_text()}
    figures["hash_shares"] = _shares(sketch.counts).tolist()
    if (seen_before := sketch_of(reference)) is not None:
        lacked = float(_shares(counts)[seen_before.lacks(hashes)].sum())
        # So many more new values have fallen on slots that were marked.
        figures["unseen"] = min(1.0, lacked / seen_before.free_share)
    if uncounted is not None:
        return figures
    if reference:
        commonest = reference.get("commonest", [])
        is_among = np.isin(hashes, commonest)
    else:
        least = np.partition(counts, -_COMMONEST)[-_COMMONEST] if len(counts) > _COMMONEST else 0
        # A tie at the cut is left out whole, so that the order of the data does not matter.
        is_among = counts > least
        commonest = np.sort(hashes[is_among]).tolist()
    found = dict(zip(hashes[is_among].tolist(), _shares(counts)[is_among].tolist(), strict=True))
    shares = [found.get(one, 0.0) for one in commonest]
    return {**figures, "commonest": commonest, "commonest_shares": shares}


def _expected_unseen(counts: np.ndarray, independent: float, has_lists: bool) -> Profile:
    """Good and Turing's estimate: new values come as often as those that were seen just once."""
    once = counts[counts <= (_REPEATS_IN_A_ROW if has_lists else 1)].sum()
    # Its error also grows with the values seen twice, which it might have seen once.
    spread = (once + 2 * np.count_nonzero(counts == 2) + 1) / (once + 1)
    sample = min(independent, counts.sum()) / spread
    total = max(counts.sum(), 1)
    figures: Profile = {"unseen": float(once / total), "unseen_sample": float(sample)}
    if has_lists:
        limits = _REPEATS_IN_A_ROW << np.arange(_DOUBLINGS)
        figures["unseen_by_repeats"] = [float(counts[counts <= n].sum() / total) for n in limits]
    return figures


def unseen_to_expect(old: Profile, new: Profile) -> float | None:
    """Where values repeat within a row, one that was seen often may have been in just one row."""
    shares = old.get("unseen_by_repeats")
    if not shares:
        return old.get("unseen")
    return float(shares[min(round(math.log2(new.get("repeats", 1))), len(shares) - 1)])


def is_profile(figures: object) -> bool:
    """Whether saved figures are sound."""
    if not isinstance(figures, dict) or not figures:
        return figures == {}
    names = ("shares", "edges", "examples", "range", "hash_shares", "commonest", "commonest_shares")
    lists = {name: figures.get(name, []) for name in (*names, "unseen_by_repeats")}
    if not all(isinstance(part, list) for part in lists.values()):
        return False
    edges, bounds = lists["edges"], lists["range"]
    groups = len(edges) + 1 if "edges" in figures else _GROUPS + ("unknown" in figures)
    singles = (
        "unknown",
        "collisions",
        "values",
        "sample",
        "unseen",
        "unseen_sample",
        "rarely_known",
    )
    parts = [*lists["shares"], *lists["hash_shares"], *lists["commonest_shares"]]
    parts += lists["unseen_by_repeats"]
    parts += [figures.get("missing"), *(figures.get(name, 0) for name in singles)]
    return (
        len(lists["shares"]) == groups + 1
        and ("sketch" not in figures or {"values", "sample"} <= figures.keys())
        and len(bounds) == 2 * ("range" in figures)
        and len(lists["hash_shares"]) == GROUPS * ("sketch" in figures)
        and len(lists["commonest"]) == len(lists["commonest_shares"])
        and all(isinstance(x, int) for x in (figures.get("distinct"), *lists["commonest"]))
        and all(isinstance(share, int | float) and 0 <= share < math.inf for share in parts)
        and all(isinstance(edge, float) and not math.isnan(edge) for edge in edges + bounds)
        and edges == sorted(edges)
        and _has_sound_sketch(figures)
    )


def _has_sound_sketch(figures: Profile) -> bool:
    try:
        sketch_of(figures)
    except (ValueError, TypeError):
        return False
    return True


class LayerProfile:
    """That of a layer which adapted by itself. It is made when it is first needed, if ever."""

    def __init__(self, source: Profile | State | None = None) -> None:
        self._source = {} if source is None else source

    @classmethod
    def of(cls, layer: keras.Layer, state: State) -> "LayerProfile":
        if not can_report(state):
            return cls()
        is_large = isinstance(state, LabelMeans) or (
            isinstance(state, TokenCounts) and len(state.tally().tokens) > _MOST_KEPT_TOKENS
        )
        return cls(profile(layer, {"learn": state}, None) if is_large else state)

    @classmethod
    def from_text(cls, text: str, owner: str) -> "LayerProfile":
        figures = _parsed(text, owner)
        if not is_profile(figures):
            raise stored.damaged(owner, "its summary cannot be read")
        return cls(figures)

    def figures(self, layer: keras.Layer) -> Profile:
        source = self._source
        if isinstance(source, State):
            source = self._source = profile(layer, {"learn": source}, None)
        return source


def _parsed(text: str, owner: str) -> Any:
    try:
        return stored.from_json_text(text, owner)
    except ValueError:
        raise stored.damaged(owner, "its summary cannot be read") from None


def restored(text: str, names: list[str], owner: str) -> dict[str, Profile]:
    """The profiles that were saved as `text`, by a space whose features were `names` in order."""
    profiles = _parsed(text, owner)
    if not isinstance(profiles, dict) or not all(map(is_profile, profiles.values())):
        raise stored.damaged(owner, "its summary cannot be read")
    if list(profiles) != names:
        # Keras gives each feature's layer the weights at its position, whatever its name.
        raise ValueError(
            f"{owner} has the features {names}, but was saved with {list(profiles)}. Give it the "
            "same ones in the same order."
        )
    return profiles
