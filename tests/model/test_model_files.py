"""Saving, loading and exporting a model."""

import contextlib
import json
import resource

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import kprep
from kprep import FeatureSpace

from helpers import arr

TABLE = pd.DataFrame({"city": ["a", "b"], "age": [1.0, 2.0], "tags": [["x"], ["x", "y"]]})


def linear(space, kind=kprep.Model):
    return kind(space.get_inputs(), keras.layers.Dense(1)(space.get_encoded_features()))


def embedded(tokens, outputs=1):
    lookup = kprep.StringLookup(vocabulary=[*tokens], name="films")
    layers = [keras.layers.Embedding(len(tokens) + 1, 2), keras.layers.Dense(outputs)]
    return kprep.Sequential([keras.Input((), dtype="string"), lookup, *layers])


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@contextlib.contextmanager
def full_disk():
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.once
@pytest.mark.parametrize(
    "write",
    [
        pytest.param(lambda model, at: model.save(at / "m.keras"), id="keras"),
        pytest.param(lambda model, at: model.save(at / "m", zipped=False), id="folder"),
        pytest.param(lambda model, at: model.export(at / "m", verbose=False), id="export"),
        pytest.param(lambda model, at: model.layers[-2].save(at / "s.keras"), id="space"),
        pytest.param(lambda model, at: kprep.onnx.export(model.layers[-2], at / "m"), id="onnx"),
    ],
)
def test_a_full_disk_leaves_the_old_files(write, tmp_path):
    model = linear(FeatureSpace.from_data(TABLE))
    write(model, tmp_path)
    before = contents(tmp_path)
    with full_disk(), pytest.raises((OSError, tf.errors.OpError)):
        write(model, tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.once
@pytest.mark.parametrize(("name", "shard"), [("m.weights.h5", None), ("m.weights.json", 3e-8)])
def test_an_interrupt_leaves_the_old_weights(name, shard, tmp_path, monkeypatch):
    def interrupt(store):
        raise KeyboardInterrupt

    saved, other = embedded("ab"), embedded("cd")
    saved.save_weights(tmp_path / name, max_shard_size=shard)
    before = contents(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(other.layers[-1], "save_own_variables", interrupt)
        other.save_weights(tmp_path / name, max_shard_size=shard)
    assert contents(tmp_path) == before
    other.load_weights(tmp_path / name)
    assert (arr(other(["a", "b"])) == arr(saved(["a", "b"]))).all()


@pytest.mark.once
@pytest.mark.parametrize("answer", ["y", "n"])
def test_overwrite_false_asks_first(answer, tmp_path, monkeypatch):
    (tmp_path / "m.keras").write_text("old")
    monkeypatch.setattr("builtins.input", lambda _: answer)
    embedded("a").save(tmp_path / "m.keras", overwrite=False)
    assert ((tmp_path / "m.keras").read_bytes() == b"old") == (answer == "n")


def test_weights_that_do_not_fit_change_nothing(tmp_path):
    embedded("ba", outputs=2).save_weights(tmp_path / "m.weights.h5")
    model = embedded("ab")
    want = arr(model(["a", "b"]))
    with pytest.raises(ValueError, match="could not be loaded"):
        model.load_weights(tmp_path / "m.weights.h5")
    with pytest.raises(ValueError, match="not compatible"):
        model.set_weights(embedded("ba", outputs=2).get_weights())
    assert model.layers[0].get_vocabulary(False) == ["a", "b"]
    assert (arr(model(["a", "b"])) == want).all()


@pytest.mark.once
@pytest.mark.filterwarnings("ignore:A total of")
def test_skip_mismatch_says_when_it_replaces_a_vocabulary(tmp_path):
    path = tmp_path / "m.weights.h5"
    embedded("ab").save_weights(path)
    with pytest.warns(UserWarning, match=r"'films' \(from 4 ids to 3\)"):
        embedded("cab").load_weights(path, skip_mismatch=True)
    embedded("ab", outputs=2).load_weights(path, skip_mismatch=True)
    kept = embedded("cab")
    kept.load_weights(path, skip_mismatch=True, objects_to_skip=[kept.layers[0]])
    assert kept.layers[0].get_vocabulary(False) == [*"cab"]


@pytest.mark.parametrize("kind", [kprep.Model, kprep.Sequential])
def test_an_h5_file_comes_back_taking_raw_data(kind, tmp_path):
    if kind is kprep.Model:
        model, x = linear(FeatureSpace.from_data(TABLE)), TABLE
    else:
        model, x = embedded("ab"), ["b", "a"]
    model.save(tmp_path / "ours.h5")
    with pytest.warns(UserWarning, match="plain Keras model"):
        keras.saving.save_model(model, tmp_path / "theirs.h5")
    for loaded in (
        keras.saving.load_model(tmp_path / "ours.h5"),
        kprep.load_model(tmp_path / "ours.h5"),
        kprep.load_model(tmp_path / "theirs.h5"),
    ):
        assert type(loaded) is kind
        assert (arr(loaded(x)) == arr(model(x))).all()


@pytest.mark.once
def test_inputs_and_outputs_may_be_named_class_name_and_config(tmp_path):
    table, path = {"class_name": [1.0], "config": [2.0]}, tmp_path / "m.keras"
    plain = linear(FeatureSpace(dict.fromkeys(table, "float")), keras.Model)
    plain.save(path)
    want = plain({name: np.array([values]) for name, values in table.items()})
    np.testing.assert_allclose(arr(kprep.load_model(path)(table)), arr(want), 1e-6)

    space = FeatureSpace(dict.fromkeys(table, "float"), output_mode="dict")
    model = kprep.Model(space.get_inputs(), space.get_encoded_features())
    model.compile("sgd", {"class_name": "mse", "config": keras.losses.MeanAbsoluteError()})
    model.save(path)
    labels = {"class_name": [4.0], "config": [4.0]}
    assert keras.saving.load_model(path).evaluate(table, labels, verbose=0)[0] == 9 + 2


def test_a_clone_takes_raw_data():
    model = linear(FeatureSpace.from_data(TABLE))
    clone = keras.models.clone_model(model)
    clone.set_weights(model.get_weights())
    assert type(clone) is kprep.Model
    assert (arr(clone(TABLE)) == arr(model(TABLE))).all()


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_clone_of_a_sequential_takes_raw_data(is_compiled):
    model = kprep.Sequential([keras.Input((), dtype="string"), *embedded("ab").layers])
    if is_compiled:
        model.compile("sgd", "mse")
    clone = keras.models.clone_model(model)
    assert (type(clone), clone.compiled) == (kprep.Sequential, is_compiled)
    if is_compiled:
        assert clone.fit(["a", "b"], [0.0, 1.0], verbose=0).history["loss"][0] > 0
    clone.set_weights(model.get_weights())
    assert (arr(clone(["b", None])) == arr(model(["b", None]))).all()


@pytest.mark.only("torch")
@pytest.mark.parametrize(("saved_on", "is_on"), [("torch", True), ("jax", False), (None, False)])
def test_torch_compiles_a_loaded_model_only_if_asked_to_on_torch(saved_on, is_on, tmp_path):
    model, path = embedded("a"), tmp_path / "m" / "config.json"
    model.compile("sgd", "mse", jit_compile=True)
    model.save(path.parent, zipped=False)
    config = json.loads(path.read_text())
    assert config["config"].pop("kprep_saved_on") == "torch"
    config["config"] |= {"kprep_saved_on": saved_on} if saved_on else {}
    path.write_text(json.dumps(config))
    assert keras.saving.load_model(path.parent).jit_compile is is_on


@pytest.mark.only("tensorflow", "jax")
def test_a_signature_names_every_column(tmp_path):
    keys = {
        "unit price": "unit_price_2",
        "unit_price": "unit_price",
        "class": "class_",
        "self": "self_",
        "Age": "age",
        "a-b": "a-b",
        "_x": "input_x",
        "年": "input_",
    }
    table = {name: [float(n), -1.0] for n, name in enumerate(keys)}
    space = FeatureSpace(
        {**dict.fromkeys(keys, "float"), "my tags": FeatureSpace.string_hashed(4, "multi_hot")}
    )
    inputs = {**space.get_inputs(), "left over": keras.Input((1,), name="left over")}
    joined = keras.layers.Concatenate()([space.get_encoded_features(), inputs["left over"]])
    model = kprep.Model(inputs, {"my score": keras.layers.Dense(1)(joined)})
    table |= {"left over": [5.0, 6.0]}
    want = arr(model({**table, "my tags": [["x", "y"], []]})["my score"])
    model.export(tmp_path, verbose=False)

    served, tags = tf.saved_model.load(tmp_path), tf.ragged.constant([["x", "y"], []])
    raw = {name: tf.constant(np.array(v, inputs[name].dtype)[:, None]) for name, v in table.items()}
    np.testing.assert_allclose(served.serve({**raw, "my tags": tags})["my score"], want, 1e-5)
    flat = {keys.get(name, "left_over"): tensor for name, tensor in raw.items()}
    flat |= {"my_tags_values": tags.values, "my_tags_row_splits": tags.row_splits}
    np.testing.assert_allclose(served.signatures["serving_default"](**flat)["my score"], want, 1e-5)


@pytest.mark.only("tensorflow", "jax")
def test_export_keeps_the_names_of_a_given_signature(tmp_path):
    model = embedded("ab")
    signature = [tf.TensorSpec([None], tf.string, "film")]
    model.export(tmp_path, verbose=False, input_signature=signature)
    got = tf.saved_model.load(tmp_path).signatures["serve"](film=tf.constant(["b"]))["output_0"]
    np.testing.assert_allclose(got, arr(model(["b"])), 1e-5)
