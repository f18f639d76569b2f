"""Columns to torch tensors and back."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf
import torch

from kprep.columns import Column
from kprep.columns.numbers import splits_of

_BFLOAT16 = np.dtype(tf.bfloat16.as_numpy_dtype)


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


def is_dense(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.layout == torch.strided and not x.is_nested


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


def from_tensor(tensor: tf.Tensor) -> torch.Tensor:
    return torch.from_dlpack(tf.experimental.dlpack.to_dlpack(tensor))


def holds_64_bits() -> bool:
    return True


@functools.cache
def has_accelerator() -> bool:
    return torch.accelerator.is_available()


def densify(column: Column, device: Any) -> torch.Tensor:
    """Expands a sparse column on `device`."""
    values = from_numpy(column.values).to(device)
    dense = torch.zeros(column.dense_shape, dtype=values.dtype, device=device)
    return dense.index_put_(tuple(from_numpy(np.asarray(column.indices).T).to(device)), values)


def count(ids: torch.Tensor, weights: torch.Tensor, depth: int, dtype: str, sparse: bool) -> Any:
    """Adds up `weights` by id along the last axis, keeping their gradient. Skips id -1."""
    ids = ids.to(weights.device)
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


def loader(start: Callable[[], Iterator[Any]], count: int | None) -> Any:
    """A `DataLoader` of ready batches, which calls `start` for each pass."""

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self) -> Iterator[Any]:
            return start()

    class SizedStream(Stream):
        def __len__(self) -> int:
            return count or 0

    return torch.utils.data.DataLoader(
        Stream() if count is None else SizedStream(), batch_size=None
    )
