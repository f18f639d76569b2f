"""`compile(embedding_optimizer=...)`."""

import pickle

import jax
import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, optimizers

import kprep

from helpers import BACKEND, arr, dtype_policy, run_python

HEIGHT, WIDTH = 12, 3
START = np.random.default_rng(0).normal(size=(HEIGHT, WIDTH)).astype("float32")
# Ids repeat within a row and across rows, and some are left out of each batch.
BATCHES = [
    (np.array(ids, "int32"), np.array(labels, "float32")[:, None])
    for ids, labels in (
        ([[1, 1], [2, 1], [0, 5]], [1, -2, 3]),
        ([[5, 7], [7, 7], [3, 2]], [2, 0, -1]),
        ([[1, 3], [9, 9], [9, 1]], [0, 4, 1]),
    )
]
X, Y = (np.concatenate(parts) for parts in zip(*BATCHES, strict=True))


def embedding(**options):
    start = keras.initializers.Constant(START)
    return layers.Embedding(HEIGHT, WIDTH, start, name="table", **options)


def network(table=None, kind=kprep.Model):
    ids = keras.Input((2,), dtype="int32")
    vectors = layers.Flatten()((table or embedding())(ids))
    return kind(ids, layers.Dense(1, kernel_initializer=keras.initializers.Constant(0.3))(vectors))


def trained(model, optimizer, for_tables, **options):
    model.compile(optimizer, "mse", embedding_optimizer=for_tables, **options)
    model.fit(X, Y, batch_size=3, shuffle=False, verbose=0)
    return model


def by_dense_steps(optimizer, for_tables, is_lazy=False):
    """`network`'s weights, from gradients worked out in NumPy and Keras's dense optimizers.

    Keras's own `fit` is no oracle: on TensorFlow it squares each gradient of a repeated id.
    """
    starts = (START, np.full((2 * WIDTH, 1), 0.3, "float32"), np.zeros(1, "float32"))
    table, kernel, bias = weights = [keras.Variable(start.copy()) for start in starts]
    for_tables.build(weights if optimizer is None else [table])
    for ids, labels in BATCHES:
        vectors = arr(table.value)[ids].reshape(3, -1)
        error = 2 * (vectors @ arr(kernel.value) + arr(bias.value) - labels) / 3
        of_table = np.zeros_like(START)
        np.add.at(of_table, ids, (error @ arr(kernel.value).T).reshape(3, 2, WIDTH))
        gradients = list(map(keras.ops.array, (of_table, vectors.T @ error, error.sum(0))))
        if optimizer is None:
            for_tables.apply(gradients, weights)
            continue
        by_row = [v for v in (table, *for_tables.variables) if v.shape == table.shape]
        before = [v.numpy().copy() for v in by_row]
        for_tables.apply(gradients[:1], [table])
        optimizer.apply(gradients[1:], weights[1:])
        for variable, old in zip(by_row, before, strict=True) if is_lazy else ():
            variable.assign(np.where(np.isin(range(HEIGHT), ids)[:, None], variable.numpy(), old))
    return [weight.numpy() for weight in weights]


def assert_weights(model, want, tolerance=2e-5):
    for got, expected in zip(model.get_weights(), want, strict=True):
        np.testing.assert_allclose(got, expected, rtol=tolerance, atol=tolerance)


def decaying():
    return optimizers.schedules.ExponentialDecay(0.1, 1, 0.5)


DENSE_FORMS = {
    "sgd": lambda: optimizers.SGD(0.1),
    "adagrad": lambda: optimizers.Adagrad(0.5),
    "schedule": lambda: optimizers.SGD(decaying()),
    "clipnorm": lambda: optimizers.Adagrad(0.5, clipnorm=0.5),
    "clipvalue": lambda: optimizers.SGD(0.1, clipvalue=0.2),
}
LAZY_FORMS = {
    "adam": lambda: optimizers.Adam(0.1),
    "adamw": lambda: optimizers.AdamW(0.1, weight_decay=0.5, beta_2=0.5, amsgrad=True),
    "rmsprop": lambda: optimizers.RMSprop(0.1, momentum=0.5, centered=True),
    "ftrl": lambda: optimizers.Ftrl(0.5, -0.4, 0.2, 0.1, 0.2, 0.05, beta=0.3),
}


@pytest.mark.parametrize("name", [*DENSE_FORMS, *LAZY_FORMS])
def test_touched_rows_move_as_under_the_dense_optimizer(name):
    make = (DENSE_FORMS | LAZY_FORMS)[name]
    model = trained(network(), optimizers.SGD(0.01), make())
    assert_weights(model, by_dense_steps(optimizers.SGD(0.01), make(), name in LAZY_FORMS))
    np.testing.assert_array_equal(model.get_weights()[0][[4, 6, 8]], START[[4, 6, 8]])
    assert int(model.optimizer.iterations.numpy()) == 3


@pytest.mark.parametrize(
    "options",
    [
        {"steps_per_execution": 2},
        {"run_eagerly": True},
        pytest.param({"jit_compile": True}, marks=pytest.mark.only("tensorflow")),
    ],
    ids=str,
)
def test_every_way_to_run_a_step_gives_the_same(options):
    model = trained(network(), optimizers.SGD(0.01), optimizers.Adam(0.1), **options)
    assert_weights(model, by_dense_steps(optimizers.SGD(0.01), optimizers.Adam(0.1), True))


@pytest.mark.only("torch")
def test_torch_compile_gives_way_with_a_warning():
    with pytest.warns(UserWarning, match="without torch.compile"):
        model = trained(network(), optimizers.SGD(0.1), optimizers.SGD(0.1), jit_compile=True)
    assert_weights(model, by_dense_steps(None, optimizers.SGD(0.1)))


def test_the_global_norm_covers_tables_and_other_weights():
    one, other, both = (optimizers.Adagrad(0.5, global_clipnorm=0.7) for _ in range(3))
    assert_weights(trained(network(), one, other), by_dense_steps(None, both))


def test_a_fixed_loss_scale_changes_nothing():
    scaled = optimizers.SGD(0.1, loss_scale_factor=64, global_clipnorm=0.7)
    model = trained(network(), scaled, optimizers.SGD(0.1, global_clipnorm=0.7))
    assert_weights(model, by_dense_steps(None, optimizers.SGD(0.1, global_clipnorm=0.7)))


def test_logs_and_metrics_are_those_of_keras():
    logs = []
    for kind, options in ((kprep.Model, {"embedding_optimizer": "sgd"}), (keras.Model, {})):
        model = network(kind=kind)
        model.compile("sgd", "mse", metrics=["mae"], weighted_metrics=["mse"], **options)
        data = {"sample_weight": np.arange(9.0), "validation_data": (X, Y), "batch_size": 4}
        logs.append(model.fit(X, Y, epochs=2, shuffle=False, verbose=0, **data).history)
    assert logs[0] == {name: pytest.approx(values, rel=1e-5) for name, values in logs[1].items()}


def test_mixed_precision_scales_the_loss_and_skips_a_step_that_overflows():
    with dtype_policy("mixed_float16"):
        model = network()
    model.compile(optimizers.SGD(0.01), "mse", embedding_optimizer=optimizers.Adagrad(0.5))
    scaler = model.optimizer.inner_optimizer
    model.train_on_batch(*BATCHES[0])
    assert float(arr(scaler.scale_loss(1.0))) == 2**14
    assert_weights(model, network().get_weights(), 0)
    assert int(model.embedding_optimizer.iterations.numpy()) == 0
    scaler.dynamic_scale.assign(64)
    model.fit(X, Y, batch_size=3, shuffle=False, verbose=0)
    assert_weights(model, by_dense_steps(optimizers.SGD(0.01), optimizers.Adagrad(0.5)), 5e-3)


def dot_of_two_reads(kind=kprep.Model):
    inputs, table = [keras.Input((), dtype="int32") for _ in range(2)], embedding()
    return kind(inputs, layers.Dot(1)([table(x) for x in inputs]))


def test_a_model_of_one_shared_table_adds_up_its_reads():
    model, plain = dot_of_two_reads(), dot_of_two_reads(keras.Model)
    model.compile("adam", "mse", embedding_optimizer=optimizers.SGD(0.1))
    plain.compile(optimizers.SGD(0.1), "mse")
    for one in (model, plain):
        # As in Keras, a negative id counts from the end.
        one.train_on_batch([np.array([1, 2, -1]), np.array([2, 2, 11])], Y[:3])
    assert_weights(model, plain.get_weights())
    assert not np.allclose(model.get_weights()[0], START)


def test_an_overflow_in_a_table_alone_lowers_the_loss_scale():
    model = dot_of_two_reads()
    scaler = optimizers.LossScaleOptimizer(optimizers.SGD(), initial_scale=2.0**127)
    model.compile(scaler, "mse", embedding_optimizer="adam")
    model.train_on_batch([X[:, 0], X[:, 1]], 100 * Y)
    assert float(arr(scaler.scale_loss(1.0))) == 2.0**126
    assert_weights(model, [START], 0)


@pytest.mark.parametrize("combiner", ["sum", "mean"])
def test_a_bag_trains_as_with_one_optimizer_and_its_padding_touches_no_row(combiner):
    def bag_model():
        start = keras.initializers.Constant(START)
        bag = kprep.EmbeddingBag(HEIGHT, WIDTH, combiner, embeddings_initializer=start)
        ids = keras.Input((None,), dtype="int64")
        return kprep.Model(ids, keras.ops.sum(bag(ids), axis=1, keepdims=True))

    lists, models = [[1, 1, 2], [], [0, 2]], [bag_model() for _ in range(3)]
    for model, for_tables in zip(models, (optimizers.SGD(0.1), None, "adam"), strict=True):
        model.compile(optimizers.SGD(0.1), "mse", embedding_optimizer=for_tables)
        model.train_on_batch(lists, Y[:3])
    assert_weights(models[0], models[1].get_weights())
    before = models[2].get_weights()[0].copy()
    models[2].train_on_batch([[1, 3, 3], [], [3]], Y[:3])
    assert np.flatnonzero((models[2].get_weights()[0] != before).any(axis=1)).tolist() == [1, 3]


class Tower(layers.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.parts = {"tables": [embedding()]}

    def build(self, shape):
        self.parts["tables"][0].build(shape)

    def call(self, ids):
        return self.parts["tables"][0](ids)


@pytest.mark.parametrize("holder", [Tower, lambda: keras.Sequential([embedding()])])
def test_a_table_inside_another_layer_is_trained_by_rows(holder):
    model = trained(network(holder()), optimizers.SGD(0.01), optimizers.Adam(0.1))
    assert_weights(model, by_dense_steps(optimizers.SGD(0.01), optimizers.Adam(0.1), True))


def test_a_sequential_that_learns_its_input_trains_on_raw_tokens():
    lookup = kprep.StringLookup(vocabulary=[f"t{n}" for n in range(1, HEIGHT)])
    dense = layers.Dense(1, kernel_initializer=keras.initializers.Constant(0.3))
    model = kprep.Sequential([lookup, embedding(), layers.Flatten(), dense])
    model.compile(optimizers.SGD(0.01), "mse", embedding_optimizer=optimizers.Adagrad(0.5))
    model.fit(np.char.add("t", X.astype(str)), Y, batch_size=3, shuffle=False, verbose=0)
    assert_weights(model, by_dense_steps(optimizers.SGD(0.01), optimizers.Adagrad(0.5)))


def test_masks_dropout_and_batch_statistics_work_as_in_keras():
    models = []
    for kind, options in ((kprep.Model, {"embedding_optimizer": "sgd"}), (keras.Model, {})):
        keras.utils.set_random_seed(0)
        ids = keras.Input((2,), dtype="int32")
        pooled = layers.GlobalAveragePooling1D()(embedding(mask_zero=True)(ids))
        hidden = layers.Dropout(0.3, seed=1)(layers.BatchNormalization()(pooled))
        model = kind(ids, layers.Dense(1)(hidden))
        model.compile("sgd", "mse", **options)
        model.fit(X, Y, batch_size=3, shuffle=False, verbose=0)
        models.append(model)
    assert_weights(models[0], models[1].get_weights())
    np.testing.assert_array_equal(models[0].get_weights()[0][0], START[0])


def test_activity_losses_count_once_beside_a_table_that_has_none():
    models = []
    for kind, options in ((kprep.Model, {"embedding_optimizer": "sgd"}), (keras.Model, {})):
        keras.utils.set_random_seed(0)
        ids = keras.Input((2,), dtype="int32")
        x = embedding(activity_regularizer="l2")(ids) + layers.Embedding(HEIGHT, WIDTH)(ids)
        model = kind(ids, layers.Dense(1, activity_regularizer="l1")(layers.Flatten()(x)))
        model.compile("sgd", "mse", **options)
        model.fit(X, Y, batch_size=3, shuffle=False, verbose=0)
        models.append(model)
    assert_weights(models[0], models[1].get_weights())


@pytest.mark.only("torch")
def test_a_tables_torch_hooks_run_at_each_step():
    table, shapes = embedding(), []
    table.register_forward_hook(lambda layer, inputs, output: shapes.append(tuple(output.shape)))
    trained(network(table), "sgd", "sgd")
    assert shapes[-3:] == [(3, 2, WIDTH)] * 3


class Tied(layers.Layer):
    """Reads rows, and also the whole table."""

    def __init__(self):
        super().__init__()
        self.table = embedding()
        self.table.build()

    def call(self, ids):
        return self.table(ids) * keras.ops.mean(self.table.embeddings)


class Doubled(layers.Embedding):
    def call(self, ids):
        return keras.ops.take(2 * self.embeddings, ids, axis=0)


@pytest.mark.parametrize(
    ("make", "why"),
    [
        (lambda: embedding(embeddings_regularizer="l2"), "its regularizer"),
        (lambda: embedding(embeddings_constraint="non_neg"), "its constraint"),
        (Tied, "Tied weights"),
        (lambda: Doubled(HEIGHT, WIDTH, weights=START, name="table"), "own `call`"),
    ],
)
def test_what_needs_every_row_is_exact_and_warns_of_its_cost(make, why):
    plain = network(make(), keras.Model)
    plain.compile(optimizers.SGD(0.05), "mse")
    plain.fit(X, Y, batch_size=3, shuffle=False, verbose=0)
    with pytest.warns(UserWarning, match=f"all rows of .* 'table', as .*{why}"):
        model = trained(network(make()), optimizers.SGD(0.05), optimizers.SGD(0.05))
    assert_weights(model, plain.get_weights())


@pytest.mark.only("jax")
def test_a_read_inside_remat_is_exact():
    class Recomputed(Tower):
        def call(self, ids):
            return keras.remat(super().call)(ids)

    with pytest.warns(UserWarning, match="its gradient is dense"):
        model = trained(network(Recomputed()), optimizers.SGD(0.1), optimizers.SGD(0.1))
    assert_weights(model, by_dense_steps(None, optimizers.SGD(0.1)))


@pytest.mark.filterwarnings("ignore:Each step" if BACKEND == "jax" else "error:Each step")
def test_a_custom_train_step_still_runs():
    class Logging(kprep.Model):
        def train_step(self, *args):
            steps.append(1)
            return super().train_step(*args)

    steps = []
    model = trained(network(kind=Logging), optimizers.SGD(0.01), optimizers.Adam(0.1))
    assert steps
    assert_weights(model, by_dense_steps(optimizers.SGD(0.01), optimizers.Adam(0.1), True))


def test_a_frozen_table_stays_and_lora_trains_with_the_other_weights():
    model = trained(network(embedding(trainable=False)), "sgd", "adam")
    np.testing.assert_array_equal(model.get_layer("table").embeddings.numpy(), START)
    table = embedding(lora_rank=1)
    trained(network(table), "sgd", "adam")
    assert table.lora_embeddings_b.numpy().any()


def test_compiling_again_keeps_the_optimizers_state_or_drops_row_updates():
    model = network()
    one, other = optimizers.SGD(0.01), optimizers.Adam(0.1)
    for batch in BATCHES:
        model.compile(one, "mse", embedding_optimizer=other)
        model.train_on_batch(*batch)
    assert model.embedding_optimizer is other
    assert_weights(model, by_dense_steps(optimizers.SGD(0.01), optimizers.Adam(0.1), True))
    model.set_weights(network().get_weights())
    trained(model, optimizers.SGD(0.1), None)
    assert model.embedding_optimizer is None
    assert_weights(model, by_dense_steps(None, optimizers.SGD(0.1)))


def test_callbacks_set_the_rate_of_the_other_weights_and_see_their_average():
    model = network()
    model.compile(optimizers.SGD(use_ema=True), "mse", embedding_optimizer=optimizers.SGD(0.125))
    callbacks = [
        keras.callbacks.LearningRateScheduler(lambda epoch: 0.0),
        keras.callbacks.SwapEMAWeights(),
    ]
    model.fit(X, Y, validation_data=(X, Y), callbacks=callbacks, verbose=0)
    table, kernel, _ = model.get_weights()
    np.testing.assert_allclose(kernel, 0.3)
    assert not np.allclose(table, START)
    assert float(model.embedding_optimizer.learning_rate.numpy()) == 0.125


def compiled_network():
    model = network()
    model.compile(optimizers.Adam(0.01), "mse", embedding_optimizer=optimizers.Adam(0.1))
    return model


def through_weights(model, folder):
    model.save_weights(folder / "m.weights.h5")
    fresh = compiled_network()
    fresh.optimizer.build(fresh.trainable_variables)
    fresh.load_weights(folder / "m.weights.h5")
    return fresh


def through_file(model, folder):
    model.save(folder / "m.keras")
    return keras.saving.load_model(folder / "m.keras")


@pytest.mark.parametrize(
    "reopened", [through_file, through_weights, lambda model, _: pickle.loads(pickle.dumps(model))]
)
def test_training_resumes_from_saved_state(reopened, tmp_path):
    model = compiled_network()
    model.fit(X[:6], Y[:6], batch_size=3, shuffle=False, verbose=0)
    model = reopened(model, tmp_path)
    model.train_on_batch(*BATCHES[2])
    assert_weights(model, by_dense_steps(optimizers.Adam(0.01), optimizers.Adam(0.1), True))


def test_weights_load_into_a_model_with_one_optimizer_which_keeps_its_rate(tmp_path):
    model, plain = trained(network(), "sgd", "sgd"), trained(network(), optimizers.SGD(0.125), None)
    model.save_weights(tmp_path / "m.weights.h5")
    with pytest.warns(UserWarning, match="Skipping variable loading for optimizer"):
        plain.load_weights(tmp_path / "m.weights.h5")
    assert_weights(plain, model.get_weights(), 0)
    assert float(plain.optimizer.learning_rate.numpy()) == 0.125


RESUME = """
import sys, keras, numpy as np, kprep
folder, is_parallel = sys.argv[1], keras.backend.backend() == "jax"
if is_parallel:
    keras.distribution.set_distribution(keras.distribution.DataParallel())
model, data = kprep.load_model(f"{folder}/m.keras"), np.load(f"{folder}/data.npz")
model.fit(data["x"], data["y"], batch_size=3, shuffle=False, verbose=0)
assert not is_parallel or len(model.weights[0].value.sharding.device_set) == 3
np.savez(f"{folder}/weights.npz", *model.get_weights())
"""


@pytest.mark.only("tensorflow", "jax")
def test_training_resumes_on_another_backend_and_on_several_devices(tmp_path):
    model = compiled_network()
    model.train_on_batch(*BATCHES[0])
    model.save(tmp_path / "m.keras")
    np.savez(tmp_path / "data.npz", x=X[3:], y=Y[3:])
    other = {"tensorflow": "jax", "jax": "torch"}[BACKEND]
    devices = "--xla_force_host_platform_device_count=3"
    run_python("-W", "error:Each step", "-c", RESUME, tmp_path, backend=other, XLA_FLAGS=devices)
    model.set_weights(list(np.load(tmp_path / "weights.npz").values()))
    assert_weights(model, by_dense_steps(optimizers.Adam(0.01), optimizers.Adam(0.1), True))


@pytest.mark.only("tensorflow")
def test_several_tensorflow_replicas_are_refused(monkeypatch):
    monkeypatch.setattr(type(tf.distribute.get_strategy()), "num_replicas_in_sync", 2)
    with pytest.raises(ValueError, match="several replicas"):
        trained(network(), "sgd", "sgd")


@pytest.mark.only("jax")
@pytest.mark.parametrize("name", ["adagrad", "adam"])
def test_a_compiled_step_makes_no_copy_of_a_table(name):
    model = network(layers.Embedding(100_000, WIDTH))
    trained(model, "adam", name)
    groups = (model.trainable_variables, [], model.optimizer.variables, model.metrics_variables)
    state = tuple([variable.value for variable in group] for group in groups)
    step = jax.jit(model.train_step, donate_argnums=0).lower(state, (X, Y)).compile()
    assert step.memory_analysis().temp_size_in_bytes < 100_000


@pytest.mark.once(on="torch")
@pytest.mark.parametrize(
    ("optimizer", "for_tables", "message"),
    [
        ("sgd", "lion", "class Lion, .* Use SGD, Adagrad"),
        ("sgd", lambda: optimizers.SGD(momentum=0.9), r"SGD\(momentum=0.9\).* every row"),
        ("sgd", lambda: optimizers.Adagrad(weight_decay=0.1), "weight_decay=0.1"),
        ("sgd", lambda: optimizers.Adam(use_ema=True), "use_ema=True"),
        ("sgd", lambda: optimizers.Adam(loss_scale_factor=8), "Set it on `optimizer`"),
        ("sgd", lambda: optimizers.Adam(gradient_accumulation_steps=2), "larger batch"),
        (lambda: optimizers.Adam(gradient_accumulation_steps=2), "sgd", "cannot wait"),
        (None, "sgd", "no optimizer"),
    ],
)
def test_what_has_no_form_for_rows_is_refused_by_name(optimizer, for_tables, message):
    optimizer, for_tables = (x() if callable(x) else x for x in (optimizer, for_tables))
    with pytest.raises(ValueError, match=message):
        network().compile(optimizer, "mse", embedding_optimizer=for_tables)


@pytest.mark.once(on="torch")
def test_mistaken_uses_are_refused():
    adam = optimizers.Adam()
    with pytest.raises(ValueError, match="one object"):
        network().compile(adam, "mse", embedding_optimizer=adam)
    with pytest.raises(ValueError, match="has no Embedding"):
        kprep.Sequential([layers.Dense(1)]).compile("sgd", "mse", embedding_optimizer="sgd")
    trained(network(), "sgd", adam)
    with pytest.raises(ValueError, match="has trained other weights"):
        trained(network(layers.Embedding(20, 2)), "sgd", adam)
