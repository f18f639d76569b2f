"""FeatureSpace beside Keras's, scikit-learn's and Polars, and what raw input costs an epoch."""

import contextlib
import functools
import io
from typing import Any

import keras
import numpy as np
import pandas as pd
import polars as pl
import tensorflow as tf
from sklearn.compose import ColumnTransformer
from sklearn.preprocessing import OrdinalEncoder, StandardScaler

import kprep
from benchmarks.measure import Job, compare, report, same_values, seconds
from examples.flight_data import is_late, load_flights

STRINGS = ["carrier", "tailnum", "origin", "dest", "time_hour"]
NUMBERS = ["distance", "sched_dep_time", "sched_arr_time", "hour"]


def wide_table(rows: int, values: int = 50) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """13 columns of ten-byte strings, with so many `values` each; 7 of numbers; their features."""
    rng = np.random.default_rng(0)
    words = np.array([f"val-{n:06}" for n in rng.choice(10**6, values, replace=False)], object)
    table = {f"s{n}": words[rng.integers(0, values, rows)] for n in range(13)}
    table |= {f"x{n}": rng.normal(size=rows).astype("float32") for n in range(7)}
    return table, {
        name: "string_categorical" if name[0] == "s" else "float_normalized" for name in table
    }


def polars_fit(frame: pl.DataFrame) -> dict[str, Any]:
    """The bare work of `adapt`: values by their counts, and means and deviations."""
    strings, numbers = pl.col(pl.String), pl.exclude(pl.String)
    ranked = strings.value_counts(sort=True).implode()
    return frame.select(ranked, numbers.mean(), numbers.std(0).name.suffix(" deviation")).to_dict()


def polars_ids(frame: pl.DataFrame) -> Job:
    """The bare work of a call that gives ids and standardised numbers."""
    steps = [
        pl.col(x.name).cast(pl.Enum(x.unique().drop_nulls()), strict=False).to_physical()
        if x.dtype == pl.String
        else (pl.col(x.name) - x.mean()) / x.std(0)
        for x in frame
    ]
    return lambda: frame.select(steps)


def adapted(space: Any, data: Any) -> Any:
    # Keras's inner layers show progress bars whatever it is told.
    with contextlib.redirect_stdout(io.StringIO()):
        space.adapt(data, verbose=0)
    return space


def beside_keras(case: str, table: dict[str, np.ndarray], features: dict[str, str]) -> None:
    """Keras adapts to batches, cut as it goes or cached already, and kprep to a DataFrame."""
    frame, names = pd.DataFrame(table), sorted(table)
    uncached = tf.data.Dataset.from_tensor_slices(table).batch(4096)
    batches = uncached.cache()
    kinds, bare = (kprep.FeatureSpace, keras.utils.FeatureSpace), pl.from_pandas(frame)
    ours, theirs = (adapted(kind(features), batches) for kind in kinds)

    def first(rows: int) -> dict[str, np.ndarray]:
        return {name: values[:rows] for name, values in table.items()}

    def same_outputs(ours: Any, theirs: Any) -> None:
        # Keras gathers its statistics in float32.
        for pair in zip(*map(keras.tree.flatten, (ours, theirs)), strict=True):
            same_values(*(keras.ops.convert_to_numpy(x)[:256] for x in pair), atol=1e-3)

    for kind_of_batches, data in (("batches", uncached), ("cached batches", batches)):
        compare(
            f"{case}, adapt, {len(frame):,} x {len(names)}, {kind_of_batches}",
            lambda: adapted(ours, frame),
            functools.partial(adapted, theirs, data),
            check=lambda ours, theirs: same_outputs(ours(first(99)), theirs(first(99))),
            floor=lambda: polars_fit(bare),
            floor_name="Polars",
            rounds=3,
        )
    options: dict[str, Any] = {"check": same_outputs, "rounds": 5}
    width = len(ours.get_feature_names_out())
    for rows in (1, 4096):
        jobs = [functools.partial(space, first(rows)) for space in (ours, theirs)]
        compare(f"{case}, a call, {rows:,} x {width:,} out", *jobs, **options)
    if keras.backend.backend() == "tensorflow":
        jobs = [functools.partial(tf.function(space), first(1)) for space in (ours, theirs)]
        compare(f"{case}, a call on 1 row, both in tf.function", *jobs, **options)

    def giving_ids(kind: Any) -> Job:
        strings = [name for name in names if features[name] == "string_categorical"]
        as_ids = {name: kind.string_categorical(output_mode="int") for name in strings}
        return functools.partial(adapted(kind(features | as_ids, "dict"), batches), first(4096))

    floor: dict[str, Any] = {"floor": polars_ids(bare[:4096]), "floor_name": "Polars"}
    compare(f"{case}, 4,096 rows to ids", *map(giving_ids, kinds), **floor, **options)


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

    options: dict[str, Any] = {"against": "scikit-learn", "rounds": 5, "floor_name": "Polars"}
    bare = pl.from_pandas(flights[STRINGS + NUMBERS])
    compare(
        "flights, fit",
        our_fit,
        their_fit,
        check=lambda ours, theirs: same_columns(ours(flights), theirs.transform(flights)),
        floor=lambda: polars_fit(bare),
        **options,
    )
    space, transformer = our_fit(), their_fit()
    ours, theirs = (lambda: space(flights)), (lambda: transformer.transform(flights))
    compare(
        "flights, transform", ours, theirs, check=same_columns, floor=polars_ids(bare), **options
    )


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
    flights = load_flights()
    beside_keras("5,000 values", *wide_table(50_000, 5000))
    # Keras's layers take no missing strings.
    table = {name: flights[name].fillna("?").to_numpy(object) for name in STRINGS}
    table |= {name: flights[name].to_numpy("float32") for name in NUMBERS}
    features = {
        name: "string_categorical" if name in STRINGS else "float_normalized" for name in table
    }
    beside_keras("flights", table, features)
    beside_scikit_learn(flights)
    labels, columns = (
        is_late(flights).to_numpy("float32"),
        ["carrier", "origin", "dest", "hour", "distance"],
    )
    epoch("all flights", flights[columns], labels)
    # Too large to encode at once, so it is encoded beside the training step.
    epoch("80,000 flights", flights[[*columns, "tailnum"]][:80_000], labels[:80_000])
