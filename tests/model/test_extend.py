"""`kprep.extend`."""

import keras
import numpy as np
import pandas as pd
import pytest
from keras import layers, optimizers

import kprep

from helpers import arr, dtype_policy, run_python

OLD = pd.DataFrame(
    {
        "city": ["Oslo", "Rome", "Oslo", "Atlantis"],
        "shop": [7, 9, 9, 4],
        "tags": [["a", "b"], ["b"], [], ["z"]],
        "age": [20.0, 30.0, 40.0, 50.0],
    }
)
NEW = pd.DataFrame(
    {
        "city": ["Bern", "Lima", "Lima", "Oslo", None],
        "shop": [2**40 + 1, 7, 12, 12, 9],
        "tags": [["a", "c"], ["d", "d"], [], ["b"], ["c", None]],
        "age": [25.0, 35.0, 45.0, 55.0, 65.0],
    }
)
make = kprep.FeatureSpace


def labels(table):
    return np.arange(len(table), dtype="float32")[:, None]


def predictions(model, x):
    return arr(model(x))


def extended(model, x, **options):
    """The grown model, after a check that it and the old one predict as that did."""
    before = predictions(model, x)
    grown = kprep.extend(model, x, **options)
    np.testing.assert_array_equal(predictions(model, x), before)
    np.testing.assert_allclose(predictions(grown, x), before, rtol=1e-5, atol=1e-6)
    return grown


def cities(**options):
    return kprep.StringLookup(vocabulary=["Oslo", "Rome"], name="city", **options)


def embedded(lookup=None, rows=3, **options):
    city = keras.Input((1,), dtype="string")
    vectors = layers.Embedding(rows, 2, name="table", **options)((lookup or cities())(city))
    return kprep.Model(city, layers.Dense(1)(layers.Flatten()(vectors)))


def on_space(features, head=None, **options):
    space = make(features, name="space", **options)
    space.adapt(OLD[:3])
    outputs = (head or layers.Dense(2, name="dense"))(space.get_encoded_features())
    return kprep.Model(space.get_inputs(), outputs)


def table_of(model):
    return model.get_layer("table").embeddings.numpy()


def test_new_tokens_follow_the_old_ids_and_start_from_the_unknown_row():
    model = embedded()
    grown = extended(model, NEW["city"])
    assert grown.get_layer("city").get_vocabulary() == ["[UNK]", "Oslo", "Rome", "Lima", "Bern"]
    assert model.get_layer("city").vocabulary_size() == 3
    np.testing.assert_array_equal(table_of(grown), table_of(model)[[0, 1, 2, 0, 0]])
    assert not grown.compiled


def test_each_token_starts_from_its_own_unknown_bucket():
    lookup, tokens = cities(num_oov_indices=3, mask_token=""), [f"t{n}" for n in range(9)]
    model = embedded(lookup, 6)
    grown = extended(model, [*tokens, ""])
    added = grown.get_layer("city").get_vocabulary()[6:]
    assert sorted(added) == tokens
    buckets = arr(lookup(added))
    assert len(set(buckets)) == 3
    np.testing.assert_array_equal(table_of(grown)[6:], table_of(model)[buckets])


@pytest.mark.parametrize(
    ("options", "rows", "added", "height"),
    [
        ({"min_frequency": 2}, 3, ["Lima"], 4),
        ({"max_tokens": 4}, 3, ["Lima"], 4),
        ({"max_tokens": 3}, 3, [], 3),
        ({}, 9, ["Lima", "Bern"], 9),
    ],
)
def test_the_lookups_limits_hold_and_spare_rows_are_used(options, rows, added, height):
    grown = extended(embedded(cities(**options), rows), NEW["city"])
    assert grown.get_layer("city").get_vocabulary()[3:] == added
    assert len(table_of(grown)) == height


def test_a_feature_space_grows_the_kernel_between_its_features():
    features = {"age": "float_normalized", "city": "string_categorical"}
    features |= {
        "shop": "integer_categorical",
        "tags": make.string_categorical(None, 1, "multi_hot"),
    }
    model = on_space(features)
    grown = extended(model, NEW)
    old, new = (one.get_layer("space").get_feature_names_out().tolist() for one in (model, grown))
    assert set(new) - set(old) == {
        *("city=Bern", "city=Lima", "shop=12", f"shop={2**40 + 1}", "tags=c", "tags=d")
    }
    unknown = {"city": "city=[UNK]", "shop": "shop=-1", "tags": "tags=[UNK]"}
    sources = [old.index(name if name in old else unknown[name[:4]]) for name in new]
    kernels = [one.get_layer("dense").kernel.numpy() for one in (model, grown)]
    np.testing.assert_array_equal(kernels[1], kernels[0][sources])


def wide_and_deep(encoded):
    joined = layers.Concatenate()([encoded["age"], layers.Dropout(0.5)(encoded["city"])])
    deep = keras.Sequential([keras.Input((4,)), layers.Dense(3, "relu"), layers.Dense(1)])(joined)
    shop = layers.Flatten()(layers.Embedding(3, 1)(encoded["shop"]))
    return deep + layers.Dense(1, lora_rank=1)(joined) + layers.Lambda(lambda x: 2 * x)(shop)


def test_features_that_are_apart_may_feed_several_layers_and_nested_models():
    features = {"age": "float_normalized", "city": "string_categorical"}
    features["shop"] = make.integer_categorical(output_mode="int")
    model = on_space(features, wide_and_deep, output_mode="dict")
    model.set_weights([np.random.normal(size=w.shape) ** 2 for w in model.get_weights()])
    assert extended(model, NEW).count_params() == model.count_params() + 2 * (3 + 1 + 1) + 2


TEXTS = ["good day", "a good, good night", "night night owl", ""]
CHAINS = {
    "tf_idf": lambda: [kprep.TextVectorization(output_mode="tf_idf", ngrams=2)],
    "padded": lambda: [kprep.TextVectorization(9, output_mode="count", pad_to_max_tokens=True)],
    "sparse": lambda: [kprep.TextVectorization(output_mode="count", sparse=True)],
    "encoded": lambda: [kprep.TextVectorization(), kprep.CategoryEncoding(4, "count")],
    "pipeline": lambda: [
        kprep.Pipeline([kprep.TextVectorization(), kprep.CategoryEncoding(4, "count")])
    ],
    "masked": lambda: [
        kprep.TextVectorization(),
        layers.Embedding(4, 2, mask_zero=True),
        layers.GlobalAveragePooling1D(),
    ],
    "bag": lambda: [kprep.TextVectorization(), kprep.EmbeddingBag(4, 2, "mean", mask_zero=True)],
    "one_hot_steps": lambda: [
        kprep.TextVectorization(output_sequence_length=3),
        kprep.CategoryEncoding(4, "one_hot"),
        layers.Flatten(),
    ],
}


def text_layer(model):
    first = model.layers[0]
    return first.layers[0] if isinstance(first, kprep.Pipeline) else first


@pytest.mark.parametrize("name", CHAINS)
def test_a_sequential_on_text_keeps_its_predictions(name):
    model = kprep.Sequential([*CHAINS[name](), layers.Dense(2)])
    text_layer(model).adapt(["good day", "good"])
    grown = extended(model, TEXTS)
    assert type(grown) is kprep.Sequential
    assert {"night", "owl"} <= set(text_layer(grown).get_vocabulary())


def test_a_table_that_two_inputs_share_grows_by_the_tokens_of_both():
    lookup, table = cities(), layers.Embedding(3, 2, name="table")
    inputs = {name: keras.Input((1,), dtype="string", name=name) for name in ("here", "there")}
    ids = keras.Input((1,), dtype="int64")
    tower = keras.Model(ids, layers.Flatten()(table(ids)))
    there = layers.Flatten()(table(lookup(inputs["there"])))
    model = kprep.Model(inputs, {"near": layers.Dot(1)([tower(lookup(inputs["here"])), there])})
    x = {"here": ["Bern", "Oslo"], "there": ["Rome", "Lima"]}
    grown = kprep.extend(model, x)
    np.testing.assert_allclose(arr(grown(x)["near"]), arr(model(x)["near"]))
    assert [weight.shape for weight in grown.weights] == [(5, 2)]


@pytest.mark.parametrize("by_rows", [False, True])
def test_training_goes_on_as_it_would_have_and_then_tells_new_tokens_apart(by_rows):
    model = embedded()
    for_tables = {"embedding_optimizer": optimizers.Adam(0.1)} if by_rows else {}
    metrics = [keras.metrics.MeanAbsoluteError()]
    model.compile(optimizers.Adam(0.1), lambda y, p: (y - p) ** 2, metrics=metrics, **for_tables)
    model.train_on_batch(OLD["city"], labels(OLD))
    grown = extended(model, NEW["city"])
    assert grown.optimizer is not model.optimizer
    for one in (model, grown):
        one.reset_metrics()
    logs = [one.train_on_batch(OLD["city"], labels(OLD)) for one in (model, grown)]
    assert logs[0] == pytest.approx(logs[1])
    np.testing.assert_allclose(table_of(grown)[:3], table_of(model), rtol=1e-5)
    np.testing.assert_allclose(grown.get_weights()[1], model.get_weights()[1], rtol=1e-5)
    grown.train_on_batch(["Bern", "Lima"], np.array([[5.0], [-5.0]]))
    assert len(set(predictions(grown, ["Bern", "Lima", "Nowhere"]).ravel())) == 3


def test_a_loaded_model_grows_and_the_result_saves_and_grows_again(tmp_path):
    model = on_space({"city": "string_categorical"})
    model.compile("adam", "mse")
    model.train_on_batch(OLD, labels(OLD))
    for day in (NEW[:1], NEW[1:]):
        model.save(tmp_path / "m.keras")
        model = extended(kprep.load_model(tmp_path / "m.keras"), day)
    lookup = model.get_layer("space").preprocessors["city"]
    assert lookup.get_vocabulary()[3:] == ["Bern", "Lima"]
    assert int(model.optimizer.iterations.numpy()) == 1


def slots(model, role):
    found = (v for v in model.optimizer.variables if v.name.endswith(f"embeddings_{role}"))
    return next(found).numpy()


@pytest.mark.parametrize(
    ("optimizer", "role", "start"),
    [
        (lambda: optimizers.Adagrad(initial_accumulator_value=0.25), "accumulator", 0.25),
        (lambda: optimizers.Adam(use_ema=True), "average", None),
        (lambda: optimizers.Ftrl(0.5), "linear", None),
    ],
)
def test_a_new_rows_state_starts_afresh_unless_it_holds_the_weights(optimizer, role, start):
    model = embedded()
    model.compile(optimizer(), "mse")
    model.train_on_batch(OLD["city"][1:], labels(OLD)[1:])
    old, new = slots(model, role), slots(kprep.extend(model, NEW["city"]), role)
    np.testing.assert_array_equal(new[:3], old)
    assert (old[0] != start).all() and old[0].all()
    np.testing.assert_array_equal(new[3:], np.full((2, 2), old[0] if start is None else start))


def test_mixed_precision_keeps_its_loss_scale():
    with dtype_policy("mixed_float16"):
        model = embedded()
    model.compile("adam", "mse")
    model.train_on_batch(OLD["city"], 100 * labels(OLD))
    grown = extended(model, NEW["city"])
    assert float(arr(grown.optimizer.scale_loss(1.0))) == 2**14
    assert grown.get_layer("table").compute_dtype == "float16"


def test_frozen_and_pretrained_layers_and_keras_own_statistics_are_kept():
    start = keras.initializers.Constant(np.arange(6.0).reshape(3, 2))
    scale = layers.Normalization()
    scale.adapt(np.array([[[1.0, 2.0]], [[5.0, 9.0]]]))
    table = layers.Embedding(3, 2, start, trainable=False, name="table")
    model = kprep.Sequential([keras.Input((1,), dtype="string"), cities(), table, scale])
    assert not extended(model, NEW["city"]).trainable_weights


@pytest.mark.once(on="torch")
def test_streams_and_files_give_the_same_vocabulary(tmp_path):
    model = on_space({"city": make.string_categorical(min_frequency=2), "age": "float"})
    NEW.to_parquet(tmp_path / "new.parquet")
    for source in (tmp_path / "new.parquet", (NEW[at : at + 2] for at in range(0, 5, 2))):
        grown = kprep.extend(model, source).get_layer("space")
        assert grown.preprocessors["city"].get_vocabulary() == ["[UNK]", "Oslo", "Lima"]


def test_counts_and_statistics_stay_as_they_were():
    features = {"city": "string_categorical", "age": "float_normalized"}
    extended(on_space(features | {"seen": make.count_encoded().reading("city")}), NEW)


def test_a_fused_model_stays_fused_and_trains_on_as_it_would_have():
    features = {"age": "float_normalized", "city": "string_categorical"}
    model = on_space(features | {"shop": make.integer_hashed(500)})
    model.compile(optimizers.Adagrad(0.1), "mse")
    model.train_on_batch(OLD, labels(OLD))
    grown = extended(model, NEW)
    for one in (model, grown):
        assert max(x.shape[1] for x in kprep.split(one, compact=True)[0](NEW).values()) < 32
        one.train_on_batch(OLD, labels(OLD))
    old, new = (one.get_layer("dense").kernel.numpy() for one in (model, grown))
    # After the age and the three ids of the city come its two new ones.
    np.testing.assert_allclose(np.delete(new, [4, 5], 0), old, rtol=1e-5)


def sales(seed, cities, shops):
    rng = np.random.default_rng(seed)
    shop, city = rng.integers(0, shops, 300), rng.integers(0, cities, 300)
    sold = np.where(rng.random(300) < 0.1 + 0.8 * (shop % 2), "yes", "no")
    return pd.DataFrame({"city": [f"c{n}" for n in city], "shop": [f"s{n}" for n in shop]}).assign(
        sold=sold
    )


def test_a_space_from_a_label_keeps_its_encodings_and_classes():
    monday, tuesday = sales(0, 3, 40), sales(1, 5, 50)
    space = make.from_data(monday, label="sold")
    model = kprep.Sequential([space, layers.Dense(1, "sigmoid")])
    model.compile("adam", "binary_crossentropy")
    grown = extended(model, tuesday)
    own = grown.layers[0].preprocessors
    assert own["city"].vocabulary_size() == 6
    for name, kind in (("shop", kprep.TargetEncoding), ("shop_count", kprep.CountEncoding)):
        assert type(own[name]) is kind
        old = space.preprocessors[name]
        np.testing.assert_array_equal(arr(own[name](tuesday["shop"])), arr(old(tuesday["shop"])))
    assert grown.layers[0].classes == ["no", "yes"]
    assert np.isfinite(grown.fit(tuesday, "sold", batch_size=300, verbose=0).history["loss"][0])

    before = predictions(model, tuesday)
    own["shop"].adapt(tuesday["shop"], tuesday["sold"])
    assert arr(own["shop"](["s44"])) < arr(own["shop"](["new"])) < arr(own["shop"](["s45"]))
    np.testing.assert_array_equal(predictions(model, tuesday), before)


def crossed():
    features = {"city": "string_categorical", "shop": "integer_categorical"}
    return on_space(features | {"age": make.float_discretized(2)}, crosses=[("city", "age")])


def test_a_crossed_feature_is_refused_unless_skipped_or_let_change():
    model = crossed()
    with pytest.raises(ValueError, match=r"'city' reach the cross 'city_X_age'.*skip=\['city'\]"):
        kprep.extend(model, NEW)
    lookups = extended(model, NEW, skip=["city"]).get_layer("space").preprocessors
    assert [lookups[name].vocabulary_size() for name in ("city", "shop")] == [3, 5]
    grown = kprep.extend(model, NEW, exact=False)
    assert grown.get_layer("space").preprocessors["city"].vocabulary_size() == 5
    np.testing.assert_allclose(predictions(grown, OLD), predictions(model, OLD), atol=1e-6)


@pytest.mark.parametrize("tags", [["c", "d"], ["c", "c", "rare"]])
def test_multi_hot_is_refused_where_unknown_tokens_shared_a_column(tags):
    table = {"tags": [["a"], tags, ["d"], ["c"]]}
    model = on_space({"tags": make.string_categorical(None, 1, "multi_hot", min_frequency=2)})
    with pytest.raises(ValueError, match="'tags' are multi-hot.*exact=False"):
        kprep.extend(model, table)
    extended(on_space({"tags": make.string_categorical(None, 1, "count", min_frequency=2)}), table)


def after_lookup(rest, lookup=None):
    city = keras.Input((1,), dtype="string")
    return kprep.Model(city, rest((lookup or cities())(city), city))


def two_lookups(ids, city):
    table = layers.Embedding(3, 1, name="table")
    return table(ids) + table(kprep.StringLookup(vocabulary=["Rome", "Oslo"], name="other")(city))


def normalized(hot, _):
    return layers.Dense(1)(layers.BatchNormalization(name="norm")(hot))


@pytest.mark.once(on="torch")
@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: after_lookup(lambda ids, _: ids), "'city' reach the model's output"),
        (lambda: after_lookup(lambda ids, _: layers.Dense(1, name="d")(ids)), "reach Dense 'd'"),
        (lambda: after_lookup(lambda ids, _: keras.ops.greater(ids, 1)), "reach Greater"),
        (lambda: after_lookup(two_lookups), "'table', which also takes other ids"),
        (lambda: after_lookup(normalized, cities(output_mode="one_hot")), "Normalization 'norm'"),
        (lambda: embedded(rows=2), "2 rows for 3 ids"),
        (lambda: embedded(cities(num_oov_indices=0)), "'city' got 'Bern', which is not in its"),
        (lambda: embedded(kprep.Hashing(3)), "no vocabulary to grow"),
    ],
)
def test_what_cannot_keep_its_predictions_is_refused_by_name(build, message):
    with pytest.raises(ValueError, match=message):
        kprep.extend(build(), ["Bern", "Oslo"])


@pytest.mark.once(on="torch")
def test_mistaken_calls_are_refused():
    model = embedded()
    with pytest.raises(ValueError, match=r"skip=\['town'\].* are \['city'\]"):
        kprep.extend(model, ["Bern"], skip="town")
    with pytest.raises(ValueError, match="no rows"):
        kprep.extend(model, iter([]))
    with pytest.raises(TypeError, match="Pass a kprep.Model"):
        kprep.extend(keras.Sequential([layers.Dense(1)]), ["Bern"])
    model.compile(optimizers.Adafactor(), "mse")
    model.optimizer.build(model.trainable_variables)
    with pytest.raises(ValueError, match="state of Adafactor"):
        kprep.extend(model, ["Bern"])


@pytest.mark.once(on="torch")
def test_a_layer_that_hides_state_from_its_config_is_caught():
    class Shifted(layers.Layer):
        shift = 0.0

        def call(self, x):
            return x + self.shift

    shifted = Shifted()
    shifted.shift = 3.0
    model = after_lookup(lambda ids, _: shifted(layers.Embedding(3, 1)(ids)))
    with pytest.raises(ValueError, match="predictions differ by up to 3"):
        kprep.extend(model, ["Bern"])


FILMS = {"film": ["Up", "Jaws", "Up"], "seen": [["Jaws"], [], ["Up", "Heat"]], "age": [1, 2, 4]}
MORE_FILMS = {"film": ["Big", "Up"], "seen": [["Up", "Elf"], ["Big", "Elf"]], "age": [3, 2]}


def recommender(seen, **options):
    film = make.embedding(make.string_categorical(), table="films")
    space = make({"film": film, "seen": seen, "age": "float_normalized"}, name="space", **options)
    space.adapt(FILMS)
    encoded = space.get_encoded_features()
    if isinstance(encoded, dict):
        history = layers.GlobalAveragePooling1D()(encoded["seen"])
        encoded = layers.Concatenate()([encoded["film"], history, encoded["age"]])
    return kprep.Model(space.get_inputs(), layers.Dense(1)(encoded))


def seen_films(mode, **options):
    return make.embedding(make.string_categorical(output_mode=mode), table="films", **options)


@pytest.mark.parametrize("has_history", [False, True])
def test_a_feature_spaces_shared_table_grows_and_trains_on_by_rows(has_history):
    if has_history:
        model = recommender(seen_films("multi_hot", history=3), output_mode="dict")
    else:
        model = recommender(seen_films("count"))
    model.compile("sgd", "mse", embedding_optimizer=optimizers.Adam(0.1))
    model.train_on_batch(FILMS, np.ones((3, 1)))
    grown = extended(model, MORE_FILMS)
    old, new = (
        one.get_layer("space").get_embeddings("films").to_pydict() for one in (model, grown)
    )
    assert new["token"] == [*old["token"], "Elf", "Big"]
    assert new["vector"] == old["vector"] + 2 * old["vector"][:1]
    grown.train_on_batch(MORE_FILMS, np.ones((2, 1)))
    after = grown.get_layer("space").get_embeddings("films").to_pydict()["vector"]
    pairs = zip(new["token"], after, new["vector"], strict=True)
    # Padding reads the unknown row, and must not move it.
    assert {token for token, now, before in pairs if now != before} == {"Up", "Big", "Elf"}


def test_a_pooled_set_with_two_new_tokens_is_refused():
    with pytest.raises(ValueError, match="'film' are multi-hot"):
        kprep.extend(recommender(seen_films("multi_hot")), MORE_FILMS)


def test_one_hot_features_beside_embeddings_grow_and_count_each_token_once():
    seen = make.string_categorical(output_mode="count", min_frequency=2)
    extended(recommender(seen), MORE_FILMS)
    cross = make.embedding(make.cross(["film", "seen"], 4, "count"))
    grown = kprep.extend(recommender(seen, crosses=[cross]), MORE_FILMS, exact=False)
    assert grown.get_layer("space").preprocessors["seen"].get_vocabulary() == ["[UNK]", "Elf"]


ON_SEVERAL_DEVICES = """
import keras, numpy as np, kprep
keras.distribution.set_distribution(keras.distribution.DataParallel())
make = kprep.FeatureSpace
space = make({"film": make.embedding(make.string_categorical()), "city": "string_categorical"})
old = {"film": ["Up", "Elf"], "city": ["Oslo", "Oslo"]}
new = {"film": ["Up", "Big"], "city": ["Rome", "Oslo"]}
space.adapt(old)
model = kprep.Model(space.get_inputs(), keras.layers.Dense(1)(space.get_encoded_features()))
model.compile("adam", "mse", embedding_optimizer="adagrad")
model.fit(old, np.ones(2), verbose=0)
grown = kprep.extend(model, new)
np.testing.assert_allclose(grown.predict(new, verbose=0), model.predict(new, verbose=0), 1e-5)
grown.fit(new, np.ones(2), verbose=0)
print(len(grown.weights[0].value.sharding.device_set), grown.optimizer.iterations.numpy())
"""


@pytest.mark.only("jax")
def test_a_model_grows_and_trains_on_under_data_parallel():
    devices = "--xla_force_host_platform_device_count=2"
    assert run_python("-c", ON_SEVERAL_DEVICES, XLA_FLAGS=devices).split()[-2:] == ["2", "2"]
