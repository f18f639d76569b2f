"""Large batches of strings, in every form that they come in, against Keras and Python."""

import collections

import keras
import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf

from kprep import Hashing, StringLookup
from kprep.columns.packed import all_words, differ
from kprep.columns.strings import as_bytes
from kprep.stats import TokenCounts

from helpers import adapted, arr

pytestmark = pytest.mark.once(on="torch")
ROWS = 34_000


def pool_of(sizes, letters, rng):
    """Few letters and a shared start, so that many strings differ only in size or in one byte."""
    pool = set()
    for size in rng.choice(sizes, 3000):
        ending = "".join(letters[at] for at in rng.integers(0, len(letters), min(size, 6)))
        pool.add("x" * (size - len(ending)) + ending)
    ordered = sorted(pool)
    return [ordered[at] for at in rng.permutation(len(pool))]


def forms_of(strings):
    array = pa.array(strings, pa.string())
    separate = np.array([None if s is None else s.encode().decode() for s in strings], object)
    yield separate
    yield pa.chunked_array([pa.array(["x", *strings[:9000]])[1:], array[:0], array[9000:]])
    yield pa.chunked_array([array[at : at + 500] for at in range(0, len(array), 500)])
    yield array.dictionary_encode()


@pytest.mark.parametrize(
    ("sizes", "letters"),
    [
        (range(8), "ab\1"),
        (range(10), "a\0b"),
        ([3], "abcdefgh"),
        ([7, 8], "abc"),
        ([20], "abc"),
        (range(45), "aé"),
        ([*[5, 6] * 100, 70], "abcd"),
        ([*range(60, 75), *[9] * 200, 247, 248, 5000], "ab"),
    ],
)
@pytest.mark.parametrize("has_gaps", [False, True])
def test_hashes_lookups_and_counts_equal_their_oracles(sizes, letters, has_gaps):
    rng = np.random.default_rng(0)
    pool = pool_of(list(sizes), letters, rng)
    strings = [pool[at] for at in rng.integers(0, len(pool), ROWS)]
    if has_gaps:
        strings[5::1000] = [None] * len(strings[5::1000])
    layer = StringLookup(vocabulary=pool[::2])
    ids = {token: id_ for id_, token in enumerate(pool[::2], 1)}
    counts = collections.Counter(s for s in strings if s is not None)
    ranked = sorted(counts, key=lambda token: (counts[token], as_bytes(token)), reverse=True)
    texts = tf.constant([s or "" for s in strings])
    bins = arr(keras.layers.Hashing(2**31 - 1)(texts)).tolist()
    for form in forms_of(strings):
        assert arr(Hashing(2**31 - 1)(form)).tolist() == bins
        assert arr(layer(form)).tolist() == [ids.get(s, 0) for s in strings]
        assert adapted(StringLookup(), form).get_vocabulary()[1:] == ranked


@pytest.mark.parametrize("size", [15, 63, 70, 247])
def test_a_string_that_differs_from_a_token_in_any_one_byte_is_unknown(size):
    near = ["x" * at + letter + "x" * (size - at - 1) for at in range(size) for letter in "ab"]
    # Enough tokens that strangers land on taken slots.
    fillers = [f"{n:x>{size}}" for n in range(4000)]
    layer = StringLookup(vocabulary=near[::2] + fillers)
    want = [0 if n % 2 else n // 2 + 1 for n in range(len(near))]
    assert arr(layer(pa.array(near * 80))).tolist() == want * 80
    words = all_words(pa.array(near, pa.large_string()), size // 8 + 1)
    assert differ(words[::2], words[1::2]).all()


@pytest.mark.parametrize("stem", ["", "a longer stem "])
def test_strings_that_share_objects_or_do_not_give_the_same(stem):
    words = [f"{stem}{n}" for n in range(20)]
    # Equal strings at two addresses, and both kinds of missing value.
    pool = np.array([*words, *(w.encode().decode() for w in words), None, np.nan], object)
    shared = pool[np.arange(5000) % len(pool)]
    texts = [s if isinstance(s, str) else "" for s in shared]
    want = arr(Hashing(1000)(texts)).tolist()
    apart = np.array([text.encode().decode() for text in texts], object)
    for form in (shared, apart, pa.array(texts)):
        assert arr(Hashing(1000)(form)).tolist() == want
    state = TokenCounts("string").update(shared)
    assert (len(state.tally().tokens), state.missing) == (20, texts.count(""))
    with pytest.raises(TypeError, match="only strings or only numbers"):
        Hashing(9)(np.append(shared, np.array([1], object)))


def test_bytes_that_a_null_hides_are_not_counted():
    strings = pa.array(["a", "hidden", ""] * 200, pa.large_string())
    valid = pa.array([True, False, True] * 200).buffers()[1]
    column = pa.Array.from_buffers(strings.type, 600, [valid, *strings.buffers()[1:]])
    tally = TokenCounts("string").update(column).ranked()
    assert (tally.tokens.to_pylist(), tally.counts.tolist()) == ([b"a", b""], [[200], [200]])


def test_a_string_that_a_dictionary_holds_twice_is_in_its_document_once():
    items = pa.DictionaryArray.from_arrays([0, 1, 2], ["a", "a", "b"])
    tally = (
        TokenCounts("string", by_document=True)
        .update(pa.ListArray.from_arrays([0, 3], items))
        .ranked()
    )
    assert tally.counts.tolist() == [[2, 1], [1, 1]]
