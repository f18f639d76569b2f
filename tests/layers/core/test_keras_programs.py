"""Programs that run on `keras.layers` run on ours, with the same result."""

import keras
import numpy as np
import pytest
import torch

import kprep

from helpers import BACKEND, arr, assert_same

IDS = np.int32([[3, 1, 0], [2, 0, 0]])


@pytest.mark.parametrize("kind", [keras.Model, kprep.Model])
@pytest.mark.parametrize(
    "make",
    [
        lambda ns: ns.IntegerLookup(),
        lambda ns: ns.IntegerLookup(output_mode="multi_hot"),
        lambda ns: ns.IntegerLookup(6, output_mode="count", pad_to_max_tokens=True),
        lambda ns: ns.Normalization(),
    ],
)
def test_model_may_be_built_before_its_layer_is_adapted(make, kind):
    data = np.int32([[3, 3, 3], [3, 1, 1], [1, 2, 2], [3, 1, 0]])
    ours, theirs, x = make(kprep), make(keras.layers), keras.Input((3,), dtype="int32")
    model = kind(x, ours(x))
    for layer in (ours, theirs):
        layer.adapt(data)
    np.testing.assert_allclose(model.predict(IDS, verbose=0), arr(theirs(IDS)), rtol=1e-5)


def test_text_model_may_be_built_before_its_layer_is_adapted():
    layer = kprep.TextVectorization(output_mode="count")
    model = kprep.Sequential([keras.Input((), dtype="string"), layer])
    assert model.output_shape == (None, None)
    layer.adapt(["b a b"], verbose=0)
    assert model.predict(["a b b z"], verbose=0).tolist() == [[1, 2, 1]]


def embedding():
    return keras.layers.Embedding(4, 2, keras.initializers.RandomNormal(seed=1), mask_zero=True)


def pool():
    return keras.layers.GlobalAveragePooling1D()


@pytest.mark.parametrize(
    "make",
    [
        lambda ns: [ns.Pipeline([embedding(), pool()])],
        lambda ns: [ns.Pipeline([embedding(), ns.Rescaling(2.0)]), pool()],
        lambda ns: [embedding(), ns.Pipeline([ns.Rescaling(2.0)]), pool()],
        lambda ns: [embedding(), ns.Pipeline([ns.Rescaling(2.0), pool()])],
        lambda ns: [embedding(), ns.Pipeline([pool()])],
    ],
)
def test_masks_pass_through_a_pipeline(make):
    vectors = arr(embedding()(IDS))
    results = []
    for kind in (keras.Sequential, kprep.Sequential):
        layers = make(kprep)
        model = kind([keras.Input((3,), dtype="int32"), *layers])
        results.append(model.predict(IDS, verbose=0))
    x = IDS
    for layer in layers:
        x = layer(x)
    scale = 2 if "Rescaling" in str(model.get_config()) else 1
    want = scale * np.stack([vectors[0, :2].mean(0), vectors[1, 0]])
    for got in (*results, arr(x)):
        np.testing.assert_allclose(got, want, rtol=1e-5)


@pytest.mark.parametrize(
    "make",
    [
        lambda: kprep.CategoryEncoding(4, "count"),
        lambda: kprep.Hashing(4),
        lambda: kprep.IntegerLookup(vocabulary=[3], output_mode="one_hot"),
        lambda: kprep.Discretization([1.0]),
        lambda: kprep.Normalization(mean=1.0, variance=2.0, missing="error"),
        lambda: kprep.Pipeline([kprep.Rescaling(2.0), kprep.Discretization([1.0])]),
    ],
)
def test_layer_inside_a_subclass_gives_its_shape_with_no_values(make):
    class Outer(keras.layers.Layer):
        def __init__(self):
            super().__init__()
            self.inner = make()

        def build(self, input_shape):
            pass

        def call(self, x):
            return self.inner(x)

    layer, want = Outer(), arr(make()(IDS))
    assert layer(keras.Input((3,), dtype="int32")).shape == (None, *want.shape[1:])
    assert_same(layer(IDS), want)
    if BACKEND == "torch":
        result = make()(torch.empty((2, 3), dtype=torch.int32, device="meta"))
        assert (result.is_meta, tuple(result.shape)) == (True, want.shape)
