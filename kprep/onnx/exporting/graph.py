"""Builds ONNX graphs from Python operators, so that the kernel's arithmetic can run on them."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kprep.onnx.dependencies import require_onnx

ML, MICROSOFT = "ai.onnx.ml", "com.microsoft"
# 20 is the first with StringSplit and StringConcat.
OPSETS = {"": 20, ML: 4, MICROSOFT: 1}
STRING = np.dtype(object)
END = 2**63 - 1


def _binary(operator: str, dtype: Any = None, swapped: bool = False) -> Callable[..., "Tensor"]:
    logical = {"BitwiseAnd": "And", "BitwiseOr": "Or", "BitwiseXor": "Xor"}

    def method(self: "Tensor", other: Any) -> "Tensor":
        pair = [self, self.graph.tensor(other, self.dtype)]
        name = logical.get(operator, operator) if self.dtype == bool else operator
        if self.dtype == STRING and operator == "Add":
            name = "StringConcat"
        return self.graph.add(name, pair[::-1] if swapped else pair, dtype or self.dtype)

    return method


class Tensor:
    """A value in a graph. `//` truncates, so it is for operands that are not negative."""

    # Makes NumPy leave `array * tensor` to the methods below.
    __array_ufunc__ = None

    def __init__(self, graph: "Graph", name: str, dtype: Any) -> None:
        self.graph, self.name, self.dtype = graph, name, np.dtype(dtype)

    __add__ = _binary("Add")
    __radd__ = _binary("Add", swapped=True)
    __sub__ = _binary("Sub")
    __mul__ = _binary("Mul")
    __rmul__ = _binary("Mul", swapped=True)
    __truediv__ = _binary("Div")
    __floordiv__ = _binary("Div")
    __mod__ = _binary("Mod")
    __and__ = _binary("BitwiseAnd")
    __or__ = _binary("BitwiseOr")
    __xor__ = _binary("BitwiseXor")
    __rxor__ = _binary("BitwiseXor", swapped=True)
    __lt__ = _binary("Less", bool)
    __gt__ = _binary("Greater", bool)
    __ge__ = _binary("GreaterOrEqual", bool)
    __eq__: Any = _binary("Equal", bool)

    def __bool__(self) -> bool:
        raise TypeError("A graph's tensor has no value until the graph runs.")

    def __invert__(self) -> "Tensor":
        return self.apply("Not")

    def apply(self, operator: str, *others: Any, dtype: Any = None, **attributes: Any) -> "Tensor":
        return self.graph.add(operator, [self, *others], dtype or self.dtype, **attributes)

    def cast(self, dtype: Any) -> "Tensor":
        if self.dtype == dtype:
            return self
        return self.apply("Cast", dtype=np.dtype(dtype).name, to=element_type(dtype))

    def where(self, chosen: Any, other: Any) -> "Tensor":
        """`chosen` where this is true. If both are plain numbers, the result is int64."""
        dtype = next((x.dtype for x in (chosen, other) if isinstance(x, Tensor)), np.dtype("i8"))
        chosen, other = (self.graph.tensor(x, dtype) for x in (chosen, other))
        if dtype == np.uint64:
            # onnxruntime has no Where for uint64.
            return self.where(chosen.cast(np.int64), other.cast(np.int64)).cast(np.uint64)
        return self.apply("Where", chosen, other, dtype=dtype.name)

    def shape(self, start: int = 0, end: int = END) -> "Tensor":
        ends = {} if end == END else {"end": end}
        return self.apply("Shape", dtype="int64", start=start, **ends)

    def size(self, axis: int) -> "Tensor":
        """The size of one axis, as a vector of one."""
        return self.shape(axis, END if axis == -1 else axis + 1)

    def reshape(self, *sizes: Any) -> "Tensor":
        """Each of `sizes` is a number or a vector of them."""
        is_inferred = any(isinstance(size, int) and size == -1 for size in sizes)
        return self.apply("Reshape", self.graph.vector(sizes), allowzero=int(not is_inferred))

    def expand(self, *sizes: Any) -> "Tensor":
        return self.apply("Expand", self.graph.vector(sizes))

    def unsqueeze(self, *axes: int) -> "Tensor":
        return self.apply("Unsqueeze", axes)

    def squeeze(self, axis: int) -> "Tensor":
        return self.apply("Squeeze", [axis])

    def slice(self, start: Any, end: Any = END, axis: int = 0) -> "Tensor":
        return self.apply("Slice", self.graph.vector([start]), self.graph.vector([end]), [axis])

    def take(self, indices: Any, axis: int = 0) -> "Tensor":
        """Of strings, only on the last axis: onnxruntime drops some of those on any other."""
        return self.apply("Gather", indices, axis=axis)

    def sum(self, axis: int) -> "Tensor":
        """For small integers only: onnxruntime sums int64 in floats."""
        return self.apply("ReduceSum", [axis], keepdims=0)

    def largest(self) -> "Tensor":
        """The greatest of small integers and zero, as a scalar."""
        return self.graph.concat([[0], self.reshape(-1)], 0).apply("ReduceMax", keepdims=0)

    def range(self) -> "Tensor":
        """The integers below this one."""
        return self.graph.add("Range", [0, self.reshape(), 1], np.int64)


class Graph:
    """Nodes and constants. `owner` is the layer being written, for errors to name."""

    def __init__(self, standard_only: bool = False) -> None:
        self.standard_only = standard_only
        self.owner = ""
        self.nodes: list[Any] = []
        self.initializers: list[Any] = []
        self.functions: list[Any] = []
        self.opsets = {"": OPSETS[""]}
        self._helper = require_onnx().helper
        self._numbers = itertools.count()
        self._constants: dict[Any, Tensor] = {}

    def cannot(self, reason: str) -> ValueError:
        return cannot_export(self.owner, reason)

    def fresh(self, dtype: Any) -> Tensor:
        return Tensor(self, f"kprep/{next(self._numbers)}", dtype)

    def tensor(self, value: Any, dtype: Any = None) -> Tensor:
        """`value` itself if it is a tensor, else a constant."""
        if isinstance(value, Tensor):
            return value
        array = np.asarray(value, dtype)
        data = tuple(array.flat) if array.dtype == STRING else array.tobytes()
        key = (array.dtype, array.shape, data)
        if key not in self._constants:
            constant = self._constants[key] = self.fresh(array.dtype)
            self.initializers.append(tensor_proto(array, constant.name))
        return self._constants[key]

    def vector(self, parts: Sequence[Any]) -> Tensor:
        if not any(isinstance(part, Tensor) for part in parts):
            return self.tensor(parts, np.int64)
        return self.concat([part if isinstance(part, Tensor) else [part] for part in parts], 0)

    def concat(self, parts: Sequence[Any], axis: int) -> Tensor:
        dtype = next(part.dtype for part in parts if isinstance(part, Tensor))
        tensors = [self.tensor(part, dtype) for part in parts]
        return tensors[0] if len(parts) == 1 else self.add("Concat", tensors, dtype, axis=axis)

    def zeros(self, dtype: Any, *sizes: Any) -> Tensor:
        zero = tensor_proto(np.zeros(1, dtype))
        return self.add("ConstantOfShape", [self.vector(sizes)], dtype, value=zero)

    def add(self, operator: str, inputs: Sequence[Any], dtype: Any, **attributes: Any) -> Tensor:
        return self.add_many(operator, inputs, [dtype], **attributes)[0]

    def add_many(
        self, operator: str, inputs: Sequence[Any], dtypes: Sequence[Any], **attributes: Any
    ) -> list[Tensor]:
        domain = attributes.get("domain", "")
        if domain == MICROSOFT and self.standard_only:
            raise self.cannot(
                "it hashes strings, and no standard operator gives a string's bytes. Leave out "
                "standard_only=True, or give the strings ids with a StringLookup that has one OOV "
                "index."
            )
        self.opsets.setdefault(domain, OPSETS[domain])
        names = [self.tensor(x).name for x in inputs]
        outputs = [self.fresh(dtype) for dtype in dtypes]
        self.nodes.append(
            self._helper.make_node(operator, names, [x.name for x in outputs], **attributes)
        )
        return outputs

    def rename(self, tensor: Tensor, name: str) -> None:
        self.nodes.append(self._helper.make_node("Identity", [tensor.name], [name]))

    def raise_if(self, bad: Tensor, problem: str, then: Tensor) -> Tensor:
        """Gives the numbers `then`, but fails the run if any value is `bad`."""
        # ONNX has no assert. An index out of range is an error, which quotes the node's name.
        name = f"{self.owner} {problem} (check {next(self._numbers)})"
        count = bad.cast(np.int64).reshape(-1).sum(0)
        return then + self.tensor([0], then.dtype).apply("Gather", count, name=name)

    def loop(
        self, count: Tensor, state: Sequence[Tensor], step: Callable[..., Sequence[Tensor]]
    ) -> list[Tensor]:
        """Replaces `state` with `step(index, *state)`, `count` times."""
        index, going = self.fresh(np.int64), self.fresh(bool)
        inner = [self.fresh(x.dtype) for x in state]
        outer, self.nodes = self.nodes, []
        results = [x.apply("Identity") for x in (going, *step(index, *inner))]
        nodes, self.nodes = self.nodes, outer
        body = self._helper.make_graph(
            nodes,
            f"loop_{next(self._numbers)}",
            [value_info(x.name, x.dtype, ()) for x in (index, going)]
            + [value_info(x.name, x.dtype, None) for x in inner],
            [value_info(x.name, x.dtype, None) for x in results],
        )
        return self.add_many("Loop", [count, True, *state], [x.dtype for x in state], body=body)

    def only_if(self, marks: Tensor, make: Callable[[], Tensor], otherwise: Tensor) -> Tensor:
        """What `make` builds if any of `marks` is true. If none is, its nodes do not run."""
        return self.loop(marks.cast(np.int64).largest(), [otherwise], lambda *_: [make()])[0]

    def model(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> Any:
        helper = self._helper
        graph = helper.make_graph(self.nodes, "kprep", inputs, outputs, self.initializers)
        opsets = [helper.make_opsetid(*pair) for pair in self.opsets.items()]
        return helper.make_model(
            graph,
            opset_imports=opsets,
            functions=self.functions,
            ir_version=helper.find_min_ir_version_for(opsets, ignore_unknown=True),
            producer_name="kprep",
        )


class GraphOps:
    """The `ops` namespace of the kernel's fingerprints and scaling, on a graph's tensors."""

    where = staticmethod(Tensor.where)
    cast = staticmethod(Tensor.cast)
    # ONNX defines a cast between integers of one width as keeping the bits.
    bitcast = staticmethod(Tensor.cast)

    @staticmethod
    def dtype(x: Tensor) -> np.dtype:
        return x.dtype

    @staticmethod
    def zeros_like(x: Tensor) -> Tensor:
        """A scalar, which broadcasts."""
        return x.graph.tensor(0, x.dtype)

    @staticmethod
    def isnan(x: Tensor) -> Tensor:
        return x.apply("IsNaN", dtype="bool")

    @staticmethod
    def shift_left(x: Tensor, bits: Any) -> Tensor:
        return x.apply("BitShift", x.graph.tensor(bits, x.dtype), direction="LEFT")

    @staticmethod
    def shift_right(x: Tensor, bits: Any) -> Tensor:
        return x.apply("BitShift", x.graph.tensor(bits, x.dtype), direction="RIGHT")


def cannot_export(owner: str, reason: str) -> ValueError:
    return ValueError(f"{owner} cannot be exported to ONNX: {reason}")


def element_type(dtype: Any) -> int:
    return int(require_onnx().helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


def value_info(name: str, dtype: Any, shape: Sequence[Any] | None) -> Any:
    return require_onnx().helper.make_tensor_value_info(name, element_type(dtype), shape)


def tensor_proto(array: np.ndarray, name: str = "") -> Any:
    return require_onnx().numpy_helper.from_array(array, name)
