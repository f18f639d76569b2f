"""A graph's inputs, and the columns that they stand for."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Self

import numpy as np

from kprep.columns import Column, Shape
from kprep.columns.features import FeatureSpec
from kprep.kernel.layout import as_lists, without_missing
from kprep.kernel.ops import numpy_dtype
from kprep.onnx.exporting.builder import STRING, value_info
from kprep.onnx.exporting.ops import GraphOps
from kprep.onnx.exporting.tensor import GraphTensor

if TYPE_CHECKING:
    import onnx

_MOST_PROBES = 256
# A layer lists its special values, such as a mask, after the others.
_LAST_PROBES = 8


@dataclass(eq=False)
class GraphInput:
    """One input of a graph.

    Attributes:
        shape: That of one row.
        is_list: Whether rows are lists, padded to one length.
        is_nullable: Whether a second input marks its missing values, or a list's padding.
        usual: Values that the layers reading it expect, for the check to try.
        edges: Values at which those layers' results change.
    """

    name: str
    dtype: np.dtype
    shape: Shape
    is_list: bool = False
    is_nullable: bool = False
    usual: list[object] = field(default_factory=list)
    edges: list[object] = field(default_factory=list)

    @classmethod
    def of(cls, spec: FeatureSpec, is_list: bool, owner: str) -> Self:
        dtype = STRING if spec.dtype == "string" else numpy_dtype(spec.dtype)
        if dtype == np.uint64 or dtype.kind not in "biufO" or dtype == np.float16:
            raise TypeError(
                f"{owner} cannot be exported to ONNX with {spec.dtype} input {spec.name!r}. Use "
                "int64, float32 or float64."
            )
        return cls(spec.name, dtype, tuple(spec.shape), is_list, is_nullable=is_list)

    @property
    def marks_name(self) -> str:
        return f"{self.name}.missing"

    @property
    def placeholder(self) -> str | float:
        """What holds the place of a missing value."""
        return "" if self.dtype == STRING else np.nan if self.dtype.kind == "f" else 0

    def value_infos(self) -> list["onnx.ValueInfoProto"]:
        row = [f"{self.name}.{axis}" if n is None else n for axis, n in enumerate(self.shape, 1)]
        marks = [value_info(self.marks_name, bool, ["batch", *row])] if self.is_nullable else []
        return [value_info(self.name, self.dtype, ["batch", *row]), *marks]

    def column(self, ops: GraphOps, owner: str) -> Column:
        shape = (None, *self.shape)
        values = GraphTensor(ops, self.name, self.dtype, shape, frozenset([self.name]))
        if not self.is_nullable:
            return Column(values, owner)
        marks = GraphTensor(ops, self.marks_name, np.dtype(bool), shape)
        if self.is_list:
            return without_missing(as_lists(Column(values, owner, marks)))
        return Column(
            ops.where(marks, np.array(self.placeholder, self.dtype), values), owner, marks
        )

    def add_probes(self, usual: Sequence[object], edges: Sequence[object]) -> None:
        self.usual += _spread(usual)
        self.edges += _spread(edges)


def _spread(values: Sequence[object]) -> list[object]:
    """All of a few values, or some of many with both ends among them."""
    count = len(values)
    if count <= _MOST_PROBES:
        return list(values)
    rest, steps = count - _LAST_PROBES, _MOST_PROBES - _LAST_PROBES
    return [values[rest * step // steps] for step in range(steps)] + list(values[rest:])
