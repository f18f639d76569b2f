"""Inlines a TensorFlow kernel into a function that jax is tracing."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import tensorflow as tf
from jax.experimental import jax2tf
from jax.experimental import sparse as jax_sparse

from kprep.columns import Column, Shape
from kprep.shims import jax_arrays
from kprep.shims import tensorflow as tf_shim
from kprep.shims.backend import Kernel, Tensor
from kprep.shims.frameworks import framework_of, to_column
from kprep.shims.jax import BACKEND


def call(kernel: Kernel, inputs: Sequence[Tensor]) -> Tensor:
    if kernel.takes_strings or kernel.dtype == "string":
        raise TypeError(
            f"{kernel.owner} works on strings, which jax cannot trace. Call it outside jit."
        )
    is_narrow = kernel.dtype == "int64" and not jax_arrays.holds_64_bits()
    if is_narrow and kernel.largest_integer() >= 2**31:
        raise jax_arrays.too_wide(kernel.owner, f"results up to {kernel.largest_integer()}")
    inputs = [_as_jax(x, kernel.owner) for x in inputs]
    shape = kernel.output_shape([x.shape for x in inputs])
    jax_arrays.check_shape(shape, kernel.owner)
    if kernel.sparse or any(isinstance(x, jax_sparse.BCOO) for x in inputs):
        return _call_sparse(kernel, inputs, shape)
    rows = (1, -1) if kernel.vector_is_row else (-1, 1)
    inputs = [
        x if x.ndim > 1 else x.reshape([x.size if n < 0 else n for n in rows]) for x in inputs
    ]
    on_rows = functools.partial(_call_on_rows, kernel)
    return jax_arrays.by_rows(on_rows, *map(jax.lax.stop_gradient, inputs)).reshape(shape)


def _run(kernel: Kernel, columns: list[Column]) -> Column:
    result = kernel.on_columns(columns)
    return result.with_values(tf.cast(result.values, BACKEND.held_dtype(kernel.dtype)))


def _as_jax(x: Tensor, owner: str) -> Tensor:
    if framework_of(x) != "jax":
        column = to_column(x, owner)
        if column.is_strings or not column.is_dense or column.missing is not None:
            raise TypeError(
                f"{owner} got strings, lists or missing values beside a jax tracer. Turn them "
                "into ids before the compiled step."
            )
        return jax_arrays.from_column(column)
    return jax_arrays.flat_bcoo(x) if isinstance(x, jax_sparse.JAXSparse) else x


def _call_on_rows(kernel: Kernel, *inputs: jax.Array) -> jax.Array:
    def on_tensors(*tensors: tf.Tensor) -> tf.Tensor:
        columns = [tf_shim.to_column(tensor, kernel.owner) for tensor in tensors]
        return tf_shim.from_column(_run(kernel, columns))

    @jax.custom_batching.custom_vmap
    def on_rows(*arrays: jax.Array) -> jax.Array:
        shape = kernel.output_shape([x.shape for x in arrays])
        return _call_tf(
            on_tensors, arrays, jax.ShapeDtypeStruct(shape, BACKEND.held_dtype(kernel.dtype))
        )

    @on_rows.def_vmap
    def on_more_rows(size: int, mapped: Sequence[bool], *arrays: jax.Array) -> Tensor:
        # Rows are independent, so the mapped axis is only more of them.
        stacks = [
            x if is_mapped else jnp.broadcast_to(x, (size, *x.shape))
            for x, is_mapped in zip(arrays, mapped, strict=True)
        ]
        rows = stacks[0].shape[1]
        result = on_rows(*(x.reshape((size * rows, *x.shape[2:])) for x in stacks))
        return result.reshape((size, rows, *result.shape[1:])), True

    if isinstance(inputs[0].shape[0], int):
        return on_rows(*inputs)
    # An export leaves the number of rows open, and XLA compiles the kernel only for a fixed one.
    return jax.lax.map(lambda row: on_rows(*(x[None] for x in row))[0], inputs)


def _call_sparse(kernel: Kernel, inputs: list[Tensor], shape: Shape) -> Tensor:
    shapes = [x.shape for x in inputs]
    index_dtype = tf.int64 if jax.config.jax_enable_x64 else tf.int32

    def as_column(parts: Tensor, dense_shape: Shape) -> Column:
        if not isinstance(parts, tuple):
            return tf_shim.to_column(parts, kernel.owner)
        values, indices = parts[0], tf.cast(parts[1], tf.int64)
        return tf_shim.to_column(tf.SparseTensor(indices, values, dense_shape), kernel.owner)

    def on_tensors(*parts: Tensor) -> Tensor:
        result = tf_shim.as_tensors(_run(kernel, list(map(as_column, parts, shapes))))
        if result.is_dense:
            return result.values
        return result.values, tf.cast(result.indices, index_dtype)

    def unpacked(x: Tensor) -> Tensor:
        if not isinstance(x, jax_sparse.BCOO):
            return x
        x = x.sum_duplicates(nse=x.nse, remove_zeros=False)
        return x.data, x.indices

    parts = jax.lax.stop_gradient([unpacked(x) for x in inputs])
    # Compiled even under an eager vmap, as only then is the number of stored values fixed.
    compiled = jax.jit(lambda *parts: _call_tf(on_tensors, parts))
    result = jax.custom_batching.sequential_vmap(compiled)(*parts)
    return jax_sparse.BCOO(result, shape=shape) if isinstance(result, tuple) else result


def _call_tf(
    function: Callable[..., Tensor], arrays: Sequence[Tensor], result: Tensor = None
) -> Tensor:
    if jax_arrays.holds_64_bits() and not jax.config.jax_enable_x64:
        return _call_tf_in_halves(function, arrays)
    options = {} if result is None else {"output_shape_dtype": result}
    return jax2tf.call_tf(function, has_side_effects=False, **options)(*arrays)


def _call_tf_in_halves(function: Callable[..., Tensor], arrays: Sequence[Tensor]) -> Tensor:
    """Where jax allows 64 bits only on request, `call_tf` cuts them, so they cross as pairs."""
    flat, structure = jax.tree.flatten(list(arrays))
    result_dtypes: list[np.dtype] = []

    def on_halves(*halves: tf.Tensor) -> Tensor:
        tensors = [
            tf.bitcast(half, x.dtype) if x.dtype.itemsize == 8 else half
            for half, x in zip(halves, flat, strict=True)
        ]
        result = function(*jax.tree.unflatten(structure, tensors))
        result_dtypes[:] = [np.dtype(t.dtype.as_numpy_dtype) for t in jax.tree.leaves(result)]
        return jax.tree.map(lambda t: tf.bitcast(t, tf.uint32) if t.dtype.size == 8 else t, result)

    halves = [
        jax.lax.bitcast_convert_type(x, np.uint32) if x.dtype.itemsize == 8 else x for x in flat
    ]
    results, shape = jax.tree.flatten(jax2tf.call_tf(on_halves, has_side_effects=False)(*halves))
    whole = map(jax.lax.bitcast_convert_type, results, result_dtypes)
    return jax.tree.unflatten(shape, list(whole))
