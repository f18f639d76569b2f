"""Collects the nodes and constants of an ONNX graph, by name."""

import contextlib
import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import DTypeLike

from kprep.columns.strings import as_bytes
from kprep.onnx.dependencies import require_onnx

if TYPE_CHECKING:
    import onnx

ML, MICROSOFT = "ai.onnx.ml", "com.microsoft"
# 20 is the first with StringSplit and StringConcat.
OPSETS = {"": 20, ML: 4, MICROSOFT: 1}
STRING = np.dtype(object)


class GraphBuilder:
    """Args:
    standard_only: Whether to refuse onnxruntime's own operators.
    """

    def __init__(self, standard_only: bool = False) -> None:
        self.standard_only = standard_only
        self._helper = require_onnx().helper
        self._nodes: list[onnx.NodeProto] = []
        self._initializers: list[onnx.TensorProto] = []
        self._functions: list[onnx.FunctionProto] = []
        self._opsets = {"": OPSETS[""]}
        self._numbers = itertools.count()
        self._constants: dict[Hashable, str] = {}

    def new_name(self) -> str:
        return f"kprep/{next(self._numbers)}"

    def constant(self, array: np.ndarray) -> str:
        data = tuple(array.flat) if array.dtype == STRING else array.tobytes()
        key = (array.dtype, array.shape, data)
        if key not in self._constants:
            self._constants[key] = self.new_name()
            self._initializers.append(tensor_proto(array, self._constants[key]))
        return self._constants[key]

    def add(
        self, operator: str, inputs: Sequence[str], outputs: Sequence[str], **attributes: object
    ) -> None:
        domain = str(attributes.get("domain", ""))
        self._opsets.setdefault(domain, OPSETS[domain])
        self._nodes.append(self._helper.make_node(operator, inputs, outputs, **attributes))

    def include(self, model: "onnx.ModelProto") -> None:
        """Adds all that another model holds, under the names that it has there."""
        self._nodes += model.graph.node
        self._initializers += model.graph.initializer
        self._functions += model.functions
        for opset in model.opset_import:
            self._opsets[opset.domain] = max(opset.version, self._opsets.get(opset.domain, 0))

    @contextlib.contextmanager
    def subgraph(self) -> Iterator["onnx.GraphProto"]:
        """A graph that gets the nodes added inside this block. They may read the outer ones."""
        body = self._helper.make_graph([], self.new_name(), [], [])
        outer, self._nodes = self._nodes, []
        yield body
        body.node.extend(self._nodes)
        self._nodes = outer

    def model(
        self,
        inputs: Sequence["onnx.ValueInfoProto"],
        outputs: Sequence[tuple[str, "onnx.ValueInfoProto"]],
    ) -> "onnx.ModelProto":
        """A model of only what is needed. Each output is a name here, with its declaration."""
        helper, needed = self._helper, {name for name, _ in outputs}
        nodes = [helper.make_node("Identity", [name], [info.name]) for name, info in outputs][::-1]
        for node in reversed(self._nodes):
            if needed.intersection(node.output):
                nodes.append(node)
                needed.update(_names_read(node))
        constants = [tensor for tensor in self._initializers if tensor.name in needed]
        infos = [info for _, info in outputs]
        opsets = [helper.make_opsetid(*pair) for pair in self._opsets.items()]
        return helper.make_model(
            helper.make_graph(nodes[::-1], "kprep", inputs, infos, constants),
            opset_imports=opsets,
            functions=self._functions,
            ir_version=helper.find_min_ir_version_for(opsets, ignore_unknown=True),
            producer_name="kprep",
        )


def _names_read(node: "onnx.NodeProto") -> Iterator[str]:
    yield from node.input
    for attribute in node.attribute:
        for graph in (attribute.g, *attribute.graphs):
            yield from (info.name for info in graph.output)
            for inner in graph.node:
                yield from _names_read(inner)


def is_text(token: str | bytes) -> bool:
    """Whether it is valid UTF-8, as every string in ONNX is."""
    try:
        as_bytes(token).decode()
    except UnicodeDecodeError:
        return False
    return True


def element_type(dtype: DTypeLike) -> int:
    return int(require_onnx().helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


def value_info(
    name: str, dtype: DTypeLike, shape: Sequence[int | str | None] | None
) -> "onnx.ValueInfoProto":
    return require_onnx().helper.make_tensor_value_info(name, element_type(dtype), shape)


def tensor_proto(array: np.ndarray, name: str = "") -> "onnx.TensorProto":
    if array.dtype == STRING and not all(map(is_text, array.flat)):
        raise ValueError("it holds tokens whose bytes are not UTF-8. Decode them first.")
    return require_onnx().numpy_helper.from_array(array, name)
