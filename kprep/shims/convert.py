"""The public conversions, `to_tf` and `from_tf`."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from kprep.columns import Column, cast_exact
from kprep.columns.numbers import exact_floats, is_float
from kprep.shims import tensorflow as tf_shim
from kprep.shims.frameworks import framework_of, from_column, shim, to_column
from kprep.shims.numpy import known_values


def to_tf(x: Any, dtype: Any = None) -> Any:
    """Turns a tensor of any framework, an array, a list, or a nest of them into tf tensors.

    Memory is shared where that is safe, so do not change `x` in place afterwards. Sparse
    tensors give a `tf.SparseTensor`, and lists of unequal length a `tf.RaggedTensor`.

    Args:
        x: Dicts, tuples and lists that hold arrays are nests, and keep their structure. Lists
            of plain values are data: integers become int64 and floats float64.
        dtype: The dtype to cast to. A float dtype may round; any other change raises.

    >>> kprep.to_tf({"ids": [[1, 2], [3]]})
    {'ids': <tf.RaggedTensor [[1, 2], [3]]>}
    """
    wanted = None if dtype is None else tf.as_dtype(dtype)
    return _map_nest(lambda leaf: _leaf_to_tf(leaf, wanted), x)


def from_tf(t: Any, backend: str | None = None) -> Any:
    """Turns a tf tensor, or a nest of them, into a backend's tensors.

    Memory is shared where that is safe, so do not change the result in place while `t` is in
    use. Sparse tensors give jax's BCOO, torch's COO or SciPy's COO. Strings give NumPy object
    arrays, and ragged tensors stay as they are. A value that jax cannot hold raises.

    Args:
        t: The tensor or nest.
        backend: "tensorflow", "jax", "torch" or "numpy". Keras's backend by default.

    >>> kprep.from_tf(tf.constant([1, 2]), "numpy")
    array([1, 2], dtype=int32)
    """
    target: str = backend or sys.modules["keras"].backend.backend()
    shim(target)
    return _map_nest(lambda leaf: _leaf_from_tf(leaf, target), t)


def _map_nest(function: Callable[[Any], Any], x: Any) -> Any:
    if x is None:
        return None
    if isinstance(x, Mapping):
        return {key: _map_nest(function, value) for key, value in x.items()}
    if not _is_nest(x):
        return function(x)
    parts = [_map_nest(function, part) for part in x]
    return type(x)(*parts) if hasattr(x, "_fields") else type(x)(parts)


def _is_nest(x: Any) -> bool:
    if not isinstance(x, list | tuple):
        return False
    if hasattr(x, "_fields") or (isinstance(x, tuple) and any(isinstance(p, list) for p in x)):
        return True
    for part in x:
        if isinstance(part, np.generic | str | bytes | int | float):
            return False
        if isinstance(part, Mapping) or hasattr(part, "shape"):
            return True
        if isinstance(part, list | tuple) and part:
            return _is_nest(part)
    return False


def _leaf_to_tf(x: Any, dtype: tf.DType | None) -> Any:
    if framework_of(x) == "tensorflow" and dtype in (None, x.dtype):
        return x.read_value() if isinstance(x, tf.Variable) else x
    # NumPy's view of a jax array is read-only, and so could only be copied.
    shared = shim("jax").shared_tensor(x) if framework_of(x) == "jax" else None
    if shared is not None:
        return _leaf_to_tf(shared, dtype)
    return tf_shim.from_column(typed_column(to_column(x, "to_tf"), dtype))


def typed_column(column: Column, dtype: tf.DType | None) -> Column:
    """The column in `dtype`, with NaN for a missing float and "" for a missing string."""
    values, owner = column.values, column.owner
    if dtype == tf.string and column.is_blank:
        return column.with_values(np.full(values.shape, "", object))
    if column.is_strings and dtype in (None, tf.string):
        return column
    if isinstance(values, tf.Tensor) and tf.is_symbolic_tensor(values):
        return column.with_values(_cast_in_graph(values, dtype, owner))
    values = known_values(values)
    if values.dtype.kind in "Mm":
        values = values.view(np.int64)
    target = values.dtype if dtype is None else np.dtype(dtype.as_numpy_dtype)
    if column.missing is not None and column.missing.any():
        if not is_float(target):
            raise ValueError(
                f"{owner} got a missing value, which {target} cannot hold. Fill it, or pass a "
                "float dtype to get NaN."
            )
        values = np.where(column.missing, np.nan, exact_floats(values, owner))
    return column.with_values(cast_exact(values, target, owner))


def _cast_in_graph(values: tf.Tensor, dtype: tf.DType, owner: str) -> tf.Tensor:
    if tf.string in (values.dtype, dtype):
        raise TypeError(f"{owner} cannot turn {values.dtype.name} into {dtype.name}.")
    cast = tf.cast(values, dtype)
    if dtype.is_floating or dtype.is_complex:
        return cast
    same = tf.reduce_all(tf.cast(cast, values.dtype) == values)
    if tf.bool not in (values.dtype, dtype):
        same &= tf.reduce_all((tf.cast(cast, tf.float32) < 0) == (tf.cast(values, tf.float32) < 0))
    check = tf.debugging.Assert(same, [f"{owner} got a value that {dtype.name} cannot hold."])
    with tf.control_dependencies([check]):
        return tf.identity(cast)


def _leaf_from_tf(t: Any, backend: str) -> Any:
    t = _leaf_to_tf(t, None)
    if backend == "tensorflow":
        return t
    column = to_column(t, "from_tf")
    if tf.is_symbolic_tensor(column.values):
        raise TypeError("from_tf got a traced tensor, which has no values. Call it eagerly.")
    # TensorFlow caches its scalars, so one that was changed in place would come back changed.
    is_shareable = column.is_dense and not column.is_strings and column.values.size > 1
    if is_shareable and backend in ("jax", "torch") and not t.dtype.is_complex:
        return shim(backend).from_tensor(t)
    return from_column(column.with_values(np.array(column.values)), backend)
