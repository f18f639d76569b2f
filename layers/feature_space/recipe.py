"""The encodings that `from_data` picks for a label. docs/which-encoding.md has the rules."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kprep.kernel.dates import DAY, date_part
from kprep.layers.date_difference import DateDifference
from kprep.layers.feature_space.choice import MOST_CATEGORIES, TEXT_WORDS
from kprep.layers.feature_space.features import Feature
from kprep.layers.feature_space.features import FeatureFactories as make
from kprep.layers.feature_space.sampled_columns import SampledColumn, separator_in
from kprep.layers.string_splitting import StringSplitting
from kprep.stats.label_signal import CLEAR, Grouping, Residuals, helpful_combinations

MOST_BINS = 48
ROWS_A_BIN = 1
# A value that is seen less often than this has too few rows to train a column of its own.
LEAST_ROWS_A_CATEGORY = 20
MANY_VALUES = 30
NGRAM_BINS = 1024
MOST_CROSSES = 8
TRIES_A_COLUMN = 8
MOST_TRIES = 120
MOST_MAIN_EFFECTS = 24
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


@dataclass
class _Key:
    """A column's values as a target encoding groups them."""

    column: SampledColumn
    grouping: Grouping
    resolution: float | None = None
    gain: float = 0.0


class Recipe:
    """Picks features for the columns of a sample.

    Args:
        label: What there is to explain.
        label_ranks: For a real label, the rank of each row's.
        rows: The rows of the whole table.
        time: The column that orders the rows, if one was named.

    Attributes:
        left_out: By column, why it has no feature.
        leaks: By column, the share of the label that it explains, if that is nearly all.
    """

    def __init__(
        self, label: Residuals, label_ranks: np.ndarray | None, rows: int, time: str | None
    ) -> None:
        self._label, self._label_ranks, self._rows, self._time = label, label_ranks, rows, time
        self._sampled = label.label.shape[1]
        self._bins = int(np.clip(rows // ROWS_A_BIN, 4, MOST_BINS))
        self.picks: list[Pick] = []
        self.left_out: dict[str, str] = {}
        self.leaks: dict[str, float] = {}
        # What the features so far let a model explain, and the groupings that may be crossed.
        self._explaining: list[tuple[float, Grouping]] = []
        self._keys: list[_Key] = []

    def add(self, column: SampledColumn) -> None:
        adders = {"number": self._add_number, "date": self._add_date}
        share = adders.get(column.kind, self._add_category)(column)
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

    def _target(self, keys: Sequence[_Key], grouping: Grouping, suffix: str, reason: str) -> None:
        steps = [key.resolution for key in keys]
        feature = make.target_encoded(
            self._label.best_smoothing(grouping),
            standardize=True,
            time=self._time,
            resolution=steps if len(keys) > 1 else steps[0],
        )
        self.picks.append(Pick(feature, tuple(key.column for key in keys), suffix, reason))

    def _repeats(self, counts: np.ndarray) -> bool:
        """Whether enough rows of the whole table share their value with another to learn from."""
        shared = counts[counts > 1].sum() / self._sampled
        return bool(shared * self._rows / self._sampled >= 0.2)

    def _add_number(self, column: SampledColumn) -> float:
        distinct, has_gaps = column.num_distinct, column.distinct.null_count > 0
        feature = make.float_piecewise(self._bins, missing="flag" if has_gaps else "zeros")
        self._pick(feature, column, "", "a number: bins let its effect take any shape", "numbers")
        if distinct > 2:
            self._pick(make.float_robust(), column, "scaled", "its overall trend", "numbers")
        bins = column.values if distinct <= MANY_VALUES else column.bins(MOST_BINS)
        trend = self._label.effect_of(bins)
        self._explaining.append((trend.gain, bins))
        key = _Key(column, column.values, _finest_step(column), trend.gain)
        if distinct <= MANY_VALUES:
            self._keys.append(key)
        elif self._repeats(column.counts[~np.isnan(column.numbers)]):
            own = self._label.less(trend).effect_of(column.values)
            if own.clarity > CLEAR:
                key.gain += own.gain
                reason = f"single values explain {_percent(own.gain)} of the label beyond its bins"
                self._add_values(key, reason)
        if self._label_ranks is None or distinct < 2:
            return key.gain
        ranks = np.nan_to_num(column.ranks, nan=0.5).take(column.values.ids)
        return max(key.gain, float(np.corrcoef(ranks, self._label_ranks)[0, 1] ** 2))

    def _add_values(self, key: _Key, reason: str) -> None:
        column = key.column
        self._target([key], key.grouping, "target", reason)
        dtype = "string" if column.kind == "string" else column.dtype
        self._pick(make.count_encoded(dtype), column, "count", "how far to trust that", "tokens")
        self._explaining.append((key.gain, key.grouping))
        self._keys.append(key)

    def _add_date(self, column: SampledColumn) -> float:
        seconds = np.nan_to_num(column.numbers).astype(np.int64)
        is_there, parts = ~np.isnan(column.numbers), []
        time = make.float_piecewise(self._bins).after(DateDifference(since="1970-01-01"))
        self._pick(time, column, "", "a date: bins follow the label over time")
        periods = column.bins(MOST_BINS)
        for part in ("month", "weekday", "hour"):
            grouping = column.grouped_by(np.where(is_there, date_part(seconds, part), np.nan))
            if grouping.size > 1 + column.distinct.null_count:
                parts.append(part)
                self._explaining.append((self._label.effect_of(grouping).gain, grouping))
        if parts:
            self._pick(make.datetime(1, parts), column, "parts", f"its {', '.join(parts)}")
        trend = self._label.effect_of(periods)
        self._explaining.append((trend.gain, periods))
        left, size = self._label.less(trend), periods.size
        # Rows that come later share no day with those of the past.
        for unit, step in (("day", DAY), ("hour", HOUR)) if self._time is None else ():
            key = _Key(column, column.grouped_by(np.floor(column.numbers / step)), step, trend.gain)
            if (
                key.grouping.size > 2 * size
                and (own := left.effect_of(key.grouping)).clarity > CLEAR
            ):
                key.gain, left, size = key.gain + own.gain, left.less(own), key.grouping.size
                reason = f"single {unit}s explain {_percent(own.gain)} more of the label"
                self._target([key], key.grouping, f"{unit}_target", reason)
                self._explaining.append((key.gain, key.grouping))
                self._keys.append(key)
        return trend.gain

    def _add_category(self, column: SampledColumn) -> float:
        distinct, count = column.num_distinct, len(self.picks)
        key = _Key(column, column.values, None, self._label.effect_of(column.values, 1).gain)
        is_there = column.distinct.is_valid().to_numpy(zero_copy_only=False)
        counts = column.counts[is_there]
        seen = f"{distinct:,} values" + " in a sample" * (self._sampled < self._rows)
        is_small = self._rows < FEWEST_TELLING_ROWS
        # The sample's luck must not leave the table with no value that is common enough.
        least = 1 if is_small or distinct <= MANY_VALUES else LEAST_ROWS_A_CATEGORY
        least = min(least, int(counts.max()))
        is_lookup = column.distinct.type != pa.uint64()
        if is_lookup and (
            is_small or counts.max() >= LEAST_ROWS_A_CATEGORY or least == 1 < counts.max()
        ):
            lookup = (
                make.string_categorical if column.kind == "string" else make.integer_categorical
            )
            feature = lookup(MOST_CATEGORIES + 1, min_frequency=least)
            which = "each" if least == 1 else f"each that has {least} rows"
            self._pick(feature, column, "", f"a category of {seen}: a column for {which}", "tokens")
        if (distinct > MANY_VALUES or len(self.picks) == count) and self._repeats(counts):
            self._add_values(key, f"{seen}, which explain {_percent(key.gain)} of the label")
        elif distinct <= MANY_VALUES:
            self._explaining.append((key.gain, column.values))
            self._keys.append(key)
        if column.kind == "string":
            self._add_spelling(column, is_alone=len(self.picks) == count)
        if len(self.picks) == count:
            self.left_out[column.name] = "nearly every row has another value, as row ids do"
        return key.gain

    def _add_spelling(self, column: SampledColumn, is_alone: bool) -> None:
        strings = column.distinct.drop_null()
        if column.num_distinct > 4 and (separator := separator_in(column)):
            items = make.string_categorical(MOST_CATEGORIES + 1, output_mode="multi_hot")
            feature = items.after(StringSplitting(separator))
            self._pick(feature, column, "items", f"a list, split at {separator!r}")
            return
        if column.num_distinct <= 40 and not is_alone:
            return
        some = strings[:1000]
        words = 1 + pc.mean(pc.count_substring(some, " ")).as_py()
        is_long = pc.mean(pc.binary_length(some)).as_py() > 8
        if words >= TEXT_WORDS and 2 * len(strings) > column.counts.sum():
            self._pick(make.text(), column, "words", "text: a column for each common word")
        # Row ids are long too, but their spelling says nothing.
        is_prose = (
            words > 1.2 or not pc.all(pc.string_is_ascii(some.view(pa.large_string()))).as_py()
        )
        if (is_long and (is_prose or not is_alone)) or (
            is_alone and self._tells_by_spelling(column)
        ):
            reason = "many strings, and those that are spelled alike may act alike"
            self._pick(make.string_ngrams(NGRAM_BINS), column, "ngrams", reason, "tokens")

    def _tells_by_spelling(self, column: SampledColumn) -> bool:
        for start, stop in ((0, 3), (-3, 2**30)):
            ends = pc.binary_slice(column.distinct, start, stop)
            coded = ends.dictionary_encode(null_encoding="encode").indices.to_numpy()
            if self._label.effect_of(column.grouped_by(coded.astype(np.float64))).clarity > CLEAR:
                return True
        return False

    def add_date_differences(self, columns: Sequence[SampledColumn]) -> None:
        dates = [column for column in columns if column.kind == "date"]
        for start, end in itertools.islice(itertools.combinations(dates, 2), MOST_DATE_PAIRS):
            feature = make.float_piecewise(self._bins).after(DateDifference())
            self.picks.append(Pick(feature, (end, start), "days", "the time between two dates"))

    def add_cross(self, columns: Sequence[SampledColumn]) -> None:
        """One that the user asked for."""
        found = {key.column.name: key for key in reversed(self._keys)}
        keys = [found.get(column.name) or _coarse_key(column) for column in columns]
        grouping = keys[0].grouping
        for key in keys[1:]:
            grouping = grouping.crossed(key.grouping)
        self._target(keys, grouping, "", "a cross that was asked for")
        self._explaining.append((1.0, grouping))

    def add_helpful_crosses(self, num_columns: int) -> None:
        left = self._label
        for _, grouping in sorted(self._explaining, key=lambda one: -one[0])[:MOST_MAIN_EFFECTS]:
            left = left.less(left.effect_of(grouping))
        # A network finds the interactions of a few values by itself, and not those of many.
        keys = [key for key in self._keys if key.grouping.size > 1]
        keys.sort(key=lambda key: (key.grouping.size <= MANY_VALUES, -key.gain))
        tries = min(TRIES_A_COLUMN * num_columns, MOST_TRIES)
        groupings, names = [key.grouping for key in keys], [key.column.name for key in keys]
        for found in helpful_combinations(left, groupings, names, MOST_CROSSES, tries):
            reason = f"together they explain {_percent(found.gain)} more of the label than apart"
            self._target([keys[n] for n in found.members], found.grouping, "", reason)


def _percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.1 else f"{share:.1%}" if share >= 0.001 else "under 0.1%"


def _power_of_two_below(size: float) -> float:
    """A step that float32 and float64 input agree on."""
    return 2.0 ** math.floor(math.log2(size)) if 0 < size < math.inf else 1.0


def _finest_step(column: SampledColumn) -> float:
    """A resolution that keeps the column's values apart."""
    numbers = np.sort(column.numbers[np.isfinite(column.numbers)])
    if len(numbers) < 2 or (np.floor(numbers) == numbers).all():
        return 1.0
    return _power_of_two_below(max(np.diff(numbers).min(), 1e-6 * np.median(np.abs(numbers))))


def _coarse_key(column: SampledColumn) -> _Key:
    """Dates by the day, and numbers in about four steps between their quartiles."""
    if column.kind not in ("number", "date"):
        return _Key(column, column.values)
    middle = column.numbers[np.abs(column.ranks - 0.5) <= 0.25]
    step = (
        DAY
        if column.kind == "date"
        else _power_of_two_below(np.ptp(middle) / 4 if len(middle) else 0)
    )
    return _Key(column, column.grouped_by(np.floor(column.numbers / step)), step)
