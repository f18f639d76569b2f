"""A target-encoded feature's figures for the summary."""

from typing import Any

import numpy as np

from kprep.layers.target_encoding import TargetEncoding
from kprep.stats.groups import UNSEEN, group_ids
from kprep.stats.label_means import LabelMeans


def target_profile(layer: TargetEncoding, state: LabelMeans, num_groups: int) -> dict[str, Any]:
    """Values are grouped by their encoding, in even steps from the lowest to the highest."""
    groups, encodings = state.groups(), layer.adapted_encodings()[:, -1]
    is_missing = np.zeros(len(groups), bool)
    for column in groups.columns:
        if column.tokens.null_count:
            is_missing |= column.tokens.is_null().to_numpy(zero_copy_only=False)[column.codes]
    if state.needs_labels:
        ids = state.numbered()[1]
        distinct = np.count_nonzero(np.bincount(ids[~is_missing]))
    else:
        ids = layer.find_groups(groups.columns)
        kept = np.flatnonzero(~is_missing)
        distinct = group_ids([x.take(kept) for x in groups.columns], len(kept))[1]
    ids, counts, rows = ids[~is_missing], groups.counts[~is_missing], groups.counts.sum()
    steps = (encodings - encodings.min()) / (np.ptp(encodings) or 1) * num_groups
    places = np.minimum(steps.astype(np.int64), num_groups - 1)
    places[UNSEEN] = num_groups
    sizes = np.bincount(places[ids], counts, num_groups + 1)
    missing = float(1 - counts.sum() / rows)
    return {
        "distinct": int(distinct),
        "is_exact": True,
        "unknown": float(sizes[-1] / max(counts.sum(), 1)),
        "missing": missing,
        "shares": [*(sizes / rows).tolist(), missing],
    }
