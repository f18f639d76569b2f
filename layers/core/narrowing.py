"""Tells users when a plain Keras model has cut a layer's 64-bit input to 32 bits."""

import warnings
from collections.abc import Hashable, Iterable

from kprep.layers.core.base import PreprocessingLayer
from kprep.layers.core.tensors import BACKEND, ExactTensor, Symbolic, keeps_64_bits
from kprep.plan import Value


class Narrowing:
    """Attributes:
    wide: By input, the 64-bit dtype of the model's `Input` that feeds it, until it is reported.
    """

    def __init__(self, layer: PreprocessingLayer) -> None:
        self._layer = layer
        self.wide: dict[Hashable, str] = {}

    def note(self, key: Hashable, x: Symbolic) -> None:
        if x.dtype in ("int64", "float64") and not isinstance(x, ExactTensor):
            self.wide[key] = x.dtype

    def report(self, inputs: Iterable[tuple[Hashable, Value]]) -> None:
        wide = self.wide
        cut = {
            key: wide[key]
            for key, x in inputs
            if key in wide and BACKEND.may_be_narrowed(x, wide[key], keeps_64_bits())
        }
        if not cut:
            return
        names = sorted(key for key in cut if isinstance(key, str))
        what = f"64-bit inputs {names}" if names else f"{min(cut.values())} input"
        message = (
            f"{self._layer.owner} was built on {what}, which Keras cuts to 32 bits on "
            f"{BACKEND.name}. Use kprep.Model, which runs this layer first, or keep 64 bits with "
            'keras.config.set_x64_mode("explicit_x64") or, on jax, JAX_ENABLE_X64=1.'
        )
        if self._layer.needs_64_bits():
            raise ValueError(f"{message} Its own values do not fit 32 bits.")
        self.wide = {}
        warnings.warn(f"{message} If 32 bits are enough, declare the Input so.", stacklevel=2)
