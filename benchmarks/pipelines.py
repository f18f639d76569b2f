"""The layers where they are used: in tf.data, in a compiled step, at first, and on uneven batches."""

import itertools
import os
import subprocess
import sys
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import kprep
from benchmarks.learned import zipf_tokens
from benchmarks.measure import compare, report, same_values

_VOCABULARY = [f"w{rank}" for rank in range(1, 10_001)]
_rng = np.random.default_rng(0)


def ids(below: int, *shape: int) -> np.ndarray:
    return _rng.integers(0, below, shape, np.int32)


# By name: the layer, its arguments, and its input for a number of rows.
CASES: dict[str, tuple[str, dict[str, Any], Callable[[int], Any]]] = {
    "multi_hot": ("CategoryEncoding", {"num_tokens": 1000}, lambda n: ids(1000, n, 20)),
    "one_hot": (
        "CategoryEncoding",
        {"num_tokens": 1000, "output_mode": "one_hot"},
        lambda n: ids(1000, n),
    ),
    "cross": ("HashedCrossing", {"num_bins": 1000}, lambda n: (ids(10**6, n), ids(10**6, n))),
    "hashing": ("Hashing", {"num_bins": 1000}, lambda n: ids(10**6, n)),
    "lookup": ("StringLookup", {"vocabulary": _VOCABULARY}, lambda n: zipf_tokens(n, n)),
}


def layers_of(case: str) -> list[Any]:
    name, config, _ = CASES[case]
    return [getattr(module, name)(**config) for module in (kprep.layers, keras.layers)]


def same_batches(ours: list[Any], theirs: list[Any]) -> None:
    for pair in zip(ours, theirs, strict=True):
        same_values(*(np.asarray(keras.ops.convert_to_numpy(x)) for x in pair))


def in_tf_data(case: str) -> None:
    batch = tf.data.Dataset.from_tensors(CASES[case][2](1024)).repeat(64)

    def last_of(layer: Any) -> Callable[[], Any]:
        mapped = batch.map(lambda *x: layer(x if len(x) > 1 else x[0]))
        return lambda: [*itertools.islice(mapped.as_numpy_iterator(), 63, None)]

    compare(f"tf.data, {case}, 1,024 rows", *map(last_of, layers_of(case)), check=same_batches)


def in_training_step(case: str) -> None:
    x = keras.tree.map_structure(lambda ids: ids.reshape(1024, -1), CASES[case][2](1024))
    labels = np.zeros(1024, "float32")

    def step_with(layer: Any) -> Callable[[], Any]:
        inputs = keras.tree.map_structure(lambda a: keras.Input(a.shape[1:], dtype="int32"), x)
        encoded = layer(inputs)
        if layer.output_mode == "int":
            encoded = keras.layers.Embedding(1000, 8, "ones")(encoded)[:, 0]
        model = keras.Model(inputs, keras.layers.Dense(1, kernel_initializer="ones")(encoded))
        # A rate of zero keeps the two losses comparable.
        model.compile(keras.optimizers.SGD(0.0), "mse", jit_compile=layer.supports_jit)
        return lambda: np.asarray(model.train_on_batch(x, labels))

    ours, theirs = map(step_with, layers_of(case))
    name = f"training step, {case}, 1,024 rows"
    try:
        theirs()
    except Exception as error:
        ours()
        report(name, f"  Keras cannot run it ({type(error).__name__})")
    else:
        compare(name, ours, theirs)


def on_changing_sizes(case: str) -> None:
    """No size comes twice, so a compiler that works by shape is never spared."""
    make, is_text = CASES[case][2], case == "lookup"
    least = 32 if "hot" in case else 1000
    whole = make(least + 30_000 if least > 32 else 1032)
    orders = [iter(_sizes(least)) for _ in range(2)]

    def next_call(layer: Any, sizes: Any) -> Callable[[], Any]:
        def call() -> Any:
            rows = next(sizes)
            x = keras.tree.map_structure(lambda a: a[:rows], whole)
            return layer(x) if is_text else layer(x)

        return call

    compare(f"changing sizes, {case}", *map(next_call, layers_of(case), orders))
