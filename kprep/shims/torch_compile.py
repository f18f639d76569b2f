"""Runs a layer inside `torch.compile` as one custom operator, with no graph break."""

import uuid
import weakref
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

T = TypeVar("T")
# An operator's arguments are tensors and plain values, so it finds its layer by a key.
_kernels: dict[str, weakref.WeakMethod] = {}


def register(on_tensors: Callable[[list[torch.Tensor]], torch.Tensor]) -> str:
    """The key for a layer's bound method, valid while the layer lives."""
    key = uuid.uuid4().hex
    _kernels[key] = weakref.WeakMethod(on_tensors, lambda _: _kernels.pop(key, None))
    return key


# It works on the host, which a replay of a CUDA graph would skip.
@torch.library.custom_op("kprep::run", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _run(
    key: str, inputs: list[torch.Tensor], shape: list[int], dtype: torch.dtype
) -> torch.Tensor:
    kernel = _kernels[key]() if key in _kernels else None
    if kernel is None:
        raise RuntimeError(
            "This torch graph calls a kprep layer that is gone. Keep the layer alive, and save "
            "the model as a .keras file, not as a torch graph."
        )
    return kernel(inputs).to(inputs[0].device)


@_run.register_fake
def _run_fake(
    key: str, inputs: list[torch.Tensor], shape: list[int], dtype: torch.dtype
) -> torch.Tensor:
    return inputs[0].new_empty(shape, dtype=dtype)


def call(
    key: str, inputs: Sequence[torch.Tensor], shape: Sequence[int | None], dtype: str
) -> torch.Tensor:
    return _run(key, [x.detach() for x in inputs], list(shape), getattr(torch, dtype))


@torch.compiler.disable
def call_outside_graph(function: Callable[..., T], *arguments: object) -> T:
    """For what torch cannot compile: sparse tensors, strings and lists."""
    return function(*arguments)
