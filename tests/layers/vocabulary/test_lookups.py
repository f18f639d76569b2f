import keras
import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import kprep
from kprep import IntegerLookup, StringLookup

from helpers import (
    BACKEND,
    adapted,
    any_int64,
    arr,
    assert_same,
    compiled,
    dtype_of,
    in_graph,
    in_tf_data,
    lists,
    native,
)

MODES = ("int", "one_hot", "multi_hot", "count", "tf_idf")
KINDS = {
    "StringLookup": (st.sampled_from(["a", "b", "B", "é", "ab", "", "[UNK]", "z y"]), ""),
    "IntegerLookup": (st.integers(-2, 4) | any_int64, 0),
}


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("mode", MODES)
@settings(max_examples=5)
@given(data=st.data())
def test_adapted_lookups_equal_keras(name, mode, data):
    tokens, mask = KINDS[name]
    grid = st.lists(st.lists(tokens, min_size=3, max_size=3), min_size=2, max_size=4)
    seen, asked = (kprep.to_tf(data.draw(grid) + [[type(mask)(7)] * 3]) for _ in "ab")
    arguments = {
        "output_mode": mode,
        "mask_token": data.draw(st.sampled_from([mask, None])),
        "num_oov_indices": data.draw(st.sampled_from([3, 1])),
        "max_tokens": data.draw(st.sampled_from([None, 6])),
    }
    arguments["pad_to_max_tokens"] = bool(arguments["max_tokens"]) and data.draw(st.booleans())
    if data.draw(st.booleans()):
        arguments |= {"salt": 5} | ({"oov_method": "farmhash"} if mask == 0 else {})
    ours, theirs = (adapted(getattr(m, name)(**arguments), seen) for m in (kprep, keras.layers))
    assert ours.get_vocabulary() == theirs.get_vocabulary()
    assert ours.vocabulary_size() == theirs.vocabulary_size()
    for got in (ours(asked), ours(asked.numpy()), in_graph(ours, asked)):
        np.testing.assert_allclose(arr(got), arr(theirs(asked)), rtol=1e-6, strict=False)
    declared = ours(keras.KerasTensor(asked.shape, asked.dtype.name))
    assert (declared.shape, declared.dtype) == (tuple(got.shape), dtype_of(ours(asked)))


@pytest.mark.parametrize("front", [[], ["[UNK]"]])
def test_given_idf_weights_equal_keras(front):
    arguments = {"vocabulary": [*front, "a", "b"], "idf_weights": [9.0] * len(front) + [0.5, 2]}
    ours, theirs = (
        m.StringLookup(output_mode="tf_idf", **arguments) for m in (kprep, keras.layers)
    )
    assert_same(ours([["a", "a", "?"]]), theirs([["a", "a", "?"]]))


def test_inverse_lookups():
    layer = StringLookup(vocabulary=["a\0", "é"], mask_token="", invert=True)
    want = [["", "[UNK]", "a\0"], ["é", "[UNK]", "[UNK]"]]
    ids = np.array([[0, 1, 2], [3, 4, -1]])
    got = layer(ids)
    as_bytes = [[token.encode() for token in row] for row in want]
    assert lists(got) == (as_bytes if BACKEND == "tensorflow" else want)
    assert lists(in_tf_data(layer, ids)) == as_bytes
    assert lists(IntegerLookup(vocabulary=[7, -9], invert=True)([2, 1, 0, 5, None])) == [
        -9,
        7,
        -1,
        -1,
        -1,
    ]
    wide = IntegerLookup(vocabulary=[-(2**40)], invert=True)
    if BACKEND == "jax":
        with pytest.raises(ValueError, match="JAX_ENABLE_X64"):
            wide([1])
    else:
        assert lists(wide([1])) == [-(2**40)]


@pytest.mark.parametrize(
    "arguments",
    [{"num_oov_indices": 3, "mask_token": 0}, {"output_mode": "count"}, {"invert": True}],
)
def test_integer_lookup_runs_compiled_and_follows_a_new_adapt(arguments):
    layer = IntegerLookup(max_tokens=40, pad_to_max_tokens=True, **arguments)
    step, ids = compiled(lambda x: layer(x)), np.int32([[0, 1, 7], [-5, 2**31 - 1, 21]])
    for data in (np.arange(-6, 30, 3), [7, 7, 2**31 - 1]):
        layer.adapt(data)
        assert_same(step(native(ids)), layer(ids))


def test_adapting_again_takes_effect_in_a_model_and_a_pipeline():
    layer, ids = adapted(IntegerLookup(), [5, 5, 6]), np.int32([[5], [6]])
    model = keras.Sequential([keras.Input((1,), dtype="int32"), layer])
    words = adapted(StringLookup(), ["a"])
    pipeline = tf.data.Dataset.from_tensors(["a", "b"]).map(words)
    assert (lists(model.predict(ids, verbose=0)), lists(next(iter(pipeline)))) == (
        [[1], [2]],
        [1, 0],
    )
    layer.adapt([4, 4, 4, 6, 6, 5])
    words.adapt(["b"])
    assert (lists(model.predict(ids, verbose=0)), lists(next(iter(pipeline)))) == (
        [[3], [2]],
        [0, 1],
    )


def test_a_width_that_a_model_relies_on_cannot_change():
    layer = adapted(IntegerLookup(output_mode="multi_hot"), [1])
    layer.adapt([1, 2])
    layer(keras.Input((1,), dtype="int32"))
    with pytest.raises(ValueError, match="pad_to_max_tokens"):
        layer.adapt([1, 2, 3])
    assert layer.get_vocabulary() == [-1, 2, 1]


@pytest.mark.only("jax", "torch")
def test_a_plain_model_that_would_cut_the_vocabularys_ids_raises():
    model = keras.Sequential(
        [keras.Input((1,), dtype="int64"), IntegerLookup(vocabulary=[5, 2**32 + 5])]
    )
    with pytest.raises(ValueError, match="do not fit 32 bits"):
        model.predict(np.array([[2**32 + 5]]), verbose=0)


def test_missing_values():
    assert lists(StringLookup(vocabulary=["a", ""], num_oov_indices=3)(["", None])) == [4, 0]
    assert lists(StringLookup(vocabulary=["a"], mask_token="-")(["a", None, "?"])) == [2, 0, 1]
    assert lists(IntegerLookup(vocabulary=[0])([0, None])) == [1, 0]
    assert lists(in_graph(IntegerLookup(vocabulary=[0]), [0.0, np.nan])) == [1, 0]
    masked = StringLookup(vocabulary=["a"], mask_token="", output_mode="one_hot")
    assert lists(masked(["a", None])) == [[0, 1], [0, 0]]
    strict = StringLookup(vocabulary=["a"], num_oov_indices=0, output_mode="count")
    assert lists(strict([["a", None, "a"], None])) == [[2], [0]]
    with pytest.raises(ValueError, match="missing value"):
        StringLookup(vocabulary=["a"], num_oov_indices=0)(["a", None])


def test_with_no_oov_ids_an_unknown_value_is_named():
    layer = StringLookup(vocabulary=["a"], num_oov_indices=0, name="city")
    with pytest.raises(ValueError, match="'city' got 'Oslo', which is not in its vocabulary"):
        layer(["a", "Oslo"])
    with pytest.raises(tf.errors.InvalidArgumentError, match="Oslo"):
        in_graph(layer, ["a", "Oslo"])


def test_values_are_not_mistaken_for_others():
    layer = IntegerLookup(vocabulary=[-5, 2**53 + 1, -(2**63)])
    assert lists(layer(np.uint64([2**64 - 5, 2**53 + 1, 2**53]))) == [0, 2, 0]
    assert lists(layer(-(2**63))) == 3
    assert lists(IntegerLookup(vocabulary=[3, 4])([-(2**63), 2**63 - 1, 2, 4, 5])) == [
        0,
        0,
        0,
        2,
        0,
    ]
    words = StringLookup(vocabulary=["é", b"\xff", "a\0"])
    assert lists(words(["é".encode(), "é", "\udcff", b"\xff", "a", "a\0"])) == [1, 1, 2, 2, 0, 3]
    assert lists(words(tf.constant("a\0"))) == 3
    assert lists(words(tf.constant(["é"] * 3000))) == [1] * 3000


def test_bytes_in_a_stated_encoding():
    layer = adapted(StringLookup(encoding="latin-1"), [b"caf\xe9"])
    assert layer.get_vocabulary() == ["[UNK]", "café"]
    assert (
        lists(layer([b"caf\xe9", "café"])) == lists(in_graph(layer, [b"caf\xe9", "café"])) == [1, 1]
    )


def test_min_frequency():
    assert adapted(StringLookup(min_frequency=2), list("abbccc")).get_vocabulary(False) == [
        "c",
        "b",
    ]
    nothing = adapted(IntegerLookup(min_frequency=9), [1, 2])
    assert lists(nothing([1])) == lists(in_graph(nothing, [1])) == [0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"vocabulary": ["a", "b", "a"]}, "repeated token 'a', at index 0 and at index 2"),
        ({"vocabulary": ["a", ""], "mask_token": ""}, "reserved mask token"),
        ({"vocabulary": ["a", "[UNK]"], "invert": True}, "reserved OOV token"),
        ({"vocabulary": ["a", None]}, "missing token at index 1"),
        ({"vocabulary": []}, "empty vocabulary"),
        ({"vocabulary": {"a"}}, "position"),
        ({"vocabulary": [1]}, "takes strings"),
        ({"vocabulary": list("abc"), "max_tokens": 3}, "max_tokens=3"),
        ({"vocabulary": ["a"], "output_mode": "tf_idf"}, "idf_weights"),
        (
            {"vocabulary": ["a"], "output_mode": "tf_idf", "idf_weights": [1, 2]},
            "one finite weight",
        ),
        ({"pad_to_max_tokens": True}, "max_tokens"),
        ({"invert": True, "output_mode": "count"}, "invert"),
        ({"encoding": "klingon"}, "encoding"),
        ({"mask_token": 0}, "mask_token"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        StringLookup(**arguments)


def test_bad_calls_are_refused():
    with pytest.raises(ValueError, match="no vocabulary yet"):
        StringLookup()(["a"])
    with pytest.raises(TypeError, match="takes strings"):
        StringLookup(vocabulary=["1"])([1])
    with pytest.raises(ValueError, match=r"1\.5"):
        IntegerLookup().adapt([1.5])
    with pytest.raises(ValueError, match="nothing to adapt"):
        StringLookup(vocabulary=["a"]).adapt(["b"])


@pytest.mark.once
@pytest.mark.parametrize("longest", [8, 15, 24])
def test_large_batches_of_strings_equal_a_dict(longest):
    rng = np.random.default_rng(0)
    # Few letters, NUL among them, so that many strings differ only in length or in one byte.
    letters = np.array(["a", "\0", "b"], object)
    pool = {"".join(rng.choice(letters, rng.integers(0, longest + 1))) for _ in range(9000)}
    pool = np.array(sorted(pool | {"é"}), object)[rng.permutation(len(pool) + 1)]
    layer = StringLookup(vocabulary=pool[::2], num_oov_indices=1, mask_token="mask")
    ids = {token: id_ for id_, token in enumerate(layer.get_vocabulary())} | {None: 0}
    asked = rng.choice(pool, 20_000)
    with_gaps = np.concatenate([asked, [None, "mask"]])
    for values in (asked, with_gaps):
        want = [ids.get(token, 1) for token in values]
        for column in (values, pa.array(["x", *values])[1:], values.reshape(-1, 2)):
            assert arr(layer(column)).ravel().tolist() == want
    with pytest.raises(TypeError, match="only strings or only numbers"):
        layer(np.append(asked, np.array([1], object)))


def test_a_vocabulary_with_no_ids_gives_vectors_of_no_width():
    layer = StringLookup(num_oov_indices=0, mask_token="", output_mode="count", min_frequency=9)
    layer.adapt(["a"])
    assert tuple(layer([[""], [""]]).shape) == (2, 0)
