"""Layers that users write on the protocol export with no code for ONNX."""

import numpy as np
import onnxruntime
import pytest

import kprep
from kprep.onnx import export
from kprep.protocol import Adaptable, EncodingLayer, NumberLayer, Reads
from kprep.stats import Quantiles

pytestmark = pytest.mark.only("torch")


class Tens(EncodingLayer):
    reads = Reads("integers")
    num_ids = 3

    def rule(self, ops, values):
        return values // 10 % 3


class Ramps(Adaptable, NumberLayer):
    """How far a number is through each of the two gaps between three learned edges."""

    width = 2

    def new_state(self):
        return Quantiles()

    def learn(self, state):
        return {"edges": state.boundaries(4)}

    def rule(self, ops, values, edges):
        shares = (values[..., None] - edges[:-1]) / (edges[1:] - edges[:-1])
        return ops.minimum(ops.maximum(shares, 0.0), 1.0)


def served(layer, tmp_path, feeds, example=None, **options):
    export(layer, tmp_path / "layer.onnx", example, **options)
    return onnxruntime.InferenceSession(tmp_path / "layer.onnx").run(None, feeds)[0]


def ramps():
    layer = Ramps()
    layer.adapt([0, 2, 4, 10])
    return layer


def test_layer_of_ids_exports(tmp_path):
    got = served(Tens("count"), tmp_path, {"input": [[4, -3, 27, 31]]})
    assert got.tolist() == [[2, 0, 2]]
    feeds = {"input": [[14], [14]], "input.missing": [[False], [True]]}
    assert served(Tens(), tmp_path, feeds, nullable=["input"]).tolist() == [[1], [-1]]


def test_layer_of_numbers_exports_with_what_it_learned(tmp_path):
    got = served(ramps(), tmp_path, {"input": [[2.0], [4.0], [99.0], [np.nan]]})
    np.testing.assert_array_equal(got, [[0.5, 0], [1, 0.25], [1, 1], [np.nan, np.nan]])


def test_own_layers_export_inside_a_feature_space(tmp_path):
    feature = kprep.FeatureSpace.feature
    space = kprep.FeatureSpace(
        {"a": feature("int64", Tens(), "multi_hot"), "b": feature("float64", Ramps(), "float")}
    )
    space.adapt({"a": [[1], [], [2], [3]], "b": [0, 2, 4, 10]})
    feeds = {"a": [[10, 20]], "a.missing": [[False, True]], "b": [[4.0]]}
    assert served(space, tmp_path, feeds).tolist() == [[0, 1, 0, 1, 0.25]]


def test_id_that_a_rule_should_not_give_fails_the_run(tmp_path):
    class Unbounded(Tens):
        def rule(self, ops, values):
            return values

    with pytest.raises(Exception, match="rule of Unbounded 'it' gave id"):
        served(Unbounded(name="it"), tmp_path, {"input": [[3]]})


@pytest.mark.parametrize(
    "rule", [lambda x: np.clip(x, 0, 2), lambda x: x.astype(int), lambda x: x if x > 0 else -x]
)
def test_rule_that_needs_numpy_is_refused_by_name(rule, tmp_path):
    class Eager(Tens):
        def rule(self, ops, values):
            return rule(values)

    with pytest.raises(ValueError, match="Eager 'it' in Pipeline .* cannot be exported"):
        export(kprep.Pipeline([Eager(name="it")]), tmp_path / "layer.onnx")


def test_exporters_size_limits_do_not_bound_a_served_batch(tmp_path, monkeypatch):
    monkeypatch.setattr(kprep.limits, "dense_bytes", 2**12)
    got = served(Tens("one_hot"), tmp_path, {"input": np.zeros((2**12, 1), np.int64)})
    assert got.sum(0).tolist() == [2**12, 0, 0]
