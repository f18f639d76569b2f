import keras
import numpy as np
import pandas as pd
import pytest
from keras import layers

import kprep
from kprep.model import feeds
from kprep.model.padding import CoreShapes

from helpers import arr


def lists_model(*ending, mask_zero=True):
    lookup = kprep.StringLookup(vocabulary=["a", "b"], mask_token="")
    embedding = layers.Embedding(4, 2, mask_zero=mask_zero)
    return kprep.Sequential([keras.Input((None,), dtype="string"), lookup, embedding, *ending])


def shapes_fed(model, monkeypatch):
    shapes, (preprocess, _) = [], kprep.split(model)
    encode = preprocess.encode

    def noting(columns):
        encoded = encode(columns)
        shapes.append(encoded[0].shape)
        return encoded

    monkeypatch.setattr(preprocess, "encode", noting)
    return shapes


@pytest.mark.parametrize("kind", ["texts", "array of texts", "lists"])
def test_one_long_row_pads_only_its_own_batch(kind, monkeypatch):
    rows = [["a", "b"][: 1 + n % 2] for n in range(1000)]
    rows[333] = ["b"] * 3000
    model, x = lists_model(layers.GlobalAveragePooling1D()), rows
    if kind != "lists":
        words = kprep.TextVectorization(vocabulary=["a", "b"])
        model = kprep.Sequential([keras.Input((), dtype="string"), words, *model.layers[1:]])
        x = pd.Series(map(" ".join, rows))
        x = x if kind == "texts" else x.to_numpy(object)
    model.compile("sgd", "mse")
    shapes = shapes_fed(model, monkeypatch)
    model.fit(x, np.ones((1000, 2)), batch_size=100, verbose=0)
    got = model.predict(x, batch_size=100, verbose=0)
    assert max(rows * width for rows, width in shapes) == 100 * 3000
    _, _, a, b = model.get_weights()[0]
    np.testing.assert_allclose(got[[0, 1, 333]], [a, (a + b) / 2, b], 1e-3)


@pytest.mark.once
def test_a_core_that_sees_padding_gets_that_of_each_batch(monkeypatch):
    monkeypatch.setattr(feeds, "_MOST_PADDED_BYTES_IF_SEEN", 0)
    model = lists_model(layers.GlobalAveragePooling1D(), mask_zero=False)
    rows = [["a"], ["b"] * 3] * 4 + [["a"] * 50, ["b"]]
    want = np.concatenate([arr(model(rows[at : at + 2])) for at in range(0, 10, 2)])
    np.testing.assert_allclose(model.predict(rows, batch_size=2, verbose=0), want, 1e-5)


def test_an_output_for_each_step_keeps_one_length_across_chunks(monkeypatch):
    monkeypatch.setattr(feeds, "MOST_BYTES_AT_ONCE", 0)
    monkeypatch.setattr(feeds, "_CHUNK_BYTES", 1)
    model, rows = lists_model(), [["a"], ["b"], ["a"] * 9, ["b"], ["a"]]
    np.testing.assert_allclose(model.predict(rows, batch_size=2, verbose=0), arr(model(rows)))


@pytest.mark.once(on="torch")
@pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")
def test_only_masked_layers_are_known_to_ignore_padding():
    def ignores(*ending, **options):
        return CoreShapes(kprep.split(lists_model(*ending, **options))[1]).ignores_padding

    mean = layers.GlobalAveragePooling1D
    assert ignores(layers.Dense(3), mean(), layers.BatchNormalization())
    assert ignores(layers.Bidirectional(layers.GRU(2, return_sequences=True)), layers.LSTM(2))
    assert not ignores(mean(), mask_zero=False)
    assert not ignores(layers.GlobalMaxPooling1D())
    assert not ignores(layers.Conv1D(1, 2), mean())
    assert not ignores(layers.GRU(2, return_sequences=True, go_backwards=True), mean())
    assert not ignores(layers.Dense(3))
    x = ids = keras.Input((None,), dtype="int32")
    for layer in (layers.Embedding(4, 2, mask_zero=True), layers.Dropout(0.1), mean()):
        x = layer(x)
    assert CoreShapes(kprep.split(kprep.Model(ids, x))[1]).ignores_padding


@pytest.mark.only("jax")
def test_records_of_many_lengths_compile_for_few():
    traced = []

    class Counting(kprep.Sequential):
        def predict_step(self, state, data):
            traced.append(keras.tree.flatten(data)[0].shape[1])
            return super().predict_step(state, data)

    stock = lists_model(layers.GlobalAveragePooling1D())
    model = Counting([keras.Input((None,), dtype="string"), *stock.layers])
    _, _, a, b = model.get_weights()[0]
    for length in range(1, 30):
        for predict in (model.predict_on_batch, lambda x: model.predict(x, verbose=0)):
            got = predict([["a"] * length + ["b"]])
            np.testing.assert_allclose(got[0], (a * length + b) / (length + 1), 1e-4)
    assert traced == [8, 16, 32]
