"""Required and optional columns, single values beside columns, and errors that name their row."""

import keras
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import tensorflow as tf

import kprep
from kprep import FeatureSpace as make

from helpers import adapted, arr, assert_same

TABLE = {
    "user": [7, 8, 9],
    "movie": ["Up", "Her", "Ran"],
    "seen": [["Up"], [], ["Her", "Ran"]],
    "taste": [[0.5, 1.0], [1.5, 0.0], [1.0, 2.0]],
    "note": ["very good", "good", "bad"],
}
WHOLE = {name: values[2] for name, values in TABLE.items()}


def space_of(**options):
    features = {
        "user": make.integer_hashed(8),
        "movie": "string_categorical",
        "seen": make.string_categorical(output_mode="multi_hot"),
        "taste": make.float_normalized(size=2),
        "note": "text",
    }
    return adapted(make(features, crosses=[("user", "movie")], **options), TABLE)


def both_ways(space):
    """A space alone, and in a model. Each gives a batch."""
    model = kprep.Model(space.get_inputs(), space.get_encoded_features())
    return [lambda x: np.atleast_2d(arr(space(x))), lambda x: arr(kprep.split(model)[0](x))]


def without(name):
    return {key: value for key, value in WHOLE.items() if key != name}


@pytest.mark.parametrize("name", TABLE)
def test_an_optional_key_is_missing_in_any_batch(name):
    for encode in both_ways(space_of(optional=[name])):
        want = encode([{**WHOLE, name: None}, WHOLE])[:1]
        lacking = without(name)
        for batch in (lacking, [lacking], [lacking, WHOLE], pd.DataFrame([lacking] * 2)):
            assert_same(encode(batch)[:1], want)


@pytest.mark.parametrize("name", TABLE)
def test_a_required_key_is_refused_in_any_batch(name):
    for encode in both_ways(space_of(required=True)):
        lacking = without(name)
        for batch in (lacking, [lacking], {**WHOLE, name: None}):
            with pytest.raises(ValueError, match=f"column '{name}'"):
                encode(batch)
        with pytest.raises(ValueError, match=f"'{name}', is required.*Is '{name.title()}' meant"):
            encode([WHOLE, {**lacking, name.title(): WHOLE[name]}])
        assert len(encode([WHOLE, {**WHOLE, "seen": []}])) == 2


def test_an_undeclared_key_is_as_it_was():
    space = space_of()
    with pytest.raises(ValueError, match="no column 'movie'"):
        space(without("movie"))
    assert_same(space([without("movie"), WHOLE])[0], space({**WHOLE, "movie": None}))


def test_declarations_are_saved_and_checked(tmp_path):
    space = make.from_data(TABLE, {"user": "float"}, required=["movie"], optional=True)
    space.save(tmp_path / "space.keras")
    loaded = keras.saving.load_model(tmp_path / "space.keras")
    assert_same(loaded({"movie": "Up"}), space({**dict.fromkeys(TABLE), "movie": "Up"}))
    with pytest.raises(ValueError, match="row 1, column 'movie'"):
        loaded([{"movie": "Up"}, {}])
    assert arr(space_of(optional=True)([{}, {}])).shape[0] == 2
    for options, message in (
        ({"required": "user"}, "a list of some of its columns"),
        ({"optional": ["usr"]}, "a list of some of its columns"),
        ({"required": ["user"], "optional": ["user"]}, "both"),
        ({"required": True, "optional": True}, "both"),
    ):
        with pytest.raises(ValueError, match=message):
            space_of(**options)


@pytest.mark.parametrize("column", [list, np.array, pd.Series, pa.array, tf.constant])
def test_single_values_stand_for_whole_columns(column):
    movies = ["Up", "Big", "Her", "Up"]
    for encode in both_ways(space_of()):
        want = encode([{**WHOLE, "movie": movie} for movie in movies])
        assert_same(encode({**WHOLE, "movie": column(movies)}), want)


def test_single_values_beside_lists_and_at_the_edges():
    space = space_of()
    want = space([{**WHOLE, "seen": seen} for seen in TABLE["seen"]])
    assert_same(space({**WHOLE, "seen": TABLE["seen"]}), want)
    assert_same(space({**WHOLE, "movie": ["Ran"]}), space(WHOLE))
    assert_same(space({**WHOLE, "note": tf.constant("bad"), "user": [9, 9]})[1], space(WHOLE))
    assert arr(space({**WHOLE, "movie": []})).shape[0] == 0
    with pytest.raises(ValueError, match="unequal length"):
        space({**WHOLE, "movie": ["Up", "Her"], "user": [1, 2, 3]})


@pytest.mark.once
@pytest.mark.parametrize(
    ("name", "value", "shown"),
    [
        ("user", 1.5, "1.5"),
        ("user", "seven", "'seven'"),
        ("movie", 3, "3"),
        ("movie", {"a": 1}, "{'a': 1}"),
        ("seen", ["Up", 4], r"\['Up', 4\]"),
        ("taste", [1.0], r"\[1.0\]"),
        ("taste", "x" * 10**6, "'x+...x+'"),
    ],
    ids=lambda x: str(x)[:9],
)
def test_an_error_names_the_row_column_and_value(name, value, shown):
    records = [WHOLE] * 1000
    records[417] = {**WHOLE, name: value}
    space = space_of()
    for data in (records, pd.DataFrame(records)):
        with pytest.raises(
            (ValueError, TypeError), match=f"row 417, column '{name}': {shown}"
        ) as e:
            space(data)
        assert len(str(e.value)) < 400


@pytest.mark.once
@pytest.mark.parametrize("table", [dict, pd.DataFrame, pl.DataFrame, pa.table])
def test_adapt_and_typed_columns_name_the_row_too(table):
    space = make({"id": "integer_categorical", "at": "datetime"})
    with pytest.raises(ValueError, match="row 2, column 'id': 2.5"):
        space.adapt(table({"id": [1.0, None, 2.5], "at": ["2024-01-01"] * 3}))
    space.adapt({"id": [1], "at": ["2024-01-01"]})
    with pytest.raises(ValueError, match="row 1, column 'at': 'soon'"):
        space(table({"id": [1, 1], "at": ["2024-01-01", "soon"]}))


@pytest.mark.once
def test_inspect_tells_unknown_values_from_missing_and_bad_ones():
    request = [
        WHOLE,
        {**WHOLE, "movie": "Rann", "user": 99, "seen": ["Her", "Big"], "note": "Not good!"},
        {**without("movie"), "movei": "Ran", "seen": None, "taste": [1.0, None]},
        {**WHOLE, "user": 0.5},
    ]
    findings = space_of().inspect(request)
    assert [(x["row"], x["column"], x["problem"], x["value"]) for x in findings] == [
        (1, "movie", "unknown", "'Rann'"),
        (1, "note", "unknown", "'not'"),
        (1, "seen", "unknown", "'Big'"),
        (1, "user", "unknown", "99"),
        (2, "movie", "missing", "None"),
        (2, "seen", "missing", "None"),
        (2, "taste", "missing", "None"),
        (3, "user", "bad", "0.5"),
    ]
    assert "Is 'movei' meant to be 'movie'?" in findings[4]["message"]
    assert [x["row"] for x in space_of().inspect({**WHOLE, "movie": ["Up", "Big"]})] == [1]
    assert space_of().inspect(WHOLE) == space_of().inspect(pa.table(TABLE)) == []
