import pickle

import grain
import keras
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset
import pytest
import tensorflow as tf
import torch

import kprep
from kprep import FeatureSpace
from kprep.model import feeds

from helpers import BACKEND, Batches, adapted, arr, in_tf_data, lists

WIDE = 2**32 + 5
# The other backends take long to compile, so only one test asks them to.
JIT = BACKEND == "jax"


def table_and_labels(rows=256):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "city": rng.choice(["Oslo", "Rome", None], rows),
            "user_id": rng.choice([5, WIDE], rows),
            "age": np.where(rng.random(rows) < 0.1, np.nan, rng.normal(40, 9, rows)),
            "tags": [["a", "b", "c"][: n % 4] for n in range(rows)],
        }
    )
    return table, table["user_id"] == WIDE


def build(table, jit=JIT, **options):
    keras.utils.set_random_seed(0)
    space = FeatureSpace.from_data(table, {"age": "float_normalized"}, **options)
    model = kprep.Model(
        space.get_inputs(), keras.layers.Dense(1, "sigmoid")(space.get_encoded_features())
    )
    model.compile(
        keras.optimizers.Adam(0.1), "binary_crossentropy", metrics=["accuracy"], jit_compile=jit
    )
    return model


def close(got, want):
    assert arr(got).shape == arr(want).shape
    np.testing.assert_allclose(arr(got), arr(want), atol=1e-5)


def test_a_raw_table_trains_with_jit_on(tmp_path, capsys):
    table, labels = table_and_labels()
    model = build(table, jit=True)
    checkpoint = keras.callbacks.ModelCheckpoint(tmp_path / "best.keras")
    history = model.fit(table, labels, 64, 6, 0, [checkpoint], validation_split=0.25)
    assert model.jit_compile is True
    assert history.history["val_accuracy"][-1] == 1
    model.summary()
    assert "FeatureSpace" in capsys.readouterr().out
    assert isinstance(keras.saving.load_model(tmp_path / "best.keras"), kprep.Model)


def test_every_way_to_predict_agrees():
    table, _ = table_and_labels(8)
    model = build(table)
    kernel, bias = model.layers[-1].get_weights()
    want = 1 / (1 + np.exp(-(arr(model.layers[-2](table)) @ kernel + bias)))
    preprocess, core = kprep.split(model)
    records = table.to_dict("records")
    for got in (
        model(table),
        model.predict_on_batch(table),
        model.predict(records, verbose=0),
        model.predict(pl.from_pandas(table), verbose=0),
        core.predict(pickle.loads(pickle.dumps(preprocess))(table), verbose=0),
    ):
        close(got, want)
    close(model.predict(records[3], verbose=0), want[3:4])
    assert not isinstance(core, kprep.Model)
    assert core.trainable_weights == model.trainable_weights


@pytest.mark.parametrize(
    ("in_chunks", "weighting"), [(False, "class_weight"), (True, "sample_weight")]
)
def test_fit_equals_keras_on_encoded_arrays(in_chunks, weighting, monkeypatch):
    if in_chunks:
        monkeypatch.setattr(feeds, "MOST_BYTES_AT_ONCE", 0)
        monkeypatch.setattr(feeds, "_CHUNK_BYTES", 5000)
    table, labels = table_and_labels()
    model = build(table)
    preprocess, core = kprep.split(build(table))
    core.compile(keras.optimizers.Adam(0.1), "binary_crossentropy", metrics=["accuracy"])
    options = {
        "batch_size": 48,
        "epochs": 2,
        "verbose": 0,
        "shuffle": False,
        "validation_split": 0.25,
    }
    options[weighting] = {0: 3.0} if weighting == "class_weight" else np.linspace(0, 1, 256)
    got = model.fit(table, labels, **options).history
    want = core.fit(arr(preprocess(table)), labels.to_numpy("float32"), **options).history
    assert got.keys() == want.keys()
    for name in want:
        close(got[name], want[name])


def test_chunks_are_shuffled_anew_each_epoch_with_their_labels(monkeypatch):
    monkeypatch.setattr(feeds, "MOST_BYTES_AT_ONCE", 0)
    preprocess, _ = kprep.split(keras.Sequential([keras.Input((1,)), kprep.Rescaling(2)]))
    dataset = feeds.Feed(preprocess, 30, shuffle=True).arguments(
        np.arange(100.0), np.arange(100.0)
    )["x"]
    orders = []
    for _ in range(2):
        batches = [(arr(x[feeds.ENCODED][0])[:, 0], arr(y)) for x, y in dataset]
        x, y = map(np.concatenate, zip(*batches, strict=True))
        assert (x == 2 * y).all()
        assert sorted(y) == list(range(100))
        orders.append(y.tolist())
    assert orders[0] != orders[1]


def test_every_loader():
    table, labels = table_and_labels(40)
    table = table.drop(columns="tags").fillna({"city": "?"})
    model = build(table)
    y = labels.to_numpy("float32")
    want = model.evaluate(table, y, verbose=0)
    columns = {name: table[name].to_numpy() for name in table}
    batches = [(table[at : at + 16], y[at : at + 16]) for at in (0, 16, 32)]
    rows = list(zip(table.to_dict("records"), y, strict=True))
    for make in (
        lambda: (tf.data.Dataset.from_tensor_slices((columns, y)).batch(16),),
        lambda: (Batches(batches),),
        lambda: (torch.utils.data.DataLoader(rows, batch_size=16),),
        lambda: (grain.MapDataset.source(rows).batch(16),),
        lambda: (iter(batches),),
        lambda: (pyarrow.dataset.dataset(pa.table({**columns, "late": y})), "late"),
        lambda: (table.assign(late=y), "late"),
    ):
        close(model.evaluate(*make(), batch_size=None, verbose=0), want)
    assert model.test_on_batch(table, labels) == pytest.approx(want, abs=1e-5)
    model.fit(
        Batches(batches), validation_data=Batches(batches), class_weight={1: 2}, epochs=2, verbose=0
    )
    assert int(model.optimizer.iterations.numpy()) == 6
    assert model.train_on_batch(table, labels)[0] < want[0]


def test_a_million_crossed_bins_train_sparse():
    table, labels = table_and_labels()
    model = build(table, crosses=[("user_id", "city", "tags")], crossing_dim=10**6, sparse=True)
    model.fit(table, labels, 128, 4, 0)
    assert model.evaluate(table, labels, 128, verbose=0)[1] == 1
    assert model.jit_compile is JIT
    close(model(table[:3]), model.predict(table[:3], verbose=0))


def test_training_resumes_from_a_file(tmp_path):
    table, labels = table_and_labels()
    model = build(table)
    model.fit(table, labels, 128, verbose=0)
    model.save(tmp_path / "model.keras")
    resumed = keras.saving.load_model(tmp_path / "model.keras")
    assert resumed.jit_compile is JIT
    for one in (model, resumed):
        one.fit(table, labels, 128, verbose=0, shuffle=False)
    close(resumed.predict(table, verbose=0), model.predict(table, verbose=0))


@pytest.mark.parametrize("start", ["input", "nothing", "space", "cross"])
def test_sequential(start, tmp_path):
    x, y = [["a", "b"], ["c"], [], ["a"]] * 8, [1, 0, 0, 1] * 8
    model = kprep.Sequential()
    if start == "input":
        model.add(keras.Input((None,), dtype="string"))
    if start == "space":
        x = pd.DataFrame({"tags": x})
        model.add(FeatureSpace.from_data(x))
    elif start == "cross":
        x = pd.DataFrame({"tags": x, "user": WIDE})
        model.add(kprep.HashedCrossing(64, "multi_hot"))
    else:
        model.add(kprep.Hashing(64))
        model.add(kprep.CategoryEncoding(64))
    model.add(keras.layers.Dense(1, "sigmoid"))
    model.compile(
        keras.optimizers.Adam(0.3), "binary_crossentropy", metrics=["accuracy"], jit_compile=JIT
    )
    assert model.fit(x, y, epochs=8, verbose=0).history["accuracy"][-1] == 1
    assert model.jit_compile is JIT
    model.summary(print_fn=lambda text: None)
    model.save(tmp_path / "model.keras")
    close(keras.saving.load_model(tmp_path / "model.keras")(x), model(x))


def test_split_with_shared_layers_nested_models_and_reshapes():
    lookup = kprep.IntegerLookup(vocabulary=[5, WIDE], output_mode="count")

    def tower():
        dense = keras.layers.Dense(
            1, kernel_initializer=keras.initializers.Constant([[0], [1], [10]]), name="d"
        )
        return keras.Sequential([keras.Input((2,), dtype="int64"), lookup, dense])

    a, b = keras.Input((2, 1), dtype="int64", name="a"), keras.Input((1,), dtype="int64", name="b")
    left = tower()(keras.layers.Reshape((2,))(a))
    right = tower()(keras.layers.Concatenate()([b, b]))
    bins = kprep.Discretization([15])(left + right)
    model = kprep.Model([a, b], {"sum": left + right, "bin": bins})
    data = [np.int64([[[5], [WIDE]], [[7], [5]]]), np.int64([WIDE, 5])]
    got = model.predict(data, verbose=0)
    assert (lists(got["sum"]), lists(got["bin"])) == ([[31], [3]], [[1], [0]])
    preprocess, core = kprep.split(model)
    encoded = in_tf_data(preprocess, tuple(data))
    assert lists(core(kprep.from_tf(encoded))["sum"]) == [[31], [3]]


def test_masked_lists_are_padded_for_an_embedding():
    def model_on(lookup):
        words = keras.Input((None,), dtype="string")
        return kprep.Model(words, keras.layers.Embedding(4, 2, mask_zero=True)(lookup(words)))

    model = model_on(kprep.StringLookup(vocabulary=["a"], mask_token=""))
    close(model([["a", "?"], ["a"]]), model.layers[-1].get_weights()[0][[[2, 1], [2, 0]], :])
    with pytest.raises(ValueError, match="unequal length"):
        model_on(kprep.StringLookup(vocabulary=["a"]))([["a", "?"], ["a"]])


def test_what_cannot_be_cut_is_refused_by_name():
    words, ids = keras.Input((2,), dtype="string"), keras.Input((2,), dtype="int64")
    cropped = keras.layers.RepeatVector(2, name="repeat")
    wide = kprep.IntegerLookup(vocabulary=[WIDE], name="wide")
    decode = kprep.StringLookup(vocabulary=["a"], invert=True, name="decode")
    for inputs, outputs, message in (
        (words, kprep.Hashing(3)(keras.ops.flip(words, 1)), "Flip"),
        (ids, wide(keras.ops.flip(ids, 1)), "IntegerLookup 'wide'.*after Flip"),
        (ids, decode(cropped(ids)), "'decode'.*'repeat'"),
        (ids, decode(ids), "'decode'"),
    ):
        with pytest.raises(ValueError, match=message):
            kprep.Model(inputs, outputs)
    with pytest.raises(ValueError, match="cannot see"):
        kprep.split(keras.Sequential([kprep.Hashing(3)]))


@pytest.mark.only("jax", "torch")
def test_wide_ids_never_reach_the_core_cut():
    ids = keras.Input((1,), dtype="int64")
    with pytest.raises(ValueError, match="JAX_ENABLE_X64"):
        kprep.Model(ids, keras.layers.Embedding(9, 1)(ids)).predict([WIDE], verbose=0)


def test_bad_data_is_refused():
    table, labels = table_and_labels(8)
    model = build(table)
    for arguments, message in (
        ((table.drop(columns="age"), labels), "no column 'age'"),
        ((table, labels[:3]), "3 rows, but x has 8"),
        ((table, ["yes"] * 8), "Encode them as numbers"),
        ((table, [None, *labels[1:]]), "missing value"),
        ((table, "late"), "no column 'late'"),
        ((iter([table]), labels), "beside a stream"),
    ):
        with pytest.raises((ValueError, TypeError), match=message):
            model.fit(*arguments, verbose=0)


def test_preprocess_runs_in_a_forked_worker():
    table, _ = table_and_labels(8)
    preprocess, _ = kprep.split(build(table))
    loader = torch.utils.data.DataLoader(
        table.to_dict("records"),
        8,
        collate_fn=preprocess,
        num_workers=1,
        multiprocessing_context="fork",
        timeout=120,
    )
    (batch,) = loader
    close(batch, preprocess(table))


@pytest.mark.only("tensorflow", "jax")
def test_export_takes_raw_input(tmp_path):
    table, _ = table_and_labels(8)
    model = build(table, crosses=[("city", "tags")])
    model.export(tmp_path / "served", verbose=False)
    raw = {
        name: kprep.to_tf(table[[name]].fillna({"city": "?"}).to_numpy())
        for name in ("city", "user_id", "age")
    }
    raw["tags"] = tf.ragged.constant(table["tags"].tolist())
    served = tf.saved_model.load(tmp_path / "served")
    close(served.serve(raw), model(table))


@pytest.mark.filterwarnings("ignore::UserWarning:keras")
def test_load_model_makes_a_keras_model_take_raw_data(tmp_path):
    data = {
        "city": np.array(["a", "b", "b"]),
        "x": np.array([0.1, 0.2, 0.7]),
        "n": np.float32([1, 2, 3]),
    }
    features = {"city": "string_categorical", "x": "float_discretized", "n": "float"}
    space = adapted(keras.utils.FeatureSpace(features, crosses=[("city", "x")]), data)
    dense = keras.layers.Dense(1)
    keras.Model(space.get_inputs(), dense(space.get_encoded_features())).save(
        tmp_path / "model.keras"
    )
    model = kprep.load_model(tmp_path / "model.keras")
    assert isinstance(model, kprep.Model)
    close(model.predict(pd.DataFrame(data), verbose=0), dense(space(data)))


def test_records_with_a_label_column():
    table, labels = table_and_labels(4)
    model, records = build(table), table.assign(late=labels).to_dict("records")
    want = model.evaluate(table, labels, verbose=0)
    close(model.evaluate(iter([records[:2], records[2:]]), "late", verbose=0), want)
    history = model.fit(records, "late", validation_data=records, verbose=0).history
    close(history["val_loss"], model.evaluate(table, labels, verbose=0)[:1])
