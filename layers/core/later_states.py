"""States that gather, in one pass, from what a layer gives to the layers after it."""

import copy
from collections.abc import Callable
from typing import Self, TypeAlias

import keras

from kprep.layers.core.adaptable import Adaptable
from kprep.layers.core.base import plan_of
from kprep.layers.core.parsing import ParsingLayer
from kprep.plan import ON_COLUMNS, Apply, Value, as_columns
from kprep.stats.labels import Labels
from kprep.stats.state import State
from kprep.stats.table import feed

# States by role, as a `TableState` holds them for each feature.
States: TypeAlias = dict[str, State]
Step: TypeAlias = Callable[[], None]


class LaterStates(State):
    """Stands for one layer of a chain. It takes that layer's input: a column or a list of them."""

    def __init__(self, later: States, owner: str) -> None:
        super().__init__(owner)
        self.later = later

    def update(self, data: Value) -> Self:
        return self.update_with_labels(data, None)

    def update_with_labels(self, data: Value, labels: Labels | None) -> Self:
        raise NotImplementedError

    def settle(self, layer: keras.Layer) -> tuple[list[Step], States]:
        """Once every batch is in: the steps that teach `layer`, and the later layers' states."""
        return [], self.later

    def _settings(self) -> None:
        return None


class AfterFixedLayer(LaterStates):
    """For a layer that has nothing to learn, and so passes each batch on at once."""

    def __init__(self, layer: keras.Layer, later: States, owner: str) -> None:
        super().__init__(later, owner)
        self._layer = layer

    def update_with_labels(self, data: Value, labels: Labels | None) -> Self:
        _pass_on(self._layer, data, labels, self.later, self.owner)
        return self

    def _merge(self, other: Self) -> None:
        for role, state in self.later.items():
            state.merge(other.later[role])


class AfterLearner(LaterStates):
    """For a layer whose result is not known until it has learned. It keeps every batch."""

    def __init__(self, own: State, later: States, owner: str) -> None:
        super().__init__(later, owner)
        own.owner = owner
        self._own = own
        self._batches: list[tuple[Value, Labels | None]] = []

    def update_with_labels(self, data: Value, labels: Labels | None) -> Self:
        feed(self._own, data, labels)
        self._batches.append((data, labels))
        return self

    def _merge(self, other: Self) -> None:
        self._own.merge(other._own)
        self._batches += other._batches

    def settle(self, layer: Adaptable) -> tuple[list[Step], States]:
        # A copy learns first, so that a later failure leaves the layer as it was.
        trial = type(layer).from_config(layer.get_config())
        trial.learn_from(self._own)
        while self._batches:
            _pass_on(trial, *self._batches.pop(0), self.later, self.owner)
        return [layer.checked_step(self._own)], self.later


class AfterParser(LaterStates):
    """For a layer that learns a format. It keeps no batch, but states for each open format."""

    def __init__(self, layer: ParsingLayer, later: States, owner: str) -> None:
        super().__init__(later, owner)
        self._layer, self._survey = layer, layer.new_state()
        self._survey.owner = owner
        # Empty until a value comes. Before then all formats agree, and `later` serves for them.
        self._by_format: dict[str, States] = {}

    def update_with_labels(self, data: Value, labels: Labels | None) -> Self:
        self._survey.update(data)
        for layout, states in self._narrowed().items():
            _pass_on(self._layer.with_format(layout), data, labels, states, self.owner)
        return self

    def _merge(self, other: Self) -> None:
        self._survey.merge(other._survey)
        for layout, states in self._narrowed().items():
            for role, state in states.items():
                state.merge(other._by_format.get(layout, other.later)[role])

    def _narrowed(self) -> dict[str, States]:
        survey, held = self._survey, self._by_format
        if survey.seen == survey.missing:
            return {survey.formats[0]: self.later}
        self._by_format = {
            x: held[x] if held else copy.deepcopy(self.later) for x in survey.formats
        }
        return self._by_format

    def settle(self, layer: ParsingLayer) -> tuple[list[Step], States]:
        return [layer.checked_step(self._survey)], self._by_format[self._survey.formats[0]]


def _pass_on(
    layer: keras.Layer, data: Value, labels: Labels | None, later: States, owner: str
) -> None:
    plan = plan_of(layer)
    result = ON_COLUMNS.run(Apply(layer, owner) if isinstance(plan, Apply) else plan, data)
    for state in later.values():
        feed(state, as_columns(result), labels)
