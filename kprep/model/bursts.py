"""Takes several training steps for each of Keras's, while no callback listens to single batches.

A fused step is so short that starting it costs more than its arithmetic. Keras is asked for
batches that are a multiple of the user's, which hold the same rows in the same order, and each is
cut up again here.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import cast

import keras
import numpy as np

from kprep.layers.core.tensors import BACKEND
from kprep.model.jax_state import FollowedStep, State
from kprep.model.jax_state import Step as JaxStep
from kprep.model.parts import HasHalves, has_own_methods, parts_of
from kprep.model.recording import Nest
from kprep.model.xla_steps import Logs, Step, XlaSteps, has_no_strategy
from kprep.shims import Tensor

# A burst is over soon enough for the progress bar and Ctrl-C, and is cheap to copy.
_MOST_STEPS, _MOST_ROWS, _MOST_UPDATES, _MOST_BYTES = 64, 2**14, 2**26, 2**24
_BATCH_HOOKS = ("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end")


@dataclass(frozen=True)
class _Burst:
    """The rows of at most `capacity` batches."""

    rows: Nest
    batch_size: int
    capacity: int

    @functools.cached_property
    def row_count(self) -> int:
        return int(next(x for x in keras.tree.flatten(self.rows) if x is not None).shape[0])

    @property
    def full_batches(self) -> int:
        return self.row_count // self.batch_size

    def batches(self, first: int = 0) -> Iterator[Nest]:
        leaves, size = keras.tree.flatten(self.rows), self.batch_size
        for start in range(first * size, self.row_count, size):
            parts = [None if x is None else x[start : start + size] for x in leaves]
            yield keras.tree.pack_sequence_as(self.rows, parts)

    def stacked(self) -> Nest:
        """The full batches along a new first axis, padded so that one loop serves all bursts."""

        def stack(x: np.ndarray) -> np.ndarray:
            result = np.zeros((self.capacity * self.batch_size, *x.shape[1:]), x.dtype)
            result[: len(x)] = x
            return result.reshape(self.capacity, self.batch_size, *x.shape[1:])

        return keras.tree.map_structure(stack, self.rows, none_is_leaf=False)


class Bursts(keras.callbacks.CallbackList):
    """The callbacks of one `fit`. They hear of the true number of steps.

    Attributes:
        rows: What Keras is to take for the batch size.
    """

    def __init__(
        self, model: HasHalves, callbacks: object, batch_size: int, length: int, **params: object
    ) -> None:
        super().__init__(callbacks, True, params["verbose"] != 0, model, **params)
        # Not the `model` of a callback, which waits for the step and copies the weights on jax.
        self._trained = model
        self.rows = batch_size * length
        self._batch_size, self._length = batch_size, length
        self._step: Step | None = None

    # Only for the one call, so that whatever a callback trains gets its own batches whole.
    def on_train_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        self._step = self._trained.train_function
        take = getattr(self, f"_on_{BACKEND.name}")
        self._trained.train_function = functools.partial(take, self._step)

    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        self.restore()
        super().on_train_batch_end(min((batch + 1) * self._length, self.params["steps"]) - 1, logs)

    def restore(self) -> None:
        if self._step is not None:
            self._trained.train_function, self._step = self._step, None

    def _cut(self, rows: Nest) -> _Burst:
        if BACKEND.name != "torch":
            # A slice of one of their tensors costs many times one of NumPy's.
            rows = keras.tree.map_structure(np.asarray, rows, none_is_leaf=False)
        return _Burst(rows, self._batch_size, self._length)

    def _on_torch(self, step: Callable[[list[Nest]], Logs], source: list[Nest]) -> Logs:
        batches, model = list(self._cut(source[0]).batches()), self._trained
        if model.jit_compile or has_own_methods(model, ["get_metrics_result"]):
            return step(batches)
        # Nobody hears the results of the metrics but for the last step, and some take long.
        model.get_metrics_result = dict
        try:
            step(batches[:-1])
        finally:
            del model.get_metrics_result
        return step(batches[-1:])

    def _on_jax(self, step: JaxStep, state: State, source: Iterator[Nest]) -> tuple[object, State]:
        burst, done = self._cut(next(source)), 0
        if isinstance(step, FollowedStep) and burst.full_batches:
            done = burst.full_batches
            logs, state = step.repeated(state, iter([(burst.stacked(), done)]))
        for batch in burst.batches(done):
            logs, state = step(state, iter([batch]))
        return logs, state

    def _on_tensorflow(self, step: Step, source: Iterator[Nest]) -> Logs | None:
        parts_of(self._trained).spent_iterators.note(source)
        burst, logs = self._cut(next(source)), None
        if isinstance(step, XlaSteps) and burst.full_batches:
            logs = step.repeated(burst.stacked(), burst.full_batches)
        for batch in burst.batches(0 if logs is None else burst.full_batches):
            logs = step(iter([batch]))
        return logs


@contextlib.contextmanager
def in_bursts(model: HasHalves, arguments: dict[str, Nest]) -> Iterator[dict[str, Nest]]:
    """The arguments of Keras's `fit`, changed so that it trains in bursts where it can."""
    size, callbacks = cast(int, arguments.get("batch_size")), arguments["callbacks"]
    arrays = keras.tree.flatten([arguments.get(name) for name in ("x", "y", "sample_weight")])
    arrays = [x for x in arrays if x is not None]
    length = _length(model, arrays, size) if size and _is_plain(model, arguments) else 1
    if length < 2 or any(map(_hears_batches, keras.tree.flatten(callbacks or []))):
        yield arguments
        return
    params = {name: arguments[name] for name in ("verbose", "epochs")}
    bursts = Bursts(
        model, callbacks, size, length, **params, steps=math.ceil(len(arrays[0]) / size)
    )
    try:
        yield {**arguments, "callbacks": bursts, "batch_size": bursts.rows}
    finally:
        bursts.restore()


def _is_plain(model: HasHalves, arguments: dict[str, Nest]) -> bool:
    """Whether the model is fused, and the batch size alone decides what Keras gives a step."""
    limits = (keras.config.max_epochs(), keras.config.max_steps_per_epoch())
    return (
        model.compiled
        and bool(model.running_halves()[0].packs)
        and not has_own_methods(model, ["make_train_function"])
        and model.steps_per_execution == 1
        and not any((arguments["steps_per_epoch"], *limits, model.run_eagerly))
        and arguments["shuffle"] != "batch"
        and keras.distribution.distribution() is None
        and not keras.config.is_nnx_enabled()
        and (BACKEND.name != "jax" or model.jit_compile)
        and (BACKEND.name != "tensorflow" or has_no_strategy(model))
    )


def _length(model: HasHalves, arrays: Sequence[Tensor], batch_size: int) -> int:
    """The number of steps in a burst."""
    if len(arrays[0]) <= batch_size:
        return 1
    weights = sum(math.prod(weight.shape) for weight in model.trainable_weights)
    batch_bytes = sum(x[:batch_size].nbytes for x in arrays)
    return min(
        _MOST_STEPS,
        _MOST_ROWS // batch_size,
        _MOST_UPDATES // max(weights, 1),
        _MOST_BYTES // batch_bytes,
    )


def _hears_batches(callback: keras.callbacks.Callback) -> bool:
    if type(callback) is keras.callbacks.ModelCheckpoint and callback.save_freq == "epoch":
        return False
    hooks = ((getattr(callback, name, None), name) for name in _BATCH_HOOKS)
    return any(
        getattr(hook, "__func__", None) is not getattr(keras.callbacks.Callback, name)
        for hook, name in hooks
    )
