"""The layers mapped over batches, in the same cached and parallel pipeline as Keras's."""

import contextlib
import io
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import kprep
from benchmarks.measure import compare, same_values
from benchmarks.pipelines import CASES, layers_of
from examples.flight_data import load_flights

Mapper = Callable[[Any], Any]
_BATCHES = 64
_CROSSES = [("origin", "dest"), ("carrier", "hour")]


def cached(columns: Any, batch_size: int) -> tf.data.Dataset:
    batches = tf.data.Dataset.from_tensor_slices((columns,)).batch(batch_size).cache()
    for _ in batches:
        pass
    return batches


def mapped(batches: tf.data.Dataset, function: Mapper) -> tf.data.Dataset:
    """Endless, and only every so many results reach Python, whose share would hide the rest."""
    options = tf.data.Options()
    # Or it would work ahead while the other library is being timed.
    options.experimental_optimization.inject_prefetch = False
    call = tf.autograph.experimental.do_not_convert(lambda x: function(x))
    return batches.repeat().map(call, tf.data.AUTOTUNE).shard(_BATCHES, 0).with_options(options)


def _one_op(batch: Any) -> tf.Tensor:
    return tf.size(tf.nest.flatten(batch)[0])


def beside_keras(
    case: str, batches: tf.data.Dataset, ours: Mapper, theirs: Mapper, shows_start: bool = False
) -> None:
    def check(got: tf.Tensor, want: tf.Tensor) -> None:
        # Keras gathers its statistics in float32.
        same_values(got.numpy(), want.numpy(), atol=1e-3)

    datasets = [mapped(batches, one) for one in (ours, theirs, _one_op)]
    iterators = [iter(dataset) for dataset in datasets]
    first, second, floor = (iterator.get_next for iterator in iterators)
    options: dict[str, Any] = {"check": check, "rounds": 9}
    compare(case, first, second, floor=floor, floor_name="a map of one op", **options)
    if shows_start:
        starts = [lambda one=one: next(iter(one)) for one in datasets[:2]]
        compare("  a new pass, up to its first batch", *starts, check=check, rounds=3)


def flights_space(strings: list[str], integers: list[str], crossing_dim: int) -> None:
    # Keras's layers take no missing strings.
    flights = load_flights().sample(_BATCHES * 1024, random_state=0).fillna({"tailnum": "?"})
    columns = {name: flights[name].to_numpy() for name in [*integers, *strings]}
    columns["distance"] = flights["distance"].to_numpy("float32")
    features = dict.fromkeys(strings, "string_categorical") | {"distance": "float_normalized"}
    features |= dict.fromkeys(integers, "integer_categorical")
    spaces = [
        kind(features, crosses=_CROSSES, crossing_dim=crossing_dim)
        for kind in (kprep.FeatureSpace, keras.utils.FeatureSpace)
    ]
    for space in spaces:
        # Keras's inner layers show progress bars whatever it is told.
        with contextlib.redirect_stdout(io.StringIO()):
            space.adapt(tf.data.Dataset.from_tensors(columns))
    case = f"flights FeatureSpace, width {len(spaces[0].get_feature_names_out()):,}, batch 256"
    beside_keras(case, cached(columns, 256), *spaces, shows_start=True)


def run() -> None:
    flights_space(["carrier", "origin", "dest", "tailnum"], ["flight", "day", "hour"], 1024)
    flights_space(["carrier", "origin", "dest"], ["month", "day", "hour", "minute"], 64)
    for size in (4096, 256):
        a, b = np.random.default_rng(0).integers(10**9, 10**10, (2, 8 * size))
        for case, columns in (("cross", (a, b)), ("hashing", a)):
            name = f"integer {case}, ten-digit ids, batch {size:,}"
            beside_keras(name, cached(columns, size), *layers_of(case), shows_start=size > 256)
    for case in ("multi_hot", "one_hot", "lookup"):
        beside_keras(f"{case}, batch 1,024", cached(CASES[case][2](8192), 1024), *layers_of(case))
