"""Each operation of the ONNX engine, run in onnxruntime against NumPy's."""

import operator
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest

from kprep.columns import Column
from kprep.kernel.ops import NUMPY, Ops
from kprep.kernel.text import Tokenizer
from kprep.onnx.exporting.builder import GraphBuilder, value_info
from kprep.onnx.exporting.ops import GraphOps
from kprep.onnx.exporting.tensor import GraphTensor

pytestmark = pytest.mark.only("torch")
INTS = np.array([7, -7, 0, 2**53 + 1, -(2**62) - 3, 7, -86_401])
WORDS = INTS.view(np.uint64)
FLOATS = np.array([2.5, -0.1, np.nan, 1.0, np.inf, 0.0, -7.0])
MARKS = np.array([True, False, False, True, True, False, True])
TEXTS = np.array(["a", "", "Él, no", "a", "b c d", "x" * 70, "😀"], object)
IDS = np.array([2, 0, 1, 1, -1, 2, 0])
GRID = np.array([[2, 2, -1], [0, 1, 2]])
TEXT_GRID = TEXTS[:6].reshape(2, 3)
F4 = np.dtype(np.float32)
POSITIONS = {b"a": 1, b"\xff": 0, "😀".encode(): 2}
VOCABULARY = SimpleNamespace(
    positions=lambda: POSITIONS,
    find=lambda x: np.array([POSITIONS.get(text.encode(), -1) for text in x], np.int64),
)


def rows(ops, x):
    return ops.shape(x)[0]


def splits(ops, ids):
    return ops.concat([np.zeros(1, np.int64), ops.cumsum(ids + 1)], 0)


def tokens(ops, x):
    tokenizer = Tokenizer("lower_and_strip_punctuation", "whitespace", (2, 1), False)
    return ops.tokenize(tokenizer, Column(x)).splits[0]


def spelled_again(ops, x):
    points, splits = ops.code_points(x)
    return ops.spell(points, splits, x, ops.range(rows(ops, points)), np.zeros(0, np.int64))


# By the operation's name: a function of the engine and of an array, and the arrays to give it.
CASES = {
    "where": (lambda o, x: o.where(x == x[::-1], x, x[::-1]), INTS, WORDS, MARKS, TEXTS, FLOATS),
    "maximum": (lambda o, x: o.maximum(x, x[::-1]), INTS, WORDS, FLOATS, FLOATS[1:]),
    "minimum": (lambda o, x: o.minimum(1, x), INTS, FLOATS, IDS.astype("int8")),
    "floor": (lambda o, x: o.floor(x), FLOATS, FLOATS.astype("float16")),
    "isnan": (lambda o, x: o.isnan(x), FLOATS, INTS),
    "log": (lambda o, x: o.log(x), FLOATS, IDS),
    "sqrt": (lambda o, x: o.sqrt(x), FLOATS, FLOATS.astype(F4)),
    "cast": (lambda o, x: o.cast(x, "float32"), INTS, MARKS, FLOATS),
    "bitcast": (lambda o, x: o.bitcast(x, np.uint64), INTS),
    "shift_left": (lambda o, x: o.shift_left(x, 9), WORDS, INTS),
    "shift_right": (lambda o, x: o.shift_right(x, 9), WORDS, INTS),
    "modulo": (lambda o, x: o.modulo(x, 2**62 + 1), WORDS),
    "divide": (lambda o, x: o.stack(list(o.divide(x, 10**8)), 0), WORDS),
    "dtype": (lambda o, x: o.cast(IDS + 1, o.dtype(x)), FLOATS, WORDS),
    "shape": (lambda o, x: o.stack([o.cast(n, np.int64) for n in o.shape(x)], 0), GRID),
    "reshape": (lambda o, x: o.reshape(o.reshape(x, [-1]), [3, rows(o, x)]), GRID, TEXT_GRID),
    "broadcast_to": (lambda o, x: o.broadcast_to(x, [2, rows(o, x)]), WORDS, TEXTS),
    "concat": (lambda o, x: o.concat([x, x[:, :1]], -1), GRID, TEXT_GRID),
    "stack": (lambda o, x: o.stack([x, x[::-1]], -1), GRID, TEXTS),
    "zeros_like": (lambda o, x: o.zeros_like(x), WORDS, GRID, MARKS),
    "ones_like": (lambda o, x: o.ones_like(x, F4), TEXTS, GRID),
    "range": (lambda o, x: o.range(rows(o, x)), INTS),
    "gather": (lambda o, x: o.gather(TEXT_GRID.T, x), IDS, GRID),
    "select": (lambda o, x: o.select(x, o.range(rows(o, x)) % 3 != 1), TEXTS, WORDS, GRID),
    "cumsum": (lambda o, x: o.cumsum(x), INTS, FLOATS, MARKS),
    "total": (lambda o, x: o.total(x), INTS, FLOATS[:2]),
    "longest": (lambda o, x: o.longest(x), IDS),
    "argsort": (lambda o, x: o.argsort(x), INTS, np.tile(IDS, 30), FLOATS[3:]),
    "segment_sum": (lambda o, x: o.segment_sum(x, o.range(rows(o, x)) % 2, 3), INTS, FLOATS),
    "search": (
        lambda o, x: sum(o.search(np.linspace(-7, 1, n), x) for n in (0, 9, 129)),
        FLOATS,
    ),
    "row_ids": (lambda o, x: o.row_ids(splits(o, x), splits(o, x)[-1]), IDS, IDS[:5], IDS[4:]),
    "hash_strings": (lambda o, x: o.hash_strings(x, 1000, (1, 2)), TEXTS),
    "fingerprint_strings": (lambda o, x: o.fingerprint_strings(x), TEXT_GRID),
    "equals_string": (lambda o, x: o.equals_string(x, b"a") | o.equals_string(x, b"\xff"), TEXTS),
    "flatten_strings": (lambda o, x: o.flatten_strings(x), TEXT_GRID),
    "code_points": (lambda o, x: o.concat(list(o.code_points(x)), 0), TEXTS, TEXT_GRID),
    "spell": (spelled_again, TEXTS),
    "find": (lambda o, x: o.find(VOCABULARY, x), TEXTS),
    "tokenize": (tokens, TEXTS),
    "constant": (lambda o, x: x * o.constant(np.array([0.1]), "float32", x), FLOATS.astype(F4)),
    "raise_if": (lambda o, x: o.raise_if(x[:0] != x[:0], x, "{}", x), WORDS, TEXTS, MARKS),
    "raise_if_too_large": (lambda o, x: o.raise_if_too_large(rows(o, x) > 9, 0, "{}", x), INTS),
    "cell_positions": (lambda o, x: o.cell_positions(x, None, 3), GRID),
    "scatter": (
        lambda o, x: (
            o.scatter(x, None, (rows(o, x), 3), F4, True, None, None)
            + o.scatter(
                x[:, 2], x[:, 0] * 0, (1, 3), F4, False, o.cast(x[:, 1], F4), np.arange(3, dtype=F4)
            )
        ),
        GRID,
    ),
}


def assert_agrees(function, given):
    ops = GraphOps(GraphBuilder())
    x = GraphTensor(ops, "x", given.dtype, (None, *given.shape[1:]))
    y = function(ops, x)
    model = ops.graph.model(
        [value_info("x", x.dtype, x.shape)], [(y.name, value_info("y", y.dtype, y.shape))]
    )
    onnx.checker.check_model(model, full_check=True)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    for batch in (given, given[:0]):
        (got,) = session.run(None, {"x": batch})
        with np.errstate(all="ignore"):
            wanted = np.asarray(function(NUMPY, batch))
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        assert all(size in (None, n) for size, n in zip(y.shape, got.shape, strict=True))
        if got.dtype.kind == "f":
            np.testing.assert_allclose(got, wanted, rtol=4 * np.finfo(got.dtype).eps)
        else:
            assert got.tolist() == wanted.tolist()


def test_every_operation_has_a_case():
    questions = {"has_sparse", "is_eager", "is_xla", "if_any"}
    names = {name for name in [*vars(Ops), *Ops.__annotations__] if not name.startswith("_")}
    assert names - questions == set(CASES)


@pytest.mark.parametrize("name", CASES)
def test_operation_agrees_with_numpy(name):
    function, *arrays = CASES[name]
    for x in arrays:
        assert_agrees(function, x)


@pytest.mark.parametrize(
    "name",
    [
        "add",
        "sub",
        "mul",
        "truediv",
        "floordiv",
        "mod",
        "and_",
        "or_",
        "xor",
        "lt",
        "le",
        "gt",
        "ge",
        "eq",
        "ne",
    ],
)
def test_operator_agrees_with_numpy(name):
    apply = getattr(operator, name)
    pairs = [(INTS, 7), (INTS, -3), (WORDS, 10**8), (IDS.astype("int8"), 100)]
    if name not in ("and_", "or_", "xor"):
        pairs += [(FLOATS, 0.1), (FLOATS.astype(F4), -2), (IDS, np.array([0.5]))]
    for x, other in pairs:
        assert_agrees(lambda _, x, other=other: apply(x, other), x)
        assert_agrees(lambda _, x, other=other: apply(other, x), x[x != 0])


def test_no_integer_divisor_stops_the_runtime():
    x = np.array([-(2**63), 5, 0, -1])
    for apply in (operator.floordiv, operator.mod):
        assert_agrees(lambda _, x, apply=apply: apply(x[:, None], x), x)
        assert_agrees(lambda _, x, apply=apply: apply(x, -1), x)
        assert_agrees(lambda _, x, apply=apply: apply(x[:, None], x), x.view(np.uint64))


def test_signs_and_powers_agree_with_numpy():
    for x in (INTS, FLOATS, IDS.astype("int16")):
        assert_agrees(lambda _, x: abs(-(x**3)), x)
    assert_agrees(lambda _, x: ~x, INTS)
    assert_agrees(lambda _, x: ~x ^ x[::-1] & x, MARKS)


@pytest.mark.parametrize(
    "index",
    [
        np.s_[1:],
        np.s_[:-1, -1],
        np.s_[:, None, 0],
        np.s_[..., None],
        np.s_[None, ..., 5:],
        np.s_[::2, ::-1],
    ],
    ids=str,
)
def test_indexing_agrees_with_numpy(index):
    for x in (GRID, TEXT_GRID):
        assert_agrees(lambda _, x: x[index], x)
