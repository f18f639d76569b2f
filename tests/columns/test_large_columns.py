"""Columns that Arrow cannot join as they are, and vectors that are mostly missing."""

import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.dataset
import pytest

import kprep
from kprep import FeatureSpace
from kprep.columns import read_column
from kprep.columns.arrow import takeable

from helpers import adapted, arr, lists

pytestmark = pytest.mark.once(on="torch")
NESTINGS = {
    "flat": lambda items: items,
    "list": lambda items: pa.ListArray.from_arrays(range(0, len(items) + 1, 2), items),
    "fixed": lambda items: pa.FixedSizeListArray.from_arrays(items, 2),
    "both": lambda items: NESTINGS["fixed"](NESTINGS["list"](items)),
}


@pytest.mark.parametrize("nesting", NESTINGS)
@pytest.mark.parametrize("last", ["z", None])
def test_chunks_may_have_different_dictionaries(nesting, last):
    def column(is_coded):
        words = [pa.array([*(f"{part}{n}" for n in range(99)), last]) for part in "ab"]
        codes = pa.array(range(100), pa.int8())
        chunks = [pa.DictionaryArray.from_arrays(codes, x) if is_coded else x for x in words]
        return pa.chunked_array(list(map(NESTINGS[nesting], chunks)))

    want = lists(kprep.to_tf(column(False), fill="?"))
    assert lists(kprep.to_tf(column(True), fill="?")) == want
    source = pyarrow.dataset.dataset(pa.table({"x": column(True)}))
    batches = kprep.to_dataset(source, 32, shuffle=True, fill="?")
    assert sorted(row for batch in batches for row in lists(batch["x"])) == sorted(want)


def test_lists_of_strings_may_pass_2_gib():
    # Every chunk shares one buffer, so this takes 8 MiB.
    items = pa.array(["a" * 2**10] * 2**13)
    column = pa.chunked_array([pa.ListArray.from_arrays([0, 1, len(items)], items)] * 257)
    read = read_column(column, "x")
    assert np.diff(read.splits[0]).tolist() == [1, 2**13 - 1] * 257
    assert read.values.packed.array[-1].as_py() == "a" * 2**10
    assert takeable(column).type == pa.large_list(pa.large_string())


@pytest.mark.parametrize("size", [-1, 100], ids=["list", "fixed"])
def test_a_mostly_missing_vector_takes_little_beside_its_output(size):
    rows = [[1.0] * 100, *[None] * 9998, [3.0] * 100]
    table = pa.table({"x": pa.array(rows, pa.list_(pa.float64(), size))})
    space = adapted(FeatureSpace({"x": FeatureSpace.float_normalized(size=100)}), table)
    tracemalloc.start()
    try:
        output = arr(space(table))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert output[:, 7].tolist() == [-1, *[0] * 9998, 1]
    assert peak < 4.5 * output.nbytes


@pytest.mark.parametrize("first", [None, [1.0] * 1000])
@pytest.mark.parametrize("mode", ["concat", "dict"])
def test_missing_vectors_count_toward_the_size_limit(first, mode, monkeypatch):
    space = FeatureSpace({"x": FeatureSpace.float_normalized(size=1000)}, mode)
    space.adapt({"x": np.ones((2, 1000))})
    monkeypatch.setattr(kprep.limits, "dense_bytes", 2**20)
    for call in (space, space.adapt):
        with pytest.raises(ValueError, match="'x'.*1,000 rows of 1,000 values.*dense_bytes"):
            call(pa.table({"x": [first, *[None] * 999]}))


def test_a_wide_vector_keeps_its_place_among_other_features():
    wide = FeatureSpace.feature("float32", kprep.Rescaling(2.0), "float", (20,))
    ids = FeatureSpace.integer_categorical(vocabulary=[7])
    space = FeatureSpace({"a": ids, "b": wide, "c": "float"})
    got = space({"a": [7, 8, 7], "b": [None, [1.0] * 20, None], "c": [3, 4, 5]})
    want = [[0, 1, *[np.nan] * 20, 3], [1, 0, *[2] * 20, 4], [0, 1, *[np.nan] * 20, 5]]
    np.testing.assert_array_equal(arr(got), want)
