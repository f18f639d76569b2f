"""The `tf.TypeSpec` of a tensor of any framework."""

from typing import Any

import numpy as np
import tensorflow as tf

from kprep.shims.frameworks import framework_of


def tensor_spec(x: Any, dynamic_batch: bool = False, name: str | None = None) -> tf.TypeSpec | None:
    """The `tf.TypeSpec` of a tensor, a composite tensor or a spec. None for anything else.

    Args:
        x: A value of TensorFlow, jax, torch, NumPy or Keras. It is left unchanged.
        dynamic_batch: Whether to leave the first axis's size open.
        name: The name for a dense spec; the other kinds have none.

    >>> kprep.tensor_spec(np.zeros((8, 3), "int64"), dynamic_batch=True)
    TensorSpec(shape=(None, 3), dtype=tf.int64, name=None)
    """
    spec = _spec_of(x)
    if isinstance(spec, tf.TensorSpec) and name is not None:
        spec = tf.TensorSpec(spec.shape, spec.dtype, name)
    return _with_open_batch(spec) if dynamic_batch and spec is not None else spec


def _spec_of(x: Any) -> tf.TypeSpec | None:
    if isinstance(x, tf.TypeSpec):
        return x
    if isinstance(x, tf.Tensor | tf.Variable):
        return tf.TensorSpec(x.shape, x.dtype)
    if isinstance(x, tf.data.Dataset) or tf.nest.is_nested(x) != _is_composite_or_nest(x):
        return tf.type_spec_from_value(x)
    if isinstance(x, type) or not (hasattr(x, "shape") and hasattr(x, "dtype")):
        return None
    dtype = _dtype_of(x)
    if dtype is None:
        return None
    if framework_of(x) == "torch" and x.is_nested:
        inner = [x.size(axis) for axis in range(2, x.dim())]
        return tf.RaggedTensorSpec([x.size(0), None, *inner], dtype, ragged_rank=1)
    shape = [int(size) if isinstance(size, int | np.integer) else None for size in x.shape]
    if getattr(x, "ragged", False) is True:
        return tf.RaggedTensorSpec(shape, dtype, getattr(x, "ragged_rank", None))
    is_sparse = (
        getattr(x, "sparse", False) is True
        or "sparse" in str(getattr(x, "layout", ""))
        or hasattr(x, "todense")
    )
    return tf.SparseTensorSpec(shape, dtype) if is_sparse else tf.TensorSpec(shape, dtype)


def _is_composite_or_nest(x: Any) -> bool:
    parts = tf.nest.flatten(x, expand_composites=True)
    return tf.nest.is_nested(x) or len(parts) != 1 or parts[0] is not x


def _dtype_of(x: Any) -> tf.DType | None:
    if isinstance(x.dtype, np.dtype) and x.dtype.kind in "OSUT":
        return tf.string
    name = x.dtype.name if isinstance(x.dtype, np.dtype) else str(x.dtype).removeprefix("torch.")
    try:
        return tf.as_dtype(name)
    except TypeError:
        return None


def _with_open_batch(spec: tf.TypeSpec) -> tf.TypeSpec:
    shape = getattr(spec, "shape", None)
    if not isinstance(shape, tf.TensorShape) or not shape.rank:
        return spec
    shape = [None, *shape[1:]]
    if isinstance(spec, tf.TensorSpec):
        return tf.TensorSpec(shape, spec.dtype, spec.name)
    if isinstance(spec, tf.SparseTensorSpec):
        return tf.SparseTensorSpec(shape, spec.dtype)
    if isinstance(spec, tf.RaggedTensorSpec):
        return tf.RaggedTensorSpec(shape, spec.dtype, spec.ragged_rank, spec.row_splits_dtype)
    if isinstance(spec, tf.IndexedSlicesSpec):
        return tf.IndexedSlicesSpec(shape, spec.dtype)
    raise TypeError(f"tensor_spec cannot open the batch axis of {spec}. Pass dynamic_batch=False.")
