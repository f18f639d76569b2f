"""Learned arrays as traced functions see them, so that adapting again takes effect there."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from kprep.columns import Array
from kprep.shims import shim
from kprep.shims.tensorflow import from_array

_for_jax = contextvars.ContextVar("for_jax", default=False)


@contextlib.contextmanager
def tracing_for_jax() -> Iterator[None]:
    """jax takes no TensorFlow variable, so inside this, learned arrays are constants."""
    token = _for_jax.set(True)
    try:
        yield
    finally:
        _for_jax.reset(token)


class TracedState(tf.Module):
    """Named vectors derived from a layer's state, each made when first asked for.

    A graph reads them from variables. A `tf.Module`, so that a SavedModel finds those.
    """

    def __init__(self) -> None:
        super().__init__()
        self._held = _Held()
        self._resources: list[Any] = []

    def cached(self, name: str, make: Callable[[], Any]) -> Any:
        values = self._held.values
        if name not in values:
            values[name] = make()
        return values[name]

    def array_for(self, other: Array, name: str, make: Callable[[], np.ndarray]) -> Array:
        """The vector in the form that suits `other`: NumPy's, or a graph's."""
        if not isinstance(other, tf.Tensor):
            return self.cached(name, make)
        if _for_jax.get():
            self.note_jax_trace()
            return tf.constant(self.cached(name, make))

        def create() -> tf.Variable:
            return tf.Variable(from_array(self.cached(name, make)), False, shape=[None])

        def refill(variable: tf.Variable) -> None:
            variable.assign(from_array(self.cached(name, make)))

        return self.resource(name, create, refill).read_value()

    def resource(self, name: str, create: Callable[[], Any], refill: Callable[[Any], None]) -> Any:
        """A TensorFlow resource that outlives the graph being traced."""
        resources = self._held.resources
        if name not in resources:
            with tf.init_scope():
                resources[name] = (create(), refill)
            self._resources.append(resources[name][0])
        return resources[name][0]

    def note_jax_trace(self) -> None:
        self._held.is_in_jax = True

    def refresh(self) -> None:
        """To be called when the state has changed."""
        held = self._held
        held.values = {}
        for resource, refill in held.resources.values():
            refill(resource)
        if held.is_in_jax:
            held.is_in_jax = False
            shim("jax").forget_traces()


class _Held:
    """Kept off the module, which would wrap these dicts and look through them."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self.resources: dict[str, tuple[Any, Callable[[Any], None]]] = {}
        self.is_in_jax = False
