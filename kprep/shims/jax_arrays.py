"""Columns to jax arrays and back."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import tensorflow as tf
from jax.experimental import sparse as jax_sparse
from jax.experimental.shard_alike import shard_alike

from kprep.columns import Column, Shape, empty_aligned
from kprep.columns.numbers import ALIGNMENT
from kprep.payback import Payback
from kprep.shims.backend import JaxTensor
from kprep.shims.numpy import summed
from kprep.shims.tensorflow import from_array, view

# Under this size a copy through jit's fast dispatch beats sharing the buffer, but jit compiles
# for each shape, which takes as long as it saves in some two hundred calls.
_WORTH_SHARING = 256 * 1024
_copy_to_device = jax.jit(lambda array: array)
_copies = Payback(200)


def is_traced(x: JaxTensor) -> bool:
    kind: type = type(x)
    if _is_known_array(kind):
        return False
    return isinstance(x.data if isinstance(x, jax_sparse.JAXSparse) else x, jax.core.Tracer)


@functools.cache
def _is_known_array(kind: type) -> bool:
    """By type, as jax's own `isinstance` checks are a large part of a small call."""
    return not issubclass(kind, jax.core.Tracer) and not issubclass(kind, jax_sparse.JAXSparse)


def to_column(x: JaxTensor, owner: str) -> Column:
    kind: type = type(x)
    if _is_known_array(kind):
        # By way of a tf tensor where it pays, as the kernel can then take that with no copy.
        shared = shared_tensor(x) if x.size >= _WORTH_SHARING // 2 else None
        return Column(np.asarray(x) if shared is None else view(shared), owner)
    if is_traced(x):
        raise TypeError(f"{owner} got a jax tracer, which has no values. Call it outside jax.jit.")
    x = flat_bcoo(x)
    indices = np.asarray(x.indices).astype(np.int64)
    # BCOO pads with indices past its shape.
    stored = (indices < x.shape).all(axis=1)
    values = np.asarray(x.data)[stored]
    return summed(Column(values, owner, indices=indices[stored], dense_shape=tuple(x.shape)))


def flat_bcoo(x: JaxTensor) -> JaxTensor:
    """`x` as a BCOO with one row of indices for each value."""
    if isinstance(x, jax_sparse.BCSR):
        x = x.to_bcoo()
    if not isinstance(x, jax_sparse.BCOO):
        raise TypeError(f"kprep got a jax {type(x).__name__} matrix. Convert it to BCOO.")
    return x.update_layout(n_batch=0, n_dense=0) if x.n_batch or x.n_dense else x


def holds_64_bits() -> bool:
    explicit = getattr(jax.config, "jax_explicit_x64_dtypes", None)
    return bool(jax.config.jax_enable_x64) or getattr(explicit, "name", None) == "ALLOW"


def too_wide(owner: str, what: str) -> ValueError:
    return ValueError(
        f"{owner} has {what}, which jax cannot hold in 32 bits. Set JAX_ENABLE_X64=1 before "
        "starting Python."
    )


def from_numpy(array: np.ndarray, owner: str) -> jax.Array:
    if array.dtype.char in "lLqQdD":
        if holds_64_bits():
            return jnp.asarray(array, dtype=array.dtype)
        array = _narrowed(array, owner)
    is_small = array.nbytes < _WORTH_SHARING
    if is_small and _copies.is_due((array.shape, array.dtype)):
        return _copy_to_device(array)
    if is_small or not can_share() or array.dtype.kind not in "biuf":
        return jax.device_put(array)
    return jax.dlpack.from_dlpack(array if array.flags.carray else from_array(array))


def _narrowed(array: np.ndarray, owner: str) -> np.ndarray:
    narrow = empty_aligned(array.shape, np.dtype(f"{array.dtype.kind}{array.dtype.itemsize // 2}"))
    with np.errstate(over="ignore"):
        narrow[...] = array
    if array.dtype.kind == "i" and array.size and array.min() >= -(2**31) and array.max() < 2**31:
        return narrow
    changed = narrow != array
    if array.dtype.kind in "fc":
        changed &= ~np.isnan(array)
    if changed.any():
        raise too_wide(owner, f"the {array.dtype} result {array[changed].flat[0]}")
    return narrow


def from_column(column: Column) -> JaxTensor:
    values = from_numpy(np.asarray(column.values), column.owner)
    if column.indices is None:
        return values
    check_shape(column.dense_shape, column.owner)
    indices = from_numpy(column.indices, column.owner)
    return jax_sparse.BCOO((values, indices), shape=column.dense_shape)


def check_shape(shape: Shape, owner: str) -> None:
    if any(isinstance(n, int) and n >= 2**31 for n in shape) and not holds_64_bits():
        raise too_wide(owner, f"a result of shape {shape}")


def shared_tensor(x: JaxTensor) -> tf.Tensor | None:
    """A tf tensor on `x`'s own memory, where that is safe."""
    if not isinstance(x, jax.Array) or is_traced(x) or not x.size or x.dtype.kind not in "biuf":
        return None
    on_one_cpu = [device.platform for device in x.devices()] == ["cpu"]
    if not on_one_cpu or x.unsafe_buffer_pointer() % ALIGNMENT or not tf.executing_eagerly():
        return None
    return tf.experimental.dlpack.from_dlpack(x.block_until_ready().__dlpack__())


def can_share() -> bool:
    """DLPack commits an array to the first CPU, so that no other device's arrays can meet it."""
    return not (has_accelerator() or has_several_devices())


def by_rows(function: Callable[..., jax.Array], *inputs: jax.Array) -> jax.Array:
    """Calls a function of independent rows, and keeps each on the device that it came on."""
    x = inputs[0]
    if not has_several_devices() or x.ndim < 2:
        return function(*inputs)
    shardings = [jax.typeof(one).sharding for one in inputs]
    split = next((one for one in shardings if one.spec and one.spec[0] is not None), None)
    if split is not None:
        # A mesh with explicit axes, where the split is part of an array's type.
        spec = jax.P(split.spec[0])
        options = {"mesh": split.mesh, "in_specs": spec, "out_specs": spec, "check_vma": False}
        inputs = jax.reshard(inputs, jax.NamedSharding(split.mesh, spec))
        return jax.shard_map(function, **options)(*inputs)
    result = function(*inputs)
    if not is_traced(x) or 0 in x.shape:
        return result
    # Left alone, XLA gives each device all of a scatter's result, and adds those up.
    rows = x[(slice(None), *[0] * (x.ndim - 1))].reshape((x.shape[0], *[1] * (result.ndim - 1)))
    return shard_alike(result, jnp.broadcast_to(rows, result.shape))[0]


@functools.partial(jax.jit, static_argnames="shape")
def expanded(values: jax.Array, indices: jax.Array, shape: Shape) -> jax.Array:
    """Distinct cells as a dense array, less those past `shape`. BCOO cannot do it for booleans."""
    return jnp.zeros(shape, values.dtype).at[tuple(indices.T)].set(values, mode="drop")


@functools.cache
def has_several_devices() -> bool:
    return jax.device_count() > 1


@functools.cache
def has_accelerator() -> bool:
    return jax.default_backend() != "cpu"
