"""A model's `score`, `inspect` and `check`."""

import json

import keras
import numpy as np
import pandas as pd
import pytest

import kprep
from kprep import FeatureSpace as make

from helpers import adapted


def ratings(rows, seed):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "user": rng.integers(0, 50, rows),
            "movie": rng.choice(["Up", "Her", "Ran"], rows, p=[0.7, 0.2, 0.1]),
            "seen": [list(rng.integers(1, 9, size)) for size in rng.integers(1, 4, rows)],
            "shop": rng.integers(0, 20, rows),
            "age": rng.normal(40, 10, rows),
            "price": rng.normal(0, 1, rows),
        }
    )


@pytest.fixture(scope="module")
def model():
    """Some inputs go to a space, some to layers of their own, and one straight to the core."""
    table = ratings(1000, 0)
    space = make({"age": "float_normalized", "user": "integer_hashed"}, required=["user"])
    space.adapt(table)
    inputs = space.get_inputs() | {
        "movie": keras.Input((1,), dtype="string", name="movie"),
        "seen": keras.Input((None,), dtype="int64", name="seen"),
        "shop": keras.Input((1,), dtype="int64", name="shop"),
        "price": keras.Input((1,), name="price"),
    }
    movies = adapted(kprep.StringLookup(), table.movie)
    seen = adapted(kprep.IntegerLookup(mask_token=0), table.seen)
    vectors = keras.layers.Embedding(10, 2, mask_zero=True)(seen(inputs["seen"]))
    parts = [
        space.get_encoded_features(),
        kprep.CategoryEncoding(4, "one_hot")(movies(inputs["movie"])),
        keras.layers.GlobalAveragePooling1D()(vectors),
        kprep.Hashing(4, output_mode="one_hot")(inputs["shop"]),
        inputs["price"],
    ]
    return kprep.Model(inputs, keras.layers.Dense(1)(keras.layers.Concatenate()(parts)))


@pytest.mark.filterwarnings("ignore:.*takes integers, but got strings")
def test_score_gives_each_good_row_its_own_result_and_reports_the_others(model):
    records = ratings(7, 1).to_dict("records")
    records[1]["age"], records[4]["seen"] = "old", [1, 2.5]
    records[2]["usr"] = records[2].pop("user")
    # Neither is bad: `Hashing` takes text too, and this key is not required.
    records[5]["shop"] = str(records[5]["shop"])
    del records[6]["movie"]
    scores = model.score(records)
    assert scores.ok.tolist() == [True, False, False, True, False, True, True]
    assert [(x["row"], x["column"], x["value"]) for x in scores.bad_rows] == [
        (1, "age", "'old'"),
        (2, "user", "None"),
        (4, "seen", "[1, 2.5]"),
    ]
    assert "Is 'usr' meant to be 'user'?" in scores.bad_rows[1]["message"]
    assert np.isnan(scores.predictions[~scores.ok]).all()
    for row in np.flatnonzero(scores.ok):
        want = model.predict_on_batch({"movie": None, **records[row]})
        np.testing.assert_allclose(scores.predictions[[row]], want, atol=1e-5)
        np.testing.assert_allclose(model.score(records[row]).predictions, want, atol=1e-5)
    assert model.score(records[6], required=["movie"]).bad_rows[0]["column"] == "movie"
    assert model.score(records[1]).predictions.shape == (1, 1)
    assert model.score([]).predictions.shape == (0, 1)


def test_one_user_against_many_candidates(model):
    user, movies = ratings(1, 2).to_dict("records")[0], ["Up", "Her", "Big", "Ran"]
    want = model.predict_on_batch([{**user, "movie": movie} for movie in movies])
    np.testing.assert_allclose(model.predict_on_batch({**user, "movie": movies}), want, atol=1e-6)
    scores = model.score({**user, "movie": [*movies, 5]})
    np.testing.assert_allclose(scores.predictions[:4], want, atol=1e-5)
    assert scores.ok.tolist() == [True] * 4 + [False]


def test_score_keeps_the_form_of_the_outputs_and_takes_plain_arrays():
    x = keras.Input((1,), dtype="int64")
    hot = kprep.CategoryEncoding(3, "one_hot")(x)
    model = kprep.Model(x, {"hot": hot, "best": keras.ops.argmax(hot, 1)})
    scores = model.score(np.array([2, 7, 1]))
    assert scores.predictions["best"].tolist() == [2, 0, 1]
    np.testing.assert_array_equal(scores.predictions["hot"][:, 2], [1, np.nan, 0])


@pytest.mark.parametrize("method", ["predict", "predict_on_batch"])
def test_an_error_names_the_row_of_a_layer_outside_a_space(model, method):
    records = ratings(300, 1).to_dict("records")
    records[217]["shop"] = 0.5
    with pytest.raises(ValueError, match="Hashing.*row 217, column 'shop': 0.5"):
        getattr(model, method)(records)


def test_check_covers_every_input_also_after_saving(model, tmp_path):
    model.save(tmp_path / "model.keras")
    new = ratings(200, 1)
    changed = new.assign(movie="Big", age=new.age + 20, shop=new.shop + 20, price=new.price + 1)
    for one in (model, kprep.load_model(tmp_path / "model.keras")):
        verdicts = {name: row["drifted"] for name, row in one.check(new).items()}
        learned = dict.fromkeys(["age", "user", "movie", "seen"], False)
        assert verdicts == {**learned, "shop": None, "price": None}
        report = one.check(changed)
        assert {name for name in report if report[name]["drifted"]} == {"age", "movie"}
        assert report["movie"]["new_unknown_examples"] == ["Big"]
    report = model.check(changed, reference=ratings(1000, 0))
    assert {name for name in report if not report[name]["drifted"]} == {"user", "seen"}
    assert json.loads(json.dumps(report.to_dict()))["shop"]["new_unseen"] == 1


@pytest.mark.once
def test_a_vocabulary_that_is_only_a_list_is_no_distribution():
    lookup = adapted(kprep.StringLookup(output_mode="one_hot"), ["Up", "Her", "Ran"])
    model = kprep.Sequential([keras.Input((1,), dtype="string", name="movie"), lookup])
    assert model.check(["Up"] * 500)["movie"]["drifted"] is None
    assert model.check(["Big"] * 500)["movie"]["drifted"] is True


@pytest.mark.once
def test_inspect_covers_layers_outside_a_space(model):
    record = ratings(1, 0).to_dict("records")[0]
    findings = model.inspect({**record, "movie": "up", "seen": [0, 1, 77], "price": None})
    assert [(x["column"], x["problem"], x["value"]) for x in findings] == [
        ("movie", "unknown", "'up'"),
        ("price", "missing", "None"),
        ("seen", "unknown", "77"),
    ]


@pytest.mark.once
def test_check_covers_dates_and_target_encodings_outside_a_space():
    def orders(seed, start):
        table = ratings(500, seed)
        sent = pd.Timestamp(start) + pd.to_timedelta(table.user, "D")
        return table.assign(sent=sent, got=sent + pd.Timedelta(days=2))

    table, target = orders(0, "2024"), kprep.TargetEncoding()
    target.adapt(table.movie, table.price)
    inputs = {name: keras.Input((1,), dtype="int64", name=name) for name in ("sent", "got")}
    inputs["movie"] = keras.Input((1,), dtype="string", name="movie")
    wait = kprep.DateDifference()((inputs["got"], inputs["sent"]))
    model = kprep.Model(inputs, wait + target(inputs["movie"]))
    assert model.check(orders(1, "2026").assign(movie="Big"))["movie"]["drifted"]
    for start, wanted in (("2026", set()), ("2020", {"sent", "got"})):
        report = model.check(orders(1, start), reference=table)
        assert {name for name in report if report[name]["drifted"]} == wanted
