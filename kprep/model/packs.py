"""The host's last step ahead of a fused `Dense`: its input as lit cells and numbers."""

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
from kprep.model.recording import Placeholder
from kprep.plan import Value
from kprep.plan.features import Unjoined


@dataclass(frozen=True)
class Piece:
    """A result of the host, or by its `name` one feature of a table's, with its place."""

    source: Placeholder
    name: str | None
    block: Block

    def result(self, known: Mapping[Placeholder, Value]) -> Ids | Column:
        whole = known[self.source]
        part = whole if self.name is None else cast(Unjoined, whole).parts[self.name]
        return cast("Ids | Column", part)

    def numbers(self, known: Mapping[Placeholder, Value], dtype: np.dtype) -> Column:
        column = to_engine(as_matrix(self.result(known)))
        if not column.is_dense or column.shape[1] != self.block.width:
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
