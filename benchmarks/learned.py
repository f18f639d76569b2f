"""The layers that learn: calls and `adapt`."""

import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

import kprep
from benchmarks.measure import compare
from examples.flight_data import load_flights


def word(rank: int) -> str:
    return f"w{rank}"


def url(rank: int) -> str:
    """Of 50 bytes on average, and many sizes."""
    folder = "shop/catalogue/all-items/new-arrivals"[: 7 + rank % 27]
    return f"https://www.example.com/{folder}/{rank * 7919 % 1_000_003}"


def zipf_tokens(count: int, seed: int, spell: Callable[[int], str] = word) -> np.ndarray:
    """An object array of tokens, each a string of its own as when read from a file."""
    ranks = np.arange(1, 120_001)
    drawn = np.random.default_rng(seed).choice(ranks, count, p=(1 / ranks) / (1 / ranks).sum())
    return np.array(list(map(spell, drawn.tolist())), object)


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
    compare(case, ours, theirs, check=same_vocabulary, rounds=3, once=once)


def compare_calls(kind: str, tokens: np.ndarray, vocabulary: list[str]) -> None:
    """Both libraries get the same container. Arrow, the floor, gets its own."""
    modules, array, known = (kprep.layers, keras.layers), pa.array(tokens), pa.array(vocabulary)
    lookups = [module.StringLookup(vocabulary=vocabulary) for module in modules]
    hashings = [module.Hashing(1000) for module in modules]
    floor = {"floor": lambda: pc.index_in(array, known), "floor_name": "Arrow's index_in"}
    for case, x in (
        (f"{len(tokens):,} {kind} in a Series", pd.Series(tokens)),
        (f"{len(tokens):,} {kind} in an object array", tokens),
        (f"32 {kind} in an object array", tokens[:32]),
    ):
        for layers in (lookups, hashings):
            jobs = [functools.partial(layer, x) for layer in layers]
            options: dict[str, Any] = floor if layers is lookups and "Series" in case else {}
            compare(f"{type(layers[0]).__name__}, {case}", *jobs, rounds=7, **options)


def run() -> None:
    for kind, spell in (("URLs", url), ("short words", word)):
        compare_calls(kind, zipf_tokens(2**18, 0, spell), list(map(spell, range(1, 100_001))))
        million = zipf_tokens(10**6, 1, spell)
        compare_adapt(f"StringLookup.adapt, a million {kind}", "StringLookup", million)
    hours = load_flights()["time_hour"]
    compare_calls("flights' hours", hours.to_numpy(object), hours.unique().tolist())
    compare_adapt(
        "TextVectorization.adapt, tf_idf, 5,574 messages",
        "TextVectorization",
        messages(5574),
        once=True,
        output_mode="tf_idf",
    )
