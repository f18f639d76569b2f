"""The states that a `FeatureSpace` gathers for each feature, and what its layers learn of them."""

from typing import cast

import keras
import numpy as np

from kprep.layers.core.adaptable import Adaptable
from kprep.layers.core.later_states import (
    AfterFixedLayer,
    AfterLearner,
    AfterParser,
    LaterStates,
    States,
    Step,
)
from kprep.layers.core.parsing import ParsingLayer
from kprep.layers.core.profiles import Profile, can_report, profile
from kprep.layers.core.rules import RuleLayer
from kprep.layers.core.tensors import with_nan
from kprep.layers.feature_space.chain import has_to_learn, up_to_reported
from kprep.layers.feature_space.outputs import owner_of
from kprep.plan import Features
from kprep.shims.numpy import known_values
from kprep.stats.labels import Label
from kprep.stats.state import State
from kprep.stats.table import LATER, Collected, TableState


def table_state(table: Features, learns: bool) -> TableState:
    """Empty states for every feature: to adapt with, or only to report on."""
    features = table.features
    states = {
        one.name: _feature_states(one.layer, learns, owner_of(table.layer, one.specs))
        for one in features
    }
    columns = {one.name: [spec.name for spec in one.specs] for one in features}
    return TableState(table.specs, states, table.owner, columns)


def _feature_states(feature_layer: keras.Layer, learns: bool, owner: str) -> States:
    *earlier, layer = up_to_reported(feature_layer)
    states: States = {}
    if learns and has_to_learn(layer):
        states["learn"] = (
            layer.checked_new_state() if isinstance(layer, Adaptable) else Collected(owner)
        )
    if not can_report(states.get("learn")):
        report = layer.report_state() if isinstance(layer, RuleLayer) else None
        states |= {} if report is None else {"report": report}
    for state in states.values():
        state.owner = owner
    for layer in reversed(earlier):
        if not (learns and has_to_learn(layer)):
            states = {LATER: AfterFixedLayer(layer, states, owner)}
        elif isinstance(layer, ParsingLayer):
            states = {LATER: AfterParser(layer, states, owner)}
        else:
            states = {LATER: AfterLearner(layer.checked_new_state(), states, owner)}
    return states


def _settled(feature_layer: keras.Layer, states: States) -> tuple[list[Step], keras.Layer, States]:
    """The steps that teach a chain's earlier layers, the layer after those, and its states."""
    *earlier, layer = up_to_reported(feature_layer)
    steps = []
    for one in earlier:
        more, states = cast(LaterStates, states[LATER]).settle(one)
        steps += more
    return steps, layer, states


def label_of(state: TableState) -> Label | None:
    if state.label.seen and state.label.seen == state.label.missing:
        raise ValueError(f"{state.owner} got only missing labels. Pass rows that have some.")
    return state.label.label() if state.label.seen else None


def learning_steps(table: Features, state: TableState) -> list[Step]:
    """Checks what `state` shows, and gives steps that take it on and cannot fail."""
    steps, foreign = [], []
    # The features of one embedding table share a layer, which learns from them all.
    gathered: dict[Adaptable, list[State]] = {}
    for feature in table.features:
        if has_to_learn(feature.layer):
            earlier, layer, states = _settled(feature.layer, state.states[feature.name])
            steps += earlier
            if isinstance(collected := states.get("learn"), Collected):
                foreign.append((layer, collected.columns))
            elif "learn" in states:
                gathered.setdefault(layer, []).append(states["learn"])
    for layer, parts in gathered.items():
        steps.append(layer.checked_step(parts[0] if len(parts) == 1 else _merged(layer, parts)))
    for layer, columns in foreign:
        layer.adapt(np.concatenate([known_values(with_nan(c).values) for c in columns]))
    return steps


def _merged(layer: Adaptable, parts: list[State]) -> State:
    whole = layer.checked_new_state()
    whole.owner = parts[0].owner
    for part in parts:
        whole.merge(part)
    return whole


def profiles_of(table: Features, state: TableState) -> dict[str, Profile]:
    profiles = {}
    for feature in table.features:
        _, layer, states = _settled(feature.layer, state.states[feature.name])
        profiles[feature.name] = profile(layer, states, None)
    return profiles
