"""Keras 3 preprocessing layers that are right and fast on TensorFlow, jax and torch."""

# First, so that on the torch backend torch loads before TensorFlow; the other order can crash.
import keras as _keras  # noqa: F401

from kprep import layers, onnx, ray
from kprep.kernel.api import encode
from kprep.layers import (
    CategoryEncoding,
    DateEncoding,
    Discretization,
    FeatureSpace,
    HashedCrossing,
    Hashing,
    IntegerLookup,
    Normalization,
    Pipeline,
    Rescaling,
    StringLookup,
    TextVectorization,
)
from kprep.model import Model, Sequential, load_model, split
from kprep.shims import from_tf, tensor_spec, to_tf
from kprep.shims.datasets import to_dataset
from kprep.shims.schemas import schema_specs
from kprep.size_limits import limits

__version__ = "0.1.0"

__all__ = [
    "CategoryEncoding",
    "DateEncoding",
    "Discretization",
    "FeatureSpace",
    "HashedCrossing",
    "Hashing",
    "IntegerLookup",
    "Model",
    "Normalization",
    "Pipeline",
    "Rescaling",
    "Sequential",
    "StringLookup",
    "TextVectorization",
    "encode",
    "from_tf",
    "layers",
    "limits",
    "load_model",
    "onnx",
    "ray",
    "schema_specs",
    "split",
    "tensor_spec",
    "to_dataset",
    "to_tf",
]
