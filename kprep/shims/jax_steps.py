"""What a model's own steps need of jax."""

from collections.abc import Callable
from typing import TypeVar

import jax

T = TypeVar("T")


def compiled(step: Callable[..., T]) -> Callable[..., T]:
    """Unlike Keras's compiled steps, this one leaves its arguments usable."""
    return jax.jit(step)
