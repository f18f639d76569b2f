"""`TargetEncoding` and its feature, against scikit-learn and values worked out by hand."""

import pickle

import keras
import numpy as np
import onnxruntime
import pandas as pd
import pyarrow as pa
import pyarrow.dataset
import pytest
import tensorflow as tf
from sklearn.preprocessing import TargetEncoder

import kprep
from kprep import FeatureSpace, TargetEncoding
from kprep.stats.label_sums import folds_of

from helpers import arr, assert_same, compiled, in_graph, lists, native

ROWS = 400
_rng = np.random.default_rng(0)
SHOPS = _rng.geometric(0.1, ROWS)
CITIES = np.array([None if n == 3 else f"c{n}" for n in _rng.geometric(0.3, ROWS)], object)
LABELS = {
    "binary": _rng.integers(0, 2, ROWS),
    "bool": _rng.random(ROWS) < 0.2,
    "strings": _rng.choice(["no", "yes"], ROWS).astype(object),
    "multiclass": _rng.choice([3, 10, -1, 7], ROWS),
    "named": _rng.choice(["b", "é", "a"], ROWS).astype(object),
    "real": _rng.normal(1e6, 2, ROWS) + SHOPS,
}
TABLE = pd.DataFrame({"city": CITIES, "shop": SHOPS, "y": LABELS["strings"]})


def fitted(x, labels, *args, **options):
    layer = TargetEncoding(*args, **options)
    layer.adapt(x, labels=labels)
    return layer


def assert_close(got, want):
    assert arr(got).shape == np.shape(want)
    np.testing.assert_allclose(arr(got), want, rtol=2e-7, atol=1e-6)


def scikit_learn(x, labels, new, smooth="auto"):
    return TargetEncoder(smooth=smooth).fit(x[:, None], labels).transform(new[:, None])


@pytest.mark.parametrize("smooth", ["auto", 0, 7.5])
@pytest.mark.parametrize("kind", LABELS)
def test_values_equal_scikit_learns(kind, smooth):
    for x, unseen in ((SHOPS, 10**6), (CITIES, "new")):
        new = np.append(x, np.array([unseen], x.dtype))
        want = scikit_learn(x, LABELS[kind], new, smooth)
        assert_close(fitted(x, LABELS[kind], smooth)(new), want)


@pytest.mark.parametrize("kind", ["binary", "named", "real"])
def test_a_cross_is_the_encoding_of_each_combination(kind):
    columns = (CITIES, SHOPS, SHOPS % 2 == 0)
    new = (np.append(CITIES, "c1"), np.append(SHOPS, 1), np.append(columns[2], True))
    joined = [np.array(list(map(str, zip(*x, strict=True)))) for x in (columns, new)]
    want = scikit_learn(joined[0], LABELS[kind], joined[1])
    assert_close(fitted(columns, LABELS[kind])(new), want)


@pytest.mark.parametrize("kind", ["multiclass", "named", "real"])
def test_batches_give_what_all_rows_at_once_do(kind):
    labels, layer = LABELS[kind], TargetEncoding()
    layer.adapt((CITIES[at : at + 3], labels[at : at + 3]) for at in range(399, -1, -3))
    assert_close(layer(CITIES), arr(fitted(CITIES, labels)(CITIES)))


def test_a_tables_columns_are_found_by_name():
    table = pd.DataFrame({"a": SHOPS % 4, "b": SHOPS % 5, "y": LABELS["binary"]})
    want = arr(fitted((table["a"], table["b"]), table["y"])((table["a"], table["b"])))
    layer = TargetEncoding()
    layer.adapt(iter([table[:100], table[100:][["b", "y", "a"]]]), "y")
    layer = pickle.loads(pickle.dumps(layer))
    for given in (table, table[["b", "a"]], {"b": table["b"], "a": table["a"]}):
        assert_close(layer(given), want)
    assert_close(kprep.Sequential([layer])(table[["b", "a"]]), want)
    with pytest.raises(ValueError, match="learned from the columns"):
        layer(table[["b", "y"]])


def test_whole_labels_of_many_values_are_real_however_they_are_batched():
    labels, layer = np.arange(ROWS) % 50, TargetEncoding()
    layer.adapt(tf.data.Dataset.from_tensor_slices((SHOPS, labels)).batch(10))
    want = TargetEncoder(target_type="continuous").fit(SHOPS[:, None], labels)
    assert_close(layer(SHOPS), want.transform(SHOPS[:, None]))


def test_missing_is_a_value_and_rows_with_no_label_are_skipped():
    layer = fitted([1, None, None, 2, 2], [0.5, 4.0, 6.0, None, 1.5], 0)
    assert lists(layer([None, 2, 9])) == [[5], [1.5], [3]]
    assert lists(layer([None, None])) == [[5], [5]]
    assert lists(in_graph(layer, np.array([np.nan, 2.0]))) == [[5], [1.5]]
    assert lists(fitted(["a", None], [0, 1], 0)(["", "b"])) == [[1], [0.5]]
    assert lists(fitted([None, None], [0, 1])(["a", None])) == [[0.5], [0.5]]


def test_a_resolution_groups_numbers_and_times():
    assert lists(fitted([0.1, 0.4, 0.6], [0, 0, 1], 0, resolution=0.5)([0.2, 0.9])) == [[0], [1]]
    times = np.array(["1969-12-31T23", "1970-01-01T01", "1970-01-01T22"], "M8[ns]")
    layer = fitted(times, [0.5, 1.0, 2.0], 0, resolution=86_400)
    assert lists(layer(["1970-01-01T12:00", "1969-12-31"])) == [[1.5], [0.5]]
    assert lists(in_graph(layer, np.array([5, -5]))) == [[1.5], [0.5]]


def test_standardized_values_are_in_the_labels_deviations():
    labels = LABELS["real"]
    want = (scikit_learn(SHOPS, labels, SHOPS) - labels.mean()) / labels.std()
    assert_close(fitted(SHOPS, labels, standardize=True)(SHOPS), want)


@pytest.mark.parametrize("kind", ["binary", "named", "real"])
def test_cross_fitting_equals_scikit_learn_on_the_other_folds(kind):
    labels, folds = LABELS[kind], folds_of(ROWS, 5)
    got = arr(fitted(SHOPS, labels).cross_fit(SHOPS, labels))
    for fold in range(5):
        own = folds == fold
        assert_close(got[own], scikit_learn(SHOPS[~own], labels[~own], SHOPS[own]))


def test_with_times_a_row_sees_only_earlier_rows():
    x, labels, times = ["a", "a", "a", "a", "b"], [8.5, 1.5, 2.5, 5.0, 7.5], [3, 1, 2, 2, 4]
    got = fitted(x, labels, 0, time="day").cross_fit(x, labels, times)
    assert_close(got, [[3.0], [5.0], [1.5], [1.5], [4.375]])


def test_graphs_and_compiled_steps_agree_and_follow_a_later_adapt():
    columns = (SHOPS, SHOPS % 3)
    layer = fitted(columns, LABELS["named"])
    traced = tf.function(lambda a, b: layer((a, b)))
    assert_same(traced(*columns), layer(columns))
    assert_same(compiled(lambda a, b: layer((a, b)))(*map(native, columns)), layer(columns))
    layer.adapt((SHOPS + 1, SHOPS % 2), LABELS["named"][::-1])
    assert_same(traced(*columns), layer(columns))


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: TargetEncoding()(["a"]), "learned nothing yet"),
        (lambda: TargetEncoding().adapt(["a"]), "learns from labels, and got none"),
        (lambda: fitted(["a", "b"], [1]), "2 rows and 1 labels"),
        (lambda: fitted(["a"], [np.inf]), "infinite label"),
        (lambda: fitted(["a"], [None]), "only missing"),
        (lambda: fitted([1.5], [1]), "pass a resolution"),
        (lambda: fitted([[1, 2], [3, 4]], [0, 1]), "one value a row"),
        (lambda: fitted([1, 2], [[0, 1], [1, 0]]), "not one-hot"),
        (lambda: fitted([1, 2, 3], [1, 2, 3], target_type="binary"), "3 classes"),
        (lambda: fitted([1], [1])(["a"]), "got strings, but was adapted to numbers"),
        (lambda: fitted(([1], [2]), [1])(([1], [2], [3])), "3 columns, but was adapted to 2"),
        (lambda: fitted([1], [1], time="t").cross_fit([1], [1]), "time column 't'"),
        (lambda: TargetEncoding().adapt(iter([[1]]), [1]), "beside a stream"),
        (lambda: TargetEncoding(-1), "smooth=-1"),
        (lambda: TargetEncoding(num_folds=1), "num_folds=1"),
        (lambda: TargetEncoding(resolution=0), "resolution=0"),
    ],
)
def test_mistakes_are_named(use, message):
    with pytest.raises((ValueError, TypeError), match=f"TargetEncoding.*{message}"):
        use()


def test_a_model_keeps_its_width():
    layer = fitted(SHOPS, LABELS["binary"])
    before = layer(SHOPS)
    layer(keras.Input((1,), dtype="int32"))
    with pytest.raises(ValueError, match="gives a model 1 columns"):
        layer.adapt(SHOPS, LABELS["named"])
    assert_same(layer(SHOPS), before)


def new_space():
    both = FeatureSpace.target_encoded().reading("city", "shop")
    return FeatureSpace({"city": "target_encoded", "shop": "target_encoded", "both": both})


@pytest.fixture(scope="module")
def space():
    space = new_space()
    space.adapt(TABLE, label="y")
    return space


def test_a_space_learns_its_label_from_any_source(space):
    assert_close(arr(space(TABLE))[:, 2:], scikit_learn(SHOPS, LABELS["strings"], SHOPS))
    assert {name: x.dtype for name, x in space.get_inputs().items()} == {
        "city": "string",
        "shop": "int64",
    }
    sources = [
        (pyarrow.dataset.dataset(pa.table(TABLE)), "y"),
        (kprep.to_dataset(TABLE, 64, label="y"), None),
        (TABLE[["city", "shop"]], TABLE["y"]),
    ]
    for source, label in sources:
        other = new_space()
        other.adapt(source, label=label)
        assert other.classes == ["no", "yes"]
        assert_close(other(TABLE), arr(space(TABLE)))
    with pytest.raises(ValueError, match='label="y"'):
        new_space().adapt(TABLE)


def test_a_space_reports_on_target_encodings(space):
    assert space.get_feature_names_out().tolist() == ["both", "city", "shop"]
    report = space.check({"city": ["c1", "new", None, "c1"], "shop": [1, 1, 1, 999]})
    assert report["city"]["distinct"] == TABLE["city"].nunique()
    assert report["city"]["missing"] == pytest.approx(TABLE["city"].isna().mean())
    assert report["city"]["new_unknown"] == pytest.approx(1 / 3)
    assert report["both"]["new_unknown"] == pytest.approx(2 / 3)
    assert space.check(TABLE)["both"]["drift"] == pytest.approx(0)


def test_a_space_is_saved_whole(space, tmp_path):
    space.save(tmp_path / "space.keras")
    loaded = keras.saving.load_model(tmp_path / "space.keras")
    assert_same(loaded(TABLE), space(TABLE))
    assert_same(loaded.cross_fit(TABLE), space.cross_fit(TABLE))
    assert loaded.decode_predictions([0.7, 0.1]).tolist() == ["yes", "no"]
    assert loaded.get_inputs()["shop"].dtype == "int64"


def test_a_space_runs_in_tf_data(space):
    batch = next(iter(kprep.to_dataset(TABLE, ROWS).map(space)))
    assert_same(batch, space(TABLE))


@pytest.mark.once(on="torch")
def test_a_space_exports_to_standard_onnx(space, tmp_path):
    kprep.onnx.export(space, tmp_path / "space.onnx", standard_only=True)
    feeds = {"city": np.array([["c1"], [""], ["new"]], object), "shop": np.array([[1], [2], [-5]])}
    (got,) = onnxruntime.InferenceSession(tmp_path / "space.onnx").run(None, feeds)
    assert_same(got, space({"city": ["c1", None, "new"], "shop": [1, 2, -5]}))
