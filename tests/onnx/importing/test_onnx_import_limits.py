"""Small models that ask for much memory, time or recursion."""

import numpy as np
import onnx
import pytest
import tensorflow as tf

import kprep.onnx
from kprep.onnx.importing import patterns

from helpers import in_graph, lists

pytestmark = pytest.mark.once

LIMIT = 2**20
HUGE = 2**40


@pytest.fixture(autouse=True)
def _small_limit(monkeypatch):
    monkeypatch.setattr(kprep.limits, "dense_bytes", LIMIT)


def parsed(nodes, inputs="float[N] x"):
    opsets = '"": 21, "ai.onnx.ml": 4, "com.microsoft": 1'
    return onnx.parser.parse_model(f"<opset_import: [{opsets}]> g ({inputs}) => (y) {{ {nodes} }}")


def ints(name, *values):
    return f"{name} = Constant<value = int64[{len(values)}] {{{', '.join(map(str, values))}}}>() "


def chain(nodes, count):
    """`nodes` again and again, with `{i}` counting from 0 and `{j}` from 1."""
    return "".join(nodes.format(i=i, j=i + 1) + " " for i in range(count))


def zeros(name, count):
    return ints("count", count) + f"{name} = ConstantOfShape<value = int64[1] {{0}}>(count) "


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        (
            ints("s", LIMIT // 8)
            + chain("a{i} = ConstantOfShape(s)", 3)
            + "b = Add(a0, a1) y = Add(a2, b)",
            "would then hold",
        ),
        (ints("a0", 1) + chain("a{j} = Concat<axis=0>(a{i}, a{i})", 40) + "y = Neg(a40)", "take"),
        (ints("s", 0, HUGE) + "a = ConstantOfShape(s) y = ArgMax<axis = 1>(a)", "would take"),
        (ints("s", 0, HUGE) + "y = Reshape<allowzero = 1>(x, s)", "would then hold"),
        (f"a = Constant<value = float[0, {HUGE}] {{}}>() y = ReduceSum(a)", "past the limit"),
        (zeros("a", LIMIT // 16) + "y = Cast<to = 8>(a)", "would take"),
        (zeros("a", 33) + "y = Reshape(x, a)", "33 values as shape"),
        (zeros("a", 33) + "y = ReduceSum(x, a)", "33 values as axes"),
        (
            ints("s", *[1] * 20) + "a = ConstantOfShape<value = int64[1] {0}>(s) y = Gather(a, a)",
            "39 axes",
        ),
    ],
    ids=lambda text: text[-24:],
)
def test_large_results_are_refused_at_load(nodes, message):
    with pytest.raises(ValueError, match=message):
        kprep.onnx.load(parsed(nodes))


@pytest.mark.parametrize("shape", [[2**62] * 2, [1] * 33])
def test_impossible_inputs_are_refused(shape):
    with pytest.raises(ValueError, match="Input 'x' is damaged"):
        kprep.onnx.load(parsed("y = Neg(x)", f"float{shape} x"))


LONG = f'"{"a" * 2000}"'


@pytest.mark.parametrize(
    "nodes",
    [
        ints("s", -1, 1) + "a = Reshape(x, s) y = Add(a, x)",
        ints("s", -1, 1)
        + ints("t", -1, 1000)
        + "a = Reshape(x, s) b = Reshape(x, t) y = Add(a, b)",
        "a0 = Neg(x) " + chain("a{j} = Concat<axis = 0>(a{i}, a{i})", 8) + "y = Neg(a8)",
        f"t = Constant<value_strings = [{LONG}]>() y = Gather(t, x)",
        f"t = Constant<value_string = {LONG}>() c = Equal(x, x) y = Where(c, t, t)",
        f"y = ai.onnx.ml.LabelEncoder<keys_int64s = [0], values_strings = [{LONG}]>(x)",
        f'a = Cast<to = 8>(x) t = Constant<value_strings = ["b c"]>() b = Concat<axis = 0>(a, t) '
        f'y = com.microsoft.Tokenizer<mark=0, mincharnum=1, pad_value={LONG}, separators=[" "]>(b)',
        'y = TfIdfVectorizer<mode = "TF", max_skip_count = 999, min_gram_length = 2, '
        "max_gram_length = 2, ngram_counts = [0, 0], ngram_indexes = [0], pool_int64s = [1, 2]>(x)",
    ],
    ids=[
        "two open axes",
        "one open axis",
        "Concat",
        "Gather",
        "Where",
        "LabelEncoder",
        "Tokenizer",
        "TfIdfVectorizer",
    ],
)
def test_results_that_grow_with_the_batch_are_refused_in_a_call_and_in_a_graph(nodes):
    layer, x = kprep.onnx.load(parsed(nodes, "int64[] x")), np.zeros(1000, "int64")
    with pytest.raises(ValueError, match="dense_bytes"):
        layer(x)
    with pytest.raises(tf.errors.InvalidArgumentError, match="dense_bytes"):
        in_graph(layer, x)


@pytest.mark.parametrize(
    ("nodes", "want"),
    [
        (
            ints("a0")
            + ints("rest", -1)
            + chain("a{j} = Concat<axis = 0>(a{i}, a{i})", 40)
            + "s = Concat<axis = 0>(a40, rest) y = Reshape(x, s)",
            [5, 6],
        ),
        (
            ints("a0", 1)
            + chain("b{i} = Equal(a{i}, a{i}) a{j} = Cast<to = 7>(b{i})", 40)
            + "y = Gather(x, a40)",
            [6],
        ),
    ],
    ids=["shape", "indices"],
)
def test_a_constant_whose_history_doubles_at_each_node_still_loads(nodes, want):
    layer, x = kprep.onnx.load(parsed(nodes)), np.float32([5, 6])
    assert lists(layer(x)) == lists(in_graph(layer, x)) == want


@pytest.mark.parametrize(
    ("pattern", "text"),
    [
        ("(" * 40 + "a*" + ")+" * 40 + "b|c", "a" * 30),
        ("a*b|c", "a" * 30_000),
        ("(a?){200}b|c", "a" * 5000),
    ],
    ids=["nested", "open-ended", "counted"],
)
def test_patterns_that_backtrack_are_matched_without_doing_so(pattern, text):
    nodes = f'y = com.microsoft.Tokenizer<mark=0, mincharnum=1, pad_value="", tokenexp="{pattern}">'
    layer = kprep.onnx.load(parsed(nodes + "(x)", "string[] x"))
    assert lists(layer([text + "c"])) == [[b"c"]]


def test_a_pattern_that_reads_the_whole_text_for_each_token_is_stopped(monkeypatch):
    monkeypatch.setattr(patterns, "_SPARE_SECONDS", 0)
    monkeypatch.setattr(patterns, "_SECONDS_A_BYTE", 1e-7)
    nodes = 'y = com.microsoft.Tokenizer<mark=0, mincharnum=1, pad_value="", tokenexp="a*b|a">(x)'
    with pytest.raises(ValueError, match="again and again"):
        kprep.onnx.load(parsed(nodes, "string[] x"))(["a" * 30_000])


@pytest.mark.parametrize(
    ("pattern", "is_servable"),
    [
        (r"\b\w\w+\b", True),
        ("(?i)(?:(a|[b-d])+x?){1}", False),
        ("((a|b)+)(c)", True),
        ("a|ab", False),
    ],
)
def test_plain_patterns_need_no_python_in_a_graph(pattern, is_servable):
    assert patterns.Pattern(pattern).first_is_longest == is_servable


@pytest.mark.parametrize(
    "nodes",
    [
        chain("a{j} = Neg(a{i})", 40) + "y = Neg(a40)",
        chain("b{i} = ReduceSum(a0)", 40) + "y = Neg(b39)",
    ],
    ids=["large results", "large operands"],
)
def test_much_work_on_small_input_is_refused_at_load_in_a_call_and_in_a_graph(nodes):
    with pytest.raises(ValueError, match="would work through.*dense_bytes"):
        kprep.onnx.load(parsed(zeros("a0", LIMIT // 32) + nodes))
    grown = ints("s", -1, 1) + "c = Reshape(x, s) a0 = Add(c, x) "
    layer = kprep.onnx.load(parsed(grown + nodes, "float[] x"))
    x = np.zeros(300, "float32")
    assert lists(layer(x[:9])) == lists(in_graph(layer, x[:9]))
    with pytest.raises(ValueError, match="would work through"):
        layer(x)
    with pytest.raises(tf.errors.InvalidArgumentError, match="would work through"):
        in_graph(layer, x)


def test_work_in_proportion_to_the_batch_is_not_limited():
    layer = kprep.onnx.load(parsed("a0 = Neg(x) " + chain("a{j} = Neg(a{i})", 40) + "y = Neg(a40)"))
    x = np.ones(LIMIT // 8, "float32")
    assert lists(layer(x)) == lists(in_graph(layer, x)) == x.tolist()


def test_text_that_could_split_past_the_limit_is_refused():
    nodes = 'y = com.microsoft.Tokenizer<mark=0, mincharnum=1, pad_value="", tokenexp="b">(x)'
    with pytest.raises(ValueError, match="dense_bytes"):
        kprep.onnx.load(parsed(nodes, "string[] x"))(["a" * (LIMIT // 16)])


def test_skips_past_the_end_of_a_row_cost_nothing():
    nodes = (
        f'y = TfIdfVectorizer<mode = "TF", max_skip_count = {2**63 - 1}, min_gram_length = 2, '
        "max_gram_length = 2, ngram_counts = [0, 0], ngram_indexes = [0], pool_int64s = [1, 2]>(x)"
    )
    assert lists(kprep.onnx.load(parsed(nodes, "int64[] x"))([1, 2, 0, 2])) == [2]


def test_a_message_that_nests_deeply_is_refused():
    model = parsed("y = Neg(x)")
    graph = model.graph
    for _ in range(1500):
        graph = graph.node.add(op_type="If").attribute.add(name="then_branch").g
    with pytest.raises(ValueError, match="nested too deeply"):
        kprep.onnx.load(model)
