"""Rows on torch, where an embedding's gradient can be a sparse tensor."""

import torch

from kprep.shims.backend import Tensor
from kprep.shims.rows import RowAccess


class TorchRows(RowAccess):
    def take(self, table: Tensor, ids: Tensor) -> Tensor:
        # DistributedDataParallel takes sparse gradients only from torch's own modules.
        sparse = not torch.distributed.is_initialized()
        return torch.nn.functional.embedding(ids, table, sparse=sparse)

    def summed_by_id(self, gradient: Tensor, height: int) -> tuple[Tensor | None, Tensor]:
        if not gradient.is_sparse:
            return None, gradient
        summed = gradient.coalesce()
        return summed.indices()[0], summed.values()

    def get(self, table: Tensor, ids: Tensor) -> Tensor:
        return table.detach().index_select(0, ids)

    def put(self, table: Tensor, ids: Tensor, rows: Tensor) -> None:
        table.detach().index_copy_(0, ids, rows.detach())


ACCESS = TorchRows()
