"""What a model's own steps need of jax."""

from collections.abc import Callable, Iterator
from typing import TypeVar

import jax

T = TypeVar("T")
State = TypeVar("State")
Batch = TypeVar("Batch")


def compiled(step: Callable[..., T]) -> Callable[..., T]:
    """Unlike Keras's compiled steps, this one leaves its arguments usable."""
    return jax.jit(step)


def repeated(
    step: Callable[[State, Iterator[Batch]], tuple[T, State]],
) -> Callable[..., tuple[T, State]]:
    """A step like Keras's, whose batch is a stack of batches and how many of those to take."""

    def loop(state: State, stack: Batch, count: int) -> tuple[T, State]:
        def take(number: int, last: tuple[T | None, State]) -> tuple[T, State]:
            return step(last[1], iter([jax.tree.map(lambda x: x[number], stack)]))

        logs, _ = jax.eval_shape(take, 0, (None, state))
        blank = jax.tree.map(lambda x: jax.numpy.zeros(x.shape, x.dtype), logs)
        last: tuple[T, State] = jax.lax.fori_loop(0, count, take, (blank, state))
        return last

    whole = jax.jit(loop, donate_argnums=0)
    return lambda state, stacks: whole(state, *next(stacks))
