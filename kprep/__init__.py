"""Keras 3 preprocessing layers that are right and fast on TensorFlow, jax and torch."""

# First, so that on the torch backend torch loads before TensorFlow; the other order can crash.
import keras as _keras  # noqa: F401

from kprep import layers
from kprep.kernel.api import encode
from kprep.layers import CategoryEncoding, HashedCrossing, Hashing
from kprep.shims import from_tf, tensor_spec, to_tf
from kprep.size_limits import limits

__version__ = "0.1.0"

__all__ = [
    "CategoryEncoding",
    "HashedCrossing",
    "Hashing",
    "encode",
    "from_tf",
    "layers",
    "limits",
    "tensor_spec",
    "to_tf",
]
