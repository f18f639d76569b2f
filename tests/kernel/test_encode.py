from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import kprep
from kprep import threads

from helpers import arr, assert_same, encoded, in_graph, lists

pytestmark = pytest.mark.once(on="torch")
MODES = ("one_hot", "multi_hot", "count")
shapes = arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=3)
dense_ids = arrays.arrays(np.int64, shapes, elements=st.integers(0, 4))
rows_of_ids = st.lists(st.lists(st.integers(0, 4), max_size=4), min_size=1, max_size=4)


def ragged(rows, rank=1):
    return tf.ragged.constant(rows, tf.int64, ragged_rank=rank)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("mode", MODES)
@given(ids=dense_ids)
def test_dense_ids_encode_as_numpy_does_eagerly_and_in_a_graph(mode, sparse, ids):
    def encode(x):
        return kprep.encode(x, mode, 5, sparse=sparse)

    for got in (encode(ids), in_graph(encode, ids)):
        assert isinstance(got, tf.SparseTensor if sparse else tf.Tensor)
        assert_same(got, encoded(ids, mode, 5))


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("mode", MODES)
@settings(max_examples=6)
@given(ids=arrays.arrays(np.int64, shapes, elements=st.sampled_from([-1, 0, 4, 5, 2**32 + 1])))
def test_under_xla_ids_out_of_range_light_no_column(mode, sparse, ids):
    got = in_graph(lambda x: kprep.encode(x, mode, 5, sparse=sparse), ids, jit=True)
    assert_same(got, encoded(ids, mode, 5))


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("mode", ["multi_hot", "count"])
@settings(max_examples=10)
@given(rows=rows_of_ids)
def test_ragged_and_sparse_rows_encode_one_by_one(mode, sparse, rows):
    def encode(x):
        return kprep.encode(x, mode, 5, sparse=sparse)

    want = [encoded(row, mode, 5) for row in rows]
    assert_same(encode(rows), want)
    for x in (ragged(rows), ragged(rows).to_sparse()):
        assert_same(encode(x), want)
        assert_same(in_graph(encode, x), want)


@pytest.mark.parametrize("run", [lambda f, x: f(x), in_graph], ids=["eager", "graph"])
def test_outer_ragged_axes_stay_ragged_or_are_padded_when_sparse(run):
    x = ragged([[[0, 0], [2]], [], [[]]], rank=2)
    assert lists(run(lambda x: kprep.encode(x, "count", 3), x)) == [
        [[2, 0, 0], [0, 0, 1]],
        [],
        [[0, 0, 0]],
    ]
    want = np.zeros((3, 2, 3))
    want[0] = [[2, 0, 0], [0, 0, 1]]
    assert_same(run(lambda x: kprep.encode(x, "count", 3, sparse=True), x), want)
    one_hot = run(lambda x: kprep.encode(x, "one_hot", 2), ragged([[1, 0], [1]]))
    assert lists(one_hot) == [[[0, 1], [1, 0]], [[0, 1]]]


def test_gaps_in_sparse_input_are_not_id_zero():
    x = tf.SparseTensor([[1, 0, 1], [0, 1, 0]], [0, 2], [2, 2, 2])
    assert lists(kprep.encode(x, "count", 3)) == [[[0, 0, 0], [0, 0, 1]], [[1, 0, 0], [0, 0, 0]]]
    assert np.argwhere(arr(kprep.encode(x, "one_hot", 3))).tolist() == [[0, 1, 0, 2], [1, 0, 1, 0]]


def test_sparse_output_is_ordered_and_has_no_repeats():
    got = kprep.encode([[2, 0, 2], [1, 1, 1]], "count", 3, sparse=True)
    assert got.indices.numpy().tolist() == [[0, 0], [0, 2], [1, 1]]
    assert got.values.numpy().tolist() == [1, 2, 3]


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("wrap", [list, tf.ragged.constant])
def test_weights_and_idf(sparse, wrap):
    ids, weights = [[0, 2, 2], [1]], wrap([[0.5, 1.0, 2.0], [4.0]])
    got = kprep.encode(ids, "count", 3, sparse=sparse, count_weights=weights)
    assert lists(got) == [[0.5, 0, 3], [0, 4, 0]]
    got = kprep.encode(ids, "tf_idf", 3, sparse=sparse, idf_weights=[1, 2, 0.25])
    assert lists(got) == [[1, 0, 0.5], [0, 2, 0]]
    got = in_graph(
        lambda x: kprep.encode(x, "tf_idf", 3, "float32", sparse, weights, [1, 2, 3]), ids
    )
    assert lists(got) == [[0.5, 0, 9], [0, 8, 0]]


@pytest.mark.parametrize("mode", ["multi_hot", "count"])
def test_large_outputs_are_written_whole_by_several_threads(mode):
    ids = np.random.default_rng(0).integers(-1, 700, (3001, 5))
    assert_same(kprep.encode(ids, mode, 700, out_of_range="ignore"), encoded(ids, mode, 700))


def test_int_mode_keeps_ids_whole():
    got = kprep.encode([2**53 + 1], "int", 2**60)
    assert (got.dtype, lists(got)) == (tf.int64, [2**53 + 1])
    with pytest.raises(ValueError, match="int32 cannot hold"):
        kprep.encode([2**31], "int", 2**60, dtype="int32")


def test_counts_do_not_stall_or_wrap_in_narrow_dtypes():
    ids = np.zeros((1, 3072), "int32")
    assert lists(kprep.encode(ids, "count", 1, dtype="bfloat16")) == [[3072]]
    assert lists(in_graph(lambda x: kprep.encode(x, "count", 1, dtype="float16"), ids)) == [[3072]]
    with pytest.raises(ValueError, match="3072, which int8 cannot hold"):
        kprep.encode(ids, "count", 1, dtype="int8")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([3], "count", 3), r"id 3, outside \[0, 3\)"),
        ((np.int8([-1]), "count", 300), "id -1"),
        ((np.uint64([2**63 + 1]), "count", 3), f"id {2**63 + 1}"),
        (([1.7], "count", 3), "1.7, which is not a whole number"),
        (([np.inf], "count", 3), "inf, which is not a whole number"),
        (([0], "hot", 3), "output_mode='hot'"),
        (([0], "count", 0), "depth=0"),
        (([0], "int", 3, "int64", True), "sparse=True"),
        (([0], "tf_idf", 3), "idf_weights"),
        (([0], "tf_idf", 3, "float32", False, None, [1.0]), "needs 3 idf_weights"),
        (([0], "one_hot", 3, "float32", False, [1.0]), "count_weights"),
        (([0, 1], "count", 3, "float32", False, [1.0]), "one weight for each id"),
        (([[0], [1, 1]], "count", 3, "float32", False, [[1, 1], [1]]), "one weight for each id"),
    ],
)
def test_bad_input_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        kprep.encode(*arguments)


def test_a_graph_names_the_id_out_of_range():
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"got id \] ?\[7.*outside \[0, 3\)"):
        in_graph(lambda x: kprep.encode(x, "count", 3), [[1, 7]])


def test_a_dense_output_past_the_limit_is_refused(monkeypatch):
    with pytest.raises(ValueError, match=r"dense_bytes.*sparse=True"):
        kprep.encode(np.zeros(4096, "int32"), "one_hot", 2**40)
    assert kprep.encode([2**39], "one_hot", 2**40, sparse=True).shape == (1, 2**40)
    monkeypatch.setattr(kprep.limits, "dense_bytes", 100)
    with pytest.raises(tf.errors.InvalidArgumentError, match="sparse=True"):
        in_graph(lambda x: kprep.encode(x, "one_hot", 10), [0, 1, 2])


@pytest.mark.once
def test_a_large_batch_is_encoded_after_the_thread_pool_has_shut_down(monkeypatch):
    pool = ThreadPoolExecutor()
    pool.shutdown()
    monkeypatch.setattr(threads, "_pool", lambda: pool)
    ids = np.arange(4000) % 500
    assert_same(kprep.encode(ids, "one_hot", 500), np.eye(500)[ids])
