"""Seeded damage to sound models: each is refused clearly, or agrees with onnxruntime."""

import collections
import random
import re

import numpy as np
import onnx
import onnxruntime
import pytest
from google.protobuf.message import Message

import kprep.onnx
from kprep.columns.strings import as_text
from kprep.onnx.importing.operators import OPERATORS

pytestmark = pytest.mark.once(on="torch")

GRAPHS = [
    "(float[N, 2] x) => (y) <float[2] c = {2, -3}> { a = Mul(x, c) y = Sub(a, x) }",
    "(int64[N, 2] x) => (y) <int64[1] c = {3}> { a = Div(x, c) y = Less(a, x) }",
    "(int32[N, 2] x) => (y) <int64[1] c = {1}> { y = ReduceMax<keepdims = 0>(x, c) }",
    "(float[N, 3] x) => (y) { y = ArgMax<axis = 1, select_last_index = 1, keepdims = 0>(x) }",
    "(float[N] x) => (y) <float l = {0}, float h = {2}> { y = Clip(x, l, h) }",
    "(float[N, 2] x) => (y) { a = IsNaN(x) c = Constant<value_float = 1.0>() y = Where(a, c, x) }",
    "(int32[N] x) => (y) { a = Cast<to = 8>(x) y = Cast<to = 11>(a) }",
    "(float[N, 2, 2] x) => (y) <int64[2] c = {0, -1}> { y = Reshape<allowzero = 0>(x, c) }",
    "(int32[N, 2] x) => (y) <int64[2] c = {1, -2}> { a = Gather<axis = 1>(x, c) "
    "b = Concat<axis = 0>(a, x) y = Flatten<axis = 2>(b) }",
    "(float[N, 2] x) => (y) { a = Shape<start = 0, end = 2>(x) "
    "b = ConstantOfShape<value = int64[1] {4}>(a) y = Reshape(b, a) }",
    "(float[N, 3] x) => (y) <int64[2] c = {2, 0}> { a = ai.onnx.ml.ArrayFeatureExtractor(x, c) "
    "y = ai.onnx.ml.Scaler<offset = [1.0, 2.0], scale = [0.5, 3.0]>(a) }",
    "(float[N, 2] x) => (y) { a = ai.onnx.ml.Imputer<imputed_value_floats = [1.0, 2.0], "
    'replaced_value_float = nan>(x) y = ai.onnx.ml.Normalizer<norm = "L1">(a) }',
    "(float[N] x) => (y) { a = ai.onnx.ml.Binarizer<threshold = 0.5>(x) "
    "y = ai.onnx.ml.OneHotEncoder<cats_int64s = [1, 0], zeros = 1>(a) }",
    '(string[N] x) => (y) { y = ai.onnx.ml.LabelEncoder<keys_strings = ["a", "B"], '
    "values_floats = [1.0, 2.0], default_float = 3.0>(x) }",
    "(int64[N] x) => (y) { y = ai.onnx.ml.LabelEncoder<keys_tensor = int64[2] {1, 2}, "
    "values_tensor = int64[2] {5, 6}, default_tensor = int64[1] {7}>(x) }",
    '(string[N] x) => (y) { y = StringNormalizer<case_change_action = "LOWER", '
    'stopwords = ["a"], is_case_sensitive = 0, locale = "C.UTF-8">(x) }',
    "(string[N] x) => (y) { y = com.microsoft.Tokenizer<mark = 1, mincharnum = 1, "
    'pad_value = "#", tokenexp = "a|a b|[A-Z]+">(x) }',
    "(string[N, 1] x) => (y) { y = com.microsoft.Tokenizer<mark = 0, mincharnum = 1, "
    'pad_value = "#", separators = [" ", "b+"]>(x) }',
    '(int64[N, 4] x) => (y) { y = TfIdfVectorizer<mode = "TFIDF", min_gram_length = 1, '
    "max_gram_length = 2, max_skip_count = 1, ngram_counts = [0, 2], ngram_indexes = [2, 0, 1], "
    "pool_int64s = [1, 2, 1, 2], weights = [0.5, 2.0, 3.0]>(x) }",
]
INTEGERS = [*range(-3, 22), *range(-1, 4), 2**31 - 1, 2**40, 2**63 - 1, -(2**63)]
FLOATS = [0.0, -0.0, 1.0, 2.0, -1.5, 0.25, 7.0, np.nan, np.inf, -np.inf]
TEXTS = ["", "a", "B", "a b", "ab B a", "É é", "1", "-2", "x", "y", "c", "(a*)*b", "\0"]
OUR_ERROR = r"OnnxGraph 'fuzzed'|The (ONNX model|sum of|\S+ of )|(In|Out)put b?['\"]|Tensor |kprep"


def sound_model(text):
    opsets = '"": 21, "ai.onnx.ml": 4, "com.microsoft": 1'
    return onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{opsets}]> graph {text}")


def messages_in(message):
    yield message
    for field, value in message.ListFields():
        if field.message_type:
            for inner in [value] if isinstance(value, Message) else value:
                yield from messages_in(inner)


def any_value(message, field, rng):
    if field.name == "op_type":
        return rng.choice(list(OPERATORS.get(message.domain, OPERATORS[""])))
    if field.type == field.TYPE_STRING:
        return rng.choice(TEXTS)
    if field.type == field.TYPE_BYTES:
        return rng.choice([*map(str.encode, TEXTS), b"\xff", bytes(8)])
    if field.enum_type:
        return rng.choice(field.enum_type.values).number
    if field.type in (field.TYPE_FLOAT, field.TYPE_DOUBLE):
        return rng.choice(FLOATS)
    is_wide = field.type == field.TYPE_INT64
    return rng.choice([n for n in INTEGERS if is_wide or 0 <= n < 2**31])


def change_a_field(model, rng):
    message = rng.choice(list(messages_in(model)))
    present = [field for field, _ in message.ListFields() if field.name != "name"]
    field = rng.choice(present if present and rng.random() < 0.8 else message.DESCRIPTOR.fields)
    held = getattr(message, field.name)
    if rng.random() < 0.1:
        message.ClearField(field.name)
    elif field.is_repeated and field.message_type:
        held.append(rng.choice(held)) if held and rng.random() < 0.5 else held.add()
    elif field.message_type:
        held.SetInParent()
    elif not field.is_repeated:
        setattr(message, field.name, any_value(message, field, rng))
    else:
        start = rng.randrange(len(held) + 1)
        values = list(held)
        values[start : start + (rng.random() < 0.7)] = [any_value(message, field, rng)]
        message.ClearField(field.name)
        getattr(message, field.name).extend(values)


def damaged_model(rng):
    """The bytes of a model in which a few fields or bytes were changed."""
    model, count = sound_model(rng.choice(GRAPHS)), rng.choice([1, 1, 2, 3])
    if rng.random() < 0.8:
        for _ in range(count):
            change_a_field(model, rng)
        return model.SerializeToString()
    data = bytearray(model.SerializeToString())
    for _ in range(count):
        data[rng.randrange(len(data))] = rng.randrange(rng.choice([24, 256]))
    return bytes(data)


def feeds_for(model, names, rng):
    feeds = {}
    for info in model.graph.input:
        if info.name in names:
            declared = info.type.tensor_type
            dtype = onnx.helper.tensor_dtype_to_np_dtype(declared.elem_type)
            sizes = [dim.dim_value for dim in declared.shape.dim]
            shape = [size if 0 < size < 30 else rng.randrange(1, 4) for size in sizes]
            pool = {"O": TEXTS, "f": FLOATS}.get(dtype.kind, [0, 1, 1, 2, 2, 7, -5])
            values = rng.choices(pool, k=int(np.prod(shape)))
            feeds[info.name] = np.array(values, object if dtype.kind == "O" else None)
            feeds[info.name] = feeds[info.name].astype(dtype).reshape(shape)
    return feeds


def onnxruntime_results(data, feeds):
    """None if onnxruntime refuses the model or the values."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    try:
        return onnxruntime.InferenceSession(data, options).run(None, feeds)
    except Exception:
        return None


def assert_close(got, want):
    got = np.asarray(got, want.dtype if want.dtype == object else None)
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    if want.dtype == object:
        assert [as_text(text) for text in got.flat] == list(want.flat)
    elif want.dtype.kind == "f":
        np.testing.assert_allclose(got, want, rtol=8 * np.finfo(want.dtype).eps)
    else:
        np.testing.assert_array_equal(got, want)


def outcome(data, rng):
    try:
        layer = kprep.onnx.load(data, name="fuzzed")
        feeds = feeds_for(onnx.load_from_string(data), layer.input_names, rng)
        got = layer(feeds)
    except (ValueError, TypeError) as error:
        # A dependency's own error names neither the layer nor a part of the model.
        assert re.match(OUR_ERROR, str(error))
        return "refused"
    wanted = onnxruntime_results(data, feeds)
    if wanted is None:
        return "ran"
    results = got.values() if isinstance(got, dict) else [got] * len(wanted)
    for result, want in zip(results, wanted, strict=True):
        assert_close(result, want)
    return "agreed"


def test_damaged_models_are_refused_or_agree_with_onnxruntime(monkeypatch):
    monkeypatch.setattr(kprep.limits, "dense_bytes", 2**24)
    rng = random.Random(0)
    outcomes = collections.Counter(outcome(damaged_model(rng), rng) for _ in range(120))
    assert outcomes["refused"] > 40
    assert outcomes["agreed"] > 15


def test_a_damaged_config_is_refused_or_gives_the_same_graph():
    layer = kprep.onnx.load(sound_model("(float[] x) => (y) { y = Neg(x) }"))
    config = layer.get_config()
    for key in ("model", "checksum", "kprep_format", "base_dir", "unknown"):
        for value in (None, True, -1, 2**70, 1.5, "", "é", "AAAA", [], {"a": 1}):
            changed = {**config, key: value}
            if key == "base_dir":
                assert type(layer).from_config(changed).get_config() == config
                continue
            with pytest.raises(ValueError, match="damaged|Upgrade kprep|Unrecognized keyword"):
                type(layer).from_config(changed)
