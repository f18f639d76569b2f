"""The layers in the places where users put them."""

import copy
import multiprocessing
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor

import grain
import keras
import numpy as np
import pytest
import tensorflow as tf
import torch

import kprep
from kprep import CategoryEncoding, HashedCrossing, Hashing

from helpers import BACKEND, DENSE_TYPE, arr, assert_same, encoded, in_tf_data, lists, native

IDS = np.int32([[0, 5], [3, 1], [4, 4]])


def stateless_layers():
    return [
        (CategoryEncoding(6, "count", out_of_range="ignore"), IDS - 1),
        (Hashing(9, mask_value=4, salt=[1, 2], output_mode="multi_hot", sparse=True), IDS),
        (HashedCrossing(9, dtype="int32"), (IDS, np.array(["a", "b", "c"]))),
    ]


@pytest.mark.parametrize("with_input", [False, True])
def test_sequential_add(with_input):
    model = keras.Sequential()
    if with_input:
        model.add(keras.Input((2,), dtype="int32"))
    model.add(CategoryEncoding(6, "count"))
    model.add(keras.layers.Dense(1, kernel_initializer="ones"))
    assert lists(model.predict(IDS, verbose=0)) == [[2]] * 3
    model.compile("sgd", "mse")
    losses = model.fit(IDS, np.zeros(3), epochs=2, verbose=0).history["loss"]
    assert losses[1] < losses[0]


@pytest.mark.filterwarnings("ignore:Hashing .* was built on int64 input")
def test_a_sequential_with_no_input_does_not_round_ids():
    ids = np.int32([[2**24 + 1], [2**31 - 1]])
    model = keras.Sequential([Hashing(1000, output_mode="one_hot")])
    assert_same(
        model.predict(ids, verbose=0).argmax(-1), arr(keras.layers.Hashing(1000)(ids))[:, 0]
    )


def test_a_subclassed_model_builds_and_predicts():
    class Wide(keras.Model):
        def __init__(self):
            super().__init__()
            self.hashing, self.dense = Hashing(5, output_mode="count"), keras.layers.Dense(1)

        def call(self, x):
            return self.dense(self.hashing(x))

    model = Wide()
    got = model.predict(IDS, verbose=0)
    want = arr(model.hashing(IDS)) @ model.get_weights()[0]
    np.testing.assert_allclose(got, want, atol=1e-6)


@pytest.mark.only("tensorflow")
def test_string_and_ragged_inputs_in_a_model():
    tags = keras.Input((None,), dtype="string", ragged=True)
    model = keras.Model(tags, Hashing(5, output_mode="count")(tags))
    rows = tf.ragged.constant([["a", "b"], []])
    assert_same(model.predict(rows, verbose=0), model.layers[-1]([["a", "b"], []]))
    with pytest.warns(UserWarning, match="jit_compile"):
        model.compile(jit_compile=True)


@pytest.mark.only("jax", "torch")
def test_a_model_that_narrows_its_input_is_reported_once():
    ids = keras.Input((1,), dtype="int64")
    model = keras.Model(ids, CategoryEncoding(9)(Hashing(9, name="user")(ids)))
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        for rows in (1, 2):
            model.predict(np.full((rows, 1), 2**32 + 5), verbose=0)
    ours = [str(warning.message) for warning in seen if "32 bits on" in str(warning.message)]
    assert len(ours) == 1
    assert "Hashing 'user'" in ours[0]


def test_tf_data_gives_the_same_values():
    for layer, x in stateless_layers():
        got = in_tf_data(layer, x)
        assert isinstance(got, tf.Tensor | tf.SparseTensor)
        assert_same(got, layer(x))


def test_grain():
    batches = grain.MapDataset.source(IDS).map(CategoryEncoding(6, "count")).batch(3)
    assert_same(next(iter(batches.to_iter_dataset())), encoded(IDS, "count", 6))


class EncodedRows(torch.utils.data.Dataset):
    """Large enough for every path that would use a thread pool."""

    def __init__(self):
        self.ids = np.random.default_rng(0).integers(0, 1000, (4096, 40))
        self.layers = CategoryEncoding(1000), Hashing(1000), HashedCrossing(1000)

    def __len__(self):
        return 1

    def __getitem__(self, index):
        encoding, hashing, crossing = self.layers
        flat = self.ids.ravel()
        words = flat[:20_000].astype(str)
        return [encoding(self.ids), hashing(flat), crossing((flat, flat)), crossing((words, words))]


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_torch_dataloader_workers(start):
    rows = EncodedRows()
    want = rows[0]  # Starts the thread pools that a fork inherits.
    context = multiprocessing.get_context(start)
    loader = torch.utils.data.DataLoader(
        rows, num_workers=1, multiprocessing_context=context, timeout=300
    )
    (batch,) = loader
    for got, expected in zip(batch, want, strict=True):
        assert_same(got[0], expected)


def test_threads_share_a_layer_with_tf_data():
    layer = CategoryEncoding(700, "count")
    ids = np.random.default_rng(0).integers(0, 700, (8, 2000, 3))

    def work(index):
        if index % 2:
            return in_tf_data(layer, ids[index, :9]), ids[index, :9]
        got = layer(ids[index])
        assert isinstance(got, DENSE_TYPE)
        return got, ids[index]

    with ThreadPoolExecutor(4) as pool:
        for got, x in pool.map(work, range(8)):
            assert_same(got, encoded(x, "count", 700))


@pytest.mark.parametrize(
    "clone",
    [
        lambda layer: pickle.loads(pickle.dumps(layer)),
        copy.deepcopy,
        lambda layer: type(layer).from_config(layer.get_config()),
    ],
)
def test_copies_give_the_same_values(clone):
    for layer, x in stateless_layers():
        want = layer(x)
        assert_same(clone(layer)(x), want)
        assert clone(layer).get_config() == layer.get_config()


def test_configs_of_keras_layers_are_taken():
    for theirs in (
        keras.layers.CategoryEncoding(6, "count"),
        keras.layers.Hashing(9, 4, 7, "count"),
    ):
        ours = getattr(kprep, type(theirs).__name__).from_config(theirs.get_config())
        assert_same(ours(IDS), theirs(IDS))


def test_a_subclass_is_built_lazily_and_may_attach_a_mask():
    class Masking(Hashing):
        def build(self, input_shape):
            self.seen = input_shape

        def compute_mask(self, inputs, mask=None):
            return keras.ops.not_equal(inputs, 4)

    layer = Masking(5)
    layer(IDS, training=True)
    assert layer.built
    assert tuple(layer.seen) == (3, 2)
    assert_same(layer(native(IDS))._keras_mask, IDS != 4)


@pytest.mark.only("torch")
def test_torch_hooks_run():
    layer, seen = Hashing(5), []
    layer.register_forward_hook(lambda module, inputs, output: seen.append(output))
    output = layer(["a"])
    assert len(seen) == 1
    assert seen[0] is output


def test_outputs_are_the_backends_own():
    for output in (Hashing(5)(tf.constant(["a"])), CategoryEncoding(6)(torch.tensor([1]))):
        assert isinstance(output, DENSE_TYPE), BACKEND
