"""Keras 3 preprocessing layers, under the names that they have in `keras.layers`."""

from kprep.layers.category_encoding import CategoryEncoding
from kprep.layers.hashed_crossing import HashedCrossing
from kprep.layers.hashing import Hashing

__all__ = ["CategoryEncoding", "HashedCrossing", "Hashing"]
