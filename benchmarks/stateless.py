"""Eager calls of the stateless layers, on the backend's own tensors."""

from typing import Any

import keras
import numpy as np

import kprep
from benchmarks.measure import Job, compare


def beside_keras(
    case: str, name: str, inputs: Any, floor: Job | None = None, **config: Any
) -> None:
    ours, theirs = (getattr(module, name)(**config) for module in (kprep.layers, keras.layers))
    # Past the call at which kprep finds compiling worth its cost.
    for _ in range(600 if keras.tree.flatten(inputs)[0].shape[0] < 1000 else 32):
        ours(inputs)
    compare(case, lambda: ours(inputs), lambda: theirs(inputs), floor=floor)


def run() -> None:
    rng = np.random.default_rng(0)

    def ids(below: int, *shape: int) -> Any:
        return keras.ops.convert_to_tensor(rng.integers(0, below, shape))

    def encoding(case: str, mode: str, inputs: Any, floor: Job | None = None) -> None:
        beside_keras(case, "CategoryEncoding", inputs, floor, num_tokens=1000, output_mode=mode)

    def fill() -> np.ndarray:
        return np.full((4096, 1000), 1, "float32")

    for mode in ("multi_hot", "count"):
        encoding(f"{mode}, 4096 x 20 ids, depth 1000", mode, ids(1000, 4096, 20), fill)
    encoding("one_hot, 4096 ids, depth 1000", "one_hot", ids(1000, 4096), fill)
    encoding("one_hot, 32 rows", "one_hot", ids(1000, 32))
    encoding("multi_hot, 32 rows", "multi_hot", ids(1000, 32, 20))
    for rows in (262_144, 32):
        # Most have nine or ten digits, and jax can hold them.
        a, b = ids(2**31, rows), ids(2**31, rows)
        beside_keras(f"integer cross, {rows:,} rows", "HashedCrossing", (a, b), num_bins=1000)
        beside_keras(f"integer hashing, {rows:,} ten-digit ids", "Hashing", a, num_bins=1000)
        small = ids(10**6, rows)
        beside_keras(f"integer hashing, {rows:,} ids under 10^6", "Hashing", small, num_bins=1000)
