"""Embeddings in whole models: training, masks, files, several devices and exports."""

import pickle

import keras
import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
import tensorflow as tf

import kprep

from helpers import BACKEND, BACKENDS, ROOT, adapted, arr, run_python

make = kprep.FeatureSpace
TABLE = pd.DataFrame(
    {
        "user": [2**40, 7, 8, 2**40],
        "film": ["Up", "Heat", "Up", "Jaws"],
        "seen": [[], ["Up", "Jaws", "Up"], ["Alien", "Heat", "Jaws", "Up"], ["Heat"]],
        "tags": [["a", "b", "a"], [], ["c"], ["b"]],
        "items": [[0, 3, 3], [], [1], [2, 4]],
        "amounts": [[1.0, 0.5, 2.0], [], [3.0], [0.1, 0.2]],
    }
)
LABELS = np.array([[1.0], [0.0], [0.5], [-1.0]], "float32")


def new_space():
    features = {
        "user": make.embedding(make.integer_hashed(16), 4, hashes=2),
        "film": make.embedding(make.string_categorical(), 4, "films"),
        "seen": make.embedding(make.string_categorical(), table="films", history=3),
        "tags": make.embedding(make.string_categorical(output_mode="multi_hot"), 2),
    }
    return adapted(make(features, "dict", name="space"), TABLE)


def recommender():
    """It has every kind of embedding."""
    space, layers = new_space(), keras.layers
    x, inputs = space.get_encoded_features(), space.get_inputs()
    inputs["items"] = keras.Input((None,), dtype="int64", name="items")
    inputs["amounts"] = keras.Input((None,), name="amounts")
    basket = kprep.EmbeddingBag(5, 2, "sqrtn")(inputs["items"], inputs["amounts"])
    taste = layers.GlobalAveragePooling1D()(layers.MultiHeadAttention(1, 4)(x["seen"], x["seen"]))
    joined = layers.Concatenate()([x["user"], x["film"], x["tags"], taste, basket])
    model = kprep.Model(inputs, layers.Dense(1)(joined))
    model.compile(keras.optimizers.Adagrad(0.3), "mse")
    return model


def assert_close(got, want):
    np.testing.assert_allclose(arr(got), arr(want), rtol=1e-4, atol=1e-6)


@pytest.fixture(scope="module")
def trained():
    keras.utils.set_random_seed(0)
    model = recommender()
    before = [
        np.array(table.embeddings.numpy()) for table in model.get_layer("space").tables.values()
    ]
    losses = model.fit(TABLE, LABELS, epochs=15, verbose=0).history["loss"]
    return model, before, losses, model.predict(TABLE, verbose=0)


def test_every_table_trains_though_a_history_is_empty(trained):
    model, before, losses, predictions = trained
    assert np.isfinite(predictions).all()
    assert losses[-1] < losses[0] / 4
    for table, start in zip(model.get_layer("space").tables.values(), before, strict=True):
        assert not np.array_equal(arr(table.embeddings), start)
    # No row of the data has an unknown film, and padding trains none.
    films = model.get_layer("space").tables["films"]
    assert any(np.array_equal(arr(films.embeddings)[0], start[0]) for start in before)


def test_only_ids_and_weights_cross_to_the_core(trained):
    model, *_, predictions = trained
    preprocess, core = kprep.split(model)
    encoded = pickle.loads(pickle.dumps(preprocess))(TABLE)
    shapes = sorted(tuple(x.shape[1:]) for x in encoded.values())
    assert shapes == [(1,), (1, 2), (3,), (8,), (8,), (8,)]
    assert {id(x) for x in core.trainable_weights} == {id(x) for x in model.trainable_weights}
    assert_close(core(encoded), predictions)
    assert_close(model(TABLE[:1]), predictions[:1])


@pytest.mark.parametrize("compact", [False, True])
def test_a_core_with_tables_is_saved_and_pickled(trained, compact, tmp_path):
    model, *_, predictions = trained
    preprocess, core = kprep.split(model, compact=compact)
    core.save(tmp_path / "core.keras")
    for copy in (
        keras.saving.load_model(tmp_path / "core.keras"),
        pickle.loads(pickle.dumps(core)),
    ):
        assert len(copy.trainable_weights) == len(core.trainable_weights)
        assert_close(copy(preprocess(TABLE)), predictions)


# Keras's recurrent layers say so of any mask, and follow it all the same.
@pytest.mark.filterwarnings("ignore:Layer 'lstm.* was passed an input with a mask")
@pytest.mark.parametrize("head", ["mean", "lstm", "attention"])
def test_the_mask_hides_a_historys_padding(head, tmp_path):
    space, layers = new_space(), keras.layers
    layer = {
        "mean": layers.GlobalAveragePooling1D,
        "lstm": lambda: layers.LSTM(2),
        "attention": lambda: layers.MultiHeadAttention(1, 2),
    }[head]()

    def run(x):
        return layer(x[:, :1] * 0 + 1, x) if head == "attention" else layer(x)

    kprep.Model(space.get_inputs(), run(space.get_encoded_features()["seen"])).save(
        tmp_path / "model.keras"
    )
    got = keras.saving.load_model(tmp_path / "model.keras").predict(TABLE, verbose=0)
    assert_close(run(space(TABLE)["seen"]), got)
    one_step = arr(space(TABLE)["seen"])[[0, 3], :1]
    assert_close(got[[0, 3]], run(keras.ops.convert_to_tensor(one_step)))


@pytest.mark.parametrize("kind", ["kprep.Sequential", "keras.Model"])
def test_training_equals_that_of_a_dense_layer_on_one_hots(kind):
    data, start = {"shop": np.array([[3], [5], [3], [9]], "int32")}, np.arange(4.0)[:, None]
    space = adapted(make({"shop": make.embedding(make.integer_categorical(), 1)}), data)
    space.tables["shop"].set_weights([start])
    if kind == "keras.Model":
        inputs = {"shop": keras.Input((1,), dtype="int32", name="shop")}
        model = keras.Model(inputs, space(inputs))
    else:
        model = kprep.Sequential([space])
    model.compile(keras.optimizers.SGD(0.5), "mse")
    model.fit(data, LABELS, epochs=3, verbose=0)
    hot = np.eye(4)[[1, 3, 1, 2]]
    for _ in range(3):
        start = start - 0.5 * hot.T @ (hot @ start - LABELS) / 2
    assert_close(space.tables["shop"].embeddings, start)


def test_training_resumes_from_a_file_and_from_weights(trained, tmp_path):
    model, *_, predictions = trained
    model.save(tmp_path / "model.keras")
    model.save_weights(tmp_path / "model.weights.h5")
    loaded, fresh = keras.saving.load_model(tmp_path / "model.keras"), recommender()
    fresh.optimizer.build(fresh.trainable_variables)
    fresh.load_weights(tmp_path / "model.weights.h5")
    films = model.get_layer("space").get_embeddings("films")
    for other in (loaded, fresh):
        assert other.get_layer("space").get_embeddings("films").equals(films)
        assert_close(other(TABLE), predictions)
        other.train_on_batch(TABLE, LABELS)
    assert_close(loaded(TABLE), fresh(TABLE))


_ELSEWHERE = """
import sys, keras, numpy as np, pandas as pd, kprep
folder, table = sys.argv[1], pd.read_pickle(sys.argv[1] + "/table.pickle")
if keras.backend.backend() == "jax":
    assert len(keras.distribution.list_devices()) == 2
    keras.distribution.set_distribution(keras.distribution.DataParallel())
model = keras.saving.load_model(folder + "/model.keras")
before = model.predict(table, verbose=0)
model.fit(table, "label", shuffle=False, verbose=0)
np.save(folder + "/results.npy", [before, model.predict(table, verbose=0)])
"""


def test_a_model_trains_on_in_the_next_backend_which_for_jax_is_on_two_devices(trained, tmp_path):
    model, *_, predictions = trained
    model.save(tmp_path / "model.keras")
    TABLE.assign(label=LABELS[:, 0]).to_pickle(tmp_path / "table.pickle")
    backend = BACKENDS[(BACKENDS.index(BACKEND) + 1) % 3]
    devices = "--xla_force_host_platform_device_count=2"
    run_python("-c", _ELSEWHERE, tmp_path, backend=backend, cwd=ROOT, XLA_FLAGS=devices)
    before, after = np.load(tmp_path / "results.npy")
    here = keras.saving.load_model(tmp_path / "model.keras")
    here.train_on_batch(TABLE, LABELS)
    assert_close(before, predictions)
    np.testing.assert_allclose(after, arr(here(TABLE)), atol=1e-4)


@pytest.mark.only("tensorflow", "jax")
def test_saved_model_takes_raw_lists(trained, tmp_path):
    model, *_, predictions = trained
    model.export(tmp_path / "saved", verbose=False)
    feeds = {name: tf.constant(TABLE[[name]].to_numpy()) for name in ("user", "film")}
    feeds |= {name: tf.ragged.constant(TABLE[name].tolist()) for name in TABLE.columns[2:]}
    feeds["items"] = tf.cast(feeds["items"], "int64")
    served = tf.saved_model.load(tmp_path / "saved")
    assert_close(served.serve(feeds), predictions)


@pytest.mark.only("torch")
def test_saved_model_on_torch_names_the_way_to_one(trained, tmp_path):
    with pytest.raises(ValueError, match="load it on tensorflow or jax"):
        trained[0].export(tmp_path / "saved", verbose=False)


@pytest.mark.only("torch", "tensorflow")
def test_onnx_gathers_rows(trained, tmp_path):
    model, *_, predictions = trained
    kprep.onnx.export(model, tmp_path / "model.onnx", TABLE)
    feeds = {name: TABLE[[name]].to_numpy() for name in ("user", "film")}
    fillers = {"seen": ("", object), "tags": ("", object), "items": (0, "i8"), "amounts": (0, "f4")}
    for name, (filler, dtype) in fillers.items():
        feeds[name] = np.array([row + [filler] * (9 - len(row)) for row in TABLE[name]], dtype)
        feeds[f"{name}.missing"] = np.arange(9) >= TABLE[name].map(len).to_numpy()[:, None]
    (got,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, feeds)
    assert_close(got, predictions)
    graph = onnx.load(tmp_path / "model.onnx").graph
    films = arr(model.get_layer("space").tables["films"].embeddings)
    names = {
        x.name for x in graph.initializer if np.array_equal(onnx.numpy_helper.to_array(x), films)
    }
    readers = set()
    for node in graph.node:
        if names & set(node.input) and node.op_type == "Identity":
            # torch gives each read of a shared table its own name for it.
            names |= set(node.output)
        elif names & set(node.input):
            readers.add(node.op_type)
    assert readers and readers <= {"Gather", "GatherND"}


def test_a_space_of_embeddings_alone_knows_its_string_labels(tmp_path):
    table = TABLE[["film"]].assign(liked=["yes", "no", "yes", "no"])
    space = make({"film": make.embedding(make.string_categorical(), 2)})
    space.adapt(table, label="liked")
    model = kprep.Sequential([space, keras.layers.Dense(1, "sigmoid")])
    model.compile("sgd", "mse")
    table.to_csv(tmp_path / "views.csv", index=False)
    want = np.mean((arr(model(table))[:, 0] - [1, 0, 1, 0]) ** 2)
    for source in (table, tmp_path / "views.csv"):
        assert model.evaluate(source, "liked", verbose=0) == pytest.approx(want)


def test_one_hots_beside_embeddings_still_fuse():
    features = {
        "film": make.embedding(make.string_categorical(), 2),
        "user": make.integer_hashed(500),
    }
    space = adapted(make(features, crosses=[("film", "user")]), TABLE)
    model = kprep.Sequential([space, keras.layers.Dense(2)])
    preprocess, core = kprep.split(model, compact=True)
    assert max(x.shape[1] for x in preprocess(TABLE).values()) < 32
    assert_close(core(preprocess(TABLE)), model.layers[1](space(TABLE)))
