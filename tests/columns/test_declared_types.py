"""What a source's type says is kept: categories, zones, names, wide decimals and fine durations."""

import datetime
import pickle
from decimal import Decimal
from zoneinfo import ZoneInfo

import keras
import numpy as np
import onnxruntime
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset
import pytest

import kprep
import kprep.onnx
from kprep import FeatureSpace
from kprep.columns import Column, read_column
from kprep.columns.features import FeatureSpec, read_features, take_rows

from helpers import adapted, arr, lists

pytestmark = pytest.mark.once
WIDE = [2**60 + 1, 2**60 + 2]


def read(data):
    return read_column(data, "x")


def test_a_column_says_whether_it_was_declared_categorical():
    coded = pa.array([3, None]).dictionary_encode()
    for data in (
        pd.Categorical([3, 4]),
        pd.Series(["a", None], dtype="category"),
        pd.DataFrame({"a": pd.Categorical([1]), "b": pd.Categorical([2])}),
        pl.Series(["a"], dtype=pl.Categorical),
        pl.Series(["a"], dtype=pl.Enum(["a"])),
        pa.chunked_array([coded, coded]),
        pa.ListArray.from_arrays([0, 2], coded),
    ):
        assert read(data).is_categorical
    for data in ([3], pd.Series(["a"] * 5000, dtype=object), pa.array(["a"] * 5000)):
        assert not read(data).is_categorical


def test_whole_numbers_declared_categorical_are_categories():
    wards = [None, *range(100)] * 3
    coded = pa.array(wards).dictionary_encode()
    table = pa.table({"ward": pa.chunked_array([coded[:1], coded[1:]])})
    for source in (
        pd.DataFrame({"ward": pd.Categorical(wards)}),
        {"ward": pd.Categorical(np.array(wards, float))},
        table,
        pyarrow.dataset.dataset(table),
    ):
        space = FeatureSpace.from_data(source)
        assert space.summary()["ward"]["encoding"] == "category"
        assert len(np.unique(arr(space({"ward": wards})), axis=0)) == 101
    shares = FeatureSpace.from_data({"share": pd.Categorical([0.5, 1.0])})
    assert shares.summary()["share"]["encoding"] != "category"


def test_a_column_names_the_zone_of_its_times():
    times = pd.Series(pd.date_range("2025-03-01", periods=2, tz="Asia/Tokyo"))
    noon = datetime.datetime(2025, 3, 1, 12)
    zoned = noon.replace(tzinfo=ZoneInfo("Asia/Tokyo"))
    for data in (times, times.to_frame(), pl.Series(times), list(times), [zoned, None], zoned):
        assert read(data).time_zone == "Asia/Tokyo"
    for data in (times.dt.tz_localize(None), [noon], [zoned, noon], np.array([noon], "M8[s]"), [1]):
        assert read(data).time_zone is None


def test_a_matrix_has_the_names_of_its_table():
    columns = {"b": [1.0], "a": [2.0]}
    for make in (pd.DataFrame, pl.DataFrame, pa.table):
        assert read(make(columns)).names == ("b", "a")
        assert read(make({"b": [1]})).names == ("b",)
    assert read(np.ones((1, 2))).names is read(pd.Series([1], name="a")).names is None


def test_what_was_declared_stays_while_values_only_move():
    table = pd.DataFrame({"x": pd.Categorical([3, 4])})
    column = read_features(table, [FeatureSpec("x", "int64", (1,))], "x")[0]["x"]
    assert take_rows(read(column), np.array([1])).is_categorical
    assert not column.with_values(column.values + 1).is_categorical
    matrix = read(pd.DataFrame({"a": [1, 2], "b": [3, 4]}))
    assert pickle.loads(pickle.dumps(take_rows(matrix, np.array([1])))).names == ("a", "b")
    assert matrix.reshape(-1).names is None
    older = Column.__new__(Column)
    older.__setstate__((None, {"values": np.ones(2)}))
    assert older.owned_by("x").time_zone is None


@pytest.mark.parametrize(
    "make",
    [
        list,
        pd.Series,
        pl.Series,
        lambda ids: pa.array(ids, pa.decimal128(38, 10)),
        lambda ids: pa.chunked_array([ids[:1], ids[1:]], pa.decimal256(50, 2)),
        lambda ids: [one and Decimal(f"{one}.00") for one in ids],
    ],
)
def test_wide_decimal_ids_stay_apart(make):
    ids = make([*map(Decimal, WIDE), None])
    layer = adapted(kprep.IntegerLookup(), ids)
    assert layer.get_vocabulary() == [-1, *WIDE[::-1]]
    assert lists(layer(ids)) == [2, 1, 0]
    assert lists(kprep.Hashing(2**30)(ids)) == lists(kprep.Hashing(2**30)([*WIDE, None]))


def test_other_decimals_are_floats_and_ids_that_cannot_be_kept_are_pointed_out():
    assert read([Decimal(3)]).values.dtype == np.float64
    assert read([Decimal(2**60), Decimal(f"{2**60}.5")]).values.dtype == np.float64
    assert read(pa.array([Decimal(2**64 - 1)])).values.tolist() == [2**64 - 1]
    assert read([Decimal("1e30"), Decimal("2e30")]).values.tolist() == [1e30, 2e30]
    with pytest.warns(UserWarning, match="pass them as strings"):
        read([Decimal(10**25 + 1), Decimal(10**25 + 2)])
    table = pa.table({"id": pa.array(map(Decimal, WIDE), pa.decimal128(38, 10))})
    with pytest.warns(UserWarning, match="'id' holds whole decimals"):
        kprep.to_tf(table, spec=kprep.schema_specs(table))
    batches = kprep.to_dataset(pyarrow.dataset.dataset(table), 2, dtype="int64")
    assert lists(next(iter(batches))["id"]) == WIDE


@pytest.mark.parametrize("unit", ["ms", "us", "ns"])
def test_durations_below_a_second_get_their_own_bins(unit):
    table = pd.DataFrame({"wait": pd.to_timedelta([*range(640), None], unit=unit)})
    space = FeatureSpace.from_data(table)
    want = [*np.arange(640) // 10, 64]
    for form in (table, pa.table(table), table.to_dict("records")):
        assert arr(space(form)).argmax(1).tolist() == want
    batches = kprep.to_dataset(table, 1000, dtype="float64", time_unit="s").map(space)
    assert arr(next(iter(batches))).argmax(1).tolist() == want
    assert arr(adapted(space, table)(table)).argmax(1).tolist() == want


def test_long_durations_still_count_whole_seconds(tmp_path):
    table = pd.DataFrame({"wait": pd.to_timedelta(np.arange(640) * 400, unit="ms")})
    space = FeatureSpace.from_data(table)
    assert space.features["wait"].dtype == "int64"
    assert lists(space(table)) == lists(space({"wait": np.arange(640) * 400 // 1000}))
    kprep.onnx.export(space, tmp_path / "space.onnx", example=table)


def test_a_layer_of_whole_seconds_points_out_durations_that_it_merges():
    with pytest.warns(UserWarning, match="float_discretized"):
        kprep.DateEncoding(4, ()).adapt(np.arange(900).astype("m8[ms]"))


@pytest.mark.parametrize("unit", ["ms", "us", "ns"])
def test_durations_in_finer_integers_than_seconds_are_pointed_out(unit):
    table = pd.DataFrame({"wait": np.arange(100).astype("m8[s]").astype(f"m8[{unit}]")})
    space = FeatureSpace.from_data(table)
    with pytest.warns(UserWarning, match=f"'wait' gives durations as counts of {unit}"):
        kprep.to_dataset(table, 100)
    with pytest.warns(UserWarning, match="'wait'.*reads integers as seconds"):
        space(kprep.to_tf(table))
    assert lists(space(next(iter(kprep.to_dataset(table, 100, time_unit="s"))))) == lists(
        space(table)
    )


def test_a_model_on_short_durations_trains_saves_and_exports(tmp_path):
    table = pd.DataFrame({"wait": pd.to_timedelta(np.arange(64), unit="ms")})
    space = FeatureSpace.from_data(table)
    model = kprep.Model(space.get_inputs(), keras.layers.Dense(1)(space.get_encoded_features()))
    model.compile("sgd", "mse")
    model.fit(table, np.arange(64.0), verbose=0)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert len(np.unique(loaded.predict(table, verbose=0))) == 64
    kprep.onnx.export(space, tmp_path / "space.onnx", example=table)
    served = onnxruntime.InferenceSession(tmp_path / "space.onnx")
    assert served.run(None, {"wait": [[0.005]]})[0].argmax() == 5
