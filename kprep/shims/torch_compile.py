"""Runs a layer inside `torch.compile` as one custom operator, with no graph break."""

import uuid
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from kprep.shims.torch import count, is_dense

# A compiled call reaches these through this module, as it cannot trace a search for its shim.
__all__ = ["count", "is_dense"]

# An operator's arguments are tensors and plain values, so it finds its layer by a key.
_kernels: dict[str, weakref.WeakMethod] = {}


def register(kernel: Callable[[list[torch.Tensor]], torch.Tensor]) -> str:
    """The key for a layer's bound method, valid while the layer lives."""
    key = uuid.uuid4().hex
    _kernels[key] = weakref.WeakMethod(kernel, lambda _: _kernels.pop(key, None))
    return key


@torch.library.custom_op("kprep::run", mutates_args=())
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


def is_compiling() -> bool:
    return torch.compiler.is_compiling()


def is_traced(x: Any) -> bool:
    """Whether `x` stands for values that are not there yet, or must not be kept as constants."""
    return isinstance(x, torch.Tensor) and (
        torch.compiler.is_compiling() or x.is_meta or torch.jit.is_tracing()
    )


def is_tracing(inputs: Sequence[Any]) -> bool:
    return torch.compiler.is_compiling() or any(map(is_traced, inputs))


def constant(array: Any, dtype: str, beside: torch.Tensor) -> torch.Tensor:
    """A NumPy array as a tensor, in a way that torch.compile can follow."""
    return torch.as_tensor(array).to(beside.device, getattr(torch, dtype))


def call(key: str, inputs: Sequence[torch.Tensor], shape: Sequence[Any], dtype: str) -> Any:
    return _run(key, [x.detach() for x in inputs], list(shape), getattr(torch, dtype))


@torch.compiler.disable
def call_outside_graph(function: Callable[..., Any], *arguments: Any) -> Any:
    """For what torch cannot compile: sparse tensors, strings and lists."""
    return function(*arguments)


def run_while_tracing(function: Callable[..., None]) -> Callable[..., None]:
    """For setting up what the graph then uses, such as a layer, which torch cannot trace."""
    return torch.compiler.assume_constant_result(function)
