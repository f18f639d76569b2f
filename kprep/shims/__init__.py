"""Tensors of torch, jax and NumPy to tf tensors and back, and the bridges into compiled steps."""

from kprep.shims.frameworks import framework_of, from_column, shim, to_column, to_kernel_column
from kprep.shims.specs import tensor_spec

__all__ = [
    "framework_of",
    "from_column",
    "shim",
    "tensor_spec",
    "to_column",
    "to_kernel_column",
]
