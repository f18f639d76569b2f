"""DateParsing and NumberParsing, against Python's own parsers."""

import pickle
import random
import re
from datetime import UTC, datetime, timedelta

import keras
import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf

import kprep
from kprep import FeatureSpace as make
from kprep.kernel.parse_dates import USUAL_FORMATS
from kprep.plan import ON_COLUMNS

from helpers import adapted, arr, in_graph, lists

START = datetime(1970, 1, 1)
NAT = -(2**63)


def exact(layer, texts):
    """The results in 64 bits on any backend, which a graph must give too."""
    values = ON_COLUMNS.run(layer.plan, texts).values
    np.testing.assert_array_equal(in_graph(layer, texts), values)
    return values.tolist()


def some_times(count=200):
    draw = random.Random(0).randrange
    return [datetime(1969, 1, 1) + timedelta(seconds=draw(99 * 365 * 86_400)) for _ in range(count)]


def seconds(time):
    return (time.replace(tzinfo=None) - START) // timedelta(seconds=1)


@pytest.mark.once(on="torch")
@pytest.mark.parametrize("layout", USUAL_FORMATS)
def test_adapt_finds_each_usual_format(layout):
    times = some_times()
    texts = [time.strftime(f"{layout} %H:%M:%S") for time in times]
    layer = adapted(kprep.DateParsing(), [*texts, None, " "])
    assert layer.format == layout
    assert ON_COLUMNS.run(layer.plan, texts).values.tolist() == list(map(seconds, times))


@pytest.mark.once(on="torch")
@pytest.mark.parametrize("layout", ["%A %d %B %Y, %I:%M:%S %p", "%y%m%d%H%M%S.%f%z", "%Y年%m%%%d"])
def test_damaged_dates_are_read_as_strptime_reads_them_or_not_at_all(layout):
    texts = [time.replace(tzinfo=UTC).strftime(layout) for time in some_times()]
    layer, draw = kprep.DateParsing(layout, invalid="missing"), random.Random(1)
    assert exact(layer, texts) == [seconds(datetime.strptime(x, layout)) for x in texts]
    damaged = [
        x[:n] + draw.choice("0123x/") + x[n + 1 :] for x in texts for n in [draw.randrange(9)]
    ]
    for text, got in zip(damaged, exact(layer, damaged), strict=True):
        assert got == NAT or got == seconds(datetime.strptime(text, layout)), text


@pytest.mark.once(on="torch")
def test_any_time_of_day_may_follow_and_impossible_dates_are_missing():
    layer = kprep.DateParsing("%d.%m.%Y", invalid="missing")
    endings = {"T01:02:03.5+05:30": 3723, ", 12:01 am": 60, " 12:00PM UTC": 43_200, " 1:00Z ": 3600}
    assert exact(layer, [f"1.1.1970{x}" for x in endings]) == list(endings.values())
    wrong = ["29.02.1900", "31.04.2024", "0.1.2024", "1.13.2024", "1.1.24", "1.1.0000", "1.1.20245"]
    wrong += [f"1.1.2024{x}" for x in (" 24:00", " 13:00 pm", " 1:60", " 1", " 1:00 x", "1:00")]
    assert exact(layer, [*wrong, ""]) == [NAT] * (len(wrong) + 1)


def test_adapt_asks_where_day_and_month_cannot_be_told_apart():
    layer = kprep.DateParsing()
    with pytest.raises(ValueError, match=re.escape("fit each of ['%d/%m/%Y', '%m/%d/%Y']")):
        layer.adapt(["01/02/2024", "03/04/2024"])
    layer.adapt(iter([["01/02/2024"] * 3, ["01/13/2024"]]))
    assert layer.format == "%m/%d/%Y"
    for batches in [["13/01/2024", "01/13/2024"]], [["13/01/2024"], ["01/13/2024"]]:
        with pytest.raises(ValueError, match="several formats"):
            layer.adapt(iter(batches))
    with pytest.raises(ValueError, match="'soon', which is not a date"):
        layer.adapt(["13/01/2024", "soon"])
    with pytest.raises(ValueError, match="format='%m/%d/%Y', but got '13/01/2024'"):
        layer(["13/01/2024"])


@pytest.mark.once(on="torch")
def test_a_graph_refuses_bad_text_and_keeps_its_format():
    layer = adapted(kprep.NumberParsing(), ["1.5"])
    with pytest.raises(tf.errors.InvalidArgumentError, match="1,5"):
        in_graph(layer, ["1,5"])
    with pytest.raises(ValueError, match="in a traced function"):
        layer.adapt(["1,5"])


@pytest.mark.parametrize("layout", ["%d.%m", "%Y %y", "%Y %j", "%Y %I", "%Y%", 3])
def test_a_bad_format_is_refused(layout):
    with pytest.raises(ValueError, match="got format="):
        kprep.DateParsing(layout)


def test_a_string_that_no_row_holds_is_not_refused():
    column = pa.array(["soon", "02.01.1970"]).dictionary_encode()[1:]
    assert lists(kprep.DateParsing("%d.%m.%Y")(column)) == [86_400]


@pytest.mark.once(on="torch")
def test_numbers_are_those_that_a_pattern_accepts_and_python_reads():
    draw = random.Random(0)
    pieces = [*"0159,.-+e ", "000", "123", ",456"]
    texts = ["".join(draw.choices(pieces, k=draw.randrange(7))) for _ in range(5000)]
    texts = [*texts, "0." + "0" * 320 + "1234e300", "9" * 30, "1e9999", "0e9999", "1e00001"]
    number = re.compile(
        r"[-+]?((\d+|[1-9]\d?\d?([, ]\d{3})+)\.?|(\d*|[1-9]\d?\d?([, ]\d{3})+)\.\d+)"
    )
    number = re.compile(number.pattern + r"(e[-+]?\d{1,4})?")
    wanted = [
        float(re.sub("[, ]", "", x)) if number.fullmatch(x.strip()) else np.nan for x in texts
    ]
    assert 1000 < np.isnan(wanted).sum() < 4000
    for decimal, marks in (".", ".,"), (",", ",."):
        layer = kprep.NumberParsing(decimal, invalid="missing", dtype="float64")
        given = [x.translate(str.maketrans(".,", marks)) for x in texts]
        np.testing.assert_allclose(exact(layer, given), wanted, 1e-15, 1e-300)


@pytest.mark.once(on="torch")
def test_ordinary_numbers_are_exact():
    numbers = np.random.default_rng(0).lognormal(3, 5, 500).round(4)
    texts = [f"{x:,.4f}" for x in numbers]
    layer = adapted(kprep.NumberParsing(dtype="float64"), texts)
    assert exact(layer, texts) == numbers.tolist()


def test_adapt_finds_the_decimal_mark_or_warns():
    for texts, mark in (["1,200", "3,5"], ","), (["1.200", "0.125"], "."), (["12"], "."):
        assert adapted(kprep.NumberParsing(), texts).decimal == mark
    assert adapted(kprep.NumberParsing(invalid="missing"), ["n/a", "1,5"]).decimal == ","
    with pytest.warns(UserWarning, match="like '1,200'"):
        assert lists(adapted(kprep.NumberParsing(), ["7", "1,200"])(["1,200"])) == [1200]


TEXT = {
    "day": [None, "01.02.2024", "13.02.2024", "01.03.2044"],
    "price": ["", "1.200", "123.456.789,12", "123.456.789,13"],
}
TYPED = {
    "day": [None, "2024-02-01", "2024-02-13", "2044-03-01"],
    "price": [None, 1200, 123456789.12, 123456789.13],
}


def space_of(parses):
    def after(feature, kind):
        return feature.after(kind()) if parses else feature

    features = {
        "day": after(make.datetime(2), kprep.DateParsing),
        "cycle": after(make.datetime_cyclic(), kprep.DateParsing).reading("day"),
        "price": after(make.float_discretized(3, missing="bin"), kprep.NumberParsing),
    }
    return make(features)


@pytest.mark.once(on="jax")
def test_features_learn_from_parsed_text_as_from_typed_columns(tmp_path):
    typed, space = adapted(space_of(False), TYPED), space_of(True)
    rows = [{name: x[n : n + 1] for name, x in TEXT.items()} for n in range(4)]
    space.adapt(iter(rows))
    wanted = arr(typed(TYPED))
    np.testing.assert_array_equal(arr(space(TEXT)), wanted)
    assert space.get_feature_names_out().tolist() == typed.get_feature_names_out().tolist()
    assert {(x["missing"], x["distinct"]) for x in space.summary().values()} == {(0.25, 3)}
    assert space.check(TEXT)["price"]["drift"] == 0

    state, merged = space_of(True).new_state(), space_of(True)
    blank = pickle.dumps(state)
    for row in rows[1], rows[0], rows[2], rows[3]:
        state.merge(pickle.loads(pickle.dumps(pickle.loads(blank).update(row))))
    merged.learn_from(state)
    merged.save(tmp_path / "space.keras")
    np.testing.assert_array_equal(
        arr(keras.saving.load_model(tmp_path / "space.keras")(TEXT)), wanted
    )

    filled = {name: [x or "" for x in column] for name, column in TEXT.items()}
    np.testing.assert_array_equal(
        next(iter(tf.data.Dataset.from_tensors(filled).map(space))), wanted
    )
    model = kprep.Model(space.get_inputs(), space.get_encoded_features())
    np.testing.assert_array_equal(model.predict(TEXT, verbose=0), wanted)
    kprep.onnx.export(space, tmp_path / "space.onnx", TEXT)


def test_adapting_after_a_parser_keeps_no_rows():
    state, sizes = space_of(True).new_state(), []
    for rows in 1, 5000:
        state.update({name: column * rows for name, column in TEXT.items()})
        sizes.append(len(pickle.dumps(state)))
    assert sizes[1] < sizes[0] + 10_000


@pytest.mark.once(on="torch")
@pytest.mark.parametrize("pad", ["", " ", "\u00a0"])
@pytest.mark.parametrize("repeats", [0, 1, 3000])
def test_arrows_strings_parse_whether_or_not_one_is_padded(pad, repeats):
    texts = pa.array(["skipped", *["1.5", None, f"2{pad}", "", f"{pad}-3"] * repeats])[1:]
    for form in (texts, texts.dictionary_encode()):
        got = arr(kprep.NumberParsing(".")(form))
        np.testing.assert_array_equal(got, [1.5, np.nan, 2, np.nan, -3] * repeats)
