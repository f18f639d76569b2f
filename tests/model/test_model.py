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
from kprep.model import batching, feeds
from kprep.model.padding import CoreShapes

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
    preprocess, core = kprep.split(keras.Sequential([keras.Input((1,)), kprep.Rescaling(2)]))
    dataset = feeds.Feeder(preprocess, CoreShapes(core), 30, shuffle=True).arguments(
        np.arange(100.0), np.arange(100.0)
    )["x"]
    orders = []
    for _ in range(2):
        elements = map(dataset.__getitem__, range(4)) if BACKEND == "jax" else dataset
        batches = [(arr(x[batching.ENCODED][0])[:, 0], arr(y)) for x, y in elements]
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


def summing(inputs):
    """A model whose prediction is the sum of its input."""
    dense = keras.layers.Dense(1, kernel_initializer="ones")
    model = kprep.Sequential([*inputs, kprep.Rescaling(1), dense])
    model.compile(keras.optimizers.SGD(0.0), "mae", jit_compile=JIT)
    return model


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame, pyarrow.dataset.dataset])
def test_a_label_column_is_no_part_of_a_table_read_as_one_matrix(make):
    table = {"a": [1.0, 2.0], "y": [5.0, 5.0], "b": [4.0, 3.0]}
    data = make(pa.table(table) if make is pyarrow.dataset.dataset else table)
    assert summing([]).evaluate(data, "y", verbose=0) == 0


def test_wide_integer_labels_are_not_wrapped():
    loss = summing([keras.Input((1,))]).evaluate([0.0], [2**40], verbose=0)
    assert loss == 2**40


def test_a_streams_later_labels_are_never_cut_to_its_first_dtype():
    class Unsized:
        def __iter__(self):
            return iter([([0.0], [1]), ([0.0], [1.5])])

    model = summing([keras.Input((1,))])
    if BACKEND == "torch":
        assert model.evaluate(Unsized(), verbose=0) == 1.25
    else:
        with pytest.raises(ValueError, match="first batch set the dtype"):
            model.evaluate(Unsized(), verbose=0)


def test_a_py_dataset_may_shuffle_its_arrays_in_place():
    x, y = np.arange(12.0)[:, None], np.arange(12, dtype="float32")

    class Reversing(Batches):
        def on_epoch_end(self):
            x[:], y[:] = x[::-1].copy(), y[::-1].copy()

    data = Reversing([(x[at : at + 2], y[at : at + 2]) for at in range(0, 12, 2)])
    history = summing([keras.Input((1,))]).fit(data, epochs=3, verbose=0).history
    assert history["loss"] == [0, 0, 0]


def test_a_stream_is_started_once_for_one_pass():
    starts = []

    class Counted:
        def __iter__(self):
            starts.append(1)
            return iter([np.ones((2, 1))] * 3)

    preprocess, core = kprep.split(summing([keras.Input((1,))]))
    assert sum(1 for _ in feeds.Feeder(preprocess, CoreShapes(core)).arguments(Counted())["x"]) == 3
    assert starts == [1]


@pytest.mark.once
@pytest.mark.parametrize("records", [[{"a": "x"}, {"a": "y"}], [{"a": "x"}, {"b": 1}, {"a": "y"}]])
def test_a_loaders_short_batch_of_records_is_not_a_labelled_pair(records):
    space = adapted(FeatureSpace({"a": "string_categorical"}), Batches([records]))
    assert space.preprocessors["a"].get_vocabulary(False) == ["y", "x"]


@pytest.mark.once
def test_a_flipped_sign_is_refused_in_a_graph():
    ids = keras.Input((1,), dtype="uint64")
    preprocess, _ = kprep.split(keras.Model(ids, keras.ops.cast(ids, "float32")))
    with pytest.raises(tf.errors.InvalidArgumentError, match="uint64 cannot hold"):
        in_tf_data(preprocess, np.int64([[-1]]))


def test_an_op_that_moves_values_between_rows_stays_in_the_core():
    ids = keras.Input((2,), dtype="int32")
    model = kprep.Model(ids, kprep.Rescaling(1)(keras.ops.expand_dims(ids, 0)))
    assert lists(model([[1, 2], [3, 4], [5, 6]])) == [[[1, 2], [3, 4], [5, 6]]]


@pytest.mark.once
def test_columns_may_be_named_like_the_keys_of_a_config(tmp_path):
    table = {"class_name": ["a", "b"], "config": [1.5, 2.5], "module": ["keras", "x"]}
    space = FeatureSpace.from_data(table)
    functional = kprep.Model(space.get_inputs(), space.get_encoded_features())
    for model in (functional, kprep.Sequential([space])):
        want = model(table)
        model.save(tmp_path / "model.keras")
        for load in (keras.saving.load_model, kprep.load_model):
            close(load(tmp_path / "model.keras")(table), want)


def test_a_pipeline_may_start_with_a_feature_space():
    layers = [FeatureSpace({"a": "float", "b": "float"}), kprep.Rescaling(2)]
    assert lists(kprep.Pipeline(layers)({"b": [1.0], "a": [3.0]})) == [[6, 2]]


def test_a_model_encodes_no_more_at_once_than_the_limit_allows(monkeypatch):
    monkeypatch.setattr(kprep.limits, "dense_bytes", 2 * 100 * 4)
    model = kprep.Sequential([keras.Input((1,), dtype="int64"), kprep.CategoryEncoding(100)])
    model.compile(jit_compile=JIT)
    assert model.predict(np.arange(9), batch_size=2, verbose=0).argmax(1).tolist() == [*range(9)]


@pytest.mark.only("jax")
def test_steps_per_epoch_carries_on_through_a_stream():
    batches = [(np.zeros((1, 1)), np.float32([n])) for n in range(4)]
    model = summing([keras.Input((1,))])
    for data in (Batches(batches), grain.MapDataset.source(batches).repeat()):
        options = {"steps_per_epoch": 2, "epochs": 3, "shuffle": False, "verbose": 0}
        assert model.fit(data, **options).history["loss"] == [0.5, 2.5, 0.5]
