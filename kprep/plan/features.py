"""The plan of a table of features."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, cast

from kprep.columns.features import FeatureSpec
from kprep.kernel.ids import REDUCING_MODES
from kprep.plan.steps import Layer, Plan, Value

if TYPE_CHECKING:
    from kprep.plan.executor import Executor


@dataclass(frozen=True)
class Output:
    """A feature or a cross, as it is in the result.

    Attributes:
        specs: The columns that a feature reads, as others may too. A cross has none.
        sources: The outputs whose ids a cross reads.
        encoding: "multi_hot" or "count" if the layer's ids are to be encoded, else None.
        has_fixed_shape: Whether input of another shape than the spec's is refused.
        holds_lists: Whether its plan takes a list a row, though it has no `encoding`.
    """

    name: str
    plan: Plan
    specs: tuple[FeatureSpec, ...]
    sources: tuple[str, ...]
    encoding: str | None
    has_fixed_shape: bool = False
    holds_lists: bool = False

    @property
    def layer(self) -> Layer:
        return self.plan.layer

    @property
    def is_vector_a_row(self) -> bool:
        """Whether it is ids, encoded as one vector for each row."""
        return bool(self.encoding) or getattr(self.layer, "output_mode", None) in REDUCING_MODES


@dataclass(frozen=True)
class Unjoined:
    """The result of a table that joins its outputs, before it has done so."""

    table: "Features"
    parts: dict[str, Value]


class Numbering(Protocol):
    """A layer of kprep's that gives ids."""

    num_ids: int


class TableLayer(Layer, Protocol):
    """What a plan asks of a layer that is a table of features."""

    owner: str
    output_mode: str
    sparse: bool
    dtype: str

    @property
    def output_dtype(self) -> str: ...

    def require_adapted(self) -> None: ...


class Features(Plan):
    """Reads a table's columns, runs a plan for each output, and may join those side by side.

    Attributes:
        specs: The columns, each once.
        features: The outputs that read columns, in the order in which they were given.
        outputs: The features and then the crosses, each in the order of their names.
        only_crossed: Features that its crosses read, and that are no part of its result.
    """

    layer: TableLayer
    only_crossed: Sequence[Output] = ()
    _stays_apart = False

    def __init__(
        self,
        layer: TableLayer,
        specs: Sequence[FeatureSpec],
        features: Sequence[Output],
        crosses: Sequence[Output],
    ) -> None:
        self.layer, self.specs, self.features = layer, specs, features
        self.outputs = sorted([*features, *crosses], key=lambda one: (not one.specs, one.name))
        self.owner: str = layer.owner

    @property
    def is_joined(self) -> bool:
        return self.layer.output_mode == "concat"

    def parts(self) -> Sequence[Plan]:
        return [output.plan for output in (*self.only_crossed, *self.outputs)]

    def apart(self) -> "Features":
        """The plan less its last step, for a batch whose encodings need never be matrices."""
        plan = copy.copy(self)
        plan._stays_apart = True
        return plan

    def run(self, inputs: Value, executor: "Executor") -> Value:
        self.layer.require_adapted()
        columns, is_record = executor.read_table(self, inputs)
        results: dict[str, Value] = {}
        parts, crossed, read = {}, None, executor.read_feature
        for place, output in enumerate((*self.only_crossed, *self.outputs)):
            if output.sources and crossed is None:
                crossed = executor.crosses_together(self, results)
            if crossed and output.name in crossed:
                results[output.name] = crossed[output.name]
            else:
                xs = [results[name] for name in output.sources]
                xs += [read(self, output, x, columns[x.name]) for x in output.specs]
                results[output.name] = executor.run(output.plan, xs if len(xs) > 1 else xs[0])
            if place >= len(self.only_crossed):
                parts[output.name] = executor.encode(self, output, results[output.name])
        if self._stays_apart:
            return Unjoined(self, parts) if self.is_joined else parts
        result = executor.join(self, parts) if self.is_joined else executor.collect(self, parts)
        return executor.only_row(result) if is_record else result

    def num_ids(self, output: Output) -> int:
        """The number of ids that an output's layer gives, which Keras's own tell in many ways."""
        layer = output.plan.flattened()[-1].layer
        if hasattr(type(layer), "num_ids"):
            return cast(Numbering, layer).num_ids
        if hasattr(layer, "vocabulary_size"):
            return int(layer.vocabulary_size())
        if (boundaries := getattr(layer, "bin_boundaries", None)) is not None:
            return len(boundaries) + 1
        if hasattr(layer, "num_bins"):
            return int(layer.num_bins)
        raise ValueError(
            f"{self.owner} cannot encode {output.name!r}, as it does not know how many ids "
            f'{type(layer).__name__} gives. Use output_mode="int" or "float".'
        )

    def hold_widths(self) -> None:
        """Tells the layers that a graph or a model now depends on their number of ids."""
        for output in self.outputs:
            layer = output.plan.flattened()[-1].layer
            is_vector = output.encoding or getattr(layer, "output_mode", None) != "int"
            if is_vector and hasattr(layer, "hold_width"):
                layer.hold_width()
