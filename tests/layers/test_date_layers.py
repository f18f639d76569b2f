"""The calendar's parts and the time between dates, against pandas."""

import numpy as np
import pandas as pd
import pytest

import kprep
from kprep import FeatureSpace as make

from helpers import adapted, arr, in_graph, lists

# Every day around three kinds of century year, each at another hour.
DAYS = [
    np.datetime64(f"{year}-12-01", "s") + np.arange(900) * 86_460 for year in (1899, 1999, 2023)
]
TIMES = pd.Series(np.concatenate(DAYS))
PARTS = {
    "month": (TIMES.dt.month - 1, 12),
    "day": (TIMES.dt.day - 1, 31),
    "day_of_year": (TIMES.dt.dayofyear - 1, 366),
    "weekday": (TIMES.dt.weekday, 7),
    "hour": (TIMES.dt.hour, 24),
}


def test_cyclic_parts_are_the_sines_and_cosines_of_pandas_parts():
    angles = [2 * np.pi * values / count for values, count in PARTS.values()]
    wanted = np.stack([wave(x) for x in angles for wave in (np.sin, np.cos)], 1)
    np.testing.assert_allclose(arr(kprep.CyclicDateEncoding(list(PARTS))(TIMES)), wanted, atol=1e-6)


def test_date_encoding_gives_the_day_of_the_year_an_id():
    layer = adapted(kprep.DateEncoding(1, ["day_of_year"], "int"), TIMES)
    np.testing.assert_array_equal(arr(layer(TIMES))[:, 1] - 1, TIMES.dt.dayofyear)


def test_nat_among_integers_is_a_missing_time():
    times = np.array(["NaT", "2024-01-01", "2025-01-01"], "M8[s]")
    periods = adapted(kprep.DateEncoding(2), times.view(np.int64))
    assert periods.bin_boundaries == adapted(kprep.DateEncoding(2), times).bin_boundaries
    for layer in periods, kprep.CyclicDateEncoding(), kprep.DateDifference(since="2024-06-01"):
        np.testing.assert_array_equal(in_graph(layer, times.view(np.int64)), arr(layer(times)))


def test_differences_are_pandas():
    starts = TIMES[::-1].reset_index(drop=True).where(TIMES.index % 5 > 0)
    hours = (TIMES - starts) / pd.Timedelta(hours=1)
    np.testing.assert_allclose(arr(kprep.DateDifference("hours")((TIMES, starts))), hours, 1e-6)
    days = kprep.DateDifference(since=pd.Timestamp("2000-01-01"), floor=True)(TIMES)
    assert lists(days) == (TIMES - pd.Timestamp("2000-01-01")).dt.days.tolist()


def test_a_feature_reads_two_date_columns(tmp_path):
    table = {"sent": ["2024-01-01"] * 4, "came": ["2024-01-02", "2024-01-03", "2024-01-04", None]}
    features = {"wait": make.date_difference("came", "sent"), "sent": make.datetime_cyclic(["day"])}
    space = adapted(make(features), table)
    assert space.get_feature_names_out().tolist() == ["sent=sin(day)", "sent=cos(day)", "wait"]
    np.testing.assert_allclose(arr(space(table))[:, 2], np.array([-3, 0, 3, 0]) / 10**0.5, 1e-6)
    assert space.summary()["wait"]["missing"] == 0.25
    kprep.onnx.export(space, tmp_path / "space.onnx", table, nullable=["came"])


def test_bad_input_is_refused():
    with pytest.raises(ValueError, match="outside the years"):
        kprep.CyclicDateEncoding()([1_700_000_000_000])
    with pytest.raises(ValueError, match="3 inputs"):
        kprep.DateDifference()(([1], [2], [3]))
    with pytest.raises(ValueError, match="one dense shape"):
        kprep.DateDifference()(([1, 2], [2]))
    with pytest.raises(ValueError, match="Pass one date"):
        kprep.DateDifference(since="")
    with pytest.raises(ValueError, match="clocks differ"):
        utc = TIMES.dt.tz_localize("UTC")
        kprep.DateDifference()((utc, utc.dt.tz_convert("Asia/Tokyo")))
