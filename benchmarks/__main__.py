"""Runs the benchmark's sections on the backend that KERAS_BACKEND names."""

import argparse
import importlib
import warnings

import keras

SECTIONS = ("stateless", "learned", "tables", "training", "embeddings", "tf_data", "pipelines")
SECTIONS += ("growth", "scale", "serving", "latency", "quality")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; default all")
    sections = parser.parse_args().sections or SECTIONS
    if not set(sections) <= set(SECTIONS):
        parser.error(f"the sections are {', '.join(SECTIONS)}")
    warnings.filterwarnings("ignore", "Explicitly requested dtype")
    for section in sections:
        print(f"\n{keras.backend.backend()}: {section}")
        importlib.import_module(f"benchmarks.{section}").run()


main()
