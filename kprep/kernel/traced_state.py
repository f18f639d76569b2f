"""Learned arrays as traced functions see them, so that adapting again takes effect there."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np
import tensorflow as tf

from kprep.columns import Array
from kprep.kernel.ops import in_xla
from kprep.shims import shim
from kprep.shims.tensorflow import from_array

T = TypeVar("T")
_HOST = "/device:CPU:0"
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
    """Named arrays derived from a layer's state, each made when first asked for.

    A graph reads them from variables. A `tf.Module`, so that a SavedModel finds those.
    """

    def __init__(self) -> None:
        super().__init__()
        self._held = _Held()
        self._resources: list[object] = []

    def cached(self, name: str, make: Callable[[], T]) -> T:
        """What `make` gave when it was first asked for, until the next `refresh`."""
        values = self._held.values
        if name not in values:
            values[name] = make()
        return values[name]

    def array_for(self, other: Array, name: str, make: Callable[[], np.ndarray]) -> Array:
        """The array, as a variable if `other` is in a tf graph, else as NumPy's."""
        if not tf.is_symbolic_tensor(other):
            return self.cached(name, make)
        if _for_jax.get():
            self.note_jax_trace()
            return tf.constant(self.cached(name, make))

        device = _device_being_traced()

        def create() -> tf.Variable:
            return _variable_on(device, self.cached(name, make))

        def refill(variable: tf.Variable) -> None:
            variable.assign(from_array(self.cached(name, make)))

        return self.resource(f"{name} on {device}", create, refill).read_value()

    def resource(self, name: str, create: Callable[[], T], refill: Callable[[T], None]) -> T:
        """A TensorFlow resource that outlives the graph being traced. By default on the host."""
        resources = self._held.resources
        if name not in resources:
            with tf.init_scope(), tf.device(_HOST):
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


def _device_being_traced() -> str:
    """Where a graph's arrays belong. Only XLA cannot read them from another device.

    Any other graph that names no device may be tf.data's, so it reads the host's.
    """
    named = tf.no_op().device
    if not (named or in_xla()):
        return _HOST
    with tf.init_scope(), tf.device(named) if named else contextlib.nullcontext():
        placed = tf.DeviceSpec.from_string(tf.fill([2], 0.0).device)
    is_local = placed.job in (None, "localhost")
    return (placed.replace(job=None, replica=None, task=None) if is_local else placed).to_string()


def _variable_on(device: str, array: np.ndarray) -> tf.Variable:
    def create() -> tf.Variable:
        with tf.device(device):
            return tf.Variable(from_array(array), False, shape=[None] * array.ndim)

    if not tf.distribute.has_strategy():
        return create()
    # A strategy would make the variable its own, but it holds only for the threads that enter it.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(create).result()


class _Held:
    """Kept off the module, which would wrap these dicts and look through them."""

    def __init__(self) -> None:
        self.values: dict = {}
        self.resources: dict[str, tuple] = {}
        self.is_in_jax = False
