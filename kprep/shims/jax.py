"""The jax backend."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import sparse as jax_sparse

from kprep.columns import Column
from kprep.process import in_worker
from kprep.shims import jax_arrays
from kprep.shims.backend import Backend, JaxTensor, Kernel
from kprep.shims.frameworks import framework_of


class JaxBackend(Backend):
    name = "jax"
    to_column = staticmethod(jax_arrays.to_column)
    from_column = staticmethod(jax_arrays.from_column)
    shared_tensor = staticmethod(jax_arrays.shared_tensor)
    has_accelerator = staticmethod(jax_arrays.has_accelerator)
    forget_traces = staticmethod(jax.clear_caches)

    def from_tensor(self, tensor: JaxTensor) -> JaxTensor:
        if tensor.dtype.size == 8 and not jax.config.jax_enable_x64:
            return jax_arrays.from_numpy(np.array(tensor), "from_tf")
        if not jax_arrays.can_share():
            return jax.device_put(np.asarray(tensor))
        return jax.dlpack.from_dlpack(tensor)

    def is_dense(self, x: object) -> bool:
        return framework_of(x) == "jax" and isinstance(x, jax.Array) and not in_worker()

    def is_traced(self, x: object) -> bool:
        return framework_of(x) == "jax" and jax_arrays.is_traced(x)

    def held_dtype(self, dtype: str) -> str:
        is_cut = dtype.endswith("64") and not jax_arrays.holds_64_bits()
        return dtype.replace("64", "32") if is_cut else dtype

    def may_be_narrowed(self, x: JaxTensor, wide: str, keras_keeps_64_bits: bool) -> bool:
        return framework_of(x) == "jax" and wide != x.dtype.name == self.held_dtype(wide)

    def densify(self, column: Column, like: Callable[[], JaxTensor]) -> JaxTensor:
        # jax compiles for each number of values, so that is padded to a power of two.
        padding = (1 << len(column.values).bit_length()) - len(column.values)
        padded = column.with_values(np.pad(column.values, (0, padding)))
        outside = np.tile(np.array(column.dense_shape), (padding, 1))
        padded.indices = np.concatenate([np.asarray(column.indices), outside])
        cells = self.from_column(padded)
        return jax_arrays.expanded(cells.data, cells.indices, cells.shape)

    def constant(self, values: np.ndarray, dtype: str, like: JaxTensor) -> JaxTensor:
        return jnp.asarray(values, dtype)

    def count(
        self, ids: JaxTensor, weights: JaxTensor, depth: int, dtype: str, sparse: bool
    ) -> JaxTensor:
        def cells(ids: jax.Array, weights: jax.Array) -> JaxTensor:
            weights = jnp.atleast_1d(jnp.where(ids < 0, 0, jnp.asarray(weights).astype(dtype)))
            ids = jnp.atleast_1d(jnp.maximum(ids, 0))
            rows = [axis.ravel() for axis in jnp.indices(ids.shape)[:-1]]
            indices = jnp.stack([*rows, ids.ravel()], axis=1)
            return jax_sparse.BCOO((weights.ravel(), indices), shape=(*ids.shape[:-1], depth))

        if sparse:
            return cells(ids, weights)
        return jax_arrays.by_rows(lambda *rows: cells(*rows).todense(), ids, jnp.asarray(weights))

    def take_rows(
        self, matrix: JaxTensor, ids: JaxTensor, more: JaxTensor | None
    ) -> tuple[JaxTensor, JaxTensor]:
        rows = jnp.take(matrix, ids, axis=0, mode="clip")
        return rows, None if more is None else jnp.take(matrix, more, axis=0, mode="clip")

    def shaped_like(self, x: JaxTensor, like: JaxTensor) -> JaxTensor:
        if x.shape == like.shape:
            return x
        # An export gives each open size a name of its own.
        return jnp.take(x, jnp.arange(like.shape[-1]), axis=-1, mode="clip")

    def join_sparse(self, matrices: Sequence[JaxTensor]) -> JaxTensor:
        def every_cell(x: JaxTensor) -> JaxTensor:
            indices = jnp.indices(x.shape).reshape(2, -1).T
            return jax_sparse.BCOO((x.ravel(), indices), shape=x.shape)

        parts = [x if isinstance(x, jax_sparse.BCOO) else every_cell(x) for x in matrices]
        return jax_sparse.bcoo_concatenate(parts, dimension=1)

    def call_traced(self, kernel: Kernel, inputs: list[JaxTensor]) -> JaxTensor:
        # Imported late, as jax's bridge to TensorFlow is slow to load.
        from kprep.shims import jax_jit

        return jax_jit.call(kernel, inputs)


BACKEND = JaxBackend()
