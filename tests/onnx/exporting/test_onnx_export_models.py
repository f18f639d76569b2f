"""Exported feature spaces and models, the files that hold them, and the helpers for graphs."""

import hashlib
import json
import sys

import jax.numpy as jnp
import keras
import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
import tensorflow as tf
import torch

import kprep
from kprep.onnx import export, external_tensor, value_infos
from kprep.onnx.exporting.ops import GraphOps

from helpers import arr, run_python

once = pytest.mark.only("torch")
FS = kprep.FeatureSpace
TABLE = pd.DataFrame(
    {
        "city": ["Oslo", "Rome", None, "Oslo"],
        "user": [2**40, 5, 7, -3],
        "age": [30.0, np.nan, 51.5, 18.0],
        "tags": [["a", "b"], [], ["b"], ["c", "a", "a"]],
        "note": ["Fine, thanks", "no", None, "fine day"],
        "when": pd.to_datetime(["2024-01-01", "2024-06-30", "2025-02-03", "1969-12-31"]),
    }
)
ROWS = {
    "city": ["Rome", "Bern"],
    "user": [2**40, 2**62],
    "age": [None, 44.0],
    "tags": [["b", "z"], ["a"]],
    "note": ["FINE day!", ""],
    "when": [1_700_000_000, -5],
}
FEEDS = {
    "city": np.array([["Rome"], ["Bern"]], object),
    "user": np.array([[2**40], [2**62]]),
    "age": np.array([[np.nan], [44.0]]),
    "tags": np.array([["b", "z"], ["a", ""]], object),
    "tags.missing": np.array([[False, False], [False, True]]),
    "note": np.array([["FINE day!"], [""]], object),
    "when": np.array([[1_700_000_000], [-5]]),
}
SERVER = """
import json, sys
import numpy as np
import onnxruntime

session = onnxruntime.InferenceSession(sys.argv[1])
dtypes = {"tensor(string)": object, "tensor(int64)": "i8", "tensor(double)": "f8"}
row = json.loads(sys.argv[2])
feeds = {x.name: np.array(row[x.name], dtypes.get(x.type, bool)) for x in session.get_inputs()}
print(json.dumps(session.run(None, feeds)[0].tolist()))
assert not {"tensorflow", "keras", "kprep", "torch", "jax"} & set(sys.modules)
"""


def fitted_space(**options):
    features = {
        "city": "string_categorical",
        "user": FS.integer_hashed(8),
        "age": "float_normalized",
        "tags": FS.string_hashed(6, "count"),
        "note": "text",
        "when": FS.datetime(2),
    }
    crosses = [("city", "user"), FS.cross(("city", "tags"), 5, "multi_hot")]
    space = FS(features, crosses=crosses, **options)
    space.adapt(TABLE, verbose=0)
    return space


def results(path, feeds):
    session = onnxruntime.InferenceSession(path)
    return dict(zip([x.name for x in session.get_outputs()], session.run(None, feeds), strict=True))


def test_feature_space_exports_from_any_backend(tmp_path):
    space, path = fitted_space(), tmp_path / "space.onnx"
    export(space, path, TABLE)
    assert [x.name for x in onnx.load(path).graph.input] == list(FEEDS)
    np.testing.assert_allclose(results(path, FEEDS)["output"], arr(space(ROWS)), rtol=1e-6)
    empty = results(path, {name: x[:0] for name, x in FEEDS.items()})["output"]
    assert empty.shape == (0, len(space.get_feature_names_out()))


@once
def test_sparse_dict_output_is_dense_and_named_for_the_features(tmp_path):
    space = fitted_space(output_mode="dict", sparse=True)
    export(space, tmp_path / "space.onnx")
    got, wanted = results(tmp_path / "space.onnx", FEEDS), space(ROWS)
    assert set(got) == {f"{name}.encoded" for name in wanted}
    for name, x in wanted.items():
        np.testing.assert_allclose(got[f"{name}.encoded"], arr(x), rtol=1e-6)


@pytest.mark.only("torch", "tensorflow")
def test_model_is_one_file_served_with_no_tensorflow_or_keras(tmp_path):
    space, path = fitted_space(), tmp_path / "model.onnx"
    hidden = keras.layers.Dense(700, "relu")(space.get_encoded_features())
    model = kprep.Model(
        space.get_inputs(), keras.layers.Dense(2)(keras.layers.Dropout(0.5)(hidden))
    )
    export(model, path, TABLE)
    assert list(tmp_path.iterdir()) == [path]
    request = json.dumps({name: x.tolist() for name, x in FEEDS.items()})
    got = json.loads(run_python("-c", SERVER, path, request, cwd=tmp_path))
    np.testing.assert_allclose(got, model.predict(ROWS, verbose=0), atol=1e-5)


@pytest.mark.only("torch", "tensorflow")
def test_model_with_lists_moves_and_several_outputs(tmp_path):
    tags = keras.Input((None,), dtype="string", name="tags")
    a, b = (keras.Input((1,), dtype="int64", name=name) for name in "ab")
    size = keras.Input((2,), name="size")
    ids = kprep.StringLookup(vocabulary=["a", "b"], mask_token="")(tags)
    pooled = keras.layers.GlobalAveragePooling1D()(
        keras.layers.Embedding(4, 3, mask_zero=True)(ids)
    )
    both = keras.layers.Flatten()(keras.layers.Concatenate()([a, b]))
    counts = kprep.Hashing(5, output_mode="count")(both)
    joined = keras.layers.Concatenate()([pooled, counts, size])
    outputs = {"score": keras.layers.Dense(1)(joined), "size": keras.layers.Dense(2)(joined)}
    model = kprep.Model([tags, a, b, size], outputs)
    export(model, tmp_path / "model.onnx")
    numbers = {"a": FEEDS["user"], "b": FEEDS["when"], "size": np.ones((2, 2), "float32")}
    lists = {name: FEEDS[name] for name in ("tags", "tags.missing")}
    got = results(tmp_path / "model.onnx", numbers | lists)
    wanted = model.predict({"tags": ROWS["tags"], **numbers}, verbose=0)
    np.testing.assert_allclose(got["score"], wanted["score"], atol=1e-5)
    np.testing.assert_allclose(got["size_"], wanted["size"], atol=1e-5)


@once
def test_an_empty_sequence_alone_gets_a_step_of_padding(tmp_path):
    text = keras.Input((1,), dtype="string", name="text")
    export(kprep.Model(text, kprep.TextVectorization(vocabulary=["a"])(text)), tmp_path / "m.onnx")
    for texts, want in (([[""]], [[0]]), ([[""], ["a a"]], [[0, 0], [2, 2]])):
        got = results(tmp_path / "m.onnx", {"text": np.array(texts, object)})
        assert got["output"].tolist() == want


@once
def test_nested_outputs_each_get_a_name(tmp_path):
    x = keras.Input((1,), name="x")
    a, b, c = (keras.layers.Rescaling(scale)(x) for scale in (2, 3, 4))
    export(kprep.Model(x, [[a, b], c]), tmp_path / "model.onnx")
    got = results(tmp_path / "model.onnx", {"x": np.ones((1, 1), "float32")})
    assert got == {"output_0.0": 2, "output_0.1": 3, "output_1": 4}


@pytest.mark.only("jax")
def test_model_names_the_converter_that_keras_lacks(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "jax2onnx", None)
    model = kprep.Sequential([kprep.Hashing(4, output_mode="count"), keras.layers.Dense(1)])
    with pytest.raises(ImportError, match="pip install jax2onnx"):
        export(model, tmp_path / "model.onnx", [[1, 2]])
    assert not list(tmp_path.iterdir())


@once
def test_encoding_after_a_keras_layer_is_refused_by_name(tmp_path):
    x = keras.Input((1,))
    model = kprep.Model(x, kprep.Discretization([0.0], name="late")(keras.layers.Dense(1)(x)))
    with pytest.raises(ValueError, match="Discretization 'late'"):
        export(model, tmp_path / "model.onnx")


@once
def test_stock_keras_hashing_is_refused_by_name(tmp_path):
    x = keras.Input((1,), dtype="int32")
    model = keras.Model(x, keras.layers.Hashing(3, name="stock")(x))
    with pytest.raises(ValueError, match="Hashing 'stock'.*kprep.Hashing"):
        export(model, tmp_path / "model.onnx")


@once
def test_refusal_names_the_feature(tmp_path):
    with pytest.raises(ValueError, match="Hashing .* in feature 'tags' of FeatureSpace"):
        export(fitted_space(), tmp_path / "space.onnx", standard_only=True)


@once
def test_wrong_graph_raises_and_leaves_earlier_files_alone(tmp_path, monkeypatch):
    path = tmp_path / "layer.onnx"
    export(kprep.IntegerLookup(vocabulary=np.arange(40_000)), path)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    # Wrong at one boundary alone, which the example does not hold.
    search, other = GraphOps.search, np.array([0.5, 2.0000005])
    monkeypatch.setattr(GraphOps, "search", lambda ops, _, x: search(ops, other, x))
    with pytest.raises(ValueError, match="'bins' was not exported, as its graph gives"):
        export(kprep.Discretization([0.5, 2.0], name="bins"), path, [7.0])
    with pytest.raises(ValueError, match="'bins' was not exported"):
        export(kprep.Discretization([0.5, 2.0], name="bins"), path)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


@once
def test_large_tables_go_to_external_data(tmp_path):
    path, tokens = tmp_path / "layer.onnx", np.arange(50_000) * 3 + 2**40
    export(kprep.IntegerLookup(vocabulary=tokens), path)
    assert path.stat().st_size < 2000
    (node,) = (n for n in onnx.load(path, load_external_data=False).graph.node if n.domain)
    keys = next(attribute.t for attribute in node.attribute if attribute.name == "keys_tensor")
    entries = {entry.key: entry.value for entry in keys.external_data}
    data = (tmp_path / entries["location"]).read_bytes()
    assert entries["checksum"] == hashlib.sha1(data).hexdigest()
    assert data[int(entries["offset"]) :][: int(entries["length"])] == tokens.tobytes()
    assert results(path, {"input": tokens[-1:, None]})["output"].tolist() == [[50_000]]


@once
def test_external_tensor_is_read_by_onnx(tmp_path):
    (tmp_path / "x.bin").write_bytes(np.arange(5, dtype="int64").tobytes())
    tensor = external_tensor("x", onnx.TensorProto.INT64, [1, 2], "x.bin", 8, 16)
    assert onnx.numpy_helper.to_array(tensor, str(tmp_path)).tolist() == [[1, 2]]
    full = external_tensor("x", 1, [], "x.bin", 0, 4, "ab", tmp_path)
    assert [entry.value for entry in full.external_data] == ["x.bin", "0", "4", "ab", str(tmp_path)]
    places = (["../x"], ["/x"], ["x", -1], ["x", 0, 4, b"ab"])
    for bad in ((8, [1], "x"), (1, [-1], "x"), *((1, [1], *place) for place in places)):
        with pytest.raises(ValueError, match="external_tensor 'x'"):
            external_tensor("x", *bad)


@once
def test_value_infos_types_each_kind_of_value():
    tensor = onnx.helper.make_tensor_value_info
    sequence, kinds = onnx.helper.make_tensor_sequence_value_info, onnx.TensorProto
    values = {
        "numpy": (np.zeros((2, 3), "int32"), tensor, kinds.INT32, [2, 3]),
        "scalar": (np.float32(1), tensor, kinds.FLOAT, []),
        "words": (np.array(["a"]), tensor, kinds.STRING, [1]),
        "tf": (tf.constant(["a"]), tensor, kinds.STRING, [1]),
        "jax": (jnp.ones(2, "bfloat16"), tensor, kinds.BFLOAT16, [2]),
        "torch": (torch.ones(4, dtype=torch.bool), tensor, kinds.BOOL, [4]),
        "bool": (True, tensor, kinds.BOOL, []),
        "int": (3, tensor, kinds.INT64, []),
        "float": (0.5, tensor, kinds.DOUBLE, []),
        "str": ("a", tensor, kinds.STRING, []),
        "list": ([np.ones((1, 2)), np.ones((3, 2))], sequence, kinds.DOUBLE, [None, 2]),
    }
    got = value_infos({"none": None} | {name: case[0] for name, case in values.items()})
    assert got == [make(name, *kind) for name, (_, make, *kind) in values.items()]


@once
@pytest.mark.parametrize(
    "value", [{}, [], [1, "a"], [1, [1]], 2**63, np.array([None]), tf.ragged.constant([[1], []])]
)
def test_value_infos_refuses_the_rest_by_name(value):
    with pytest.raises((TypeError, ValueError), match="'odd'"):
        value_infos([("odd", value)])
