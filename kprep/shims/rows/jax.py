"""Rows on jax, which has no sparse gradients: rows are gathered ahead of the differentiation."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.extend.core
import jax.numpy as jnp

from kprep.shims.backend import JaxTensor
from kprep.shims.rows import RowAccess

# Takes a table's place among the weights, and ids. Gives their rows, or None to leave that undone.
Read = Callable[[int, JaxTensor], JaxTensor | None]
# Takes the weights and the way to read tables. Gives a loss, and whatever else.
T = TypeVar("T")
Loss = Callable[[list[JaxTensor], Read], tuple[JaxTensor, T]]
# Keeps the runs of a loss apart in jax's caches. Or one would reuse an earlier trace of a remat or
# a scan, such as that of Keras's build, with the weights of that run, which have no gradient.
_run = jax.make_user_context("")
_traces = itertools.count()


class RowGradient(NamedTuple):
    """A table's gradient, as a row for each id that was read. An id may repeat."""

    ids: JaxTensor
    rows: JaxTensor


class JaxRows(RowAccess):
    def take(self, table: JaxTensor, ids: JaxTensor) -> JaxTensor:
        return jnp.take(table, ids, axis=0)

    def summed_by_id(self, gradient: JaxTensor, height: int) -> tuple[JaxTensor | None, JaxTensor]:
        if not isinstance(gradient, RowGradient):
            return None, gradient
        ids, rows = gradient
        if not len(ids):
            return ids, rows
        ordered = jnp.sort(ids)
        places = jnp.searchsorted(ordered, ids, method="scan_unrolled")
        is_first = jnp.diff(ordered, prepend=ordered[:1] - 1) != 0
        return jnp.where(is_first, ordered, height), jax.ops.segment_sum(rows, places, len(ids))

    def get(self, table: JaxTensor, ids: JaxTensor) -> JaxTensor:
        return jnp.take(table, ids, axis=0, mode="clip")

    def put(self, table: JaxTensor, ids: JaxTensor, rows: JaxTensor) -> JaxTensor:
        return table.at[ids].set(rows, mode="drop")

    def add(self, table: JaxTensor, ids: JaxTensor, rows: JaxTensor) -> JaxTensor:
        return table.at[ids].add(rows, mode="drop")


ACCESS = JaxRows()


def gradients_by_row(
    loss: Loss[T], weights: Sequence[JaxTensor], tables: Sequence[int]
) -> tuple[T, list["JaxTensor | RowGradient"]]:
    """What `loss` gives beside the loss, and each weight's gradient.

    That is a `RowGradient` for a weight whose place is in `tables`, unless the loss also depends
    on it in some other way than by reading rows.
    """
    # Eager steps share a name, or each would compile every operation again.
    name = next(_traces) if any(isinstance(x, jax.core.Tracer) for x in weights) else "eager"
    with _run(f"{name} ids"):
        reads = _reads_of(loss, weights)
    used_whole: set[int] = set()

    def loss_of(weights: list[JaxTensor], rows: list[JaxTensor]) -> tuple[JaxTensor, T]:
        watched = [
            _noting_gradient(weight, lambda place=place: used_whole.add(place))
            if place in tables
            else weight
            for place, weight in enumerate(weights)
        ]
        waiting = iter(rows)
        return loss(watched, _only_in_this_trace(lambda place, ids: next(waiting)))

    taken = [ACCESS.take(weights[place], ids) for place, ids in reads]
    with _run(f"{name} gradients"):
        (gradients, of_rows), rest = jax.grad(loss_of, (0, 1), has_aux=True)(list(weights), taken)
    for table in tables:
        width = weights[table].shape[1]
        own = [(ids, x) for (place, ids), x in zip(reads, of_rows, strict=True) if place == table]
        ids = jnp.concatenate([jnp.zeros(0, "int32"), *(ids.ravel() for ids, _ in own)])
        empty = jnp.zeros((0, width), weights[table].dtype)
        rows = jnp.concatenate([empty, *(x.reshape(-1, width) for _, x in own)])
        is_whole = table in used_whole
        gradients[table] = (
            gradients[table].at[ids].add(rows) if is_whole else RowGradient(ids, rows)
        )
    return rest, gradients


def _reads_of(loss: Loss[T], weights: Sequence[JaxTensor]) -> list[tuple[int, JaxTensor]]:
    """Runs `loss` to see its ids. XLA leaves out all of that run which the ids do not need."""
    reads = []

    def note(place: int, ids: JaxTensor) -> None:
        reads.append((place, ids))

    loss(list(weights), _only_in_this_trace(note))
    return reads


def _only_in_this_trace(read: Read) -> Read:
    """Ids cannot leave the body of a scan, a cond or a remat, so a read in there stays plain."""
    trace = jax.extend.core.get_opaque_trace_state()

    def guarded(place: int, ids: JaxTensor) -> JaxTensor | None:
        return read(place, ids) if jax.extend.core.get_opaque_trace_state() == trace else None

    return guarded


def _noting_gradient(weight: JaxTensor, note: Callable[..., None]) -> JaxTensor:
    """`weight` as it is. `note` is called, while tracing, if any gradient comes back through it."""

    def backward(_: None, gradient: JaxTensor) -> tuple[JaxTensor]:
        if not isinstance(gradient, jax.custom_derivatives.SymbolicZero):
            note()
        return (gradient,)

    same = jax.custom_vjp(lambda x: x)
    same.defvjp(lambda x: (x.value, None), backward, symbolic_zeros=True)
    return same(weight)
