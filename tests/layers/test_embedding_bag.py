"""`EmbeddingBag`, against sums in plain Python and torch's own layer."""

import pickle

import jax
import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
import torch

import kprep

from helpers import BACKEND, arr, compiled, dtype_of, dtype_policy, in_graph, native

TABLE = np.random.default_rng(0).normal(size=(6, 3)).astype("float32")
LISTS = [[0, 5, 5], [], [2], [1, 0, 3, 4, 5, 1, 1, 2, 3]]
WEIGHTS = [[1.0, 0.5, 2.0], [], [-3.0], [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9]]
COMBINERS = ["sum", "mean", "sqrtn"]


def new_bag(combiner="sum", **options):
    bag = kprep.EmbeddingBag(6, 3, combiner, **options)
    bag.set_weights([TABLE])
    return bag


def by_hand(lists, weights=None, combiner="sum"):
    rows = []
    for n, ids in enumerate(lists):
        amounts = np.ones(len(ids)) if weights is None else np.array(weights[n])
        divisor = {"sum": 1, "mean": amounts.sum(), "sqrtn": np.sqrt(amounts @ amounts)}[combiner]
        rows.append(amounts @ TABLE[ids] / divisor if divisor else np.zeros(3))
    return np.array(rows)


def padded(lists, filler):
    width = max(map(len, lists))
    return np.array([row + [filler] * (width - len(row)) for row in lists])


def assert_close(got, want):
    assert arr(got).shape == np.shape(want)
    np.testing.assert_allclose(arr(got), want, rtol=1e-5, atol=1e-6)


def weighted_model(bag, kind=kprep.Model, **options):
    ids = keras.Input((None,), dtype="int32", name="ids", **options)
    weights = keras.Input((None,), name="weights", **options)
    return kind({"ids": ids, "weights": weights}, bag(ids, weights=weights))


@pytest.mark.parametrize("combiner", COMBINERS)
@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["plain", "weighted"])
def test_every_layout_gives_the_combiners_formula(combiner, weights):
    bag, want = new_bag(combiner), by_hand(LISTS, weights, combiner)
    for layout in (
        list,
        pd.Series,
        tf.ragged.constant,
        lambda x: tf.ragged.constant(x).to_sparse(),
    ):
        assert_close(bag(layout(LISTS), weights and layout(weights)), want)
    ids, amounts = padded(LISTS, -1), weights and padded(weights, np.nan).astype("float32")
    assert_close(bag(ids, amounts), want)
    given = [native(ids.astype("int32"))] + ([] if weights is None else [native(amounts)])
    assert_close(compiled(lambda *x: bag(*x))(*given), want)


@pytest.mark.once(on="torch")
def test_agrees_with_torch():
    ids, starts = torch.tensor(keras.tree.flatten(LISTS)), torch.tensor([0, 3, 3, 4])
    theirs = torch.nn.functional.embedding_bag(ids, torch.tensor(TABLE), starts, mode="mean")
    assert_close(new_bag("mean")(LISTS), theirs.numpy())


def test_padding_and_missing_ids_count_for_nothing():
    want = by_hand([[1], [], [2, 3]], combiner="mean")
    assert_close(new_bag("mean")([[1, None], None, [2, -1, 3]]), want)
    assert_close(new_bag("mean")(np.array([[1, np.nan], [np.nan, np.nan], [2, 3]])), want)
    assert_close(new_bag("mean", mask_zero=True)([[1, 0], [0, 0], [2, 3]]), want)
    assert_close(new_bag("mean")([[1, None]], [[2, None]]), TABLE[[1]])
    for nothing in ([None, None], [[], []], np.zeros((2, 0), int)):
        assert_close(new_bag("sqrtn")(nothing), np.zeros((2, 3)))
    assert_close(new_bag()(np.zeros((0, 2), int)), np.zeros((0, 3)))


def test_weights_that_cancel_give_zeros():
    assert_close(new_bag("mean")([[1, 2]], [[1, -1]]), np.zeros((1, 3)))


def test_the_last_axis_is_pooled_at_any_rank():
    nested, weights = [LISTS[:2], LISTS[2:]], [WEIGHTS[:2], WEIGHTS[2:]]
    want = by_hand(LISTS, WEIGHTS).reshape(2, 2, 3)
    assert_close(new_bag()(nested, weights), want)
    dense = (padded(LISTS, -1).reshape(2, 2, -1), padded(WEIGHTS, 0).reshape(2, 2, -1))
    assert_close(new_bag()(*dense), want)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([[[1, 6]]], r"id 6, outside \[0, 6\)"),
        ([[[-2], []]], "id -2"),
        ([[[2**32 + 1]]], "id 4294967297"),
        ([np.array([[2**64 - 1]], "uint64")], "id 18446744073709551615"),
        ([[[1.5]]], "1.5, which is not a whole number"),
        ([[["a"]]], "strings"),
        ([[1, 2]], "a list of ids for each row"),
        ([[[[1], [2, 3]], [[4]]]], "Only the last axis"),
        ([[[1, 2], [3]], [[1.0], [1.0, 2.0]]], "A list of 2 ids has another number"),
        ([[[1, 2]], [[1.0]]], r"weights of shape \(1, 1\)"),
        ([[[1, 2]], [[1.0, None]]], "a missing weight"),
    ],
)
def test_bad_input_is_refused_by_name(arguments, message):
    with pytest.raises((ValueError, TypeError), match=f"EmbeddingBag 'films' .*{message}"):
        new_bag(name="films")(*arguments)


@pytest.mark.once
def test_bad_arguments_are_refused():
    for arguments, message in [((0, 2), "input_dim=0"), ((2, 2, "max"), "combiner='max'")]:
        with pytest.raises(ValueError, match=message):
            kprep.EmbeddingBag(*arguments)
    with pytest.raises(ValueError, match="holds at most"):
        kprep.EmbeddingBag(2**31, 2)
    with pytest.raises(ValueError, match=r"ids of shape \(None,\)"):
        new_bag()(keras.Input((), dtype="int32"))


def test_a_compiled_step_never_reads_a_wrong_row():
    bag, ids = new_bag("mean"), np.array([[1, 6, -4, 2.5, np.nan, 2**32]], "float32")
    assert_close(compiled(lambda x: bag(x))(native(ids)), TABLE[[1]])


def test_lists_and_weights_in_a_tf_graph():
    bag = new_bag("sqrtn")
    assert_close(in_graph(bag, LISTS, WEIGHTS), by_hand(LISTS, WEIGHTS, "sqrtn"))
    rows = tf.data.Dataset.from_tensors([[2]]).map(bag)
    bag.set_weights([2 * TABLE])
    assert_close(rows.get_single_element(), 2 * TABLE[[2]])


@pytest.mark.parametrize("combiner", ["mean", "sqrtn"])
def test_weights_get_their_gradient_and_an_empty_list_gives_no_nan(combiner):
    bag, ids, amounts = new_bag(combiner), np.array([[1, 2], [-1, -1]]), np.ones((2, 2), "float32")
    if BACKEND == "jax":
        got = jax.grad(lambda x: bag(ids, x).sum())(amounts)
    elif BACKEND == "torch":
        x = torch.tensor(amounts, requires_grad=True)
        (got,) = torch.autograd.grad(bag(ids, x).sum(), x)
    else:
        x = tf.Variable(amounts)
        with tf.GradientTape() as tape:
            total = tf.reduce_sum(bag(ids, x))
        got = tape.gradient(total, x)
    gap = (TABLE[1] - TABLE[2]).sum() / (4 if combiner == "mean" else 8**0.5)
    assert_close(got, [[gap, -gap], [0, 0]])


@pytest.mark.parametrize("kind", [kprep.Model, keras.Model])
def test_a_step_moves_the_rows_as_a_dense_layer_on_counts_does(kind):
    bag, labels = new_bag(), np.arange(12, dtype="float32").reshape(4, 3)
    model = weighted_model(bag, kind)
    model.compile(keras.optimizers.SGD(0.1), "mse")
    x = {"ids": LISTS, "weights": WEIGHTS}
    if kind is keras.Model:
        x = {"ids": padded(LISTS, -1), "weights": padded(WEIGHTS, 0)}
    model.fit(x, labels, batch_size=4, verbose=0)
    counts = np.array([np.bincount(np.int64(i), w, 6) for i, w in zip(LISTS, WEIGHTS, strict=True)])
    assert_close(bag.embeddings, TABLE - 0.1 * counts.T @ (counts @ TABLE - labels) / 6)


@pytest.mark.only("tensorflow")
def test_a_plain_model_takes_ragged_tensors():
    model = weighted_model(new_bag("mean"), keras.Model, ragged=True)
    x = {"ids": tf.ragged.constant(LISTS), "weights": tf.ragged.constant(WEIGHTS)}
    assert_close(model.predict(x, verbose=0), by_hand(LISTS, WEIGHTS, "mean"))


@pytest.mark.parametrize("source", ["generator", "tf.data"])
def test_batches_of_forty_lengths_reach_the_step_in_four(source):
    lengths = range(1, 41)
    model = kprep.Sequential([keras.Input((None,), dtype="int64"), new_bag("mean")])
    batches = [[[1] * length, [2]] for length in lengths]
    preprocess, _ = kprep.split(model)
    if source == "tf.data":
        lists = tf.ragged.constant([row for batch in batches for row in batch])
        rows = tf.data.Dataset.from_tensor_slices(lists).batch(2)
        encoded, data = rows.map(preprocess), rows
    else:
        encoded, data = map(preprocess, batches), (batch for batch in batches)
    assert {x.shape[1] for x in encoded} == {8, 16, 32, 64}
    assert_close(model.predict(data, verbose=0), TABLE[[1, 2] * 40])


def test_a_model_compiles_whole_and_checks_ids_on_the_host():
    model = weighted_model(new_bag("mean", name="films"))
    model.compile("sgd", "mse", jit_compile=BACKEND != "torch")
    assert model.jit_compile == (BACKEND != "torch")
    table = pd.DataFrame({"ids": LISTS, "weights": WEIGHTS})
    assert_close(model.predict(table, verbose=0), by_hand(LISTS, WEIGHTS, "mean"))
    with pytest.raises(ValueError, match="'films' got id 9"):
        model.predict({"ids": [[9], []], "weights": [[1], []]}, verbose=0)


def test_a_lookups_missing_items_are_dropped_whether_or_not_the_lists_are_even():
    model = kprep.Sequential([kprep.StringLookup(vocabulary=list("abcde")), new_bag("mean")])
    assert_close(model([["a", None], ["b", "?"]]), by_hand([[1], [2, 0]], combiner="mean"))
    assert_close(model([["a", None], []]), by_hand([[1], []]))


def test_texts_padding_is_left_out_or_warned_of():
    words = kprep.TextVectorization(vocabulary=list("abcd"))
    model = kprep.Sequential([words, new_bag("mean", mask_zero=True)])
    assert_close(model(["a b c", "d", ""]), by_hand([[2, 3, 4], [5], []], combiner="mean"))
    with pytest.warns(UserWarning, match="mask_zero=True"):
        kprep.Sequential([words, new_bag()])(["a"])


def test_a_frozen_table_trains_once_it_is_thawed():
    bag = new_bag(trainable=False)
    model = kprep.Sequential([keras.Input((None,), dtype="int64"), bag])
    assert bag in kprep.split(model)[1].layers
    bag.trainable = True
    model.compile("sgd", "mse")
    model.train_on_batch([[1], []], np.ones((2, 3)))
    assert (arr(bag.embeddings) != TABLE).any(1).tolist() == [False, True] + [False] * 4


def test_mixed_precision_sums_in_float32():
    with dtype_policy("mixed_bfloat16"):
        bag = kprep.EmbeddingBag(3000, 1, embeddings_initializer="ones")
        got = keras.Sequential([bag])(np.full((1, 1024), 2999))
    assert (dtype_of(got), bag.embeddings.dtype, arr(got).item()) == ("bfloat16", "float32", 1024)


def test_regularizer_and_constraint_apply_and_save(tmp_path):
    options = {"embeddings_regularizer": keras.regularizers.L2(1.0)}
    model = weighted_model(new_bag("sqrtn", embeddings_constraint="non_neg", **options))
    model.save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    x, want = {"ids": LISTS, "weights": WEIGHTS}, by_hand(LISTS, WEIGHTS, "sqrtn")
    preprocess, core = kprep.split(model)
    assert_close(core(pickle.loads(pickle.dumps(preprocess))(x)), want)
    model.compile("sgd", "mse")
    np.testing.assert_allclose(model.train_on_batch(x, want), (TABLE**2).sum(), rtol=1e-5)
    assert model.get_weights()[0].min() == 0
