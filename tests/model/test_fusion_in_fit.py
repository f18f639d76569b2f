"""A fused model with the rest of `fit`. The oracle is a twin in which nothing is fused."""

import json
import threading
import weakref

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from keras import layers

import kprep
from kprep import FeatureSpace
from kprep.model import feeds, fusion, in_place_steps, xla_steps

from helpers import adapted, arr, run_python

ROWS = 32


@pytest.fixture
def quickened(monkeypatch):
    """Gives tiny models the steps of large ones, and lists each use of those."""
    uses = []

    def noting(module, name):
        function = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *x: uses.append(function(*x)) or uses[-1])

    monkeypatch.setattr(xla_steps, "_MOST_STEPS_AHEAD", 1)
    monkeypatch.setattr(in_place_steps, "_BLOCK", 150)
    noting(xla_steps, "_compiled")
    noting(in_place_steps, "_slots_of")
    return uses


def is_fused(model):
    return bool(model.running_halves()[0].packs)


def twins(build):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fusion, "NARROWEST", 10**9)
        keras.utils.set_random_seed(0)
        dense = build()
    keras.utils.set_random_seed(0)
    fused = build()
    assert is_fused(fused)
    assert not is_fused(dense)
    return fused, dense


def assert_same_state(model, twin):
    ours, theirs = ([*x.trainable_weights, *x.optimizer.variables] for x in (model, twin))
    for got, want in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(arr(got), arr(want), atol=2e-5, err_msg=got.path)


def sales():
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "user": rng.integers(0, 9, ROWS),
            "shop": rng.integers(0, 4, ROWS),
            "film": rng.choice(["Up", "Jaws", "Heat"], ROWS),
            "seen": [["Up", "Heat", "Up"][: n % 4] for n in range(ROWS)],
            "sold": rng.random(ROWS).astype("float32"),
        }
    )


@pytest.mark.usefixtures("quickened")
def test_embeddings_by_rows_and_cross_fitted_means_train_beside_the_cells():
    def build():
        films = FeatureSpace.string_categorical(output_mode="multi_hot")
        features = {
            "user": FeatureSpace.integer_hashed(200),
            "shop": "target_encoded",
            "film": FeatureSpace.embedding(FeatureSpace.string_categorical(), 2, table="films"),
            "seen": FeatureSpace.embedding(films, 2, table="films"),
        }
        space = FeatureSpace(features)
        space.adapt(data, label="sold", verbose=0)
        model = kprep.Model(space.get_inputs(), layers.Dense(1)(space.get_encoded_features()))
        model.compile("adam", "mse", embedding_optimizer=keras.optimizers.Adagrad(0.1))
        return model

    data = sales()
    models = twins(build)
    options = {"epochs": 2, "validation_split": 0.25, "shuffle": False, "verbose": 0}
    got, want = (model.fit(data, "sold", 8, **options).history for model in models)
    assert got == {name: pytest.approx(values, 1e-4) for name, values in want.items()}
    assert_same_state(*models)


class Recorder(keras.callbacks.Callback):
    """Reads the weights at each step, lowers the rate, and stops in the middle of an epoch."""

    def __init__(self):
        super().__init__()
        self.events, self.numbers = [], []

    def on_train_begin(self, logs):
        self.events.append(self.params)

    def on_train_batch_begin(self, batch, logs):
        self.events.append(batch)

    def on_train_batch_end(self, batch, logs):
        model = self.model
        self.events.append((batch, sorted(logs), int(model.optimizer.iterations.numpy())))
        self.numbers += [*logs.values(), *arr(model.layers[-1].kernel).ravel()]
        model.optimizer.learning_rate = 0.1 / len(self.events)
        model.stop_training = len(self.events) > 12

    def on_epoch_end(self, epoch, logs):
        self.events.append(sorted(logs))
        self.numbers += logs.values()


def one_hot_model(optimizer="adam", **options):
    start = keras.Input((1,), dtype="int64")
    model = kprep.Sequential([start, kprep.CategoryEncoding(200, "one_hot"), layers.Dense(2)])
    model.compile(optimizer, "mse", **options)
    return model


@pytest.mark.usefixtures("quickened")
def test_callbacks_see_each_step_as_without_fusion():
    ids, y = np.arange(30) % 7, np.linspace(-1, 1, 60).reshape(-1, 2)
    models, (got, want) = twins(lambda: one_hot_model(metrics=["mae"])), (Recorder(), Recorder())
    for model, recorder in zip(models, (got, want), strict=True):
        keras.utils.set_random_seed(1)
        model.fit(ids, y, 8, epochs=3, verbose=0, callbacks=[recorder])
    assert got.events == want.events
    assert got.events[-2] == (1, ["loss", "mae"], 6)
    np.testing.assert_allclose(got.numbers, want.numbers, atol=1e-5)
    assert_same_state(*models)


def fit_alike(models):
    ids, y = np.arange(ROWS) % 5 * 40, np.linspace(-1, 1, 2 * ROWS).reshape(-1, 2)
    for model in models:
        model.fit(ids, y, 8, sample_weight=np.linspace(0, 1, ROWS), shuffle=False, verbose=0)
    assert_same_state(*models)


def falling_rate():
    return keras.optimizers.schedules.ExponentialDecay(0.1, 1, 0.5)


OPTIMIZERS = {
    "adam": lambda: keras.optimizers.Adam(falling_rate(), 0.8, 0.9, epsilon=0.01),
    "scaled": lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.Adagrad(0.1)),
    "amsgrad": lambda: keras.optimizers.Adam(0.1, amsgrad=True),
    "rmsprop": lambda: keras.optimizers.RMSprop(0.01, momentum=0.5, centered=True),
    "ftrl": lambda: keras.optimizers.Ftrl(0.1, l1_regularization_strength=0.01),
    "sgd": lambda: keras.optimizers.SGD(falling_rate()),
}


@pytest.mark.only("tensorflow")
def test_xla_takes_over_with_the_same_results(quickened):
    models = twins(lambda: one_hot_model(OPTIMIZERS["scaled"](), metrics=["auc"]))
    fit_alike(models)
    got, want = (model.history.history["auc"] for model in models)
    assert got == pytest.approx(want, 1e-5)
    assert len(quickened) == 1
    assert models[0].train_function._may_compile


@pytest.mark.only("tensorflow")
def test_xla_is_not_used_where_it_would_skip_a_check(quickened):
    def checked_loss(y, predicted):
        tf.debugging.assert_non_negative(y, "A label is negative")
        return (y - predicted) ** 2

    model = one_hot_model()
    model.compile("sgd", checked_loss)
    with pytest.raises(tf.errors.InvalidArgumentError, match="A label is negative"):
        model.fit([1, 2, 3, 4], [[1.0], [1.0], [1.0], [-1.0]], 1, shuffle=False, verbose=0)
    assert not quickened


@pytest.mark.only("tensorflow")
def test_a_step_that_xla_refuses_runs_without_it(quickened):
    def loss_with_strings(y, predicted):
        is_up = tf.where(y > 0, "up", "down") == "up"
        return tf.reduce_mean(tf.where(is_up, y - predicted, predicted) ** 2, -1)

    models = twins(one_hot_model)
    for model in models:
        model.compile("sgd", loss_with_strings)
    fit_alike(models)
    assert len(quickened) == 1
    assert not models[0].train_function._may_compile


@pytest.mark.only("tensorflow")
@pytest.mark.parametrize("jit_compile", ["auto", False])
def test_a_saved_model_keeps_the_choice_about_xla(jit_compile, quickened, tmp_path):
    one_hot_model("sgd", jit_compile=jit_compile).save(tmp_path / "model.keras")
    keras.saving.load_model(tmp_path / "model.keras").fit([1, 2], np.ones((2, 2)), 1, verbose=0)
    assert bool(quickened) == bool(jit_compile)


@pytest.mark.only("tensorflow")
def test_each_epochs_iterator_is_destroyed_in_another_thread():
    model, ends = one_hot_model("sgd"), []
    model.make_train_function()
    step = model.train_function

    def watching(iterator):
        weakref.finalize(iterator, lambda: ends.append(threading.current_thread().name))
        return step(iterator)

    model.train_function = watching
    model.fit([1, 2], np.ones((2, 2)), epochs=2, verbose=0)
    for thread in threading.enumerate():
        if thread.name == "kprep-drop-iterator":
            thread.join()
    assert ends == ["kprep-drop-iterator"] * 2


@pytest.mark.only("torch")
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_updates_in_place_equal_those_of_keras(name, quickened):
    models = twins(lambda: one_hot_model(OPTIMIZERS[name]()))
    fit_alike(models)
    assert len(quickened) == 4
    assert None not in quickened
    assert "apply" not in vars(models[0].optimizer)


@pytest.mark.only("torch")
@pytest.mark.parametrize(
    "setting",
    [
        {"weight_decay": 0.5},
        {"clipnorm": 0.01},
        {"clipvalue": 0.01},
        {"global_clipnorm": 0.01},
        {"use_ema": True},
        {"gradient_accumulation_steps": 2},
        {"loss_scale_factor": 8.0},
    ],
    ids=str,
)
@pytest.mark.usefixtures("quickened")
def test_an_optimizer_keeps_each_of_its_settings(setting):
    fit_alike(twins(lambda: one_hot_model(keras.optimizers.Adam(0.1, **setting))))


@pytest.mark.parametrize("source", ["stream", "chunks"])
def test_the_next_batch_is_encoded_while_this_one_trains(source, monkeypatch):
    model, ids = one_hot_model(), np.arange(ROWS)
    encode, is_encoded = feeds.Feeder._encoded, [threading.Event() for _ in range(4)]

    def noting(feeder, rows):
        batch = encode(feeder, rows)
        is_encoded[rows.columns[0].values.min() // 8].set()
        return batch

    def wait_for_the_next(batch, logs):
        # The loop is held here, so only another thread can get on.
        assert batch == 3 or is_encoded[batch + 1].wait(60)

    monkeypatch.setattr(feeds.Feeder, "_encoded", noting)
    monkeypatch.setattr(feeds, "MOST_BYTES_AT_ONCE", 0)
    monkeypatch.setattr(feeds, "_CHUNK_BYTES", 0)
    y = np.ones((ROWS, 2))
    waiting = keras.callbacks.LambdaCallback(on_train_batch_end=wait_for_the_next)
    batches = ((ids[at : at + 8], y[:8]) for at in range(0, ROWS, 8))
    data = (batches,) if source == "stream" else (ids, y, 8)
    model.fit(*data, shuffle=False, verbose=0, callbacks=[waiting])
    assert int(model.optimizer.iterations.numpy()) == 4


@pytest.mark.once
def test_it_remembers_the_columns_that_it_was_trained_on(tmp_path):
    start = keras.Input((2,), dtype="int64")
    hot = kprep.CategoryEncoding(100, "one_hot")
    model = kprep.Sequential([start, hot, layers.Flatten(), layers.Dense(1)])
    model.compile("sgd", "mse")
    data = sales()[["user", "shop"]]
    model.fit(data, np.ones(ROWS), verbose=0)
    model.save(tmp_path / "model.keras")
    loaded, want = keras.saving.load_model(tmp_path / "model.keras"), arr(model(data.to_numpy()))
    preprocess, core = kprep.split(loaded, compact=True)
    assert is_fused(model)
    assert is_fused(loaded)
    swapped = data[["shop", "user"]]
    for got in (model.predict(swapped, verbose=0), loaded(swapped), core(preprocess(swapped))):
        np.testing.assert_allclose(arr(got), want, atol=1e-6)


@pytest.mark.once
def test_adapting_again_under_trained_weights_warns():
    words = [f"w{n}" for n in range(150)]
    space = adapted(FeatureSpace({"word": "string_categorical"}), {"word": words})
    model = kprep.Sequential([space, layers.Dense(1)])
    model.compile("sgd", "mse")
    model.fit({"word": words[:2]}, [0.0, 1.0], verbose=0)
    assert is_fused(model)
    with pytest.warns(UserWarning, match="is in a trained model"):
        space.adapt({"word": [*words, "w0"]}, verbose=0)


ON_TWO_DEVICES = """
import json, keras, numpy as np, kprep

def trained(is_fused):
    kprep.model.fusion.NARROWEST = 128 if is_fused else 10**9
    keras.utils.set_random_seed(0)
    make = kprep.FeatureSpace
    features = {"a": make.integer_hashed(200), "b": make.integer_hashed(9, "count"), "c": "float"}
    model = kprep.Sequential([make(features), keras.layers.Dense(1)])
    model.compile("adam", "mse")
    x = {"a": np.arange(16) % 5, "b": [[1, 1, 2][: n % 4] for n in range(16)], "c": np.ones(16)}
    model.fit(x, np.arange(16.0), 8, epochs=2, shuffle=False, verbose=0)
    assert bool(model.running_halves()[0].packs) == is_fused
    kernel = model.layers[-1].kernel
    results = kernel.numpy(), model.predict(x, 8, verbose=0), model(x)
    return len(kernel.value.devices()), np.concatenate(results).tolist()

want = trained(False)
keras.distribution.set_distribution(keras.distribution.DataParallel())
print(json.dumps([trained(True), want]))
"""


@pytest.mark.only("jax")
def test_data_parallel_equals_the_dense_model_on_one_device():
    output = run_python("-c", ON_TWO_DEVICES, XLA_FLAGS="--xla_force_host_platform_device_count=2")
    (devices, got), (_, want) = json.loads(output.splitlines()[-1])
    assert devices == 2
    np.testing.assert_allclose(got, want, atol=1e-5)
