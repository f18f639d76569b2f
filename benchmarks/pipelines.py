"""The layers in a training step, on batches of changing size, and at the first call."""

import json
import subprocess
import sys
import time
import warnings
import zlib
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import kprep
from benchmarks.learned import zipf_tokens
from benchmarks.measure import compare, finish, report, report_ratio, same_values

_VOCABULARY = [f"w{rank}" for rank in range(1, 10_001)]
# Most ids below this have nine or ten digits, and jax can hold them.
_TOP = 2**31 - 1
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
    "cross": ("HashedCrossing", {"num_bins": 1000}, lambda n: (ids(_TOP, n), ids(_TOP, n))),
    "hashing": ("Hashing", {"num_bins": 1000}, lambda n: ids(_TOP, n)),
    "lookup": ("StringLookup", {"vocabulary": _VOCABULARY}, lambda n: zipf_tokens(n, n)),
}


def layers_of(case: str) -> list[Any]:
    name, config, _ = CASES[case]
    return [getattr(module, name)(**config) for module in (kprep.layers, keras.layers)]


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
    """No size comes twice, so whatever compiles for each shape does so at every call."""
    sizes = _rng.permutation(np.arange(1, 2048))[:41].tolist()
    layers, times = layers_of(case), np.zeros((len(sizes), 2))
    for taken, rows in zip(times, sizes, strict=True):
        x, outputs = on_backend(CASES[case][2](rows)), []
        for index, layer in enumerate(layers):
            start = time.perf_counter()
            outputs.append(finish(layer(x)))
            taken[index] = time.perf_counter() - start
        same_values(*outputs)
    # The first call has its own figure.
    report_ratio(f"a new size at each call, {case}", *times[1:].mean(0))


def on_backend(x: Any) -> Any:
    is_text = isinstance(x, np.ndarray) and x.dtype == object
    return x if is_text else keras.tree.map_structure(keras.ops.convert_to_tensor, x)


def first_calls() -> None:
    """Each library in a process of its own, as the first would start the backend for both."""
    command = [sys.executable, "-m", "benchmarks.pipelines"]
    ours, theirs = (
        json.loads(subprocess.check_output([*command, library]).splitlines()[-1])
        for library in ("kprep", "keras")
    )
    for case, (taken, checksum) in ours.items():
        same_values(np.array(checksum), np.array(theirs[case][1]))
        report_ratio(f"making it and the first call, {case}", taken, theirs[case][0])


def time_first_calls(library: str) -> dict[str, tuple[float, int]]:
    module = kprep.layers if library == "kprep" else keras.layers
    # What any program that uses the backend has paid for already.
    finish(keras.layers.Identity()(keras.ops.zeros(1)))
    tf.constant(0)
    results = {}
    for case, rows in [*((case, 1024) for case in CASES), ("cross", 2**18), ("hashing", 2**18)]:
        name, config, make = CASES[case]
        x = on_backend(make(rows))
        start = time.perf_counter()
        output = finish(getattr(module, name)(**config)(x))
        taken = time.perf_counter() - start
        checksum = zlib.crc32(keras.ops.convert_to_numpy(output).astype("int64").tobytes())
        results[f"{case}, {rows:,} rows"] = (taken, checksum)
    return results


def run() -> None:
    for measure in (in_training_step, on_changing_sizes):
        for case in CASES:
            # No step that is compiled takes strings.
            if (measure, case) != (in_training_step, "lookup"):
                measure(case)
    first_calls()


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "Explicitly requested dtype")
    print(json.dumps(time_first_calls(sys.argv[1])))
