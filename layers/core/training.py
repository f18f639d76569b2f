"""Tells a layer that Keras does not call whether the model around it is training."""

import functools

import keras

from kprep.plan import Value


class _Probe(keras.layers.Layer):
    """Keras passes `training` on only to a layer that takes it, and is called through Keras."""

    def call(self, inputs: Value, training: bool | None = None) -> bool | None:
        return training


@functools.cache
def _probe() -> _Probe:
    probe = _Probe(name="kprep_training_probe")
    probe.built = True
    return probe


def is_training(inputs: Value, given: object) -> bool:
    """`given` is the caller's own `training`. A model's inputs are tensors."""
    if given is not None:
        return given is True
    if isinstance(inputs, dict):
        inputs = next(iter(inputs.values()), None)
    elif isinstance(inputs, list | tuple) and inputs:
        inputs = inputs[0]
    return bool(keras.ops.is_tensor(inputs)) and _probe()(None) is True
