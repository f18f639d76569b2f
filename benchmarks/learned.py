"""The layers that learn: calls and `adapt`."""

from typing import Any

import keras
import numpy as np
import pandas as pd

import kprep
from benchmarks.measure import compare


def zipf_tokens(count: int, seed: int) -> np.ndarray:
    """An object array of words, each a string of its own as when read from a file."""
    ranks = np.arange(1, 120_001)
    drawn = np.random.default_rng(seed).choice(ranks, count, p=(1 / ranks) / (1 / ranks).sum())
    return np.array([f"w{rank}" for rank in drawn.tolist()], object)


def messages(count: int) -> np.ndarray:
    lengths = np.random.default_rng(0).integers(3, 29, count)
    words = np.split(zipf_tokens(int(lengths.sum()), 2), np.cumsum(lengths)[:-1])
    return np.array([" ".join(some).capitalize() + "!" for some in words], object)


def compare_adapt(case: str, name: str, data: Any, once: bool = False, **config: Any) -> None:
    def adapted(module: Any) -> Any:
        layer = getattr(module, name)(**config)
        layer.adapt(data)
        return layer

    def same_vocabulary(ours: Any, theirs: Any) -> None:
        if ours.get_vocabulary() != theirs.get_vocabulary():
            raise AssertionError("The vocabularies differ.")

    ours, theirs = (lambda: adapted(kprep.layers)), (lambda: adapted(keras.layers))
    compare(case, ours, theirs, check=same_vocabulary, rounds=7, once=once)


def run() -> None:
    vocabulary = [f"w{rank}" for rank in range(1, 100_001)]
    ours = kprep.StringLookup(vocabulary=vocabulary)
    theirs = keras.layers.StringLookup(vocabulary=vocabulary)
    tokens = zipf_tokens(262_144, 0)
    for case, x in (
        ("262,144 tokens from a Series", pd.Series(tokens)),
        ("262,144 tokens from an object array", tokens),
        ("32 tokens from an object array", tokens[:32]),
    ):
        compare(f"StringLookup, {case}", lambda x=x: ours(x), lambda x=x: theirs(x))
    compare_adapt("StringLookup.adapt, a million strings", "StringLookup", zipf_tokens(10**6, 1))
    compare_adapt(
        "TextVectorization.adapt, tf_idf, 5,574 messages",
        "TextVectorization",
        messages(5574),
        once=True,
        output_mode="tf_idf",
    )
