"""The plans of one layer, and of a chain of them."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Protocol, TypeAlias, overload

import numpy as np

from kprep.columns import Array, Column, Shape
from kprep.columns.features import FeatureSpec
from kprep.columns.numbers import is_float
from kprep.columns.origin import Origin
from kprep.kernel.encode import Ids
from kprep.kernel.ids import drop_where
from kprep.kernel.ops import NUMPY, TENSORFLOW, ops_for, to_engine, uses_tensorflow
from kprep.plan.reads import Reads
from kprep.shims import Tensor, to_column

if TYPE_CHECKING:
    from kprep.plan.executor import Executor

# What passes between steps: users' raw input, a `Column`, `Ids`, a tensor, or a nest of those.
Value: TypeAlias = object


class Layer(Protocol):
    """What a plan asks of any Keras layer. Nothing at this level imports Keras."""

    name: str

    def __call__(self, inputs: Value, *args: object, **kwargs: object) -> Tensor: ...

    @property
    def trainable_weights(self) -> Sequence[object]: ...

    def call(self, inputs: Value) -> Value: ...

    def compute_output_shape(self, input_shape: Shape | Sequence[Shape]) -> Shape: ...


class Sequenced(Layer, Protocol):
    """A layer that is a chain of others."""

    @property
    def layers(self) -> Sequence[Layer]: ...


class Declared(Layer, Protocol):
    """What a plan asks of a layer that follows the protocol."""

    owner: str
    reads: Reads
    origin: Origin

    @property
    def output_dtype(self) -> str: ...

    @property
    def vector_is_row(self) -> bool: ...

    def split_inputs(self, inputs: Value) -> list[Value]: ...

    def rule_on_columns(self, *columns: Column) -> Column: ...

    def as_output(self, result: Column) -> Column | Ids: ...

    def unsupported(self) -> Mapping[str, str]: ...

    def probe_values(self) -> tuple[Sequence[object], Sequence[object]]: ...


class Plan:
    """What one layer computes.

    Attributes:
        layer: The layer, which is asked anew at each run, so that a plan is never out of date.
    """

    def __init__(self, layer: Layer) -> None:
        self.layer = layer

    def run(self, inputs: Value, executor: "Executor") -> Value:
        raise NotImplementedError

    def parts(self) -> Sequence["Plan"]:
        """The plans that it is made of."""
        return ()

    def flattened(self) -> list["Plan"]:
        """The plans that run one after another, with no chain among them."""
        return [self]

    @property
    def needs_tensors(self) -> bool:
        """Whether any part is a layer that can only be called on the backend's tensors."""
        return any([part.needs_tensors for part in self.parts()])  # noqa: C419  For torch.compile.

    def warn_of_other_kind(self, spec: FeatureSpec, column: Column) -> None:
        """A layer that takes anything, as hashing does, cannot tell that "0041" has become 41."""
        is_other = "int" in spec.dtype if column.is_strings else spec.dtype == "string"
        if not is_other or column.is_blank:
            return
        reads = getattr(self.flattened()[0].layer, "reads", None)
        if reads is not None and reads.kind == "any":
            got, wanted = ("strings", "integers") if column.is_strings else ("numbers", "strings")
            warnings.warn(
                f'{column.owner} takes {wanted}, but got {got}. "0041" and 41 are encoded '
                f"differently, so read the column as {wanted}.",
                stacklevel=2,
            )

    @property
    def label(self) -> str:
        return f"{type(self.layer).__name__} {self.layer.name!r}"


class Apply(Plan):
    """A layer's rule. `owner` is what errors name in place of the layer."""

    layer: Declared

    def __init__(self, layer: Declared, owner: str | None = None) -> None:
        self.layer, self.owner = layer, owner

    def run(self, inputs: Value, executor: "Executor") -> Column | Ids:
        layer = self.layer
        owner, columns, broken = self.owner or layer.owner, [], []
        for x in layer.split_inputs(inputs):
            column = as_column(x, owner)
            if layer.origin:
                layer.origin.warn_of_other_zones(column)
                column = layer.origin.lined_up(column)
            if executor.has_rows_first and len(column.shape) == 1 and layer.vector_is_row:
                column = column.reshape((-1, 1))
            column, marks = layer.reads.convert(column)
            columns.append(column)
            if marks is not None:
                broken.append(marks)
        # An ONNX graph's tensors stay in their own engine.
        if uses_tensorflow() and ops_for(columns[0].values) in (NUMPY, TENSORFLOW):
            columns = self._for_tensorflow(columns)
        result = executor.substitute(layer, columns) if executor.substitute else None
        if result is None:
            result = layer.rule_on_columns(*columns)
        for marks in broken:
            result = result.with_values(_blanked(result.values, marks), result.missing)
        return layer.as_output(result)

    def _for_tensorflow(self, columns: list[Column]) -> list[Column]:
        layer, first = self.layer, columns[0]
        refusals, converted = layer.unsupported(), list(map(to_engine, columns))
        ops = ops_for(converted[0].values)
        if ops.is_eager():
            # A column of missing values has no dtype of its own, and a tensor must.
            stays = "graph" in refusals or (len(columns) == 1 and first.is_blank)
            return columns if stays else converted
        if "graph" in refusals:
            raise TypeError(
                f"{first.owner} cannot run in a TensorFlow graph or a compiled step: "
                f"{refusals['graph']}"
            )
        if ops.is_xla() and "xla" in refusals:
            raise TypeError(f"{first.owner} cannot run in a compiled step: {refusals['xla']}")
        if ops.is_xla() and (layer.output_dtype == "string" or any(c.is_strings for c in columns)):
            raise TypeError(
                f"{first.owner} works on strings, which XLA cannot compile. Pass "
                "jit_compile=False, or call the layer before the compiled step."
            )
        return converted


def _blanked(values: Array, marks: Array) -> Array:
    ops = ops_for(values)
    dtype = ops.dtype(values)
    marks = marks[..., None] if len(marks.shape) < len(values.shape) else marks
    if is_float(dtype):
        return ops.where(marks, np.array(np.nan, dtype), values)
    return drop_where(marks, values)


class Opaque(Plan):
    """Code that a plan cannot see into. `function` takes columns or raw input to columns."""

    def __init__(self, layer: Layer, function: Callable[[Value], Value], is_ours: bool) -> None:
        self.layer, self.function, self.is_ours = layer, function, is_ours

    def run(self, inputs: Value, executor: "Executor") -> Value:
        return self.function(as_columns(inputs))

    @property
    def needs_tensors(self) -> bool:
        return not self.is_ours


class Chain(Plan):
    """Plans that each take what the one before gave."""

    layer: Sequenced

    def __init__(self, layer: Sequenced, plan_of: Callable[[Layer], Plan]) -> None:
        self.layer, self._plan_of = layer, plan_of

    def parts(self) -> Sequence[Plan]:
        return [self._plan_of(layer) for layer in self.layer.layers]

    def flattened(self) -> list[Plan]:
        return [inner for part in self.parts() for inner in part.flattened()]

    def run(self, inputs: Value, executor: "Executor") -> Value:
        for part in self.parts():
            inputs = executor.run(part, inputs)
        return inputs


def as_column(x: Value, owner: str) -> Column:
    """One input as a column, whether it is raw or what an earlier step gave."""
    return x.encoded().owned_by(owner) if type(x) is Ids else to_column(x, owner)


@overload
def as_columns(result: Column | Ids) -> Column: ...
@overload
def as_columns(result: Value) -> Value: ...
def as_columns(result: Value) -> Value:
    """A step's result with its ids encoded as they were declared. Raw input is given back."""
    if isinstance(result, dict):
        return {name: as_columns(part) for name, part in result.items()}
    if isinstance(result, list | tuple) and result and isinstance(result[0], Column | Ids):
        return list(map(as_columns, result))
    return result.encoded() if type(result) is Ids else result
