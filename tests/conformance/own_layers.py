"""Layers as users write them, from `kprep.protocol` alone. The first is the one in the docs."""

import re

import keras
import numpy as np

from kprep.layers.core.base import Example
from kprep.protocol import Adaptable, EncodingLayer, NumberLayer, Reads

from helpers import ROOT

register = keras.saving.register_keras_serializable("conformance")
_page = (ROOT / "docs/own_layers.md").read_text()
_documented = {"__name__": __name__}
exec(re.search(r"```python\n(.*?)```", _page, re.DOTALL)[1], _documented)
MinMax, Extremes = _documented["MinMax"], _documented["Extremes"]
MinMax.examples = lambda: [
    Example(MinMax(), [2.0, None, 10.0, 4.0]),
    Example(MinMax(clip=True), [[1, 5], [3, 2]]),
]


@register
class Parity(EncodingLayer):
    reads = Reads("integers")
    num_ids = 2

    def rule(self, ops, values):
        return values % 2

    @classmethod
    def examples(cls):
        return [
            Example(cls(), [4, None, -3]),
            Example(cls(), [[4, 7], [], [None, -3, 2]]),
            Example(cls("count", sparse=True), [[4, -3], [1, 1]]),
        ]


@register
class Half(Adaptable, EncodingLayer):
    """Whether a number is in the upper half of the range that was seen."""

    reads = Reads("numbers")
    num_ids = 2

    def new_state(self):
        return Extremes()

    def learn(self, state):
        return {"middle": (state.low + state.high) / 2}

    def rule(self, ops, values, middle):
        return values >= middle

    @classmethod
    def examples(cls):
        return [Example(cls(), [0.5, None, 3.0]), Example(cls("one_hot"), [1, 2, 4])]


@register
class Shares(NumberLayer):
    """Each of two numbers as a share of their sum."""

    reads = Reads("numbers", several=True)
    width = 2

    def rule(self, ops, first, second):
        return ops.stack([first, second], -1) / (first + second)[..., None]

    @classmethod
    def examples(cls):
        return [Example(cls(), ([1, 3, 2], [3.0, None, 2.0]))]


@register
class Equals(EncodingLayer):
    reads = Reads("strings")
    num_ids = 2

    def __init__(self, word, **kwargs):
        super().__init__(**kwargs)
        self.word = word

    def rule(self, ops, values):
        return ops.equals_string(values, self.word)

    @classmethod
    def examples(cls):
        return [Example(cls("Oslo", output_mode="one_hot"), ["Oslo", None, "Tromsø"])]


@register
class Sine(NumberLayer):
    """Its rule needs NumPy, so it declares where it cannot run."""

    def rule(self, ops, values):
        return np.sin(values)

    def unsupported(self):
        return dict.fromkeys(["graph", "onnx"], "its rule calls NumPy. Call it ahead of the graph.")

    @classmethod
    def examples(cls):
        return [Example(cls(), [0.0, 1.5, None])]


LAYERS = [MinMax, Parity, Half, Shares, Equals, Sine]
