"""`kprep.encode`, the kernel's public face."""

from typing import Any

import numpy as np
import tensorflow as tf

from kprep.columns import Array, Column
from kprep.columns.numbers import is_float
from kprep.kernel.arguments import check_choice, check_idf_weights, check_sparse, checked_size
from kprep.kernel.declared import with_sizes
from kprep.kernel.encode import OUTPUT_MODES, encode_ids
from kprep.kernel.ids import checked_ids
from kprep.kernel.ops import numpy_dtype, ops_for, uses_tensorflow
from kprep.shims import framework_of, to_column
from kprep.shims import tensorflow as tf_shim


@tf.autograph.experimental.do_not_convert
def encode(
    inputs: Any,
    output_mode: str,
    depth: int,
    dtype: Any = "float32",
    sparse: bool = False,
    count_weights: Any = None,
    idf_weights: Any = None,
    *,
    out_of_range: str = "raise",
) -> tf.Tensor | tf.RaggedTensor | tf.SparseTensor:
    """Encodes ids as a tf tensor, eagerly, in a graph or under XLA.

    Args:
        inputs: Ids in `[0, depth)`: dense, ragged or sparse, of any rank and framework.
        output_mode: "int" keeps the ids. "one_hot" adds an axis, in place of a last axis of
            size 1. "multi_hot", "count" and "tf_idf" reduce the last axis.
        depth: The number of columns.
        dtype: The output's dtype. In "int" mode a float dtype gives int64.
        sparse: Whether to give a `tf.SparseTensor`. Not for "int" mode.
        count_weights: For "count" and "tf_idf", what to add for each id in place of 1. It has
            the shape of `inputs`.
        idf_weights: A factor for each column. For "tf_idf", which needs it.
        out_of_range: "raise", or "ignore" to let a bad id set no column (-1 in "int" mode).

    >>> kprep.encode([[0, 2, 2], [1]], "count", depth=3).numpy()
    array([[1., 0., 2.],
           [0., 1., 0.]], dtype=float32)
    """
    tf_shim.leave_accelerators_alone()
    owner = "encode"
    check_choice(owner, "output_mode", output_mode, OUTPUT_MODES)
    check_choice(owner, "out_of_range", out_of_range, ("raise", "ignore"))
    depth = checked_size(owner, "depth", depth)
    check_sparse(owner, sparse, output_mode)
    check_idf_weights(owner, idf_weights, output_mode)
    if count_weights is not None and output_mode not in ("count", "tf_idf"):
        raise ValueError(f'encode got count_weights with {output_mode!r}. Use output_mode="count".')
    wanted = numpy_dtype(dtype)
    if output_mode == "int" and is_float(wanted):
        wanted = np.dtype(np.int64)

    # Weights that are tf tensors stay so, as they may be under a gradient tape.
    is_tf_weights = "tensorflow" in map(framework_of, (count_weights, idf_weights))
    in_tf = is_tf_weights or uses_tensorflow()
    column = to_column(inputs, owner)
    column = checked_ids(column, output_mode, depth, out_of_range == "ignore", "depth")
    if in_tf:
        column = tf_shim.as_tensors(column)
    if count_weights is not None:
        count_weights = weights_for(column, count_weights)
    if idf_weights is not None:
        idf_weights = _weight_values(idf_weights, to_column(idf_weights, owner), in_tf)
        if not tf.TensorShape([depth]).is_compatible_with(idf_weights.shape):
            raise ValueError(
                f"encode needs {depth} idf_weights, but got shape {idf_weights.shape}."
            )
        idf_weights = with_sizes(idf_weights, (depth,), "encode, in its idf_weights,")
    result = encode_ids(column, output_mode, depth, wanted, sparse, count_weights, idf_weights)
    if isinstance(result.values, np.ndarray) and output_mode == "int":
        result.values = result.values.copy()
    return tf_shim.from_column(result)


def weights_for(ids: Column, weights: object) -> Array:
    """The values of `weights`, which must be laid out as `ids`."""
    column = to_column(weights, ids.owner)
    in_tf = isinstance(ids.values, tf.Tensor)
    message = (
        f"{ids.owner} got count_weights of shape {column.shape} for ids of shape {ids.shape}. "
        "Give one weight for each id, in rows of the same lengths."
    )
    layouts = [(c.indices,) if c.is_sparse else c.splits for c in (ids, column)]
    pairs = [(ids.values, column.values), *zip(*layouts, strict=False)]
    if (ids.is_sparse, len(ids.splits)) != (column.is_sparse, len(column.splits)) or not all(
        tf.TensorShape(a.shape).is_compatible_with(b.shape) for a, b in pairs
    ):
        raise ValueError(message)
    values = _weight_values(weights, column, in_tf)
    message += " They part at {}."
    for position, (ours, theirs) in enumerate(pairs):
        ops = ops_for(ours)
        if tf.is_symbolic_tensor(ours) and len(ours.shape):
            # A graph learns its sizes only as it runs.
            sizes = tf.shape(ours)
            differs = sizes != tf.shape(theirs)
            values, theirs = ops.raise_if(differs, sizes, message, then=[values, theirs])
        if position:
            values = ops.raise_if(ours != theirs, ours, message, then=values)
    return with_sizes(values, tuple(ids.values.shape), ids.owner)


def _weight_values(weights: Any, column: Column, in_tf: bool) -> Array:
    if column.is_strings or column.missing is not None:
        raise ValueError(f"{column.owner} got weights that are missing or strings. Give numbers.")
    if not in_tf:
        return column.values
    if framework_of(weights) != "tensorflow":
        return tf_shim.from_array(column.values)
    if isinstance(weights, tf.RaggedTensor):
        return weights.flat_values
    return weights.values if column.is_sparse else tf.convert_to_tensor(weights)
