"""The optimizer of a model that is compiled with an `embedding_optimizer`."""

import functools
import math
import operator
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self, TypeAlias

import keras
import numpy as np
from keras import ops

from kprep.layers.core.base import Config, register
from kprep.layers.core.stored import Store
from kprep.layers.core.tensors import BACKEND
from kprep.model.row_updates.rules import Optimizer, Rule, rule_for
from kprep.shims import Tensor
from kprep.shims.rows import row_access

Variable: TypeAlias = keras.Variable
_LossScale = keras.optimizers.LossScaleOptimizer


@dataclass
class _Table:
    variable: Variable
    label: str
    slots: dict[str, Variable] = field(default_factory=dict)
    has_warned: bool = False


@dataclass
class _Gradient:
    """A row for each of a table's `ids`, or with None for each of its rows."""

    table: _Table
    ids: Tensor | None
    rows: Tensor


@dataclass
class _Kept:
    """A plain object, so that Keras takes none of these variables for the optimizer's own.

    Attributes:
        stand_in: What a loss scaler trains in a model of tables alone, as it judges its scale
            by the gradients that it gets.
    """

    rule: Rule
    owner: str
    find_tables: Callable[[], dict[int, str]]
    weights: list[Variable] = field(default_factory=list)
    tables: dict[int, _Table] = field(default_factory=dict)
    stand_in: list[Variable] = field(default_factory=list)


@register
class RowOptimizer(keras.optimizers.Optimizer):
    """Updates the touched rows of tables with one optimizer, and all other weights with another.

    Like a `LossScaleOptimizer`, it has the learning rate of its `inner_optimizer`.

    Args:
        owner: How errors name the model.
        find_tables: Gives a label for each table, by the `id` of its variable.
    """

    def __init__(
        self,
        inner_optimizer: Optimizer,
        embedding_optimizer: Optimizer,
        owner: str = "The model",
        find_tables: Callable[[], dict[int, str]] = dict,
    ) -> None:
        super().__init__(learning_rate=0.0, name="row_optimizer")
        self.inner_optimizer, self.embedding_optimizer = inner_optimizer, embedding_optimizer
        self._kept = _Kept(rule_for(embedding_optimizer, owner), owner, find_tables)
        if self._unscaled is embedding_optimizer:
            raise ValueError(
                f"{owner} got one object as optimizer and as embedding_optimizer. Make two."
            )
        if self._unscaled.gradient_accumulation_steps:
            raise ValueError(
                f"{owner} got an optimizer with gradient_accumulation_steps, but its "
                "embedding_optimizer cannot wait with it. Use a larger batch, or one optimizer."
            )

    @property
    def _unscaled(self) -> Optimizer:
        inner = self.inner_optimizer
        return inner.inner_optimizer if isinstance(inner, _LossScale) else inner

    def trains_by_rows(self, variable: Variable) -> bool:
        return id(variable) in self._kept.tables

    def build(self, variables: Sequence[Variable]) -> None:
        if self.built:
            return
        kept, labels = self._kept, self._kept.find_tables()
        kept.weights = list(variables)
        kept.tables = {id(v): _Table(v, labels[id(v)]) for v in variables if id(v) in labels}
        others = [v for v in variables if id(v) not in labels]
        if not others and isinstance(self.inner_optimizer, _LossScale):
            kept.stand_in = [Variable("zeros", (), "float32", name="stand_in")]
        tables = [table.variable for table in kept.tables.values()]
        for optimizer, own in (
            (self.inner_optimizer, others + kept.stand_in),
            (self.embedding_optimizer, tables),
        ):
            if not optimizer.built:
                optimizer.build(own)
        self._find_slots()
        super().build(kept.weights)

    def _find_slots(self) -> None:
        """Keras names an optimizer's variable after its weight and its role."""
        kept, tables = self._kept, list(self._kept.tables.values())
        for role in kept.rule.slots:
            slots = [v for v in self.embedding_optimizer.variables if v.name.endswith(f"_{role}")]
            wanted = [(slot_prefix(t.variable) + role, t.variable.shape) for t in tables]
            if slots and [(slot.name, slot.shape) for slot in slots] != wanted:
                raise ValueError(
                    f"{kept.owner} got an embedding_optimizer that has trained other weights. "
                    "Make a new one."
                )
            for table, slot in zip(tables, slots, strict=False):
                table.slots[role] = slot

    def apply(
        self, grads: Sequence[Tensor | None], trainable_variables: Sequence[Variable] | None = None
    ) -> None:
        kept, access = self._kept, row_access(BACKEND.name)
        weights = kept.weights if trainable_variables is None else list(trainable_variables)
        if access.is_one_of_many_replicas():
            raise ValueError(
                f"{kept.owner} cannot use an embedding_optimizer under a tf.distribute strategy "
                "with several replicas. Compile it without, or use DataParallel on jax."
            )
        self.build(weights)
        others, of_others, of_tables = [], [], []
        for weight, gradient in zip(weights, grads, strict=True):
            table = kept.tables.get(id(weight))
            if table is None:
                others.append(weight)
                of_others.append(gradient)
            elif gradient is not None:
                of_tables.append(_Gradient(table, *access.summed_by_id(gradient, weight.shape[0])))
        others += kept.stand_in
        of_others += [ops.zeros(()) for _ in kept.stand_in]

        scale = self.scale_loss(1.0)
        if self._scales_loss:
            for gradient in of_tables:
                gradient.rows = gradient.rows / ops.cast(scale, gradient.rows.dtype)
        steps = 1
        if isinstance(self.inner_optimizer, _LossScale):
            steps = ops.cast(_skip_all_on_overflow(of_others, of_tables), self.iterations.dtype)
        self._clip(of_others, of_tables, scale)
        self._update_tables(of_tables)
        self.iterations.assign_add(steps)
        self._update_others(of_others, others)

    @property
    def _scales_loss(self) -> bool:
        inner = self.inner_optimizer
        return isinstance(inner, _LossScale) or inner.loss_scale_factor is not None

    def _clip(
        self, of_others: list[Tensor | None], of_tables: list[_Gradient], scale: Tensor
    ) -> None:
        """The global norm is that of every gradient, whichever optimizer asks for it."""
        own, for_others = self.embedding_optimizer, self._unscaled.global_clipnorm
        if own.global_clipnorm or for_others:
            squares = sum(_sum_of_squares(x) for x in of_others if x is not None) / scale**2
            norm = ops.sqrt(squares + sum(_sum_of_squares(x.rows) for x in of_tables))
        if for_others:
            # Its own clipping then finds nothing left to do.
            of_others[:] = [x if x is None else _within(x, norm, for_others) for x in of_others]
        for gradient in of_tables:
            rows = gradient.rows
            if own.global_clipnorm:
                gradient.rows = _within(rows, norm, own.global_clipnorm)
            elif own.clipnorm:
                gradient.rows = _within(rows, ops.sqrt(_sum_of_squares(rows)), own.clipnorm)
            elif own.clipvalue:
                gradient.rows = ops.clip(rows, -own.clipvalue, own.clipvalue)

    def _update_tables(self, gradients: list[_Gradient]) -> None:
        own, rule = self.embedding_optimizer, self._kept.rule
        dtypes = {gradient.table.variable.dtype for gradient in gradients}
        rates = {dtype: ops.cast(own.learning_rate, dtype) for dtype in dtypes}
        step_rates = {dtype: rule.step_rate(own, rate) for dtype, rate in rates.items()}
        for gradient in gradients:
            self._warn_if_whole(gradient)
            table, ids, weight = gradient.table, gradient.ids, gradient.table.variable
            slots = {role: _read(slot, ids) for role, slot in table.slots.items()}
            step = functools.partial(rule.update, own, step_rates[weight.dtype], gradient.rows)
            if rule.is_lazy:
                rows, *_ = before = [_read(weight, ids), *slots.values()]
                if own.weight_decay:
                    rows = rows - rows * own.weight_decay * rates[weight.dtype]
                # Not every id that was read: padding is read too, and must not move its row.
                is_touched = ops.any(gradient.rows != 0, axis=1, keepdims=True)
                pairs = zip([step(rows, slots), *slots.values()], before, strict=True)
                rows, *states = (ops.where(is_touched, *pair) for pair in pairs)
                _write(weight, ids, rows)
            else:
                # What it makes of a row of zeros is what it adds to any row.
                _write(weight, ids, step(0.0, slots), adds=True)
                states = list(slots.values())
            for slot, values in zip(table.slots.values(), states, strict=True):
                _write(slot, ids, values)
            if weight.constraint is not None:
                weight.assign(weight.constraint(weight))

    def _warn_if_whole(self, gradient: _Gradient) -> None:
        table = gradient.table
        if table.variable.regularizer is not None:
            why = "its regularizer reads them all. An activity_regularizer reads only the batch's"
        elif table.variable.constraint is not None:
            why = "its constraint applies to them all"
        elif gradient.ids is None:
            why = (
                "its gradient is dense. Tied weights, a layer's own `call`, several torch "
                "processes and, on jax, a custom train_step or a read inside a loop can cause that"
            )
        else:
            return
        if not table.has_warned:
            table.has_warned = True
            warnings.warn(
                f"Each step of the embedding_optimizer goes through all rows of {table.label}, "
                f"as {why}.",
                stacklevel=2,
            )

    def _update_others(self, gradients: list[Tensor | None], weights: list[Variable]) -> None:
        inner = self.inner_optimizer
        if BACKEND.name != "jax":
            inner.apply(gradients, weights)
        elif weights:
            # A loss scaler's `apply` would assign inside a cond, which jax cannot trace.
            state, values = ([v.value for v in group] for group in (inner.variables, weights))
            values, state = inner.stateless_apply(state, gradients, values)
            for variable, value in zip(weights + inner.variables, values + state, strict=True):
                variable.assign(value)

    def scale_loss(self, loss: Tensor) -> Tensor:
        return self.inner_optimizer.scale_loss(loss)

    def finalize_variable_values(self, var_list: Sequence[Variable]) -> None:
        others = [weight for weight in var_list if not self.trains_by_rows(weight)]
        self.inner_optimizer.finalize_variable_values(others + self._kept.stand_in)

    @property
    def variables(self) -> list[Variable]:
        return [*self.inner_optimizer.variables, *self.embedding_optimizer.variables]

    @property
    def iterations(self) -> Variable:
        # The other does not count where a model has only tables.
        return self.embedding_optimizer.iterations

    @property
    def learning_rate(self) -> Tensor:
        return self.inner_optimizer.learning_rate

    @learning_rate.setter
    def learning_rate(self, value: Any) -> None:
        self.inner_optimizer.learning_rate = value

    def set_weights(self, weights: Sequence[np.ndarray]) -> None:
        for variable, value in zip(self.variables, weights, strict=True):
            variable.assign(value)

    def save_own_variables(self, store: Store) -> None:
        """Keras goes on to save the two optimizers."""

    def load_own_variables(self, store: Store) -> None:
        """Keras goes on to load the two optimizers."""

    def get_config(self) -> Config:
        names = ("inner_optimizer", "embedding_optimizer")
        return {name: keras.optimizers.serialize(getattr(self, name)) for name in names}

    @classmethod
    def from_config(cls, config: Config, custom_objects: Any = None) -> Self:
        return cls(
            **{k: keras.optimizers.deserialize(x, custom_objects) for k, x in config.items()}
        )


def slot_prefix(weight: Variable) -> str:
    """What the names of an optimizer's variables for `weight` start with."""
    return f"{weight.path.replace('/', '_')}_"


def _read(variable: Variable, ids: Tensor | None) -> Tensor:
    if ids is None:
        return ops.convert_to_tensor(variable)
    return row_access(BACKEND.name).get(variable.value, ids)


def _write(variable: Variable, ids: Tensor | None, rows: Tensor, adds: bool = False) -> None:
    access = row_access(BACKEND.name)
    if ids is None:
        whole = variable + rows if adds else rows
    else:
        whole = (access.add if adds else access.put)(variable.value, ids, rows)
    if whole is not None:
        variable.assign(whole)


def _skip_all_on_overflow(of_others: list[Tensor | None], of_tables: list[_Gradient]) -> Tensor:
    """Makes both optimizers skip the step if any gradient is not finite. Gives whether all are."""
    present = {at: ops.convert_to_tensor(x) for at, x in enumerate(of_others) if x is not None}
    checks = [ops.all(ops.isfinite(x)) for x in (*present.values(), *(x.rows for x in of_tables))]
    is_finite = functools.reduce(operator.and_, checks)
    for gradient in of_tables:
        gradient.rows = ops.where(is_finite, gradient.rows, ops.zeros_like(gradient.rows))
    # The loss scaler sees only the other weights, so one of those tells it.
    for at in sorted(present, key=lambda at: math.prod(present[at].shape))[:1]:
        of_others[at] = ops.where(is_finite, present[at], ops.full_like(present[at], math.nan))
    return is_finite


def _sum_of_squares(gradient: Tensor) -> Tensor:
    return ops.sum(ops.square(ops.cast(ops.convert_to_tensor(gradient), "float32")))


def _within(gradient: Tensor, norm: Tensor, most: float) -> Tensor:
    """`gradient`, scaled by what brings `norm` down to `most`."""
    gradient = ops.convert_to_tensor(gradient)
    return gradient * ops.cast(most / ops.maximum(norm, most), gradient.dtype)
