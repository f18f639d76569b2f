"""Columns to tf tensors and back."""

import contextlib
import functools
import sys
import types
import weakref
from collections.abc import Callable, Hashable, Sequence

import numpy as np
import tensorflow as tf

from kprep.columns import Array, Column, empty_aligned
from kprep.columns.numbers import ALIGNMENT, address_of
from kprep.columns.strings import as_bytes
from kprep.process import in_worker
from kprep.shims.backend import Backend, TfTensor
from kprep.shims.numpy import known_values

# Names the ops of `take_rows`, whose ids the host has checked.
KERNEL_ROWS = "kprep_kernel_rows"

# The tensor behind each view that is alive, by the view's id. Arrays take no attributes.
_viewed: dict[int, tuple[tf.Tensor, weakref.ref]] = {}


def in_xla() -> bool:
    """Whether the graph being traced is for XLA, which has no strings and cannot raise."""
    return tf.__internal__.get_enclosing_xla_context() is not None


def to_column(x: TfTensor, owner: str) -> Column:
    if isinstance(x, tf.Tensor) and not tf.is_symbolic_tensor(x):
        return Column(_values(x), owner)
    if isinstance(x, tf.Variable):
        x = x.value()
    if isinstance(x, tf.RaggedTensor):
        splits = tuple(_indices(edges) for edges in x.nested_row_splits)
        return _all_or_none_traced(Column(_values(x.flat_values), owner, splits=splits))
    if x.shape.rank is None:
        raise ValueError(f"{owner} got a tensor of unknown rank. Give it one with tf.ensure_shape.")
    if isinstance(x, tf.SparseTensor):
        shape = tuple(x.dense_shape[axis] if n is None else n for axis, n in enumerate(x.shape))
        column = Column(_values(x.values), owner, indices=_indices(x.indices), dense_shape=shape)
        return _all_or_none_traced(column)
    return Column(_values(x), owner)


def _values(tensor: tf.Tensor) -> Array:
    # Strings stay where they are: most work on them is TensorFlow's anyway.
    dtype = tensor.dtype
    if dtype is tf.string or tf.is_symbolic_tensor(tensor):
        return tensor
    return view(tensor)


def view(tensor: tf.Tensor) -> np.ndarray:
    """A read-only view of a numeric tensor, which `from_array` turns back at no cost."""
    # A scalar bfloat16 has no view.
    is_copied = tensor.dtype is tf.bfloat16 and not tensor.ndim
    array = np.asarray(tensor.numpy() if is_copied else tensor)
    key = id(array)
    _viewed[key] = (tensor, weakref.ref(array, lambda _: _viewed.pop(key, None)))
    return array


def own(tensor: tf.Tensor) -> np.ndarray:
    """A writable view of a numeric tensor that nothing else holds, which spares torch a copy."""
    array = np.asarray(tensor)
    interface = {**array.__array_interface__, "data": (array.ctypes.data, False)}
    return np.asarray(types.SimpleNamespace(__array_interface__=interface, memory=array))


def _indices(tensor: tf.Tensor) -> Array:
    if tf.is_symbolic_tensor(tensor):
        return tf.cast(tensor, tf.int64)
    return np.asarray(tensor).astype(np.int64, copy=False)


def _all_or_none_traced(column: Column) -> Column:
    return column if tf.executing_eagerly() else as_tensors(column)


def as_tensors(column: Column) -> Column:
    """The same column, with a tf tensor for each array."""
    column = column.with_values(
        from_array(column.values), None if column.missing is None else from_array(column.missing)
    )
    column.splits = tuple(map(from_array, column.splits))
    if column.indices is not None:
        column.indices = from_array(column.indices)
    return column


def from_column(column: Column) -> TfTensor:
    values = from_array(column.values)
    if column.indices is not None:
        shape = [tf.cast(n, tf.int64) if tf.is_tensor(n) else n for n in column.dense_shape]
        return tf.SparseTensor(from_array(column.indices), values, shape)
    for splits in reversed(column.splits):
        values = tf.RaggedTensor.from_row_splits(values, from_array(splits), validate=False)
    return values


def from_array(array: Array) -> tf.Tensor:
    """A tf tensor that shares `array`'s memory where that is safe."""
    if not isinstance(array, np.ndarray):
        if isinstance(array, tf.Tensor):
            return array if tf.executing_eagerly() else tf.identity(array)
        array = known_values(array)
    dtype = array.dtype
    if dtype.kind == "O":
        return string_tensor(array)
    if dtype.kind == "V" and dtype.name == "bfloat16":
        return tf.bitcast(from_array(array.view(np.int16)), tf.bfloat16)
    if not (array.size and dtype.kind in "biuf" and tf.executing_eagerly()):
        return tf.constant(array)
    if dtype.itemsize > 8:
        raise TypeError(f"TensorFlow has no {dtype}. Cast the values to float64 first.")
    if id(array) in _viewed:
        return _viewed[id(array)][0]
    # TensorFlow aborts the process on a misaligned buffer, so slices are copied.
    if not (array.flags.carray and address_of(array) % ALIGNMENT == 0):
        copy = empty_aligned(array.shape, dtype)
        copy[...] = array
        array = copy
    return tf.experimental.dlpack.from_dlpack(array.__dlpack__())


def string_tensor(strings: np.ndarray) -> tf.Tensor:
    try:
        return tf.constant(strings, tf.string)
    except (ValueError, TypeError):
        # Python holds bytes that are not UTF-8 as lone surrogates, which TensorFlow refuses.
        encoded = [as_bytes(string) for string in strings.flat]
        return tf.constant(encoded, tf.string, strings.shape)


@functools.cache
def numpy_dtype(dtype: Hashable) -> np.dtype:
    """NumPy's dtype for a name or any framework's dtype, bfloat16 included."""
    if isinstance(dtype, str) or not str(dtype).startswith("torch."):
        return np.dtype(tf.as_dtype(dtype).as_numpy_dtype)
    return numpy_dtype(str(dtype).removeprefix("torch."))


@functools.cache
def dtype_name(dtype: np.dtype) -> str:
    """NumPy works the name out anew each time, in Python."""
    return dtype.name


@functools.cache
def leave_accelerators_alone() -> None:
    """Keeps TensorFlow from claiming the memory that jax or torch is to train in."""
    keras = sys.modules.get("keras")
    if keras is None or keras.backend.backend() not in ("jax", "torch"):
        return
    # Refused only when TensorFlow has started already, which was the user's choice.
    with contextlib.suppress(RuntimeError):
        tf.config.set_visible_devices([], "GPU")


@functools.cache
def has_gpu() -> bool:
    return bool(tf.config.get_visible_devices("GPU"))


class TensorFlowBackend(Backend):
    name = "tensorflow"
    # Keras multiplies a SparseTensor with ops that XLA lacks.
    compiles_sparse = False
    weights_are_tf = True
    to_column = staticmethod(to_column)
    from_column = staticmethod(from_column)

    def is_dense(self, x: TfTensor) -> bool:
        return isinstance(x, tf.Tensor | tf.Variable) and x.dtype != tf.string and not in_worker()

    def has_accelerator(self) -> bool:
        return has_gpu()

    def densify(self, column: Column, like: Callable[[], TfTensor]) -> TfTensor:
        return tf.scatter_nd(column.indices, column.values, np.array(column.dense_shape))

    def constant(self, values: np.ndarray, dtype: str, like: TfTensor) -> TfTensor:
        return tf.constant(values, dtype)

    def count(
        self, ids: TfTensor, weights: TfTensor, depth: int, dtype: str, sparse: bool
    ) -> TfTensor:
        rows = tf.shape(ids, tf.int64)[:-1]
        starts = tf.reshape(tf.range(tf.reduce_prod(rows)) * depth, tf.concat([rows, [1]], 0))
        cells = tf.where(ids < 0, np.int64(-1), starts + tf.cast(ids, tf.int64))
        size = tf.reduce_prod(rows) * depth
        flat = tf.math.unsorted_segment_sum(tf.cast(weights, dtype), cells, size)
        counts = tf.reshape(flat, tf.concat([rows, [depth]], 0))
        counts = tf.ensure_shape(counts, [*ids.shape[:-1], depth])
        return tf.sparse.from_dense(counts) if sparse else counts

    def take_rows(
        self, matrix: TfTensor, ids: TfTensor, more: TfTensor | None
    ) -> tuple[TfTensor, TfTensor]:
        flat = tf.reshape(ids, [-1])
        flat = flat if more is None else tf.concat([more, flat], 0)

        # Not a gather's own IndexedSlices, on which some optimizers and clipping act otherwise.
        @tf.custom_gradient
        def gather(matrix: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
            def gradient(upstream: tf.Tensor) -> tf.Tensor:
                return tf.math.unsorted_segment_sum(upstream, flat, matrix.shape[0], KERNEL_ROWS)

            return tf.gather(matrix, flat, name=KERNEL_ROWS), gradient

        # Given a variable, an eager custom gradient would want a gradient of its own for that.
        rows = gather(tf.convert_to_tensor(matrix))
        count = 0 if more is None else more.shape[0]
        shape = tf.concat([tf.shape(ids), matrix.shape[1:]], 0)
        picked = tf.reshape(rows if more is None else rows[count:], shape)
        picked = tf.ensure_shape(picked, [*ids.shape, matrix.shape[1]])
        return picked, None if more is None else rows[:count]

    def join_sparse(self, matrices: Sequence[TfTensor]) -> TfTensor:
        # Not tf.sparse.concat, which has no gradient.
        indices, values, start = [], [], 0
        for x in matrices:
            is_sparse = isinstance(x, tf.SparseTensor)
            places = x.indices if is_sparse else tf.where(tf.ones_like(x, tf.bool))
            indices.append(places + [0, start])
            values.append(x.values if is_sparse else tf.reshape(x, [-1]))
            start += x.shape[1]
        shape = [tf.shape(matrices[0], tf.int64)[0], start]
        joined = tf.SparseTensor(tf.concat(indices, 0), tf.concat(values, 0), shape)
        return tf.sparse.reorder(joined)


BACKEND = TensorFlowBackend()
