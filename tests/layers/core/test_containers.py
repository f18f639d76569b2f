"""Every layer reads columns and streams as users hold them."""

import grain
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import tensorflow as tf
import torch

import kprep
from kprep.layers.core import adaptable

from helpers import Batches, adapted, arr, assert_same, lists

WORDS = ["b", None, "a", "b"]
NUMBERS = [2**53 + 1, None, 7, 2**53 + 1]


def arrow_forms(values, kinds):
    padded = [values[0], *values]
    return [
        *(pa.array(values, kind) for kind in kinds),
        pa.array(padded)[1:],
        pa.chunked_array([values[:1], [], values[1:]], kinds[0]),
        pa.array(values).dictionary_encode(),
        pa.array(values).dictionary_encode(null_encoding="encode"),
        pa.chunked_array(
            [pa.array(part, kinds[0]).dictionary_encode() for part in (values[:2], values[2:])]
        ),
        pl.Series(values),
        np.array(values, object),
        pd.Series(values, dtype=object, index=range(len(values), 0, -1)),
        tuple(values),
    ]


@pytest.mark.once
@pytest.mark.parametrize("repeats", [1, 100])
def test_string_columns(repeats):
    words = WORDS * repeats
    layers = [kprep.Hashing(99, mask_value="a"), kprep.TextVectorization(vocabulary=["a"])]
    for column in [
        *arrow_forms(words, [pa.string(), pa.large_string(), pa.string_view(), pa.binary()]),
        *(pd.Series(words, dtype=kind) for kind in ("str", "string[python]", "category")),
        pd.Categorical(words, ["unused", "a", "b"]),
        pl.Series(words, dtype=pl.Categorical),
        np.array(words, np.dtypes.StringDType(na_object=None)),
    ]:
        lookup = adapted(kprep.StringLookup(mask_token=""), column)
        assert lookup.get_vocabulary(False) == ["b", "a"], column
        assert lists(lookup(column)) == [2, 0, 3, 2] * repeats, column
        for layer in layers:
            assert_same(layer(column), layer(words))


@pytest.mark.once
def test_number_columns():
    layers = [
        kprep.Hashing(99),
        kprep.Discretization([2**53 + 1], missing="bin"),
        kprep.Rescaling(1),
    ]
    for column in [
        *arrow_forms(NUMBERS, [pa.int64(), pa.uint64(), pa.decimal128(20, 0)]),
        *(pd.Series(NUMBERS, dtype=kind) for kind in ("Int64", "int64[pyarrow]")),
        pd.Series(NUMBERS, dtype="Int64").astype("category"),
        np.ma.masked_equal([2**53 + 1, 0, 7, 2**53 + 1], 0),
        [2**53 + 1, pd.NA, np.int8(7), np.int64(2**53 + 1)],
    ]:
        lookup = adapted(kprep.IntegerLookup(), column)
        assert lookup.get_vocabulary(False) == [2**53 + 1, 7], column
        assert lists(lookup(column)) == [1, 0, 2, 1], column
        for layer in layers:
            assert_same(layer(column), layer(NUMBERS))


@pytest.mark.once
def test_list_columns():
    rows = [["a", None, "b"], None, [], ["b"]]
    kinds = [
        make(pa.string()) for make in (pa.list_, pa.large_list, pa.list_view, pa.large_list_view)
    ]
    for column in [
        *(pa.array([["x"], *rows], kind)[1:] for kind in kinds),
        pl.Series(rows),
        pd.Series(rows),
        pd.DataFrame({"tags": rows}),
        pa.array(rows).to_pandas(),
    ]:
        layer = adapted(kprep.StringLookup(output_mode="count"), column)
        assert lists(layer(column)) == [[0, 1, 1], [0, 0, 0], [0, 0, 0], [0, 1, 0]], column


def test_tables_are_matrices_of_their_values():
    columns = {"a": [1, 3], "b": [10.0, None]}
    for table in (pd.DataFrame(columns, index=[5, 9]), pl.DataFrame(columns), pa.table(columns)):
        assert lists(adapted(kprep.Normalization(missing="mean"), table)(table)) == [
            [-1, 0],
            [1, 0],
        ]
    frame = pd.DataFrame({"colour": ["red", "green", "green"]})
    assert lists(adapted(kprep.StringLookup(), frame)(frame)) == [[2], [1], [1]]
    with pytest.raises(TypeError, match="not all numbers or all strings"):
        kprep.Hashing(3)(pd.DataFrame({"a": [1], "b": ["x"]}))


def sources(x, labelled):
    y = np.arange(100, 100 + len(x))
    rows = list(zip(x, y, strict=True)) if labelled else list(x)
    parts = [slice(0, 3), slice(3, None)]
    batches = [(x[part], y[part]) if labelled else x[part] for part in parts]
    dataset = tf.data.Dataset.from_tensor_slices((x, y) if labelled else x)
    yield from (dataset, dataset.batch(3), iter(batches), Batches(batches))
    yield grain.MapDataset.source(rows).batch(3)
    yield torch.utils.data.DataLoader(rows, batch_size=3)


@pytest.mark.parametrize("labelled", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        lambda: kprep.IntegerLookup(output_mode="tf_idf"),
        lambda: kprep.Discretization(num_bins=3),
        kprep.Normalization,
    ],
)
def test_adapt_on_streams_of_numbers(make, labelled):
    x = np.array([[1, 1], [2, 5], [2, 7], [9, 7], [4, 7]])
    want = arr(adapted(make(), x)(x))
    for source in [*sources(x, labelled), torch.tensor(x), jnp.array(x), tf.constant(x)]:
        np.testing.assert_allclose(arr(adapted(make(), source)(x)), want, 1e-6, err_msg=str(source))


@pytest.mark.parametrize("labelled", [False, True])
def test_adapt_on_streams_of_texts(labelled):
    x = np.array(["a b", "b", "c b", "a", "d"], object)
    want = adapted(kprep.TextVectorization(output_mode="tf_idf"), x)(x)
    for source in sources(x, labelled):
        assert_same(adapted(kprep.TextVectorization(output_mode="tf_idf"), source)(x), want)


def test_steps_and_update_state():
    layer = kprep.IntegerLookup()
    layer.adapt(tf.data.Dataset.range(9).repeat().batch(2), steps=2)
    assert layer.get_vocabulary(False) == [3, 2, 1, 0]
    layer.update_state([8])
    layer.reset_state()
    for batch in ([5, 6], [6]):
        layer.update_state(batch)
    layer.finalize_state()
    assert layer.get_vocabulary(False) == [6, 5]
    with pytest.raises(ValueError, match="never ends"):
        layer.adapt(tf.data.Dataset.range(9).repeat())


@pytest.mark.parametrize(
    "make", [kprep.IntegerLookup, kprep.Normalization, lambda: kprep.Discretization(num_bins=2)]
)
def test_a_failed_adapt_leaves_the_layer_as_it_was(make):
    layer = adapted(make(), [[1], [3]])
    before = layer.get_config()
    for data in (iter([np.array([[9]]), np.array([["x"]])]), iter([]), [None], []):
        with pytest.raises((ValueError, TypeError), match=type(layer).__name__):
            layer.adapt(data)
        assert layer.get_config() == before


def test_only_a_long_adapt_shows_progress(capsys, monkeypatch):
    def printed(**options):
        kprep.IntegerLookup().adapt(iter([[1], [2]]), **options)
        return capsys.readouterr().out

    monkeypatch.setattr(adaptable, "_QUIET_SECONDS", 1e9)
    assert not printed()
    monkeypatch.setattr(adaptable, "_QUIET_SECONDS", -1)
    assert "batch" in printed()
    assert not printed(verbose=0)


class Tokenized(torch.utils.data.Dataset):
    def __init__(self):
        self.texts = np.array([f"É w{n % 999} x" for n in range(20_000)], object)
        self.numbers = np.arange(400_000.0).reshape(-1, 20)
        options = {"standardize": "unicode", "split": "character", "ngrams": 2}
        self.text = adapted(kprep.TextVectorization(output_mode="count", **options), self.texts)
        self.scale = adapted(kprep.Normalization(), self.numbers)

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return self.text(self.texts), self.scale(self.numbers)


def test_learned_layers_run_in_a_forked_worker():
    rows = Tokenized()
    want = rows[0]
    loader = torch.utils.data.DataLoader(
        rows, num_workers=1, multiprocessing_context="fork", timeout=120
    )
    (batch,) = loader
    for got, expected in zip(batch, want, strict=True):
        assert_same(got[0], expected)


def test_data_in_memory_is_read_in_steps_with_the_same_result(monkeypatch):
    texts = ["a b", None, "b", "c b", "a"]
    want = adapted(kprep.TextVectorization(output_mode="tf_idf"), texts)(texts)
    monkeypatch.setattr(kprep.TextVectorization, "rows_a_step", 2)
    assert_same(adapted(kprep.TextVectorization(output_mode="tf_idf"), texts)(texts), want)


def test_rows_that_are_masked_arrays_keep_their_masks():
    rows = [np.ma.array([1, 2], mask=[0, 1]), np.ma.array([3, 4])]
    layer = kprep.Hashing(999)
    assert lists(layer(rows)) == lists(layer([[1, None], [3, 4]]))
    assert lists(layer([1, np.ma.masked])) == lists(layer([1, None]))


def test_a_category_that_no_row_has_is_not_read_as_a_date():
    days = pd.Series(["2024-01-01", "2024-01-02"] * 3 + ["unknown"], dtype="category")[:-1]
    layer = kprep.DateEncoding(1, ["weekday"], "int")
    layer.adapt(days)
    assert lists(layer(days)) == [[0, 2], [0, 3]] * 3
