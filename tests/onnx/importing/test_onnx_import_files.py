"""Constant nodes, and models that are damaged, too large or kept in several files."""

import hashlib
import os
import sys

import numpy as np
import onnx
import pytest
import tensorflow as tf
from onnx import TensorProto, helper
from onnx.numpy_helper import from_array

import kprep.onnx
from kprep.onnx import dependencies

from helpers import lists

pytestmark = pytest.mark.once

DATA = b"head" + np.float32([10, 20]).tobytes() + b"tail"


def constant_node(**attributes):
    return helper.make_node("Constant", [], ["c"], "fixed", **attributes)


def sparse(values, indices, shape=(2, 3)):
    return helper.make_sparse_tensor(
        from_array(np.float32(values), "c"), from_array(np.int64(indices)), shape
    )


def adding_c(*nodes, **initializers):
    ports = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in "xy"]
    nodes = [*nodes, helper.make_node("Add", ["x", "c"], ["y"])]
    graph = helper.make_graph(nodes, "graph", ports[:1], ports[1:], **initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)])


def parsed(text, opsets='"": 21'):
    return onnx.parser.parse_model(f"<opset_import: [{opsets}]> graph {text}")


@pytest.mark.parametrize(
    ("form", "value", "dtype", "want"),
    [
        ("value", from_array(np.uint8([[1], [2]])), tf.uint8, [[1], [2]]),
        ("value", TensorProto(data_type=8, string_data=[b"\xff\0"]), tf.string, b"\xff\0"),
        ("value_float", 0.5, tf.float32, 0.5),
        ("value_floats", [0.5, 2.0], tf.float32, [0.5, 2.0]),
        ("value_int", 2**62 + 1, tf.int64, 2**62 + 1),
        ("value_ints", [1, -(2**63)], tf.int64, [1, -(2**63)]),
        ("value_string", b"a\0", tf.string, b"a\0"),
        ("value_strings", ["é", ""], tf.string, ["é".encode(), b""]),
    ],
)
def test_constant_forms(form, value, dtype, want):
    node = constant_node(**{form: value})
    for opset in (None, 12):
        tensor = kprep.onnx.constant(node, opset)
        assert (tensor.dtype, np.asarray(tensor, dtype.as_numpy_dtype).tolist()) == (dtype, want)
    if form != "value":
        with pytest.raises(ValueError, match=f"'fixed'.*{form}, which needs opset 12"):
            kprep.onnx.constant(node, 11)


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_sparse_constants(indices):
    value = sparse([7, 8], indices)
    node = constant_node(sparse_value=value)
    tensor = kprep.onnx.constant(node, 11)
    assert isinstance(tensor, tf.SparseTensor)
    assert lists(tensor) == [[0, 7, 0], [0, 0, 8]]
    with pytest.raises(ValueError, match="needs opset 11"):
        kprep.onnx.constant(node, 10)
    for model in (adding_c(node), adding_c(sparse_initializer=[value])):
        assert lists(kprep.onnx.load(model)(1.0)) == [[1, 8, 1], [1, 1, 9]]


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (constant_node(), "given as nothing"),
        (constant_node(value_int=1, value_float=1.0), "exactly one"),
        (constant_node(value_int=1.5), "of kind FLOAT"),
        (constant_node(sparse_value=sparse([1], [6])), "index 6 is outside"),
        (constant_node(sparse_value=sparse([1], [[0, 3]])), r"index \[0, 3\] is outside"),
        (constant_node(sparse_value=sparse([1, 2], [4, 4])), "same index"),
        (constant_node(sparse_value=sparse([1, 2], [4])), "indices of shape"),
        (constant_node(value=TensorProto(data_type=1, dims=[3], float_data=[1])), "does not fill"),
        (constant_node(value=TensorProto(data_type=1, dims=[-1], float_data=[1])), "its shape"),
        (constant_node(value=TensorProto(data_type=1, dims=[2**40])), "past the limit"),
        (constant_node(value=TensorProto(data_type=24, raw_data=b"1")), "TensorFlow lacks"),
        (helper.make_node("Add", ["a", "b"], ["c"]), "Pass a standard Constant"),
    ],
)
def test_bad_constants(node, message):
    with pytest.raises((ValueError, TypeError), match=message):
        kprep.onnx.constant(node)


def external(dims=(2,), **entries):
    tensor = TensorProto(name="c", data_type=1, dims=dims, data_location=TensorProto.EXTERNAL)
    for key, value in {"location": "data.bin", "offset": 4, "length": 8, **entries}.items():
        if value is not None:
            tensor.external_data.add(key=key, value=str(value))
    return tensor


@pytest.fixture
def folder(tmp_path):
    inside = tmp_path / "model"
    inside.mkdir()
    for each in (tmp_path, inside):
        (each / "data.bin").write_bytes(DATA)
    (inside / "link.bin").symlink_to(tmp_path / "data.bin")
    (inside / "up").symlink_to(tmp_path)
    os.mkfifo(inside / "pipe")
    return inside


def load_from(folder, model):
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return kprep.onnx.load(folder / "model.onnx")


@pytest.mark.parametrize(
    "entries",
    [
        {"length": None},
        {"checksum": hashlib.sha1(DATA).hexdigest().upper()},
        {"checksum": hashlib.sha1(DATA[4:12]).hexdigest()},
    ],
)
def test_external_data_is_read_and_kept(folder, entries):
    layer = load_from(folder, adding_c(initializer=[external(**entries)]))
    (folder / "data.bin").unlink()
    assert lists(type(layer).from_config(layer.get_config())([1, 2])) == [11, 22]


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"location": "../data.bin"}, "outside the model's folder"),
        ({"location": "link.bin"}, "outside the model's folder"),
        ({"location": "up/data.bin"}, "outside the model's folder"),
        ({"location": "absent.bin"}, "no such regular file"),
        ({"location": "pipe"}, "no such regular file"),
        ({"location": None}, "location"),
        ({"offset": -4}, "offset"),
        ({"offset": 9}, "pass the end"),
        ({"length": 12}, "shape needs 8"),
        ({"checksum": hashlib.sha1(b"other").hexdigest()}, "checksum does not match"),
        ({"dims": [2**20, 2**20], "length": None}, "past the limit"),
    ],
)
def test_bad_external_data(folder, entries, message):
    tensor = external(**entries)
    for model in (adding_c(initializer=[tensor]), adding_c(constant_node(value=tensor))):
        with pytest.raises(ValueError, match=message):
            load_from(folder, model)


def test_only_the_caller_chooses_the_folder(folder, monkeypatch):
    monkeypatch.chdir(folder)
    tensor = external(basepath=folder)
    model, node = adding_c(initializer=[tensor]), constant_node(value=tensor)
    for call in (lambda: kprep.onnx.load(model), lambda: kprep.onnx.constant(node)):
        with pytest.raises(ValueError, match="pass base_dir"):
            call()
    assert lists(kprep.onnx.load(model, base_dir=folder)(0.0)) == [10, 20]
    assert lists(kprep.onnx.constant(node, base_dir=folder)) == [10, 20]
    assert model.graph.initializer[0] == node.attribute[0].t == tensor
    with pytest.raises(ValueError, match="absolute"):
        load_from(folder, adding_c(initializer=[external(location=folder / "data.bin")]))


def test_declared_sizes_are_limited_before_anything_is_read(folder, monkeypatch):
    with pytest.raises(ValueError, match=r"shape \[1099511627776\].*past the limit"):
        kprep.onnx.load(adding_c(sparse_initializer=[sparse([1], [0], [2**40])]))
    monkeypatch.setattr(kprep.limits, "dense_bytes", 1000)
    tensors = [external([200], location="absent.bin") for _ in range(2)]
    with pytest.raises(ValueError, match="sum of the model's tensors takes 1,600 bytes"):
        load_from(folder, adding_c(initializer=tensors))


def test_any_byte_but_zero_is_true():
    node = constant_node(value=TensorProto(data_type=9, dims=[2], raw_data=b"\2\0"))
    assert lists(tf.cast(kprep.onnx.constant(node), tf.int8)) == [1, 0]


def test_a_file_that_is_cut_short_is_refused(tmp_path):
    whole = adding_c(initializer=[from_array(np.float32([1, 2]), "c")]).SerializeToString()
    for size in range(len(whole)):
        (tmp_path / "cut.onnx").write_bytes(whole[:size])
        with pytest.raises(ValueError, match="cut.onnx' is damaged"):
            kprep.onnx.load(tmp_path / "cut.onnx")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("(float[N] x) => (float[N] y) { y = Add(x, later) later = Neg(x) }", "nothing before it"),
        ("(float[N] x) => (float[N] y) { y = Neg(x) y = Abs(x) }", "two values"),
        ("(float[N] x) => (float[N] y) { z = Neg(x) }", "nothing makes"),
        ("(float[N] x) => (int64[N] y) { y = Neg(x) }", "declares output 'y' as int64"),
    ],
)
def test_broken_graphs_are_refused(text, message):
    with pytest.raises((ValueError, TypeError), match=message):
        kprep.onnx.load(parsed(text))


def test_unsupported_operators_are_listed_together():
    model = parsed(
        """(float[N] x, bool c) => (float[N] y) {
            a = Softmax(x)  b = Softmax(a)  d = ai.onnx.ml.LinearRegressor(b)  e = mine.Add(d, d)
            y = If(c) <then_branch = t () => (float[N] r) { r = Erf(x) },
                       else_branch = f () => (float[N] s) { s = Neg(x) }>
        }""",
        '"": 21, "ai.onnx.ml": 1, "mine": 1',
    )
    with pytest.raises(ValueError, match="Erf, If, Softmax, ai.onnx.ml.LinearRegressor, mine.Add"):
        kprep.onnx.load(model)
    with pytest.raises(ValueError, match=r"Neg \(in opset 999\)"):
        kprep.onnx.load(parsed("(float x) => (float y) { y = Neg(x) }", '"": 999'))


def test_a_missing_package_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    for call in (lambda: kprep.onnx.load("model.onnx"), dependencies.require_onnxruntime):
        with pytest.raises(ImportError, match=r"kprep\[onnx\]"):
            call()
    assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
