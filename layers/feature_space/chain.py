"""The layer of a feature that is given a list of them."""

from collections.abc import Sequence
from typing import Any

import keras

from kprep.layers.core.adaptable import Adaptable
from kprep.layers.core.base import register
from kprep.layers.core.parsing import ParsingLayer
from kprep.layers.number_parsing import NumberParsing
from kprep.layers.pipeline import Pipeline


@register
class FeatureChain(Pipeline):
    """A pipeline whose layers `FeatureSpace.adapt` teaches, each from what those before it give."""

    def __init__(
        self, layers: Sequence[keras.Layer], name: str | None = None, **kwargs: Any
    ) -> None:
        super().__init__(layers, name, **kwargs)
        for layer in self.layers[:-1]:
            if isinstance(layer, NumberParsing):
                # So that the next layer gets every digit, as it does from a column of numbers.
                layer.dtype_policy = "float64"
        for layer in self.layers:
            if has_to_learn(layer) and not isinstance(layer, Adaptable):
                raise TypeError(
                    f"A feature cannot adapt {type(layer).__name__} {layer.name!r} in a list of "
                    "layers. Use kprep's layer of that kind, or adapt it first and put it in a "
                    "kprep.Pipeline."
                )

    @property
    def output_mode(self) -> str | None:
        return getattr(self.layers[-1], "output_mode", None)


def layers_of(layer: keras.Layer) -> list[keras.Layer]:
    """A feature's layers, in the order in which they run."""
    return list(layer.layers) if isinstance(layer, FeatureChain) else [layer]


def up_to_reported(layer: keras.Layer) -> list[keras.Layer]:
    """A feature's layers as far as the last that learns, whose input the summary describes."""
    layers = layers_of(layer)
    # What a parser gives says more than its text does, so the layer after it counts too.
    ends = [n + 1 + isinstance(x, ParsingLayer) for n, x in enumerate(layers) if has_to_learn(x)]
    return layers[: max(ends, default=len(layers))]


def has_to_learn(layer: keras.Layer) -> bool:
    if isinstance(layer, FeatureChain):
        return any(map(has_to_learn, layer.layers))
    if isinstance(layer, Adaptable):
        return layer.why_fixed() is None
    if not hasattr(layer, "adapt"):
        return False
    config = layer.get_config()
    given = (config.get(name) for name in ("vocabulary", "mean"))
    return all(value is None for value in given) and config.get("num_bins", 1) is not None
