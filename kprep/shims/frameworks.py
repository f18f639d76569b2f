"""Finds the shim for a tensor or a backend, without importing a framework that is not in use."""

import functools
import importlib
import sys
from typing import Any

import numpy as np
import tensorflow as tf

from kprep import process
from kprep.columns import Column, read_column
from kprep.shims import tensorflow as tf_shim
from kprep.shims.backend import Backend, Tensor
from kprep.shims.loader_arrays import for_loader

BACKENDS = ("tensorflow", "jax", "torch", "numpy")
_framework_by_type: dict[type, str | None] = {}


@functools.cache
def shim(framework: str) -> Backend:
    if framework not in BACKENDS:
        raise ValueError(f"kprep has no backend {framework!r}. Use one of {BACKENDS}.")
    return importlib.import_module(f"kprep.shims.{framework}").BACKEND


def framework_of(x: object) -> str | None:
    """ "tensorflow", "jax" or "torch" for a tensor of theirs, else None."""
    try:
        return _framework_by_type[type(x)]
    except KeyError:
        framework = _framework_by_type[type(x)] = _find_framework(x)
        return framework


def _find_framework(x: object) -> str | None:
    if isinstance(x, tf.Tensor | tf.RaggedTensor | tf.SparseTensor | tf.Variable):
        return "tensorflow"
    for framework, module, names in (
        ("torch", "torch", ["Tensor"]),
        ("jax", "jax", ["Array"]),
        ("jax", "jax.core", ["Tracer"]),
        ("jax", "jax.experimental.sparse", ["JAXSparse"]),
    ):
        loaded = sys.modules.get(module)
        if loaded and any(isinstance(x, getattr(loaded, name)) for name in names):
            return framework
    return None


def to_column(x: Any, owner: str) -> Column:
    """Any input as a column: of tf tensors if TensorFlow is tracing it, else of known values."""
    framework = framework_of(x)
    if framework is None:
        return read_column(x, owner)
    return shim(framework).to_column(x, owner)


def from_column(column: Column, backend: str) -> Tensor:
    """A column as `backend`'s tensor, or as the nearest thing where it has none."""
    if type(column.values) is not np.ndarray and tf.is_symbolic_tensor(column.values):
        return tf_shim.from_column(column)
    if column.splits:
        # Keras takes no ragged tensor but TensorFlow's, on any backend.
        return tf_shim.from_column(column)
    if backend in ("tensorflow", "jax") and not column.is_sparse and process.in_torch_loader():
        return for_loader(shim("numpy").from_column(column))
    if backend != "torch" and process.in_worker():
        # jax hangs in a fork, and no loader collates tf tensors.
        backend = "torch" if column.is_sparse and process.in_torch_worker() else "numpy"
    if column.is_strings and backend != "tensorflow":
        return shim("tensorflow" if column.is_sparse else "numpy").from_column(column)
    return shim(backend).from_column(column)
