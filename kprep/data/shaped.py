"""Columns as tf tensors of a declared shape."""

from collections.abc import Sequence

import tensorflow as tf

from kprep.columns import Array, CodedStrings, Column, Shape
from kprep.shims import tensorflow as tf_shim
from kprep.shims.backend import TfTensor


def check_spec(spec: object, owner: str) -> None:
    if not isinstance(spec, tf.TensorSpec | tf.RaggedTensorSpec | tf.SparseTensorSpec):
        raise TypeError(
            f"{owner} got spec={spec!r}. Pass a tf.TensorSpec, RaggedTensorSpec or "
            "SparseTensorSpec."
        )


def shaped_tensor(column: Column, shape: Shape | None) -> TfTensor:
    """A known column's tensor. An axis keeps its size in `shape`, even outside a ragged one."""
    if column.is_sparse:
        return tf_shim.from_column(column)
    splits = [tf_shim.from_array(edges) for edges in column.splits]
    return nested(_values(column.values), splits, shape)


def nested(values: tf.Tensor, splits: Sequence[tf.Tensor], shape: Shape | None) -> TfTensor:
    """`values` within each of `splits`, outermost first."""
    for axis, edges in reversed(list(enumerate(splits, 1))):
        if shape is None or shape[axis] is None:
            values = tf.RaggedTensor.from_row_splits(values, edges, validate=False)
        else:
            size, rows = tf.constant(shape[axis], tf.int64), tf.size(edges, tf.int64) - 1
            values = tf.RaggedTensor.from_uniform_row_length(values, size, rows, validate=False)
    return values


def _values(values: Array) -> tf.Tensor:
    if isinstance(values, CodedStrings) and 0 < len(values.distinct) < values.size // 2:
        # Only the distinct strings pass through Python.
        distinct = tf_shim.from_array(values.distinct.to_numpy(zero_copy_only=False))
        return tf.gather(distinct, tf_shim.from_array(values.codes))
    return tf_shim.from_array(values)


def checked_against_spec(tensor: TfTensor, spec: tf.TypeSpec | None, owner: str) -> TfTensor:
    """The tensor, checked against all of `spec` but its dtype."""
    if spec is None:
        return tensor
    ragged_rank = getattr(spec, "ragged_rank", 0)
    if ragged_rank and isinstance(tensor, tf.Tensor) and tensor.shape.rank > ragged_rank:
        tensor = tf.RaggedTensor.from_tensor(tensor, ragged_rank=ragged_rank)
    if (
        getattr(tensor, "ragged_rank", 0) != ragged_rank
        or isinstance(tensor, tf.SparseTensor) != isinstance(spec, tf.SparseTensorSpec)
        or not spec.shape.is_compatible_with(tensor.shape)
    ):
        raise ValueError(
            f"{owner} got {tf.type_spec_from_value(tensor)}, but its spec is {spec}. Pass a spec "
            "that fits it."
        )
    return tensor.with_row_splits_dtype(spec.row_splits_dtype) if ragged_rank else tensor
