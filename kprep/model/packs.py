"""The host's last step ahead of a fused `Dense`: its input as lit cells and numbers."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from kprep.columns import Column
from kprep.kernel.cells import Block, lit_cells
from kprep.kernel.concat import as_matrix
from kprep.kernel.encode import Ids
from kprep.kernel.ids import cast_checked
from kprep.kernel.ops import from_engine, numpy_dtype, ops_for, to_engine
from kprep.layers import PiecewiseLinearEncoding
from kprep.model.recording import Placeholder
from kprep.plan import Executor, Features, Plan, Value
from kprep.plan.features import Unjoined
from kprep.plan.steps import Layer


@dataclass(frozen=True)
class Piece:
    """A result of the host, or by its `name` one feature of a table's, with its place.

    Attributes:
        bins: If it is a piecewise-linear encoding that crosses as its levels, how many it has.
        feature: The feature that gives it then, also where a table keeps its outputs apart.
        height: What a full one of those bins gives.
    """

    source: Placeholder
    name: str | None
    block: Block
    bins: int = 0
    feature: str | None = None
    height: float = 1.0

    @property
    def packed_width(self) -> int:
        return self.block.width - self.bins + 2 * bool(self.bins)

    def result(self, known: Mapping[Placeholder, Value]) -> Ids | Column:
        whole = known[self.source]
        part = whole if self.name is None else cast(Unjoined, whole).parts[self.name]
        return cast("Ids | Column", part)

    def numbers(self, known: Mapping[Placeholder, Value], dtype: np.dtype) -> Column:
        column = to_engine(as_matrix(self.result(known)))
        if not column.is_dense or column.shape[1] != self.packed_width:
            raise ValueError(
                f"{column.owner} gives shape {column.shape}, where the model takes "
                f"{self.block.width} dense values a row. Give it rows of its declared shape."
            )
        return Column(cast_checked(column.values, dtype, column.owner), column.owner)


@dataclass(frozen=True)
class CellPack:
    """Gives the ids of the columns that its pieces light, and the values there.

    Attributes:
        single_numbers: Those of the pieces that are no encodings, and always light their column.
    """

    pieces: Sequence[Piece]
    ids: Placeholder
    values: Placeholder
    single_numbers: Sequence[Piece] = ()

    def run(self, known: Mapping[Placeholder, Value], owner: str) -> dict[Placeholder, Column]:
        dtype = numpy_dtype(self.values.dtype)
        results = [
            piece.numbers(known, dtype) if piece in self.single_numbers else piece.result(known)
            for piece in self.pieces
        ]
        cells = lit_cells(results, [piece.block for piece in self.pieces], dtype, owner)
        return dict(zip((self.ids, self.values), cells, strict=True))


@dataclass(frozen=True)
class NumberPack:
    """Gives those features of a table that are numbers, side by side."""

    pieces: Sequence[Piece]
    numbers: Placeholder

    def run(self, known: Mapping[Placeholder, Value], owner: str) -> dict[Placeholder, Column]:
        dtype = numpy_dtype(self.numbers.dtype)
        matrices = [piece.numbers(known, dtype).values for piece in self.pieces]
        return {self.numbers: from_engine(Column(ops_for(matrices[0]).concat(matrices, 1), owner))}


def giving_levels(plan: Plan, pieces: Sequence[Piece], executor: Executor) -> Executor:
    """An executor in which these pieces of the plan's result are levels, not thermometers."""
    plans: dict[str | None, Plan] = {None: plan}
    plans |= {x.name: x.plan for x in plan.outputs} if isinstance(plan, Features) else {}
    layers = {id(plans[piece.feature].flattened()[-1].layer) for piece in pieces}
    other = executor.substitute

    def substitute(layer: Layer, columns: list[Column]) -> Column | None:
        if id(layer) in layers:
            return cast(PiecewiseLinearEncoding, layer).levels(*columns)
        return other(layer, columns) if other else None

    executor = copy.copy(executor)
    executor.substitute = substitute
    return executor
