"""Each operator against ONNX's own cases, onnxruntime, or values stated by hand."""

import importlib
import pkgutil
import re
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
import tensorflow as tf
from hypothesis import example, given
from hypothesis import strategies as st
from onnx import helper
from onnx.backend.test.case import node as node_cases
from onnx.numpy_helper import from_array as tensor

import kprep.onnx
from kprep.onnx.importing.operators import OPERATORS

from helpers import ROOT

# The one backend that holds every dtype, and gives strings as bytes.
pytestmark = pytest.mark.only("tensorflow")

OPSETS = {"": 21, "ai.onnx.ml": 4, "com.microsoft": 1}
DOMAINS = {name: domain for domain, names in OPERATORS.items() for name in names}
NAN, INF = np.nan, np.inf


def f32(*values):
    return np.array(values, np.float32)


def i64(*values):
    return np.array(values, np.int64)


def strings(*values):
    return np.array(values, object)


def one_node(op_type, *inputs, opset=None, shape=None, **attributes):
    """A model whose first input is fed, and whose others are constants."""
    domain, names = DOMAINS[op_type], [f"x{position}" for position in range(len(inputs))]
    x, *constants = inputs
    fed = helper.make_tensor_value_info("x0", helper.np_dtype_to_tensor_dtype(x.dtype), shape)
    graph = helper.make_graph(
        [helper.make_node(op_type, names, ["y"], "step", domain=domain, **attributes)],
        "graph",
        [fed],
        [helper.make_empty_tensor_value_info("y")],
        list(map(tensor, constants, names[1:])),
    )
    opsets = {**OPSETS, domain: opset or OPSETS[domain]}
    imports = [helper.make_opsetid(*entry) for entry in opsets.items()]
    return helper.make_model(graph, ir_version=10, opset_imports=imports)


def plain(x):
    if x.dtype != tf.string:
        return np.asarray(x.numpy())
    return np.array([s.decode() for s in np.asarray(x, object).flat], object).reshape(x.shape)


def both_ways(model, *inputs):
    """The layer as two functions of arrays: called on known values, and traced."""
    layer = kprep.onnx.load(model)

    def call(*xs):
        return layer(dict(zip(layer.input_names, xs, strict=True)))

    specs = [tf.TensorSpec([None] * x.ndim, tf.as_dtype(x.dtype)) for x in inputs]
    traced = tf.function(call, autograph=False).get_concrete_function(*specs)

    def run_traced(*xs):
        result = traced(*map(tf.constant, xs, [spec.dtype for spec in specs]))
        assert traced.structured_outputs.shape.is_compatible_with(result.shape)
        return plain(result)

    return (lambda *xs: plain(call(*xs))), run_traced


def assert_equal(got, want, rtol=0.0, atol=0.0, name=""):
    assert (got.dtype, got.shape) == (want.dtype, want.shape), name
    if "float" in want.dtype.name:
        np.testing.assert_allclose(got.astype("f8"), want.astype("f8"), rtol, atol, err_msg=name)
    else:
        assert got.tolist() == want.tolist(), name


def check(want, op_type, *inputs, **attributes):
    for run in both_ways(one_node(op_type, *inputs, **attributes), inputs[0]):
        assert_equal(run(inputs[0]), want)


def check_with_onnxruntime(model, x):
    (want,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x0": x})
    for run in both_ways(model, x):
        assert_equal(run(x), want, rtol=1e-6)


@pytest.fixture(scope="module")
def shipped_cases():
    """ONNX's cases by operator. A module builds its cases on import, so only ours are imported."""
    names = {name.lower() for name in [*DOMAINS, "Constant"]}
    with warnings.catch_warnings(), pytest.MonkeyPatch.context() as patch:
        warnings.simplefilter("ignore")
        for package in (node_cases, importlib.import_module(f"{node_cases.__name__}.ai_onnx_ml")):
            for module in pkgutil.iter_modules(package.__path__):
                if module.name.replace("_", "") in names:
                    importlib.import_module(f"{package.__name__}.{module.name}")
        patch.setattr(node_cases, "import_recursive", lambda package: None)
        cases = node_cases.collect_testcases()
    by_operator = {}
    for case in cases:
        if "_expanded" not in case.name:
            by_operator.setdefault(case.model.graph.node[0].op_type, []).append(case)
    return by_operator


def as_array(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    value = np.asarray(value)
    return value.astype(object) if value.dtype.kind == "U" else value


WITHOUT_CASES = {"Imputer", "Normalizer", "OneHotEncoder", "Scaler", "Tokenizer"}
LACKING = re.compile(r"float8_e(4m3fnuz|5m2fnuz|8m0fnu)|float[46]_\w+|u?int2")


@pytest.mark.parametrize("op_type", sorted({*DOMAINS, "Constant"} - WITHOUT_CASES))
def test_onnx_node_cases(op_type, shipped_cases):
    docs = (ROOT / "docs/onnx-import.md").read_text()
    for case in shipped_cases[op_type]:
        ((inputs, (want,)),) = case.data_sets
        if any(not info.type.HasField("tensor_type") for info in case.model.graph.input):
            with pytest.raises(TypeError, match="dense tensors only"):
                kprep.onnx.load(case.model)
            continue
        inputs, want = list(map(as_array, inputs)), as_array(want)
        lacking = [x.dtype.name for x in (*inputs, want) if LACKING.fullmatch(x.dtype.name)]
        if lacking:
            assert f"`{lacking[0]}`" in docs
            with pytest.raises(TypeError, match=lacking[0]):
                kprep.onnx.load(case.model)
            continue
        for run in both_ways(case.model, *inputs):
            assert_equal(run(*inputs), want, case.rtol, case.atol, case.name)


def test_every_operator_is_in_the_docs_and_has_the_cases_there_are(shipped_cases):
    docs = (ROOT / "docs/onnx-import.md").read_text()
    assert [name for name in DOMAINS if not re.search(rf"\b{name}\b", docs)] == []
    assert set(DOMAINS) - set(shipped_cases) == WITHOUT_CASES


NUMBERS = "int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32 float64"


@pytest.mark.parametrize("dtype", NUMBERS.split())
def test_results_keep_each_dtype(dtype):
    nodes = {
        "Add(x, y)": [[7, 5], [5, 3]],
        "Sub(x, y)": [[5, 1], [3, -1]],
        "Mul(x, y)": [[6, 6], [4, 2]],
        "Div(x, x)": [[1, 1], [1, 1]],
        "Abs(x)": [[6, 3], [4, 1]],
        "Clip(x, two, two)": [[2, 2], [2, 2]],
        "Gather(x, one)": [[4, 1]],
    }
    if "16" not in dtype or "float" in dtype:
        nodes |= {"ReduceMax(x, one)": [[6], [4]], "ReduceMin(x, one)": [[3], [1]]}
    if dtype not in ("int8", "uint8", "int16", "uint16"):
        nodes |= {"ReduceSum(x)": [[14]], "ReduceProd(x)": [[72]], "ReduceMean(y)": [1.5]}
    others = {
        "Less(x, y)": np.array([[False, False], [False, True]]),
        "Equal(x, y)": np.zeros((2, 2), bool),
        "ArgMax(x)": i64([0, 0]),
        "Cast<to=8>(y)": strings("1", "2"),
    }
    wanted = {node: np.array(values).astype(dtype) for node, values in nodes.items()} | others
    name = {"float32": "float", "float64": "double"}.get(dtype, dtype)
    body = " ".join(f"r{position} = {node}" for position, node in enumerate(wanted))
    model = onnx.parser.parse_model(
        f'<opset_import: ["": 21]> g ({name}[N, 2] x, {name}[2] y, {name} two) => () '
        f"<int64[1] one = {{1}}> {{ {body} }}"
    )
    model.graph.output.extend(
        map(helper.make_empty_tensor_value_info, (n.output[0] for n in model.graph.node))
    )
    layer = kprep.onnx.load(model)
    feeds = {"x": [[6, 3], [4, 1]], "y": [1, 2], "two": 2}
    feeds = {key: np.array(values).astype(dtype) for key, values in feeds.items()}
    for outputs in (layer(feeds), tf.function(layer).get_concrete_function(feeds)(feeds)):
        for position, (node, want) in enumerate(wanted.items()):
            assert_equal(plain(outputs[f"r{position}"]), want, name=node)


EMPTY = np.zeros((2, 0), np.float32)
GRID = f32([1, 2], [3, 4])
NO_AXES = i64()


@pytest.mark.parametrize(
    ("want", "op_type", "inputs", "attributes"),
    [
        (i64(-3, -3, 3, -(2**63)), "Div", [i64(-11, 11, -11, -(2**63)), i64(3, -3, -3, -1)], {}),
        (f32(NAN, 0), "Mul", [f32(NAN, 2), f32(0)], {}),
        (f32(5, 7) / np.float32(3), "Div", [f32(5, 7), f32(3)], {}),
        (f32(3, 7), "ReduceSum", [GRID], {"axes": [-1], "keepdims": 0, "opset": 11}),
        (f32([10]), "ReduceSum", [GRID, NO_AXES], {}),
        (GRID, "ReduceMean", [GRID, NO_AXES], {"noop_with_empty_axes": 1}),
        (GRID**2, "ReduceSumSquare", [GRID], {"noop_with_empty_axes": 1}),
        (i64(2**62 + 2), "ReduceSum", [i64(2**62 + 1, 1)], {}),
        (i64([2**63 - 2], [-1]), "ReduceMean", [i64([2**63 - 1, 2**63 - 2], [-3, 0]), i64(1)], {}),
        (np.array([2**128 - 2**104], "f8"), "Clip", [np.array([1e300])], {"opset": 6}),
        (i64([2**63 - 1]), "ReduceMin", [EMPTY.astype("i8")], {}),
        (f32(NAN), "ReduceMax", [f32(1, NAN, 2)], {}),
        (f32(1, 2, NAN), "Clip", [f32(0, 3, NAN)], {"min": 1.0, "max": 2.0, "opset": 6}),
        (i64(-1, -(2**63), -(2**63)), "Cast", [f32(-1.7, NAN, 1e30)], {"to": 7}),
        (i64(2**63 - 1, -4), "Cast", [strings(str(2**63 - 1), "-4")], {"to": 7}),
        (EMPTY.T, "Reshape", [np.zeros((0, 1, 2), "f4"), i64(0, -1)], {}),
        (strings("b\0")[0, ...], "Gather", [strings("a", "b\0"), np.array(-1)], {}),
        (
            i64(2, 3, 4, -1),
            "LabelEncoder",
            [f32(1, NAN, -0.0, 7)],
            {"keys_floats": [1.0, 1.0, NAN, 0.0], "values_int64s": [2, 2, 3, 4]},
        ),
    ],
)
def test_edges_stated_by_hand(want, op_type, inputs, attributes):
    check(want, op_type, *inputs, **attributes)


WITH_NAN = f32([0, 0, NAN], [NAN, 1, 0], [0, NAN, 1], [-INF, NAN, -INF])
SIGNED = f32([-4, 2], [-4, -2], [0, -1], [0, 0])
CASED = strings("ÉéİıΣß ΑΣ ᾳǅ\0Aa𐐀\uffff", "", "\ufeffplain")
POOL = {"ngram_counts": [0, 2, 4], "pool_int64s": [5, 6, 5, 6, 5, 5, 2**62, 6, 5, 6]}
GRAMS = {**POOL, "ngram_indexes": [4, 3, 0, 1, 2], "weights": [0.5, 2.0, 3.0, 5.0, 7.0]}
GRAMS |= {"min_gram_length": 1, "max_gram_length": 3, "max_skip_count": 2}
LONG_GRAM = {"ngram_counts": [0] * 33, "pool_int64s": [1] * 33, "max_gram_length": 33}
LONG_GRAM |= {"ngram_indexes": [0], "weights": [1.0]}
PLAIN_TOKENS = {"mark": 0, "mincharnum": 1, "pad_value": "#"}
TOKENS = i64([5, 5, 2**62, 6, 5, 6, 6], [6, 1, 5, 1, 6, 5, 1])


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes"),
    [
        ("ArgMax", [WITH_NAN], {"axis": 1}),
        ("ArgMax", [WITH_NAN], {"axis": 1, "select_last_index": 1}),
        ("Cast", [f32(1, 0.1, 1e20, NAN, INF, -INF, 123456789)], {"to": 8}),
        ("Cast", [strings("1e-5", "+INF", "-inf", "NaN")], {"to": 1}),
        ("Cast", [f32(3e9, NAN, -1.5, 40_000)], {"to": 5}),
        ("Clip", [f32(INF, NAN, 1)], {}),
        ("ReduceMean", [EMPTY, i64(1)], {}),
        ("ArrayFeatureExtractor", [strings("a", "b"), i64([1], [0])], {}),
        ("Imputer", [WITH_NAN], {"imputed_value_floats": [7.0, 8, 9], "replaced_value_float": NAN}),
        ("Imputer", [i64([1, 2])], {"imputed_value_int64s": [2**62], "replaced_value_int64": 2}),
        ("Scaler", [i64([1, 2])], {"offset": [0.5, 1.0], "scale": [2.0, 3.0]}),
        ("Scaler", [np.array([1e9 + 1])], {"offset": [1e9], "scale": [2.0]}),
        *[("Normalizer", [SIGNED], {"norm": norm}) for norm in ("MAX", "L1", "L2")],
        ("Normalizer", [i64(3, 4)], {"norm": "L2"}),
        ("OneHotEncoder", [f32([1.7], [NAN], [2])], {"cats_int64s": [0, 1, 2, 2]}),
        ("LabelEncoder", [strings("b", "z")], {"classes_strings": ["a", "b"], "opset": 1}),
        ("LabelEncoder", [i64(1, -1)], {"classes_strings": ["a", "b"], "opset": 1}),
        (
            "LabelEncoder",
            [i64(1, 3)],
            {"keys_int64s": [1, 1], "values_floats": [5.0, 6], "opset": 2},
        ),
        *[
            ("StringNormalizer", [CASED], {"case_change_action": action, "locale": locale})
            for action in ("LOWER", "UPPER")
            for locale in ("C", "C.UTF-8")
        ],
        ("StringNormalizer", [strings("ς", "Σ", "İ")], {"stopwords": ["σ"], "locale": "C.UTF-8"}),
        *[("TfIdfVectorizer", [TOKENS], {**GRAMS, "mode": m}) for m in ("IDF", "TFIDF")],
        ("TfIdfVectorizer", [TOKENS], {**GRAMS, "mode": "TF", "max_skip_count": 20}),
    ],
)
def test_agrees_with_onnxruntime(op_type, inputs, attributes):
    check_with_onnxruntime(one_node(op_type, *inputs, **attributes), inputs[0])


@pytest.mark.parametrize(
    "attributes",
    [
        {"tokenexp": "[a-zA-Z0-9_]+"},
        {"tokenexp": ".", "mark": 1},
        {"tokenexp": r"\b\pL\w*\b", "mincharnum": 2},
        {"tokenexp": r"a*", "mark": 1},
        {"tokenexp": "a|ab|(?i:é+)b?"},
        {"tokenexp": r"(?m)^\w+?$|\Q-.\E{1,2}|[[:upper:]\]]\B"},
        {"tokenexp": r"\w\w?-*", "mincharnum": 3},
        {"tokenexp": "a*(?i)*|(ab|cd|ef){1000}"},
        {"tokenexp": "(" * 60 + "a|ab" + ")" * 60},
        {"tokenexp": "(?U)a+b?"},
        {"tokenexp": "(a|é){1,2}?b*"},
        {"tokenexp": r"(?:(a|b)+(?i)\Q.\E?)\b"},
        {"separators": ["a*"]},
        {"separators": ["(a|b){0,2}-?"]},
        {"separators": [""]},
        {"separators": [" ", r"\.", "^a"], "mincharnum": 2},
        {"separators": ["-|-a", r"\b"]},
    ],
    ids=str,
)
def test_tokenizer_agrees_with_onnxruntime(attributes):
    x = strings(["abab", "abc-- -.. Éé"], ["", "a\nab\nA] -a.b"])
    model = one_node("Tokenizer", x, **{**PLAIN_TOKENS, **attributes})
    session, runs = onnxruntime.InferenceSession(model.SerializeToString()), both_ways(model, x)

    @given(st.lists(st.text("abAéÉ-.] \n\0😀", max_size=12) | st.text(), min_size=1, max_size=6))
    @example(x)
    def agrees(texts):
        batch = np.atleast_2d(np.array(texts, object))
        for run in runs:
            assert_equal(run(batch), session.run(None, {"x0": batch})[0])

    agrees()


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "message"),
    [
        ("Div", [i64(1), i64(0)], {}, "divides an integer by"),
        ("Gather", [f32(1, 2), i64(-3)], {}, "is outside axis 0"),
        ("ArrayFeatureExtractor", [GRID, i64(-1)], {}, "is outside axis 1"),
        ("OneHotEncoder", [strings("z")], {"cats_strings": ["a"], "zeros": 0}, "no category"),
        ("Scaler", [f32([1])], {"offset": [1.0, 2], "scale": [1.0, 1]}, "2 offsets|EnsureShape"),
        ("Cast", [strings("many")], {"to": 1}, "many"),
        ("ArgMax", [EMPTY], {"axis": 1}, "Its axis has"),
        ("StringNormalizer", [strings(b"\xff")], {}, "takes UTF-8"),
        ("StringNormalizer", [strings(["a"], ["b"])], {"stopwords": ["a"]}, "one row"),
        ("ConstantOfShape", [i64(2**40, 2**40)], {"shape": [2]}, "dense_bytes"),
    ],
)
def test_bad_values_name_the_node(op_type, inputs, attributes, message):
    model = one_node(op_type, *inputs, **attributes)
    known, traced = both_ways(model, inputs[0])
    with pytest.raises(ValueError, match=rf"node 'step' \({op_type}\), given .*({message})"):
        known(inputs[0])
    with pytest.raises(tf.errors.InvalidArgumentError, match=message) as raised:
        traced(inputs[0])
    assert f"{op_type}.step" in raised.value.message


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "error", "message"),
    [
        ("Add", [GRID, i64(1)], {}, TypeError, r"float32 \(None, None\), int64 \(1,\).*same dtype"),
        ("Log", [i64(1)], {}, TypeError, "cannot be int64"),
        ("Less", [strings("a"), strings("b")], {}, TypeError, "cannot be string"),
        ("Add", [GRID], {}, ValueError, r"takes \['A', 'B'\]"),
        ("Add", [GRID, GRID], {"broadcast": 1, "axis": 0, "opset": 6}, ValueError, "opset 7"),
        ("ArgMax", [GRID], {"keepdims": 2}, ValueError, "keepdims is 2. Use 0 or 1"),
        ("Reshape", [GRID, i64(2**62, 2**62, -1)], {}, ValueError, "does not fit"),
        ("ConstantOfShape", [i64(1)], {"value": tensor(strings("a"))}, ValueError, "real number"),
        *[
            ("LabelEncoder", [i64(1)], {"keys_int64s": [1, 1], **attributes}, error, message)
            for attributes, error, message in (
                ({"values_floats": [NAN, 2.0]}, ValueError, "several values for the key 1"),
                ({"values_tensor": tensor(np.ones(2, bool))}, TypeError, "values of bool"),
                ({"values_tensor": tensor(np.ones(2)), "default_float": 5.0}, TypeError, "fit"),
            )
        ],
        *[
            ("TfIdfVectorizer", [TOKENS], {**GRAMS, "mode": "IDF", **changes}, ValueError, message)
            for changes, message in (({"weights": [INF] * 5}, "finite"), (LONG_GRAM, "33-grams"))
        ],
        *[
            ("Tokenizer", [CASED], {**PLAIN_TOKENS, **attributes}, ValueError, message)
            for attributes, message in (
                ({"tokenexp": "(?<=a)b"}, "not valid in RE2"),
                ({"tokenexp": r"a\C"}, "can split a character"),
                ({"tokenexp": "a+", "mincharnum": 256}, "mincharnum of 1 to 255"),
            )
        ],
        ("ReduceSum", [GRID], {"axes": [0]}, ValueError, "attribute 'axes'"),
        ("ReduceSum", [GRID, i64(2)], {}, ValueError, "Axis 2 is outside rank 2"),
        ("ReduceMax", [GRID, i64(1, -1)], {}, ValueError, "repeat"),
        ("Reshape", [GRID, i64(-2, 2)], {}, ValueError, "does not fit"),
        ("Concat", [GRID, GRID], {}, ValueError, "lacks the attributes"),
        ("OneHotEncoder", [i64(1)], {"cats_strings": ["1"]}, TypeError, "keys are string"),
        ("Normalizer", [GRID], {"norm": "L3"}, ValueError, "norm is 'L3'"),
        ("StringNormalizer", [CASED], {"locale": "tr_TR"}, ValueError, "own rules"),
        (
            "TfIdfVectorizer",
            [TOKENS],
            {**GRAMS, "mode": "TF", "ngram_counts": [0, 3]},
            ValueError,
            "part",
        ),
    ],
)
def test_bad_nodes_fail_at_load(op_type, inputs, attributes, error, message):
    with pytest.raises(error, match=rf"node 'step' \({op_type}\).*{message}"):
        kprep.onnx.load(one_node(op_type, *inputs, shape=[None] * inputs[0].ndim, **attributes))


def test_axes_that_are_fed_may_not_repeat():
    model = one_node("ReduceSum", GRID, i64(1, -1))
    model.graph.ClearField("initializer")
    model.graph.input.append(helper.make_tensor_value_info("x1", onnx.TensorProto.INT64, [2]))
    for run in both_ways(model, GRID, i64(0, 1)):
        assert run(GRID, i64(0, -1)).tolist() == [[10]]
        with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match="repeat"):
            run(GRID, i64(1, -1))


def test_shapes_that_do_not_broadcast_are_named():
    layer = kprep.onnx.load(one_node("Greater", GRID, f32(1, 2, 3)))
    with pytest.raises(ValueError, match=r"\(Greater\), given float32 \(2, 2\), float32 \(3,\)"):
        layer(GRID)
