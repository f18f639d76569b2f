"""Keras 3 preprocessing layers that are right and fast on TensorFlow, jax and torch."""

# First, so that on the torch backend torch loads before TensorFlow; the other order can crash.
import keras as _keras  # noqa: F401

from kprep import layers, onnx, protocol, ray, stats
from kprep import old_paths as _old_paths  # noqa: F401
from kprep.data.collating import collate
from kprep.data.convert import from_tf, to_tf
from kprep.data.datasets import to_dataset
from kprep.data.read import read
from kprep.data.schemas import schema_specs
from kprep.kernel.api import encode
from kprep.layers import *  # noqa: F403
from kprep.model import Model, Sequential, extend, load_model, split
from kprep.settings import config, limits
from kprep.shims import tensor_spec

__version__ = "0.2.0"

__all__ = [
    "Model",
    "Sequential",
    "collate",
    "config",
    "encode",
    "extend",
    "from_tf",
    "layers",
    "limits",
    "load_model",
    "onnx",
    "protocol",
    "ray",
    "read",
    "schema_specs",
    "split",
    "stats",
    "tensor_spec",
    "to_dataset",
    "to_tf",
]
__all__ += layers.__all__


def __getattr__(name: str) -> object:
    # Imported on first use, as scikit-learn is an extra. It stays out of __all__, where it would
    # hide scikit-learn itself from a program that imports *.
    if name != "sklearn":
        raise AttributeError(f"module 'kprep' has no attribute {name!r}")
    import kprep.sklearn

    return kprep.sklearn
