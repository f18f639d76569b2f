"""What a model's own steps need of jax."""

from collections.abc import Callable
from typing import Any

import jax


def compiled(step: Callable[..., Any]) -> Callable[..., Any]:
    """Unlike Keras's compiled steps, this one leaves its arguments usable."""
    return jax.jit(step)
