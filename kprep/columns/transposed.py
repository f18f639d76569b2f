"""Lists that torch's own collate has transposed: it makes a batch of each position in them."""

import sys
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

_FIX = "Pass collate_fn=kprep.collate to the DataLoader"


class Transposed(list[Any]):
    """A batch for each position of its rows: several inputs, or one that has to be turned."""


class _TransposedByTorch(Transposed):
    """One that its user may not know of."""


def marked_as_transposed(batch: Any) -> Any:
    """A batch from torch's own collate, with each list that is no batch of strings marked."""
    if isinstance(batch, Mapping):
        return {name: marked_as_transposed(part) for name, part in batch.items()}
    if type(batch) is not list or not batch or isinstance(batch[0], str | bytes):
        return batch
    return _TransposedByTorch(map(marked_as_transposed, batch))


def as_rows(lists: list[Any], owner: str) -> list[Any]:
    """A list as it is, or transposed back. It warns if the list is, or may be, transposed."""
    if type(lists) is _TransposedByTorch:
        warnings.warn(
            f"{owner} got lists that torch's default collate had transposed, and has put them "
            f"back in their rows. {_FIX}, which also takes lists of unequal length.",
            stacklevel=2,
        )
    if isinstance(lists, Transposed):
        return _transposed_back(lists)
    if lists and _is_tensor(lists[0]) and _are_alike(lists):
        _warn_of_likeness(lists, owner, "stack them into one tensor")
    return lists


def warn_of_transposed_strings(table: Mapping[Any, Any], name: str, owner: str) -> None:
    """Tuples of strings are ordinary rows too, unless a tensor of their length is beside them."""
    lists = table[name]
    if type(lists) is list and lists and type(lists[0]) is tuple and _are_alike(lists):
        sizes = {len(other) for other in table.values() if _is_tensor(other)}
        if len(lists[0]) in sizes:
            _warn_of_likeness(lists, owner, "make each a list")


def unequal_rows_hint(table: Mapping[Any, Any], rows: Mapping[str, int | None]) -> str:
    """For columns of unequal length: says so if one has the others' length on its second axis."""
    for name in rows:
        lists = table.get(name)
        if not (type(lists) is list and lists and _are_alike(lists)):
            continue
        if len(lists) != len(lists[0]) and len(lists[0]) in rows.values():
            return f" Column {name!r} looks transposed, as by torch's default collate. {_FIX}."
    return ""


def _warn_of_likeness(lists: list[Any], owner: str, other_fix: str) -> None:
    warnings.warn(
        f"{owner} reads a list of {len(lists)} parts of length {len(lists[0])} as {len(lists)} "
        f"rows. If torch's default collate made it, it is transposed, and those are the wrong "
        f"rows. {_FIX}. If they are the rows, {other_fix}.",
        stacklevel=3,
    )


def _is_tensor(x: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(x, torch.Tensor) and x.ndim > 0


def _are_alike(lists: list[Any]) -> bool:
    """Whether they are tuples or torch's tensors, all of one length."""
    are_batches = all(type(part) is tuple or _is_tensor(part) for part in lists)
    return are_batches and len(set(map(len, lists))) == 1


def _transposed_back(batch: Any) -> Any:
    if not isinstance(batch, Transposed):
        return np.asarray(batch) if _is_tensor(batch) else batch
    return [list(row) for row in zip(*map(_transposed_back, batch), strict=True)]
