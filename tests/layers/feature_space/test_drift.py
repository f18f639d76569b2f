"""`check`'s verdict: few false alarms, and real changes found."""

import json
import pickle
import re

import keras
import numpy as np
import pandas as pd
import pytest

import kprep
from kprep import FeatureSpace as make

import saved_models
from helpers import ROOT, adapted

pytestmark = pytest.mark.once(on="torch")


def ratings(rows, seed):
    rng = np.random.default_rng(seed)
    movies = rng.zipf(1.2, rows) % 5000
    # Rows of very unequal length, whose items go together.
    seen = [[f"g{rng.integers(40)}"] * size for size in rng.geometric(0.2, rows) - 1]
    return pd.DataFrame(
        {
            "movie": movies,
            "title": movies.astype(str),
            "user": rng.integers(0, 3000, rows),
            "city": rng.choice(np.array(["Oslo", "Rome", None]), rows, p=[0.6, 0.35, 0.05]),
            "age": rng.normal(40, 10, rows),
            "stars": rng.integers(0, 5, rows) / 10,
            "seen": seen,
            "at": pd.Timestamp("2020") + pd.to_timedelta(rng.integers(0, 10**7, rows), "s"),
            "wait": pd.to_timedelta(rng.integers(0, 600, rows), "s"),
        }
    )


def new_space():
    features = {
        "movie": make.integer_hashed(64),
        "title": make.string_categorical(min_frequency=3),
        "user": "integer_categorical",
        "city": "string_categorical",
        "age": "float_normalized",
        "stars": "float",
        "seen": make.string_hashed(16, "count"),
        "at": "datetime",
        "wait": make.datetime(4, ()),
    }
    return make(features, crosses=[("city", "movie")])


@pytest.fixture(scope="module")
def space():
    return adapted(new_space(), ratings(4000, 1000))


def drifted(report):
    return {name: row["drift_reason"] for name, row in report.items() if row["drifted"]}


def test_unchanged_data_raises_an_alarm_in_at_most_one_report_of_twenty():
    """The adapted sample is drawn anew too, as its luck is part of the chance."""
    population, space, alarms = ratings(40_000, 0), new_space(), []
    for seed in range(20):
        shuffled = population.sample(frac=1, random_state=seed)
        space.adapt(shuffled[: (300, 4000)[seed % 2]])
        for rows in (1, 50, 1000, 10_000):
            report = space.check(shuffled[-rows:])
            assert all(row["drifted"] is not None for row in report.values())
            alarms.append(bool(drifted(report)))
    assert np.mean(alarms) <= 1 / 20


@pytest.mark.parametrize(
    ("name", "change", "reason"),
    [
        ("movie", lambda x: x + 10_000, "new values"),
        ("movie", lambda x: x.where(x.index % 3 > 0, 17), "distribution"),
        ("title", lambda x: x + "!", "new values"),
        ("user", lambda x: x + 1500, "new values"),
        ("city", lambda x: x.where(x.index % 4 > 0), "missing values"),
        ("city", lambda x: x.replace({"Oslo": "Rome", "Rome": "Oslo"}), "distribution"),
        ("age", lambda x: x + 5, "distribution"),
        ("age", lambda x: x * np.nan, "missing values"),
        ("stars", lambda x: x.replace(0.4, 4), "new values"),
        ("seen", lambda x: x.map(lambda items: [item.upper() for item in items]), "new values"),
        ("at", lambda x: x - pd.Timedelta(days=3650), "new values"),
        ("wait", lambda x: x * 2, "new values"),
    ],
)
def test_a_change_is_found_in_its_own_feature(space, name, change, reason):
    new = ratings(300, 1)
    found = drifted(space.check(new.assign(**{name: change(new[name])})))
    crossed = {"city_X_movie": reason} if name in ("city", "movie") else {}
    assert found == {name: reason, **crossed}


def test_values_that_repeat_within_their_row_raise_no_alarm():
    def plays(rows, seed):
        rng = np.random.default_rng(seed)
        return {"songs": [[song] * rng.integers(4, 9) for song in rng.integers(0, 2000, rows)]}

    space = adapted(make({"songs": make.integer_hashed(16, "count")}), plays(3000, 0))
    report = space.check(plays(3000, 1))
    assert report["songs"]["new_unseen"] == pytest.approx(np.exp(-3000 / 2000), abs=0.03)
    assert not drifted(report)
    assert drifted(space.check({"songs": [[-song] * 6 for song in range(1, 300)]}))


def test_later_times_and_narrower_floats_are_no_drift(space):
    new = ratings(2000, 1).astype({"stars": "float32"})
    report = space.check(new.assign(at=pd.Timestamp("2031-05-05 12:00")))
    assert not drifted(report)
    assert (report["at"]["drift"], report["at"]["new_unseen"]) == (0, 0)


def test_a_hashed_feature_tells_the_share_of_new_values_after_saving(space, tmp_path):
    space.save(tmp_path / "space.keras")
    known = ratings(4000, 1000)
    new = known.assign(movie=known.movie.where(known.index % 4 > 0, known.index + 10**6))
    for one in (space, keras.saving.load_model(tmp_path / "space.keras")):
        assert one.check(known)["movie"]["new_unseen"] == 0
        row = one.check(new)["movie"]
        assert row["new_unseen"] == row["drift"] == pytest.approx(0.25, abs=0.005)
        assert min(row["new_unknown_examples"]) >= 10**6


def test_other_data_can_be_the_reference(space):
    def moved(seed):
        return ratings(500, seed).eval("age = age + 20")

    assert not drifted(space.check(moved(1), reference=moved(2)))
    assert list(drifted(space.check(ratings(500, 1), reference=moved(2)))) == ["age"]
    unadapted = make({"movie": make.integer_hashed(8)})
    assert unadapted.check(moved(1))["movie"]["drifted"] is None
    assert unadapted.check(moved(1), reference=moved(2))["movie"]["drifted"] is False


def test_profiles_without_a_sketch_still_give_verdicts(space):
    config = space.get_config()
    released = ("distinct", "is_exact", "edges", "collisions", "unknown", "missing", "shares")
    profiles = {
        name: {key: figures[key] for key in released if key in figures}
        for name, figures in json.loads(config["profiles"]).items()
    }
    old = make.from_config({**config, "profiles": json.dumps(profiles)})
    for rows in (50, 10_000):
        assert not drifted(old.check(ratings(rows, 1)))
    new = ratings(500, 1)
    report = old.check(new.assign(age=new.age + 5, city="Bern"))
    assert set(drifted(report)) == {"age", "city", "city_X_movie"}
    assert report["movie"]["new_unseen"] is None


def test_a_model_that_the_first_release_saved_can_be_checked():
    model = kprep.load_model(ROOT / "tests/saved/format_1/model.keras")
    report = model.check(saved_models.ROWS)
    assert not drifted(report)
    assert (report["city"]["drifted"], report["city"]["missing"]) == (False, 0.2)


def test_bad_rows_are_reported_and_the_others_counted():
    strict = make.string_categorical(num_oov_indices=0)
    space = adapted(make({"age": "float", "city": strict}), {"age": [1, 2], "city": ["a", "b"]})
    first = [{"age": 1, "city": "a"}, {"age": "old", "city": "a"}, {"age": None, "city": "c"}]
    second = [{"age": "old", "city": "b"}] * 150 + [{"age": 2, "city": "b"}] * 2
    report = space.check(iter([first, second]))
    found = [(bad["row"], bad["column"], bad["value"]) for bad in report.bad_rows]
    assert found[:3] == [(1, "age", "'old'"), (2, "city", "'c'"), (3, "age", "'old'")]
    assert (report["age"]["bad"], len(report["age"]["bad_rows"])) == (151, 100)
    assert (report["age"]["new_missing"], report["city"]["new_unknown"]) == (0.25, 0.25)
    assert "row 1, column 'age': 'old'" in str(report)
    assert space.check({"age": ["x"], "city": ["a"]})["age"]["bad"] == 1
    with pytest.raises(ValueError, match="no column 'city'"):
        space.check({"age": [1]})


def test_a_column_with_too_many_bad_values_is_refused_whole(monkeypatch):
    monkeypatch.setattr("kprep.data.bad_rows.MOST_BAD_VALUES", 5)
    with pytest.raises(ValueError, match="column 'age'.*over 5 different bad values"):
        make({"age": "float"}).check({"age": list("abcdefg")})


def test_a_report_is_plain_data(space):
    report = space.check(ratings(50, 1).assign(age=[np.inf, "x"] * 25, city="Tromsø"))
    assert json.loads(json.dumps(report.to_dict(), allow_nan=False)) == dict(report)
    assert pickle.loads(pickle.dumps(report)).bad_rows == report.bad_rows != []


def test_text_stays_text_under_mathjax():
    name = r"\(x\) \begin{a}$$`b`\end{a}"
    space = adapted(make({name: "string_categorical"}), {name: ["a"]})
    page = space.check({name: [r"\[y\]", {r"\(z\)": 1}]})._repr_html_()
    texts = re.split(r"<[^>]+>", page)
    assert all(len(text) == 1 for text in texts if set(text) & set("\\$`"))
    assert name in "".join(texts)
    assert r"\[y\]" in "".join(texts)


def test_from_data_warns_of_its_own_hashing_when_most_values_collide():
    ids = {"user_id": np.arange(6000).repeat(2)}
    with pytest.warns(UserWarning, match="6,000 values of column 'user_id'.* collide"):
        make.from_data(ids)
    make.from_data(ids, {"user_id": make.integer_hashed(8)})
    make.from_data({"user_id": np.arange(1500).repeat(2)})
