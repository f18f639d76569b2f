"""FeatureSpace beside Keras's and scikit-learn's, and what raw input costs an epoch."""

import contextlib
import io
from typing import Any

import keras
import numpy as np
import pandas as pd
from sklearn.compose import ColumnTransformer
from sklearn.preprocessing import OrdinalEncoder, StandardScaler

import kprep
from benchmarks.measure import compare, report, same_values, seconds
from examples.flight_data import is_late, load_flights

STRINGS = ["carrier", "tailnum", "origin", "dest", "time_hour"]
NUMBERS = ["distance", "sched_dep_time", "sched_arr_time", "hour"]


def wide_table(rows: int) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """13 string columns and 7 of numbers, and their features."""
    rng = np.random.default_rng(0)
    words = np.array([f"value {n}" for n in range(50)], object)
    table = {f"s{n}": words[rng.integers(0, 50, rows)] for n in range(13)}
    table |= {f"x{n}": rng.normal(size=rows).astype("float32") for n in range(7)}
    return table, {
        name: "string_categorical" if name[0] == "s" else "float_normalized" for name in table
    }


def beside_keras() -> None:
    table, features = wide_table(50_000)
    frame = pd.DataFrame(table)
    spaces: dict[Any, Any] = {}

    def adapted(kind: Any, data: Any) -> Any:
        spaces[kind] = kind(features)
        # Keras's inner layers show progress bars whatever it is told.
        with contextlib.redirect_stdout(io.StringIO()):
            spaces[kind].adapt(data, verbose=0)
        return spaces[kind]

    def first(rows: int) -> dict[str, np.ndarray]:
        return {name: values[:rows] for name, values in table.items()}

    def same_outputs(ours: Any, theirs: Any) -> None:
        """Keras gathers its statistics in float32, so only NumPy can judge the numbers closely."""
        ours = keras.ops.convert_to_numpy(ours)
        numbers = frame.select_dtypes("number").to_numpy("float64")
        scaled = (numbers - numbers.mean(0)) / numbers.std(0)
        same_values(ours[:, -7:], scaled[: len(ours)])
        same_values(ours, theirs, atol=1e-3)

    compare(
        "FeatureSpace.adapt, 50,000 rows x 20 columns",
        lambda: adapted(kprep.FeatureSpace, frame),
        lambda: adapted(keras.utils.FeatureSpace, table),
        check=lambda ours, theirs: same_outputs(ours(first(99)), theirs(first(99))),
        once=True,
    )
    ours, theirs = spaces[kprep.FeatureSpace], spaces[keras.utils.FeatureSpace]
    for rows in (1, 4096):
        x = first(rows)
        compare(
            f"FeatureSpace call, {rows:,} x 20",
            lambda x=x: ours(x),
            lambda x=x: theirs(x),
            check=same_outputs,
        )


def beside_scikit_learn(flights: pd.DataFrame) -> None:
    def our_fit() -> Any:
        features = {
            name: kprep.FeatureSpace.string_categorical(output_mode="int") for name in STRINGS
        }
        space = kprep.FeatureSpace(features | dict.fromkeys(NUMBERS, "float_normalized"), "dict")
        space.adapt(flights)
        return space

    def their_fit() -> Any:
        steps = [("ids", OrdinalEncoder(), STRINGS), ("scaled", StandardScaler(), NUMBERS)]
        return ColumnTransformer(steps).fit(flights)

    def same_columns(ours: Any, theirs: np.ndarray) -> None:
        """The two number their categories in other orders, so the ids must pair off one to one."""
        for place, name in enumerate(STRINGS + NUMBERS):
            got, want = keras.ops.convert_to_numpy(ours[name])[:, 0], theirs[:, place]
            if name in NUMBERS:
                same_values(got, want)
                continue
            pairs = pd.DataFrame({"ours": got, "theirs": want}).drop_duplicates()
            if not (pairs["ours"].is_unique and pairs["theirs"].is_unique):
                raise AssertionError(f"The ids of {name} differ.")

    options: dict[str, Any] = {"against": "scikit-learn", "rounds": 7}
    compare(
        "flights, fit",
        our_fit,
        their_fit,
        check=lambda ours, theirs: same_columns(ours(flights), theirs.transform(flights)),
        **options,
    )
    space, transformer = our_fit(), their_fit()
    ours, theirs = (lambda: space(flights)), (lambda: transformer.transform(flights))
    compare("flights, transform", ours, theirs, check=same_columns, **options)


def epoch(case: str, table: pd.DataFrame, labels: np.ndarray) -> None:
    space = kprep.FeatureSpace.from_data(table)
    hidden = keras.layers.Dense(64, "relu")(space.get_encoded_features())
    model = kprep.Model(space.get_inputs(), keras.layers.Dense(1, "sigmoid")(hidden))
    preprocess, core = kprep.split(model)
    encoded = keras.ops.convert_to_numpy(preprocess(table))
    jobs = []
    for one, x in ((model, table), (core, encoded)):
        one.compile("adam", "binary_crossentropy")
        jobs.append(lambda one=one, x=x: one.fit(x, labels, batch_size=256, verbose=0))
        jobs[-1]()
    raw, ready = seconds(*jobs, rounds=5)
    report(
        f"an epoch on {case}, width {encoded.shape[1]:,}",
        f"{raw / ready:7.2f} x the time on encoded arrays",
    )


def run() -> None:
    beside_keras()
    flights = load_flights()
    beside_scikit_learn(flights)
    labels, columns = (
        is_late(flights).to_numpy("float32"),
        ["carrier", "origin", "dest", "hour", "distance"],
    )
    epoch("all flights", flights[columns], labels)
    # Too large to encode at once, so it is encoded beside the training step.
    epoch("80,000 flights", flights[[*columns, "tailnum"]][:80_000], labels[:80_000])
