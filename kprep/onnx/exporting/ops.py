"""The engine that adds each operation to an ONNX graph."""

import math
from collections.abc import Callable, Sequence
from typing import cast

import numpy as np
from numpy.typing import DTypeLike

from kprep.columns import Array, Column, Shape
from kprep.columns.strings import as_text, object_array
from kprep.kernel.ops.protocol import Ops, Salt, Searchable, Size, T, raise_if_known
from kprep.kernel.tables import NOT_FOUND
from kprep.onnx.exporting import characters
from kprep.onnx.exporting.builder import ML, STRING, GraphBuilder, is_text, tensor_proto
from kprep.onnx.exporting.hashes import string_hashes
from kprep.onnx.exporting.tensor import GraphTensor, broadcast_shape, common_dtype, wide_dtype
from kprep.onnx.exporting.text import tokenized

# Up to this many edges, comparing with each takes less time than a binary search's nodes.
_FEW_EDGES = 64


class GraphOps(Ops):
    """Each operation takes known values too, which become constants."""

    has_sparse = False

    def __init__(self, graph: GraphBuilder) -> None:
        self.graph = graph
        # By a size's name, the vector of one that it came from, which spares two nodes a use.
        self._size_vectors: dict[str, GraphTensor] = {}

    def is_eager(self) -> bool:
        return False

    def tensor(self, x: Array) -> GraphTensor:
        if isinstance(x, GraphTensor):
            return x
        array = np.asarray(x, STRING if isinstance(x, str | bytes) else None)
        array = array.astype(STRING) if array.dtype.kind in "SU" else array
        return GraphTensor(self, self.graph.constant(array), array.dtype, array.shape)

    def vector(self, sizes: Sequence[Size]) -> GraphTensor:
        """Sizes as one int64 tensor."""
        if not any(isinstance(size, GraphTensor) for size in sizes):
            return self.cast(sizes, np.int64)
        scalars = [self.cast(size, np.int64) for size in sizes]
        return self.concat([self._size_vectors.get(x.name, x[None]) for x in scalars], 0)

    def cast(self, x: Array, dtype: DTypeLike) -> GraphTensor:
        if np.dtype(dtype).kind not in "biufO":
            raise ValueError(f"onnxruntime cannot give {np.dtype(dtype)}. Use float32 or float16.")
        return x.cast(dtype) if isinstance(x, GraphTensor) else self.tensor(np.asarray(x, dtype))

    def bitcast(self, x: Array, dtype: DTypeLike) -> GraphTensor:
        if {self.dtype(x).kind, np.dtype(dtype).kind} - {"i", "u"}:
            raise TypeError("its rule reads the bits of a float, which ONNX cannot.")
        # ONNX defines a cast between integers of one width as keeping the bits.
        return self.cast(x, dtype)

    def where(self, marks: Array, chosen: Array, other: Array) -> GraphTensor:
        marks, dtype = self.tensor(marks), common_dtype(chosen, other)
        if dtype.kind == "b":
            return marks & chosen | ~marks & other
        # onnxruntime has no Where for uint64.
        working = np.int64 if dtype == np.uint64 else wide_dtype(dtype)
        a, b = (self.cast(x, dtype).cast(working) for x in (chosen, other))
        shape = broadcast_shape(marks.shape, a.shape, b.shape)
        return marks.apply("Where", a, b, dtype=working, shape=shape).cast(dtype)

    # Not Max and Min, as runtimes disagree on what they make of NaN.
    def maximum(self, a: Array, b: Array) -> GraphTensor:
        return self.where(self._or_nan(a > b, a), a, b)

    def minimum(self, a: Array, b: Array) -> GraphTensor:
        return self.where(self._or_nan(a < b, a), a, b)

    def _or_nan(self, marks: Array, x: Array) -> Array:
        return marks | self.isnan(x) if self.dtype(x).kind == "f" else marks

    def isnan(self, x: Array) -> GraphTensor:
        return self._floats(x).apply("IsNaN", dtype=bool)

    def floor(self, x: Array) -> GraphTensor:
        return self.tensor(x).mapped("Floor") if self.dtype(x).kind == "f" else self.tensor(x)

    def log(self, x: Array) -> GraphTensor:
        return self._floats(x).mapped("Log")

    def sqrt(self, x: Array) -> GraphTensor:
        return self._floats(x).mapped("Sqrt")

    def _floats(self, x: Array) -> GraphTensor:
        return self.cast(x, common_dtype(x, 1.0))

    def shift_left(self, x: Array, bits: Array) -> GraphTensor:
        return self._shifted(x, bits, "LEFT")

    def shift_right(self, x: Array, bits: Array) -> GraphTensor:
        if self.dtype(x).kind == "u":
            return self._shifted(x, bits, "RIGHT")
        # ONNX shifts in zeros, so a negative value has its bits flipped before and after.
        sign = -self.cast(x < 0, self.dtype(x))
        return self._shifted(x ^ sign, bits, "RIGHT") ^ sign

    def _shifted(self, x: Array, bits: Array, direction: str) -> GraphTensor:
        a, b = self.cast(x, np.uint64), self.cast(bits, np.uint64)
        shifted = a.apply(
            "BitShift", b, shape=broadcast_shape(a.shape, b.shape), direction=direction
        )
        return shifted.cast(common_dtype(x, bits))

    def modulo(self, x: Array, divisor: int) -> GraphTensor:
        return self.tensor(x) % divisor

    def dtype(self, x: Array) -> np.dtype:
        return common_dtype(x)

    def shape(self, x: Array) -> list[Size]:
        return [
            self._size(cast(GraphTensor, x), axis) if n is None else n
            for axis, n in enumerate(x.shape)
        ]

    def _size(self, x: GraphTensor, axis: int) -> GraphTensor:
        vector = x.apply("Shape", dtype=np.int64, shape=(1,), start=axis, end=axis + 1)
        size = vector[0]
        self._size_vectors[size.name] = vector
        return size

    def reshape(self, x: Array, shape: Sequence[Size]) -> GraphTensor:
        x, given = self.tensor(x), _known(shape)
        is_fixed = -1 in given and None not in (*given, *x.shape)
        rest = math.prod(self.shape(x)) // -math.prod(shape) if is_fixed else None
        known = tuple(rest if size == -1 else size for size in given)
        if known == x.shape and known.count(None) < 2 and 0 not in known:
            return x
        return x.apply("Reshape", self.vector(shape), shape=known, allowzero=int(-1 not in given))

    def broadcast_to(self, x: Array, shape: Sequence[Size]) -> GraphTensor:
        return self.tensor(x).apply("Expand", self.vector(shape), shape=_known(shape))

    def zeros_like(self, x: Array, dtype: DTypeLike | None = None) -> GraphTensor:
        return self._full_like(self.tensor(x), 0, dtype)

    def ones_like(self, x: Array, dtype: DTypeLike | None = None) -> GraphTensor:
        return self._full_like(self.tensor(x), 1, dtype)

    def _full_like(self, x: GraphTensor, value: int, dtype: DTypeLike | None) -> GraphTensor:
        return _filled(x.sizes(), x.shape, value, x.dtype if dtype is None else dtype)

    def concat(self, parts: Sequence[Array], axis: int) -> GraphTensor:
        tensors = list(map(self.tensor, parts))
        dtype = common_dtype(*tensors)
        first, *others = (x.cast(dtype) for x in tensors)
        axes = list(zip(*(x.shape for x in tensors), strict=True))
        shape = [next((size for size in sizes if size is not None), None) for sizes in axes]
        shape[axis] = None if None in axes[axis] else sum(axes[axis])
        return first.apply("Concat", *others, shape=tuple(shape), axis=axis) if others else first

    def stack(self, parts: Sequence[Array], axis: int) -> GraphTensor:
        return self.concat([self.tensor(x).with_axis(axis) for x in parts], axis)

    def range(self, size: Size) -> GraphTensor:
        return self.tensor(0).apply("Range", self.cast(size, np.int64), 1, shape=_known([size]))

    def gather(self, x: Array, indices: Array) -> GraphTensor:
        x, indices = self.tensor(x), self.cast(indices, np.int64)
        if x.dtype != STRING or len(x.shape) == 1:
            return x.apply("Gather", indices, shape=indices.shape + x.shape[1:])
        # onnxruntime drops strings when it gathers on any axis but the last.
        sizes = self.shape(x)
        places = self.reshape(self.range(math.prod(sizes)), sizes)
        return self.gather(self.reshape(x, [-1]), self.gather(places, indices))

    def select(self, x: Array, keep: Array) -> GraphTensor:
        x = self.tensor(x)
        return x.apply("Compress", keep, shape=(None, *x.shape[1:]), axis=0)

    def cumsum(self, x: Array) -> GraphTensor:
        return self.cast(x, wide_dtype(self.dtype(x))).apply("CumSum", 0)

    def total(self, x: Array) -> GraphTensor:
        flat = self.reshape(x, [-1])
        if flat.dtype.kind == "f":
            return flat.apply("ReduceSum", shape=(), keepdims=0)
        # onnxruntime's ReduceSum loses the low bits of a large integer.
        return self.cumsum(self.concat([np.zeros(1, flat.dtype), flat], 0))[-1]

    def longest(self, lengths: Array) -> GraphTensor:
        return self.concat([[0], lengths], 0).apply("ReduceMax", shape=(), keepdims=0)

    def count_true(self, marks: GraphTensor) -> GraphTensor:
        """The number of marks along the last axis."""
        last, shape = len(marks.shape) - 1, marks.shape[:-1]
        return marks.cast(np.int64).apply("ReduceSum", [last], shape=shape, keepdims=0)

    def argsort(self, x: Array) -> GraphTensor:
        x = self.cast(x, wide_dtype(self.dtype(x)))
        # TopK takes no empty vector, so a value that sorts last goes after the others.
        last = np.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).max
        x = self.concat([x, np.full(1, last, x.dtype)], 0)
        names = [self.graph.new_name(), self.graph.new_name()]
        self.graph.add("TopK", [x.name, x.sizes().name], names, largest=0)
        return GraphTensor(self, names[1], np.dtype(np.int64), x.shape)[:-1]

    def segment_sum(self, values: Array, segments: Array, count: Size) -> GraphTensor:
        zeros = _filled(self.vector([count]), _known([count]), 0, self.dtype(values))
        return zeros.apply("ScatterElements", segments, values, reduction="add")

    def search(self, edges: Array, values: Array) -> GraphTensor:
        edges, values = self.tensor(edges), self.tensor(values)
        (count,) = edges.shape
        if count == 0:
            return self.zeros_like(values, np.int64)
        # Always by `<`, so that NaN comes after every edge.
        if count is None or count <= _FEW_EDGES:
            return self.shape(edges)[0] - self.count_true(values[..., None] < edges)
        found, left = self.tensor(0), count + 1
        while left > 1:
            step = left // 2
            found = self.where(values < self.gather(edges, found + (step - 1)), found, found + step)
            left -= step
        return found

    def row_ids(self, splits: Array, count: Size) -> GraphTensor:
        ends = self.tensor(splits)[1:]
        return self.cumsum(self.segment_sum(self.ones_like(ends), ends, count + 1))[:-1]

    def hash_strings(self, strings: Array, bins: int, salt: Salt) -> GraphTensor:
        return (string_hashes(self.tensor(strings), salt) % bins).cast(np.int64)

    def fingerprint_strings(self, strings: Array) -> GraphTensor:
        return string_hashes(self.tensor(strings), None).cast(np.int64)

    def equals_string(self, strings: Array, string: str | bytes) -> GraphTensor:
        if not is_text(string):
            return self.zeros_like(strings, bool)
        return self.tensor(strings) == as_text(string)

    def flatten_strings(self, strings: Array) -> GraphTensor:
        return self.reshape(strings, [-1])

    def code_points(self, strings: Array) -> tuple[GraphTensor, GraphTensor]:
        return characters.code_points(self.tensor(strings))

    def spell(
        self, points: Array, splits: Array, source: Array, origins: Array, added: np.ndarray
    ) -> GraphTensor:
        return characters.spelled(
            cast(GraphTensor, points),
            cast(GraphTensor, splits),
            cast(GraphTensor, source),
            cast(GraphTensor, origins),
            added,
        )

    def find(self, vocabulary: Searchable, values: Array) -> GraphTensor:
        values = self.tensor(values)
        # No input can equal a token that is not text.
        pairs = vocabulary.positions().items()
        positions = {key: n for key, n in pairs if isinstance(key, int) or is_text(key)}
        if values.dtype == STRING:
            keys = object_array(list(positions))
        else:
            values, keys = values.cast(np.int64), np.array(list(positions), np.int64)
        if not positions:
            return self._full_like(values, NOT_FOUND, np.int64)
        return values.apply(
            "LabelEncoder",
            dtype=np.int64,
            domain=ML,
            keys_tensor=tensor_proto(keys),
            values_tensor=tensor_proto(np.array(list(positions.values()), np.int64)),
            default_tensor=tensor_proto(np.array([NOT_FOUND], np.int64)),
        )

    def tokenize(self, tokenizer: Callable[[Column], Column], texts: Column) -> Column:
        return tokenized(texts, tokenizer)

    def raise_if(self, bad: Array, values: Array, message: str, then: T) -> T:
        if not isinstance(bad, GraphTensor):
            return raise_if_known(bad, values, message, then)
        # ONNX has no assert. An index out of range is an error, which quotes the node's name.
        before, _, after = message.rpartition("{}")
        name = f"{before}...{after} ({self.graph.new_name()})"
        count = self.count_true(self.reshape(bad, [-1]))
        zero = self.tensor([0]).apply("Gather", count, shape=(), name=name)

        def after_check(x: GraphTensor) -> GraphTensor:
            if x.dtype.kind in "iuf":
                return x - zero.cast(x.dtype)
            return x.apply("Reshape", x.sizes() + zero, allowzero=1)

        if isinstance(then, list):
            return cast(T, [after_check(self.tensor(x)) for x in then])
        return cast(T, after_check(self.tensor(then)))

    def raise_if_too_large(self, bad: Array, values: Array, message: str, then: T) -> T:
        """Nobody could raise a limit that is written into a file, so a batch there has none."""
        return then if isinstance(bad, GraphTensor) else raise_if_known(bad, values, message, then)

    def scatter(
        self,
        ids: Array,
        rows: Array | None,
        shape: tuple[Size, int],
        dtype: np.dtype,
        is_binary: bool,
        weights: Array | None,
        factors: Array | None,
    ) -> GraphTensor:
        places, sizes = self.cast(ids, np.int64), list(shape)
        if rows is not None:
            places = cast(GraphTensor, self.cell_positions(places, rows, shape[1]))
            sizes = [shape[0] * shape[1]]
        # ScatterElements would wrap a dropped id to the last column, so it adds zero to the first.
        is_lit = places >= 0
        amounts = is_lit if weights is None else self.where(is_lit, weights, 0)
        dense = _filled(self.vector(sizes), _known(sizes), 0, dtype).apply(
            "ScatterElements",
            self.where(is_lit, places, 0),
            amounts.cast(dtype),
            axis=len(sizes) - 1,
            reduction="max" if is_binary else "add",
        )
        dense = self.reshape(dense, shape)
        return dense if factors is None else dense * self.cast(factors, dtype)


def _filled(sizes: GraphTensor, shape: Shape, value: int, dtype: DTypeLike) -> GraphTensor:
    one = tensor_proto(np.full(1, value, dtype))
    return sizes.apply("ConstantOfShape", dtype=dtype, shape=shape, value=one)


def _known(sizes: Sequence[Size]) -> Shape:
    return tuple(None if isinstance(size, GraphTensor) else int(size) for size in sizes)
