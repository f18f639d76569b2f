"""A step of a feature that reads several columns, of which some must first be parsed."""

from collections.abc import Sequence
from typing import Any, cast

import keras

from kprep.layers.core.base import Config, follows_plan, plan_of, register
from kprep.layers.core.composite import CompositeLayer
from kprep.layers.core.layer_calls import ChainCalls, OutputSpecs
from kprep.layers.core.tensors import Symbolic, deliver, unlinked
from kprep.plan import Executor, Plan, Reads, Value


class _Each(Plan):
    layer: "EachColumn"

    def parts(self) -> Sequence[Plan]:
        return list(map(plan_of, self.layer.layers))

    def run(self, inputs: Value, executor: Executor) -> list[Value]:
        results = list(cast("Sequence[Value]", inputs))
        for place, part in zip(self.layer.places, self.parts(), strict=True):
            results[place] = executor.run(part, results[place])
        return results


@register
class EachColumn(CompositeLayer):
    """Takes a list of columns, and applies each of `layers` to the one at its place."""

    plan: _Each
    encoding_name = "parsed"
    reads = Reads(several=True)

    def __init__(self, layers: Sequence[keras.Layer], places: Sequence[int], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._column_layers, self.places = list(layers), tuple(places)
        self.plan = _Each(self)

    @property
    def layers(self) -> list[keras.Layer]:
        return self._column_layers

    @follows_plan
    def call(self, inputs: Value) -> Value:
        results = self.plan.run(inputs, ChainCalls(None, None))
        return [deliver(x) if place in self.places else x for place, x in enumerate(results)]

    def compute_output_spec(
        self, inputs: Sequence[Symbolic], *args: object, **kwargs: object
    ) -> Value:
        return list(map(unlinked, self.plan.run(list(map(unlinked, inputs)), OutputSpecs())))

    def compute_output_shape(self, input_shape: Value) -> Value:
        return input_shape

    def get_config(self) -> Config:
        return {**super().get_config(), "places": list(self.places)}
