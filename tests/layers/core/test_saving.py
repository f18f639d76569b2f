"""Nothing is lost on disk, and Keras's own files open."""

import json
import pickle
import random
import zipfile

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import kprep
from kprep.layers.core import stored

from helpers import adapted, arr, assert_same, lists

# Keras warns so on its way to raising a layer's error.
pytestmark = pytest.mark.filterwarnings("ignore:Skipping nested container")
AWKWARD = ["a\nb", "c\r\n", "\u2028", "", "\0", "x\0", b"\xff\xfe", " ", "[UNK] ", "é"]
EPOCH = 1_700_000_000


def model_of(layer, dtype):
    inputs = keras.Input((1,), dtype=dtype)
    return keras.Model(inputs, layer(inputs))


def copies(layer, blank, dtype, folder):
    """`layer` after each way to store it. `blank` is its like, with other state."""
    model = model_of(layer, dtype)
    model.save(folder / "model.keras")
    yield keras.saving.load_model(folder / "model.keras").layers[-1]
    model.save_weights(folder / "model.weights.h5")
    model_of(blank, dtype).load_weights(folder / "model.weights.h5")
    yield blank
    yield type(layer).from_config(json.loads(json.dumps(layer.get_config())))
    yield pickle.loads(pickle.dumps(layer))


CASES = {
    "strings": (kprep.StringLookup, AWKWARD),
    "tf_idf": (
        lambda: kprep.StringLookup(20, 2, output_mode="tf_idf", pad_to_max_tokens=True),
        AWKWARD + AWKWARD[:3],
    ),
    "no_tokens": (lambda: kprep.StringLookup(min_frequency=5), ["a"]),
    "integers": (lambda: kprep.IntegerLookup(mask_token=0), [2**63 - 1, -(2**63), 0, 5, 5]),
    "text": (lambda: kprep.TextVectorization(standardize=None, ngrams=(1, 2)), AWKWARD),
    "bins": (lambda: kprep.Discretization(num_bins=9, missing="bin"), [EPOCH, EPOCH + 1, None]),
    "scaling": (kprep.Normalization, [EPOCH, EPOCH + 30]),
}


@pytest.mark.parametrize("name", CASES)
def test_all_learned_state_survives(name, tmp_path):
    make, data = CASES[name]
    layer, rows = adapted(make(), data), [[value] for value in data]
    dtype = "string" if isinstance(data[0], str) else "int32"
    for copy in copies(layer, make(), dtype, tmp_path):
        assert_same(copy(rows), layer(rows))
        assert {**copy.get_config(), "name": ""} == {**layer.get_config(), "name": ""}
        copy.adapt(data)


@pytest.mark.once
@settings(max_examples=8)
@given(st.lists(st.binary(max_size=4) | st.just(b"[UNK]"), min_size=1, max_size=5, unique=True))
def test_any_bytes_survive_as_tokens(tmp_path_factory, tokens):
    layer = kprep.StringLookup(vocabulary=["other"])
    layer.set_vocabulary(["[UNK]", *tokens])
    for copy in copies(layer, kprep.StringLookup(), "string", tmp_path_factory.mktemp("saved")):
        assert lists(copy(tokens)) == list(range(1, len(tokens) + 1))


def test_given_values_survive(tmp_path):
    def make():
        return kprep.Pipeline(
            [
                kprep.Discretization([-np.inf, 2**53 + 1]),
                kprep.Normalization(None, 1, 4),
                kprep.Rescaling([2]),
            ]
        )

    layer = make()
    model_of(layer, "int32").save(tmp_path / "model.keras")
    for copy in (
        keras.saving.load_model(tmp_path / "model.keras").layers[-1],
        pickle.loads(pickle.dumps(layer)),
    ):
        assert lists(copy([[2**53], [2**53 + 1]])) == [[0], [1]]


@keras.saving.register_keras_serializable("tests")
def shout(texts):
    return tf.strings.upper(texts)


def test_a_custom_function_survives():
    layer = kprep.TextVectorization(standardize=shout, vocabulary=["A"])
    assert lists(pickle.loads(pickle.dumps(layer))(["a"])) == [[2]]


def rewrite(path, change, member="config.json"):
    """Changes the files of an archive whose names end in `member`. None removes one."""
    with zipfile.ZipFile(path) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            data = change(data) if name.endswith(member) else data
            if data is not None:
                archive.writestr(name, data)


@pytest.mark.once
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b'"kprep_format": 2', b'"kprep_format": 3', "Upgrade kprep"),
        (b'"kprep_format": 2', b'"kprep_format": "x"', "damaged"),
        (b'["b", "a"]', b'["b"]', "damaged"),
        (b'["b", "a"]', b'"vocabulary.txt"', "may not read files"),
    ],
)
def test_a_newer_or_damaged_config_is_refused(tmp_path, old, new, message):
    model_of(adapted(kprep.StringLookup(), ["a", "b"]), "string").save(tmp_path / "model.keras")
    rewrite(tmp_path / "model.keras", lambda config: config.replace(old, new))
    with pytest.raises((ValueError, TypeError), match=message):
        keras.saving.load_model(tmp_path / "model.keras")


@pytest.mark.once
@pytest.mark.parametrize(
    ("name", "value", "message"), [("bytes", 0, "checksum"), ("kprep_format", 3, "Upgrade kprep")]
)
def test_newer_or_damaged_weights_are_refused(tmp_path, name, value, message):
    model = model_of(adapted(kprep.StringLookup(), ["a", "b"]), "string")
    model.save_weights(tmp_path / "model.weights.h5")
    with h5py.File(tmp_path / "model.weights.h5", "r+") as file:
        file["layers/string_lookup/vars"][name][...] = value
    with pytest.raises(ValueError, match=message):
        model.load_weights(tmp_path / "model.weights.h5")
    assert model.layers[-1].get_vocabulary(False) == ["b", "a"]


@pytest.mark.once
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lengths": np.int64([1, 2])}, "lengths do not add up"),
        ({"lengths": np.int64([3, -1])}, "lengths do not add up"),
        ({"bytes": np.uint8([97, 97])}, "a token twice"),
        ({"bytes": np.float32([97, 98])}, "bytes are float32"),
        ({"idf_weights": np.float32([1, 2])}, "lacks 3 finite idf weights"),
        ({"rests": np.int64([])}, "it holds"),
    ],
)
def test_weights_that_match_their_checksum_must_still_make_sense(changes, message):
    layer, store = adapted(kprep.StringLookup(output_mode="tf_idf", name="city"), ["a", "b"]), {}
    stored.write_arrays(store, {**layer.learned_arrays(), **changes})
    with pytest.raises(ValueError, match=f"'city' is damaged.*{message}"):
        layer.load_own_variables(store)


@pytest.mark.once
def test_weights_that_lost_their_version_are_not_taken_for_kerass():
    layer = adapted(kprep.StringLookup(), ["a"])
    with pytest.raises(ValueError, match="format version is None"):
        layer.load_own_variables(layer.learned_arrays())


TEXTS = np.array([["a b"], ["b c b"], ["d"]])
NUMBERS = np.float32([[1], [2], [2], [7]])
KERAS_LAYERS = {
    "strings": lambda k: adapted(k.StringLookup(mask_token="", output_mode="count"), TEXTS),
    "given": lambda k: k.StringLookup(vocabulary=np.array(["d"]), salt=3, num_oov_indices=4),
    "tf_idf": lambda k: adapted(k.TextVectorization(9, ngrams=(1, 2), output_mode="tf_idf"), TEXTS),
    "padded": lambda k: adapted(
        k.StringLookup(9, output_mode="tf_idf", pad_to_max_tokens=True), TEXTS
    ),
    "text": lambda k: adapted(k.TextVectorization(output_sequence_length=2), TEXTS),
    "hashing": lambda k: k.Hashing(9, salt=(1, 2)),
    "integers": lambda k: adapted(k.IntegerLookup(), NUMBERS.astype(int)),
    "bins": lambda k: adapted(k.Discretization(num_bins=9, output_mode="one_hot"), NUMBERS),
    "pipeline": lambda k: k.Pipeline(
        [adapted(k.Normalization(), NUMBERS), k.Rescaling(np.array([2.0]))]
    ),
}


@pytest.mark.parametrize("name", KERAS_LAYERS)
def test_load_model_opens_kerass_layers_as_ours(name, tmp_path):
    theirs = KERAS_LAYERS[name](keras.layers)
    x = {"integers": NUMBERS.astype("int32"), "bins": NUMBERS, "pipeline": NUMBERS}.get(name, TEXTS)
    model_of(theirs, "string" if x is TEXTS else x.dtype.name).save(tmp_path / "model.keras")
    ours = kprep.load_model(tmp_path / "model.keras").layers[-1]
    assert type(ours) is getattr(kprep, type(theirs).__name__)
    np.testing.assert_allclose(arr(ours(x)), arr(theirs(x)), rtol=1e-6)


@pytest.mark.once
def test_load_model_refuses_what_it_cannot_read_rightly(tmp_path):
    path = tmp_path / "model.keras"
    model_of(adapted(keras.layers.StringLookup(), ["a\nb", "c"]), "string").save(path)
    with pytest.raises(ValueError, match="line break"):
        kprep.load_model(path)
    keras.Sequential([keras.Input((1,)), keras.layers.Lambda(lambda x: x)]).save(path)
    with pytest.raises(ValueError, match="safe_mode"):
        kprep.load_model(path)
    path.write_bytes(b"not a zip")
    with pytest.raises(ValueError, match="cannot read"):
        kprep.load_model(path)


@pytest.mark.once
@pytest.mark.parametrize(
    ("member", "change", "message"),
    [
        ("vocabulary.txt", lambda data: None, "vocabulary file is absent"),
        (".h5", lambda data: data[:100], "model.keras is damaged"),
        ("config.json", lambda data: b"[" * 10**5, "cannot read"),
        ("config.json", lambda data: data.replace(b"inbound_nodes", b"x"), "model.keras"),
        ("metadata.json", lambda data: bytes(2**26 + 1), "would swell"),
    ],
)
def test_load_model_refuses_a_damaged_archive(tmp_path, member, change, message):
    path = tmp_path / "model.keras"
    model_of(adapted(keras.layers.StringLookup(), ["a", "b"]), "string").save(path)
    rewrite(path, change, member)
    with pytest.raises(ValueError, match=message):
        kprep.load_model(path)


@pytest.mark.once
def test_load_model_opens_a_folder(tmp_path):
    model_of(adapted(keras.layers.StringLookup(), ["a"]), "string").save(tmp_path, zipped=False)
    assert lists(kprep.load_model(tmp_path)([["a"], ["b"]])) == [[1], [0]]


def try_fuzzed_archive(rng, whole, path, want):
    """An archive with changed bytes is refused, or is as it was."""
    data = bytearray(whole)
    for _ in range(rng.randint(1, 3)):
        # Half of the changes fall near the end, where an archive lists its files.
        data[-rng.randint(1, rng.choice([300, len(data)]))] = rng.randrange(256)
    path.write_bytes(data)
    try:
        model = kprep.load_model(path)
    except (ValueError, TypeError) as error:
        assert "model.keras" in str(error)
    else:
        assert_same(model(TEXTS), want)


@pytest.mark.once
@pytest.mark.parametrize("layers", [keras.layers, kprep.layers], ids=["keras", "kprep"])
def test_fuzzed_archives(layers, tmp_path):
    path, layer = tmp_path / "model.keras", KERAS_LAYERS["tf_idf"](layers)
    model_of(layer, "string").save(path)
    rng, whole, want = random.Random(0), path.read_bytes(), layer(TEXTS)
    for _ in range(25):
        try_fuzzed_archive(rng, whole, path, want)


@pytest.mark.only("tensorflow")
def test_a_saved_model_holds_the_vocabulary(tmp_path):
    words = keras.Input((1,), dtype="string")
    ids = adapted(kprep.IntegerLookup(), [2, 2, 1])(
        adapted(kprep.StringLookup(), ["a", "b"])(words)
    )
    keras.Model(words, ids).export(tmp_path / "served", verbose=False)
    served = tf.saved_model.load(tmp_path / "served")
    assert lists(served.serve(tf.constant([["a"], ["b"], ["c"]]))) == [[1], [2], [0]]
