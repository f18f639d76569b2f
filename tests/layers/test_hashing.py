import itertools

import keras
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from kprep import Hashing

from helpers import (
    BACKEND,
    EDGE_IDS,
    ID_DTYPE,
    any_int64,
    arr,
    assert_same,
    dtype_of,
    encoded,
    in_graph,
    lists,
    native,
)

salts = st.none() | st.integers(0, 2**63 - 1) | st.tuples(any_int64, any_int64)
bin_counts = st.sampled_from([1, 2, 7, 1000, 2**31 - 1])


@given(st.lists(any_int64, min_size=1, max_size=8), bin_counts, salts, st.booleans())
def test_integers_equal_keras(ids, num_bins, salt, masked):
    arguments = (num_bins, ids[0] if masked else None, salt)
    assert_same(Hashing(*arguments)(ids), keras.layers.Hashing(*arguments)(np.int64(ids)))


@given(st.lists(st.text() | st.binary(), min_size=1, max_size=8), bin_counts, salts, st.booleans())
def test_strings_equal_keras(strings, num_bins, salt, masked):
    arguments = (num_bins, strings[0] if masked else None, salt)
    want = keras.layers.Hashing(*arguments)(tf.constant(strings))
    assert_same(Hashing(*arguments)(strings), want)
    assert_same(Hashing(*arguments)(tf.constant(strings)), want)


@pytest.mark.parametrize(
    "dtype", ["bool", "int8", "uint8", "int16", "int32", "uint32", "uint64", "float32", "float64"]
)
@pytest.mark.parametrize("shape", [(), (3,), (300, 1), (2, 0), (2, 3, 2)])
def test_every_dtype_and_rank_equals_keras(dtype, shape):
    ids = np.asarray(np.random.default_rng(0).integers(-100, 100, shape)).astype(dtype)
    got = Hashing(97)(ids)
    assert_same(got, keras.layers.Hashing(97)(ids))
    assert dtype_of(got) == Hashing(97)(keras.KerasTensor(shape, dtype)).dtype == ID_DTYPE


@pytest.mark.once
@pytest.mark.parametrize("salt", [None, (133, -137)])
def test_arithmetic_equals_hashing_the_text_over_the_whole_range(salt, has_compiled):
    rng = np.random.default_rng(0)
    wide = rng.integers(-(2**63), 2**63, 40_000) >> rng.integers(0, 64, 40_000)
    wide[: len(EDGE_IDS)] = EDGE_IDS
    layer, theirs = Hashing(2**62 + 1, salt=salt), keras.layers.Hashing(2**62 + 1, salt=salt)
    # The longest id decides how many words the arithmetic takes.
    shorter = [np.where((wide >= 0) & (wide < top), wide, 0) for top in (10**8, 10**16)]
    for ids in (wide, *shorter, wide.view("uint64")):
        assert_same(layer(ids), theirs(ids))
    assert_same(in_graph(layer, wide, jit=has_compiled), theirs(wide))


@pytest.mark.parametrize("size", [8192, 2**15 + 1, 2**18 + 5])
def test_large_batches_of_any_size_equal_keras(size, has_compiled):
    rng = np.random.default_rng(0)
    ids = rng.integers(0, 10 ** rng.integers(1, 9, size), dtype="int32")
    assert_same(Hashing(1000, 5)(native(ids)), keras.layers.Hashing(1000, 5)(ids))


@pytest.mark.parametrize(("dtype", "mask"), [("int32", None), ("uint64", 2**20 - 1)])
def test_every_small_id_equals_keras(dtype, mask, has_compiled):
    ids = np.arange(2**20 + 2, dtype=dtype).reshape(-1, 2)
    want = arr(keras.layers.Hashing(2**31 - 1, mask)(ids.astype("int64")))
    # The last row is just past the ids that get a table.
    for rows in (slice(1, -1), slice(-999, -1), slice(-999, None), slice(3)):
        assert_same(Hashing(2**31 - 1, mask)(ids[rows]), want[rows])


@pytest.mark.parametrize("mode", ["one_hot", "multi_hot", "count"])
@pytest.mark.parametrize("shape", [(1,), (4,), (4, 1), (4, 3), (2, 2, 3)])
def test_vector_modes_encode_the_ids(mode, shape):
    values = np.arange(np.prod(shape), dtype="int32").reshape(shape)
    want = encoded(arr(keras.layers.Hashing(5, 0)(values)), mode, 5)
    for sparse in (False, True):
        layer = Hashing(5, 0, output_mode=mode, sparse=sparse)
        assert_same(layer(values), want)
        assert layer(keras.KerasTensor(shape, "int32")).shape == want.shape


@pytest.mark.parametrize(
    "column",
    [
        ["7", None],
        [7, None],
        np.array([7, np.nan]),
        pd.Series([7, pd.NA], dtype="Int64"),
        pd.Series(["7", None]),
        pd.Series(["7", None], dtype="category"),
    ],
)
def test_a_missing_value_hashes_as_the_empty_string(column):
    assert_same(Hashing(1000)(column), keras.layers.Hashing(1000)(["7", ""]))


def test_a_missing_value_takes_the_masks_bin():
    assert lists(Hashing(1000, mask_value="-")(["-", None]))[:2] == [0, 0]
    assert lists(Hashing(1000, mask_value=-1)([-1, None])) == [0, 0]
    assert lists(in_graph(Hashing(1000, mask_value=-1), [-1.0, np.nan])) == [0, 0]
    assert lists(Hashing(1000, mask_value="-")([None])) == [0]


def test_ragged_and_sparse_input_keep_their_layout():
    a, b, c = lists(keras.layers.Hashing(1000)(["1", "2", "3"]))
    layer = Hashing(1000)
    assert lists(layer([["1", None, "2"], [], ["3"]])) == [[a, b], [], [c]]
    assert lists(in_graph(layer, [[1.0, np.nan, 2.0], [3.0]])) == [[a, b], [c]]
    assert lists(layer(native(tf.SparseTensor([[0, 1], [1, 0]], [1, 3], [2, 2])))) == [
        [0, a],
        [c, 0],
    ]


def test_more_bins_than_32_bits_hold():
    want = tf.strings.to_hash_bucket_fast(["a", "b"], 2**40)
    if BACKEND == "jax":
        with pytest.raises(ValueError, match="JAX_ENABLE_X64"):
            Hashing(2**40)(["a", "b"])
    else:
        assert_same(Hashing(2**40)(["a", "b"]), want)
    with pytest.raises(ValueError, match="int32 cannot hold"):
        Hashing(2**40, dtype="int32")(["a", "b"])


def test_bad_input_is_refused():
    with pytest.raises(ValueError, match=r"1\.7"):
        Hashing(3)([1.7])
    with pytest.raises(TypeError, match="only strings or only numbers"):
        Hashing(3)([1, "a"])
    with pytest.raises(TypeError, match="mask_value"):
        Hashing(3, mask_value="")([1])
    with pytest.raises(TypeError, match="jit_compile=False"):
        in_graph(Hashing(3), ["a"], jit=True)
    for arguments in ({"num_bins": 0}, {"salt": [1]}, {"sparse": True}, {"dtype": "float32"}):
        with pytest.raises(ValueError, match="Hashing"):
            Hashing(**{"num_bins": 3, **arguments})


@pytest.mark.parametrize("ids", [7, [], [0, 9, 10, 999, 1000, 2**20 - 1], [[2**20], [5]], [-1, 3]])
def test_few_small_ids_equal_keras(ids, has_compiled):
    for dtype in ("int32", "int64", "uint64"):
        x = np.array(ids, "int64").astype(dtype)
        assert_same(Hashing(2**31 - 1, 9)(x), keras.layers.Hashing(2**31 - 1, 9)(x))


@pytest.mark.once
@pytest.mark.parametrize("longest", [64, 128, 256])
def test_large_batches_of_strings_of_every_size_equal_tensorflow(longest, has_compiled):
    rng = np.random.default_rng(longest)
    # One block of XLA's and part of the next. A few strings are too long for it, and one is "é".
    sizes = rng.integers(0, longest + 1, 45_000)
    sizes[::500] += 300
    text = rng.integers(1, 128, sizes.sum(), np.uint8).tobytes().decode()
    ends = np.cumsum(sizes).tolist()
    strings = ["é", *(text[start:end] for start, end in itertools.pairwise(ends))]
    want = tf.strings.to_hash_bucket_fast(strings, 2**31 - 1).numpy()
    layer = Hashing(2**31 - 1)
    for column in (pa.array(["a", *strings])[1:], np.array(strings, object)):
        np.testing.assert_array_equal(arr(layer(column)), want)


@pytest.mark.once
def test_strings_that_grow_longer_or_come_in_short_chunks_keep_their_hashes(has_compiled):
    strings = [f"{n}{'x' * (90 * (n >= 2**15))}" for n in range(2**16 + 99)]
    column = pa.chunked_array([strings[:-9], [], strings[-9:]], pa.string())
    want = tf.strings.to_hash_bucket_fast(strings, 1000).numpy()
    np.testing.assert_array_equal(arr(Hashing(1000)(column)), want)
