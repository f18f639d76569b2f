"""Adapts to one Parquet file, and prints the seconds, and the megabytes before and at the peak."""

import sys
import threading
import time

import psutil
import pyarrow.dataset as ds

import kprep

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
    process, done = psutil.Process(), threading.Event()
    resident = [process.memory_info().rss]

    # Sampled, as the system's own high-water mark may date from the imports or from the parent.
    def watch() -> None:
        while not done.wait(0.005):
            resident.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    space.adapt(dataset, verbose=0)
    taken = time.perf_counter() - start
    done.set()
    print(taken, resident[0] / 1e6, max(resident) / 1e6)


if __name__ == "__main__":
    main(sys.argv[1])
