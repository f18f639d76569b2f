"""Discretization, Normalization, Rescaling and Pipeline."""

import bisect

import jax
import keras
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import tensorflow as tf
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import kprep
from kprep import Discretization, Normalization, Pipeline, Rescaling

from helpers import (
    BACKEND,
    adapted,
    any_int64,
    arr,
    assert_same,
    compiled,
    dtype_of,
    dtype_policy,
    in_graph,
    in_tf_data,
    lists,
    native,
)

EPOCH = 1_700_000_000


def close(got, want, atol=1e-5):
    assert arr(got).shape == np.shape(want)
    np.testing.assert_allclose(arr(got), arr(want), atol=atol, rtol=1e-5)


@pytest.mark.parametrize("mode", ["int", "one_hot", "multi_hot", "count"])
def test_discretization_equals_keras(mode):
    x = np.float32([[-np.inf, 0.1, 0.3], [0.7, 0.09999999, np.inf]])
    arguments = {"bin_boundaries": [0.1, 0.3, 0.3, 0.7], "output_mode": mode}
    layer, want = Discretization(**arguments), keras.layers.Discretization(**arguments)(x)
    for got in (layer(x), in_tf_data(layer, x), compiled(lambda x: layer(x))(native(x))):
        assert_same(got, want)


@settings(max_examples=15)
@given(
    st.lists(any_int64 | st.floats(allow_nan=False), max_size=5), st.lists(any_int64, max_size=3)
)
def test_integers_and_float64_are_compared_exactly(edges, others):
    edges = sorted(edges)
    layer = Discretization(edges)
    near = [int(x) + step for x in edges if abs(x) < 2**63 - 2 for step in (-1, 0, 1)]
    integers = np.int64([0, *near, *others])
    for x in (integers, integers.view("uint64"), integers.astype("float64")):
        want = [bisect.bisect_right(edges, value) for value in x.tolist()]
        assert lists(layer(x)) == lists(in_graph(layer, x)) == want


@pytest.mark.parametrize(("missing", "want"), [("last", 2), ("bin", 3)])
def test_missing_values_get_a_bin(missing, want):
    layer, x = Discretization([0, 1], missing=missing), np.float32([np.nan, -1])
    for got in (layer([None, -1]), in_graph(layer, x), compiled(lambda x: layer(x))(native(x))):
        assert lists(got) == [want, 0]
    assert Discretization([0, 1], missing=missing, output_mode="one_hot")(x).shape[-1] == want + 1
    assert lists(layer([[None, 5], []])) == [[2], []]


def test_missing_values_can_raise():
    for layer in (Discretization([0], missing="error"), Normalization(None, 0, 1, missing="error")):
        for x in ([1, None], native(np.float32([1, np.nan]))):
            with pytest.raises(ValueError, match="missing value"):
                layer(x)
        with pytest.raises(tf.errors.InvalidArgumentError, match="missing value"):
            in_graph(layer, [1.0, np.nan])


def test_adapted_bins_are_even_and_as_many_as_asked_for():
    x = np.random.default_rng(0).permutation(2560).astype("float32")
    assert np.bincount(arr(adapted(Discretization(num_bins=256), x)(x))).tolist() == [10] * 256
    few = adapted(Discretization(num_bins=5, output_mode="one_hot"), np.float32([0.1, 0.2]))
    assert lists(few([0.1, 0.2])) == [[1, 0, 0, 0, 0], [0, 1, 0, 0, 0]]


@pytest.mark.parametrize("make", [lambda: Discretization(num_bins=4), Normalization])
def test_adapting_again_takes_effect_in_a_model_and_a_pipeline(make):
    layer, x = adapted(make(), np.arange(8.0)[:, None]), np.float32([[1], [3]])
    model = keras.Sequential([keras.Input((1,)), layer])
    model.compile(jit_compile=BACKEND != "torch")
    pipeline = tf.data.Dataset.from_tensors(x).map(layer)
    first = model.predict(x, verbose=0)
    layer.adapt([[-9.0], [-5.0], [0.0], [2.0]])
    assert lists(first) != lists(layer(x))
    close(model.predict(x, verbose=0), arr(layer(x)))
    close(next(iter(pipeline)), arr(layer(x)))


@pytest.mark.parametrize("axis", [-1, None, 1, (1, 2), (2, 1), 0])
@pytest.mark.parametrize("invert", [False, True])
def test_normalization_equals_keras(axis, invert):
    x = np.random.default_rng(0).normal(3, 2, (5, 2, 3)).astype("float32")
    ours, theirs = (adapted(m.Normalization(axis, invert=invert), x) for m in (kprep, keras.layers))
    for got in (ours(x), ours(native(x)), in_tf_data(ours, x)):
        close(got, arr(theirs(x)))
    close(ours.mean, arr(theirs.mean))
    close(ours.variance, arr(theirs.variance))


def test_given_statistics_equal_keras():
    x = np.float32([[1, 2], [3, 5]])
    for mean, variance in ((1.0, 4.0), ([1, 2], [4, 0.25]), ([1], [4])):
        want = arr(keras.layers.Normalization(mean=mean, variance=variance)(x))
        layer = Normalization(mean=mean, variance=variance)
        for got in (layer(x), layer(native(x)), in_tf_data(layer, x)):
            close(got, want)


def test_statistics_are_right_on_many_rows_far_from_zero():
    years = np.tile(np.float32([[2019], [2021]]), (100_000, 1))
    close(adapted(Normalization(), years)(years[:2]), [[-1], [1]])
    stamps = np.int32([[EPOCH], [EPOCH + 30]])
    layer = adapted(Normalization(), stamps)
    for got in (
        layer(stamps),
        layer(stamps.astype("float64")),
        in_tf_data(layer, stamps),
        compiled(lambda x: layer(x))(native(stamps)),
    ):
        close(got, [[-1], [1]])


def test_a_plain_column_is_one_feature():
    layer = adapted(Normalization(), pd.Series([1, 3, None], dtype="Int64"))
    close(layer([1, 3, 5]), [-1, 1, 3])
    close(layer([[1], [None]]), [[-1], [np.nan]])
    assert lists(layer([[1, 3], []])) == [[-1, 1], []]


def test_missing_can_stand_for_the_mean():
    layer = adapted(Normalization(missing="mean"), [[1, 10], [3, None], [None, 30]])
    x = np.float32([[np.nan, 30], [1, np.nan]])
    for got in (layer(x), in_tf_data(layer, x), compiled(lambda x: layer(x))(native(x))):
        close(got, [[0, 1], [-1, 0]])


def test_mixed_precision_rounds_only_the_result():
    x = np.float32([[100_000], [101_000]])
    with dtype_policy("mixed_float16"):
        layers = adapted(Normalization(), x), Rescaling(0.002, -201), Discretization([100_500])
    for layer, want in zip(layers, ([[-1], [1]], [[-1], [1]], [[0], [1]]), strict=True):
        for got in (layer(x), layer(native(x)), keras.Sequential([layer])(x)):
            close(got, want, atol=1e-3)
            assert dtype_of(got) == layer(keras.Input((1,))).dtype


def test_weights_pass_between_keras_and_kprep():
    x = np.float32([[0, 1], [10, 3]])
    theirs, ours = adapted(keras.layers.Normalization(), x), adapted(Normalization(), x + EPOCH)
    ours.set_weights(theirs.get_weights())
    for got in (ours(x), ours(native(x))):
        close(got, [[-1, -1], [1, 1]])


def test_scaling_keeps_gradients_and_masks():
    layers = [adapted(Normalization(), [[0.0], [4.0]]), Rescaling(3.0, 1)]
    x = native(np.float32([[1]]))
    scale = Pipeline(layers)
    if BACKEND == "jax":
        gradient = jax.grad(lambda x: scale(x).sum())(x)
    elif BACKEND == "torch":
        (gradient,) = torch.autograd.grad(scale(x.requires_grad_()).sum(), x)
    else:
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = scale(x)
        gradient = tape.gradient(y, x)
    assert lists(gradient) == [[1.5]]
    masked = keras.layers.Masking()(np.float32([[[1], [0]]]))
    assert lists(layers[1](layers[0](masked))._keras_mask) == [[True, False]]


@pytest.mark.parametrize("arguments", [(1 / 255,), ([1, 2, 3], [0, -1, 0.5])])
def test_rescaling_equals_keras(arguments):
    image = np.arange(24, dtype="uint8").reshape(2, 2, 2, 3)
    layer, want = Rescaling(*arguments), arr(keras.layers.Rescaling(*arguments)(image))
    for got in (
        layer(image),
        in_tf_data(layer, image),
        compiled(lambda x: layer(x))(native(image)),
    ):
        close(got, want)


def test_a_pipeline_keeps_wide_ids_and_takes_kerass_layers():
    bucket = int(tf.strings.to_hash_bucket_fast("a", 2**40))
    layers = [kprep.Hashing(2**40), kprep.IntegerLookup(vocabulary=[bucket], output_mode="one_hot")]
    assert lists(Pipeline(layers)(["a", "b"])) == [[0, 1], [1, 0]]
    assert lists(in_tf_data(Pipeline(layers), np.array(["a"]))) == [[0, 1]]
    mixed = Pipeline([*layers, keras.layers.Rescaling(2.0), Rescaling(1.0, 1)])
    assert lists(mixed(["a"])) == [[1, 3]]
    ids = keras.Input((1,), dtype="int32")
    model = keras.Model(ids, Pipeline([Discretization([1]), kprep.CategoryEncoding(2)])(ids))
    assert lists(model.predict(np.int32([[0], [1]]), verbose=0)) == [[1, 0], [0, 1]]


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda: Discretization([2, 0]), "Sort"),
        (lambda: Discretization([0, np.nan]), "list of numbers"),
        (lambda: Discretization(), "neither"),
        (lambda: Discretization(num_bins=2)([1]), "no boundaries yet"),
        (lambda: Discretization([0])(["1"]), "takes numbers"),
        (lambda: Discretization([0]).adapt([1]), "nothing to adapt"),
        (lambda: Normalization(mean=1), "both"),
        (lambda: Normalization(mean=0, variance=-1), "below 0"),
        (lambda: Normalization(missing="drop"), "missing='drop'"),
        (lambda: Normalization().adapt([1, np.inf]), "infinite"),
        (lambda: Normalization(axis=3).adapt([[1]]), "axis"),
        (lambda: adapted(Normalization(), [[1, 2]])([[1]]), "features that it was built for"),
        (lambda: adapted(Normalization(), [[1, 2]]).adapt([[1]]), "features that it was built for"),
        (lambda: Rescaling([1, 2])([[1, 2, 3]]), "one for each"),
        (lambda: Rescaling(2)(["a"]), "takes numbers"),
        (lambda: Pipeline([]), "one or more"),
    ],
)
def test_mistakes_are_refused(act, message):
    with pytest.raises((ValueError, TypeError), match=message):
        act()


def test_an_arrow_column_of_vectors_is_a_matrix():
    vectors = pa.array([[1.0, 2], [3, 6]])
    close(adapted(Normalization(), vectors)(vectors), [[-1, -1], [1, 1]])


def test_a_weight_that_is_assigned_to_takes_effect_at_the_next_call():
    layer = adapted(Normalization(), [1.0, 3.0])
    assert arr(layer([4.0])).tolist() == [2.0]
    layer.weights[0].assign([0.0])
    assert arr(layer([4.0])).tolist() == [4.0]


def test_an_arrow_column_of_vectors_builds_a_layer_with_given_statistics():
    layer = Normalization(mean=[1, 2], variance=[1, 4])
    assert arr(layer(pa.array([[2.0, 6.0], [1.0, 2.0]]))).tolist() == [[1, 2], [0, 0]]


PER_FEATURE = {
    "Normalization": lambda: adapted(Normalization(), [[0.0, 0.0], [2.0, 0.2]]),
    "Rescaling": lambda: Rescaling([1, 10], -1),
}


@pytest.mark.parametrize("name", PER_FEATURE)
def test_factors_for_each_feature_stay_with_their_place_in_a_list(name):
    layer = PER_FEATURE[name]()
    rows = [[1.0, 2.0], [], [3.0, 4.0]]
    ragged = tf.ragged.constant(rows)
    for got in (layer(rows), layer(pa.array([rows[0], None, rows[2]])), in_graph(layer, ragged)):
        assert got.row_lengths().numpy().tolist() == [2, 0, 2]
        np.testing.assert_allclose(got.values, [0, 19, 2, 39], rtol=1e-6)
    np.testing.assert_allclose(arr(layer(pa.array(rows[::2]))), [[0, 19], [2, 39]], rtol=1e-6)
    with pytest.raises(ValueError, match="2 features, but got a list of 1"):
        layer([[1.0], [], [1.0]])
    with pytest.raises(tf.errors.InvalidArgumentError, match="2 features"):
        in_graph(layer, tf.ragged.constant([[1.0], [], [1.0]]))


def test_weights_that_a_model_sets_reach_tf_data():
    layer = adapted(Normalization(), [[0.0], [2.0]])
    model = keras.Sequential([keras.Input((1,)), layer])
    rows = tf.data.Dataset.from_tensors([[11.0]])
    earlier = rows.map(layer)
    model.set_weights([np.float32([10]), np.float32([1]), np.array(0)])
    assert lists(next(iter(rows.map(layer)))) == [[1]]
    model.set_weights([np.float32([8]), np.float32([1]), np.array(0)])
    layer.finalize_state()
    assert lists(next(iter(earlier))) == [[3]]


def test_statistics_that_overflow_are_refused():
    with pytest.raises(ValueError, match="cannot hold"):
        Normalization().adapt(np.array([[1e308], [1e308]]))


def test_a_pipeline_follows_the_training_flag_of_its_model():
    x = np.ones((1, 200), "float32")
    pipeline = Pipeline([Rescaling(1.0), keras.layers.Dropout(0.5, seed=0)])
    model = keras.Sequential([keras.Input((200,)), pipeline])
    assert_same(model.predict(x, verbose=0), x)
    assert_same(model(x, training=False), x)
    assert set(lists(model(x, training=True))[0]) == {0, 2}


def test_a_pipeline_passes_on_a_mask():
    x, mask = native(np.float32([[[1], [9]]])), native(np.array([[True, False]]))
    assert lists(Pipeline([keras.layers.GlobalAveragePooling1D()])(x, mask=mask)) == [[1]]
    padded = Pipeline([keras.layers.Masking(9.0)])(x)
    assert lists(Pipeline([keras.layers.GlobalAveragePooling1D()])(padded)) == [[1]]


SECONDS = np.int32([[1_700_000_001], [1_700_000_039], [-5]])


@pytest.mark.parametrize(
    ("make", "scale"),
    [
        (lambda: Normalization(mean=1_700_000_020, variance=361), 1 / 19),
        (lambda: Normalization(mean=1_700_000_020, variance=361, missing="mean"), 1 / 19),
        (lambda: Rescaling(1, -1_700_000_020), 1),
        (lambda: Rescaling([1 / 3600], [-1_700_000_020 / 3600]), 1 / 3600),
    ],
    ids=["given", "filling", "shift", "hours"],
)
def test_a_wide_offset_cancels_exactly_on_the_backends_own_tensors(make, scale):
    layer, want = make(), (SECONDS.astype("float64") - 1_700_000_020) * scale
    for got in (layer(SECONDS), layer(native(SECONDS)), compiled(layer)(native(SECONDS))):
        np.testing.assert_allclose(arr(got), want, rtol=1e-6)


def test_integers_take_a_scale_of_zero_or_a_far_offset():
    got = Rescaling([0, 1e-30, 2], [3, 1, 0])(native(np.int32([[7, 7, 2**24 + 1]])))
    np.testing.assert_allclose(arr(got), [[3, 1, 2**25 + 2]], rtol=1e-6)


@pytest.mark.only("tensorflow", "torch")
@pytest.mark.parametrize("invert", [False, True])
def test_a_float64_layer_keeps_every_digit_of_a_tensor(invert):
    layer = Normalization(invert=invert, missing="mean", dtype="float64")
    x = np.array([[1 + 2**-40], [3], [np.nan]])
    layer.adapt(x)
    np.testing.assert_allclose(arr(layer(native(x))), arr(layer(x)), rtol=1e-14)
