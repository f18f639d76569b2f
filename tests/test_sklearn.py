"""`TableEncoder`, against scikit-learn's own checks and `FeatureSpace.from_data`."""

import importlib
import pickle
import sys

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.utils import estimator_checks

import kprep
from kprep import FeatureSpace
from kprep.sklearn import TableEncoder

from helpers import arr

ROWS = 600
_rng = np.random.default_rng(0)
_shops = _rng.integers(0, 100, ROWS)
TABLE = pd.DataFrame(
    {
        "shop": [f"s{n}" for n in _shops],
        "price": np.where(_rng.random(ROWS) < 0.1, np.nan, _rng.normal(size=ROWS)),
        "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(_rng.integers(0, 90, ROWS), "D"),
        "city": _rng.choice(["Oslo", "Rome"], ROWS),
    },
    index=_rng.permutation(ROWS),
)
LABELS = np.where(_shops % 2, "yes", "no")
once = pytest.mark.once(on="jax")


@once
def test_it_passes_scikit_learns_checks():
    results = estimator_checks.check_estimator(TableEncoder(), on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 40


@once
@pytest.mark.filterwarnings("ignore:X (does not have valid|has) feature names")
@pytest.mark.parametrize(
    "name",
    [
        "check_dataframe_column_names_consistency",
        "check_get_feature_names_out_error",
        "check_transformer_get_feature_names_out",
        "check_transformer_get_feature_names_out_pandas",
        "check_set_output_transform",
        "check_set_output_transform_pandas",
        "check_set_output_transform_polars",
        "check_global_output_transform_pandas",
    ],
)
def test_it_passes_the_checks_of_names_and_containers(name):
    getattr(estimator_checks, name)("TableEncoder", TableEncoder())


@pytest.mark.parametrize("time", [None, "day"])
def test_it_gives_what_from_data_does_and_cross_fits_in_fit_transform(time):
    space = FeatureSpace.from_data(TABLE, crosses=[("shop", "city")], label=LABELS, time=time)
    encoder = TableEncoder(crosses=[("shop", "city")], time=time)
    trained_on, plain = encoder.fit_transform(TABLE, LABELS), encoder.transform(TABLE)
    assert type(plain) is np.ndarray and plain.dtype == np.float32 and plain.flags.writeable
    np.testing.assert_array_equal(plain, arr(space(TABLE)))
    np.testing.assert_array_equal(trained_on, arr(space.cross_fit(TABLE, LABELS)))
    assert (trained_on != plain).any()
    assert encoder.get_feature_names_out().tolist() == space.get_feature_names_out().tolist()
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(encoder)).transform(TABLE), plain)


@once
def test_a_pipeline_finds_true_signal_and_does_not_train_on_a_rows_own_label():
    pipeline = make_pipeline(TableEncoder(), LogisticRegression())
    assert cross_val_score(pipeline, TABLE, LABELS, cv=3).min() > 0.9

    ids, noise = pd.DataFrame({"id": np.arange(ROWS)}), _rng.integers(0, 2, ROWS)
    encoder = TableEncoder({"id": FeatureSpace.target_encoded()})
    assert abs(np.corrcoef(encoder.fit_transform(ids, noise)[:, 0], noise)[0, 1]) < 0.15
    np.testing.assert_array_equal(encoder.transform(ids)[:, 0], noise)


@once
def test_every_container_gives_the_same_matrix():
    table = TABLE.drop(columns="day")
    want = TableEncoder().fit_transform(table, LABELS)
    for other in (pl.from_pandas(table), pa.Table.from_pandas(table, preserve_index=False)):
        np.testing.assert_array_equal(TableEncoder().fit_transform(other, LABELS), want)
    names = TableEncoder().fit(table, LABELS).get_feature_names_out()
    for rows in (table.to_numpy(), table.to_numpy().tolist()):
        encoder = TableEncoder().set_output(transform="pandas")
        got = encoder.fit_transform(rows, LABELS.tolist())
        got.columns = encoder.get_feature_names_out(table.columns)
        np.testing.assert_array_equal(got[names], want)


def test_sparse_output_has_the_same_values():
    got = TableEncoder(sparse=True).fit_transform(TABLE, LABELS)
    assert got.format == "csr" and got.indices.dtype == np.int32
    np.testing.assert_array_equal(got.toarray(), TableEncoder().fit_transform(TABLE, LABELS))


@once
def test_set_output_keeps_the_index_and_no_label_gives_the_plain_choices():
    got = TableEncoder().set_output(transform="pandas").fit_transform(TABLE)
    assert got.index.equals(TABLE.index)
    np.testing.assert_array_equal(got, arr(FeatureSpace.from_data(TABLE)(TABLE)))


@once
def test_overrides_stay_as_they_were_given():
    overrides = {"city": FeatureSpace.string_categorical(), "shop": None}
    encoder = TableEncoder(overrides).fit(TABLE, LABELS)
    before = encoder.transform(TABLE)
    for other in (clone(encoder), TableEncoder(overrides)):
        other.fit(TABLE.assign(city="Bern"), LABELS)
    np.testing.assert_array_equal(encoder.transform(TABLE), before)
    assert not overrides["city"].preprocessor.learned_arrays()


@once
def test_mistakes_are_named_and_a_failed_fit_leaves_it_unfitted():
    encoder = TableEncoder().fit(TABLE, LABELS)
    with pytest.raises(ValueError, match="same order"):
        encoder.transform(TABLE[TABLE.columns[::-1]])
    with pytest.raises(TypeError, match="Take that column out of X"):
        encoder.fit(TABLE, "city")
    with pytest.raises(NotFittedError):
        encoder.transform(TABLE)
    with pytest.raises(TypeError, match="Make a DataFrame"):
        encoder.fit({"a": [1, 2]}, [0, 1])
    with pytest.raises(ValueError, match="beside 5 labels"):
        encoder.fit(TABLE, LABELS[:5])
    embedded = FeatureSpace.embedding(FeatureSpace.string_categorical(), 2)
    with pytest.raises(ValueError, match="only a Keras model can train"):
        TableEncoder({"city": embedded}).fit(TABLE, LABELS)


@once
def test_without_scikit_learn_it_names_the_extra(monkeypatch):
    assert "sklearn" not in kprep.__all__
    monkeypatch.delitem(sys.modules, "kprep.sklearn")
    monkeypatch.delattr(kprep, "sklearn")
    monkeypatch.setitem(sys.modules, "sklearn.base", None)
    for use in (lambda: kprep.sklearn, lambda: importlib.import_module("kprep.sklearn")):
        with pytest.raises(ImportError, match=r"kprep\[sklearn\]"):
            use()
