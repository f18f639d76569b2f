"""Column names and time zones are remembered from training, and later input is held to them."""

import pickle

import keras
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import kprep
from kprep import FeatureSpace

from helpers import adapted, arr, assert_same

TABLE = pd.DataFrame({"height": [1.0, 2.0, None], "mass": [500.0, 700.0, 900.0], "n": [7, 1, 2]})
SWAPPED = TABLE[["n", "height", "mass"]]
TOKYO = pd.Series(pd.date_range("2025-03-01", periods=48, freq="h", tz="Asia/Tokyo"))


@pytest.mark.parametrize("container", [pd.DataFrame, pl.from_pandas, pa.Table.from_pandas])
def test_normalization_puts_named_columns_in_the_learned_order(container):
    layer = adapted(kprep.Normalization(), container(TABLE))
    want = ((TABLE - TABLE.mean()) / TABLE.std(ddof=0)).to_numpy()
    for same in (layer, pickle.loads(pickle.dumps(layer)), layer.from_config(layer.get_config())):
        np.testing.assert_allclose(arr(same(container(SWAPPED))), want, rtol=1e-6)


def test_batches_in_different_orders_adapt_as_one_table():
    layer = adapted(kprep.Normalization(), iter([TABLE[:2], SWAPPED[2:]]))
    np.testing.assert_allclose(arr(layer.mean).ravel(), TABLE.mean(), rtol=1e-6)
    layer.update_state(TABLE)
    with pytest.raises(ValueError, match="one order"):
        layer.update_state(SWAPPED)


def test_other_names_are_read_by_position_unless_a_known_one_has_moved():
    layer = adapted(kprep.Normalization(), TABLE)
    assert_same(layer(pd.DataFrame(TABLE.to_numpy())), layer(TABLE))
    with pytest.warns(UserWarning, match="'weight'.*by position"):
        assert_same(layer(TABLE.rename(columns={"mass": "weight"})), layer(TABLE))
    with pytest.raises(ValueError, match="learned from the columns"):
        layer(SWAPPED.rename(columns={"mass": "weight"}))


def test_names_follow_the_statistics_through_adapt_and_weights(tmp_path):
    def model_of(table):
        return keras.Sequential([keras.Input((3,)), adapted(kprep.Normalization(), table)])

    saved, other = model_of(TABLE), model_of(SWAPPED)
    saved.save_weights(tmp_path / "m.weights.h5")
    other.load_weights(tmp_path / "m.weights.h5")
    layer = other.layers[0]
    assert_same(layer(SWAPPED), saved.layers[0](TABLE))
    layer.adapt(SWAPPED.to_numpy(), verbose=0)
    assert_same(layer(SWAPPED), layer(SWAPPED.to_numpy()))


@pytest.mark.parametrize("normalizes", [False, True])
def test_model_with_one_input_remembers_the_columns_it_was_trained_on(normalizes, tmp_path):
    table = TABLE.fillna(0)
    first = [adapted(kprep.Normalization(), table[["mass", "n", "height"]])] * normalizes
    model = kprep.Sequential([*first, keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(1e-9), "mse")
    labelled = table.assign(y=1.0)
    model.fit(labelled, "y", validation_data=labelled.iloc[:, ::-1], verbose=0)
    matrix = arr(first[0](table)) if normalizes else table.to_numpy("float32")
    want = arr(model.layers[-1](matrix))
    model.save(tmp_path / "m.keras")
    for same in (model, keras.saving.load_model(tmp_path / "m.keras")):
        np.testing.assert_allclose(same.predict(SWAPPED.fillna(0), verbose=0), want, rtol=1e-5)


def test_damaged_names_are_refused():
    config = adapted(kprep.Normalization(name="scale"), TABLE).get_config()
    for text in ("[", '{"names": "abc"}', '{"names": [1]}', '{"other": []}', "3"):
        with pytest.raises((ValueError, TypeError), match="scale"):
            kprep.Normalization.from_config({**config, "kprep_origin": text})


@pytest.mark.parametrize(
    "other",
    [
        TOKYO.dt.tz_convert("UTC"),
        TOKYO.dt.tz_convert("Europe/Oslo").tolist(),
        TOKYO.values,
        ["2025-03-01T00:00:00Z"],
        pa.array(["2025-03-01 09:00:00.5-0500"]),
    ],
)
def test_times_in_another_zone_are_pointed_out(other):
    space = FeatureSpace.from_data({"at": TOKYO}, verbose=0)
    with pytest.warns(UserWarning, match="'at'.*Asia/Tokyo"):
        space({"at": other})


def test_zones_with_the_same_clock_pass_and_are_saved():
    layer = pickle.loads(pickle.dumps(adapted(kprep.DateEncoding(), TOKYO)))
    for same in (TOKYO.dt.tz_convert("Asia/Seoul"), [time.isoformat() for time in TOKYO]):
        assert_same(layer(same), layer(TOKYO))
    with pytest.warns(UserWarning, match="Asia/Tokyo"):
        layer(TOKYO.dt.tz_convert("UTC"))


def test_offsets_in_text_are_remembered_for_both_halves_of_the_year():
    layer = adapted(kprep.DateEncoding(), ["2025-01-01T10:00+01:00", "2025-07-01T10:00+02:00"])
    layer(["2026-07-01T10:00+02:00", None])
    layer(TOKYO.dt.tz_convert("Europe/Oslo"))
    with pytest.warns(UserWarning, match=r"\+01:00, \+02:00, but got them in \+00:00"):
        layer(["2026-07-01T08:00Z"])


@pytest.mark.parametrize(
    "numbers",
    [[20240202], [20240202.0, None], [202402021530], range(202401, 202407), range(2015, 2025)],
)
def test_dates_written_as_digits_are_pointed_out(numbers):
    layer = adapted(kprep.DateEncoding(), TOKYO)
    with pytest.warns(UserWarning, match="look like dates"):
        layer(list(numbers))
    with pytest.warns(UserWarning, match="look like dates"):
        layer.adapt(list(numbers), verbose=0)


def test_real_seconds_pass():
    layer = adapted(kprep.DateEncoding(2), [20241350, 2024010112, 1_700_000_000])
    assert arr(layer([2024, 20241350])).sum() == 8
