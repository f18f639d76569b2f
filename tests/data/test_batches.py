import datetime
import decimal

import grain
import keras
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pytest
import tensorflow as tf
import torch

import kprep
from kprep.columns.strings import object_array

from helpers import assert_same, in_graph, lists

pytestmark = pytest.mark.once
Dense, Ragged = tf.TensorSpec, tf.RaggedTensorSpec
ROWS = {"id": [2**53 + 1, 2], "city": ["Oslo", None], "tags": [[1, 2], []], "km": [0.1, 2.0]}
NAN = float("nan")


@pytest.mark.parametrize("make", [dict, pd.DataFrame, pl.DataFrame, pa.table, pa.record_batch])
def test_a_table_gives_a_dict_of_tensors(make):
    got = kprep.to_tf(make(ROWS))
    assert {name: lists(x) for name, x in got.items()} == {**ROWS, "city": [b"Oslo", b""]}
    assert [x.dtype.name for x in got.values()] == ["int64", "string", "int64", "float64"]


def test_dtype_is_one_or_by_column_and_wins_over_a_spec():
    batch = {"a": np.array([1, 2]), "b": np.array([3, 4])}

    def dtypes(**options):
        return [x.dtype.name for x in kprep.to_tf(batch, **options).values()]

    assert dtypes(dtype="float32") == ["float32", "float32"]
    assert dtypes(dtype={"b": tf.int8}) == ["int64", "int8"]
    assert dtypes(spec=Dense([None], tf.int16)) == ["int16", "int16"]
    assert dtypes(spec=Dense([None], tf.int16), dtype={"a": np.float64}) == ["float64", "int16"]
    with pytest.raises(ValueError, match=r"dtype, found no column 'c'.*\['a', 'b'\]"):
        dtypes(dtype={"c": "int8"})
    with pytest.raises(TypeError, match="column 'a' got dtype='wide'"):
        dtypes(dtype="wide")
    with pytest.raises(TypeError, match="column 'a' got spec='int8'"):
        dtypes(spec="int8")
    with pytest.raises(ValueError, match="column 'id' got 9007199254740993, which int32"):
        kprep.to_tf(pa.table(ROWS), {"id": "int32"})


def test_one_array_takes_one_dtype():
    assert kprep.to_tf(np.ones(2), {"x": "int8"}).dtype == tf.int8
    with pytest.raises(ValueError, match="one array, and a dtype for each of"):
        kprep.to_tf(np.ones(2), {"x": "int8", "y": "int16"})


@pytest.mark.parametrize("wrap", [object_array, pd.Series])
def test_arrays_of_one_shape_are_dense_and_others_ragged(wrap):
    images = np.arange(12, dtype="float32").reshape(2, 2, 3)
    dense = kprep.to_tf(wrap(list(images)))
    assert Dense([2, 2, 3]).is_compatible_with(dense)
    assert_same(dense, images)
    for rows, ragged_rank in (
        ([images[0], images[1, :1]], 1),
        ([images[0], images[1, :, :1]], 2),
        ([np.array(["a"]), np.array(["b", "cd"])], 1),
        ([np.array([2**53 + 1, 1]), np.array([])], 1),
    ):
        got = kprep.to_tf(wrap(rows))
        assert got.ragged_rank == ragged_rank
        assert lists(got) == [(x.astype("S") if x.dtype.kind == "U" else x).tolist() for x in rows]


@pytest.mark.parametrize("make", [list, np.array, pa.array, torch.tensor, tf.constant])
def test_a_spec_decides_between_dense_and_ragged(make):
    rows = [[[1, 2]], [[3, 4]]]
    for spec in (
        Dense([None, 1, 2], tf.int64),
        Dense(None, tf.float32),
        Ragged([None, None, 2], tf.int64, 1),
        Ragged([None, 1, None], tf.int64, 2),
        Ragged([None, None, None], tf.int8, 2, tf.int32),
    ):
        got = kprep.to_tf(make(rows), spec=spec)
        assert spec.is_compatible_with(got)
        assert lists(got) == rows


def test_a_spec_applies_in_a_graph():
    spec = Ragged([None, None], tf.int32)
    assert spec.is_compatible_with(in_graph(lambda x: kprep.to_tf(x, spec=spec), [[1], [2]]))


@pytest.mark.parametrize(
    ("rows", "spec", "message"),
    [
        ([[1], [2, 3]], Dense([None, None], tf.int64), "lists of 1 to 2 items on axis 1"),
        (pa.array([[1], [2]]), Dense([None, 2], tf.int64), r"shape \(2, 1\)"),
        ([[1], [2]], Ragged([None, 2], tf.int64, 1), r"shape \(2, 1\)"),
        ([1, 2], Ragged([None, None], tf.int64), r"shape \(2,\)"),
        ([1, 2], Dense([3], tf.int64), r"TensorSpec\(shape=\(2,\)"),
        ([1, 2], tf.SparseTensorSpec([None], tf.int64), "TensorSpec"),
    ],
)
def test_data_that_does_not_fit_its_spec_is_refused(rows, spec, message):
    with pytest.raises(ValueError, match=f"column 'x' got {message}"):
        kprep.to_tf({"x": rows}, spec=spec)


@pytest.mark.parametrize("make", [list, pa.array])
def test_a_batch_with_no_values_takes_its_specs_type(make):
    def convert(rows, spec):
        got = kprep.to_tf(make(rows), spec=spec)
        assert spec.is_compatible_with(got)
        return lists(got)

    assert convert([None, None], Ragged([None, None], tf.int64)) == [[], []]
    assert convert([[], []], Ragged([None, None, None], tf.string)) == [[], []]
    assert convert([None], Dense([None], tf.string)) == [b""]
    assert convert([], Dense([None, 3], tf.int8)) == []
    assert_same(convert([None], Dense([None, 2])), [[NAN, NAN]])


@pytest.mark.parametrize("make", [list, pa.array, pl.Series, lambda x: pd.array(x, "Int64")])
def test_a_missing_integer_needs_a_fill_and_leaves_its_neighbours_alone(make):
    batch = {"id": make([2**53 + 1, None])}
    with pytest.raises(ValueError, match="column 'id' got a missing value.*Pass a fill"):
        kprep.to_tf(batch)
    with pytest.raises(ValueError, match="float64 would round"):
        kprep.to_tf(batch, "float64")
    assert lists(kprep.to_tf(batch, fill={"id": -1})["id"]) == [2**53 + 1, -1]
    assert_same(kprep.to_tf(make([3, None]), "float32"), [3, NAN])


def test_a_fill_must_fit_its_column():
    assert lists(kprep.to_tf(np.array([1, NAN]), "int8", fill=0)) == [1, 0]
    assert lists(kprep.to_tf(pa.array(["a", None] * 200), fill="?"))[:2] == [b"a", b"?"]
    assert lists(kprep.to_tf([None], fill="?")) == [b"?"]
    for rows, fill, error in (
        (pa.array([1, None], pa.uint8()), -1, ValueError),
        ([1, None], 0.5, ValueError),
        ([1, None], [0, 1], ValueError),
        ([1, None], "?", TypeError),
        (["a", None], 0, TypeError),
    ):
        with pytest.raises(error, match="column 'x'.*fill"):
            kprep.to_tf({"x": rows}, fill=fill)


@pytest.mark.parametrize("make", [list, pa.array])
def test_missing_values_in_lists(make):
    assert lists(kprep.to_tf(make([[None, 2**53 + 1], None, [3]]))) == [[2**53 + 1], [], [3]]
    assert lists(kprep.to_tf(make([["a", None, ""], [None]]))) == [[b"a", b""], []]
    floats = kprep.to_tf(make([[None, 0.5], [1.5]]))
    assert_same(floats.values, [NAN, 0.5, 1.5])
    assert lists(floats.row_lengths()) == [2, 1]


def test_a_missing_row_of_fixed_size_keeps_its_place():
    rows = pa.array([[0, 0], [1, 2], None, [5, 6]], pa.list_(pa.float32(), 2))
    tensors = pa.ExtensionArray.from_storage(pa.fixed_shape_tensor(pa.float32(), [2]), rows)
    for column in (rows, tensors):
        assert_same(kprep.to_tf(column[1:]), [[1, 2], [NAN, NAN], [5, 6]])


def test_times_are_ticks_and_decimals_the_nearest_number():
    table = pa.table(
        {
            "instant": pa.array([2**60 + 1], pa.timestamp("ns")),
            "zoned": pa.array([0], pa.timestamp("s", "+02:00")),
            "day": [datetime.date(1970, 1, 3)],
            "price": [decimal.Decimal("19.99")],
            "key": [decimal.Decimal(2**53 + 1)],
        }
    )
    got = [lists(x)[0] for x in kprep.to_tf(table).values()]
    assert got == [2**60 + 1, 7200, 2 * 86400, 19.99, 2**53 + 1]


def test_time_unit_rounds_down_and_never_wraps():
    table = pa.table({"at": pa.array([1999, -1, None], pa.timestamp("ms")), "n": [1, 2, 3]})
    got = kprep.to_tf(table, fill=0, time_unit="s")
    assert (lists(got["at"]), lists(got["n"])) == ([1, -1, 0], [1, 2, 3])
    assert lists(kprep.to_tf(table, fill=0, time_unit={"at": "us"})["at"]) == [1999000, -1000, 0]
    with pytest.raises(ValueError, match="column 'day' got a time that int64 cannot hold in ns"):
        kprep.to_tf({"day": pa.array([datetime.date(9999, 1, 1)])}, time_unit="ns")
    with pytest.raises(ValueError, match="time_unit='h'"):
        kprep.to_tf(table, time_unit="h")


def test_a_dataset_is_not_a_batch():
    with pytest.raises(TypeError, match="kprep.to_dataset"):
        kprep.to_tf(ds.dataset(pa.table(ROWS)))


class StopsEarly:
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return np.full((2, 1), next(iter([index] * (index != 4))), "float32")


class StopsEarlyForKeras(StopsEarly, keras.utils.PyDataset):
    pass


class StopsEarlyWhenIterated(StopsEarly):
    def __iter__(self):
        return map(self.__getitem__, range(len(self)))


def test_a_stop_iteration_inside_a_source_is_not_its_end():
    loader = torch.utils.data.DataLoader(StopsEarly(), None)
    for source in (StopsEarlyForKeras(), loader, grain.MapDataset.source(StopsEarly())):
        with pytest.raises(ValueError, match="stopped after 4 batches, but has 6"):
            kprep.Normalization().adapt(source, verbose=0)
        layer = kprep.Normalization()
        layer.adapt(source, steps=4, verbose=0)
        assert keras.ops.convert_to_numpy(layer.mean).item() == 1.5
    with pytest.warns(UserWarning, match="stopped after 4 batches"):
        kprep.Normalization().adapt(StopsEarlyWhenIterated(), verbose=0)
