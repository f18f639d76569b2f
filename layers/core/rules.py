"""What the layers that declare a rule have in common: the protocol, and where a call runs."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np
import pyarrow as pa

from kprep.columns import Array, Column, Shape, as_table
from kprep.kernel.encode import Ids
from kprep.kernel.ops import Ops
from kprep.kernel.traced_state import TracedState, tracing_for_jax
from kprep.layers.core.base import PreprocessingLayer, follows_plan
from kprep.layers.core.narrowing import Narrowing
from kprep.layers.core.tensors import BACKEND, Symbolic, deliver, shape_of, tracer_of
from kprep.plan import ON_COLUMNS, Apply, Reads, Value, as_columns
from kprep.shims import Tensor
from kprep.stats import Quantiles
from kprep.stats.state import State
from kprep.stats.table import CappedCounts, TimeQuantiles


class RuleLayer(PreprocessingLayer):
    """A layer that declares what it reads and gives, and a rule. It never asks where it runs.

    Attributes:
        encoding_name: What `FeatureSpace.summary` calls its encoding. By default its class.
        hashes_values: Whether its rule gives each value a bin that others may share.
        traced_state: Gives learned arrays to graphs, which then follow a later `adapt`.
    """

    plan: Apply
    reads = Reads()
    encoding_name = ""
    hashes_values = False
    sparse = False

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.plan = Apply(self)
        self.traced_state = TracedState()
        self.narrowing = Narrowing(self)
        self._bridge = Bridge(self)

    def rule(self, ops: Ops, values: Array, /, *args: Array, **learned: Array) -> Array:
        """The result for each value, from the operators and `ops` alone.

        Args:
            values: An array of any shape, with a placeholder for each missing value.
            learned: The arrays that `learn` gave, by their names.
        """
        raise NotImplementedError(f"{self.owner} needs a rule, or a rule_on_columns.")

    def rule_on_columns(self, *columns: Column) -> Column:
        """In place of `rule`, for a layer that sees whole rows, or what is missing."""
        raise NotImplementedError

    def learned_for(self, values: Array) -> dict[str, Array]:
        """What the layer learned, in a form that computes with `values`."""
        return {}

    def unsupported(self) -> Mapping[str, str]:
        """Why it cannot run in a context, and what to do: by "graph", "xla" or "onnx"."""
        return {}

    def probe_values(self) -> tuple[Sequence[object], Sequence[object]]:
        """For an export's check: inputs that are usual, and those where the result changes."""
        return (), ()

    def column_names(self) -> Sequence[object]:
        """What the first columns of its output stand for. The others are numbered."""
        return ()

    def report_state(self) -> State | None:
        """An empty state, from which a `FeatureSpace` reports on the layer's input."""
        if self.reads.several:
            return None
        return {"numbers": Quantiles, "times": TimeQuantiles}.get(self.reads.kind, CappedCounts)()

    def find_tokens(self, tokens: pa.Array) -> np.ndarray | None:
        """For reports: each token's place in its vocabulary, or -1. None if it has none."""
        return None

    def as_output(self, result: Column) -> Column | Ids:
        """The rule's result, as the layer gives it."""
        raise NotImplementedError

    def output_shape_for(self, shapes: Sequence[Shape]) -> Shape:
        raise NotImplementedError

    def largest_output(self) -> int:
        """The greatest result, if it gives integers."""
        return 0

    @property
    def output_dtype(self) -> str:
        raise NotImplementedError

    @property
    def vector_is_row(self) -> bool:
        """Whether input of rank 1 is one row of many values, not many rows of one."""
        return False

    def split_inputs(self, inputs: Value) -> list[Value]:
        if not self.reads.several:
            return [inputs]
        table = inputs if isinstance(inputs, list | tuple) else as_table(inputs)
        parts = list(table.values() if isinstance(table, Mapping) else table or [inputs])
        if len(parts) < 2:
            raise ValueError(
                f"{self.owner} got a {type(inputs).__name__} that is not two or more features. "
                "Call it on a list or tuple of them, as in layer((a, b))."
            )
        return parts

    def shape_to_build(self, inputs: Value) -> Value:
        shapes = [shape_of(x, self.owner) for x in self.split_inputs(inputs)]
        return shapes if self.reads.several else shapes[0]

    def compute_output_shape(self, input_shape: Value) -> Shape:
        shapes = cast("list[Shape]", self.split_inputs(input_shape))
        return self.output_shape_for(list(map(tuple, shapes)))

    def compute_output_spec(self, inputs: Value, *args: object, **kwargs: object) -> Symbolic:
        parts: list[Symbolic] = self.split_inputs(inputs)
        for position, x in enumerate(parts):
            if x.dtype == "string" or x.ragged or (x.sparse and not BACKEND.compiles_sparse):
                self.supports_jit = False
            self.narrowing.note(position, x)
        if {"graph", "xla"} & set(self.unsupported()):
            self.supports_jit = False
        return self.output_spec_for(parts)

    def output_spec_for(self, inputs: list[Symbolic]) -> Symbolic:
        raise NotImplementedError

    @follows_plan
    def call(self, inputs: Value, *, is_whole: bool = False) -> Tensor:
        """`is_whole` is how `kprep.Model` says that it has checked the input to fit 32 bits."""
        parts = self.split_inputs(inputs)
        bridge = self._bridge.unchecked if is_whole else self._bridge
        tracer = tracer_of(parts)
        if tracer is None:
            return bridge.on_tensors(parts)
        if not tracer.has_module_hooks:
            # torch gives the bridge the real tensors later, and jax never does.
            bridge.report_narrowing(parts)
        return tracer.call_traced(bridge, parts)


class Bridge:
    """A layer as a compiled step sees it: the shims' `Kernel`."""

    def __init__(self, layer: RuleLayer, checks_narrowing: bool = True) -> None:
        self.layer, self.owner, self._checks_narrowing = layer, layer.owner, checks_narrowing
        self.key = BACKEND.register(self.on_tensors)
        self.unchecked: Bridge = type(self)(layer, False) if checks_narrowing else self

    @property
    def dtype(self) -> str:
        return self.layer.output_dtype

    @property
    def sparse(self) -> bool:
        return self.layer.sparse

    @property
    def vector_is_row(self) -> bool:
        return self.layer.vector_is_row

    @property
    def takes_strings(self) -> bool:
        return self.layer.reads.kind == "strings"

    def output_shape(self, shapes: Sequence[Shape]) -> Shape:
        return self.layer.output_shape_for(shapes)

    def largest_integer(self) -> int:
        return self.layer.largest_output()

    def report_narrowing(self, inputs: list[Tensor]) -> None:
        if self._checks_narrowing and self.layer.narrowing.wide:
            self.layer.narrowing.report(enumerate(inputs))

    def result(self, inputs: Sequence[Value]) -> Column | Ids:
        layer = self.layer
        return layer.plan.run(inputs if layer.reads.several else inputs[0], ON_COLUMNS)

    def on_columns(self, columns: list[Column]) -> Column:
        with tracing_for_jax():
            return as_columns(self.result(columns))

    def on_tensors(self, inputs: list[Value]) -> Tensor:
        self.report_narrowing(inputs)
        return deliver(self.result(inputs))
