"""Piecewise-linear encodings ahead of `Dense`. The oracle is the plain core that `split` gives."""

import pickle

import keras
import numpy as np
import onnxruntime
import pytest
from keras import layers

import kprep
from kprep import FeatureSpace

from helpers import adapted, arr, in_tf_data

ROWS, BINS = 24, 70
_rng = np.random.default_rng(0)
SEEN = {name: _rng.normal(size=500) for name in "abc"} | {"city": _rng.integers(0, 5, 500)}
TABLE = {name: 2 * column[:ROWS] for name, column in SEEN.items()}
TABLE["a"][:5] = TABLE["b"][5:10] = [np.nan, np.inf, -np.inf, SEEN["a"].max(), SEEN["a"].min()]


def space_of(*others, **options):
    features = {"a": FeatureSpace.float_piecewise(BINS, unit_length=True), "c": "float_robust"}
    features |= {"b": FeatureSpace.float_piecewise(BINS, missing="zeros")}
    features |= dict(zip(["city"], others, strict=False))
    return adapted(FeatureSpace(features, **options), SEEN)


def model_on(space, join=lambda x: x, also=()):
    keras.utils.set_random_seed(0)
    x = join(space.get_encoded_features())
    output = layers.Dense(1)(x)
    for layer in also:
        output = output + layer(x)[:, :1]
    return kprep.Model(space.get_inputs(), output)


def lone_layer():
    inputs = {"a": keras.Input((1,), name="a")}
    layer = kprep.PiecewiseLinearEncoding(np.linspace(-2, 2, 2 * BINS + 1))
    return kprep.Model(inputs, layers.Dense(1)(layer(inputs["a"])))


MODELS = {
    "alone": lone_layer,
    "numbers": lambda: model_on(space_of()),
    "beside ids": lambda: model_on(space_of("integer_categorical"), also=[layers.Dense(2)]),
    "beside an embedding": lambda: model_on(
        space_of(FeatureSpace.embedding(FeatureSpace.integer_categorical(), 2))
    ),
    "apart": lambda: model_on(
        space_of("integer_categorical", output_mode="dict"),
        lambda x: layers.Concatenate()(list(x.values())),
    ),
}


def assert_equals_plain(model, result):
    preprocess, core = kprep.split(model)
    np.testing.assert_allclose(arr(result), arr(core(preprocess(TABLE))), atol=1e-5)


@pytest.mark.parametrize("kind", MODELS)
def test_a_few_numbers_cross_and_give_the_same_result(kind):
    model = MODELS[kind]()
    assert_equals_plain(model, model(TABLE))
    preprocess, core = kprep.split(model, compact=True)
    assert sum(x.shape[1] for x in keras.tree.flatten(preprocess(TABLE))) <= 8
    assert_equals_plain(model, core(keras.tree.map_structure(arr, in_tf_data(preprocess, TABLE))))


def test_the_compact_halves_pickle():
    model = model_on(space_of("integer_categorical"))
    preprocess, core = pickle.loads(pickle.dumps(kprep.split(model, compact=True)))
    assert_equals_plain(model, core(preprocess(TABLE)))


def test_another_layer_may_read_the_same_matrix():
    for others in ([], ["integer_categorical"]):
        model = model_on(space_of(*others), also=[layers.LayerNormalization()])
        assert_equals_plain(model, model(TABLE))


def test_it_trains_as_the_plain_core_does():
    model = model_on(space_of("integer_categorical"))
    preprocess, twin = kprep.split(model_on(space_of("integer_categorical")))
    for one, x in ((model, TABLE), (twin, arr(preprocess(TABLE)))):
        one.compile("sgd", "mse")
        one.fit(x, np.linspace(-1, 1, ROWS), 12, shuffle=False, verbose=0)
    for ours, theirs in zip(model.trainable_weights, twin.trainable_weights, strict=True):
        np.testing.assert_allclose(arr(ours), arr(theirs), atol=1e-6)


@pytest.mark.only("tensorflow", "torch")
def test_it_exports_to_onnx(tmp_path):
    model = model_on(space_of("integer_categorical"))
    kprep.onnx.export(model, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert_equals_plain(model, session.run(None, {k: x[:, None] for k, x in TABLE.items()})[0])
