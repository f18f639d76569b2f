"""In a graph, our error is the one that users get. `in_graph` tries the worst order of its ops."""

import numpy as np
import pytest
import tensorflow as tf

import kprep

from helpers import in_graph

pytestmark = pytest.mark.once

LISTS, IDS = np.ones((4, 40), np.int64), np.ones((4, 1), np.int64)
RAGGED = tf.RaggedTensor.from_tensor(LISTS)
WORDS = np.array(["a b"] * 4)


def cross(*parts):
    return kprep.HashedCrossing(8, "count")(parts)


def text(**options):
    return kprep.TextVectorization(vocabulary=["a"], **options)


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


@pytest.mark.parametrize("last", [IDS[:3], LISTS[:3, :2], RAGGED[:3]], ids=["ids", "2", "ragged"])
def test_a_cross_names_rows_that_differ(last):
    with pytest.raises(tf.errors.InvalidArgumentError, match="number of rows"):
        in_graph(cross, IDS, IDS, last)


@pytest.mark.parametrize("kind", ["float", "integer_hashed"])
@pytest.mark.parametrize("first", ["float", "integer_hashed"])
def test_a_space_names_rows_that_differ(first, kind):
    space = kprep.FeatureSpace({"a": first, "b": kind, "c": kind})
    with pytest.raises(tf.errors.InvalidArgumentError, match="number of rows"):
        in_graph(lambda *parts: space(dict(zip("abc", parts, strict=True))), IDS, IDS, IDS[:3])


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
        if isinstance(ids, tf.Tensor):
            # As a pipeline of padded batches gives them, with no size known.
            ids, weights = (x[:, : tf.reduce_max(tf.shape(x))] for x in (ids, weights))
        return kprep.encode(ids, "count", 3, count_weights=weights)

    with pytest.raises(tf.errors.InvalidArgumentError, match="one weight for each id"):
        in_graph(count, ids, weights)
