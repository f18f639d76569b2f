"""One row through an exported FeatureSpace, in a process with no TensorFlow or Keras."""

import contextlib
import io
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import keras
import numpy as np

import kprep
from benchmarks.measure import report, same_values, seconds
from benchmarks.tables import wide_table

_SERVER = """
import json, statistics, sys, time
import numpy as np
import onnxruntime

options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
session = onnxruntime.InferenceSession(sys.argv[1], options)
dtypes = {"tensor(string)": object, "tensor(int64)": "int64", "tensor(double)": "float64"}
inputs = [(x.name, dtypes[x.type]) for x in session.get_inputs()]
record, times = json.loads(sys.argv[2]), []
for _ in range(2000):
    start = time.perf_counter()
    (output,) = session.run(None, {name: np.array([[record[name]]], t) for name, t in inputs})
    times.append(time.perf_counter() - start)
assert not {"tensorflow", "keras"} & set(sys.modules)
print(json.dumps([statistics.median(times), output.tolist()]))
"""


def served(space: Any, record: dict[str, Any]) -> tuple[float, np.ndarray]:
    """The median time from a record of Python values to its output, and that output."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "space.onnx")
        kprep.onnx.export(space, path)
        printed = subprocess.check_output(
            [sys.executable, "-c", _SERVER, path, json.dumps(record)],
            env={**os.environ, "ORT_DISABLE_TELEMETRY": "1"},
        )
    taken, output = json.loads(printed)
    return taken, np.array(output, "float32")


def compare_serving(case: str, table: dict[str, np.ndarray], features: Any, **options: Any) -> None:
    table = {name: table[name] for name in features}
    ours, theirs = (
        kind(features, **options) for kind in (kprep.FeatureSpace, keras.utils.FeatureSpace)
    )
    # Keras's inner layers show progress bars whatever it is told.
    with contextlib.redirect_stdout(io.StringIO()):
        for space in (ours, theirs):
            space.adapt(table, verbose=0)
    row = {name: values[:1] for name, values in table.items()}
    our_time, output = served(ours, {name: values.tolist()[0] for name, values in row.items()})
    same_values(output, theirs(row))
    (their_time,) = seconds(lambda: theirs(row))
    times = f"{our_time * 1e3:.3f} ms against {their_time * 1e3:.1f} ms"
    report(case, f"{their_time / our_time:7.1f} x Keras  ({times})")


def run() -> None:
    table, features = wide_table(2000)
    compare_serving("onnxruntime, 1 row x 20 columns", table, features)
    table["user"] = np.arange(2000) * 1009
    hashed = {"s0": "string_categorical", "s1": "string_hashed", "user": "integer_hashed"}
    compare_serving(
        "onnxruntime, 1 row, a lookup, 2 hashes and a cross", table, hashed, crosses=[("s0", "s1")]
    )
