"""Applies TensorFlow's string ops to strings in any of a column's forms."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from kprep.columns import Array, CodedStrings
from kprep.kernel.ops import in_xla
from kprep.shims.tensorflow import string_tensor, view


def map_strings(function: Callable[[tf.Tensor], tf.Tensor], strings: Array, owner: str) -> Array:
    """Applies an elementwise tf `function`. Known strings give a NumPy array."""
    if isinstance(strings, CodedStrings):
        return strings.map(lambda distinct: map_strings(function, distinct, owner))
    if isinstance(strings, np.ndarray):
        strings = string_tensor(strings)
    if not tf.is_symbolic_tensor(strings):
        return view(function(strings))
    raise_in_xla(owner)
    return function(strings)


def raise_in_xla(owner: str) -> None:
    if in_xla():
        raise TypeError(
            f"{owner} works on strings, which XLA cannot compile. Pass jit_compile=False, or "
            "call the layer before the compiled step."
        )
