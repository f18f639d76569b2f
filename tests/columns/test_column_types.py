"""Column types whose stored values are not what they mean."""

import pandas as pd
import polars as pl
import pytest

import kprep

from helpers import lists

pytestmark = pytest.mark.once(on="torch")
DAYS = pd.Series(pd.period_range("2024-03-05", periods=2, freq="D"))


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (pl.Series(["a", "b"], dtype=pl.Object), "Object, which has no tensor form"),
        (pl.Series([1, 2], dtype=pl.Int128), "Int128, which has no tensor form"),
        (DAYS, r"period column.*to_timestamp"),
        (DAYS.astype("category"), r"period column.*to_timestamp"),
        (pd.cut(pd.Series([1, 5]), 2), r"interval column.*astype\(str\)"),
    ],
    ids=["objects", "int128", "periods", "coded periods", "intervals"],
)
def test_they_are_refused_with_a_fix_unless_unused(column, message):
    frame = (pl if isinstance(column, pl.Series) else pd).DataFrame({"x": column, "n": [1, 2]})
    for call in (kprep.Hashing(9), kprep.StringLookup().adapt, kprep.to_tf):
        with pytest.raises(TypeError, match=message):
            call(column)
    with pytest.raises(TypeError, match=f"column 'x'.*{message}"):
        kprep.FeatureSpace.from_data(frame)
    assert lists(kprep.FeatureSpace({"n": "float"})(frame)) == [[1], [2]]


@pytest.mark.parametrize("zone", ["America/New_York", "Australia/Lord_Howe", "+05:30", "UTC"])
@pytest.mark.parametrize("unit", ["s", "ns"])
def test_zoned_times_keep_their_daylight_saving_in_any_year(zone, unit):
    times = pd.date_range("2037-01-01", "2039-01-01", freq="47min", tz="UTC", unit=unit)
    zoned = pd.Series([*times, pd.NaT]).dt.as_unit(unit).dt.tz_convert(zone)
    want = [int(time.replace(tzinfo=None).as_unit("s").asm8.view("int64")) for time in zoned[:-1]]
    assert lists(kprep.to_tf(zoned, time_unit="s", fill=0)) == [*want, 0]


def test_the_last_day_of_the_calendar_has_a_wall_clock():
    end = pl.Series([253_402_300_799_000]).cast(pl.Datetime("ms", "UTC"))
    got = kprep.to_tf(end.dt.convert_time_zone("America/New_York"), time_unit="s")
    assert lists(got) == [253_402_300_799 - 5 * 3600]


def test_a_frames_row_is_a_record_unless_pandas_has_rounded_its_id():
    frame = pd.DataFrame({"id": [2**60 + 1, 7], "price": [1.5, 2.5]})
    space = kprep.FeatureSpace({"id": "integer_hashed", "price": "float"})
    want = lists(space(frame))
    assert [lists(space(row)) for row in frame.itertuples()] == want
    assert lists(space(frame.iloc[1])) == want[1]
    with pytest.raises(ValueError, match="column 'id'.*pandas has rounded"):
        space(frame.iloc[0])
