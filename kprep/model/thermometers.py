"""Piecewise-linear encodings, which cross to the core as two numbers and are written out there.

Sums of the kernel's rows would spare the product too, but for some dozens of bins a gather costs
as much as the product does.
"""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from kprep.columns import Shape
from kprep.layers.core.base import Config, register
from kprep.layers.core.tensors import BACKEND
from kprep.shims import Tensor


@register
class Thermometers(keras.layers.Layer):
    """Widens a matrix in which `PiecewiseLinearEncoding.levels` stand for their encodings.

    Args:
        runs: The result's columns in order, as (bins, others). A thermometer of so many bins takes
            two columns of the input, unless it has none. The others are copied.
        heights: For each run, what a full bin gives. By default 1.
    """

    def __init__(
        self, runs: Sequence[Sequence[int]], heights: Sequence[float] = (), **kwargs: Any
    ) -> None:
        super().__init__(**{**kwargs, "dtype": "float32", "autocast": False})
        self.runs = tuple((int(bins), int(others)) for bins, others in runs)
        self.heights = tuple(map(float, heights)) or (1.0,) * len(self.runs)
        self.built = True

    def compute_output_spec(self, inputs: Tensor, **kwargs: object) -> Tensor:
        return keras.KerasTensor(self.compute_output_shape(inputs.shape), inputs.dtype)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (input_shape[0], sum(map(sum, self.runs)))

    def call(self, inputs: Tensor) -> Tensor:
        dtype = keras.backend.standardize_dtype(inputs.dtype)
        numbers = BACKEND.constant(np.arange(max(x for x, _ in self.runs)), dtype, inputs)
        parts, start = [], 0
        for (bins, others), height in zip(self.runs, self.heights, strict=True):
            if bins:
                full, part = inputs[:, start : start + 1], inputs[:, start + 1 : start + 2]
                # Whole numbers are subtracted first, so that a value's bin gets its part exactly.
                parts.append(ops.clip(full - numbers[:bins] + part, 0.0, 1.0) * height)
                start += 2
            if others:
                parts.append(inputs[:, start : start + others])
                start += others
        return ops.concatenate(parts, 1)

    def get_config(self) -> Config:
        runs = [list(run) for run in self.runs]
        return {**super().get_config(), "runs": runs, "heights": list(self.heights)}
