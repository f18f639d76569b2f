"""The torch backend."""

import functools
from collections.abc import Callable, Iterator, Sequence
from types import MappingProxyType

import numpy as np
import tensorflow as tf
import torch

from kprep.columns import Column
from kprep.columns.numbers import splits_of
from kprep.shims import torch_compile
from kprep.shims.backend import Backend, Kernel

_BFLOAT16 = np.dtype(tf.bfloat16.as_numpy_dtype)
DEVICES_WITHOUT_FLOAT64 = ("mps",)


def to_column(x: torch.Tensor, owner: str) -> Column:
    try:
        return _as_column(x, owner)
    except (RuntimeError, TypeError) as error:
        raise TypeError(
            f"{owner} got a torch tensor of {x.dtype} whose values it cannot read ({error}). Cast "
            "it to a dtype that NumPy has, and call this outside torch.vmap."
        ) from error


def _as_column(x: torch.Tensor, owner: str) -> Column:
    if x.is_nested:
        rows = x.unbind()
        if any(row.shape[1:] != rows[0].shape[1:] for row in rows):
            raise ValueError(f"{owner} got a nested tensor that is ragged past its second axis.")
        splits = splits_of([len(row) for row in rows])
        return Column(to_numpy(torch.cat(rows)), owner, splits=(splits,))
    if x.layout == torch.strided:
        return Column(to_numpy(x), owner)
    x = x.detach().to_sparse_coo().coalesce()
    if x.dense_dim():
        raise ValueError(f"{owner} got a hybrid sparse tensor. Make all of its axes sparse.")
    indices = to_numpy(x.indices()).T
    return Column(to_numpy(x.values()), owner, indices=indices, dense_shape=tuple(x.shape))


def to_numpy(x: torch.Tensor) -> np.ndarray:
    if x.dtype == torch.bfloat16:
        return x.detach().view(torch.int16).numpy(force=True).view(_BFLOAT16)
    return x.numpy(force=True)


def from_numpy(array: np.ndarray) -> torch.Tensor:
    if not (array.flags.writeable and array.flags.c_contiguous):
        array = np.array(array, order="C")
    if array.dtype == _BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def from_column(column: Column) -> torch.Tensor:
    values = from_numpy(np.asarray(column.values))
    if column.indices is None:
        return values
    indices = from_numpy(column.indices.T)
    return torch.sparse_coo_tensor(indices, values, column.dense_shape, check_invariants=False)


@functools.cache
def _has_accelerator() -> bool:
    return torch.accelerator.is_available()


class TorchBackend(Backend):
    name = "torch"
    has_module_hooks = True
    exact_ops = MappingProxyType(
        {
            "where": torch.where,
            "isnan": torch.isnan,
            "zeros_like": torch.zeros_like,
            "reshape": torch.reshape,
            "sqrt": torch.sqrt,
        }
    )
    to_column = staticmethod(to_column)
    from_column = staticmethod(from_column)
    has_accelerator = staticmethod(_has_accelerator)
    register = staticmethod(torch_compile.register)
    outside_graph = staticmethod(torch_compile.call_outside_graph)
    run_while_tracing = staticmethod(torch.compiler.assume_constant_result)

    def from_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        return torch.from_dlpack(tf.experimental.dlpack.to_dlpack(tensor))

    def is_dense(self, x: object) -> bool:
        return isinstance(x, torch.Tensor) and x.layout == torch.strided and not x.is_nested

    def is_traced(self, x: object) -> bool:
        return isinstance(x, torch.Tensor) and (
            torch.compiler.is_compiling() or x.is_meta or torch.jit.is_tracing()
        )

    def tracks_gradient(self, x: object) -> bool:
        return self.is_traced(x) or getattr(x, "requires_grad", False)

    def is_compiling(self) -> bool:
        return torch.compiler.is_compiling()

    def model_dtype(self, dtype: str, keras_keeps_64_bits: bool) -> str:
        return dtype if keras_keeps_64_bits else dtype.replace("64", "32")

    def may_be_narrowed(self, x: torch.Tensor, wide: str, keras_keeps_64_bits: bool) -> bool:
        if keras_keeps_64_bits or not isinstance(x, torch.Tensor):
            return False
        # A model widens its input again, so only a value past 32 bits shows that it is whole.
        values = to_column(x, "").values
        with np.errstate(over="ignore"):
            narrow = values.astype(wide.replace("64", "32"))
        return values.dtype.kind == wide[0] and np.array_equal(narrow, values, equal_nan=True)

    def has_float64(self, x: torch.Tensor) -> bool:
        return x.device.type not in DEVICES_WITHOUT_FLOAT64

    def together(self, tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        for x in tensors:
            if x.device.type != "cpu":
                return [one.to(x.device) for one in tensors]
        return tensors

    def to_device(self, x: torch.Tensor, like: Callable[[], torch.Tensor]) -> torch.Tensor:
        return x.to(like().device) if isinstance(x, torch.Tensor) else x

    def densify(self, column: Column, like: Callable[[], torch.Tensor]) -> torch.Tensor:
        device = like().device
        values = from_numpy(column.values).to(device)
        dense = torch.zeros(column.dense_shape, dtype=values.dtype, device=device)
        return dense.index_put_(tuple(from_numpy(np.asarray(column.indices).T).to(device)), values)

    def constant(self, values: np.ndarray, dtype: str, like: torch.Tensor) -> torch.Tensor:
        return torch.as_tensor(values).to(getattr(torch, dtype)).to(like.device)

    def count(
        self, ids: torch.Tensor, weights: torch.Tensor, depth: int, dtype: str, sparse: bool
    ) -> torch.Tensor:
        ids = ids.to(weights.device, torch.int64)
        weights = torch.where(ids < 0, 0, weights.to(getattr(torch, dtype)))
        ids, weights = torch.atleast_1d(ids.clamp(min=0), weights)
        shape = (*ids.shape[:-1], depth)
        if not sparse:
            return weights.new_zeros(shape).scatter_add(-1, ids, weights)
        indices = torch.ones_like(ids).nonzero().T.clone()
        indices[-1] = ids.flatten()
        return torch.sparse_coo_tensor(
            indices, weights.flatten(), shape, check_invariants=False
        ).coalesce()

    def take_rows(
        self, matrix: torch.Tensor, ids: torch.Tensor, more: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        flat = ids.reshape(-1) if more is None else torch.cat([more, ids.reshape(-1)])
        rows, shape = matrix.index_select(0, flat.long()), (*ids.shape, matrix.shape[1])
        if more is None:
            return rows.reshape(shape), None
        return rows[len(more) :].reshape(shape), rows[: len(more)]

    def join_sparse(self, matrices: Sequence[torch.Tensor]) -> torch.Tensor:
        def join() -> torch.Tensor:
            return torch.cat([x if x.is_sparse else _every_cell(x) for x in matrices], 1)

        return self.outside_graph(join)

    def call_traced(self, kernel: Kernel, inputs: list[torch.Tensor]) -> torch.Tensor:
        if kernel.sparse or kernel.dtype == "string" or not all(map(self.is_dense, inputs)):
            return self.outside_graph(kernel.on_tensors, inputs)
        shape = kernel.output_shape([tuple(x.shape) for x in inputs])
        return torch_compile.call(kernel.key, inputs, shape, kernel.dtype)


BACKEND = TorchBackend()


def _every_cell(x: torch.Tensor) -> torch.Tensor:
    """Unlike `to_sparse`, this stores the zeros too, which have a gradient."""
    indices = torch.ones_like(x).nonzero().T
    return torch.sparse_coo_tensor(indices, x.flatten(), x.shape, check_invariants=False)


def without_gradients() -> torch.no_grad:
    return torch.no_grad()


def loader(start: Callable[[], Iterator[object]], count: int | None) -> torch.utils.data.DataLoader:
    """A `DataLoader` of ready batches, which calls `start` for each pass."""

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self) -> Iterator[object]:
            return start()

    class SizedStream(Stream):
        def __len__(self) -> int:
            return count or 0

    return torch.utils.data.DataLoader(
        Stream() if count is None else SizedStream(), batch_size=None
    )
