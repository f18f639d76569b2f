"""`check` and `inspect` on the encodings of numbers, dates and text, targets, and embeddings."""

import json

import keras
import numpy as np
import pandas as pd
import pytest

import kprep
from kprep import FeatureSpace as make

pytestmark = pytest.mark.once(on="torch")


def orders(rows, seed, start="2024-01-01"):
    rng = np.random.default_rng(seed)
    day, depot = rng.integers(0, 120, rows), rng.integers(0, 4, rows)
    is_bad = np.random.default_rng(1).random((120, 4)) < 0.5
    at = pd.Timestamp(start) + pd.to_timedelta(day, "D")
    return pd.DataFrame(
        {
            "at": at,
            "day": at.strftime("%d.%m.%Y"),
            "due": at + pd.to_timedelta(rng.integers(1, 9, rows), "D"),
            "depot": np.array(["north", "south", "east", "west"])[depot],
            "shop": [f"shop {n}" for n in rng.integers(0, 200, rows)],
            "item": rng.integers(0, 300, rows),
            "basket": [list(rng.integers(0, 300, size)) for size in rng.integers(0, 4, rows)],
            "size": rng.integers(0, 20, rows) / 4,
            "weight": rng.normal(size=rows),
            "late": is_bad[day, depot] ^ (rng.random(rows) < 0.1),
        }
    )


TABLE, NEW = orders(3000, 0), orders(500, 1)
LATER = orders(500, 2, "2026-09-01")


def drifted(report):
    return {name for name, row in report.items() if row["drifted"]}


@pytest.fixture(scope="module")
def space():
    since = kprep.DateDifference(since="2020-01-01")
    features = {
        "weight": make.float_piecewise(8),
        "robust": make.float_robust().reading("weight"),
        "size": make.count_encoded("float64"),
        "shop": make.target_encoded(),
        "spelling": make.string_ngrams(32).reading("shop"),
        "pair": make.target_encoded().reading("depot", "shop"),
        "at": make.datetime_cyclic(),
        "by_day": make.target_encoded(resolution=86_400).reading("at"),
        "age": make.float_normalized().after(kprep.DateParsing("%d.%m.%Y"), since).reading("day"),
        "wait": make.float_robust().after(kprep.DateDifference()).reading("due", "at"),
        "item": make.embedding(make.integer_categorical(), 2, "items"),
        "basket": make.embedding(make.integer_categorical(output_mode="multi_hot"), 2, "items"),
        "depot": make.embedding(make.string_hashed(16), 2),
    }
    space = make(features, required=["item"], optional=["shop", "basket"])
    space.adapt(TABLE, label="late")
    return space


def test_unchanged_and_later_data_are_no_drift(space):
    for table in (NEW, LATER, NEW[:20]):
        for report in (space.check(table), space.check(table, reference=TABLE)):
            assert {row["drifted"] for row in report.values()} == {False}
    assert space.check(LATER)["by_day"]["drift"] == 0


@pytest.mark.parametrize(
    ("column", "change", "names"),
    [
        ("weight", lambda x: x + 1, {"weight", "robust"}),
        ("size", lambda x: x + 0.125, {"size"}),
        ("shop", lambda x: x + "!", {"shop", "spelling", "pair"}),
        ("shop", lambda x: x.where(x.index % 3 > 0, "shop 7"), {"shop", "spelling", "pair"}),
        ("due", lambda x: x + pd.Timedelta(days=5), {"wait"}),
        ("day", lambda x: x.str.replace("2024", "2014"), {"age"}),
        ("item", lambda x: x + 200, {"item"}),
        ("basket", lambda x: x.map(lambda items: [-item for item in items]), {"basket"}),
        ("depot", lambda x: x.str.upper(), {"depot", "pair"}),
    ],
)
def test_a_change_is_found_in_the_features_that_read_it(space, column, change, names):
    assert drifted(space.check(NEW.assign(**{column: change(NEW[column])}))) == names


def test_a_report_outlives_saving_and_shows_values_as_they_came(space, tmp_path):
    space.save(tmp_path / "space.keras")
    new = NEW.assign(size=0.3, shop="elsewhere")
    report = keras.saving.load_model(tmp_path / "space.keras").check(new)
    assert json.loads(json.dumps(report.to_dict())) == space.check(new).to_dict()
    assert report["size"]["new_unknown_examples"] == [0.3]
    assert report["shop"]["new_unseen"] == report["shop"]["new_unknown"] == 1
    assert report["item"]["encoding"].endswith("embedded")


def test_a_model_of_them_is_checked_inspected_and_scored(space):
    model = kprep.Model(space.get_inputs(), keras.layers.Dense(1)(space.get_encoded_features()))
    changed = NEW.assign(item=NEW.item + 200)
    assert model.check(changed).to_dict() == space.check(changed).to_dict()
    first, second, third = TABLE[:3].to_dict("records")
    del first["shop"], third["item"]
    request = [first, second | {"shop": "shpo 1", "size": 0.3, "item": 999}, third]
    for subject in (space, model):
        assert [(x["row"], x["column"], x["problem"]) for x in subject.inspect(request)] == [
            (0, "shop", "missing"),
            (1, "item", "unknown"),
            (1, "shop", "unknown"),
            (1, "size", "unknown"),
            (2, "item", "bad"),
        ]
    scores = model.score(request)
    assert scores.ok.tolist() == [True, True, False]
    np.testing.assert_allclose(model.predict_on_batch(first), scores.predictions[:1], atol=1e-5)
    with pytest.raises(ValueError, match="row 2, column 'item'"):
        space(request)


def test_a_target_encoding_knows_a_typo_from_a_missing_value_and_names_a_bad_row():
    space = make({"shop": make.target_encoded()})
    with pytest.raises((ValueError, TypeError), match="row 1, column 'shop': 2.5"):
        space.adapt({"shop": [1, 2.5], "y": [0, 1]}, label="y")
    space.adapt(TABLE, label="late")
    findings = space.inspect({"shop": ["shop 1", "shpo 1", None]})
    assert [(x["problem"], x["value"]) for x in findings] == [
        ("unknown", "'shpo 1'"),
        ("missing", "None"),
    ]


def test_features_that_were_chosen_for_a_label():
    space = make.from_data(TABLE.drop(columns=["at", "due"]), label="late", required=["depot"])
    assert space.summary()["day_X_depot"]["encoding"].endswith("target")
    for table in (NEW, LATER):
        assert {row["drifted"] for row in space.check(table).values()} == {False}
    assert drifted(space.check(NEW.assign(weight=NEW.weight * 3))) == {"weight", "weight_scaled"}
    with pytest.raises(ValueError, match="'depot', is required"):
        space(NEW.assign(depot=None))
