"""Some of a `FeatureSpace`'s outputs, as a layer that a model's host can run."""

from collections.abc import Sequence
from typing import cast

import keras

from kprep.layers.core.base import PreprocessingLayer, follows_plan
from kprep.layers.core.layer_calls import FeatureCalls, OutputSpecs
from kprep.layers.feature_space.labels import AboutLabel
from kprep.plan import Features, Output, Value


class _SomeFeatures(Features):
    def __init__(self, whole: Features, outputs: Sequence[Output], is_joined: bool) -> None:
        crossed = {name for output in outputs for name in output.sources}
        crossed -= {output.name for output in outputs}
        self.only_crossed = [output for output in whole.features if output.name in crossed]
        read = {spec.name for output in (*self.only_crossed, *outputs) for spec in output.specs}
        specs = [spec for spec in whole.specs if spec.name in read]
        features, crosses = ([x for x in outputs if bool(x.specs) == has] for has in (True, False))
        super().__init__(whole.layer, specs, features, crosses)
        self._is_joined = is_joined

    @property
    def is_joined(self) -> bool:
        return self._is_joined


class SpacePart(PreprocessingLayer):
    """It holds no state. The layers that it runs stay the space's.

    Args:
        number: Its place among the space's parts.
    """

    plan: Features

    def __init__(
        self, whole: Features, outputs: Sequence[Output], is_joined: bool, number: int, name: str
    ) -> None:
        super().__init__(name=name.replace("/", "_"))
        self.plan = _SomeFeatures(whole, outputs, is_joined)
        self.layer_calls = FeatureCalls(self.plan)
        self._number = number
        self.built = True

    @property
    def about_label(self) -> AboutLabel:
        """The space's. A model's host holds only the parts of a space that has embeddings."""
        return cast(keras.Layer, self.plan.layer).about_label

    @property
    def training_columns(self) -> list[str]:
        return cast(keras.Layer, self.plan.layer).training_columns

    def compute_output_spec(self, inputs: Value, *args: object, **kwargs: object) -> Value:
        return self.plan.run(inputs, OutputSpecs())

    @follows_plan
    def call(self, inputs: Value) -> Value:
        return self.plan.run(inputs, self.layer_calls)

    def __reduce__(self) -> tuple[object, ...]:
        return _part_of, (self.plan.layer, self._number)


def _part_of(space: keras.Layer, number: int) -> SpacePart:
    return space.embedded.parts[number]
