import datetime
import pickle

import keras
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import tensorflow as tf

import kprep
from kprep import FeatureSpace

from helpers import adapted, arr, assert_same, compiled, in_tf_data, is_sparse, lists, native

DATA = {
    "x": np.float32([1, 2, 3, 6]),
    "r": np.float32([0, 1, 0, 2]),
    "plain": np.float32([5, 6, 7, 8]),
    "city": np.array(["a", "b", "b", "c"]),
    "word": np.array(["p", "q", "r", "s"]),
    "n": np.int32([3, 3, 9, 1]),
    "user": np.int32([10, 20, 30, 40]),
}


def space_of(kind, **options):
    features = {
        "x": "float_normalized",
        "r": kind.float_rescaled(2.0, 1.0),
        "plain": "float",
        "city": "string_categorical",
        "word": "string_hashed",
        "n": kind.integer_categorical(max_tokens=3, num_oov_indices=2),
        "user": kind.integer_hashed(5),
    }
    crosses = [("city", "n"), kind.cross(("word", "user"), 7)]
    space = kind(features, crosses=crosses, hashing_dim=3, **options)
    space.adapt(tf.data.Dataset.from_tensor_slices(DATA).batch(3), verbose=0)
    return space


def close(got, want):
    assert arr(got).shape == arr(want).shape
    np.testing.assert_allclose(arr(got), arr(want), atol=1e-6)


@pytest.mark.filterwarnings("ignore::UserWarning:keras")
@pytest.mark.parametrize("mode", ["concat", "dict"])
def test_equals_keras_and_opens_its_file(mode, tmp_path):
    ours, theirs = (space_of(k, output_mode=mode) for k in (FeatureSpace, keras.utils.FeatureSpace))
    theirs.save(tmp_path / "space.keras")
    opened = kprep.load_model(tmp_path / "space.keras")
    assert isinstance(opened, FeatureSpace)
    for data in (DATA, {name: values[1].item() for name, values in DATA.items()}):
        want = theirs(data)
        for space in (ours, opened):
            keras.tree.map_structure(close, space(data), want)
    keras.tree.map_structure(close, in_tf_data(ours, DATA), theirs(DATA))
    declared = keras.tree.map_structure(lambda x: x.shape[1], ours.get_encoded_features())
    assert declared == keras.tree.map_structure(lambda x: x.shape[1], theirs(DATA))


ROWS = [
    {"tags": ["a", "b", "a"], "id": 2**53 + 1, "age": 20.0, "city": "x", "extra": 1},
    {"tags": [], "id": None, "age": None, "city": None, "extra": 2},
    {"tags": [None, "b"], "id": 2**53, "age": 40.0, "city": "x", "extra": 3},
]
NAMES = ["age", "city=[UNK]", "city=x", "id=-1", f"id={2**53 + 1}", f"id={2**53}"]
NAMES += ["tags=[UNK]", "tags=b", "tags=a"]
WANT = [[-1, 0, 1, 0, 1, 0, 0, 1, 2], [0, 1, 0, 1, 0, 0, 0, 0, 0], [1, 0, 1, 0, 0, 1, 0, 1, 0]]


def raw_space(**options):
    features = {
        "id": "integer_categorical",
        "age": "float_normalized",
        "city": "string_categorical",
    }
    return FeatureSpace(
        {"tags": FeatureSpace.string_categorical(output_mode="count"), **features}, **options
    )


@pytest.mark.parametrize("sparse", [False, True])
def test_every_container_with_lists_missing_values_and_wide_ids(sparse):
    table = pa.Table.from_pylist(ROWS)
    frame = table.to_pandas(types_mapper=pd.ArrowDtype)
    for data in (ROWS, table, table.to_pydict(), frame, pl.from_arrow(table)):
        space = adapted(raw_space(sparse=sparse), data)
        assert space.get_feature_names_out().tolist() == NAMES
        assert lists(space(data)) == WANT
        assert is_sparse(space(data)) == sparse
    assert [lists(space(row)) for row in ROWS] == WANT
    assert lists(space({**ROWS[1], "tags": None})) == WANT[1]
    assert arr(space(table.slice(0, 0))).shape == (0, 9)
    assert lists(pickle.loads(pickle.dumps(space))(ROWS)) == WANT


def test_lists_in_tf_data():
    space = adapted(raw_space(crosses=[("tags", "city", "id")]), ROWS)
    data = {
        "tags": tf.ragged.constant([["a", "b"], []]),
        "id": [1, 2],
        "age": [1.0, np.nan],
        "city": ["x", ""],
    }
    close(in_tf_data(space, data), space(data))
    assert arr(space(data))[:, 9:].sum(1).tolist() == [2, 0]


def test_a_cross_is_that_of_the_features_ids():
    features = {
        name: FeatureSpace.integer_categorical(output_mode="int", vocabulary=[7, 8])
        for name in "abc"
    }
    space = FeatureSpace(features, "dict", [FeatureSpace.cross(("a", "b", "c"), 999, "int")])
    got = space({"a": [7], "b": [8], "c": [9]})
    assert_same(
        got["a_X_b_X_c"], keras.layers.HashedCrossing(999)([np.int64([[i]]) for i in (1, 2, 0)])
    )


def test_fixed_features_need_no_adapt():
    space = FeatureSpace(
        {
            "x": FeatureSpace.float_discretized(None, [0, 1], missing="bin"),
            "c": FeatureSpace.string_categorical(vocabulary=["a"]),
        }
    )
    assert lists(space({"x": [0.5, None], "c": ["a", "z"]})) == [
        [0, 1, 0, 1, 0, 0],
        [1, 0, 0, 0, 0, 1],
    ]
    assert space.get_feature_names_out()[2:].tolist() == [
        "x=[-inf, 0)",
        "x=[0, 1)",
        "x=[1, inf)",
        "x=missing",
    ]


def test_adapt_reads_a_stream_once():
    reads = []
    space = raw_space()
    space.adapt(reads.append(row) or ([row], "label") for row in ROWS)
    assert (len(reads), lists(space(ROWS))) == (3, WANT)


def test_a_failed_adapt_changes_no_feature():
    space = adapted(raw_space(), ROWS)
    space.get_encoded_features()
    no_ages = [{**row, "age": None, "city": "y"} for row in ROWS]
    for rows, message in ((no_ages, "'age'.*only missing"), (ROWS[:1], "width")):
        with pytest.raises(ValueError, match=message):
            space.adapt(rows)
        assert lists(space(ROWS)) == WANT


@pytest.mark.only("jax", "torch")
def test_a_plain_model_that_would_cut_a_features_ids_raises():
    space = adapted(FeatureSpace({"id": "integer_categorical"}), ROWS)
    model = keras.Model(space.get_inputs(), space.get_encoded_features())
    with pytest.raises(ValueError, match="do not fit 32 bits"):
        model.predict({"id": np.int64([[2**53]])}, verbose=0)


@pytest.mark.filterwarnings("ignore:.* was built on .*64 input")
def test_numeric_features_run_in_a_compiled_step():
    features = {"x": "float_normalized", "n": "integer_categorical", "r": "float_discretized"}
    space = adapted(FeatureSpace(features, crosses=[("n", "r")]), DATA)
    space.get_encoded_features()
    close(
        compiled(lambda x: space(x))({name: native(DATA[name]) for name in features}), space(DATA)
    )


def test_kerass_own_layer_as_a_preprocessor():
    layer = keras.layers.TextVectorization(output_mode="count")
    space = FeatureSpace({"t": FeatureSpace.feature("string", layer, "float")})
    space.adapt({"t": ["a a b", "a"]})
    assert lists(space({"t": ["b a a c"]})) == [[1, 2, 1]]


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (
            lambda s: s([{"id": 1, "town": 2}]),
            r"no column 'tags', 'age', 'city'\. The columns are \['id', 'town'\]",
        ),
        (lambda s: s(np.zeros(3)), "DataFrame"),
        (lambda s: s([{**ROWS[0], "age": "old"}]), "takes numbers"),
        (lambda s: s([{**ROWS[0], "id": 1.5}]), "column 'id'"),
        (lambda s: s({"tags": [["a"]], "id": [1, 2], "age": [1], "city": ["x"]}), "unequal length"),
        (lambda s: raw_space()(ROWS), "Call adapt first"),
        (lambda s: raw_space(crosses=[("age", "city")]), "cannot cross 'age'"),
        (lambda s: FeatureSpace({"a": "one_hot"}), "Use one of"),
        (lambda s: FeatureSpace({"a": FeatureSpace.string_hashed(3, "int")}), "plain ids"),
    ],
)
def test_mistakes_are_refused(act, message):
    with pytest.raises((ValueError, TypeError), match=message):
        act(adapted(raw_space(), ROWS))


def mixed_table(rows=3000):
    rng = np.random.default_rng(0)
    words = np.array([f"w{n}" for n in range(50)])
    return pd.DataFrame(
        {
            "colour": rng.choice(["red", "green", None], rows),
            "session": [f"s{n}" for n in range(rows)],
            "shop_id": rng.integers(0, 20, rows),
            "barcode": (9_780_000_000_000 + np.arange(rows)).astype(float),
            "price": rng.lognormal(size=rows),
            "stars": rng.integers(1, 6, rows),
            "is_new": rng.random(rows) < 0.5,
            "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 400, rows), "D"),
            "at": pd.to_datetime(rng.integers(0, 10**9, rows), unit="s", utc=True),
            "wait": pd.to_timedelta(rng.integers(0, 3, rows), "min"),
            "tags": [list(words[: n % 4]) for n in range(rows)],
            "vector": list(rng.normal(size=(rows, 3))),
            "review": [" ".join(rng.choice(words, 6)) for _ in range(rows)],
        }
    )


CHOICES = {
    "colour": ("category", 3),
    "session": ("hashed", 4096),
    "shop_id": ("category", 21),
    "barcode": ("hashed", 4096),
    "price": ("bins", 65),
    "stars": ("bins", 6),
    "is_new": ("category", 3),
    "day": ("date", 9 + 12 + 7),
    "at": ("date", 9 + 12 + 7 + 24),
    "wait": ("date", 4),
    "tags": ("category list", 4),
    "vector": ("normalized", 3),
    "review": ("text", 51),
}


@pytest.mark.filterwarnings("ignore:.*'(session|barcode)'.*of them collide")
def test_from_data_picks_by_type_and_statistics():
    table = mixed_table()
    with pytest.warns(UserWarning, match="'(session|barcode)'.*nearly every row"):
        space = FeatureSpace.from_data(table)
    assert {
        name: (row["encoding"], row["width"]) for name, row in space.summary().items()
    } == CHOICES
    want = arr(space(table[:50]))
    assert want.shape[1] == len(set(space.get_feature_names_out()))
    assert np.isfinite(want).all()
    close(space(table.iloc[7]), want[7])
    close(space(table[:50].to_dict("records")), want)
    with pytest.warns(UserWarning, match="'(session|barcode)'.*nearly every row"):
        streamed = FeatureSpace.from_data(table[at : at + 700] for at in range(0, 3000, 700))
    close(streamed(pa.Table.from_pandas(table[:50])), want)
    close(pickle.loads(pickle.dumps(space))(table[:50]), want)


def test_from_data_takes_overrides_and_crosses():
    table = mixed_table(50)[["colour", "price", "stars", "review"]].assign(blank=None)
    overrides = {
        "price": "float_normalized",
        "stars": FeatureSpace.integer_categorical(),
        "review": None,
    }
    with pytest.warns(UserWarning, match="leaves out .'blank'"):
        space = FeatureSpace.from_data(table, overrides, [("colour", "stars")], crossing_dim=8)
    assert {name: row["width"] for name, row in space.summary().items()} == {
        "colour": 3,
        "price": 1,
        "stars": 6,
        "colour_X_stars": 8,
    }
    with pytest.raises(ValueError, match="overrides for .'prize'"):
        FeatureSpace.from_data(table, {"prize": None})


def test_date_parts_equal_pandas():
    times = pd.Series(
        pd.to_datetime(np.random.default_rng(0).integers(-(10**10) // 2, 8 * 10**9, 500), unit="s")
    )
    layer = adapted(kprep.DateEncoding(1, output_mode="int"), times)
    want = np.stack(
        [0 * times.dt.hour, times.dt.month + 1, times.dt.weekday + 14, times.dt.hour + 21], 1
    )
    seconds = times.to_numpy("M8[s]").view("int64")
    for got in (
        layer(times),
        layer(times.astype(str)),
        layer(list(times)),
        in_tf_data(layer, seconds),
    ):
        assert_same(got, want)
    assert lists(layer([None, datetime.date(1970, 1, 1)])) == [[1, -1, -1, -1], [0, 2, 17, 21]]
    assert (
        lists(layer(pd.Series(["2024-01-01 23:00"], dtype="datetime64[ns, Asia/Tokyo]")))[0][3]
        == 44
    )
    for bad, message in ((["31/12/2024"], "not a date"), ([1_700_000_000_000], "seconds")):
        with pytest.raises(ValueError, match=message):
            layer(bad)


@pytest.mark.once
def test_summary_and_check(capsys):
    name = "<b>\x1b[31m$x$"
    features = {
        name: FeatureSpace.string_categorical(2),
        "h": FeatureSpace.integer_hashed(1),
        "x": "float",
    }
    space = FeatureSpace(features, crosses=[(name, "h")], crossing_dim=2)
    space.adapt({name: ["a", "a", "a", "b", None], "h": [1, 2, 2, 2, 2], "x": [1, 2, 3, 4, 4]})
    report = space.summary()
    figures = ("width", "distinct", "missing", "unknown", "collisions")
    assert [[row[key] for key in figures] for row in report.values()] == [
        [2, 2, 0.2, 0.25, None],
        [1, 2, 0, None, 1],
        [1, 4, 0, None, None],
        [2, None, None, None, 0.5],
    ]
    printed = capsys.readouterr().out
    assert "\x1b" not in printed
    assert "25.0%" in printed

    reloaded = pickle.loads(pickle.dumps(space))
    check = reloaded.check({name: ["<script>", "a"], "h": [1, 1], "x": [9, 9]})
    assert (check[name]["unknown"], check[name]["new_unknown"]) == (0.25, 0.5)
    assert check[name]["new_unknown_examples"] == ["<script>"]
    assert (check["h"]["drift"], check["x"]["drift"]) == (0, pytest.approx(0.6))
    assert "25.0% -> 50.0%" in str(check)
    page = check._repr_html_()
    assert "&lt;script&gt;" in page
    assert "<script>" not in page
    assert "<b>" not in page
    figure = check.plot()
    figure.canvas.draw()
    assert figure.axes[0].get_title() == "x, drift 60.0%"


def test_a_preprocessor_with_weights_trains():
    dense = keras.layers.Dense(1, kernel_initializer="zeros")
    space = FeatureSpace(
        {"x": FeatureSpace.feature("float32", dense, "float"), "city": "string_hashed"}
    )
    model = kprep.Model(space.get_inputs(), keras.ops.sum(space.get_encoded_features(), 1, True))
    model.compile("sgd", "mse")
    model.fit(DATA, DATA["x"] * 5, verbose=0)
    assert dense.get_weights()[0] > 0


def test_a_number_feature_refuses_several_numbers_a_row():
    space = adapted(FeatureSpace({"x": "float_normalized"}), {"x": [1, 2]})
    with pytest.raises(ValueError, match=r"column 'x', got shape \(1, 2\)"):
        space({"x": [[1, 2]]})


def test_a_hashed_feature_takes_either_kind():
    for values in (["1", "2"], [1, 2]):
        space = adapted(FeatureSpace({"a": "string_hashed"}), {"a": values})
        assert space.summary()["a"]["distinct"] == 2


def test_from_data_sees_lists_of_one_item_and_unsigned_ids():
    space = FeatureSpace.from_data({"tags": [["a"], ["b"]], "key": np.uint64([2**63 + 1, 1])})
    assert [row["encoding"] for row in space.summary().values()] == ["category list", "hashed"]


@pytest.mark.once
def test_many_rows_are_adapted_to_as_in_small_batches_and_the_first_error_is_raised():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({name: rng.integers(0, 99, 40_000) for name in "abcdef"})
    whole, streamed = (FeatureSpace(dict.fromkeys(table, "integer_categorical")) for _ in range(2))
    whole.adapt(table)
    streamed.adapt(table[at : at + 10_000] for at in range(0, 40_000, 10_000))
    assert whole.get_feature_names_out().tolist() == streamed.get_feature_names_out().tolist()
    with pytest.raises(ValueError, match="column 'b'"):
        whole.adapt(table.assign(b=0.5, c=0.5, f=0.5))


@pytest.mark.once
def test_a_summary_shows_times_past_the_calendar_as_numbers():
    space = adapted(FeatureSpace({"at": FeatureSpace.datetime(2)}), {"at": [0, 1e300]})
    axes = space.summary().plot().axes[0]
    labels = [text.get_text() for text in (*axes.get_xticklabels(), *axes.get_yticklabels())]
    assert "< 5e+299" in labels
