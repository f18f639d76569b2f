"""The checks of `shims/test_devices.py` that need a fresh process. The first argument names one."""

import multiprocessing
import re
import sys

import keras
import numpy as np
import tensorflow as tf

import kprep

IDS = np.arange(24, dtype="int32").reshape(8, 3)


def multi_hot(ids, depth):
    return (ids[..., None] == np.arange(depth)).any(1).astype("float32")


def small_model(layer, dtype):
    x = keras.Input((1,), dtype=dtype, name="x")
    model = kprep.Model({"x": x}, keras.layers.Dense(1, kernel_initializer="ones")(layer(x)))
    model.compile(keras.optimizers.SGD(0.1), "mse")
    return model


def jax_(port, rank):
    import jax

    jax.distributed.initialize(
        f"127.0.0.1:{port}",
        2,
        int(rank),
        cluster_detection_method="deactivate",
        coordinator_bind_address=f"127.0.0.1:{port}",
    )
    rows_that_this_process_gets(int(rank))
    keras.distribution.set_distribution(None)
    # The two processes share out the checks that need only their own devices.
    (large_outputs_meet_any_device if rank == "0" else rows_stay_on_their_devices)(jax)


def large_outputs_meet_any_device(jax):
    mesh = jax.sharding.Mesh(jax.local_devices(), "batch")
    weights = jax.device_put(np.ones(20_000, "float32"), jax.NamedSharding(mesh, jax.P()))
    layer = kprep.CategoryEncoding(20_000)
    for wide in (layer(IDS), kprep.from_tf(kprep.encode(IDS, "multi_hot", 20_000))):
        assert (wide @ weights).tolist() == [3] * 8
    layout = keras.distribution.DataParallel(devices=jax.local_devices())
    with layout.scope():
        x = keras.Input((3,), dtype="int32")
        # The activation keeps the wide matrix from being fused away.
        wide = keras.layers.ReLU()(layer(x))
        model = kprep.Model(x, keras.layers.Dense(1, kernel_initializer="ones")(wide))
        assert len(model.weights[0].value.devices()) == 2
        assert model(IDS).tolist() == [[3]] * 8


def rows_stay_on_their_devices(jax):
    hot, counts = kprep.CategoryEncoding(30), kprep.CategoryEncoding(30, "count")
    functions = [lambda x: hot(x), lambda x: counts(x, count_weights=x * 0 + 1.0)]
    for kind in (jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit):
        mesh = jax.sharding.Mesh(jax.local_devices(), ("batch",), axis_types=(kind,))
        ids = jax.device_put(IDS, jax.NamedSharding(mesh, jax.P("batch")))
        by_shard = jax.shard_map(
            functions[0], mesh=mesh, in_specs=jax.P("batch"), out_specs=jax.P("batch")
        )
        for function in [*functions, by_shard]:
            compiled = jax.jit(function).lower(ids).compile()
            result = compiled(ids)
            assert [part.data.shape for part in result.addressable_shards] == [(4, 30)] * 2
            assert not re.search(r"all-reduce", compiled.as_text())
            np.testing.assert_array_equal(result, multi_hot(IDS, 30))


def rows_that_this_process_gets(rank):
    """Prints them: those of two epochs of `fit`, and its shard of `to_dataset`."""
    np.random.seed(rank)
    table = {"x": np.arange(32), "y": np.arange(32)}
    shard = kprep.to_dataset(table, 4, shuffle=True).shard(2, rank)
    keras.distribution.set_distribution(keras.distribution.DataParallel())
    model, seen = small_model(kprep.Hashing(3, output_mode="one_hot"), "int32"), []

    model.make_train_function()
    step = model.train_function
    model.train_function = lambda state, batches: step(state, noted(batches))

    def noted(batches):
        for batch in batches:
            seen.extend(x for part in batch[1].addressable_shards for x in part.data.tolist())
            yield batch

    model.fit(table, "y", batch_size=4, epochs=2, verbose=0)
    for epoch in np.reshape(seen, (2, -1)).astype(int):
        print("\nrows", *epoch, flush=True)
    print("rows", *np.concatenate([batch["x"] for batch in shard]), flush=True)


def tensorflow():
    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    learned_arrays_follow_the_graph(strategy)
    distributed_datasets_are_read(strategy)


def learned_arrays_follow_the_graph(strategy):
    layer = kprep.IntegerLookup(vocabulary=[7, 5])
    values = tf.constant([5, 7, 9], tf.int64)

    def on(device):
        function = tf.function(lambda x: layer(x), jit_compile=True)

        def run():
            with tf.device(device):
                return function(values).numpy().tolist()

        return run

    step = tf.function(lambda: layer(values))
    replicated = tf.function(lambda: strategy.run(step))
    assert [x.numpy().tolist() for x in replicated().values] == [[2, 1, 0]] * 2
    assert {x.device[-5:] for x in layer.traced_state.variables} == {"CPU:0", "CPU:1"}
    runs = [on("CPU:1"), on("CPU:0")]
    assert [run() for run in runs] == [[2, 1, 0]] * 2
    layer.set_vocabulary([9, 5, 7])
    assert [run() for run in runs] == [[2, 3, 1]] * 2
    assert [x.numpy().tolist() for x in replicated().values] == [[2, 3, 1]] * 2

    layer = kprep.IntegerLookup(vocabulary=[7, 5])
    runs = [on("CPU:1"), on("CPU:0")]
    assert [run() for run in runs] == [[2, 1, 0]] * 2

    layer = kprep.Discretization([6, 8])
    with tf.device("CPU:1"):
        tf.data.Dataset.from_tensors(values).map(layer)
    assert {x.device[-5:] for x in layer.traced_state.variables} == {"CPU:0"}


def distributed_datasets_are_read(strategy):
    cities = np.array([["Oslo"], ["Lima"], ["Oslo"], ["Pune"], ["Oslo"]])
    labels = np.arange(5, dtype="float32")
    plain = tf.data.Dataset.from_tensor_slices(({"x": cities}, labels)).batch(4)
    spread = strategy.experimental_distribute_dataset(plain)
    space = kprep.FeatureSpace({"x": "string_categorical"})
    # The last batch leaves one replica no rows.
    space.adapt(spread)
    lookup = space.preprocessors["x"]
    assert lookup.get_vocabulary() == ["[UNK]", "Oslo", "Pune", "Lima"]

    lists = tf.data.Dataset.from_tensor_slices(tf.ragged.constant([[4, 4], [], [6]])).batch(2)
    numbers = kprep.IntegerLookup()
    numbers.adapt(strategy.distribute_datasets_from_function(lambda _: lists))
    assert numbers.get_vocabulary() == [-1, 4, 6]

    with strategy.scope():
        layer = kprep.StringLookup(vocabulary=["Oslo", "Lima"], output_mode="one_hot")
        model = small_model(layer, "string")
    # Keras weighs replicas alike, so only even batches train as they would on one device.
    even = strategy.experimental_distribute_dataset(plain.take(1))
    model.fit(even, verbose=0, shuffle=False)

    hot, weights = np.eye(3)[[1, 2, 1, 0, 1]], np.array([1.0, 1.0, 1.0, 0.0])
    rows = np.column_stack([hot, np.ones(5)])
    weights -= 0.1 * 2 * (rows[:4] @ weights - labels[:4]) @ rows[:4] / 4
    np.testing.assert_allclose(model.predict(spread, verbose=0).ravel(), rows @ weights, rtol=1e-5)
    loss = np.mean((rows @ weights - labels)[:4] ** 2)
    np.testing.assert_allclose(model.evaluate(even, verbose=0), loss, rtol=1e-5)


def entry_points():
    table = {"x": [1, 2]}
    for start in (
        lambda: kprep.to_tf(table),
        lambda: kprep.from_tf([1, 2]),
        lambda: kprep.encode([1], "one_hot", 2),
        lambda: kprep.to_dataset(table, 1),
        lambda: kprep.Hashing(2)(["a"]),
        lambda: kprep.FeatureSpace.from_data(table),
    ):
        process = multiprocessing.get_context("fork").Process(target=hides_gpus, args=(start,))
        process.start()
        process.join()
        assert process.exitcode == 0


def hides_gpus(start):
    hidden = []

    def hide(devices, kind):
        # Like hiding a real GPU, this is refused once TensorFlow has started.
        tf.config.threading.set_inter_op_parallelism_threads(3)
        hidden.append((devices, kind))

    tf.config.set_visible_devices = hide
    start()
    assert hidden == [([], "GPU")]


if __name__ == "__main__":
    name, *arguments = sys.argv[1:]
    {"jax": jax_, "tensorflow": tensorflow, "entry_points": entry_points}[name](*arguments)
    if name != "jax":
        print("done")
