"""One script with a torch DataLoader, on every backend."""

import functools
import pickle

import keras
import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader

import kprep
from kprep import FeatureSpace

from helpers import BACKEND, DENSE_TYPE, arr, assert_same

RECORDS = [
    {"city": "Oslo", "age": 31.0, "tags": ["a", "b"], "ids": [1, 2]},
    {"city": "Rome", "age": 58.0, "tags": ["c", "a"], "ids": [3, 3]},
]
PAIRS = list(zip(RECORDS * 8, [1.0, 0.0] * 8, strict=True))


def space_of(*names):
    features = {
        "city": FeatureSpace.string_categorical(vocabulary=["Oslo", "Rome"]),
        "age": FeatureSpace.float_rescaled(0.01),
        "tags": FeatureSpace.string_categorical(None, 1, "multi_hot", vocabulary=list("abc")),
        "ids": FeatureSpace.integer_categorical(None, 1, "count", vocabulary=[1, 2, 3]),
    }
    return FeatureSpace({name: features[name] for name in names or features})


def model_of(space):
    dense = keras.layers.Dense(1, kernel_initializer=keras.initializers.RandomNormal(seed=0))
    model = kprep.Model(space.get_inputs(), dense(space.get_encoded_features()))
    model.compile("sgd", "mse")
    return model


def encoded_pairs(encode, rows):
    x, y = kprep.collate(rows)
    return encode(x), y


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("encoder", ["preprocess", "space", "model"])
def test_a_loader_trains_as_the_table_does(encoder, workers):
    want, space = model_of(space_of()), space_of()
    want.fit(RECORDS * 8, np.array([1.0, 0.0] * 8), 4, 2, shuffle=False, verbose=0)
    model, collate = model_of(space), kprep.collate
    preprocess, core = kprep.split(model)
    core.compile("sgd", "mse")
    if encoder != "model":
        collate = functools.partial(encoded_pairs, space if encoder == "space" else preprocess)
    options = {"multiprocessing_context": "fork", "timeout": 120} if workers else {}
    loader = DataLoader(PAIRS, 4, collate_fn=collate, num_workers=workers, **options)
    (model if encoder == "model" else core).fit(loader, epochs=2, shuffle=False, verbose=0)
    np.testing.assert_allclose(model.get_weights()[0], want.get_weights()[0], atol=1e-6)


def test_layers_outputs_can_be_joined_for_keras_and_are_as_ever_for_other_readers():
    hashing, scale = kprep.Hashing(3, output_mode="one_hot"), kprep.Rescaling(2)

    def collate(rows):
        x = kprep.collate(rows)
        return (np.concatenate([hashing(x["city"]), scale(np.array(x["age"])[:, None])], 1),)

    model = keras.Sequential([keras.Input((4,)), keras.layers.Identity()])
    got = model.predict(DataLoader(RECORDS, 2, collate_fn=collate), verbose=0)
    assert got.tolist() == np.column_stack([arr(hashing(["Oslo", "Rome"])), [62, 116]]).tolist()
    (batch,) = DataLoader(["Oslo"], collate_fn=hashing)
    assert isinstance(batch, DENSE_TYPE)


@pytest.mark.parametrize("batch_size", [None, 1])
def test_a_worker_gives_what_it_always_has(batch_size):
    hashing = kprep.Hashing(3)

    class Hashed:
        def __len__(self):
            return 1

        def __getitem__(self, index):
            return hashing(["a", "b"])

    options = {"collate_fn": list} if batch_size else {}
    (batch,) = DataLoader(
        Hashed(), batch_size, num_workers=1, multiprocessing_context="fork", timeout=120, **options
    )
    got = pickle.loads(pickle.dumps(batch[0] if batch_size else batch))
    assert isinstance(got, np.ndarray if batch_size and BACKEND != "torch" else torch.Tensor)
    assert_same(got, hashing(["a", "b"]))


@pytest.mark.once
def test_collate_keeps_each_row_whole():
    rows = [{"a": (1, 2), "b": None}, {"a": torch.tensor([3]), "c": 2**60}]
    batch = kprep.collate(rows)
    assert [list(x) for x in batch.pop("a")] == [[1, 2], [3]]
    assert batch == {"b": [None, None], "c": [None, 2**60]}
    assert kprep.collate([["a", "b"], ["c"]]) == [["a", "b"], ["c"]]
    assert kprep.collate([pd.Series({"a": "x"})]) == {"a": ["x"]}
    x, y, weights = kprep.collate([("a", {"p": [1, 0], "q": "yes"}, 0.5)] * 2)
    assert (x, y["p"].tolist(), y["q"].tolist()) == (["a", "a"], [[1, 0]] * 2, ["yes"] * 2)
    assert torch.equal(weights, torch.tensor([0.5, 0.5], dtype=torch.float64))
    # A tuple is a model's several inputs, or the values of its only one.
    x, _ = kprep.collate([((1, 2), 0), ((3, 4), 0)])
    assert x == [[1, 3], [2, 4]]
    assert arr(kprep.Rescaling(1)(x)).tolist() == [[1, 2], [3, 4]]
    for bad, message in (
        ([], "no list of rows"),
        ({"a": [1]}, "batch_size"),
        ([("a", 1), "b"], "row 1"),
        ([(1, 2, 3, 4)], "tuples of 4"),
        ([("a", [1]), ("b", [1, 2])], "unequal length"),
    ):
        with pytest.raises(ValueError, match=message):
            kprep.collate(bad)


@pytest.mark.parametrize("names", [("tags",), ("ids",), ("city", "tags", "ids")])
def test_a_model_turns_back_what_the_default_collate_transposed(names):
    model = model_of(space_of(*names))
    with pytest.warns(UserWarning, match="column '(tags|ids)'.*transposed.*kprep.collate"):
        got = model.predict(DataLoader(RECORDS, 2), verbose=0)
    np.testing.assert_allclose(got, model.predict(RECORDS, verbose=0), atol=1e-6)


@pytest.mark.once
def test_a_transposed_batch_is_pointed_out_where_its_loader_is_not_known():
    (square,) = DataLoader(RECORDS, 2)
    for name in ("tags", "ids"):
        with pytest.warns(UserWarning, match=f"column '{name}'.*kprep.collate"):
            space_of("city", name)(square)
    with pytest.warns(UserWarning, match="kprep.collate"):
        kprep.Hashing(4)(square["ids"])
    (wide,) = DataLoader(RECORDS * 2, 4)
    with pytest.raises(ValueError, match="'tags' looks transposed.*kprep.collate"):
        space_of("city", "tags")(wide)
    # Warnings are errors here, so these pass in silence.
    space_of("city", "age")(square)
    space_of("tags")({"tags": [("a", "b"), ("c", "a")]})
    kprep.Hashing(4)([torch.tensor([1]), torch.tensor([1, 2])])
