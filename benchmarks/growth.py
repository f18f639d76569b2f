"""Time and peak memory when one size of a job grows tenfold."""

import ctypes
import gc
import json
import os
import platform
import subprocess
import sys
from collections.abc import Callable

import numpy as np
import pandas as pd
import pyarrow as pa

import kprep
from benchmarks.measure import Job, finish, report, resident_bytes, seconds

# With these, freed memory goes back to the system at once, so that each job shows its own.
_RETURN_FREED_MEMORY = {
    "MALLOC_MMAP_THRESHOLD_": "65536",
    "ARROW_DEFAULT_MEMORY_POOL": "system",
    "PYTHONMALLOC": "malloc",
}
_rng = np.random.default_rng(0)


def words(rows: int, distinct: int) -> pa.Array:
    pool = pa.array([f"item {number}" for number in range(distinct)])
    return pool.take(_rng.integers(0, distinct, rows))


def lists(rows: int, length: int, items: Callable[[int], pa.Array]) -> pa.Array:
    """Lists of unequal lengths, which average `length`."""
    ends = np.cumsum(_rng.integers(0, 2 * length + 1, rows))
    return pa.ListArray.from_arrays(np.append(0, ends), items(int(ends[-1])))


def table(rows: int, columns: int) -> pd.DataFrame:
    strings = {f"s{n}": words(rows, 20).to_pandas() for n in range(columns // 2)}
    return pd.DataFrame(strings | {f"x{n}": _rng.normal(size=rows) for n in range(columns // 2)})


def calling(layer: Callable[[object], object], x: object) -> Job:
    return lambda: layer(x)


def adapting(rows: int, distinct: int) -> Job:
    x = words(rows, distinct)
    return lambda: kprep.StringLookup().adapt(x, verbose=0)


def looking_up(rows: int, distinct: int) -> Job:
    """With the making of the layer, whose tables grow with the vocabulary."""
    x, vocabulary = words(rows, distinct), words(distinct, distinct).unique()
    return lambda: kprep.StringLookup(vocabulary=vocabulary)(x)


def counting(rows: int, length: int) -> Job:
    x = lists(rows, length, lambda size: pa.array(_rng.integers(0, 100, size)))
    return calling(kprep.CategoryEncoding(100, "count"), x)


def crossing(rows: int, length: int) -> Job:
    x = (lists(rows, length, lambda size: words(size, 1000)), _rng.integers(0, 1000, rows))
    return calling(kprep.HashedCrossing(10**6, "multi_hot", sparse=True), x)


def reading_texts(rows: int, length: int) -> Job:
    texts = [" ".join(row) for row in lists(rows, length, lambda n: words(n, 1000)).to_pylist()]
    layer = kprep.TextVectorization(output_mode="tf_idf")
    return lambda: layer.adapt(texts, verbose=0)


def choosing(rows: int, columns: int) -> Job:
    x = table(rows, columns)
    return lambda: kprep.FeatureSpace.from_data(x, verbose=0)


def encoding(rows: int, columns: int) -> Job:
    x = table(rows, columns)
    return calling(kprep.FeatureSpace.from_data(x, verbose=0, sparse=True), x)


# Each makes the job for a factor of 1 or 10.
JOBS: dict[str, Callable[[int], Job]] = {
    "rows, StringLookup.adapt": lambda k: adapting(400_000 * k, 10_000),
    "rows, count of lists": lambda k: counting(50_000 * k, 10),
    "rows, FeatureSpace.from_data": lambda k: choosing(200_000 * k, 10),
    "rows, FeatureSpace call": lambda k: encoding(50_000 * k, 10),
    "vocabulary, StringLookup.adapt": lambda k: adapting(2_000_000, 100_000 * k),
    "vocabulary, StringLookup made and called": lambda k: looking_up(100_000, 100_000 * k),
    "list length, count": lambda k: counting(50_000, 10 * k),
    "list length, sparse cross": lambda k: crossing(20_000, 10 * k),
    "list length, TextVectorization.adapt": lambda k: reading_texts(5000, 10 * k),
    "columns, FeatureSpace.from_data": lambda k: choosing(50_000, 20 * k),
    "columns, FeatureSpace call": lambda k: encoding(20_000, 20 * k),
}


def added_bytes(job: Job) -> int:
    finish(job())
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        # Or a small job would fit in the heap's gaps, and seem to take nothing.
        ctypes.CDLL(None).malloc_trim(0)
    before, peak = resident_bytes(job)
    return peak - before


def run() -> None:
    command, environment = [sys.executable, "-m", __name__], os.environ | _RETURN_FREED_MEMORY
    memory = json.loads(subprocess.check_output(command, env=environment).splitlines()[-1])
    for case, make in JOBS.items():
        jobs = [make(1), make(10)]
        for job in jobs:
            finish(job())
        small, large = seconds(*jobs, rounds=3)
        least, most = memory[case]
        report(
            f"10 x the {case}",
            f"{large / small:7.1f} x the time, {most / max(least, 1):4.1f} x the memory  "
            f"({large:.2f} s, {most / 1e6:.0f} MB)",
        )


if __name__ == "__main__":
    print(
        json.dumps({case: [added_bytes(make(k)) for k in (1, 10)] for case, make in JOBS.items()})
    )
