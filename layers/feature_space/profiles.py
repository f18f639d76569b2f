"""A feature's figures for the summary, from the state that was gathered for it."""

import math
from typing import Any, TypeAlias

import keras
import numpy as np

from kprep.columns import CodedStrings, Column
from kprep.columns.strings import as_text
from kprep.kernel.hashing import hash_column
from kprep.kernel.tables import NOT_FOUND
from kprep.layers.core import stored
from kprep.layers.feature_space.target_profiles import target_profile
from kprep.layers.hashing import Hashing
from kprep.layers.vocabulary.lookup import LookupLayer
from kprep.stats import Quantiles, TokenCounts
from kprep.stats.label_means import LabelMeans
from kprep.stats.state import State

# Drift is measured over this many groups of values, and one more each for unknown and missing.
_GROUPS = 10
_EXAMPLES = 3
# A feature's figures, as JSON holds them.
Profile: TypeAlias = dict[str, Any]


def can_report(state: State | None) -> bool:
    return isinstance(state, TokenCounts | Quantiles | LabelMeans)


def profile(layer: keras.Layer, states: dict[str, State], reference: Profile | None) -> Profile:
    """Plain figures, fit for JSON. `reference` is the adapted profile, whose groups are kept."""
    state = states.get("report", states.get("learn"))
    if isinstance(state, LabelMeans):
        return target_profile(layer, state, _GROUPS)
    if isinstance(state, Quantiles):
        figures, sizes = _of_numbers(state, reference)
    elif isinstance(state, TokenCounts):
        figures, sizes = _of_tokens(layer, state)
    else:
        return {}
    missing = state.missing / max(state.seen, 1)
    shares = sizes / max(sizes.sum(), 1) * (1 - missing)
    return {**figures, "missing": missing, "shares": [*shares.tolist(), missing]}


def restored(text: str, names: list[str], owner: str) -> dict[str, Profile]:
    """The profiles that were saved as `text`, by a space whose features were `names` in order."""
    profiles = stored.from_json_text(text, owner)
    if not isinstance(profiles, dict) or not all(map(_is_profile, profiles.values())):
        raise stored.damaged(owner, "its summary cannot be read")
    if list(profiles) != names:
        # Keras gives each feature's layer the weights at its position, whatever its name.
        raise ValueError(
            f"{owner} has the features {names}, but was saved with {list(profiles)}. Give it the "
            "same ones in the same order."
        )
    return profiles


def _is_profile(figures: object) -> bool:
    if not isinstance(figures, dict) or not figures:
        return figures == {}
    shares, edges = figures.get("shares", []), figures.get("edges", [])
    if not all(isinstance(part, list) for part in (shares, edges, figures.get("examples", []))):
        return False
    groups = len(edges) + 1 if "edges" in figures else _GROUPS + ("unknown" in figures)
    parts = [
        *shares,
        figures.get("missing"),
        figures.get("unknown", 0),
        figures.get("collisions", 0),
    ]
    return (
        len(shares) == groups + 1
        and isinstance(figures.get("distinct"), int)
        and all(isinstance(share, int | float) and 0 <= share < math.inf for share in parts)
        and all(isinstance(edge, float) and not math.isnan(edge) for edge in edges)
        and edges == sorted(edges)
    )


def _of_numbers(state: Quantiles, reference: Profile | None) -> tuple[Profile, np.ndarray]:
    values, weights = state.weighted()
    edges = reference["edges"] if reference else state.boundaries(_GROUPS)
    ranks = np.append(0, np.cumsum(weights))
    sizes = np.diff(ranks[values.searchsorted(edges)], prepend=0, append=ranks[-1])
    distinct = len(values) if state.is_exact else state.most_exact_values
    return {"distinct": distinct, "is_exact": state.is_exact, "edges": edges}, sizes


def _of_tokens(layer: keras.Layer, state: TokenCounts) -> tuple[Profile, np.ndarray]:
    tally = state.tally()
    tokens, counts = tally.tokens, tally.counts[:, 0]
    figures: Profile = {
        "distinct": len(tokens),
        "is_exact": not getattr(state, "is_capped", False),
    }
    is_text = state.kind == "string"
    values = CodedStrings(tokens, np.arange(len(tokens))) if is_text else tokens.to_numpy()
    if not isinstance(layer, LookupLayer):
        # With no vocabulary to group the values by, their hashes serve.
        column, is_hashed = Column(values, state.owner), isinstance(layer, Hashing)
        hashes = (
            layer.rule_on_columns(column) if is_hashed else hash_column(column, _GROUPS, None, None)
        )
        bins = np.asarray(hashes.values)
        if is_hashed:
            _, sharers = np.unique(bins, return_counts=True)
            figures["collisions"] = float(sharers[sharers > 1].sum() / max(len(tokens), 1))
        return figures, np.bincount(bins % _GROUPS, counts, _GROUPS)
    found = layer.table.find(values)
    is_unknown = found == NOT_FOUND
    if layer.mask_token is not None and is_unknown.any():
        places = np.flatnonzero(is_unknown)
        is_unknown[places] = [
            _plain(t) != layer.mask_token for t in tokens.take(places).to_pylist()
        ]
    places = np.flatnonzero(is_unknown)
    commonest = places[np.argsort(-counts[places], kind="stable")[:_EXAMPLES]]
    figures["unknown"] = float(counts[places].sum() / max(counts.sum(), 1))
    figures["examples"] = [_plain(token) for token in tokens.take(commonest).to_pylist()]
    groups = np.where(found == NOT_FOUND, _GROUPS, np.minimum(found, _GROUPS - 1))
    return figures, np.bincount(groups, counts, _GROUPS + 1)


def _plain(token: bytes | int) -> str | int:
    return as_text(token) if isinstance(token, bytes) else token
