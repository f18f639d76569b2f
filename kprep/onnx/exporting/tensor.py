"""A value in an ONNX graph, with NumPy's operators and basic indexing."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from types import EllipsisType
from typing import TYPE_CHECKING, NoReturn, TypeAlias, cast

import numpy as np
from numpy.typing import DTypeLike

from kprep.columns import Array, Shape
from kprep.onnx.exporting.builder import STRING, element_type

if TYPE_CHECKING:
    from kprep.onnx.exporting.ops import GraphOps

_IndexPart: TypeAlias = int | slice | EllipsisType | None
_Operator: TypeAlias = Callable[["GraphTensor", Array], "GraphTensor"]
_END = 2**63 - 1
_ON_BOOLS = {"BitwiseAnd": "And", "BitwiseOr": "Or", "BitwiseXor": "Xor", "Equal": "Equal"}
_COMPARISONS = ("Equal", "Less", "GreaterOrEqual")


def common_dtype(*operands: Array) -> np.dtype:
    """The dtype that NumPy would compute in."""
    kinds = [getattr(x, "dtype", STRING if isinstance(x, str | bytes) else x) for x in operands]
    dtype = np.result_type(*kinds)
    return STRING if dtype.kind in "SU" else dtype


def wide_dtype(dtype: np.dtype) -> np.dtype:
    """A dtype that holds the same values, and that onnxruntime has most operators for."""
    if dtype.kind in "biu" and dtype != np.uint64:
        return np.dtype(np.int64)
    return np.dtype(np.float32) if dtype == np.float16 else dtype


def broadcast_shape(*shapes: Shape) -> Shape:
    sizes = []
    for axis in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        known = set(axis) - {1, None}
        if len(known) > 1:
            raise ValueError(f"it combines shapes {shapes}, which do not broadcast.")
        sizes.append(known.pop() if known else None if None in axis else 1)
    return tuple(sizes[::-1])


def _ops_of(a: Array, b: Array) -> "GraphOps":
    """At least one operand is the graph's."""
    return cast(GraphTensor, a if isinstance(a, GraphTensor) else b).ops


def _elementwise(operator: str, a: Array, b: Array, **attributes: object) -> "GraphTensor":
    ops, dtype = _ops_of(a, b), common_dtype(a, b)
    working = wide_dtype(dtype)
    if dtype.kind == "b" and operator in _ON_BOOLS:
        operator, working = _ON_BOOLS[operator], dtype
    elif dtype == STRING and operator == "Add":
        operator = "StringConcat"
    a, b = ops.cast(a, working), ops.cast(b, working)
    shape = broadcast_shape(a.shape, b.shape)
    if operator in _COMPARISONS:
        return a.apply(operator, b, dtype=bool, shape=shape)
    return a.apply(operator, b, dtype=None, shape=shape, **attributes).cast(dtype)


def _divide(a: Array, b: Array) -> "GraphTensor":
    if common_dtype(a, b).kind != "f":
        a = _ops_of(a, b).cast(a, np.float64)
    return _elementwise("Div", a, b)


def _truncated_remainder(a: Array, b: Array) -> tuple["GraphTensor", "GraphTensor"]:
    """C's remainder of floats, which is ONNX's only one, and where Python's differs from it."""
    rest = _elementwise("Mod", a, b, fmod=1)
    return rest, (rest != 0) & ((rest < 0) ^ (b < 0))


def _is_positive(divisor: Array) -> bool:
    return not isinstance(divisor, GraphTensor) and bool(np.all(divisor > 0))


def _safe_divisor(a: Array, b: Array) -> tuple["GraphTensor", "GraphTensor"]:
    """1 in place of 0 and -1, by which a CPU cannot divide every integer, and where those were."""
    by = _ops_of(a, b).cast(b, common_dtype(a, b))
    is_unsafe = by == 0 if by.dtype.kind == "u" else (by == 0) | (by == -1)
    return by.ops.where(is_unsafe, 1, by), is_unsafe


def _remainder(a: Array, b: Array) -> "GraphTensor":
    if common_dtype(a, b).kind != "f":
        return _elementwise("Mod", a, b if _is_positive(b) else _safe_divisor(a, b)[0])
    rest, differs = _truncated_remainder(a, b)
    return rest.ops.where(differs, rest + b, rest)


def _floor_divide(a: Array, b: Array) -> "GraphTensor":
    kind = common_dtype(a, b).kind
    if kind == "f":
        rest, differs = _truncated_remainder(a, b)
        return ((a - rest) / b).mapped("Round") - differs
    # ONNX rounds toward zero, which is up for a negative quotient.
    if _is_positive(b):
        quotient = _elementwise("Div", a, b)
        return quotient if kind == "u" else quotient - (a < quotient * b)
    safe, is_unsafe = _safe_divisor(a, b)
    quotient = _elementwise("Div", a, safe)
    is_rounded_up = a - quotient * safe != _elementwise("Mod", a, safe)
    return safe.ops.where(is_unsafe, a * b, quotient - is_rounded_up)


def _power(a: Array, b: Array) -> "GraphTensor":
    if common_dtype(a, b).kind == "f":
        return _elementwise("Pow", a, b)
    if not isinstance(b, int) or b < 0:
        raise TypeError("ONNX has no exact power of integers. Cast them to floats first.")
    return cast(GraphTensor, math.prod([a] * b, start=_ops_of(a, b).ones_like(a)))


def _both_ways(how: str | _Operator) -> tuple[_Operator, _Operator]:
    """The methods for `tensor op other` and `other op tensor`."""

    def method(a: Array, b: Array) -> "GraphTensor":
        return _elementwise(how, a, b) if isinstance(how, str) else how(cast(GraphTensor, a), b)

    return method, lambda self, other: method(other, self)


@dataclass(frozen=True, eq=False)
class GraphTensor:
    """Attributes:
    ops: The engine, whose graph it is in.
    shape: Its sizes, with None for those that are known only as the graph runs.
    feeds: The graph's inputs whose values it holds, before any layer has changed them.
    """

    ops: "GraphOps"
    name: str
    dtype: np.dtype
    shape: Shape
    feeds: frozenset[str] = frozenset()

    # Makes NumPy leave `array * tensor` to the methods below.
    __array_ufunc__ = None
    __add__, __radd__ = _both_ways("Add")
    __sub__, __rsub__ = _both_ways("Sub")
    __mul__, __rmul__ = _both_ways("Mul")
    __truediv__, __rtruediv__ = _both_ways(_divide)
    __floordiv__, __rfloordiv__ = _both_ways(_floor_divide)
    __mod__, __rmod__ = _both_ways(_remainder)
    __pow__, __rpow__ = _both_ways(_power)
    __and__, __rand__ = _both_ways("BitwiseAnd")
    __or__, __ror__ = _both_ways("BitwiseOr")
    __xor__, __rxor__ = _both_ways("BitwiseXor")
    __lt__, __gt__ = _both_ways("Less")
    __ge__, __le__ = _both_ways("GreaterOrEqual")

    def __eq__(self, other: Array) -> "GraphTensor":  # type: ignore[override]
        return _elementwise("Equal", self, other)

    def __ne__(self, other: Array) -> "GraphTensor":  # type: ignore[override]
        return ~(self == other)

    def __invert__(self) -> "GraphTensor":
        return self.apply("Not" if self.dtype.kind == "b" else "BitwiseNot")

    def __neg__(self) -> "GraphTensor":
        return self.mapped("Neg")

    def __abs__(self) -> "GraphTensor":
        return self.mapped("Abs")

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(
            "its rule asks for values, which a graph has only as it runs. Write the rule with "
            "operators and `ops` alone."
        )

    __bool__ = __iter__ = __array__

    def __getitem__(self, index: _IndexPart | tuple[_IndexPart, ...]) -> "GraphTensor":
        parts = list(index) if isinstance(index, tuple) else [index]
        skipped = len(self.shape) - sum(x is not None and x is not ... for x in parts)
        x, axis = self, 0
        for part in parts:
            if part is ...:
                axis += skipped
            elif part is None:
                x, axis = x.with_axis(axis), axis + 1
            elif isinstance(part, slice):
                x, axis = x._sliced(part, axis), axis + 1
            elif isinstance(part, int | np.integer):
                # Not Gather, which in onnxruntime drops strings on any axis but the last.
                x = x._sliced(slice(part, part + 1 or None), axis)
                x = x.apply("Squeeze", [axis], shape=x.shape[:axis] + x.shape[axis + 1 :])
            else:
                raise TypeError("its rule indexes with an array. Use ops.gather or ops.select.")
        return x

    def _sliced(self, part: slice, axis: int) -> "GraphTensor":
        size, ends = self.shape[axis], (part.start, part.stop, part.step)
        if size is None or any(isinstance(end, GraphTensor) for end in ends):
            size, is_whole = None, all(end is None for end in ends)
        else:
            kept = range(size)[part]
            size, is_whole = len(kept), kept == range(size)
        if is_whole:
            return self
        step = part.step or 1
        first, last = (0, _END) if step > 0 else (-1, -_END)
        start = first if part.start is None else part.start
        stop = last if part.stop is None else part.stop
        vectors = [self.ops.vector([number]) for number in (start, stop, axis, step)]
        return self.apply(
            "Slice", *vectors, shape=(*self.shape[:axis], size, *self.shape[axis + 1 :])
        )

    def with_axis(self, axis: int) -> "GraphTensor":
        """With a new axis of size 1."""
        axis %= len(self.shape) + 1
        return self.apply("Unsqueeze", [axis], shape=(*self.shape[:axis], 1, *self.shape[axis:]))

    def apply(
        self,
        operator: str,
        *others: Array,
        dtype: DTypeLike | None = None,
        shape: Shape | None = None,
        **attributes: Array,
    ) -> "GraphTensor":
        """The result of a node that reads this first. By default it has this dtype and shape."""
        ops, inputs = self.ops, [self, *map(self.ops.tensor, others)]
        name = ops.graph.new_name()
        ops.graph.add(operator, [x.name for x in inputs], [name], **attributes)
        feeds = frozenset().union(*(x.feeds for x in inputs if operator != "Shape"))
        dtype = self.dtype if dtype is None else np.dtype(dtype)
        return GraphTensor(ops, name, dtype, self.shape if shape is None else shape, feeds)

    def mapped(self, operator: str) -> "GraphTensor":
        """An operator of one value, for any dtype of numbers."""
        return self.cast(wide_dtype(self.dtype)).apply(operator).cast(self.dtype)

    def cast(self, dtype: DTypeLike) -> "GraphTensor":
        dtype = np.dtype(dtype)
        if self.dtype == dtype:
            return self
        if STRING in (self.dtype, dtype):
            raise TypeError("it mixes strings with numbers. Give it input of the kind it takes.")
        return self.apply("Cast", dtype=dtype, to=element_type(dtype))

    def sizes(self) -> "GraphTensor":
        """The shape as the graph runs."""
        return self.apply("Shape", dtype=np.int64, shape=(len(self.shape),))
