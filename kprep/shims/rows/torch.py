"""Rows on torch, where an embedding's gradient can be a sparse tensor."""

import torch

from kprep.shims.rows import RowAccess


class TorchRows(RowAccess):
    def take(self, table: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        # DistributedDataParallel takes sparse gradients only from torch's own modules.
        sparse = not torch.distributed.is_initialized()
        return torch.nn.functional.embedding(ids, table, sparse=sparse)

    def summed_by_id(
        self, gradient: torch.Tensor, height: int
    ) -> tuple[torch.Tensor | None, torch.Tensor]:
        if not gradient.is_sparse:
            return None, gradient
        summed = gradient.coalesce()
        return summed.indices()[0], summed.values()

    def get(self, table: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        return table.detach().index_select(0, ids)

    def put(self, table: torch.Tensor, ids: torch.Tensor, rows: torch.Tensor) -> None:
        table.detach().index_copy_(0, ids, rows.detach())


ACCESS = TorchRows()
