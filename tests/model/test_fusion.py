"""The oracle is the dense core that `split` gives, on the same weights or on a twin's."""

import pickle

import keras
import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
import tensorflow as tf
from keras import layers

import kprep
from kprep import FeatureSpace
from kprep.model import feeds
from kprep.model.batching import ENCODED

from helpers import adapted, arr, dtype_policy, in_tf_data

ROWS = 24
WORDS = ["a", "b", "c", "d"]


def table(rows=ROWS):
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "city": rng.choice(["Oslo", "Rome", "Pune", None], rows),
            "user": rng.choice([5, 7, 2**40], rows),
            "age": np.where(rng.random(rows) < 0.2, np.nan, rng.normal(40, 9, rows)),
            "spot": rng.normal(size=(rows, 2)).tolist(),
            "tags": [["a", "b", "a", None, "c"][: n % 6] for n in range(rows)],
            "seen": [[3, 3, 9][: n % 4] for n in range(rows)],
            "note": [" ".join(rng.choice(WORDS, n % 5)) for n in range(rows)],
        }
    )


def space_for(data, **options):
    words = kprep.TextVectorization(output_mode="tf_idf")
    features = {
        "city": "string_categorical",
        "user": FeatureSpace.integer_hashed(300),
        "age": "float_normalized",
        "spot": FeatureSpace.float_normalized(size=2),
        "tags": FeatureSpace.string_categorical(output_mode="multi_hot"),
        "seen": FeatureSpace.integer_categorical(output_mode="count"),
        "note": FeatureSpace.feature("string", words, "float"),
    }
    crosses = [("city", "user"), ("city", "tags")]
    return adapted(FeatureSpace(features, crosses=crosses, crossing_dim=90, **options), data)


def wide_and_deep(data, **dense_options):
    keras.utils.set_random_seed(0)
    space = space_for(data)
    x = space.get_encoded_features()
    deep = layers.Dense(1)(layers.Dense(3, "tanh", name="first", **dense_options)(x))
    return kprep.Model(space.get_inputs(), deep + layers.Dense(1, use_bias=False)(x))


def crossing(model, x):
    """The shapes of what the model's steps get."""
    preprocess, _ = model.running_halves(x)
    return [tuple(part.shape[1:]) for part in keras.tree.flatten(preprocess(x))]


def assert_fused(model, x, width):
    assert max(np.prod(shape) for shape in crossing(model, x)) < width / 4


def assert_equals_dense(model, x, tolerance=1e-5):
    preprocess, core = kprep.split(model)
    got, want = model(x), core(preprocess(x))
    for ours, theirs in zip(*map(keras.tree.flatten, (got, want)), strict=True):
        assert (ours.dtype, tuple(ours.shape)) == (theirs.dtype, tuple(theirs.shape))
        np.testing.assert_allclose(arr(ours), arr(theirs), atol=tolerance, rtol=tolerance)


def assert_trains_as_dense(build, x, optimizer="adam", tolerance=1e-5, **options):
    model, (preprocess, twin) = build(), kprep.split(build())
    y = np.linspace(-1, 1, ROWS, dtype="float32")
    histories = []
    for one, data in ((model, x), (twin, keras.tree.map_structure(arr, preprocess(x)))):
        one.compile(optimizer if isinstance(optimizer, str) else optimizer(), "mse", **options)
        histories.append(one.fit(data, y, 12, epochs=2, shuffle=False, verbose=0).history["loss"])
    np.testing.assert_allclose(*histories, rtol=tolerance * 10)
    for ours, theirs in zip(model.trainable_weights, twin.trainable_weights, strict=True):
        np.testing.assert_allclose(arr(ours), arr(theirs), atol=tolerance)
    return model


def test_a_dense_layer_gives_the_sum_of_the_rows_that_ids_light():
    kernel = keras.initializers.Constant(np.arange(200.0)[:, None] + 1)
    dense = layers.Dense(1, kernel_initializer=kernel)
    rows = [[3, 3, 199], [], [0]]
    for mode, want in (("multi_hot", [204, 0, 1]), ("count", [208, 0, 1])):
        model = kprep.Sequential([kprep.CategoryEncoding(200, mode), dense])
        assert model.predict(rows, verbose=0)[:, 0].tolist() == want
        assert_fused(model, rows, 200)


def test_every_kind_of_feature_trains_as_the_matrix_does():
    data = table()
    options = {
        "kernel_regularizer": "l2",
        "activity_regularizer": "l1",
        "kernel_constraint": keras.constraints.MaxNorm(0.5),
    }
    model = assert_trains_as_dense(lambda: wide_and_deep(data, **options), data)
    assert_fused(model, data, 480)
    assert_equals_dense(model, data)
    assert_equals_dense(model, data.iloc[5].to_dict())
    assert tuple(model(data[:0]).shape) == (0, 1)


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda: keras.optimizers.Adagrad(0.1, clipvalue=0.01),
        lambda: keras.optimizers.SGD(0.1, momentum=0.9, global_clipnorm=0.1, weight_decay=0.1),
    ],
    ids=["adagrad", "momentum"],
)
def test_the_gradients_of_repeated_ids_add_up_before_the_optimizer_sees_them(optimizer):
    def build():
        keras.utils.set_random_seed(0)
        start = keras.Input((1,), dtype="int64")
        return kprep.Sequential([start, kprep.CategoryEncoding(200, "one_hot"), layers.Dense(1)])

    assert_trains_as_dense(build, np.arange(ROWS) % 3, optimizer)


def test_lora_takes_effect_after_the_model_is_made():
    def build():
        model = wide_and_deep(data)
        model.get_layer("first").enable_lora(2, b_initializer="ones")
        return model

    data = table()
    assert_fused(assert_trains_as_dense(build, data), data, 480)


@pytest.mark.parametrize("policy", ["mixed_bfloat16", "mixed_float16"])
def test_mixed_precision(policy):
    def optimizer():
        return keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), initial_scale=64.0)

    data = table()
    with dtype_policy(policy):
        model = assert_trains_as_dense(lambda: wide_and_deep(data), data, optimizer, 4e-3)
    assert_fused(model, data, 480)
    assert_equals_dense(model, data, 2e-2)


def test_a_gradient_in_16_bits_adds_up_in_32():
    dense = layers.Dense(1, use_bias=False, kernel_initializer="zeros", dtype="mixed_bfloat16")
    model = kprep.Sequential([kprep.CategoryEncoding(200, "one_hot"), dense])
    model.compile(keras.optimizers.SGD(1.0), lambda y, x: keras.ops.sum(x, -1))
    model.train_on_batch(np.zeros(2048, "int64"), np.zeros(2048))
    assert arr(dense.kernel)[0, 0] == -1


def test_a_quantized_layer_gets_its_matrix():
    data = table()
    model = wide_and_deep(data)
    before = arr(model(data))
    model.get_layer("first").quantize("int8")
    assert_equals_dense(model, data)
    assert 0 < np.abs(arr(model(data)) - before).max() < 0.1


def test_layers_that_are_joined_by_hand():
    def build():
        keras.utils.set_random_seed(0)
        city = keras.Input((1,), dtype="string", name="city")
        pair = keras.Input((2,), dtype="int64", name="pair")
        size = keras.Input((2,), name="size")
        hot = kprep.StringLookup(vocabulary=["Oslo", "Rome"], output_mode="one_hot")(city)
        both = layers.Flatten()(kprep.Hashing(150, output_mode="one_hot")(pair))
        learned = layers.Flatten()(layers.Embedding(9, 2)(pair))
        joined = layers.Concatenate()([size, keras.ops.cast(hot, "float32"), learned])
        tower = keras.Sequential([layers.Dense(2, "tanh"), layers.Dense(1)])
        output = tower(keras.ops.concatenate([both, joined], 1))
        return kprep.Model({"city": city, "pair": pair, "size": size}, output)

    numbers = np.arange(2 * ROWS).reshape(-1, 2)
    x = {"city": table()["city"], "pair": numbers % 9, "size": numbers / 40}
    assert_fused(assert_trains_as_dense(build, x), x, 300)


def test_a_few_single_numbers_cross_among_the_cells():
    def build():
        keras.utils.set_random_seed(0)
        features = {"age": "float", "user": FeatureSpace.integer_hashed(300), "z": "float"}
        return kprep.Sequential([FeatureSpace(features), layers.Dense(1)])

    x = {"age": np.linspace(-2, 2, ROWS), "user": table()["user"], "z": np.arange(ROWS) % 2}
    model = assert_trains_as_dense(build, x)
    assert crossing(model, x) == [(3,), (3,)]
    assert np.isnan(arr(model({"age": [1, None], "user": [1, 1], "z": [0, 0]}))).tolist() == [
        [False],
        [True],
    ]
    with pytest.raises(ValueError, match="'age'"):
        model({"age": [[1.0, 2.0]], "user": [1], "z": [0]})


def test_the_features_of_a_dict_fuse_one_by_one():
    data = table()
    space = space_for(data, output_mode="dict")
    x = space.get_encoded_features()
    shared = layers.Dense(2)
    outputs = [shared(x["city_X_user"]), shared(x["city_X_tags"]), x["age"]]
    outputs.append(layers.Dense(1)(layers.Concatenate()(list(x.values()))))
    model = kprep.Model(space.get_inputs(), outputs)
    assert_equals_dense(model, data)
    preprocess, core = kprep.split(model, compact=True)
    encoded = preprocess(data)
    assert max(part.shape[1] for part in encoded.values()) < 30
    for got, want in zip(core(encoded), model(data), strict=True):
        np.testing.assert_allclose(arr(got), arr(want), atol=1e-5)


def test_a_sequence_of_one_hot_vectors():
    start = keras.Input((3,), dtype="int64")
    hot = kprep.CategoryEncoding(200, "one_hot", out_of_range="ignore")
    model = kprep.Sequential([start, hot, layers.Dense(2, "softmax")])
    x = [[0, 199, -1], [5, 5, 7]]
    assert_fused(model, x, 200)
    for given in (x, tf.ragged.constant(x), tf.sparse.from_dense(x)):
        assert_equals_dense(model, given)


def test_any_other_reader_still_gets_the_matrix():
    class Doubling(layers.Dense):
        def call(self, inputs):
            return super().call(2 * inputs)

    data = table()
    space = space_for(data)
    x = space.get_encoded_features()
    halved = keras.ops.cast(x, "float16")
    outputs = [x, Doubling(2)(x), layers.Dense(2)(x), layers.Dense(2)(halved)]
    assert_equals_dense(kprep.Model(space.get_inputs(), outputs), data)


def test_lists_that_fill_their_rows_are_multiplied_as_a_matrix():
    features = {"ids": FeatureSpace.integer_hashed(130, "count"), "n": "float"}
    model = kprep.Sequential([FeatureSpace(features), layers.Dense(8)])
    assert_equals_dense(model, {"ids": [list(range(500)), [1]], "n": [0.5, 2.0]}, 1e-4)


def test_a_custom_step_gets_the_matrix():
    seen = []

    class Watching(kprep.Sequential):
        def train_step(self, *arguments):
            seen.append(arguments[-1][0][ENCODED][0].shape[1])
            return super().train_step(*arguments)

    model = Watching([kprep.Hashing(500, output_mode="one_hot"), layers.Dense(1)])
    model.compile("sgd", "mse")
    model.fit([1, 2], [0.0, 1.0], verbose=0)
    assert set(seen) == {500}


def test_compact_halves_pickle_save_and_run_in_tf_data(tmp_path):
    data = table()
    model = wide_and_deep(data)
    preprocess, core = kprep.split(model, compact=True)
    assert {id(x) for x in core.trainable_weights} == {id(x) for x in model.trainable_weights}
    core.save(tmp_path / "core.keras")
    core = keras.saving.load_model(tmp_path / "core.keras")
    preprocess, want = pickle.loads(pickle.dumps(preprocess)), arr(model(data))
    np.testing.assert_allclose(core.predict(preprocess(data), verbose=0), want, atol=1e-5)
    encoded = kprep.from_tf(in_tf_data(preprocess, kprep.to_tf(data)))
    np.testing.assert_allclose(arr(core(encoded)), want, atol=1e-5)


def test_a_saved_file_holds_nothing_of_the_fusion(tmp_path):
    data = table()
    model = wide_and_deep(data)
    assert "Fused" not in str(model.get_config())
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_fused(loaded, data, 480)
    np.testing.assert_array_equal(arr(loaded(data)), arr(model(data)))


@pytest.mark.parametrize("source", ["memory", "chunks", "stream", "tf.data"])
def test_one_long_list_pads_only_its_own_batch(source, monkeypatch):
    rows = [[n % 7] for n in range(64)]
    rows[40] = list(range(100))
    y, dense = np.arange(64, dtype="float32"), layers.Dense(1, kernel_initializer="ones")
    start = keras.Input((None,), dtype="int64")
    model = kprep.Sequential([start, kprep.CategoryEncoding(10**5), dense])
    model.compile("sgd", "mae")
    if source == "chunks":
        monkeypatch.setattr(feeds, "MOST_BYTES_AT_ONCE", 0)
    data = {
        "stream": lambda: (iter([(rows[:32], y[:32]), (rows[32:], y[32:])]),),
        "tf.data": lambda: (
            kprep.to_dataset({"x": rows, "y": y}, 32).map(lambda b: (*b.values(),)),
        ),
    }.get(source, lambda: (rows, y))()
    assert model.evaluate(*data, verbose=0) == np.abs(np.array([*map(len, rows)]) - y).mean()
    if source in ("memory", "chunks"):
        batches, _ = model._feeder("predict_step").batches(rows)
        assert [x[ENCODED][0].shape for (x,) in batches] == [(32, 1), (32, 128)]


def hashing_model():
    features = {
        "user": FeatureSpace.integer_hashed(2**20),
        "seen": FeatureSpace.integer_hashed(50, "count"),
        "size": "float",
    }
    dense = layers.Dense(1, kernel_initializer=keras.initializers.RandomNormal(0, 1))
    return kprep.Sequential([FeatureSpace(features), dense])


SERVED = {"user": [[2**40], [7]], "seen": [[1, 1, 5], []], "size": [[0.5], [-2.0]]}


@pytest.mark.only("tensorflow", "jax")
def test_a_saved_model_gathers(tmp_path, monkeypatch):
    model = hashing_model()
    preprocess, core = kprep.split(model)
    want = arr(core(preprocess(SERVED)))
    # A graph keeps this limit, and one row of the matrix would pass it.
    monkeypatch.setattr(kprep.limits, "dense_bytes", 2**20)
    model.export(tmp_path / "served", verbose=False)
    raw = kprep.to_tf(SERVED, {"size": "float64"})
    # Kept in a name, as `serve` does not keep the variables alive.
    served = tf.saved_model.load(tmp_path / "served")
    np.testing.assert_allclose(served.serve(raw), want, 1e-5)


@pytest.mark.only("tensorflow", "torch")
def test_an_onnx_graph_gathers(tmp_path):
    model, path = hashing_model(), tmp_path / "model.onnx"
    kprep.onnx.export(model, path)
    graph = onnx.shape_inference.infer_shapes(onnx.load(path)).graph
    shapes = [[n.dim_value for n in x.type.tensor_type.shape.dim] for x in graph.value_info]
    assert max(size for shape in shapes for size in shape[1:]) < 2**20
    feed = {**SERVED, "seen": [[1, 1, 5], [0] * 3], "seen.missing": [[False] * 3, [True] * 3]}
    (got,) = onnxruntime.InferenceSession(path).run(None, feed)
    preprocess, core = kprep.split(model)
    np.testing.assert_allclose(got, arr(core(preprocess(SERVED))), 1e-5)
