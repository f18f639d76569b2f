"""Has a fused model's optimizer work in place on torch, where no compiler sees to that.

Keras's optimizers make three temporaries the size of the kernel. Once the product is fused, those
are half of a step's time and most of its memory.
"""

import collections
import functools
import math
from collections.abc import Iterator, Sequence
from types import EllipsisType

import keras
from keras import ops

from kprep.model.parts import has_own_methods
from kprep.model.recording import Nest
from kprep.model.row_updates.optimizer import slot_prefix
from kprep.model.row_updates.rules import Optimizer, Rule, Slots, rule_for
from kprep.model.xla_steps import Logs, Step
from kprep.shims import Tensor

# The values that a rule updates at once. With fewer, Keras's temporaries do no harm.
_BLOCK = 2**20
# Keras's `apply` sees to these, so an optimizer that has any of them is left alone.
_SETTINGS = ("weight_decay", "clipnorm", "clipvalue", "global_clipnorm")


class InPlaceSteps:
    """Stands in for Keras's `train_function`, which is `plain`."""

    def __init__(self, plain: Step, optimizer: Optimizer) -> None:
        while hasattr(optimizer, "inner_optimizer"):
            optimizer = optimizer.inner_optimizer
        self._plain, self._optimizer = plain, optimizer

    def __call__(self, batches: Iterator[Nest]) -> Logs:
        optimizer = self._optimizer
        rule = _rule_of(optimizer)
        if rule is None:
            return self._plain(batches)
        # Only for the step, so that callbacks and saved files meet the optimizer as it was.
        vars(optimizer)["apply"] = functools.partial(_apply, optimizer, rule)
        try:
            return self._plain(batches)
        finally:
            vars(optimizer).pop("apply", None)


def _rule_of(optimizer: Optimizer | None) -> Rule | None:
    """What it does to a weight, if it is one of Keras's and does no more than that."""
    if optimizer is None or not type(optimizer).__module__.startswith("keras."):
        return None
    is_changed = "apply" in vars(optimizer) or has_own_methods(optimizer, ["apply", "update_step"])
    if is_changed or any(getattr(optimizer, name) for name in _SETTINGS):
        return None
    try:
        return rule_for(optimizer, "")
    except ValueError:
        return None


def _apply(
    optimizer: Optimizer,
    rule: Rule,
    grads: Sequence[Tensor],
    trainable_variables: Sequence[keras.Variable],
) -> None:
    from kprep.shims import torch_adam

    weights = trainable_variables
    values = [weight.value for weight in weights]
    is_adam = isinstance(optimizer, keras.optimizers.Adam) and not optimizer.amsgrad
    gains = any(is_adam or math.prod(weight.shape) > _BLOCK for weight in weights)
    is_plain = not any(x.constraint is not None or x.overwrite_with_gradient for x in weights)
    is_ours = optimizer.built and gains and is_plain and torch_adam.are_plain([*values, *grads])
    slots = _slots_of(optimizer, rule, weights) if is_ours else None
    if slots is None:
        type(optimizer).apply(optimizer, grads, weights)
        return
    rate = ops.cast(optimizer.learning_rate, "float32")
    step = int(optimizer.iterations.value) + 1
    if is_adam:
        moments = [(own["momentum"], own["velocity"]) for own in slots]
        decay_rates = (optimizer.beta_1, optimizer.beta_2)
        torch_adam.update(values, grads, moments, step, float(rate), decay_rates, optimizer.epsilon)
    else:
        rate = rule.step_rate(optimizer, rate)
        for value, gradient, own in zip(values, grads, slots, strict=True):
            for rows in _blocks(value.shape):
                block = {role: slot[rows] for role, slot in own.items()}
                value[rows] = rule.update(optimizer, rate, gradient[rows], value[rows], block)
                for role, slot in own.items():
                    slot[rows] = block[role]
    optimizer.iterations.assign(step)


def _blocks(shape: Sequence[int]) -> list[slice | EllipsisType]:
    if math.prod(shape) <= _BLOCK:
        return [...]
    rows = max(1, _BLOCK // math.prod(shape[1:]))
    return [slice(start, start + rows) for start in range(0, shape[0], rows)]


def _slots_of(
    optimizer: Optimizer, rule: Rule, weights: Sequence[keras.Variable]
) -> list[Slots] | None:
    """The optimizer's state for each weight, or None if the names do not tell whose is whose."""
    named = collections.defaultdict(list)
    for slot in optimizer.variables:
        named[slot.name].append(slot.value)
    roles = [role for role in rule.slots if any(name.endswith(f"_{role}") for name in named)]
    found = [{role: named[slot_prefix(x) + role] for role in roles} for x in weights]
    if any(len(slots) != 1 for own in found for slots in own.values()):
        return None
    return [{role: slots[0] for role, slots in own.items()} for own in found]
