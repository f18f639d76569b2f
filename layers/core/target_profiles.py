"""What a target encoding's state says of its input, for that feature's profile."""

from dataclasses import dataclass

import keras
import numpy as np

from kprep.stats.groups import UNSEEN
from kprep.stats.label_means import LabelMeans
from kprep.stats.sketch import combination_hashes


@dataclass(frozen=True)
class Combinations:
    """The distinct values, or combinations of values, in which no column is missing.

    Attributes:
        counts: The rows that have each.
        groups: Each one's group: even steps from the lowest encoding to the highest, and then one
            for those that the layer does not know.
        rows: All rows, those with a missing value too.
    """

    hashes: np.ndarray
    counts: np.ndarray
    groups: np.ndarray
    rows: int


def combinations_in(state: LabelMeans, layer: keras.Layer, num_groups: int) -> Combinations:
    groups, encodings = state.groups(), layer.adapted_encodings()[:, -1]
    is_missing = np.zeros(len(groups), bool)
    for column in groups.columns:
        if column.tokens.null_count:
            is_missing |= column.tokens.is_null().to_numpy(zero_copy_only=False)[column.codes]
    kept, counts = np.flatnonzero(~is_missing), groups.counts
    if state.needs_labels:
        # A combination stands once for each of its classes, and any of those places will do.
        ids = state.numbered()[1]
        counts, places = np.bincount(ids, counts)[ids], np.full(len(encodings), -1)
        places[ids[kept]] = kept
        kept = places[places >= 0]
    else:
        ids = layer.find_groups(groups.columns)
    steps = (encodings - encodings.min()) / (np.ptp(encodings) or 1) * num_groups
    group_of_id = np.minimum(steps.astype(np.int64), num_groups - 1)
    group_of_id[UNSEEN] = num_groups
    hashes = combination_hashes([(x.tokens, x.codes[kept]) for x in groups.columns])
    return Combinations(hashes, counts[kept], group_of_id[ids[kept]], int(groups.counts.sum()))
