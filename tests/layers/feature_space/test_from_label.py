"""`FeatureSpace.from_data` with a label, on tables whose signal was planted."""

import tracemalloc

import keras
import numpy as np
import onnxruntime
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset
import pytest
from sklearn.metrics import roc_auc_score

import kprep
from kprep import FeatureSpace
from kprep.layers.feature_space import from_label, recipe, sampling

from helpers import arr, assert_same

ROWS = 3000
once = pytest.mark.once(on="jax")


def orders(rows=ROWS, seed=0):
    """Whether an order is late depends on its day and depot together, and on nothing else."""
    rng = np.random.default_rng(seed)
    day, depot = rng.integers(0, 120, rows), rng.integers(0, 4, rows)
    is_bad = np.random.default_rng(1).random((120, 4)) < 0.5
    dates = pd.Timestamp("2024-01-01") + pd.to_timedelta(day, "D")
    return pd.DataFrame(
        {
            "day": dates.strftime("%d.%m.%Y"),
            "depot": np.array(["north", "south", "east", "west"])[depot],
            "price": [f"{x:,.2f}" for x in rng.lognormal(7, 1, rows)],
            "shop_id": rng.integers(0, 100, rows),
            "weight": np.where(rng.random(rows) < 0.1, np.nan, rng.normal(size=rows)),
            "late": np.where(is_bad[day, depot] ^ (rng.random(rows) < 0.1), "yes", "no"),
        }
    )


TABLE = orders()


@pytest.fixture(scope="module")
def space():
    return FeatureSpace.from_data(TABLE, label="late")


def encodings(space):
    return {name: row["encoding"] for name, row in space.summary().items()}


def picked(columns, label=None, **options):
    rows = len(next(iter(columns.values())))
    label = np.random.default_rng(5).normal(size=rows) if label is None else label
    return FeatureSpace.from_data({**columns, "y": label}, label="y", **options)


@once
def test_threads_make_the_same_choices(space, monkeypatch):
    monkeypatch.setattr(kprep.threads, "ROWS_WORTH_THREADS", 1)
    shared = FeatureSpace.from_data(TABLE, label="late")
    assert shared.summary() == space.summary()
    assert_same(shared(TABLE), space(TABLE))


@once
def test_it_parses_text_and_finds_the_one_cross_that_helps(space):
    assert space.input_names == ["day", "depot", "price", "shop_id", "weight"]
    assert space.classes == ["no", "yes"]
    got = encodings(space)
    assert got["day"] == "parsed, difference, piecewise linear"
    assert got["price"] == "parsed, piecewise linear"
    assert (got["shop_id"], got["shop_id_count"]) == ("target", "count")
    assert [name for name in got if "_X_" in name] == ["day_X_depot"]
    report = space.summary()
    assert all(row["reason"] and row["leak"] is None for row in report.values())
    assert "%d.%m.%Y" in report["day"]["reason"] in str(report)
    assert len(set(space.get_feature_names_out())) == space(TABLE[:2]).shape[1]


@once
def test_it_learns_what_a_plain_adapt_of_its_features_does(space):
    again = FeatureSpace.from_config(space.get_config())
    again.adapt(orders(500, seed=3), label="late")
    assert not np.allclose(arr(again(TABLE)), arr(space(TABLE)))
    again.adapt(TABLE, label="late")
    assert_same(again(TABLE), space(TABLE))
    assert dict(again.summary()) == dict(space.summary())


def test_a_model_learns_the_cross_from_string_labels_and_is_saved(space, tmp_path):
    output = keras.layers.Dense(1, "sigmoid", kernel_initializer="zeros")
    model = kprep.Model(space.get_inputs(), output(space.get_encoded_features()))
    model.compile(keras.optimizers.Adam(0.03), "binary_crossentropy")
    model.fit(TABLE, "late", 250, epochs=4, verbose=0)
    new = orders(1000, seed=7)
    predictions = model.predict(new.drop(columns="late"), batch_size=1000, verbose=0)
    assert roc_auc_score(new["late"], predictions[:, 0]) > 0.85
    assert (space.decode_predictions(predictions) == new["late"]).mean() > 0.8
    model.save(tmp_path / "model.keras")
    loaded = kprep.load_model(tmp_path / "model.keras")
    assert loaded.evaluate(new, "late", 1000, 0) == pytest.approx(
        model.evaluate(new, "late", 1000, 0)
    )
    (inner,) = (layer for layer in loaded.layers if isinstance(layer, FeatureSpace))
    assert str(inner.summary()) == str(space.summary())


@pytest.mark.once(on="torch")
def test_it_runs_in_tf_data(space):
    batch = next(iter(kprep.to_dataset(TABLE, 50).map(space)))
    np.testing.assert_allclose(arr(batch), arr(space(TABLE[:50])), atol=1e-6)


def test_it_runs_on_one_record(space):
    assert_same(space(TABLE.iloc[0].to_dict()), arr(space(TABLE[:1]))[0])


@pytest.mark.once(on="torch")
def test_it_exports_to_onnx(tmp_path):
    table = TABLE[["day", "depot", "late"]]
    space = FeatureSpace.from_data(table, label="late")
    kprep.onnx.export(space, tmp_path / "space.onnx")
    feeds = {name: table[[name]][:9].to_numpy(object) for name in space.input_names}
    (got,) = onnxruntime.InferenceSession(tmp_path / "space.onnx").run(None, feeds)
    np.testing.assert_allclose(got, arr(space(table[:9])), atol=1e-6)


class Counted:
    """A stream that can be read again, and counts how often it is."""

    def __init__(self, batches):
        self.batches, self.passes = batches, 0

    def __iter__(self):
        self.passes += 1
        return iter(self.batches)


@once
def test_every_source_gives_the_same_space_in_two_passes_at_most(space):
    batches = [TABLE[at : at + 700] for at in range(0, ROWS, 700)]
    counted = Counted(batches)
    for source, label in [
        (counted, "late"),
        (iter(batches), "late"),
        (pl.DataFrame(TABLE), "late"),
        (pyarrow.dataset.dataset(pa.table(TABLE)), "late"),
        (kprep.to_dataset(TABLE, 1000, label="late"), "late"),
        (TABLE.drop(columns="late"), TABLE["late"]),
    ]:
        other = FeatureSpace.from_data(source, label=label)
        np.testing.assert_allclose(arr(other(TABLE[:99])), arr(space(TABLE[:99])), atol=1e-5)
    assert counted.passes == 2


@once
def test_files_train_with_string_labels_and_a_time_column(tmp_path):
    path, table = tmp_path / "orders.csv", TABLE[["shop_id", "late"]].assign(t=np.arange(ROWS))
    table.to_csv(path, index=False)
    space = FeatureSpace.from_data(path, {"t": None}, label="late", time="t")
    assert space.preprocessors["shop_id"].time == "t"
    space.adapt(path, label="late")
    output = keras.layers.Dense(1, "sigmoid")(space.get_encoded_features())
    model = kprep.Model(space.get_inputs(), output)
    model.compile(keras.optimizers.SGD(0.0), "binary_crossentropy")
    losses = [model.fit(x, "late", 1000, verbose=0).history["loss"] for x in (path, table)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


@once
def test_the_sample_is_drawn_from_the_whole_stream_in_bounded_memory(monkeypatch):
    for module in (sampling, from_label):
        monkeypatch.setattr(module, "SAMPLE_ROWS", 1000)

    def peak(count):
        # Only the last half of the stream shows that "size" is text that holds numbers.
        sizes = [[None] * 2000, [f"{n % 50}.5" for n in range(2000)]]
        batches = [{"size": sizes[2 * n >= count], "y": np.arange(2000) % 2} for n in range(count)]
        tracemalloc.start()
        space = FeatureSpace.from_data(Counted(batches), label="y", verbose=0)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert space.summary()["size"]["missing"] == 0.5
        assert space.summary()["size"]["encoding"].startswith("parsed")
        return most

    assert peak(10) * 1.5 > peak(80)


@once
def test_noise_gets_no_crosses_and_no_leaks():
    rng = np.random.default_rng(0)
    columns = {
        f"c{n}": rng.integers(0, size, ROWS).astype(str).astype(object) + "x"
        for n, size in enumerate([3, 9, 40, 200, 1500])
    }
    report = picked({**columns, "n": rng.integers(0, 200, ROWS)}).summary()
    assert not [name for name in report if "_X_" in name or name == "n_target"]
    assert "leak" not in str(report)


@once
def test_whole_numbers_that_are_codes_get_target_encodings_and_triples_are_found():
    rng = np.random.default_rng(0)
    a, b, c, code = (rng.integers(0, size, 8000) for size in (12, 12, 6, 400))
    y = rng.normal(size=(12, 12))[a, b] + rng.normal(size=(12, 12, 6))[a, b, c]
    space = picked(
        {"a": a, "b": b, "c": c, "code2": code * 7, "x": code}, y + rng.normal(size=400)[code]
    )
    crosses = [set(one.columns) for one in space.features.values() if len(one.columns) > 1]
    assert {"a", "b", "c"} in crosses
    assert "x_target" in space.features


@once
@pytest.mark.parametrize("kind", ["number", "category", "missing"])
def test_the_summary_points_out_a_column_that_gives_the_label_away(kind):
    rng = np.random.default_rng(0)
    y = rng.lognormal(0, 2, 500) if kind == "number" else rng.integers(0, 2, 500)
    leak = {
        "number": y * 1.2,
        "category": np.array(["paid", "<b>lost"], object)[(y > 0) * 1],
        "missing": np.where(y > 0, rng.normal(size=500), np.nan),
    }[kind]
    report = picked({"<i>": leak, "fair": y + rng.normal(size=500) * (y.std() + 1)}, y).summary()
    assert report["<i>"]["leak"] > 0.95 and report["fair"]["leak"] is None
    assert "'<i>' gives the label away" in str(report)
    assert "<i>" not in report._repr_html_()


@once
def test_each_kind_of_column_gets_its_encodings():
    rng, rows = np.random.default_rng(0), 400
    words = np.array(["red", "green", "blue", "old", "new", "big", "small", "car", "house", "boat"])
    start = np.datetime64("2024-01-01T00") + rng.integers(0, 9000, rows).astype("m8[h]")
    space = picked(
        {
            "row_id": np.arange(rows),
            "token": [f"{n:032x}" for n in rng.integers(0, 2**62, rows)],
            "zip": [f"{n:05}" for n in rng.integers(0, 20, rows)],
            "height": rng.choice([*(f"1,{n}" for n in range(50, 80)), "n/a"], rows),
            "town": rng.choice(["Oslo", " oslo", "OSLO", "Rome"], rows),
            "genres": ["|".join(rng.choice(words, 2)) for _ in range(rows)],
            "review": [" ".join(rng.choice(words, 6)) for _ in range(rows)],
            "tags": [list(words[: n % 3]) for n in range(rows)],
            "wait": rng.integers(0, 500, rows).astype("m8[s]"),
            "start": start,
            "end": (start + rng.integers(0, 99, rows).astype("m8[D]")).astype("M8[D]").astype(str),
            "flag": rng.random(rows) < 0.5,
        }
    )
    got, report = encodings(space), space.summary()
    assert {"row_id", "token"}.isdisjoint(space.input_names)
    assert "Left out: 'row_id'" in str(report)
    assert got["zip"] == "category" and got["tags"] == "category list"
    assert got["height"] == "parsed, piecewise linear" and "'n/a'" in report["height"]["reason"]
    assert report["town"]["distinct"] == 2
    assert any(x.endswith("split, category") for x in got.values())
    assert {"text", "n-grams"} <= {got[name] for name in got if name.startswith("review")}
    assert report["start_parts"]["reason"] == "its month, weekday, hour"
    assert got["end_X_start_days"] == "parsed, difference, piecewise linear"
    assert "wait" in got and "flag" in got


@once
def test_bins_are_not_spent_on_a_common_value_nor_ngrams_on_common_strings():
    rng, rows = np.random.default_rng(0), 6000
    states = np.array([f"state number {n}" for n in range(45)], object)
    gain = np.where(rng.random(rows) < 0.9, 0, rng.lognormal(5, 1, rows))
    space = picked({"gain": gain, "state": states[np.arange(rows) % 45]})
    report = space.summary()
    assert 18 <= report["gain"]["width"] <= 22
    assert report["state"]["width"] == 46 and "state_ngrams" not in report
    full = arr(space.preprocessors["gain"]([gain.max()]))
    np.testing.assert_allclose(full, np.full_like(full, full.size**-0.5), rtol=1e-6)


def test_many_common_values_get_an_embedding_that_trains_and_is_saved(monkeypatch, tmp_path):
    monkeypatch.setattr(recipe, "MOST_CATEGORIES", 35)
    user = np.arange(4000) % 40
    table = {"user": np.char.add("u", user.astype(str)), "y": user % 2}
    for options in ({"embed": False}, {"sparse": True}):
        assert not FeatureSpace.from_data(table, label="y", **options).tables
    space = FeatureSpace.from_data(table, label="y")
    assert encodings(space)["user"] == "category, embedded"
    assert space.cross_fit(table).shape == space(table).shape == (4000, 18)
    output = keras.layers.Dense(1, "sigmoid")(space.get_encoded_features())
    model = kprep.Model(space.get_inputs(), output)
    model.compile("adam", "binary_crossentropy")
    before = space.get_embeddings("user")
    model.fit(table, "y", 2000, verbose=0)
    assert not space.get_embeddings("user").equals(before)
    space.save(tmp_path / "space.keras")
    loaded = keras.saving.load_model(tmp_path / "space.keras")
    assert_same(loaded(table), space(table))


@once
def test_embeddings_follow_the_dtypes_that_target_encodings_learn():
    features = {"a": "target_encoded", "b": FeatureSpace.embedding(FeatureSpace.integer_hashed(4))}
    space = FeatureSpace(features)
    space.adapt({"a": ["x", "y"], "b": [1, 2], "y": [0, 1]}, label="y")
    for one in (space, FeatureSpace.from_config(space.get_config())):
        specs = [spec for part in one.embedded.parts for spec in part.plan.specs]
        assert {spec.name: spec.dtype for spec in specs} == {"a": "string", "b": "int64"}


@once
def test_overrides_and_crosses_are_followed():
    overrides = {"price": None, "depot": "string_hashed", "day": "target_encoded"}
    crosses = [("shop_id", "weight"), FeatureSpace.cross(("depot", "shop_id"), 8)]
    got = encodings(FeatureSpace.from_data(TABLE, overrides, crosses, label="late"))
    assert (got["depot"], got["day"]) == ("hashed", "target") and "price" not in got
    assert (got["shop_id_X_weight"], got["depot_X_shop_id"]) == ("target", "cross")


@once
@pytest.mark.parametrize(
    "labels", [[1, 1, 1], [0.5, None, 2.0], ["a", "b", "c"], [True, False, True], [10**12, 0, 3]]
)
def test_a_tiny_table_with_odd_values_gives_finite_features(labels):
    table = {"a": ["x", "y", None], "b": [1.0, np.inf, None], "c": [7, 7, 7], "id": [1, 2, 3]}
    space = picked(table, labels)
    assert np.isfinite(arr(space(table))).all() and space.input_names == list(table)


@once
@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        ({"a": [1]}, {}, "no column 'y'"),
        ({"y": [1]}, {}, "beside the label"),
        ({"a": [1], "y": [None]}, {}, "no rows with a label"),
        ({"a": [1, 2], "y": [1]}, {}, "beside 1 labels"),
        ({"a": [1], "y": [1]}, {"time": "t"}, r"\['t'\]"),
        ({"a": [1], "y": [1]}, {"overrides": {"y": "float"}}, r"\['y'\]"),
        ({"a": [1], "y": [1]}, {"crosses": [("a", "b")]}, "cannot cross"),
        ({"a": ["01/02/2024", "03/04/2024"], "y": [0, 1]}, {}, "cannot tell day, month"),
    ],
)
def test_mistakes_are_named(table, options, message):
    with pytest.raises(ValueError, match=f"from_data.*{message}"):
        FeatureSpace.from_data(table, label="y", **options)
