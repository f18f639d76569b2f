"""A recommender in service: its first prediction, lists of new lengths, and one record."""

import itertools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import keras
import numpy as np

import kprep
from benchmarks.measure import report, same_values, seconds

RECORD = {"user": 7, "movie": "m12", "genres": ["g1", "g4"], "job": "j3", "age": 31.0}
_LONGEST_HISTORY = 200
_SAVE = "import sys; from benchmarks import latency; latency.trained(False).save(sys.argv[1])"
_FIRST_CALLS = """
import sys, time
import kprep
from benchmarks.latency import RECORD

model = kprep.load_model(sys.argv[1], compile=sys.argv[2] == "True")
start = time.perf_counter()
for rows in (1, 2, 3):
    model.predict([RECORD] * rows, verbose=0)
print(time.perf_counter() - start)
"""


def trained(has_history: bool) -> Any:
    """Five features, perhaps the mean embedding of a history, and hidden layers of 128 and 64."""
    rng, rows, make = np.random.default_rng(0), 2000, kprep.FeatureSpace
    table = {
        "user": rng.integers(0, 600, rows),
        "movie": [f"m{n}" for n in rng.integers(0, 1000, rows)],
        "genres": [[f"g{n}" for n in pair] for pair in rng.integers(0, 20, (rows, 2))],
        "job": [f"j{n}" for n in rng.integers(0, 20, rows)],
        "age": rng.normal(35, 10, rows),
        "history": rng.integers(1, 1000, (rows, 8)),
    }
    features = {"user": "integer_categorical", "movie": "string_categorical"}
    features |= {"job": "string_categorical", "age": "float_normalized"}
    space = make({**features, "genres": make.string_categorical(output_mode="multi_hot")})
    space.adapt(table, verbose=0)
    inputs, x = space.get_inputs(), space.get_encoded_features()
    if has_history:
        inputs["history"] = keras.Input((None,), dtype="int64", name="history")
        ids = kprep.IntegerLookup(vocabulary=np.arange(1, 1000), mask_token=0)(inputs["history"])
        vectors = keras.layers.Embedding(1001, 16, mask_zero=True)(ids)
        x = keras.layers.Concatenate()([x, keras.layers.GlobalAveragePooling1D()(vectors)])
    for width in (128, 64):
        x = keras.layers.Dense(width, "relu")(x)
    model = kprep.Model(inputs, keras.layers.Dense(1)(x))
    model.compile("adam", "mse")
    model.fit(table, rng.normal(size=rows), 500, verbose=0)
    return model


def one_record() -> None:
    model = trained(False)
    preprocess, core = kprep.split(model)
    core.compile(jit_compile=model.jit_compile)
    encoded = keras.ops.convert_to_numpy(preprocess(RECORD))
    same_values(model.predict_on_batch(RECORD), core.predict_on_batch(encoded))
    # Each call gets another record, as in service.
    records = itertools.cycle(
        [{**RECORD, "user": n % 600, "movie": f"m{n}", "age": 18 + n / 20} for n in range(1000)]
    )
    alone, whole, scored = seconds(
        lambda: core.predict_on_batch(encoded),
        lambda: model.predict_on_batch(next(records)),
        lambda: model.score(next(records)),
    )
    for case, taken in (("predict_on_batch, 1 record", whole), ("score, 1 record", scored)):
        report(case, f"{taken / alone:7.2f} x the time of the core  ({taken * 1e3:.3f} ms)")


def new_lengths() -> None:
    model = trained(True)

    def each_length() -> np.ndarray:
        ends = [time.perf_counter()]
        for length in range(1, _LONGEST_HISTORY + 1):
            model.predict_on_batch({**RECORD, "history": list(range(1, length + 1))})
            ends.append(time.perf_counter())
        return np.diff(ends)

    first, again = each_length(), each_length()
    slow = np.count_nonzero(first > 20 * np.median(again))
    result = f"{slow:7} calls took over 20 x the usual time  ({np.median(first) * 1e3:.3f} ms)"
    report(f"1 record, each of {_LONGEST_HISTORY} new lengths of a list", result)


def first_predictions() -> None:
    def python(backend: str, *arguments: Any) -> bytes:
        environment = {**os.environ, "KERAS_BACKEND": backend}
        return subprocess.check_output([sys.executable, "-c", *arguments], env=environment)

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.keras")
        python("jax", _SAVE, path)
        compiled, bare = (float(python("torch", _FIRST_CALLS, path, x)) for x in ("True", "False"))
    result = f"{compiled / bare:7.2f} x the time with compile=False  ({compiled:.3f} s)"
    report("First predict of 3 sizes, of a model saved on jax", result)


def run() -> None:
    one_record()
    new_lengths()
    if keras.backend.backend() == "torch":
        first_predictions()
