"""A mean and a variance: exact in float64, and as the weights that Keras lets anyone set."""

import contextlib
import os
import weakref

import keras
import numpy as np
import tensorflow as tf

from kprep.columns import Array
from kprep.kernel.ops import NUMPY, TENSORFLOW, Ops
from kprep.kernel.scale import deviation_of
from kprep.kernel.traced_state import TracedState
from kprep.layers.core.scaling import KERAS, split_rounded
from kprep.layers.core.tensors import BACKEND
from kprep.process import in_worker
from kprep.shims import Tensor, to_column

_alive: "weakref.WeakSet[MomentWeights]" = weakref.WeakSet()


def _before_fork() -> None:
    if _alive and not in_worker() and BACKEND.has_accelerator():
        for moments in list(_alive):
            moments.copy_for_workers()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork)


class MomentWeights:
    """Attributes:
    exact: The mean and the variance, stacked. The weights hold what their dtype can of it.
    weights: The mean's and the variance's, or none if the two were given and cannot change.
    """

    def __init__(self, traced_state: TracedState) -> None:
        self.exact = np.array([0.0, 1.0])
        self.weights: tuple[keras.Variable, ...] = ()
        self._traced = traced_state
        self._for_workers: np.ndarray | None = None
        _alive.add(self)

    @property
    def feature_count(self) -> int:
        return self.exact.size // 2

    def assign(self, mean: np.ndarray, variance: np.ndarray) -> None:
        self.exact, self._for_workers = np.stack([mean, variance]), None
        for weight, values in zip(self.weights, self.exact, strict=True):
            weight.assign(np.asarray(values, weight.dtype))
        self._traced.refresh()

    def values(self) -> np.ndarray:
        """As `exact`, unless the weights were set to others."""
        if not self.weights:
            return self.exact
        weights = self._copied()
        if weights is None:
            weights = np.stack([weight.numpy() for weight in self.weights])
        return np.where(weights == self.exact.astype(weights.dtype), self.exact, weights)

    def copy_for_workers(self) -> None:
        """A fork cannot reach an accelerator, so it reads the weights as they were just before."""
        if self.weights:
            self._for_workers = self.exact.astype(self.weights[0].dtype)
            # They cannot be read on torch's meta device, or while a step of jax's has them.
            with contextlib.suppress(RuntimeError, TypeError, ValueError):
                self._for_workers = np.stack(self._weight_values())

    def _copied(self) -> np.ndarray | None:
        return self._for_workers if self._for_workers is not None and in_worker() else None

    def _weight_values(self) -> list[np.ndarray]:
        if (copied := self._copied()) is not None:
            return list(copied)
        return [to_column(weight.value, weight.path).values for weight in self.weights]

    def beside_weights(self, x: Tensor) -> Tensor:
        """`x` on the weights' accelerator, unless it is on one already."""
        return BACKEND.together([x, self.weights[0].value])[0] if self.weights else x

    def terms(self, ops: Ops, x: Array, dtype: str) -> list[Array]:
        """The mean in `dtype`, what rounding took from it, and the deviation.

        In a graph or a compiled step they are tensors that follow a later `adapt`.
        """
        if ops is not KERAS and not tf.is_symbolic_tensor(x):
            return self._known_terms(dtype)
        if not self.weights:
            terms = (*split_rounded(self.exact[0], dtype), self.exact[1])
            mean, residue, variance = [ops.constant(term, dtype, x) for term in terms]
        elif ops is TENSORFLOW and not BACKEND.weights_are_tf:
            with tf.init_scope():
                self._follow_weights()
            exact, variance = tf.split(self._traced.array_for(x, "statistics", self._flat), 2)
            mean, variance = tf.cast(exact, dtype), tf.cast(variance, dtype)
            residue = tf.cast(exact - tf.cast(mean, "float64"), dtype)
        else:
            # From the weights, which a compiled step is handed afresh at each call.
            _, mean, variance = BACKEND.together([x, *(weight.value for weight in self.weights)])
            mean = KERAS.reshape(mean, [-1])
            rounded, residue = self._exact_mean(x, keras.backend.standardize_dtype(mean.dtype))
            residue = ops.cast(residue, dtype) * ops.cast(mean == rounded, dtype)
            mean, variance = ops.cast(mean, dtype), ops.cast(variance, dtype)
        return [mean, residue, deviation_of(ops, variance, keras.config.epsilon(), dtype)]

    def _flat(self) -> np.ndarray:
        return self.values().ravel()

    def _follow_weights(self) -> None:
        """A model sets its layers' weights without telling them."""
        traced = self._traced.cached("statistics", self._flat)
        if not np.array_equal(traced, self._flat(), equal_nan=True):
            self._traced.refresh()

    def _known_terms(self, dtype: str) -> list[np.ndarray]:
        floor = keras.config.epsilon()
        # Anyone may assign to a weight, so the terms are kept by the weights' values.
        key = (dtype, floor, *[values.tobytes() for values in self._weight_values()])
        latest: dict[tuple, list[np.ndarray]] = self._traced.cached("terms", dict)
        terms = latest.get(key)
        if terms is None:
            mean, variance = self.values()
            deviation = deviation_of(NUMPY, variance.astype(dtype), floor, dtype)
            terms = [np.asarray(term, dtype) for term in (*split_rounded(mean, dtype), deviation)]
            latest.clear()
            latest[key] = terms
        return terms

    def _exact_mean(self, x: Array, dtype: str) -> list[Array]:
        """The adapted mean as a weight holds it, and the rest of it."""

        def parts() -> np.ndarray:
            return np.concatenate(split_rounded(self.exact[0].ravel(), dtype))

        if BACKEND.weights_are_tf and not tf.executing_eagerly():
            both = self._traced.array_for(x, "mean", parts)
        else:
            if BACKEND.name == "jax" and BACKEND.is_traced(x):
                self._traced.note_jax_trace()
            both = KERAS.constant(parts(), dtype, x)
        return [both[: self.feature_count], both[self.feature_count :]]
