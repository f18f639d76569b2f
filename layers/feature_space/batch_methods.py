"""The methods with which a `FeatureSpace` reads the data that it adapts to."""

from collections.abc import Callable
from typing import Any

import numpy as np

from kprep.columns import Column
from kprep.columns.features import read_features
from kprep.data import file_inputs
from kprep.data.batches import Batches, VectorMeaning, batches_of
from kprep.plan import Features, Value
from kprep.shims import to_column
from kprep.stats.labels import Labels
from kprep.stats.state import State


class BatchMethods:
    owner: str
    plan: Features
    new_state: Callable[[], State]

    @property
    def input_names(self) -> list[str]:
        """The columns that it reads."""
        return [spec.name for spec in self.plan.specs]

    def labelled_batches(self, data: Any, steps: int | None, label: str | None) -> Batches:
        data = file_inputs.for_features(data, self.plan.specs, untyped=[label] if label else ())
        columns = self.input_names + ([] if label is None else [label])
        return batches_of(data, steps, self.owner, columns=columns, keeps_labels=True)

    def adapt_batches(self, data: Any, steps: int | None) -> Batches:
        data = file_inputs.for_features(data, self.plan.specs)
        return batches_of(data, steps, self.owner, columns=self.input_names)

    def read_batch(self, batch: Value, vector: VectorMeaning) -> dict[str, Column]:
        columns, _ = read_features(batch, self.plan.specs, self.owner, to_column)
        return columns

    def gather_rows(self, table: Value) -> None:
        """As `adapt` does, but with sound labels, so that only a feature can be at fault."""
        columns = self.read_batch(table, VectorMeaning.COLUMN)
        rows = next(iter(columns.values())).shape[0] or 0
        self.new_state().update_with_labels(columns, Labels(Column(np.zeros(rows, np.int8))))
