import collections

import numpy as np
import pyarrow as pa
import pytest

import kprep

from helpers import arr, in_graph

TEXTS = [
    "London",
    "LONDN",
    "a",
    "aaaaaa",
    "北京市朝阳区",
    "北京市海淀区",
    "Straße 😀",
    "strasse",
    "a\0",
]


@pytest.mark.parametrize("size", [1, 3, 5])
def test_products_are_the_cosines_of_ngram_counts(size):
    def grams(text):
        text = f" {text.casefold()} ".ljust(size)
        return collections.Counter(text[n : n + size] for n in range(len(text) - size + 1))

    counts = list(map(grams, TEXTS))
    products = np.array([[sum(a[gram] * b[gram] for gram in a) for b in counts] for a in counts])
    lengths = np.sqrt(np.diag(products))
    x = arr(kprep.NgramHashing(2**18, size)(TEXTS))
    np.testing.assert_allclose(x @ x.T, products / np.outer(lengths, lengths), atol=1e-5)


def test_rows_have_length_one_where_bins_collide():
    x = arr(kprep.NgramHashing(3)([*TEXTS, "", None]))
    np.testing.assert_allclose(np.linalg.norm(x, axis=1), [1] * len(TEXTS) + [0, 0], 1e-6)


def test_bins_never_change_as_saved_models_depend_on_them():
    assert np.flatnonzero(arr(kprep.NgramHashing(1000)("ab北"))).tolist() == [59, 738, 885]


def test_bins_fill_evenly():
    words = [
        f"{a}{b}{c}" for a in "abcdefghijklmnop" for b in range(16) for c in "北京市朝阳区海淀"
    ]
    # Each word is one n-gram, so a bin gets 32 of them, give or take 5.6.
    sizes = arr(kprep.NgramHashing(64, 6)(words)).sum(0)
    assert sizes.min() > 12 and sizes.max() < 56


def test_every_form_of_input_agrees():
    layer, texts = kprep.NgramHashing(32), [*TEXTS, *TEXTS]
    wanted = arr(layer(texts))
    np.testing.assert_array_equal(arr(layer(pa.array(texts).dictionary_encode())), wanted)
    np.testing.assert_array_equal(arr(layer(texts[0])), wanted[0])
    broken = [b"caf\xe9", b"\xe2\x82", b"\xed\xa0\x80x"]
    np.testing.assert_allclose(arr(in_graph(layer, broken)), arr(layer(broken)))


def test_bad_input_is_refused():
    with pytest.raises(ValueError, match="one string a row"):
        kprep.NgramHashing(8)([["a", "b"]])
    with pytest.raises(TypeError, match="takes strings"):
        kprep.NgramHashing(8)([1])
    with pytest.raises(ValueError, match="dtype of floats"):
        kprep.NgramHashing(8, dtype="int32")
