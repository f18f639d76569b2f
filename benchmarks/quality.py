"""One fixed network on `FeatureSpace.from_data(table, label=...)`, against gradient boosting.

python -m benchmarks.quality                      # three tables
python -m benchmarks.quality all
python -m benchmarks.quality houses.csv price --drop id
"""

import argparse
import functools
import statistics
from collections.abc import Mapping

import keras
import numpy as np
import pandas as pd

import kprep
from benchmarks.measure import report, seconds
from benchmarks.quality_peers import PEERS
from benchmarks.quality_scores import Split
from benchmarks.quality_tables import QUICK_TASKS, TASKS, Task


def network_predictions(split: Split, space: kprep.FeatureSpace, seed: int = 0) -> np.ndarray:
    """Nothing in it is tuned by table."""
    keras.utils.set_random_seed(seed)
    x = space.get_encoded_features()
    for _ in range(2):
        x = keras.layers.Dropout(0.1)(keras.layers.Dense(256, "relu")(x))
    y, mean, deviation = split.train[split.label], 0.0, 1.0
    if not split.has_classes:
        mean, deviation = y.mean(), y.std()
        y, last, loss = (y - mean) / deviation, keras.layers.Dense(1), "mse"
    elif y.nunique() == 2:
        y, last, loss = y == max(y), keras.layers.Dense(1, "sigmoid"), "binary_crossentropy"
    else:
        last, loss = keras.layers.Dense(y.nunique(), "softmax"), "sparse_categorical_crossentropy"
        y = np.unique(y, return_inverse=True)[1]
    model = kprep.Model(space.get_inputs(), last(x))
    model.compile(keras.optimizers.AdamW(1e-3), loss)
    stop = keras.callbacks.EarlyStopping(patience=5, restore_best_weights=True)
    model.fit(split.train, y, 256, epochs=100, verbose=0, callbacks=[stop], validation_split=0.1)
    return model.predict(split.test, batch_size=4096, verbose=0) * deviation + mean


def run(tasks: Mapping[str, Task] = QUICK_TASKS, seeds: int = 1) -> None:
    names = ["rows", "no label", *PEERS, "with label", "peer / ours"]
    print(f"{'error on':16}" + "".join(f"{name:>13}" for name in names))
    ratios = []
    for name, task in tasks.items():
        split = Split.of(task.load(), task.label, task.rows)
        plain = kprep.FeatureSpace.from_data(split.train, {task.label: None}, verbose=0)
        space = kprep.FeatureSpace.from_data(split.train, label=task.label, verbose=0)
        without, ours = (
            statistics.mean(split.error(network_predictions(split, one, n)) for n in range(seeds))
            for one in (plain, space)
        )
        peers = [split.error(predict(*split.for_peers())) for predict in PEERS.values()]
        ratios.append(min(peers) / ours)
        errors = "".join(f"{error:13.4f}" for error in (without, *peers, ours))
        print(f"{name:16}{len(split.train) + len(split.test):13,}{errors}{ratios[-1]:13.2f}")
    mean = statistics.geometric_mean(ratios)
    print(f"Geometric mean of the better peer's error over ours: {mean:.3f}")
    for name, task in tasks.items():
        report(f"from_data with a label, {name}", _cost(task.load(), task.label))


def _cost(table: pd.DataFrame, label: str) -> str:
    from_data = functools.partial(kprep.FeatureSpace.from_data, verbose=0)
    features = table.drop(columns=label)
    without, ours = seconds(
        lambda: from_data(features), lambda: from_data(table, label=label), rounds=3
    )
    return f"{ours / without:7.1f} x the time with none ({ours * 1e3:.0f} ms, {len(table):,} rows)"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quality", description=__doc__)
    parser.add_argument("table", nargs="?", help=f"a CSV or Parquet file, or one of {list(TASKS)}")
    parser.add_argument("label", nargs="?", help="the label's column, for a file")
    parser.add_argument("--drop", nargs="*", default=[], help="columns to leave out")
    parser.add_argument("--rows", type=int, help="use a random sample of this many")
    parser.add_argument("--seeds", type=int, default=1, help="average this many networks' errors")
    given = parser.parse_args()
    if given.table in (None, "all"):
        return run(TASKS if given.table else QUICK_TASKS, given.seeds)
    if given.table in TASKS:
        task = TASKS[given.table]
    elif given.label is None:
        parser.error("name the label's column after the file")
    else:
        read = pd.read_parquet if given.table.endswith(".parquet") else pd.read_csv
        task = Task(lambda: read(given.table), given.label, None)
    rows, label = given.rows or task.rows, given.label or task.label
    run(
        {given.table[-15:]: Task(lambda: task.load().drop(columns=given.drop), label, rows)},
        given.seeds,
    )


if __name__ == "__main__":
    main()
