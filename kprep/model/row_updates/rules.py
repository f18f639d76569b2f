"""What each of Keras's optimizers does to some rows of a table, and to their rows of its state."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import keras
from keras import ops, optimizers

from kprep.shims import Tensor

Optimizer: TypeAlias = keras.optimizers.Optimizer
# The same rows of each of the optimizer's variables for a table, by Keras's name for those.
Slots = dict[str, Tensor]
# Takes the optimizer, the step's rate, the gradient, the rows and the slots. Changes the slots,
# and gives the new rows.
Update = Callable[[Optimizer, Tensor, Tensor, Tensor, Slots], Tensor]


def _sgd(_: Optimizer, rate: Tensor, gradient: Tensor, rows: Tensor, slots: Slots) -> Tensor:
    return rows - rate * gradient


def _adagrad(own: Optimizer, rate: Tensor, gradient: Tensor, rows: Tensor, slots: Slots) -> Tensor:
    squares = slots["accumulator"] = slots["accumulator"] + gradient * gradient
    return rows - rate * gradient / ops.sqrt(squares + own.epsilon)


def _adam(own: Optimizer, rate: Tensor, gradient: Tensor, rows: Tensor, slots: Slots) -> Tensor:
    mean = _averaged(slots, "momentum", gradient, own.beta_1)
    square = _averaged(slots, "velocity", gradient * gradient, own.beta_2)
    if own.amsgrad:
        square = slots["velocity_hat"] = ops.maximum(slots["velocity_hat"], square)
    return rows - rate * mean / (ops.sqrt(square) + own.epsilon)


def _adam_rate(own: Optimizer, rate: Tensor) -> Tensor:
    """Makes up for averages that start at zero. It counts the model's steps, not a row's."""
    step = ops.cast(own.iterations + 1, rate.dtype)
    first, second = (1 - ops.cast(beta, rate.dtype) ** step for beta in (own.beta_1, own.beta_2))
    return rate * ops.sqrt(second) / first


def _rmsprop(own: Optimizer, rate: Tensor, gradient: Tensor, rows: Tensor, slots: Slots) -> Tensor:
    spread = _averaged(slots, "velocity", gradient * gradient, own.rho)
    if own.centered:
        spread = spread - _averaged(slots, "average_gradient", gradient, own.rho) ** 2
    change = rate * gradient / ops.sqrt(spread + own.epsilon)
    if own.momentum:
        change = slots["momentum"] = own.momentum * slots["momentum"] + change
    return rows - change


def _ftrl(own: Optimizer, rate: Tensor, gradient: Tensor, rows: Tensor, slots: Slots) -> Tensor:
    before = slots["accumulator"] ** -own.learning_rate_power
    slots["accumulator"] = slots["accumulator"] + gradient * gradient
    after = slots["accumulator"] ** -own.learning_rate_power
    pull = 2 * own.l2_shrinkage_regularization_strength - (after - before) / rate
    total = slots["linear"] = slots["linear"] + gradient + pull * rows
    l1, l2 = own.l1_regularization_strength, own.l2_regularization_strength
    return (ops.clip(total, -l1, l1) - total) / ((after + own.beta) / rate + 2 * l2)


def _averaged(slots: Slots, name: str, new: Tensor, kept: float) -> Tensor:
    slots[name] = slots[name] + (new - slots[name]) * (1 - kept)
    return slots[name]


@dataclass(frozen=True)
class Rule:
    """How one kind of optimizer updates rows.

    Attributes:
        slots: The names of the variables that it may keep for each table.
        is_lazy: Whether its dense form would also move the rows whose gradient is zero.
            If not, what it adds to a row does not depend on that row.
        step_rate: What `update` takes as the rate, from the optimizer and its learning rate.
    """

    update: Update
    slots: Sequence[str]
    is_lazy: bool
    step_rate: Callable[[Optimizer, Tensor], Tensor] = lambda _, rate: rate


_RULES = {
    optimizers.SGD: Rule(_sgd, (), False),
    optimizers.Adagrad: Rule(_adagrad, ["accumulator"], False),
    optimizers.Adam: Rule(_adam, ["momentum", "velocity", "velocity_hat"], True, _adam_rate),
    optimizers.RMSprop: Rule(_rmsprop, ["velocity", "average_gradient", "momentum"], True),
    optimizers.Ftrl: Rule(_ftrl, ["accumulator", "linear"], True),
}


def rule_for(optimizer: Optimizer, owner: str) -> Rule:
    """Raises for an optimizer, or a setting of it, that has no form for single rows."""
    name = type(optimizer).__name__
    kind = next((one for one in _RULES if type(optimizer).update_step is one.update_step), None)
    if kind is None:
        raise ValueError(
            f"{owner} got an embedding_optimizer of class {name}, which it cannot apply to single "
            "rows. Use SGD, Adagrad, Adam, AdamW, RMSprop or Ftrl."
        )
    rule = _RULES[kind]
    every_row = "changes every row at each step"
    refusals = {
        "use_ema": f"{every_row}. Leave it out.",
        "gradient_accumulation_steps": "needs a gradient for every row. Use a larger batch.",
        "loss_scale_factor": "applies to the whole loss. Set it on `optimizer`.",
    }
    if not rule.is_lazy:
        lazy = f"{every_row}. Leave it out, or use Adam or RMSprop, which apply it to touched rows."
        refusals |= {"weight_decay": lazy, "momentum": lazy}
    for setting, why in refusals.items():
        if value := getattr(optimizer, setting, None):
            raise ValueError(
                f"{owner} got embedding_optimizer={name}({setting}={value}). That setting {why}"
            )
    return rule
