"""`check`: gathers new data's figures, past its bad rows, and sets them beside a reference's."""

import collections
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from kprep.columns import Column
from kprep.data.bad_rows import Finding, bad_rows, odd_rows
from kprep.data.raw_rows import RawRows
from kprep.layers.core.adaptable import with_progress
from kprep.layers.core.profiles import Profile, profile
from kprep.layers.feature_space.inspecting import tokens_by_row
from kprep.layers.feature_space.report import Report, make_report
from kprep.layers.feature_space.watching import Subject, Watched, moving_with_time
from kprep.stats import TokenCounts
from kprep.stats.state import State

# A report counts every bad row, and keeps so many of each column's.
_BAD_ROWS_KEPT = 100
# How often values repeat within a row is judged by the first rows.
_ROWS_FOR_REPEATS = 500


def check(subject: Subject, data: Any, reference: Any, verbose: int) -> Report:
    features = subject.features()
    if reference is not None:
        unreferenced = [replace(one, adapted={}) for one in features]
        profiles = Gathering(subject, unreferenced).of(reference, verbose).profiles()
        features = [replace(one, adapted=profiles[one.name]) for one in features]
    gathered = Gathering(subject, features).of(data, verbose)
    return make_report(features, gathered.profiles(), gathered.bad_rows, gathered.bad_counts)


class Gathering:
    """The states of some features, and the rows that their layers refuse."""

    def __init__(self, subject: Subject, features: Sequence[Watched]) -> None:
        self._subject, self._features = subject, features
        self._states = self._new_states()
        self._rows = 0
        # By feature, how often each value occurs in each of the first rows.
        self._repeats: dict[str, list[int]] = {}
        self.bad_rows: list[Finding] = []
        self.bad_counts: dict[str | None, int] = {}

    def of(self, data: Any, verbose: int) -> "Gathering":
        for batch in with_progress(self._subject.batches(data), verbose):
            self._take_in(self._subject.rows(batch))
        if not self._rows:
            raise ValueError(
                f"{self._subject.owner} got no rows to check. Pass a table that has some."
            )
        return self

    def profiles(self) -> dict[str, Profile]:
        states = {name: {"report": state} for name, state in self._states.items()}
        dated = moving_with_time(self._features)
        profiles = {
            one.name: profile(one.layer, states.get(one.name, {}), one.adapted, one.name in dated)
            for one in self._features
        }
        for name, counts in self._repeats.items():
            profiles[name]["repeats"] = float(np.mean(counts or 1))
        return profiles

    def _new_states(self) -> dict[str, State]:
        states = {one.name: one.new_state(self._subject.owner) for one in self._features}
        return {name: state for name, state in states.items() if state is not None}

    def _update(self, states: dict[str, State], columns: Mapping[str, Column]) -> None:
        for one in self._features:
            if one.name in states:
                states[one.name].update(one.described_input(columns))

    def _count_repeats(self, rows: RawRows, places: np.ndarray) -> None:
        listed = [one for one in self._features if "unseen_by_repeats" in one.adapted]
        if not listed or not len(places):
            return
        columns = self._subject.read(rows.take(places))
        for one in listed:
            if isinstance(state := self._states.get(one.name), TokenCounts):
                counts = collections.Counter(tokens_by_row(state, one.described_input(columns)))
                self._repeats.setdefault(one.name, []).extend(counts.values())

    def _take_in(self, rows: RawRows) -> None:
        subject, every = self._subject, np.arange(rows.count)
        rows.check_columns()
        bad = bad_rows(rows, every, subject.encode, subject.rows_a_trial)

        def gather(table: Any) -> None:
            self._update(self._new_states(), subject.read(table))

        # A value that a layer refuses may still count, as an unknown one does with no OOV id.
        uncounted = bad_rows(rows, _places(bad), gather, subject.rows_a_trial)
        counted = np.delete(every, _places(uncounted))
        odd = odd_rows(rows, counted)
        counted = np.setdiff1d(counted, _places(odd), assume_unique=True)
        if len(counted):
            self._update(self._states, subject.read(rows.take(counted)))
            self._count_repeats(rows, counted[: max(_ROWS_FOR_REPEATS - self._rows, 0)])
        for row, one in sorted({one["row"]: one for one in odd + bad}.items()):
            count = self.bad_counts[one["column"]] = self.bad_counts.get(one["column"], 0) + 1
            if count <= _BAD_ROWS_KEPT:
                self.bad_rows.append({**one, "row": self._rows + row})
        self._rows += rows.count


def _places(findings: Sequence[Finding]) -> np.ndarray:
    return np.array([one["row"] for one in findings], np.int64)
