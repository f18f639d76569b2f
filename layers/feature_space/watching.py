"""The features that `check` and `inspect` look at, of a `FeatureSpace` or of a whole model."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import keras
import tensorflow as tf

from kprep.columns import Column
from kprep.columns.features import FeatureSpec
from kprep.columns.times import as_seconds
from kprep.data import file_inputs
from kprep.data.bad_rows import Attempt, name_first_bad_row
from kprep.data.batches import Batches, VectorMeaning, is_stream
from kprep.data.raw_rows import RawRows
from kprep.layers.core.base import plan_of
from kprep.layers.core.profiles import Profile, holds_dates
from kprep.layers.core.rules import RuleLayer
from kprep.layers.date_parsing import DateParsing
from kprep.layers.feature_space.chain import layers_of, up_to_reported
from kprep.layers.feature_space.outputs import width_of
from kprep.layers.target_encoding import TargetEncoding
from kprep.plan import ON_COLUMNS, Features, Value, as_columns
from kprep.stats import Quantiles
from kprep.stats.label_means import holds_times
from kprep.stats.state import State
from kprep.stats.table import CappedCounts

ROWS_A_TRIAL = 2**14


@dataclass(frozen=True)
class Watched:
    """One row of a report.

    Attributes:
        specs: The columns that it reads. A cross has none, and names its `sources`.
        layers: Those that run on them, up to the one whose input is described. There are none
            for a model's input that no layer of kprep's reads.
        description: Its "encoding" and "width", and whatever else needs no data.
        adapted: The figures of the data that it learned from, if they are known.
    """

    name: str
    specs: tuple[FeatureSpec, ...]
    layers: Sequence[keras.Layer]
    description: Profile
    adapted: Profile = field(default_factory=dict)
    sources: tuple[str, ...] = ()

    @property
    def layer(self) -> keras.Layer | None:
        return self.layers[-1] if self.layers else None

    def new_state(self, owner: str) -> State | None:
        if not self.layers:
            state: State | None = CappedCounts() if self.specs[0].dtype == "string" else Quantiles()
        else:
            is_read = self.specs and isinstance(self.layer, RuleLayer)
            state = self.layers[-1].report_state() if is_read else None
        if state is not None:
            state.owner = f"{owner}, column {self.specs[0].name!r},"
        return state

    def described_input(self, columns: Mapping[str, Column]) -> Value:
        read = [columns[spec.name] for spec in self.specs]
        if not self.layers and not read[0].is_strings and holds_times(read[0], None):
            return as_seconds(read[0])
        x: Value = read if len(read) > 1 else read[0]
        for layer in self.layers[:-1]:
            x = as_columns(ON_COLUMNS.run(plan_of(layer), x))
        return x


def moving_with_time(features: Sequence[Watched]) -> set[str]:
    """The names of those that describe points in time, which move on without any drift."""
    dated = [one for one in features if _is_of_dates(one)]
    columns = {one.specs[0].name for one in dated if len(one.specs) == 1}
    # To a target encoding, a date may be just a number of seconds.
    targets = [one for one in features if isinstance(one.layer, TargetEncoding)]
    by_date = [one for one in targets if any(spec.name in columns for spec in one.specs)]
    return {one.name for one in dated + by_date}


def _is_of_dates(feature: Watched) -> bool:
    earlier = [layer for layer in feature.layers[:-1] if isinstance(layer, RuleLayer)]
    # The time between two dates stays as it is, but not that since a fixed one.
    return holds_dates(feature.layer, feature.adapted) or any(
        isinstance(x, DateParsing) or (x.reads.kind == "times" and not x.reads.several)
        for x in earlier
    )


@dataclass(frozen=True)
class Subject:
    """A space or a model, as all that looks into its input sees it.

    Attributes:
        read: Gives a table's columns by name.
        encode: Runs its layers on a table, for the errors that they raise.
        features: Gives its features, which only some callers need.
        batches: Gives the batches of any source of data.
        as_table: Gives the form of its input that has names, as for a model that takes an array.
        rows_a_trial: The most rows to give `encode`.
        check_required: Refuses a table that lacks what only this caller requires.
    """

    owner: str
    specs: Sequence[FeatureSpec]
    read: Callable[[Any], Mapping[str, Column]]
    encode: Attempt
    features: Callable[[], list[Watched]]
    batches: Callable[[Any], Batches]
    as_table: Callable[[Any], Any] = lambda data: data
    rows_a_trial: int = ROWS_A_TRIAL
    check_required: Attempt = lambda table: None

    def rows(self, data: Any, fills_keys: bool = False) -> RawRows:
        return RawRows(self.as_table(data), self.specs, self.owner, fills_keys)

    def name_bad_row(self, error: Exception, data: Any, attempt: Attempt | None = None) -> None:
        """Says in the message of `error` which value of `data` caused it, if one did."""
        if tf.executing_eagerly() and not is_stream(data):
            attempt = attempt or self.encode
            name_first_bad_row(error, lambda: self.rows(data), attempt, self.rows_a_trial)


def subject_of_space(space: keras.Layer) -> Subject:
    table: Features = space.plan

    def batches(data: Any) -> Batches:
        data = file_inputs.for_features(data, table.specs, space.preprocessors.values())
        return space.adapt_batches(data, None)

    return Subject(
        table.owner,
        table.specs,
        lambda rows: space.read_batch(rows, VectorMeaning.COLUMN),
        lambda rows: table.run(rows, ON_COLUMNS),
        space.watched_features,
        batches,
    )


def features_of(table: Features, profiles: Mapping[str, Profile]) -> list[Watched]:
    """A space's features in the order in which they were given, and then its crosses."""
    by_name, features = {output.name: output for output in table.outputs}, []
    space: keras.Layer = table.layer
    about = space.about_label
    for name in [*(one.name for one in table.features), *space.crosses_by_name]:
        output = by_name[name]
        encoding = "cross" if output.sources else encoding_of(layers_of(output.layer), output.specs)
        description: Profile = {"encoding": encoding, "width": width_of(table, output)}
        if name in space.embedded.features:
            description["encoding"] += ", embedded"
        if about.reasons:
            column = output.specs[0].name if len(output.specs) == 1 else None
            description |= {"reason": about.reasons.get(name), "leak": about.leaks.get(column)}
        if output.sources:
            combinations = math.prod(table.num_ids(by_name[source]) for source in output.sources)
            bins = table.num_ids(output)
            description["collisions"] = 1 - (1 - 1 / bins) ** float(combinations - 1)
        layers, adapted = up_to_reported(output.layer), profiles.get(name, {})
        features.append(Watched(name, output.specs, layers, description, adapted, output.sources))
    return features


def encoding_of(layers: Sequence[keras.Layer], specs: Sequence[FeatureSpec]) -> str:
    names = (getattr(layer, "encoding_name", "") or type(layer).__name__ for layer in layers)
    return (", ".join(names) or "none") + " list" * any(None in spec.shape for spec in specs)
