import jax
import keras
import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import kprep
from kprep import CategoryEncoding

from helpers import (
    BACKEND,
    DENSE_TYPE,
    arr,
    assert_same,
    compiled,
    dtype_of,
    dtype_policy,
    encoded,
    in_tf_data,
    is_sparse,
    lists,
    native,
)

MODES = ("one_hot", "multi_hot", "count")
DTYPES = ["int8", "uint8", "int16", "int32", "uint32", "int64", "uint64", "float32", "float64"]


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("mode", MODES)
@settings(max_examples=15)
@given(
    ids=arrays.arrays(
        st.sampled_from(DTYPES),
        arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3),
        elements=st.integers(0, 5),
    )
)
def test_equals_numpy_and_its_own_symbolic_output(mode, sparse, ids):
    layer = CategoryEncoding(6, mode, sparse)
    got, declared = layer(ids), layer(keras.KerasTensor(ids.shape, ids.dtype.name))
    assert_same(got, encoded(ids, mode, 6))
    assert (tuple(got.shape), dtype_of(got)) == (declared.shape, declared.dtype)
    assert is_sparse(got) == declared.sparse == sparse
    assert sparse or isinstance(got, DENSE_TYPE)


@pytest.mark.parametrize("mode", MODES)
@settings(max_examples=10)
@given(
    ids=arrays.arrays(np.int32, st.sampled_from([(3,), (3, 1), (3, 4)]), elements=st.integers(0, 5))
)
def test_equals_keras(mode, ids):
    got, want = CategoryEncoding(6, mode)(native(ids)), keras.layers.CategoryEncoding(6, mode)(ids)
    assert_same(got, want)
    assert dtype_of(got) == dtype_of(want)


@pytest.mark.parametrize(
    "rows",
    [
        [[0, 2, 2], [], [1]],
        [[0, 2, None, 2], None, [1.0, np.nan]],
        pa.array([[0, 2, 2], None, [None, 1]]),
        tf.ragged.constant([[0, 2, 2], [], [1]]),
        native(tf.SparseTensor([[0, 0], [0, 1], [0, 3], [2, 1]], [0, 2, 2, 1], [3, 4])),
    ],
    ids=["lists", "missing", "arrow", "ragged", "sparse"],
)
def test_lists_of_unequal_length(rows):
    assert lists(CategoryEncoding(3, "count")(rows)) == [[1, 0, 2], [0, 0, 0], [0, 1, 0]]


def test_a_missing_item_is_dropped_from_lists_of_equal_length_too():
    assert lists(CategoryEncoding(3)([[1, None], [0, 2]])) == [[0, 1, 0], [1, 0, 1]]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("bad", [3, -1, 2**32 + 1])
def test_an_id_out_of_range_raises_or_is_ignored(mode, bad):
    with pytest.raises(
        ValueError, match=rf"CategoryEncoding 'city' got id {bad}, outside \[0, 3\)"
    ):
        CategoryEncoding(3, mode, name="city")(np.array([[bad]]))
    layer = CategoryEncoding(3, mode, out_of_range="ignore")
    assert lists(layer(np.array([[bad], [1]]))) == [[0, 0, 0], [0, 1, 0]]


@pytest.mark.parametrize(
    ("ids", "error"),
    [
        ([1.7], ValueError),
        (np.array([[1, np.nan]]), ValueError),
        (["a"], TypeError),
        ({}, TypeError),
    ],
)
def test_what_is_no_id_is_refused(ids, error):
    with pytest.raises(error, match="CategoryEncoding"):
        CategoryEncoding(3)(ids)


@pytest.mark.parametrize(
    "arguments",
    [{}, {"num_tokens": 0}, {"num_tokens": 2.5}, {"num_tokens": 2, "output_mode": "int"}],
)
def test_bad_arguments_are_refused(arguments):
    with pytest.raises(ValueError, match="CategoryEncoding"):
        CategoryEncoding(**arguments)


def test_mixed_precision_does_not_round_ids():
    ids = np.array([[257], [999]])
    with dtype_policy("mixed_bfloat16"):
        layer = CategoryEncoding(1000, "one_hot")
        outputs = [layer(ids), in_tf_data(layer, ids), keras.Sequential([layer])(ids)]
    for output in outputs:
        assert arr(output).argmax(-1).tolist() == [257, 999]


@pytest.mark.parametrize("sparse", [False, True])
def test_count_weights(sparse):
    layer = CategoryEncoding(3, "count", sparse)
    ids, weights = np.int32([[0, 2, 2]]), np.float32([[0.5, 1, 2]])
    assert lists(layer(ids, count_weights=weights)) == [[0.5, 0, 3]]
    assert lists(layer(native(ids), native(weights))) == [[0.5, 0, 3]]
    with pytest.raises(ValueError, match="count_weights"):
        CategoryEncoding(3)(ids, count_weights=weights)


@pytest.mark.parametrize("prepare", [lambda f: f, compiled], ids=["eager", "compiled"])
def test_count_weights_keep_their_gradient(prepare):
    layer = CategoryEncoding(3, "count", out_of_range="ignore")
    ids, weights = native(np.int32([[0, 2, -1]])), native(np.float32([[1, 1, 1]]))
    factors = native(np.float32([3, 5, 7]))
    scaled = prepare(lambda w, ids: layer(ids, count_weights=w) * factors)
    if BACKEND == "jax":
        gradient = jax.grad(lambda w: scaled(w, ids).sum())(weights)
    elif BACKEND == "torch":
        (gradient,) = torch.autograd.grad(scaled(weights.requires_grad_(), ids).sum(), weights)
    else:
        with tf.GradientTape() as tape:
            tape.watch(weights)
            total = tf.reduce_sum(scaled(weights, ids))
        gradient = tape.gradient(total, weights)
    assert lists(gradient) == [[3, 7, 0]]


def test_on_an_accelerator_only_lit_cells_leave_the_host(monkeypatch):
    backend = kprep.shims.shim(BACKEND)
    densify, sent = backend.densify, []
    monkeypatch.setattr(backend, "has_accelerator", lambda: True)
    monkeypatch.setattr(backend, "densify", lambda c, *rest: sent.append(c) or densify(c, *rest))
    got = CategoryEncoding(1000, "count")([[7, 7, 0], [999]])
    assert_same(got, [encoded([7, 7, 0], "count", 1000), encoded([999], "count", 1000)])
    assert [column.values.size for column in sent] == [3]
