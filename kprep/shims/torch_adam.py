"""Keras's Adam, by way of torch's kernel that makes one pass and no temporaries."""

import math
from collections.abc import Sequence

import torch
from torch.optim.adam import adam


def are_plain(tensors: Sequence[object]) -> bool:
    """Whether all are dense float32 on the CPU. Any other device would wait for the step count."""
    return all(
        isinstance(x, torch.Tensor)
        and type(x) in (torch.Tensor, torch.nn.Parameter)
        and (x.is_cpu and x.layout == torch.strided and x.dtype == torch.float32)
        and x.is_contiguous()
        for x in tensors
    )


def update(
    values: Sequence[torch.Tensor],
    gradients: Sequence[torch.Tensor],
    moments: Sequence[Sequence[torch.Tensor]],
    step: int,
    learning_rate: float,
    decay_rates: tuple[float, float],
    epsilon: float,
) -> None:
    """Takes step number `step`, counted from 1, in place. Each value has a pair of `moments`."""
    first, second = map(list, zip(*moments, strict=True))
    adam(
        list(values),
        list(gradients),
        first,
        second,
        [],
        list(torch.full((len(values),), step - 1.0, dtype=torch.float32, device="cpu").unbind()),
        fused=True,
        amsgrad=False,
        beta1=decay_rates[0],
        beta2=decay_rates[1],
        lr=learning_rate,
        weight_decay=0.0,
        # Keras adds it ahead of the correction for bias, and torch after.
        eps=epsilon / math.sqrt(1 - decay_rates[1] ** step),
        maximize=False,
    )
