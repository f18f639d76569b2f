"""Each limit refuses before it allocates. The calls run in one process whose memory is capped."""

import json
import re
import resource
import signal

import keras
import numpy as np
import pytest
import tensorflow as tf

import kprep

from helpers import adapted, arr, in_graph, in_tf_data, run_python

HUGE = 2**40
IDS, WORDS = np.ones((4, 1), np.int64), np.array([["a b"]] * 4)
# Crossed with themselves, they make 4 * 10**10 ids.
LISTS = np.ones((4, 10**5), np.int64)
SPARE_BYTES = 2**30
MOST_SECONDS = 300


def in_space(layer, x):
    parts = x if isinstance(x, tuple) else (x,)
    if len(parts) == 1:
        dtype = "string" if x is WORDS else "int64"
        features = {"a": kprep.FeatureSpace.feature(dtype, layer, "float")}
        return adapted(kprep.FeatureSpace(features, "dict"), {"a": x})({"a": x})
    features = {name: kprep.FeatureSpace.integer_hashed(2, "count") for name in "ab"}
    space = kprep.FeatureSpace(features, crosses=[("a", "b")], crossing_dim=layer.num_bins)
    return space(dict(zip("ab", parts, strict=True)))


def in_model(layer, x):
    def input_for(part):
        return keras.Input(part.shape[1:], dtype="string" if part is WORDS else "int64")

    inputs = list(map(input_for, x)) if isinstance(x, tuple) else input_for(x)
    return kprep.Model(inputs, layer(inputs)).predict(x, verbose=0)


def in_open_graph(layer, x):
    parts = x if isinstance(x, tuple) else (x,)
    return in_graph(lambda *batch: layer(batch if len(batch) > 1 else batch[0]), *parts)


ROUTES = (lambda layer, x: layer(x), in_tf_data, in_open_graph, in_space, in_model)
PADDED = {"max_tokens": HUGE, "pad_to_max_tokens": True}
LAYERS = {
    "dense_bytes": [
        (lambda: kprep.CategoryEncoding(HUGE), IDS),
        # Too large only in all, as one row fits.
        (lambda: kprep.Hashing(2**29, output_mode="count"), IDS),
        (lambda: kprep.HashedCrossing(HUGE, "one_hot"), (IDS, IDS)),
        (lambda: kprep.IntegerLookup(vocabulary=[1], output_mode="one_hot", **PADDED), IDS),
        (lambda: kprep.TextVectorization(vocabulary=["a"], output_mode="count", **PADDED), WORDS),
        (lambda: adapted(kprep.Discretization(None, HUGE, output_mode="one_hot"), IDS), IDS),
        (lambda: kprep.TextVectorization(vocabulary=["a"], output_sequence_length=HUGE), WORDS),
        (lambda: kprep.TextVectorization(vocabulary=["a"], output_sequence_length=2**28), WORDS),
    ],
    "crossed_ids": [(lambda: kprep.HashedCrossing(8, "count"), (LISTS, LISTS))],
}
CALLS = [
    lambda: kprep.encode(IDS, "one_hot", HUGE),
    lambda: adapted(kprep.DateEncoding(HUGE), IDS)(IDS),
    lambda: kprep.IntegerLookup(num_oov_indices=HUGE),
    lambda: adapted(kprep.IntegerLookup(output_mode="tf_idf", **PADDED), IDS)(IDS),
    lambda: kprep.TextVectorization(split=None, vocabulary=["a"], output_sequence_length=HUGE)(
        WORDS
    ),
    lambda: kprep.Normalization().build((None, HUGE)),
    lambda: kprep.FeatureSpace({"a": "integer_hashed"}, hashing_dim=HUGE).get_feature_names_out(),
]


def limit_named_by(call, *arguments):
    try:
        call(*arguments)
    except (ValueError, tf.errors.InvalidArgumentError) as error:
        return re.search(r"kprep\.limits\.(\w+)|$", str(error))[1] or str(error)
    return "nothing was refused"


def try_limits():
    with open("/proc/self/status") as status:
        used = int(re.search(r"VmData:\s*(\d+)", status.read())[1]) * 1024
    resource.setrlimit(resource.RLIMIT_DATA, (used + SPARE_BYTES,) * 2)
    signal.alarm(MOST_SECONDS)
    for limit, cases in LAYERS.items():
        for make, x in cases:
            layer = make()
            named = [limit_named_by(route, layer, x) for route in ROUTES]
            assert named == [limit] * len(ROUTES), (layer, named)
    assert [limit_named_by(call) for call in CALLS] == ["dense_bytes"] * len(CALLS)
    with pytest.raises(ValueError, match="Join at most"):
        kprep.TextVectorization(ngrams=10**9)
    cut = kprep.TextVectorization(vocabulary=["a"], output_sequence_length=HUGE, ragged=True)
    assert cut(WORDS).to_list() == [[2, 1]] * 4
    # A size that is only an upper bound costs nothing.
    return [
        adapted(kprep.StringLookup(HUGE), WORDS).vocabulary_size(),
        len(adapted(kprep.Discretization(None, HUGE, 5e-324), [1, 2, 3]).bin_boundaries),
        arr(kprep.CategoryEncoding(HUGE, sparse=True)(IDS).values).size,
    ]


@pytest.mark.once(on="torch")
def test_limits_refuse_before_anything_is_allocated():
    printed = run_python(__file__, backend="tensorflow")
    assert json.loads(printed.splitlines()[-1]) == [2, 2, 4]


@pytest.mark.once
def test_the_outputs_in_a_dict_count_together(monkeypatch):
    space = kprep.FeatureSpace(dict.fromkeys("ab", "integer_hashed"), "dict", hashing_dim=100)

    def encode(ids):
        return space({"a": ids, "b": ids})

    monkeypatch.setattr(kprep.limits, "dense_bytes", 2 * len(IDS) * 100 * 4)
    assert arr(encode(IDS)["b"]).shape == in_graph(encode, IDS)["b"].shape == (4, 100)
    monkeypatch.setattr(kprep.limits, "dense_bytes", kprep.limits.dense_bytes - 1)
    assert limit_named_by(encode, IDS) == limit_named_by(in_graph, encode, IDS) == "dense_bytes"


if __name__ == "__main__":
    print(try_limits())
