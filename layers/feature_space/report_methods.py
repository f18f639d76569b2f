"""The methods of `FeatureSpace` that report on its features and their data."""

from collections.abc import Callable
from typing import Any

import numpy as np

from kprep.data.bad_rows import Finding
from kprep.layers.feature_space import checking, inspecting
from kprep.layers.feature_space.labels import AboutLabel
from kprep.layers.feature_space.outputs import column_names
from kprep.layers.feature_space.report import Report, label_notes, make_report, show
from kprep.layers.feature_space.watching import Watched, subject_of_space
from kprep.plan import Features


class ReportMethods:
    about_label: AboutLabel
    plan: Features
    require_adapted: Callable[[], None]
    watched_features: Callable[[], list[Watched]]

    def summary(self) -> Report:
        """Shows each feature's encoding and width, and what `adapt` saw of it."""
        self.require_adapted()
        return show(make_report(self.watched_features(), notes=label_notes(self.about_label)))

    def check(self, new_data: Any, verbose: int = 1, *, reference: Any = None) -> Report:
        """The summary's figures for `new_data` beside the adapted ones, with a verdict on drift.

        Args:
            new_data: Anything that `adapt` takes. Its bad rows are reported, and do not raise.
            verbose: 0 for no progress bar. Otherwise one appears after a second.
            reference: Data to compare with, in place of that which `adapt` saw.
        """
        self.require_adapted()
        return checking.check(subject_of_space(self), new_data, reference, verbose)

    def inspect(self, request: Any) -> list[Finding]:
        """The values of a request that are "bad", "missing" or "unknown", in the order of rows.

        Each is a dict of its "row", "column", "value" as short text, "problem" and "message".

        >>> space = kprep.FeatureSpace.from_data({"city": ["Oslo", "Rome"]})
        >>> [(x["row"], x["problem"]) for x in space.inspect({"city": ["Olso", None, "Rome"]})]
        [(0, 'unknown'), (1, 'missing')]
        """
        self.require_adapted()
        return inspecting.inspect(subject_of_space(self), request)

    def get_feature_names_out(self, input_features: object = None) -> np.ndarray:
        """A name for each column of the concatenated output, as scikit-learn gives them.

        Args:
            input_features: Ignored. It is there for scikit-learn's sake.
        """
        self.require_adapted()
        names = [name for output in self.plan.outputs for name in column_names(self.plan, output)]
        return np.array(names, object)
