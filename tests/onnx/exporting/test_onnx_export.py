"""Exported layers, run in onnxruntime and in onnx.reference, against the layers themselves."""

import datetime

import keras
import numpy as np
import onnx
import onnxruntime
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from onnx.reference import ReferenceEvaluator

import kprep
from kprep.onnx import export

from helpers import EDGE_IDS, adapted, any_int64, arr, assert_same

pytestmark = pytest.mark.only("torch")
MODES = ("int", "one_hot", "multi_hot", "count")
WORDS = ["oslo", "Rome", "é", "a\0", "two words"]
TEXTS = ["The cat, the hat!", "a\tb  c\nthe", "", "Él dijo: ¡hola!", "cat hat cat"]
any_text = st.text(max_size=150) | st.text("aB ,.\t\n\0é😀", max_size=40)


def strings(x):
    return np.array(x, object)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "layer.onnx"


def served(path):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = onnxruntime.InferenceSession(path, options)
    names = [x.name for x in session.get_inputs()]
    return lambda *inputs: session.run(None, dict(zip(names, inputs, strict=True)))[0]


def exported(layer, path, example=None, **options):
    export(layer, path, example, **options)
    return served(path)


IDS = np.array([[7, -1, 2**63 - 1], [0, -(2**63), 123456789012], [7, 7, 3]])
SMALL = np.array([[0, 3, 3], [1, 2, 0]])
FLOATS = np.array([[0.1, -4.0, np.nan], [2.5, 1e9, 0.0]])
NAMES = strings([["oslo", "Bern", ""], ["é", "oslo", "oslo"]])
STANDARD = {
    **{f"hash-{m}": (lambda m=m: kprep.Hashing(11, 7, output_mode=m), IDS) for m in MODES},
    **{f"cross-{m}": (lambda m=m: kprep.HashedCrossing(13, m), (IDS, IDS[:, :2])) for m in MODES},
    **{
        f"strings-{m}": (
            lambda m=m: kprep.StringLookup(None, 1, "", "?", WORDS, output_mode=m),
            NAMES,
        )
        for m in MODES
    },
    **{f"category-{m}": (lambda m=m: kprep.CategoryEncoding(4, m), SMALL) for m in MODES[1:]},
    "category-floats": (lambda: kprep.CategoryEncoding(3, out_of_range="ignore"), SMALL * 1.0),
    "category-vector": (lambda: kprep.CategoryEncoding(4, "count", dtype="int8"), SMALL[0]),
    "category-rank-3": (lambda: kprep.CategoryEncoding(4, sparse=True), SMALL[:, None]),
    "hash-salted": (lambda: kprep.Hashing(2**62, salt=[1, 2**64 - 1]), IDS),
    "hash-bools": (lambda: kprep.Hashing(100), SMALL > 1),
    "hash-int32": (lambda: kprep.Hashing(100, dtype="int32"), SMALL.astype("int32")),
    "cross-vectors": (lambda: kprep.HashedCrossing(10**12), (IDS[0], IDS[1], IDS[2])),
    "cross-mixed-ranks": (lambda: kprep.HashedCrossing(9, "count"), (IDS[0], IDS)),
    "integers": (lambda: kprep.IntegerLookup(vocabulary=[7, 2**63 - 1], num_oov_indices=3), IDS),
    "integers-hashed": (
        lambda: kprep.IntegerLookup(None, 3, 0, vocabulary=[7], oov_method="farmhash", salt=5),
        IDS,
    ),
    "integers-inverse": (lambda: kprep.IntegerLookup(vocabulary=[2**40, 5], invert=True), SMALL),
    "strings-inverse": (lambda: kprep.StringLookup(vocabulary=WORDS[:3], invert=True), IDS),
    "tf-idf": (lambda: adapted(kprep.IntegerLookup(output_mode="tf_idf"), IDS), IDS),
    "bins": (lambda: kprep.Discretization([0, 0.1, 2.5], missing="bin"), FLOATS),
    "bins-float32": (lambda: kprep.Discretization([0.1], None, 0.1, "count"), FLOATS.astype("f4")),
    "bins-integers": (lambda: kprep.Discretization([0.5, 2**53 + 1, 1e30]), IDS),
    "bins-many": (lambda: kprep.Discretization(np.linspace(-5, 5, 1001)), FLOATS),
    "dates": (lambda: adapted(kprep.DateEncoding(2), [0, 10**9]), SMALL[:, :1] * 10**9 - 1),
    "date-ids": (lambda: adapted(kprep.DateEncoding(2, output_mode="int"), [0, 9]), SMALL[0]),
    "normal": (lambda: adapted(kprep.Normalization(missing="mean"), FLOATS), FLOATS),
    "normal-inverse": (lambda: kprep.Normalization(None, 3.3, 2, True), FLOATS.astype("f4")),
    "rescaled": (lambda: kprep.Rescaling([1, 0.5, 3], 0.1), IDS),
    "pipeline": (
        lambda: kprep.Pipeline(
            [kprep.Rescaling(2), kprep.Discretization([0, 1]), kprep.CategoryEncoding(3, "count")]
        ),
        FLOATS,
    ),
}


@pytest.mark.parametrize("case", STANDARD)
def test_standard_graph_equals_the_layer_in_two_runtimes(case, path):
    make, x = STANDARD[case]
    layer, parts = make(), x if isinstance(x, tuple) else (x,)
    got = exported(layer, path, x, standard_only=True)(*parts)
    model = onnx.load(path)
    assert {opset.domain for opset in model.opset_import} <= {"", "ai.onnx.ml"}
    feeds = {info.name: part for info, part in zip(model.graph.input, parts, strict=True)}
    with np.errstate(all="ignore"):
        (reference,) = ReferenceEvaluator(model).run(None, feeds)
    wanted = arr(layer(x))
    assert got.dtype == wanted.dtype
    for result in (got, reference):
        if wanted.dtype.kind == "f":
            assert result.shape == wanted.shape
            np.testing.assert_allclose(result, wanted, rtol=1e-6)
        else:
            assert result.tolist() == wanted.tolist()


@pytest.mark.parametrize(
    "layer",
    [
        kprep.Hashing(2**63 - 1),
        kprep.Hashing(1000, mask_value=-1, salt=(3, 2**63)),
        kprep.IntegerLookup(vocabulary=[x for x in EDGE_IDS if x != -1], num_oov_indices=7),
        kprep.Discretization([-(2**62) - 1, 0.5, 2**53 + 1]),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_any_int64_gets_the_layers_id(layer, path):
    run = exported(layer, path, np.array([1]))

    @given(st.lists(any_int64, max_size=30))
    def check(ids):
        ids = np.array(ids, np.int64)
        assert_same(run(ids), layer(ids))

    check()


@pytest.mark.parametrize(
    "layer",
    [
        kprep.Hashing(2**63 - 1),
        kprep.Hashing(2**63 - 1, mask_value="", salt=7),
        kprep.StringLookup(vocabulary=WORDS, num_oov_indices=50, mask_token="a"),
        kprep.TextVectorization(vocabulary=["a", "b", "ab", "é", "a b", "\0"], ngrams=2),
        kprep.TextVectorization(None, "lower", vocabulary=["a", "b,"], output_mode="count"),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_any_unicode_gets_the_layers_id(layer, path):
    run = exported(layer, path, strings(["a"]))

    @given(st.lists(any_text, max_size=8))
    def check(texts):
        assert_same(run(strings(texts)), layer(strings(texts)))

    check()


def test_any_cross_gets_the_layers_id(path):
    layer = kprep.HashedCrossing(2**40)
    run = exported(layer, path, {"name": ["a"], "id": [1]})
    assert [x.name for x in onnx.load(path).graph.input] == ["name", "id"]

    @given(st.lists(st.tuples(any_text, any_int64), min_size=1, max_size=8))
    def check(rows):
        names, ids = strings([row[0] for row in rows]), np.array([row[1] for row in rows])
        assert_same(run(names, ids), layer((names, ids)))

    check()


def test_every_character_and_length_hashes_as_in_tensorflow(path):
    run = exported(kprep.Hashing(2**62), path, strings(["a"]))
    every = "".join(map(chr, [*range(0xD800), *range(0xE000, 0x110000)]))
    for texts in (
        [every[start : start + 256] for start in range(0, len(every), 256)],
        [every[:length] for length in range(300)],
    ):
        assert_same(run(strings(texts)), tf.strings.to_hash_bucket_fast(texts, 2**62))


def test_date_parts_follow_the_calendar(path):
    run = exported(adapted(kprep.DateEncoding(1, output_mode="int"), [0]), path)

    @given(st.datetimes())
    def check(time):
        seconds = (time - datetime.datetime(1970, 1, 1)) // datetime.timedelta(seconds=1)
        wanted = [0, 1 + time.month, 14 + time.weekday(), 21 + time.hour]
        assert run(np.array([[seconds]])).tolist() == [wanted]

    check()


@pytest.mark.parametrize(
    "options",
    [
        {"output_sequence_length": 3},
        {"output_mode": "one_hot", "standardize": None},
        {"output_mode": "tf_idf", "ngrams": (3, 1), "standardize": "strip_punctuation"},
        {"output_mode": "multi_hot", "max_tokens": 40, "pad_to_max_tokens": True},
        {"split": None, "standardize": "lower"},
        {"split": None, "ngrams": 2, "output_sequence_length": 4},
    ],
    ids=str,
)
def test_text_options_match(options, path):
    texts = strings([TEXTS, TEXTS[::-1]] if "split" in options else TEXTS)
    layer = adapted(kprep.TextVectorization(**options), texts)
    got = exported(layer, path, texts, standard_only=True)(texts)
    np.testing.assert_allclose(got, arr(layer(texts)), rtol=1e-6)


def test_ragged_output_is_padded_with_minus_one(path):
    layer = kprep.TextVectorization(vocabulary=["a"], ragged=True, output_sequence_length=2)
    assert exported(layer, path)(strings([["a b a"], ["a"]])).tolist() == [[2, 1], [2, -1]]


@pytest.mark.parametrize(
    ("layer", "dtype", "width"),
    [
        (kprep.StringLookup(vocabulary=["a"]), "STRING", 1),
        (kprep.Hashing(3), "STRING", 1),
        (kprep.Hashing(3, mask_value=0, output_mode="count"), "INT64", 0),
        (kprep.CategoryEncoding(3, "one_hot"), "INT64", 1),
        (kprep.Discretization([1.0]), "FLOAT", 1),
        (kprep.Normalization(mean=[1, 2], variance=[1, 4]), "FLOAT", 2),
    ],
)
def test_input_with_no_example_follows_the_layer(layer, dtype, width, path):
    export(layer, path)
    (info,) = onnx.load(path).graph.input
    rows, columns = info.type.tensor_type.shape.dim
    assert (info.name, rows.dim_param, columns.dim_value) == ("input", "batch", width)
    assert info.type.tensor_type.elem_type == getattr(onnx.TensorProto, dtype)


def test_lists_are_fed_with_their_padding_marked(path):
    layer = kprep.StringLookup(vocabulary=["a", "b"], output_mode="count")
    run = exported(layer, path, [["a", "b"], []])
    gaps = np.array([[False, True, False], [True] * 3])
    assert run(strings([["a", "b", "z"], ["a"] * 3]), gaps).tolist() == [[1, 1, 0], [0, 0, 0]]


def test_missing_item_of_a_float_list_is_dropped(path):
    run = exported(kprep.Discretization([1.0]), path, [[0.0, 2.0], []])
    values, gaps = np.array([[np.nan, 5, 0], [9, 9, 0]]), np.array([[0, 0, 0], [1, 1, 0]], bool)
    assert run(values, gaps).tolist() == [[1, 0], [0, -1]]


def test_token_is_found_as_text_whatever_its_encoding(path):
    layer = kprep.StringLookup(vocabulary=["é".encode("latin-1"), "a"], encoding="latin-1")
    assert exported(layer, path)(strings([["é"], ["a"], ["e"]])).tolist() == [[1], [2], [0]]


@pytest.mark.parametrize("mode", ["int", "count"])
def test_lists_cross_as_products(mode, path):
    layer = kprep.HashedCrossing(50, mode)
    run = exported(layer, path, ([["a"], []], [[1, 2], [3]], [5, 6]))
    gaps = np.array([[False, True, False]])
    got = run(strings([["a", "", "b"]]), gaps, np.array([[1, 0, 2]]), gaps, np.array([5]))
    assert_same(got, layer(([["a", "b"]], [[1, 2]], [5])))


@pytest.mark.parametrize(
    ("layer", "value"),
    [
        (kprep.IntegerLookup(vocabulary=[0, 4], num_oov_indices=2), 4),
        (kprep.StringLookup(vocabulary=["", "a"], mask_token="m"), "a"),
        (kprep.StringLookup(vocabulary=["a"], invert=True), 1),
        (kprep.Hashing(99), 4),
        (kprep.Discretization([1], missing="bin"), 4),
        (kprep.Normalization(None, 1, 4), 4),
        (adapted(kprep.DateEncoding(2), [0, 9]), 4),
    ],
    ids=lambda x: type(x).__name__,
)
def test_nullable_input_marks_missing_values(layer, value, path):
    run = exported(layer, path, [value, None], nullable=["input"])
    values = strings([value] * 2) if isinstance(value, str) else np.array([value] * 2)
    assert_same(run(values, np.array([False, True])), layer([value, None]))


def test_missing_value_that_cannot_be_fed_names_nullable(path):
    with pytest.raises(ValueError, match=r"nullable=\['input'\]"):
        export(kprep.Hashing(9), path, [1, None])
    with pytest.raises(ValueError, match=r"nullable=\['input'\]"):
        export(kprep.StringLookup(vocabulary=["", "a"]), path, ["a", None])
    with pytest.raises(ValueError, match="no input 'x'"):
        export(kprep.Hashing(9), path, nullable=["x"])


@pytest.mark.parametrize(
    ("layer", "good", "bad"),
    [
        (kprep.CategoryEncoding(3, "one_hot", name="it"), 2, -1),
        (kprep.IntegerLookup(vocabulary=[5], num_oov_indices=0, name="it"), 5, 6),
        (kprep.Hashing(3, name="it"), 3.0, 1.7),
        (kprep.Discretization([1], missing="error", name="it"), 1.0, np.nan),
        (kprep.Normalization(None, 0, 1, missing="error", name="it"), 1.0, np.nan),
    ],
)
def test_graph_refuses_what_the_layer_refuses(layer, good, bad, path):
    run = exported(layer, path, [good])
    with pytest.raises(Exception, match=f"{type(layer).__name__} 'it' got"):
        run(np.array([good, bad]))


def test_export_is_the_same_under_the_tensorflow_engine(path, monkeypatch):
    monkeypatch.setattr(kprep.config, "engine", "tensorflow")
    assert exported(kprep.Discretization([0]), path)([[-1.0], [0.0]]).tolist() == [[0], [1]]
    assert exported(kprep.StringLookup(vocabulary=["é"], invert=True), path)([[1]]) == "é"


class Doubled(kprep.Hashing):
    def call(self, inputs):
        return super().call(inputs) * 2


@pytest.mark.parametrize(
    ("make", "example", "reason"),
    [
        (
            lambda **n: kprep.TextVectorization(None, str.lower, vocabulary=["a"], **n),
            None,
            "Python",
        ),
        (
            lambda **n: kprep.TextVectorization(None, "unicode", vocabulary=["a"], **n),
            None,
            "script",
        ),
        (
            lambda **n: kprep.TextVectorization(split="character", vocabulary=["a"], **n),
            None,
            "char",
        ),
        (lambda **n: kprep.Pipeline([kprep.Hashing(3), keras.layers.Dense(1, **n)]), [1], "Model"),
        (lambda **n: Doubled(3, **n), [1], "no ONNX form"),
        (lambda **n: kprep.Hashing(3, **n), ["a"], "standard_only"),
        (lambda **n: kprep.Hashing(3, output_mode="one_hot", **n), [[1], []], "each item"),
        (lambda **n: kprep.Hashing(3, **n), np.array([1], "uint64"), "uint64"),
        (lambda **n: kprep.Hashing(2**40, None, None, "count", True, **n), [[1]], "dense"),
        (lambda **n: kprep.Hashing(2**28, output_mode="one_hot", **n), [[1] * 64], "dense"),
        (
            lambda **n: kprep.TextVectorization(
                vocabulary=["a"], output_sequence_length=2**40, **n
            ),
            None,
            "dense",
        ),
        (lambda **n: kprep.Rescaling(2, dtype="bfloat16", **n), None, "bfloat16"),
        (lambda **n: kprep.HashedCrossing(3, **n), None, "example"),
        (lambda **n: kprep.IntegerLookup(vocabulary=[1], **n), ["a"], "strings"),
        (kprep.StringLookup, None, "adapt"),
        (kprep.Normalization, None, "adapt"),
        (lambda **n: kprep.Discretization(num_bins=2, **n), None, "adapt"),
    ],
)
def test_what_has_no_exact_form_is_refused_by_name(make, example, reason, path):
    with pytest.raises((ValueError, TypeError), match=f"'culprit'.*{reason}"):
        export(make(name="culprit"), path, example, standard_only=True)
    assert not list(path.parent.iterdir())
