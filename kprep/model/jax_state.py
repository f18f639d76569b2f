"""Keeps a model's variables from being lost in Keras's loops on jax.

Those loops empty the variables, pass the values from step to step, and put them back at the end.
Each step destroys the arrays that it is given. So an error in between would lose them all.
"""

import contextlib
import functools
import threading
from collections import UserList
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from kprep.interrupts import Interrupts
from kprep.shims import Tensor
from kprep.shims.backend import JaxTensor

# The groups of variables in each step's state, in Keras's order.
PREDICTING = ("trainable_variables", "non_trainable_variables")
TESTING = (*PREDICTING, "metrics_variables")
TRAINING = (*PREDICTING, "optimizer", "metrics_variables")

State = Sequence[Sequence[Tensor]]
Step = Callable[[State, Iterator[object]], tuple[object, State]]


class JaxState:
    """Follows the values of one model's variables while Keras has them.

    Attributes:
        between_steps: While this is held, no step destroys the arrays that `values_of` gave.
    """

    def __init__(self, model: keras.Model) -> None:
        self.between_steps = threading.RLock()
        self._model = model
        self._one_loop = threading.RLock()
        self._interrupts = Interrupts()
        # Keras keeps these very objects, where it would copy a list. So they are changed in place,
        # and it can never put back values that are out of date.
        self._latest: dict[str, UserList[Tensor]] = {group: UserList() for group in TRAINING}
        self._copy: dict[str, list[np.ndarray]] = {}
        self._most_copied_bytes: float | None = None

    @contextlib.contextmanager
    def lent(self, most_copied_bytes: float) -> Iterator[None]:
        """Wraps one of Keras's loops. One thread at a time may run those.

        Args:
            most_copied_bytes: Variables up to this size are copied first. Nothing else survives
                a compiled step that fails as it runs.
        """
        with self._one_loop, self._interrupts.watched():
            outer, self._most_copied_bytes = self._most_copied_bytes, most_copied_bytes
            try:
                yield
            except BaseException as error:
                self._recover(error)
                raise
            finally:
                self._most_copied_bytes = outer
                if outer is None:
                    self._copy = {}
                    with self.between_steps:
                        self._note(TRAINING, [[]] * len(TRAINING))

    def follow(self, step: Step, groups: Sequence[str]) -> Step:
        """`step`, made to report here. To be called once all of the variables exist."""
        if self._most_copied_bytes is not None:
            with self.between_steps:
                state = self._note(TRAINING, [self.values_of(group) for group in TRAINING])
                size = sum(value.nbytes for values in state for value in values)
                if size <= self._most_copied_bytes:
                    self._copy = {g: list(map(np.array, self._latest[g].data)) for g in TRAINING}
        return step if isinstance(step, FollowedStep) else FollowedStep(self, step, groups)

    def run(
        self, step: Step, groups: Sequence[str], state: State, batches: Iterator[object]
    ) -> Any:
        if self._most_copied_bytes is None:
            return step(state, batches)
        try:
            state = tuple(part.data if isinstance(part, UserList) else part for part in state)
            with self.between_steps:
                self._note(groups, state)
            batch = next(batches)
            with self.between_steps, self._interrupts.held():
                logs, state = step(state, iter([batch]))
                return logs, self._note(groups, state)
        except StopIteration:
            # If the data has no batch at all, Keras would not put them back.
            self._assign({group: self._latest[group].data for group in groups})
            raise
        except BaseException as error:
            # Now, as Keras's own clean-up reads the variables.
            self._recover(error)
            raise

    def variables_of(self, group: str) -> list[keras.Variable]:
        held = getattr(self._model, group)
        return list(getattr(held, "variables", ()) if group == "optimizer" else held)

    def values_of(
        self, group: str, variables: Sequence[keras.Variable] | None = None
    ) -> list[JaxTensor]:
        """Each variable's value, or the last step's where Keras has taken that, or None."""
        variables = self.variables_of(group) if variables is None else variables
        values, latest = list(map(_value_of, variables)), self._latest[group].data
        if len(latest) != len(values):
            return values
        return [last if own is None else own for own, last in zip(values, latest, strict=True)]

    def _note(self, groups: Sequence[str], state: State) -> State:
        for group, values in zip(groups, state, strict=True):
            self._latest[group].data = list(values)
        return tuple(self._latest[group] for group in groups)

    def _assign(self, state: dict[str, list[JaxTensor]]) -> None:
        for group, values in state.items():
            for variable, value in zip(self.variables_of(group), values, strict=False):
                variable.assign(value)

    def _recover(self, error: BaseException) -> None:
        with self.between_steps, self._interrupts.held():
            state = {group: self.values_of(group) for group in TRAINING}
            if not all(_is_sound(value) for values in state.values() for value in values):
                if not self._copy:
                    error.add_note(_LOST.format(self._model.name))
                    return
                error.add_note(_SET_BACK.format(self._model.name))
                state = self._copy
            self._assign(state)
            self._note(TRAINING, [self.values_of(group) for group in TRAINING])
            # Tells Keras that the variables are the ones to read from here on.
            self._model.state_sync()


_SET_BACK = (
    "A compiled step failed as it ran. Model {!r} is back as it was when this call began, or at "
    "its last validation."
)
_LOST = "A compiled step failed as it ran, and took the weights of model {!r}. Load them again."


@dataclass
class FollowedStep:
    """One of Keras's steps, which reports to `follower`."""

    follower: JaxState
    step: Step
    groups: Sequence[str]

    def __call__(self, state: State, batches: Iterator[object]) -> Any:
        return self.follower.run(self.step, self.groups, state, batches)

    @functools.cached_property
    def repeated(self) -> "FollowedStep":
        """The same in a compiled loop, whose batch is a stack of batches and their number."""
        from kprep.shims import jax_steps

        return FollowedStep(self.follower, jax_steps.repeated(self.step), self.groups)


def _value_of(variable: keras.Variable) -> Tensor | None:
    try:
        value = variable.value
    except TypeError:
        # An emptied variable calls the initializer that it no longer has.
        return None
    return None if value.is_deleted() else value


def _is_sound(value: JaxTensor | None) -> bool:
    """jax computes in the background, so a failed step's results raise only when waited for."""
    try:
        return value is not None and value.block_until_ready() is not None
    except (RuntimeError, ValueError):
        return False
