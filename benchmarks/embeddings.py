"""Training 26 tables by rows, beside Keras's dense updates, and as the tables grow."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np

import kprep
from benchmarks.measure import report, report_ratio, same_values, seconds

TABLES, ROWS, WIDTH, BATCH = 26, 100_000, 16, 1024
NAMES = [f"id{number}" for number in range(TABLES)]
OUR_STEPS, THEIR_STEPS = 100, 10


def click_model(kind: Any, rows: int) -> Any:
    keras.utils.set_random_seed(0)
    inputs = {name: keras.Input((), dtype="int32", name=name) for name in NAMES}
    vectors = [keras.layers.Embedding(rows, WIDTH)(x) for x in inputs.values()]
    hidden = keras.layers.Dense(64, "relu")(keras.layers.Concatenate()(vectors))
    model = kind(inputs, keras.layers.Dense(1, "sigmoid")(hidden))
    by_rows = {"embedding_optimizer": keras.optimizers.Adagrad(1.0)} if kind is kprep.Model else {}
    model.compile(keras.optimizers.Adagrad(1.0), "binary_crossentropy", **by_rows)
    return model


def epoch(model: Any, rows: int, steps: int) -> Callable[[], Any]:
    """A job that has been run once, so that its step is compiled."""
    rng = np.random.default_rng(0)
    x = {name: rng.integers(0, rows, steps * BATCH, "int32") for name in NAMES}
    y = rng.integers(0, 2, steps * BATCH).astype("float32")

    def job() -> None:
        model.fit(x, y, batch_size=BATCH, verbose=0)

    job()
    return job


def seconds_a_step(*cases: tuple[Any, int, int]) -> list[float]:
    """Less what a call of `fit` costs, which would weigh more on Keras's shorter epoch."""
    jobs = [epoch(model, rows, n) for model, rows, steps in cases for n in (1 + steps, 1)]
    times = np.reshape(seconds(*jobs, rounds=3), (-1, 2))
    return ((times[:, 0] - times[:, 1]) / [steps for *_, steps in cases]).tolist()


def check_same_step(ours: Any, theirs: Any) -> None:
    """With no id twice, as on TensorFlow Keras's Adagrad squares each of an id's gradients."""
    x = dict.fromkeys(NAMES, np.arange(BATCH, dtype="int32"))
    for model in (ours, theirs):
        model.train_on_batch(x, np.ones(BATCH, "float32"))
    for our_weight, their_weight in zip(ours.weights, theirs.weights, strict=True):
        same_values(our_weight, their_weight, atol=1e-6)


def run() -> None:
    ours, theirs = click_model(kprep.Model, ROWS), click_model(keras.Model, ROWS)
    check_same_step(ours, theirs)
    grown = click_model(kprep.Model, 10 * ROWS)
    small, large, dense = seconds_a_step(
        (ours, ROWS, OUR_STEPS), (grown, 10 * ROWS, OUR_STEPS), (theirs, ROWS, THEIR_STEPS)
    )
    case = f"a step, {TABLES} tables of {ROWS:,} x {WIDTH}, Adagrad"
    report_ratio(case, small, dense)
    report(
        f"a step, as they grow to {10 * ROWS:,} rows",
        f"{large / small:7.2f} x the time  ({large * 1e3:.3f} ms)",
    )
