"""The step for one record on TensorFlow and torch.

Keras's own walks through its nested arguments several times, which takes as long as a small core.
"""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from kprep.model.batching import ENCODED, UNFUSED

Step = Callable[[tuple[np.ndarray, ...]], Any]


def marked(arrays: tuple[Any, ...]) -> dict[str, Any]:
    """The input of the core that is not fused, as the model's `call` takes it."""
    return {ENCODED: {UNFUSED: arrays}}


def record_step(model: keras.Model) -> Step | None:
    """For the model as it is compiled now. None where Keras's own step has more to do."""
    backend = keras.backend.backend()
    if keras.distribution.distribution() is not None:
        return None
    if backend == "torch" and not model.jit_compile:
        return _on_torch(model)
    is_plain = backend == "tensorflow" and not model.run_eagerly
    return _on_tensorflow(model) if is_plain and not _is_distributed(model) else None


def _is_distributed(model: keras.Model) -> bool:
    strategy = model.distribute_strategy
    return tf.distribute.has_strategy() or strategy is not tf.distribute.get_strategy()


def _on_torch(model: keras.Model) -> Step:
    from kprep.shims.torch import without_gradients

    preprocess, core = model.halves()

    def step(arrays: tuple[np.ndarray, ...]) -> Any:
        with without_gradients():
            outputs = core.call(preprocess.pack(list(arrays)), training=False)
        return keras.tree.map_structure(keras.ops.convert_to_numpy, outputs)

    return step


def _on_tensorflow(model: keras.Model) -> Step:
    @tf.autograph.experimental.do_not_convert
    def call(*arrays: tf.Tensor) -> Any:
        return model.call(marked(arrays), training=False)

    traced = tf.function(call, jit_compile=bool(model.jit_compile))
    # A graph is quicker to call than its function. Lists come padded to a few lengths.
    graphs: dict[tuple[tuple[int, ...], ...], Callable[..., Any]] = {}

    def step(arrays: tuple[np.ndarray, ...]) -> Any:
        shapes, tensors = tuple(x.shape for x in arrays), list(map(tf.constant, arrays))
        if shapes not in graphs:
            graphs[shapes] = traced.get_concrete_function(*tensors)
        return tf.nest.map_structure(_as_numpy, graphs[shapes](*tensors))

    return step


def _as_numpy(x: Any) -> Any:
    """As in Keras, ragged and sparse tensors stay as they are."""
    return x.numpy() if isinstance(x, tf.Tensor) else x
