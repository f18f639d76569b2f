"""`FeatureSpace.from_data` with no label: one pass both chooses and adapts."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras

from kprep.data import file_inputs
from kprep.data.batches import VectorMeaning, batches_of
from kprep.layers.core.adaptable import with_progress
from kprep.layers.feature_space import choice as feature_choice
from kprep.layers.feature_space.arguments import added_features, release
from kprep.layers.feature_space.features import Cross, Feature
from kprep.stats.table import TableState


def space_for_table(
    new_space: Callable[..., keras.Layer],
    table: Any,
    overrides: Mapping[str, Feature | str | None],
    crosses: Sequence[Cross | Sequence[str]] | None,
    verbose: int,
) -> keras.Layer:
    """`new_space` makes a space of features and crosses."""
    given = {name: value for name, value in overrides.items() if value is not None}
    # A space of the overrides alone gathers their states, beside the survey of the rest.
    fixed = new_space(given, output_mode="dict", required=(), optional=()) if given else None
    state = fixed.new_state() if fixed else None
    added = added_features(given)
    specs = fixed.plan.specs if fixed else ()
    table = file_inputs.for_survey(table, specs, overrides.keys() - given.keys())
    settled = {name: value for name, value in overrides.items() if name not in added}
    survey = feature_choice.Survey(dict.fromkeys(file_inputs.saved_index(table)) | settled)
    batches = batches_of(table, None, survey.owner, columns=file_inputs.all_columns(table))
    for batch in with_progress(batches, verbose):
        survey.update(batch)
        if fixed and state:
            state.update(fixed.read_batch(batch, VectorMeaning.COLUMN))
    features, states = survey.choices()
    if fixed and isinstance(state, TableState):
        release(fixed.features.values())
        features, states = features | dict(fixed.features), states | state.states
    ordered = {name: features[name] for name in [*survey.names, *added] if name in features}
    space = new_space(ordered, crosses=crosses)
    gathered = TableState(space.plan.specs, states, space.owner)
    gathered.seen = survey.rows
    space.learn_from(gathered)
    return space
