"""One plain record takes a short way to the core, and must arrive as a batch would."""

import keras
import numpy as np
import pytest

import kprep
from kprep import FeatureSpace as make
from kprep.model.one_record import RecordEncoder

from helpers import adapted, arr

TABLE = {
    "user": [7, 8, 2**40],
    "movie": ["Up", "Her", "Ran"],
    "tags": [["a"], [], ["b", "c"]],
    "seen": [[1, 1], [2], []],
    "city": ["Oslo", "Rome", "Oslo"],
    "age": [20.5, 30.0, 41.0],
    "shop": ["x", "y", "z"],
}
RECORD = {name: values[2] for name, values in TABLE.items()}


@pytest.fixture(scope="module", params=["one-hot", "embedded"])
def model(request):
    features = {
        "user": "integer_categorical",
        "movie": make.string_categorical(num_oov_indices=3),
        "tags": make.string_categorical(output_mode="multi_hot"),
        "seen": make.integer_categorical(output_mode="count"),
        "city": "string_categorical",
        "age": make.float_discretized(3),
        "scaled": make.float_normalized().reading("age"),
        "hashed": make.string_hashed(2000).reading("movie"),
    }
    crosses = [make.cross(("city", "age"), 7)]
    if request.param == "embedded":
        features |= {x: make.embedding(features[x], 2) for x in ("movie", "tags", "seen")}
        features["user"] = make.embedding(make.integer_categorical(), 2)
        crosses += [make.embedding(make.cross(("age", "city"), 5), 2)]
    space = adapted(make(features, crosses=crosses, required=["age"]), TABLE)
    inputs = {**space.get_inputs(), "shop": keras.Input((1,), dtype="string", name="shop")}
    ids = kprep.StringLookup(vocabulary=["x", "z"], mask_token="")(inputs["shop"])
    shop = keras.layers.Flatten()(keras.layers.Embedding(4, 2)(ids))
    return kprep.Model(inputs, keras.layers.Dense(2)(space.get_encoded_features()) + shop)


@pytest.mark.once
@pytest.mark.parametrize(
    "change",
    [
        {},
        {"user": -5, "movie": "Big", "city": "", "shop": "y"},
        {"tags": ["b", "b", "a"], "seen": [1, 2, 1], "shop": ""},
        {"tags": ["new", "a"], "seen": [9, 9, 1], "age": 25, "movie": "[UNK]"},
        {"tags": [], "age": 1e30, "other": object()},
    ],
)
def test_a_plain_record_is_encoded_as_a_table_is(model, change):
    preprocess, _ = kprep.split(model)
    record = RECORD | change
    wanted = preprocess({name: [record[name]] for name in TABLE})
    for got, want in zip(RecordEncoder(preprocess).encode(record), wanted.values(), strict=True):
        np.testing.assert_array_equal(got, arr(want), strict=True)


def test_one_record_is_predicted_as_in_a_batch(model):
    records = [RECORD, RECORD | {"movie": "Big"}, RECORD | {"tags": None, "user": np.int64(7)}]
    for record, want in zip(records, model.predict_on_batch(records), strict=True):
        for request in (record, [record]):
            np.testing.assert_allclose(model.predict_on_batch(request), [want], atol=1e-6)
            np.testing.assert_allclose(model.score(request).predictions, [want], atol=1e-6)


@pytest.mark.once
@pytest.mark.parametrize(
    "change", [{"age": float("nan")}, {"user": 1.5}, {"user": 2**70}, {"tags": ["a", 1]}]
)
def test_a_bad_record_is_refused_by_name(model, change):
    with pytest.raises((ValueError, TypeError), match=f"column '{next(iter(change))}'"):
        model.predict_on_batch(RECORD | change)


@pytest.mark.only("jax")
def test_lists_of_new_lengths_compile_only_a_few_times():
    import jax

    seen = keras.Input((None,), dtype="int64", name="seen")
    ids = kprep.IntegerLookup(vocabulary=np.arange(1, 99), mask_token=0)(seen)
    vectors = keras.layers.Embedding(100, 2, mask_zero=True)(ids)
    model = kprep.Model({"seen": seen}, keras.layers.GlobalAveragePooling1D()(vectors))
    model.compile(jit_compile=True)
    (table,) = model.get_weights()
    compiles = []

    def note(event, seconds, **details):
        compiles.extend([event] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        for length in range(1, 65):
            got = model.predict_on_batch({"seen": list(range(1, length + 1))})
            np.testing.assert_allclose(got[0], table[2 : length + 2].mean(0), atol=1e-6)
    finally:
        jax.monitoring.unregister_event_duration_listener(note)
    assert 1 <= len(compiles) <= 8


def test_one_record_follows_training_and_a_new_adapt():
    space = adapted(make({"movie": "string_categorical"}), TABLE)
    model = kprep.Sequential([space, keras.layers.Dense(1), keras.layers.Dropout(0.5)])
    model.compile("sgd", "mse")
    for change in (
        lambda: None,
        lambda: space.adapt({"movie": ["Her", "Ran", "Her", "Up"]}),
        lambda: model.train_on_batch({"movie": ["Ran"] * 8}, np.ones(8)),
    ):
        change()
        got = model.predict_on_batch({"movie": "Ran"})
        kernel, bias = model.layers[1].get_weights()
        place = space.preprocessors["movie"].get_vocabulary().index("Ran")
        np.testing.assert_allclose(got, [kernel[place] + bias], atol=1e-6)
