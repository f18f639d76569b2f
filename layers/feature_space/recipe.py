"""The encodings that `from_data` picks for a label. docs/which-encoding.md has the rules."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kprep.kernel.dates import DAY
from kprep.layers.date_difference import DateDifference
from kprep.layers.feature_space.choice import MOST_CATEGORIES
from kprep.layers.feature_space.embedding_methods import EmbeddingMethods
from kprep.layers.feature_space.evidence import (
    BINS,
    LEAST_ROWS_A_CATEGORY,
    MANY_VALUES,
    Evidence,
    Key,
    coarse_key,
    finest_step,
)
from kprep.layers.feature_space.features import Feature
from kprep.layers.feature_space.features import FeatureFactories as make
from kprep.layers.feature_space.sampled_columns import SampledColumn
from kprep.layers.feature_space.spelling import Spelling, separator_in
from kprep.layers.string_splitting import StringSplitting
from kprep.stats.label_signal import Grouping

# The mean label of a value with no more rows than this is unsure.
FEW_ROWS = 20
LEAST_ROWS_A_BIN = 30
MOST_BINS = 512
EMBEDDING_DIM = 16
NGRAM_BINS = 1024
MOST_DATE_PAIRS = 3
# A column that explains this share of the label's variance by itself gives the label away.
LEAK = 0.95
# In a smaller table, real categories may each occur once, and a column may fit the label by chance.
FEWEST_TELLING_ROWS = 100
HOUR = 3600


@dataclass
class Pick:
    """A feature for parsed values.

    Attributes:
        suffix: What follows its column's name in its own. The column's main feature has none.
        gathers: Picks of one column that gather the same thing, "numbers" or "tokens", share it.
    """

    feature: Feature
    columns: tuple[SampledColumn, ...]
    suffix: str
    reason: str
    gathers: str | None = None


class Recipe:
    """Picks features for the columns of a sample.

    Args:
        rows: The rows of the whole table.
        time: The column that orders the rows, if one was named.
        may_embed: Whether a feature may have weights.

    Attributes:
        left_out: By column, why it has no feature.
        leaks: By column, the share of the label that it explains, if that is nearly all.
    """

    def __init__(self, evidence: Evidence, rows: int, time: str | None, may_embed: bool) -> None:
        self._evidence, self._rows, self._time, self._may_embed = evidence, rows, time, may_embed
        self._sampled, self._needs_ids = evidence.rows, False
        self.picks: list[Pick] = []
        self.left_out: dict[str, str] = {}
        self.leaks: dict[str, float] = {}

    def add(self, column: SampledColumn, needs_ids: bool) -> None:
        """`needs_ids` gives a category a lookup however rare its values, for a hashed cross."""
        self._needs_ids = needs_ids
        adders = {"number": self._add_number, "date": self._add_date}
        adders.get(column.kind, self._add_category)(column)
        share = self._evidence.share_of(column)
        if share >= LEAK and self._sampled >= FEWEST_TELLING_ROWS:
            self.leaks[column.name] = min(share, 1.0)

    def _pick(
        self,
        feature: Feature,
        column: SampledColumn,
        suffix: str,
        reason: str,
        gathers: str | None = None,
    ) -> None:
        self.picks.append(Pick(feature, (column,), suffix, reason, gathers))

    def _target(self, keys: Sequence[Key], grouping: Grouping, suffix: str, reason: str) -> None:
        steps = [key.resolution for key in keys]
        feature = make.target_encoded(
            self._evidence.label.best_smoothing(grouping),
            standardize=True,
            time=self._time,
            resolution=steps if len(keys) > 1 else steps[0],
        )
        self.picks.append(Pick(feature, tuple(key.column for key in keys), suffix, reason))

    def _repeats(self, column: SampledColumn) -> bool:
        """Whether enough rows of the whole table share their value with another to learn from."""
        counts = column.present_counts
        shared = counts[counts > 1].sum() / self._sampled
        return bool(shared * self._rows / self._sampled >= 0.2)

    def _thermometer(self, column: SampledColumn | None = None) -> Feature:
        if column is None:
            return make.float_piecewise(BINS, unit_length=True)
        counts, bins = column.present_counts, BINS
        if len(counts) > MANY_VALUES:
            # A common value, such as 0, takes many quantiles, and its bins merge into one.
            others = counts[counts * BINS < counts.sum()].sum() / counts.sum()
            most = min(MOST_BINS, self._rows // LEAST_ROWS_A_BIN)
            bins = max(BINS, min(int(BINS / (others or 1)), most))
        missing = "flag" if column.distinct.null_count else "zeros"
        return make.float_piecewise(bins, missing=missing, unit_length=True)

    def _add_number(self, column: SampledColumn) -> None:
        evidence, reason = self._evidence, "a number: bins let its effect take any shape"
        self._pick(self._thermometer(column), column, "", reason, "numbers")
        if column.num_distinct > 2:
            self._pick(make.float_robust(), column, "scaled", "its overall trend", "numbers")
        trend = evidence.share_of(column)
        if column.num_distinct <= MANY_VALUES:
            evidence.may_cross(Key(column, column.values, finest_step(column), trend))
        elif self._repeats(column):
            key = Key(column, column.values, finest_step(column), trend)
            if gain := evidence.take_if_clear(key):
                reason = f"single values explain {_percent(gain)} of the label beyond all bins"
                self._add_values(key, reason)
            if gain > 2 * trend and column.is_numbering:
                self._add_lookup(column, "values", "numbers that act as names")

    def _add_values(self, key: Key, reason: str) -> None:
        column = key.column
        self._target([key], key.grouping, "target", reason)
        dtype = "string" if column.kind == "string" else column.dtype
        self._pick(make.count_encoded(dtype), column, "count", "how far to trust that", "tokens")

    def _add_date(self, column: SampledColumn) -> None:
        time = self._thermometer().after(DateDifference(since="1970-01-01"))
        self._pick(time, column, "", "a date: bins follow the label over time")
        if parts := list(column.date_parts):
            self._pick(make.datetime(1, parts), column, "parts", f"its {', '.join(parts)}")
        size, trend = BINS, self._evidence.share_of(column)
        # Rows that come later share no day with those of the past.
        for unit, step in (("day", DAY), ("hour", HOUR)) if self._time is None else ():
            key = Key(column, column.grouped_by(np.floor(column.numbers / step)), step, trend)
            if key.grouping.size > 2 * size and (gain := self._evidence.take_if_clear(key)):
                size = key.grouping.size
                reason = f"single {unit}s explain {_percent(gain)} more of the label"
                self._target([key], key.grouping, f"{unit}_target", reason)

    def _add_category(self, column: SampledColumn) -> None:
        distinct, count = column.num_distinct, len(self.picks)
        key = Key(column, column.values, None, self._evidence.share_of(column))
        seen = f"{distinct:,} values" + " in a sample" * (self._sampled < self._rows)
        self._add_lookup(column, "", f"a category of {seen}")
        if (distinct > MANY_VALUES or len(self.picks) == count) and self._repeats(column):
            self._evidence.take(key)
            self._add_values(key, f"{seen}, which explain {_percent(key.gain)} of the label")
        elif distinct <= MANY_VALUES:
            self._evidence.may_cross(key)
        if column.kind == "string":
            self._add_spelling(column, is_alone=len(self.picks) == count)
        if len(self.picks) == count:
            self.left_out[column.name] = "nearly every row has another value, as row ids do"

    def _add_lookup(self, column: SampledColumn, suffix: str, what: str) -> None:
        counts, least = column.present_counts, LEAST_ROWS_A_CATEGORY
        # A value that the sample holds once or twice may be rare, however large the table.
        common = int(np.count_nonzero(counts >= max(least * self._sampled / self._rows, 3)))
        if self._rows < FEWEST_TELLING_ROWS or len(counts) <= MANY_VALUES < self._sampled / 2:
            least = 1
        elif self._needs_ids and column.kind != "number":
            least, common = 1, 0
        elif not common:
            return
        if column.is_unsigned:
            return
        lookup = make.string_categorical if column.kind == "string" else make.integer_categorical
        which = "each" if least == 1 else f"each that has {least} rows"
        if common > MOST_CATEGORIES and self._may_embed:
            feature = EmbeddingMethods.embedding(lookup(min_frequency=least), EMBEDDING_DIM)
            reason = f"{what}: too many for columns, so a vector for {which}"
        else:
            feature = lookup(MOST_CATEGORIES + 1, min_frequency=least)
            reason = f"{what}: a column for {which}"
        # The counts of a number are of another kind than those of an id.
        self._pick(feature, column, suffix, reason, None if column.kind == "number" else "tokens")

    def _add_spelling(self, column: SampledColumn, is_alone: bool) -> None:
        if column.num_distinct > 4 and (separator := separator_in(column)):
            items = make.string_categorical(MOST_CATEGORIES + 1, output_mode="multi_hot")
            feature = items.after(StringSplitting(separator))
            self._pick(feature, column, "items", f"a list, split at {separator!r}")
            return
        if not is_alone and not (column.num_distinct > 40 and self._has_many_rare(column)):
            return
        spelling = Spelling.of(column)
        if spelling.is_text:
            self._pick(make.text(), column, "words", "text: a column for each common word")
        # Row ids are long too, but their spelling says nothing.
        is_telling = spelling.is_long and (spelling.is_prose or not is_alone)
        if is_telling or (is_alone and self._evidence.tells_by_spelling(column)):
            reason = "many rare strings, and those that are spelled alike may act alike"
            self._pick(make.string_ngrams(NGRAM_BINS), column, "ngrams", reason, "tokens")

    def _has_many_rare(self, column: SampledColumn) -> bool:
        """Whether a twentieth of the rows have a value that is too rare for a sound mean."""
        counts = column.present_counts
        is_rare = counts <= max(FEW_ROWS * self._sampled / self._rows, 1)
        return bool(counts[is_rare].sum() >= self._sampled / 20)

    def add_date_differences(self, columns: Sequence[SampledColumn]) -> None:
        dates = [column for column in columns if column.kind == "date"]
        for start, end in itertools.islice(itertools.combinations(dates, 2), MOST_DATE_PAIRS):
            feature = self._thermometer().after(DateDifference())
            self.picks.append(Pick(feature, (end, start), "days", "the time between two dates"))

    def add_cross(self, columns: Sequence[SampledColumn]) -> None:
        """One that the user asked for."""
        found = {key.column.name: key for key in reversed(self._evidence.keys)}
        keys = [found.get(column.name) or coarse_key(column) for column in columns]
        grouping = keys[0].grouping
        for key in keys[1:]:
            grouping = grouping.crossed(key.grouping)
        self._target(keys, grouping, "", "a cross that was asked for")
        self._evidence.explain_by(grouping)

    def add_helpful_crosses(self) -> None:
        for keys, found in self._evidence.helpful_crosses(self._rows):
            reason = f"together they explain {_percent(found.gain)} more of the label than apart"
            self._target(keys, found.grouping, "", reason)


def _percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.1 else f"{share:.1%}" if share >= 0.001 else "under 0.1%"
