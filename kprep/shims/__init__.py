"""Tensors of TensorFlow, jax, torch and NumPy to columns and back, and the compiled steps."""

from kprep.shims.backend import Backend, Tensor
from kprep.shims.frameworks import framework_of, from_column, shim, to_column
from kprep.shims.specs import tensor_spec

__all__ = ["Backend", "Tensor", "framework_of", "from_column", "shim", "tensor_spec", "to_column"]
