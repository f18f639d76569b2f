"""`Rescaling`."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import keras
import numpy as np

from kprep.columns import Array, Shape
from kprep.kernel.ops import Ops
from kprep.layers.core.base import Config, Example, register
from kprep.layers.core.scaling import ScalingLayer, split_rounded
from kprep.shims import to_column
from kprep.stats.state import as_float64


@register
class Rescaling(ScalingLayer):
    """Computes `inputs * scale + offset`. A missing value gives NaN.

    Args:
        scale: The factor: one number, or one for each channel or feature.
        offset: What to add: one number, or one for each channel or feature.

    >>> keras.ops.convert_to_numpy(kprep.Rescaling(1 / 4, offset=-1)([0, 6])).tolist()
    [-1.0, 0.5]
    """

    encoding_name = "number"

    def __init__(self, scale: Any, offset: Any = 0.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.scale, self.offset = (self._numbers(x) for x in (scale, offset))
        shape = np.broadcast_shapes(np.shape(self.scale), np.shape(self.offset))
        self.reads = replace(self.reads, shape=shape or (1,), vectors=math.prod(shape) > 1)

    def _numbers(self, given: Any) -> float | np.ndarray:
        values = as_float64(to_column(given, self.owner))
        if np.isnan(values).any():
            raise ValueError(f"{self.owner} got {given!r} as a scale or offset. Pass numbers.")
        return np.array(values) if values.ndim else float(values)

    def factor_shape(self, shape: Shape) -> Sequence[int]:
        factors = (np.asarray(self.scale), np.asarray(self.offset))
        return np.broadcast_shapes(*(self._lined_up(values, shape).shape for values in factors))

    def scaled(self, ops: Ops, x: Array, dtype: str, shape: Shape, low_bits: Array = None) -> Array:
        if low_bits is not None:
            return self._scaled_in_parts(ops, x, low_bits, shape)
        scale, offset = (
            float(v)
            if isinstance(v, int | float)
            else ops.constant(self._lined_up(v, shape), dtype, x)
            for v in (self.scale, self.offset)
        )
        return x * scale + offset

    def _scaled_in_parts(self, ops: Ops, x: Array, low_bits: Array, shape: Shape) -> Array:
        """In float32, where an offset that cancels a wide integer must be taken off it first."""
        scale, offset = (self._lined_up(v, shape) for v in (self.scale, self.offset))
        can_cancel = np.abs(offset) < np.abs(scale) * 2.0**63
        zero_at = np.where(can_cancel, -offset, 0) / np.where(can_cancel, scale, 1)
        terms = (*split_rounded(zero_at, "float32"), scale, np.where(can_cancel, 0, offset))
        high, low, factor, rest = (ops.constant(term, "float32", x) for term in terms)
        return ((x - high) + (low_bits - low)) * factor + rest

    def _lined_up(self, factors: float | np.ndarray, shape: Shape) -> np.ndarray:
        values = np.asarray(factors)
        if len(shape) > 2 and keras.config.image_data_format() == "channels_first":
            values = values.reshape(values.shape + (1,) * (3 - values.ndim))
        for ours, theirs in zip(values.shape[::-1], shape[::-1], strict=False):
            if theirs is not None and 1 not in (ours, theirs) and ours != theirs:
                raise ValueError(
                    f"{self.owner} has factors of shape {values.shape}, but got shape {shape}. "
                    "Give one for each channel or feature."
                )
        return values

    @classmethod
    def examples(cls) -> Sequence[Example]:
        return [
            Example(cls(0.5, offset=-1), [4, None, 6]),
            Example(cls([2, 3], [0, 1]), [[1.0, 2.0], [0.5, -4.0]]),
        ]

    def get_config(self) -> Config:
        factors = {name: np.asarray(getattr(self, name)).tolist() for name in ("scale", "offset")}
        return {**super().get_config(), **factors}

    @classmethod
    def from_checked_config(cls, config: Config) -> Self:
        factors = {name: config[name] for name in ("scale", "offset") if name in config}
        return super().from_checked_config(
            {**config, **keras.saving.deserialize_keras_object(factors)}
        )
