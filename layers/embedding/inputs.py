"""The host's half of an embedding: ids and weights, checked and laid out for a table."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from kprep.columns import Column, Shape
from kprep.kernel import bags
from kprep.kernel.encode import Ids
from kprep.kernel.ids import drops_missing
from kprep.kernel.ops import from_engine, ops_for
from kprep.layers.core.base import register
from kprep.layers.core.rules import RuleLayer
from kprep.layers.core.tensors import ExactTensor, Symbolic
from kprep.plan import Reads, Value


def undropped(x: Value) -> Value:
    """A layer's ids with the missing items of their lists still in place, beside any weights."""
    if type(x) is not Ids or x.encoding.mode != "int":
        return x
    column = x.column
    # A missing value that is no item of a list has an id of its own.
    return column if drops_missing(column, "count") else column.with_values(column.values)


class GridLayer(RuleLayer):
    """Gives one of the grids of `kernel.bags`.

    Args:
        depth: The number of ids.
        rounds: Whether lists are of any length, and so are padded to one of a few.
        mask_zero: Whether id 0 is padding.
        label: What errors name in place of this layer, which users never see.
    """

    def __init__(
        self, depth: int, rounds: bool, mask_zero: bool, label: str, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.depth, self.rounds, self.mask_zero, self.label = depth, rounds, mask_zero, label
        self.owner = label

    def checked_ids(self, column: Column) -> Column:
        column = bags.as_bags(column)
        if column.splits and not self.rounds:
            raise ValueError(
                f"{column.owner} got lists of unequal length, but its input has a fixed shape. "
                'Give the Input the shape (None,), or the feature output_mode="multi_hot".'
            )
        return bags.ids_below(column, self.depth, self.mask_zero)

    def as_output(self, result: Column) -> Column:
        return from_engine(result)

    def output_shape_for(self, shapes: Sequence[Shape]) -> Shape:
        *rows, width = shapes[0]
        return (*rows, bags.round_length(width) if self.rounds and width is not None else width)

    def output_spec_for(self, inputs: list[Symbolic]) -> Symbolic:
        return ExactTensor(self.output_shape_for([x.shape for x in inputs]), self.output_dtype)


@register
class BagIds(GridLayer):
    """The grid of an `EmbeddingBag`'s ids."""

    reads = Reads(dtype="int64")
    output_dtype = "int32"

    def split_inputs(self, inputs: Value) -> list[Value]:
        return [undropped(inputs)]

    def rule_on_columns(self, *columns: Column) -> Column:
        grid = bags.id_grid(self.checked_ids(columns[0]), self.rounds)
        return Column(ops_for(grid).cast(grid, np.int32), columns[0].owner)

    def largest_output(self) -> int:
        return self.depth

    def probe_values(self) -> tuple[Sequence[object], Sequence[object]]:
        return range(self.depth), [-1, self.depth]


@register
class BagWeights(GridLayer):
    """The grid of its weights, from the ids and the weights."""

    reads = Reads(dtype="float32", several=True)

    @property
    def output_dtype(self) -> str:
        return "float64" if self.dtype == "float64" else "float32"

    def split_inputs(self, inputs: Value) -> list[Value]:
        return list(map(undropped, cast("list[Value]", inputs)))

    def rule_on_columns(self, *columns: Column) -> Column:
        ids, weights = self.checked_ids(columns[0]), bags.as_bags(columns[1])
        return Column(bags.weight_grid(ids, weights, self.rounds, self.output_dtype), ids.owner)
