"""PiecewiseLinearEncoding, RobustScaling and CountEncoding, against their definitions."""

import collections

import keras
import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf
from sklearn.preprocessing import RobustScaler

import kprep

from helpers import adapted, arr, in_graph, lists

RANDOM = np.random.default_rng(0)
TIED = np.concatenate([np.zeros(300), RANDOM.lognormal(size=701)])


def test_piecewise_edges_are_numpys_quantiles_with_ties_merged():
    layer = adapted(kprep.PiecewiseLinearEncoding(), [*TIED, None, np.inf])
    edges = np.unique(np.quantile(TIED, np.linspace(0, 1, 49)))
    assert len(edges) < 49
    np.testing.assert_allclose(layer.edges, edges)
    x = np.array([*TIED[::20], -1e300, 1e300, np.inf, -np.inf])
    wanted = np.clip((x[:, None] - edges[:-1]) / np.diff(edges), 0, 1)
    np.testing.assert_allclose(arr(layer(x)), wanted, atol=1e-6)


def test_piecewise_missing_constant_and_extreme_values_stay_in_range():
    flagged = kprep.PiecewiseLinearEncoding([0, 2], missing="flag")
    assert lists(flagged([1, None, np.nan])) == [[0.5, 0], [0, 1], [0, 1]]
    assert lists(kprep.PiecewiseLinearEncoding([-1e308, 1e308])([0.0, None])) == [[0.5], [0]]
    for constant in 0, -1, 7, 1.7e308:
        x = arr(adapted(kprep.PiecewiseLinearEncoding(), [constant] * 3)([constant, 5]))
        assert x.shape == (2, 1) and ((x >= 0) & (x <= 1)).all()


@pytest.mark.parametrize("edges", [[1], [1, 1], [2, 1], [0, np.inf], [0, None], [[0, 1]]])
def test_piecewise_refuses_bad_edges(edges):
    with pytest.raises(ValueError, match="each above the one before"):
        kprep.PiecewiseLinearEncoding(edges)


def test_piecewise_keeps_the_width_that_a_model_has():
    layer = adapted(kprep.PiecewiseLinearEncoding(num_bins=2), [0, 1, 2])
    traced = tf.function(layer).get_concrete_function(tf.TensorSpec([None]))
    layer.adapt([0, 10, 20])
    assert lists(traced(tf.constant([15.0]))) == [[1, 0.5]]
    with pytest.raises(ValueError, match="with 2 bins"):
        layer.adapt([0, 0, 0, 1])
    assert layer.edges == [0, 10, 20]


def test_piecewise_output_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(kprep.limits, "dense_bytes", 1000)
    with pytest.raises(ValueError, match="200 rows of 2 numbers"):
        kprep.PiecewiseLinearEncoding([0, 1, 2])(np.zeros(200))


def test_robust_scaling_squashes_scikit_learns_by_column():
    x = RANDOM.standard_cauchy((500, 3)) * [1, 100, 1e-3] + [0, 1e6, 5]
    x[::7, 1] = np.nan
    z = np.nan_to_num(RobustScaler().fit_transform(x))
    layer = adapted(kprep.RobustScaling(), iter([x[:10], x[10:]]))
    for given in x, pa.array(x.tolist()):
        np.testing.assert_allclose(arr(layer(given)), z / np.sqrt(1 + (z / 3) ** 2), atol=1e-6)
    with pytest.raises(ValueError, match="learned 3 features"):
        layer(x[:, :1])
    with pytest.raises(ValueError, match="2 features after rows of 3"):
        layer.adapt(iter([x, x[:, :2]]))


def test_robust_scaling_finds_a_tables_columns_by_name():
    table = pa.table({"a": [1, 2, 3], "b": [10, 30, 90]})
    layer = adapted(kprep.RobustScaling(), table)
    assert lists(layer(table.select(["b", "a"]))) == lists(layer(table))


def test_robust_scaling_is_unharmed_by_outliers_and_constants():
    layer = adapted(kprep.RobustScaling(), [7] * 5)
    assert lists(layer([7, 1e308, -np.inf, None])) == [0, 3, -3, 0]
    mostly_zero = adapted(kprep.RobustScaling(), [0] * 85 + [50] * 14 + [1e30])
    assert lists(mostly_zero([0, 50])) == pytest.approx([0, 3 / 10**0.5])
    with pytest.raises(ValueError, match="no finite number"):
        layer.adapt([np.inf])


@pytest.mark.parametrize("pool", [["a", "", "é", None], [2**53, 2**53 + 1, -5, None], [0.1, 3.0]])
def test_counts_are_those_of_a_counter(pool):
    values = [pool[n] for n in RANDOM.integers(len(pool), size=200)]
    counts = np.array([collections.Counter(values)[x] for x in pool])
    measures = {"count": counts, "share": counts / 200, "log": np.log1p(counts) / np.log(201)}
    for measure, wanted in measures.items():
        layer = adapted(kprep.CountEncoding(measure), iter([values[:50], values[50:]]))
        np.testing.assert_allclose(arr(layer(pool)), wanted, 1e-6)


def test_a_number_has_one_count_whatever_its_dtype():
    layer = adapted(kprep.CountEncoding(), iter([[3, 0], [3.0, 0.1, -0.0, np.inf, np.nan]]))
    assert lists(layer([3, 0, 4, -9])) == [2, 2, 0, 0]
    for dtype in "float32", "float64":
        x = np.array([3, 0.1, 0.2, np.inf, np.nan, -1], dtype)
        assert lists(layer(x)) == lists(in_graph(layer, x, jit=True)) == [2, 1, 0, 1, 1, 0]
    with pytest.raises(TypeError, match="strings"):
        layer(["3"])


def test_a_graph_follows_new_counts():
    layer = adapted(kprep.CountEncoding(), ["a"])
    traced = tf.function(layer).get_concrete_function(tf.TensorSpec([None], tf.string))
    layer.adapt(["b", "b", "c"])
    assert lists(traced(tf.constant(["a", "b", "c"]))) == [0, 2, 1]


@pytest.mark.parametrize(
    "kind", [kprep.PiecewiseLinearEncoding, kprep.RobustScaling, kprep.CountEncoding]
)
def test_a_layer_that_has_not_learned_says_so(kind):
    with pytest.raises(ValueError, match="Call adapt first"):
        kind()([1.0])


def test_one_column_has_every_encoding_in_a_model_that_trains(tmp_path):
    make = kprep.FeatureSpace
    table = {"x": [1.0, 2.5, None, 2.5], "job": ["cook", "Cook", None, "cook"]}
    features = {
        "x": make.float_piecewise(2),
        "x robust": make.float_robust().reading("x"),
        "x count": make.count_encoded("float64", "count").reading("x"),
        "job": make.string_ngrams(2),
        "job count": make.count_encoded().reading("job"),
    }
    space = adapted(make(features), table)
    names = ["job#0", "job#1", "job count", "x=1 to 2.5", "x=missing", "x count", "x robust"]
    assert space.get_feature_names_out().tolist() == names
    assert arr(space(table))[:, 3:6].tolist() == [[0, 0, 1], [1, 0, 2], [0, 1, 1], [1, 0, 2]]
    assert {(x["distinct"], x["missing"]) for x in space.summary().values()} == {(2, 0.25)}
    checked = space.check({"x": [None, 7.5], "job": ["vet", None]})
    assert {x["new_missing"] for x in checked.values()} == {0.5}
    kprep.onnx.export(space, tmp_path / "space.onnx", table, nullable=["job"])
    model = kprep.Model(space.get_inputs(), keras.layers.Dense(1)(space.get_encoded_features()))
    model.compile("sgd", "mse")
    losses = model.fit(table, np.arange(4.0), epochs=2, verbose=0).history["loss"]
    assert losses[1] < losses[0]
