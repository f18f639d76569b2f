"""An epoch on one-hot features beside Keras at its best, and the memory that `fit` takes."""

import contextlib
import io
import json
import subprocess
import sys
from typing import Any

import keras
import numpy as np
import pandas as pd
import psutil
import tensorflow as tf

import kprep
from benchmarks.measure import finish, report, report_ratio, resident_bytes, same_values, seconds
from examples.flight_data import is_late, load_flights

ROWS, BATCH, UNITS = 51_200, 256, 64
STRINGS = ["carrier", "origin", "dest", "tailnum"]
INTEGERS = ["flight", "day", "hour"]
CROSSES = [("origin", "dest"), ("carrier", "hour")]
WIDE = 1_000_000


def flights() -> tuple[pd.DataFrame, np.ndarray]:
    table = load_flights().sample(ROWS, random_state=0)
    # Keras's layers take no missing strings.
    columns = table[[*STRINGS, *INTEGERS, "distance"]].fillna({"tailnum": "?"})
    return columns.astype({"distance": "float32"}), is_late(table).to_numpy("float32")


def space_of(kind: Any, output_mode: str = "concat") -> Any:
    features = dict.fromkeys(STRINGS, "string_categorical") | {"distance": "float_normalized"}
    features |= dict.fromkeys(INTEGERS, "integer_categorical")
    return kind(features, output_mode, CROSSES, crossing_dim=1024)


def network(x: Any) -> Any:
    keras.utils.set_random_seed(0)
    return keras.layers.Dense(1, "sigmoid")(keras.layers.Dense(UNITS, "relu")(x))


def our_model(table: pd.DataFrame) -> kprep.Model:
    space = space_of(kprep.FeatureSpace)
    space.adapt(table, verbose=0)
    model = kprep.Model(space.get_inputs(), network(space.get_encoded_features()))
    model.compile("adam", "binary_crossentropy")
    return model


def their_model(table: pd.DataFrame, labels: np.ndarray) -> tuple[keras.Model, tf.data.Dataset]:
    """Its batches are encoded once and kept, and it is spared the shuffle."""
    columns = {name: table[name].to_numpy() for name in table}
    rows = tf.data.Dataset.from_tensor_slices((columns, labels))
    space = space_of(keras.utils.FeatureSpace)
    with contextlib.redirect_stdout(io.StringIO()):
        space.adapt(rows.batch(ROWS).map(lambda x, _: x), verbose=0)
    encoded = rows.batch(BATCH).map(lambda x, y: (space(x), y), tf.data.AUTOTUNE)
    inputs = keras.Input(encoded.element_spec[0].shape[1:])
    model = keras.Model(inputs, network(inputs))
    model.compile("adam", "binary_crossentropy")
    # Each epoch would end by waiting for the thread that tunes, for up to a second.
    options = tf.data.Options()
    options.autotune.enabled = False
    return model, encoded.cache().prefetch(8).with_options(options)


def flights_epoch() -> None:
    table, labels = flights()
    ours, (theirs, batches) = our_model(table), their_model(table, labels)
    losses = [
        ours.fit(table, labels, BATCH, verbose=0, shuffle=False).history["loss"],
        theirs.fit(batches, verbose=0, shuffle=False).history["loss"],
    ]
    same_values(*map(np.array, losses), atol=1e-3)
    ours.fit(table, labels, BATCH, verbose=0)
    times = seconds(
        lambda: ours.fit(table, labels, BATCH, verbose=0),
        lambda: theirs.fit(batches, verbose=0, shuffle=False),
        rounds=5,
    )
    report_ratio(f"flights epoch, width {theirs.input_shape[1]:,}", *times)


def fit_memory(optimizer: str) -> tuple[int, int]:
    """The most that a wide model and its `fit` add to the process, and its variables' bytes."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"user": rng.integers(0, 2**40, 8 * BATCH)})
    labels = rng.integers(0, 2, len(table))

    def made(width: int) -> kprep.Model:
        space = kprep.FeatureSpace({"user": kprep.FeatureSpace.integer_hashed(width)})
        model = kprep.Model(space.get_inputs(), network(space.get_encoded_features()))
        model.compile(optimizer, "binary_crossentropy")
        # The temporaries of Keras's initializer are no part of `fit`.
        for weight in model.weights:
            finish(weight.value)
        return model

    # What the backend loads at its first step is the process's own.
    made(1000).fit(table, labels, BATCH, verbose=0)
    own = psutil.Process().memory_info().rss
    model = made(WIDE)
    _, most = resident_bytes(lambda: model.fit(table, labels, BATCH, verbose=0))
    variables = [*model.trainable_variables, *model.optimizer.variables]
    return most - own, sum(4 * int(np.prod(variable.shape)) for variable in variables)


def peak_memory(optimizer: str) -> None:
    """In a process of its own, which has no freed memory to use again."""
    output = subprocess.check_output([sys.executable, "-m", "benchmarks.training", optimizer])
    added, variables = json.loads(output.splitlines()[-1])
    report(
        f"peak memory of fit, width {WIDE:,}, {optimizer}",
        f"{added / variables:7.2f} x the kernel and optimizer state  ({added / 2**20:,.0f} MiB)",
    )


def run() -> None:
    flights_epoch()
    for optimizer in ("adam", "adagrad"):
        peak_memory(optimizer)


if __name__ == "__main__":
    print(json.dumps(fit_memory(sys.argv[1])))
