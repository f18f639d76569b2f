"""Paths wherever a table is taken, read with the types that were learned."""

import keras
import numpy as np
import pandas as pd
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest

import kprep
from kprep import FeatureSpace

from helpers import arr, lists

once = pytest.mark.once(on="torch")
FRAME = pd.DataFrame(
    {
        "zip": ["00417", "90210", "10115", "00417"] * 5,
        "price": np.arange(20) / 4,
        "member": [True, False] * 10,
        "day": pd.date_range("2024-01-01", periods=20, freq="31h"),
        "sold": [0, 1, 1, 0] * 5,
    }
)


@pytest.fixture
def path(tmp_path):
    FRAME.to_csv(tmp_path / "sales.csv", index=False)
    return tmp_path / "sales.csv"


def linear(space):
    model = kprep.Model(space.get_inputs(), keras.layers.Dense(1)(space.get_encoded_features()))
    model.compile("sgd", "mse")
    return model


def space_of(table):
    return FeatureSpace.from_data(table, {"sold": None}, verbose=0)


def test_a_model_trains_on_a_path_as_on_the_table(path):
    space = space_of(str(path))
    np.testing.assert_array_equal(arr(space(FRAME)), arr(space_of(FRAME)(FRAME)))
    model = linear(space)
    options = {"batch_size": 10, "verbose": 0}
    history = model.fit(str(path), "sold", epochs=2, validation_data=[path, path], **options)
    want = model.evaluate(FRAME, "sold", **options)
    assert history.history["val_loss"][-1] == pytest.approx(want, rel=1e-5)
    assert model.evaluate(path.parent, "sold", **options) == pytest.approx(want, rel=1e-5)
    got = model.predict(f"{path.parent}/*.csv", **options)
    np.testing.assert_allclose(got, model.predict(FRAME, **options), rtol=1e-5)
    with pytest.raises(ValueError, match="validation_split"):
        model.fit(path, "sold", validation_split=0.5)


def test_a_new_file_is_read_with_the_learned_types(tmp_path):
    space, new = space_of(FRAME), tmp_path / "new.csv"
    model = linear(space)
    # By themselves these postcodes are numbers, these prices have no type, and junk is refused.
    new.write_text(
        'junk,ZIP ,Price,member,day\n1,90210,,TRUE,2024-01-02\n"1,5",10115,,false,2024-01-09\n'
    )
    rows = {
        "zip": ["90210", "10115"],
        "price": [None, None],
        "member": [True, False],
        "day": pd.to_datetime(["2024-01-02", "2024-01-09"]),
    }
    np.testing.assert_allclose(model.predict(new, verbose=0), model.predict(rows, verbose=0))
    new.write_text("zip,price,member,day\n90210,cheap,true,2024-01-02\n")
    for read in (space.check, model.predict):
        with pytest.raises(ValueError, match="'cheap' in row 1 of .*new.csv.*'price'.*learned"):
            read(new, verbose=0)


@once
def test_adapt_and_check_take_paths(path):
    space = FeatureSpace({"zip": "integer_categorical", "sold": "string_categorical"})
    space.adapt([path], verbose=0)
    assert space.preprocessors["zip"].get_vocabulary(False)[0] == 417
    assert sorted(space.preprocessors["sold"].get_vocabulary(False)) == ["0", "1"]
    assert str(space.check(str(path), verbose=0)) == str(
        space.check({"zip": FRAME["zip"].astype(int), "sold": FRAME["sold"].astype(str)}, verbose=0)
    )
    with pytest.raises(FileNotFoundError, match="absent"):
        space.adapt("absent")
    scale, lookup = kprep.Normalization(), kprep.StringLookup()
    FRAME[["price", "sold"]].to_csv(path)
    scale.adapt(str(path), verbose=0)
    assert arr(scale.mean).ravel().tolist() == [2.375, 0.5]
    lookup.adapt(kprep.read(path, columns="sold"), verbose=0)
    assert sorted(lookup.get_vocabulary(False)) == ["0", "1"]
    batch = next(iter(kprep.to_dataset(str(path), 2, columns=["sold"], dtype="string")))
    assert lists(batch["sold"]) == [b"0", b"1"]
    assert kprep.schema_specs(path, "price").dtype == "float64"


@once
def test_where_text_is_taken_a_string_stays_text(tmp_path):
    path = tmp_path / "words.csv"
    path.write_text("word\n007\n")
    lookup = kprep.StringLookup()
    lookup.adapt([str(path)], verbose=0)
    assert lookup.get_vocabulary(False) == [str(path)]
    with pytest.warns(UserWarning, match="as one text.*kprep.read"):
        lookup.adapt(str(path), verbose=0)
    assert lookup.get_vocabulary(False) == [str(path)]
    lookup.adapt(path, verbose=0)
    assert lookup.get_vocabulary(False) == ["007"]
    for first in (lookup, kprep.Hashing(1000)):
        model = kprep.Sequential([first])
        assert lists(model.predict(["a.csv"], verbose=0)) == lists(first([["a.csv"]]))
        assert lists(model.predict(path, verbose=0)) == lists(first([["007"]]))


def test_a_sequential_learns_its_input_from_a_file(tmp_path):
    path = tmp_path / "t.csv"
    path.write_text("code,y\n41,1\n42,0\n")
    lookup = kprep.StringLookup(vocabulary=["41", "42"], output_mode="one_hot")
    model = kprep.Sequential([lookup, keras.layers.Flatten(), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    model.fit(str(path), "y", verbose=0)
    want = model.evaluate(["41", "42"], [1, 0], verbose=0)
    assert model.evaluate(str(path), "y", verbose=0) == pytest.approx(want)


@once
def test_text_is_left_untidy_for_a_model_that_learned_it_so(tmp_path):
    path = tmp_path / "t.csv"
    path.write_text("n, job\n1, cook\n2, smith\n")
    frame = pd.read_csv(path)
    model = linear(FeatureSpace.from_data(frame, verbose=0))
    np.testing.assert_allclose(model.predict(path, verbose=0), model.predict(frame, verbose=0))


@once
def test_near_misses_of_what_was_learned_are_pointed_out(tmp_path):
    seen = {"kind": ["plain", "fancy", "Fancy"], "day": FRAME["day"][:3]}
    space, path = FeatureSpace.from_data(seen, verbose=0), tmp_path / "t.csv"
    path.write_text("kind,day\nfancy,2024-01-01\nFancy,2024-01-01\nnovel,2024-01-01\n")
    space.check(path, verbose=0)
    for row, message in [("PLAIN,2024-01-01", "'PLAIN'.*'plain'"), ("plain,45293", "serial dates")]:
        path.write_text(f"kind,day\n{row}\n")
        with pytest.warns(UserWarning, match=message):
            space.check(path, verbose=0)
    path.write_text("# Exported today\nkind,day\nplain,2024-01-01\n")
    with pytest.raises(ValueError, match="no column 'kind'.*skip_rows=1"):
        space.check(path, verbose=0)
    path.write_text("n,dropped\n1,plain\n2,PLAIN\n")
    assert FeatureSpace.from_data(path, {"dropped": None}, verbose=0).input_names == ["n"]


@once
def test_lists_written_into_a_csv_file_are_refused(tmp_path):
    pd.DataFrame({"tags": [["a", "b"], ["c"]]}).to_csv(tmp_path / "t.csv")
    space = FeatureSpace({"tags": FeatureSpace.string_categorical(output_mode="multi_hot")})
    with pytest.raises(ValueError, match="'tags'.*holds no lists"):
        space.adapt(tmp_path, verbose=0)


@once
@pytest.mark.parametrize("names", [[None], ["row"], [None, "row"]])
def test_an_index_that_pandas_saved_is_no_feature(tmp_path, names):
    index = pd.MultiIndex.from_arrays([[5, 1, 9]] * len(names), names=names)
    frame, path = pd.DataFrame({"size": [1.0, 2.0, 3.0]}, index), tmp_path / "t.parquet"
    frame.to_parquet(path)
    named = [name for name in names if name]
    for source in (path, ds.dataset(path), pq.read_table(path)):
        assert FeatureSpace.from_data(source, verbose=0).input_names == ["size"]
        assert list(kprep.to_dataset(source, 2).element_spec) == ["size", *named]
        overrides = dict.fromkeys(named, "integer_categorical")
        assert FeatureSpace.from_data(source, overrides, verbose=0).input_names == ["size", *named]
        for name in set(pq.read_schema(path).names) - {"size"}:
            assert lists(next(iter(kprep.to_dataset(source, 3, columns=name)))[name]) == [5, 1, 9]
            assert name in FeatureSpace.from_data(source, {name: "float"}, verbose=0).input_names
            assert FeatureSpace.from_data(source, {name: None}, verbose=0).input_names == ["size"]
