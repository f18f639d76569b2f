"""Adapts to one Parquet file, and prints the seconds, and the megabytes before and at the peak."""

import sys
import time

import pyarrow.dataset as ds

import kprep
from benchmarks.measure import resident_bytes

FEATURES = {
    "city": "string_categorical",
    "shop": "integer_categorical",
    "price": "float_normalized",
    "km": "float_discretized",
}


def main(path: str) -> None:
    dataset, space = ds.dataset(path), kprep.FeatureSpace(FEATURES)
    # Keeps the cost of a first call out of the time.
    space.adapt({"city": ["a"], "shop": [1], "price": [1.0], "km": [1.0]})
    start = time.perf_counter()
    before, peak = resident_bytes(lambda: space.adapt(dataset, verbose=0))
    print(time.perf_counter() - start, before / 1e6, peak / 1e6)


if __name__ == "__main__":
    main(sys.argv[1])
