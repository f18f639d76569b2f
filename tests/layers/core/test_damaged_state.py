"""Stored state that is damaged gives a clear error, or a layer that works."""

import copy
import json
import random

import keras
import numpy as np
import pytest

import kprep
from kprep.layers.core import stored

import saved_models
from helpers import adapted, arr

pytestmark = [pytest.mark.once, pytest.mark.filterwarnings("ignore:Skipping nested container")]
WORDS, NUMBERS = [["a"], ["b"], ["b"]], [[1], [2], [7]]
ABSENT = object()
DEEP = json.loads("[" * 200 + "]" * 200)
JUNK = [ABSENT, None, True, -1, 0, 2**40, 2**70, 0.5, 1e300, np.nan, "", "x", [], [[]], {}, DEEP]
JUNK += [[None], [2, 1], ["a", "a"], {"class_name": "__numpy__", "config": {}}]


def space():
    make = kprep.FeatureSpace
    features = {"w": "string_categorical", "n": make.float_discretized(2), "h": "integer_hashed"}
    return make(features, crosses=[("w", "n")])


LAYERS = {
    "encoding": (lambda: kprep.CategoryEncoding(8, "count"), NUMBERS),
    "hashing": (lambda: kprep.Hashing(8, mask_value=1, salt=3), NUMBERS),
    "cross": (lambda: kprep.HashedCrossing(8, "one_hot"), (NUMBERS, WORDS)),
    "strings": (lambda: kprep.StringLookup(output_mode="tf_idf"), WORDS),
    "integers": (lambda: kprep.IntegerLookup(mask_token=0), NUMBERS),
    "text": (lambda: kprep.TextVectorization(ngrams=2, output_sequence_length=2), WORDS),
    "bins": (lambda: kprep.Discretization(num_bins=3, output_mode="one_hot"), NUMBERS),
    "dates": (lambda: kprep.DateEncoding(2), NUMBERS),
    "normalization": (kprep.Normalization, NUMBERS),
    "rescaling": (lambda: kprep.Rescaling([2], 1), NUMBERS),
    "pipeline": (lambda: kprep.Pipeline([kprep.Hashing(3), kprep.Rescaling(2)]), NUMBERS),
    "space": (space, {"w": WORDS, "n": NUMBERS, "h": NUMBERS}),
}


def ready(name):
    make, data = LAYERS[name]
    layer = make()
    return adapted(layer, data) if hasattr(layer, "adapt") else layer, data


def paths_in(nest, path=()):
    if isinstance(nest, dict | list):
        for key in nest if isinstance(nest, dict) else range(len(nest)):
            yield (*path, key)
            yield from paths_in(nest[key], (*path, key))


def changed(nest, path, value):
    nest = inner = copy.deepcopy(nest)
    for key in path[:-1]:
        inner = inner[key]
    if value is ABSENT:
        del inner[path[-1]]
    else:
        inner[path[-1]] = value
    return nest


def config_of(layer):
    return json.loads(json.dumps(keras.saving.serialize_keras_object(layer)["config"]))


def use(layer, data):
    """Anything but a clear error fails the test."""
    try:
        output = layer(data)
        if isinstance(layer, kprep.FeatureSpace):
            str(layer.check(data))
    except (ValueError, TypeError):
        return None
    return arr(output)


def try_config(layer, data, path, value):
    try:
        restored = type(layer).from_config(changed(config_of(layer), path, value))
    except (ValueError, TypeError) as error:
        assert type(layer).__name__ in str(error)
        return
    got = use(restored, data)
    if value is ABSENT and isinstance(path[-1], str) and "dtype" not in path:
        np.testing.assert_array_equal(got, arr(layer(data)))


@pytest.mark.parametrize("name", LAYERS)
def test_fuzzed_configs(name):
    layer, data = ready(name)
    rng, paths = random.Random(0), list(paths_in(config_of(layer)))
    for _ in range(60):
        try_config(layer, data, rng.choice(paths), rng.choice(JUNK))


def arrays_like(array):
    flat = array.ravel()
    yield from (ABSENT, flat[:0], flat[1:], array[None], np.tile(flat, 2), flat[::-1])
    yield from (np.zeros_like(array), -array, array + 0.5, np.full(array.shape, 2**62))
    yield from (np.full(array.shape, np.nan), np.full(array.shape, b"x"))


@pytest.mark.parametrize("name", ["strings", "integers", "bins", "normalization", "space"])
def test_fuzzed_weights_with_a_matching_checksum(name):
    layer, data = ready(name)
    arrays = layer.learned_arrays()
    for key, array in arrays.items():
        for value in arrays_like(array):
            # A space stores only its summary, and its features store the rest.
            store, blank = {}, layer if name == "space" else LAYERS[name][0]()
            stored.write_arrays(store, changed(arrays, (key,), value))
            try:
                blank.load_own_variables(store)
            except ValueError as error:
                assert blank.name in str(error)
            else:
                assert np.isfinite(use(blank, data)).all()


@pytest.mark.parametrize(
    ("name", "path", "value", "message"),
    [
        ("hashing", ("salt",), ABSENT, "no 'salt'"),
        ("integers", ("invert",), "false", "not true or false"),
        ("bins", ("bin_boundaries",), [2, 1], "Sort"),
        ("normalization", ("learned",), None, "what it learned"),
        ("normalization", ("learned", "shape"), [0, 2**40], "statistics have shape"),
        ("normalization", ("learned", "statistics"), [[0], [-1]], "below 0"),
        ("space", ("features",), ABSENT, "damaged"),
        ("space", ("profiles",), '{"w": {"shares": 1}}', "summary cannot be read"),
        ("space", ("profiles",), "[" * 10**5, "summary cannot be read"),
    ],
    ids=lambda value: repr(value)[:20] if isinstance(value, str) else "",
)
def test_a_damaged_config_is_refused(name, path, value, message):
    layer, _ = ready(name)
    with pytest.raises(ValueError, match=f"{layer.name}.*{message}"):
        type(layer).from_config(changed(config_of(layer), path, value))


def test_weights_of_the_same_features_in_another_order_are_refused(tmp_path):
    def model_on(names):
        layer = adapted(kprep.FeatureSpace(dict.fromkeys(names, "string_categorical")), table)
        return kprep.Model(layer.get_inputs(), layer.get_encoded_features())

    table = {name: saved_models.ROWS[name] for name in ("city", "town")}
    model_on(["city", "town"]).save_weights(tmp_path / "model.weights.h5")
    with pytest.raises(ValueError, match="in the same order"):
        model_on(["town", "city"]).load_weights(tmp_path / "model.weights.h5")


def test_kerass_idf_weights_must_fit_the_vocabulary():
    layer, _ = ready("strings")
    with pytest.raises(ValueError, match="3 finite idf weights"):
        layer.load_own_variables({"idf_weights": np.ones(2)})


@pytest.mark.parametrize("name", LAYERS)
def test_a_config_opens_once_keras_has_gained_a_key(name, monkeypatch):
    layer, data = ready(name)
    config, plain = config_of(layer), keras.layers.Layer.get_config
    monkeypatch.setattr(keras.layers.Layer, "get_config", lambda self: {**plain(self), "new": 1})
    np.testing.assert_array_equal(arr(type(layer).from_config(config)(data)), arr(layer(data)))


@pytest.mark.parametrize(
    ("saved", "loading"), [("strings", "integers"), ("integers", "strings"), ("bins", "strings")]
)
def test_weights_of_another_kind_of_layer_are_refused(saved, loading):
    store = {}
    ready(saved)[0].save_own_variables(store)
    with pytest.raises(ValueError, match="another kind of layer"):
        LAYERS[loading][0]().load_own_variables(store)


@pytest.mark.parametrize(
    ("name", "extra", "message"),
    [
        ("strings", {"integers": np.int64([1])}, "another kind of layer"),
        ("integers", {"lengths": np.int64([1])}, "another kind of layer"),
        ("integers", {"idf_weights": np.float32([np.nan])}, "finite idf weights"),
    ],
)
def test_arrays_that_a_lookup_has_no_use_for_are_checked_too(name, extra, message):
    store = {}
    stored.write_arrays(store, ready(name)[0].learned_arrays() | extra)
    with pytest.raises(ValueError, match=message):
        LAYERS[name][0]().load_own_variables(store)
