"""A model outlives errors and interrupts, and threads can share it."""

import signal
from concurrent.futures import ThreadPoolExecutor

import jax
import keras
import numpy as np
import pytest

import kprep

from helpers import Batches, arr

X, Y = np.array([["a"], ["b"], ["c"], ["a"]], object), np.float32([1, 2, 3, 1])


@pytest.fixture(autouse=True)
def _ctrl_c_raises():
    """A shell starts a background job with the signal ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def build(*middle, **options):
    lookup = kprep.StringLookup(vocabulary=[*"abc"], num_oov_indices=0, output_mode="one_hot")
    model = kprep.Sequential([lookup, *middle, keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.1, momentum=0.5), "mse", **options)
    model(X)
    return model


def assert_weights(model, want):
    for got, wanted in zip(model.get_weights(), want, strict=True):
        np.testing.assert_allclose(got, wanted, 1e-6)


def assert_trains_on(model):
    assert np.isfinite(model.fit(X, Y, verbose=0).history["loss"]).all()
    np.testing.assert_allclose(model.predict(X, verbose=0), arr(model(X)), 1e-5)


@pytest.mark.parametrize("steps_per_execution", [1, 2])
def test_a_bad_row_late_in_a_stream_raises_its_own_error_and_loses_nothing(steps_per_execution):
    model = build(keras.layers.BatchNormalization(), steps_per_execution=steps_per_execution)
    twin = build(keras.layers.BatchNormalization())
    twin.set_weights(model.get_weights())
    data = Batches([(X, Y)] * 4 + [(np.array([["?"]] * 4, object), Y)] * 2)
    for run in (model.predict, model.evaluate):
        with pytest.raises(ValueError, match=r"StringLookup.*\?"):
            run(data, verbose=0)
        assert_weights(model, twin.get_weights())
    with pytest.raises(ValueError, match=r"StringLookup.*\?"):
        model.fit(data, shuffle=False, verbose=0)
    for _ in range(int(model.optimizer.iterations.numpy())):
        twin.train_on_batch(X, Y)
    np.testing.assert_allclose(arr(model(X)), arr(twin(X)), 1e-4)
    assert_trains_on(model)


def test_a_first_step_that_fails_brings_back_no_older_weights():
    model = build()
    model.train_on_batch(X, Y)
    want = [np.full_like(weight, 7) for weight in model.get_weights()]
    model.set_weights(want)
    for run in (model.fit, model.evaluate):
        with pytest.raises((ValueError, TypeError, RuntimeError)):
            run(X, np.ones((4, 2, 3, 5)), sample_weight=np.ones((4, 7)), verbose=0)
        assert_weights(model, want)
    assert_trains_on(model)


def test_an_interrupt_in_a_callback_leaves_the_weights():
    class Interrupting(keras.callbacks.Callback):
        def on_test_batch_end(self, batch, logs=None):
            raise KeyboardInterrupt

        on_predict_batch_end = on_test_batch_end

    model = build()
    want = model.get_weights()
    for run, data in ((model.predict, [X]), (model.evaluate, [X, Y])):
        with pytest.raises(KeyboardInterrupt):
            run(*data, batch_size=2, verbose=0, callbacks=[Interrupting()])
        assert_weights(model, want)


@pytest.mark.only("jax")
@pytest.mark.parametrize("method", ["fit", "train_on_batch"])
def test_ctrl_c_during_a_compiled_step_keeps_that_step(method):
    model, twin = build(), build()
    twin.set_weights(model.get_weights())
    keras.Model.make_train_function(model)
    step = model.train_function

    def interrupted(state, batches):
        result = step(state, batches)
        signal.raise_signal(signal.SIGINT)
        return result

    model.train_function = interrupted
    with pytest.raises(KeyboardInterrupt):
        getattr(model, method)(X, Y)
    twin.train_on_batch(X, Y)
    assert_weights(model, twin.get_weights())


@pytest.mark.only("jax")
@pytest.mark.parametrize("method", ["fit", "evaluate", "train_on_batch", "predict_on_batch"])
def test_a_compiled_step_that_fails_as_it_runs_sets_the_model_back(method):
    def refuse_b(hot):
        if np.asarray(hot)[:, 1].any():
            raise ValueError("no b")
        return hot

    class Picky(keras.layers.Layer):
        def call(self, hot):
            return jax.pure_callback(refuse_b, jax.ShapeDtypeStruct(hot.shape, hot.dtype), hot)

        def compute_output_shape(self, shape):
            return shape

    lookup = kprep.StringLookup(vocabulary=[*"abc"], num_oov_indices=0, output_mode="one_hot")
    model = kprep.Sequential([lookup, Picky(), keras.layers.Dense(1)])
    model.compile("adam", "mse")
    model.train_on_batch(X[:1], Y[:1])
    want = model.get_weights()
    with pytest.raises(Exception, match="no b"):
        getattr(model, method)(*[X, Y][: 1 if "predict" in method else 2])
    assert_weights(model, want)
    assert np.isfinite(model.train_on_batch(X[:1], Y[:1]))


def test_threads_share_a_model_from_its_first_prediction():
    lookup = kprep.StringLookup(vocabulary=[*"abc"], output_mode="one_hot")
    model = kprep.Sequential([lookup, keras.layers.BatchNormalization(), keras.layers.Dense(1)])
    ways = [lambda: model.predict(X, 2, 0), lambda: model.predict_on_batch(X), lambda: model(X)]
    with ThreadPoolExecutor(6) as threads:
        results = list(threads.map(lambda way: arr(way()), ways * 8))
    np.testing.assert_allclose(results, [arr(model(X))] * 24, 1e-5)


def test_threads_predict_while_another_evaluates_and_trains():
    model = build()
    model.optimizer.learning_rate = 0.0
    want = model.predict_on_batch(X)

    def busy():
        model.evaluate(Batches([(X, Y)] * 20), verbose=0)
        model.fit(Batches([(X, Y)] * 20), epochs=2, verbose=0)

    with ThreadPoolExecutor(1) as threads:
        job = threads.submit(busy)
        while not job.done():
            np.testing.assert_allclose(model.predict_on_batch(X), want, 1e-5)
        job.result()


def test_predicting_moves_seeds_on_and_follows_new_weights():
    inputs = keras.Input((64,))
    scaled = keras.layers.Dense(64, kernel_initializer="identity")(kprep.Rescaling(1)(inputs))
    model = kprep.Model(inputs, keras.layers.Dropout(0.5)(scaled, training=True))
    first, second = model.predict(np.ones((2, 64)), batch_size=1, verbose=0)
    assert (first != second).any()
    model.set_weights([3 * np.eye(64), np.zeros(64)])
    assert set(model.predict_on_batch(np.ones((1, 64)))[0]) == {0, 6}


@pytest.mark.once
def test_refused_data_or_a_refused_layer_changes_no_sequential():
    lookup = kprep.StringLookup(vocabulary=["a"], output_mode="one_hot")
    model = kprep.Sequential([lookup, keras.layers.Dense(1)])
    with pytest.raises(TypeError, match="takes strings"):
        model.predict([1.5], verbose=0)
    model(["a"])
    assert kprep.split(model)[0].specs[0].dtype == "string"

    model = kprep.Sequential([keras.Input((1,)), kprep.Rescaling(2)])
    with pytest.raises(ValueError, match="ndim"):
        model.add(keras.layers.Conv2D(1, 1))
    assert arr(model([[1.0]])).tolist() == [[2]]
