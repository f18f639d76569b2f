"""What a sample shows of the label: how much each column explains, and what is then left."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow.compute as pc

from kprep.kernel.dates import DAY
from kprep.layers.feature_space.sampled_columns import SampledColumn
from kprep.stats.label_signal import CLEAR, Combination, Grouping, Residuals, helpful_combinations

BINS = 48
MANY_VALUES = 30
# The weights of a rarer value learn its rows by heart. Its target encoding cannot.
LEAST_ROWS_A_CATEGORY = 100
MOST_CROSSES = 12
# A cross stores every combination that occurs, and must not grow with the rows for ever.
MOST_COMBINATIONS = 2**20
# These bound the cost of the search.
TRIES_A_COLUMN = 8
MOST_TRIES = 120
MOST_BROAD_EFFECTS = 16
MOST_EFFECTS = 32


@dataclass
class Key:
    """A column's values as a target encoding groups them, and the share that they explain."""

    column: SampledColumn
    grouping: Grouping
    resolution: float | None = None
    gain: float = 0.0


class Evidence:
    """Keeps a linear model of the label, so that a feature is judged by what it adds to the rest.

    The model starts with the broad effects, which a network learns from bins and one-hots.

    Args:
        label_ranks: For a real label, the rank of each row's.

    Attributes:
        keys: Those that may be crossed.
    """

    def __init__(
        self, label: Residuals, label_ranks: np.ndarray | None, columns: Sequence[SampledColumn]
    ) -> None:
        self.label, self.rows = label, label.label.shape[1]
        self.keys: list[Key] = []
        self._shares: dict[str, float] = {}
        self._label_ranks = None if label_ranks is None else label_ranks - label_ranks.mean()
        broad = []
        for column in columns:
            is_ordered = column.kind in ("number", "date")
            is_few = column.num_distinct <= MANY_VALUES
            groups = column.bins(BINS) if is_ordered and not is_few else column.values
            effect = label.effect_of(groups, 1)
            self._shares[column.name] = max(effect.gain, self._rank_share(column))
            broad += [effect] if is_ordered or is_few else []
            broad += map(label.effect_of, column.date_parts.values())
        self._left = label
        for effect in sorted(broad, key=lambda effect: -effect.gain)[:MOST_BROAD_EFFECTS]:
            self._left = self._left.less(self._left.beyond_model(effect))
        self._broad = self._left

    def _rank_share(self, column: SampledColumn) -> float:
        """Bins hide that a number with a long tail is the label in other units."""
        if self._label_ranks is None or column.kind != "number" or column.num_distinct < 2:
            return 0.0
        ranks = np.nan_to_num(column.ranks, nan=0.5).take(column.values.ids)
        ranks -= ranks.mean()
        theirs = self._label_ranks
        return float((ranks * theirs).sum() ** 2 / ((ranks**2).sum() * (theirs**2).sum() or 1))

    def share_of(self, column: SampledColumn) -> float:
        """The share of the label's variance that the column explains by itself."""
        return self._shares[column.name]

    def may_cross(self, key: Key) -> None:
        self.keys.append(key)

    def explain_by(self, grouping: Grouping) -> None:
        if len(self._left.model) < MOST_EFFECTS:
            self._left = self._left.less(self._left.effect_of(grouping))

    def take(self, key: Key) -> None:
        """Notes that the key gets a target encoding."""
        self.may_cross(key)
        self.explain_by(key.grouping)

    def take_if_clear(self, key: Key) -> float:
        """Gives the share that the key adds to the broad effects, or 0 if that may be luck."""
        effect = self._broad.effect_of(key.grouping)
        if effect.clarity <= CLEAR:
            return 0.0
        key.gain += effect.gain
        self._shares[key.column.name] = max(self.share_of(key.column), key.gain)
        self.take(key)
        return effect.gain

    def tells_by_spelling(self, column: SampledColumn) -> bool:
        for start, stop in ((0, 3), (-3, 2**30)):
            ends = pc.binary_slice(column.distinct, start, stop)
            coded = ends.dictionary_encode(null_encoding="encode").indices.to_numpy()
            if self.label.effect_of(column.grouped_by(coded.astype(np.float64))).clarity > CLEAR:
                return True
        return False

    def helpful_crosses(self, table_rows: int) -> Iterator[tuple[list[Key], Combination]]:
        def may_try(members: tuple[int, ...]) -> bool:
            sizes = [keys[n].grouping.size for n in members]
            combinations = math.prod(sizes)
            is_apart = len({keys[n].column.name for n in members}) == len(members)
            # A network finds the interactions of a few common values by itself.
            is_easy = (
                max(sizes) <= MANY_VALUES and combinations * LEAST_ROWS_A_CATEGORY <= table_rows
            )
            return is_apart and not is_easy and min(combinations, table_rows) <= MOST_COMBINATIONS

        keys = [key for key in self.keys if key.grouping.size > 1]
        keys.sort(key=lambda key: (key.grouping.size <= MANY_VALUES, -key.gain))
        tries = min(TRIES_A_COLUMN * len(self._shares), MOST_TRIES)
        groupings = [key.grouping for key in keys]
        for found in helpful_combinations(self._left, groupings, may_try, MOST_CROSSES, tries):
            yield [keys[n] for n in found.members], found


def _power_of_two_below(size: float) -> float:
    """A step that float32 and float64 input agree on."""
    return 2.0 ** math.floor(math.log2(size)) if 0 < size < math.inf else 1.0


def finest_step(column: SampledColumn) -> float:
    """A resolution that keeps the column's values apart."""
    numbers = np.sort(column.numbers[np.isfinite(column.numbers)])
    if len(numbers) < 2 or (np.floor(numbers) == numbers).all():
        return 1.0
    return _power_of_two_below(max(np.diff(numbers).min(), 1e-6 * np.median(np.abs(numbers))))


def coarse_key(column: SampledColumn) -> Key:
    """Dates by the day, and numbers in about four steps between their quartiles."""
    if column.kind not in ("number", "date"):
        return Key(column, column.values)
    middle = column.numbers[np.abs(column.ranks - 0.5) <= 0.25]
    step = (
        DAY
        if column.kind == "date"
        else _power_of_two_below(np.ptp(middle) / 4 if len(middle) else 0)
    )
    return Key(column, column.grouped_by(np.floor(column.numbers / step)), step)
