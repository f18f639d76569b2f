import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from kprep import TextVectorization

from helpers import BACKEND, adapted, arr, assert_same, in_graph, in_tf_data, lists

TEXTS = ["The cat, the CAT!", "", "É cole\tof\x0bcats\u00a0x", "it's a dog's  life", "cat"]
OTHERS = ["a cat of dogs", "?", "THE É life cat cat"]


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"output_sequence_length": 3, "max_tokens": 5},
        {"output_sequence_length": 9, "standardize": None},
        {"output_mode": "multi_hot", "ngrams": 2, "standardize": "lower"},
        {"output_mode": "count", "ngrams": (3, 1), "standardize": "strip_punctuation"},
        {"output_mode": "tf_idf", "max_tokens": 40, "pad_to_max_tokens": True},
        {"split": "character", "ngrams": 2},
        {"split": None},
        {"split": lambda texts: tf.strings.split(texts, "a")},
    ],
    ids=str,
)
def test_equals_keras(arguments):
    ours = adapted(TextVectorization(**arguments), TEXTS)
    theirs = adapted(keras.layers.TextVectorization(**arguments), TEXTS)
    assert ours.get_vocabulary() == theirs.get_vocabulary()
    for texts in (np.array(OTHERS), np.array(OTHERS)[:, None]):
        want = theirs(texts)
        want = arr(want.to_tensor() if isinstance(want, tf.RaggedTensor) else want)
        for got in (ours(texts), in_graph(ours, texts)):
            assert arr(got).shape == want.shape
            np.testing.assert_allclose(arr(got), want, rtol=1e-6)
        declared = ours(keras.KerasTensor(texts.shape, "string"))
        assert tf.TensorShape(declared.shape).is_compatible_with(want.shape)


@pytest.mark.once
@settings(max_examples=15)
@given(st.lists(st.text("aB.é \t\n\x0b\x1c\x85\0") | st.binary(max_size=6), min_size=1, max_size=4))
def test_known_texts_split_as_they_do_in_a_graph(texts):
    layer = adapted(TextVectorization(ngrams=2), [*texts, "a"])
    assert_same(layer(texts), in_graph(layer, texts))
    assert 1 not in arr(layer(texts))


def test_one_hot_gives_a_vector_for_each_token():
    layer = TextVectorization(vocabulary=["a"], output_mode="one_hot")
    assert lists(layer(["a ?x", "a"])) == [[[0, 1], [1, 0]], [[0, 1], [0, 0]]]
    assert lists(layer(["a"])) == lists(in_graph(layer, ["a"])) == [[[0, 1]]]


def test_shapes_of_any_rank():
    layer = TextVectorization(vocabulary=["a", "b"])
    assert lists(layer("b a")) == [3, 2]
    nested = np.array([[["a"], ["b a"]]])
    assert lists(layer(nested)) == lists(in_graph(layer, nested)) == [[[2, 0], [3, 2]]]
    counting = TextVectorization(vocabulary=["a", "b"], output_mode="count")
    assert lists(counting(nested)) == [[[0, 1, 0], [0, 1, 1]]]
    assert arr(counting([])).shape == (0, 3)
    assert arr(layer(["", "?"])).shape == (2, 0)
    with pytest.raises(ValueError, match="one text a row"):
        layer([["a", "b"]])


def test_ragged_and_sparse_output_on_every_backend():
    layer = TextVectorization(vocabulary=["a"], ragged=True, output_sequence_length=2)
    assert lists(layer(["a b a", ""])) == lists(in_graph(layer, ["a b a", ""])) == [[2, 1], []]
    assert lists(
        TextVectorization(vocabulary=["a"], output_mode="count", sparse=True)(["a a"])
    ) == [[0, 2]]


def test_lists_of_tokens_with_no_split():
    layer = TextVectorization(vocabulary=["a", "a b"], split=None, ngrams=2)
    assert lists(layer([["A", None, "b"], ["a"]])) == [[2, 1, 3], [2, 0, 0]]
    assert lists(layer([["A", "b"]])) == lists(in_graph(layer, [["A", "b"]])) == [[2, 1, 3]]


def test_a_missing_text_has_no_tokens_and_is_no_document():
    with_gaps, without = (
        adapted(TextVectorization(output_mode="tf_idf"), texts)
        for texts in (["a b", None, "a", np.nan], ["a b", "a"])
    )
    assert_same(with_gaps(["a b", None]), without(["a b", ""]))


def test_unicode_standardize():
    layer = adapted(TextVectorization(standardize="unicode"), ["«ÉCOLE»\u00a0école\0Мир… $5"])
    assert layer.get_vocabulary(False) == ["école", "мир", "5"]
    assert lists(layer(["¿МИР?"])) == lists(in_graph(layer, ["¿МИР?"])) == [[3]]


def test_a_custom_standardize_gets_what_keras_gives_it():
    layer = adapted(TextVectorization(standardize=tf.strings.upper), ["a b b", None])
    assert lists(layer(["b A", None])) == [[2, 3], [0, 0]]
    assert lists(in_tf_data(layer, np.array(["b A"]))) == [[2, 3]]
    if BACKEND != "tensorflow":
        assert lists(TextVectorization(vocabulary=["A"], standardize=np.char.upper)(["a"])) == [[2]]
