"""Tables into tensors, `adapt` on Ray beside Ray's own preprocessors, and `adapt` over files."""

import pathlib
import subprocess
import sys
import tempfile
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import tensorflow as tf

import kprep
from benchmarks.measure import compare, report
from benchmarks.scale_ray import local_ray
from examples.flight_data import load_flights

STRINGS = ["carrier", "tailnum", "origin", "dest", "time_hour"]
NUMBERS = ["dep_delay", "air_time", "distance", "hour"]
_ROWS_A_GROUP = 250_000


def lists_to_tensors() -> None:
    rng = np.random.default_rng(0)
    rows = [rng.integers(0, 1000, length).tolist() for length in rng.integers(0, 20, 100_000)]
    column = pa.array(rows)

    def same_lists(ours: Any, theirs: Any) -> None:
        np.testing.assert_array_equal(ours.values, theirs.values)
        np.testing.assert_array_equal(ours.row_splits, theirs.row_splits)

    compare(
        "100,000-row list column to a RaggedTensor",
        lambda: kprep.to_tf(column),
        lambda: tf.ragged.constant(rows, tf.int64),
        against="tf.ragged.constant",
        check=same_lists,
        rounds=3,
    )


def adapt_on_ray(ray: Any) -> None:
    from ray.data.preprocessors import OrdinalEncoder, StandardScaler

    # Ray's encoder refuses missing values.
    flights = load_flights()[STRINGS + NUMBERS].fillna({"tailnum": "none"})
    parts = np.array_split(np.arange(len(flights)), 8)
    table = pa.Table.from_pandas(flights, preserve_index=False).replace_schema_metadata()
    dataset = ray.data.from_arrow([table.take(part) for part in parts])

    def ours(strings: list[str], numbers: list[str]) -> dict[str, Any]:
        features = dict.fromkeys(strings, "string_categorical")
        space = kprep.FeatureSpace(features | dict.fromkeys(numbers, "float_normalized"))
        kprep.ray.adapt(space, dataset)
        return dict(space.preprocessors)

    def theirs(strings: list[str], numbers: list[str]) -> dict[str, Any]:
        encoder = OrdinalEncoder(strings).fit(dataset).stats_ if strings else {}
        return encoder | (StandardScaler(numbers).fit(dataset).stats_ if numbers else {})

    def same_statistics(layers: dict[str, Any], stats: dict[str, Any]) -> None:
        for name, layer in layers.items():
            if name in NUMBERS:
                got = [np.ravel(layer.get_weights()[0])[0], np.ravel(layer.get_weights()[1])[0]]
                want = [stats[f"mean({name})"], stats[f"std({name})"] ** 2]
                np.testing.assert_allclose(got, want, rtol=1e-5)
                continue
            tokens = stats[f"unique_values({name})"]
            tokens = tokens[0].to_pylist() if isinstance(tokens, tuple) else tokens
            np.testing.assert_array_equal(sorted(layer.get_vocabulary()[1:]), sorted(tokens))

    for case, against, columns in (
        ("5 string columns", "OrdinalEncoder", (STRINGS, [])),
        ("4 number columns", "StandardScaler", ([], NUMBERS)),
        ("all 9", "the two in turn", (STRINGS, NUMBERS)),
    ):
        compare(
            f"adapt on Ray, flights, {case}",
            lambda columns=columns: ours(*columns),
            lambda columns=columns: theirs(*columns),
            against=against,
            check=same_statistics,
        )


def write_rows(path: pathlib.Path, rows: int) -> None:
    rng = np.random.default_rng(0)
    cities = pa.array([f"city {number}" for number in range(10_000)])
    schema = pa.schema({"city": pa.string(), "shop": pa.int64(), "price": "f8", "km": "f8"})
    with pq.ParquetWriter(path, schema) as writer:
        for _ in range(rows // _ROWS_A_GROUP):
            city, shop = rng.integers(0, 10_000, (2, _ROWS_A_GROUP))
            price, km = rng.lognormal(size=(2, _ROWS_A_GROUP))
            writer.write_table(pa.table([cities.take(city), shop, price, km], schema))


def adapt_over_files() -> None:
    figures = []
    for rows in (1_000_000, 10_000_000):
        with tempfile.TemporaryDirectory() as folder:
            path = pathlib.Path(folder, "rows.parquet")
            write_rows(path, rows)
            # In a process of its own, which cannot reuse memory that this one has freed.
            command = [sys.executable, "-m", "benchmarks.scale_stream", str(path)]
            printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
        taken, before, peak = map(float, printed.split()[-3:])
        figures.append(np.array([taken, peak - before]))
        report(
            f"adapt over Parquet, {rows:,} rows x 4",
            f"{taken:7.2f} s  peak {peak:.0f} MB, {peak - before:.0f} MB above the start",
        )
    time, memory = figures[1] / figures[0]
    report("ten times the rows", f"{time:7.1f} x the time, {memory:.2f} x the added memory")


def run() -> None:
    lists_to_tensors()
    with local_ray() as ray:
        adapt_on_ray(ray)
    adapt_over_files()
