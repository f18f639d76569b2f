"""The states of many features, gathered in one pass over a table."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from kprep.columns import Column
from kprep.columns.features import FeatureSpec, read_features
from kprep.columns.times import NOT_A_TIME, as_seconds, warn_of_merged_durations
from kprep.stats.counts import Tally, TokenCounts
from kprep.stats.label_means import LabelMeans
from kprep.stats.labels import Labels
from kprep.stats.quantiles import Quantiles
from kprep.stats.sketch import ValueSketch, token_hashes
from kprep.stats.state import State
from kprep.stats.text import TextCounts
from kprep.threads import ROWS_WORTH_THREADS, for_each_block

# A hashed feature needs no vocabulary, so its report must not cost the memory of one.
MOST_REPORTED_TOKENS = 2**20
# The role of the state that stands for an earlier layer of a chain, and holds the later ones'.
LATER = "later"


class CappedCounts(TokenCounts):
    """Counts strings or integers, whichever come first, up to `MOST_REPORTED_TOKENS` of them.

    Attributes:
        uncounted: A sketch of the values that came after that, if any did.
    """

    uncounted: ValueSketch | None = None

    def __init__(self, owner: str = "CappedCounts") -> None:
        super().__init__("string", owner=owner)
        self.is_capped = False

    def _settings(self) -> object:
        return None

    def _update(self, column: Column) -> None:
        if self.seen == self.missing:
            self.start_as("string" if column.is_strings else "integer")
        if not column.is_strings and column.values.dtype == np.uint64:
            # The same bits, which tell the values apart as well.
            column = column.with_values(column.values.view(np.int64), column.missing)
        super()._update(column)

    def add_tallies(self, parts: Iterable[Tally]) -> None:
        if not self.is_capped:
            super().add_tallies(parts)
            self.is_capped = self.merged_size > MOST_REPORTED_TOKENS
            return
        for part in parts:
            self._sketch(ValueSketch.of(token_hashes(part.tokens), part.counts[:, 0]))

    def _sketch(self, more: ValueSketch) -> None:
        self.uncounted = more if self.uncounted is None else self.uncounted.merged(more)

    def _merge(self, other: Self) -> None:
        if other.seen == other.missing:
            return
        if self.seen == self.missing:
            self.start_as(other.kind)
        if self.kind != other.kind:
            raise TypeError(f"{self.owner} got both strings and integers. Pass only one kind.")
        super()._merge(other)
        self.is_capped |= other.is_capped
        if other.uncounted is not None:
            self._sketch(other.uncounted)


class TimeQuantiles(Quantiles):
    """Quantiles of times, in seconds."""

    def _update(self, column: Column) -> None:
        warn_of_merged_durations(column)
        self.origin = self.origin.with_zones_of(column)
        column = as_seconds(column)
        if column.missing is None and (gaps := column.values == NOT_A_TIME).any():
            column = column.with_values(column.values, gaps)
        super()._update(column)


class Collected(State):
    """Keeps every batch, for a layer that can only adapt to all of its data at once."""

    def __init__(self, owner: str) -> None:
        super().__init__(owner)
        self.columns: list[Column] = []

    def _update(self, column: Column) -> None:
        self.columns.append(column)
        self.seen += column.shape[0] or 0

    def _merge(self, other: Self) -> None:
        self.columns += other.columns


class TableState(State):
    """States by role, for each feature. `seen` counts rows.

    A feature's "learn" state is its layer's, and its "report" state is the summary's, where that
    needs another.

    Args:
        columns: By feature, the columns that it reads, if not the one of its own name. The states
            of a feature that reads several are given a list of them.
    """

    def __init__(
        self,
        specs: Sequence[FeatureSpec],
        states: dict[str, dict[str, State]],
        owner: str,
        columns: Mapping[str, Sequence[str]] | None = None,
    ) -> None:
        super().__init__(owner)
        self.specs = tuple(specs)
        self.states = states
        self.columns = {name: (columns or {}).get(name, [name]) for name in states}
        self.label = LabelMeans(owner=owner)

    def update(self, data: Any) -> Self:
        """Takes in a DataFrame, an Arrow table, a dict of columns or a list of records."""
        return self.update_with_labels(data, None)

    def update_with_labels(self, data: Any, labels: Labels | None) -> Self:
        columns, _ = read_features(data, self.specs, self.owner)
        rows = next(iter(columns.values())).shape[0] or 0
        if labels is not None:
            if labels.count != rows:
                raise ValueError(
                    f"{self.owner} got {rows} rows and {labels.count} labels. Give one a row."
                )
            self.label.update_with_labels([], labels)

        def update(name: str) -> None:
            own = [columns[column] for column in self.columns[name]]
            for state in self.states[name].values():
                feed(state, own if len(own) > 1 else own[0], labels)

        # A user's function may tokenize text, or be a layer of a chain. It stays on this thread.
        stays = {n: rows < ROWS_WORTH_THREADS or _may_call_user(x) for n, x in self.states.items()}
        for_each_block(update, [name for name in stays if not stays[name]])
        for name in filter(stays.get, stays):
            update(name)
        self.seen += rows
        return self

    def _settings(self) -> object:
        return self.specs

    def _merge(self, other: Self) -> None:
        self.label.merge(other.label)
        for name, states in self.states.items():
            for role, state in states.items():
                state.merge(other.states[name][role])


def feed(state: State, data: object, labels: Labels | None) -> State:
    return state.update(data) if labels is None else state.update_with_labels(data, labels)


def _may_call_user(states: dict[str, State]) -> bool:
    return LATER in states or any(isinstance(state, TextCounts) for state in states.values())
