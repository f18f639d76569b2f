"""In a graph, our error is the one that users get. `in_graph` tries the worst order of its ops."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import kprep

from helpers import adapted, assert_same, in_graph

LISTS, IDS = np.ones((4, 40), np.int64), np.ones((4, 1), np.int64)
RAGGED = tf.RaggedTensor.from_tensor(LISTS)
WORDS = np.array(["a b"] * 4)


def cross(*parts):
    return kprep.HashedCrossing(8, "count")(parts)


def text(**options):
    return kprep.TextVectorization(vocabulary=["a"], **options)


@pytest.mark.once(on="torch")
@pytest.mark.parametrize(
    ("make", "inputs", "limit"),
    [
        (lambda: cross, (LISTS, LISTS), "crossed_ids"),
        (lambda: cross, (IDS, LISTS, LISTS), "crossed_ids"),
        (lambda: cross, (LISTS, LISTS.astype("float32")), "crossed_ids"),
        (lambda: cross, (RAGGED, LISTS), "crossed_ids"),
        (lambda: kprep.CategoryEncoding(1000), (IDS,), "dense_bytes"),
        (lambda: kprep.CategoryEncoding(1000, "count"), (RAGGED,), "dense_bytes"),
        (lambda: kprep.CategoryEncoding(1000, "count"), (IDS, IDS), "dense_bytes"),
        (lambda: text(output_sequence_length=1000), (WORDS,), "dense_bytes"),
        (lambda: text(output_sequence_length=1000, split=None), (WORDS[:, None],), "dense_bytes"),
    ],
)
def test_nothing_large_is_made_ahead_of_its_limit(make, inputs, limit, monkeypatch):
    monkeypatch.setattr(kprep.limits, "dense_bytes", 10_000)
    monkeypatch.setattr(kprep.limits, "crossed_ids", 1000)
    with pytest.raises(tf.errors.InvalidArgumentError, match=limit):
        in_graph(make(), *inputs)


@pytest.mark.once(on="torch")
@pytest.mark.parametrize("last", [IDS[:3], LISTS[:3, :2], RAGGED[:3]], ids=["ids", "2", "ragged"])
def test_a_cross_names_rows_that_differ(last):
    with pytest.raises(tf.errors.InvalidArgumentError, match="number of rows"):
        in_graph(cross, IDS, IDS, last)


@pytest.mark.once(on="torch")
@pytest.mark.parametrize("kind", ["float", "integer_hashed"])
@pytest.mark.parametrize("first", ["float", "integer_hashed"])
@pytest.mark.parametrize("mode", ["concat", "dict"])
def test_a_space_names_rows_that_differ(mode, first, kind):
    space = kprep.FeatureSpace({"a": first, "b": kind, "c": kind}, mode)
    with pytest.raises(tf.errors.InvalidArgumentError, match="number of rows"):
        in_graph(lambda *parts: space(dict(zip("abc", parts, strict=True))), IDS, IDS, IDS[:3])


@pytest.mark.once(on="torch")
@pytest.mark.parametrize(
    ("ids", "weights"),
    [
        ([[0, 1, 2], [0, 0, 1]], [[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]]),
        ([[0, 1], [2, 2]], [[1.0, 2.0]]),
        ([[0, 1], [2]], [[1.0, 2.0], [3.0], []]),
        ([[0, 1], [2]], [[1.0], [2.0, 3.0]]),
    ],
    ids=["transposed", "fewer rows", "more lists", "other lists"],
)
def test_count_weights_in_another_layout_are_refused(ids, weights):
    def count(ids, weights):
        return kprep.encode(ids, "count", 3, count_weights=weights)

    with pytest.raises(tf.errors.InvalidArgumentError, match="one weight for each id"):
        in_graph(count, ids, weights, knows_no_size=True)


@pytest.mark.once(on="torch")
def test_spare_rows_of_count_weights_are_refused_beside_ids_of_a_fixed_shape():
    def count(weights):
        return kprep.encode([[0, 1]], "count", 3, sparse=True, count_weights=weights)

    with pytest.raises(tf.errors.InvalidArgumentError, match="one weight for each id"):
        in_graph(count, np.float32([[1, 2], [3, 4]]))


NUMBERS = np.float32([[1, 2, 4], [3, 6, 0]])


def one_float():
    space = kprep.FeatureSpace({"a": "float"})
    return lambda x: space({"a": x})


def host_of_a_model():
    ids = keras.Input((1,), dtype="float32")
    return kprep.split(kprep.Model(ids, kprep.Hashing(5, output_mode="one_hot")(ids)))[0]


def weighted(weights):
    return kprep.encode(IDS, "tf_idf", 3, idf_weights=weights)


@pytest.mark.parametrize(
    ("make", "right", "wrong"),
    [
        (lambda: adapted(kprep.Normalization(), NUMBERS), NUMBERS, NUMBERS[:, :1]),
        (lambda: kprep.Normalization(0, [1, 2], [1, 4]), NUMBERS, NUMBERS[:1]),
        (one_float, NUMBERS[:, :1], NUMBERS),
        (host_of_a_model, NUMBERS[:, :1], NUMBERS),
        (lambda: weighted, NUMBERS[0], NUMBERS[0, :1]),
    ],
    ids=["adapted", "given", "space", "model", "idf_weights"],
)
def test_a_size_that_tracing_leaves_open_is_checked_as_the_graph_runs(make, right, wrong):
    function = make()
    want = function(right)
    assert_same(in_graph(function, right, knows_no_size=True), want)
    with pytest.raises(tf.errors.InvalidArgumentError, match="on axis ., but takes"):
        in_graph(function, wrong, knows_no_size=True)


@pytest.mark.once(on="torch")
def test_xla_refuses_to_broadcast_one_feature_to_many():
    layer = adapted(kprep.Normalization(), NUMBERS)
    assert_same(in_graph(layer, NUMBERS, jit=True, knows_no_size=True), layer(NUMBERS))
    with pytest.raises(tf.errors.InvalidArgumentError, match="not compatible"):
        in_graph(layer, NUMBERS[:, :1], jit=True, knows_no_size=True)


@pytest.mark.once(on="torch")
def test_a_cross_names_inner_axes_that_differ():
    ids = np.arange(12)
    with pytest.raises(tf.errors.InvalidArgumentError, match="number of rows"):
        in_graph(cross, ids.reshape(2, 2, 3, 1), ids.reshape(2, 3, 2, 1), knows_no_size=True)
