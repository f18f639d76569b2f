import itertools

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import kprep
from kprep import HashedCrossing

from helpers import any_int64, arr, assert_same, encoded, in_graph, lists, native

MASK = 2**64 - 1


def cross_of_integers(values, num_bins):
    """The published algorithm, in Python's own integers."""
    factor, crossed = 0xC6A4A7935BD1E995, 0xDECAFCAFFE
    for value in values:
        mixed = (value & MASK) * factor & MASK
        crossed = ((crossed ^ factor) ^ ((mixed ^ mixed >> 47) * factor & MASK)) * factor & MASK
        crossed = (crossed ^ crossed >> 47) * factor & MASK
        crossed ^= crossed >> 47
    return crossed % num_bins


@st.composite
def features(draw):
    rows = draw(st.integers(1, 4))
    kinds = draw(st.lists(st.sampled_from([any_int64, st.text()]), min_size=2, max_size=4))
    return [draw(st.lists(kind, min_size=rows, max_size=rows)) for kind in kinds]


@given(features(), st.sampled_from([1, 7, 2**31 - 1]), st.sampled_from([(-1,), (-1, 1)]))
def test_equals_keras(columns, num_bins, shape):
    tensors = [tf.reshape(kprep.to_tf(column), shape) for column in columns]
    want = keras.layers.HashedCrossing(num_bins)(tensors)
    layer = HashedCrossing(num_bins)
    assert_same(layer(tensors), want)
    assert_same(layer(columns), arr(want).ravel())
    assert_same(in_graph(lambda *x: layer(x), *tensors), want)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "int64", "uint64"])
@pytest.mark.parametrize("shape", [(), (3,), (3, 1)])
@pytest.mark.parametrize("mode", ["int", "one_hot"])
def test_every_dtype_and_rank_equals_keras(dtype, shape, mode):
    a, b = np.random.default_rng(0).integers(-100, 100, (2, *shape)).astype(dtype)
    got = HashedCrossing(11, mode)((a, b))
    assert_same(got, keras.layers.HashedCrossing(11, mode)((np.asarray(a), np.asarray(b))))
    symbolic = [keras.KerasTensor(shape, dtype) for _ in "ab"]
    assert HashedCrossing(11, mode)(symbolic).shape == tuple(got.shape)


def test_large_batches_equal_keras(has_compiled):
    a, b = np.random.default_rng(0).integers(-(2**63), 2**63, (2, 2**17 + 3))
    assert_same(HashedCrossing(10**6)((a, b)), keras.layers.HashedCrossing(10**6)((a, b)))


rows_of_lists = st.lists(
    st.tuples(*[st.lists(any_int64, max_size=3)] * 2, any_int64), min_size=1, max_size=4
)


@settings(max_examples=12)
@given(rows_of_lists)
def test_lists_cross_as_each_rows_cartesian_product(rows):
    want = [
        [cross_of_integers(values, 13) for values in itertools.product(a, b, [c])]
        for a, b, c in rows
    ]
    a, b, c = map(list, zip(*rows, strict=True))
    assert lists(HashedCrossing(13)((a, b, c))) == want
    ragged = [tf.ragged.constant(x, tf.int64, ragged_rank=1) for x in (a, b)]
    assert lists(in_graph(lambda *x: HashedCrossing(13)(x), *ragged, c)) == want
    for mode in ("multi_hot", "count"):
        vectors = [encoded(np.int64(row), mode, 13) for row in want]
        assert_same(HashedCrossing(13, mode)((a, b, c)), vectors)
        assert_same(HashedCrossing(13, mode, True)((ragged[0].to_sparse(), b, c)), vectors)


def test_sparse_strings_equal_tensorflows_own_cross():
    a = tf.ragged.constant([["a", "b"], [], ["c"]]).to_sparse()
    b = tf.ragged.constant([["x", "y"], ["z"], ["x"]]).to_sparse()
    want = tf.sparse.cross_hashed([a, b], 1000)
    assert_same(HashedCrossing(1000)((a, b)), want)
    assert_same(in_graph(lambda *x: HashedCrossing(1000)(x), a, b), want)


def test_dense_lists_of_rank_3():
    a, b = np.arange(8, dtype="int32").reshape(2, 2, 2), np.int32([[[7], [8]], [[9], [10]]])
    want = [
        [[cross_of_integers((int(x), int(y[0])), 13) for x in xs] for xs, y in zip(*p, strict=True)]
        for p in zip(a, b, strict=True)
    ]
    assert lists(HashedCrossing(13)((native(a), native(b)))) == want


def test_single_values_give_a_vector_a_row():
    want = encoded([[cross_of_integers(row, 5)] for row in ((1, 3), (2, 4))], "count", 5)
    assert_same(HashedCrossing(5, "count")(([1, 2], [3, 4])), want)


def test_missing_values_cross_as_the_empty_string_and_leave_lists():
    want = keras.layers.HashedCrossing(1000)((["", "a"], ["", ""]))
    assert_same(HashedCrossing(1000)(([None, "a"], [np.nan, None])), want)
    frame = pd.DataFrame({"a": pd.array([None, 2**53 + 1], "Int64"), "b": ["x", "y"]})
    first = lists(keras.layers.HashedCrossing(1000)(([""], ["x"])))
    second = lists(keras.layers.HashedCrossing(1000)((np.int64([2**53 + 1]), ["y"])))
    assert lists(HashedCrossing(1000)(frame)) == first + second
    got = HashedCrossing(1000)(([[1, None], [2, 3]], [7, 8]))
    assert lists(got) == [
        [cross_of_integers((1, 7), 1000)],
        [cross_of_integers((2, 8), 1000), cross_of_integers((3, 8), 1000)],
    ]


def test_a_cross_past_the_limit_is_refused():
    wide = np.zeros((10, 10**4), "int32")
    for inputs in ((wide, wide), [[[0] * 10**4, []]] * 6):
        with pytest.raises(ValueError, match="crossed_ids"):
            HashedCrossing(5)(inputs)


def test_bad_input_is_refused():
    layer = HashedCrossing(5)
    for inputs, message in [
        (np.int32([1, 2]), "two or more features"),
        ([[1, 2]], "two or more features"),
        (([1, 2], [1]), "same rows"),
        (([1.5], [1]), r"1\.5"),
    ]:
        with pytest.raises(ValueError, match=message):
            layer(inputs)
    with pytest.raises(tf.errors.InvalidArgumentError, match="number of rows"):
        in_graph(lambda *x: layer(x), [1, 2], [1])
