"""Prediction on jax that only reads the weights, so that threads can share a model.

Keras's own loop takes the weights out of the model while it runs.
"""

import itertools
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import keras
import numpy as np

from kprep.model.jax_state import PREDICTING, JaxState, State
from kprep.model.recording import Nest
from kprep.shims.backend import JaxTensor

# The outputs, and by its place the new value of each variable that changed.
_Stepped: TypeAlias = tuple[Nest, dict[int, JaxTensor]]


class JaxPredictor:
    def __init__(self, model: keras.Model, state: JaxState) -> None:
        self._model, self._state = model, state
        self._step: Callable[..., _Stepped] = self._outputs_and_changes
        self._made_beside: object = None

    def predict(
        self, batches: Iterable[object], count: int | None, verbose: Any, callbacks: Any
    ) -> Nest:
        """As Keras's `predict`, on up to `count` batches."""
        model, run = self._model, self._runner()
        if not isinstance(callbacks, keras.callbacks.CallbackList):
            options = {"verbose": verbose, "epochs": 1, "steps": count, "model": model}
            callbacks = keras.callbacks.CallbackList(callbacks, add_progbar=verbose != 0, **options)
        model.stop_predicting = False
        callbacks.on_predict_begin()
        outputs = []
        for number, batch in enumerate(itertools.islice(batches, count)):
            callbacks.on_predict_batch_begin(number)
            outputs.append(run(batch))
            callbacks.on_predict_batch_end(number, {"outputs": outputs[-1]})
            if model.stop_predicting:
                break
        callbacks.on_predict_end()
        if not outputs:
            raise ValueError(
                f"Model {model.name!r} got a stream with no batches. Pass data that has some."
            )
        return keras.tree.map_structure(lambda *parts: np.concatenate(parts), *outputs)

    def predict_on_batch(self, batch: object) -> Nest:
        return keras.tree.map_structure(np.array, self._runner()(batch))

    def _runner(self) -> Callable[[object], Nest]:
        """A function of one batch, for the model as it is compiled now."""
        model, state = self._model, self._state
        with state.between_steps:
            # Never run, but whatever resets Keras's step, such as `compile`, then resets ours.
            keras.Model.make_predict_function(model)
            if self._made_beside is not model.predict_function:
                self._step, self._made_beside = self._new_step(), model.predict_function
        step, variables = self._step, [state.variables_of(group) for group in PREDICTING]

        def run(batch: object) -> Nest:
            with state.between_steps:
                values = tuple(map(state.values_of, PREDICTING, variables))
                outputs, changes = step(values, batch)
                for place, value in changes.items():
                    # Raises before it is stored, if the step failed.
                    variables[1][place].assign(value.block_until_ready())
            return outputs

        return run

    def _new_step(self) -> Callable[..., _Stepped]:
        from kprep.shims.jax_steps import compiled

        # A new function each time, as jax would reuse the traces of an equal one.
        def step(state: State, batch: object) -> _Stepped:
            return self._outputs_and_changes(state, batch)

        return compiled(step) if self._model.jit_compile and not self._model.run_eagerly else step

    def _outputs_and_changes(self, state: State, batch: object) -> _Stepped:
        """Seeds and the states of stateful layers move on as the model predicts."""
        outputs, after = self._model.predict_step(state, batch)
        pairs = enumerate(zip(state[1], after, strict=True))
        return outputs, {place: new for place, (old, new) in pairs if new is not old}
