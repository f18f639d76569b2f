"""Inside `Dataset.map` some rules take other ops, which must give the same values and errors."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import kprep
from kprep.kernel.ops import in_tf_data

from helpers import EDGE_IDS, adapted, arr, assert_same

pytestmark = pytest.mark.once
ROWS = 8192


def mapped(function, columns, sizes):
    """The results for the first rows of `columns`, in a pipeline that cannot know how many."""

    def first(size):
        return function(tf.nest.map_structure(lambda x: tf.constant(x)[:size], columns))

    return list(tf.data.Dataset.from_tensor_slices(sizes).map(first))


def wide_ids(seed):
    rng = np.random.default_rng(seed)
    return rng.integers(-(2**63), 2**63, ROWS) >> rng.integers(0, 64, ROWS)


def test_only_a_datasets_own_function_counts_as_tf_data():
    answers = []

    def ask(x):
        answers.append(in_tf_data())
        return x

    tf.data.Dataset.range(1).map(ask)
    tf.function(ask, autograph=False)(1)
    tf.data.Dataset.range(1).map(lambda x: tf.function(ask, autograph=False)(x))
    ask(1)
    assert answers == [True, False, False, False]


def test_hashed_ids_equal_keras_at_any_batch_size():
    ids = wide_ids(0)
    # Up to the first of the wide ones, a batch's ids fit two words.
    ids[:5000] %= 10**16
    short, rest = [x for x in EDGE_IDS if 0 <= x < 10**16], [10**16, *EDGE_IDS]
    ids[: len(short)], ids[5000 : 5000 + len(rest)] = short, rest
    want, sizes = arr(keras.layers.Hashing(1000)(ids)), [0, 5, 4096, 4097, 5000, ROWS]
    for size, got in zip(sizes, mapped(kprep.Hashing(1000), ids, sizes), strict=True):
        assert_same(got, want[:size])


@pytest.mark.parametrize(("dtype", "last"), [("int32", 0), ("int32", -1), ("uint64", 10**16)])
def test_hashed_ids_of_a_fixed_shape_and_another_dtype_equal_keras(dtype, last):
    ids = np.append(wide_ids(1)[:4999] % 2**31, last).astype(dtype).reshape(-1, 4)
    dataset = tf.data.Dataset.from_tensors(ids).map(kprep.Hashing(1000))
    assert dataset.element_spec == tf.TensorSpec(ids.shape, tf.int64)
    assert_same(next(iter(dataset)), keras.layers.Hashing(1000)(ids))


@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
def test_crossed_ids_equal_keras_at_any_batch_size(shape):
    columns = (wide_ids(2).reshape(shape), wide_ids(3).reshape(shape))
    want, sizes = arr(keras.layers.HashedCrossing(1000)(columns)), [0, 5, 4097, 5000, ROWS]
    for size, got in zip(sizes, mapped(kprep.HashedCrossing(1000), columns, sizes), strict=True):
        assert_same(got, want[:size])


def test_a_cross_of_many_rows_names_those_that_differ():
    layer = kprep.HashedCrossing(1000)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"number of rows, one having.*8191"):
        mapped(lambda ids: layer((ids, ids[1:])), wide_ids(0), [ROWS])


def test_an_integer_lookup_follows_its_vocabulary():
    layer = kprep.IntegerLookup(vocabulary=[2**40, -(2**63), 0])
    dataset = tf.data.Dataset.from_tensors(np.array([0, 7, 2**40, -(2**63)])).map(layer)
    assert next(iter(dataset)).numpy().tolist() == [3, 0, 1, 2]
    layer.set_vocabulary([7])
    assert next(iter(dataset)).numpy().tolist() == [0, 1, 0, 0]


def test_a_table_gives_what_an_eager_call_gives():
    table = {"a": np.array([3, 9, 3, 5]), "b": np.array(["x", "", "y", "x"])}
    table["c"] = np.float32([1.5, np.nan, -2, 0])
    masked = kprep.FeatureSpace.feature("string", kprep.StringLookup(mask_token=""), "one_hot")
    features = {"a": "integer_categorical", "b": masked, "c": "float", "d": "integer_hashed"}
    table["d"] = np.array([10**9, -4, 0, 7])
    other = kprep.FeatureSpace.cross(("d", "b"), 7)
    crosses = [("a", "b"), ("d", "a"), ("b", "d"), ("a", "b", "d"), other]
    space = adapted(kprep.FeatureSpace(features, crosses=crosses), table)
    want = arr(space(table))
    for size, got in zip([0, 1, 4], mapped(space, table, [0, 1, 4]), strict=True):
        assert_same(got, want[:size])
