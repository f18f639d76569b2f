"""How often each string or number occurs."""

from typing import Self

import numpy as np
import pyarrow as pa

from kprep.columns import Column
from kprep.columns.numbers import is_float
from kprep.stats.counts import TokenCounts
from kprep.stats.table import CappedCounts


class ValueCounts(CappedCounts):
    """Counts strings or numbers, whichever come first, however many there are.

    A number that is no int64 stands in the tally as its bits.
    """

    def __init__(self, owner: str = "ValueCounts") -> None:
        super().__init__(owner)
        self._fractions = TokenCounts("integer", owner=owner)

    def _update(self, column: Column) -> None:
        if not column.is_strings and is_float(column.values.dtype):
            floats = column.values.astype(np.float64)
            missing = np.isnan(floats)
            is_whole = (np.floor(floats) == floats) & (floats >= -(2.0**63)) & (floats < 2.0**63)
            tokens = floats.view(np.int64).copy()
            self._fractions.update(tokens[~(is_whole | missing)])
            tokens[is_whole] = floats[is_whole]
            column = column.with_values(tokens, missing if missing.any() else None)
        super()._update(column)

    add_tallies = TokenCounts.add_tallies

    def _merge(self, other: Self) -> None:
        super()._merge(other)
        self._fractions.merge(other._fractions)

    def plain_values(self, tokens: pa.Array) -> list[str | int | float]:
        values = super().plain_values(tokens)
        if self.kind != "string":
            bits = tokens.to_numpy()
            for place in np.flatnonzero(np.isin(bits, self._fractions.tally().tokens.to_numpy())):
                values[place] = bits.view(np.float64)[place].item()
        return values

    def is_fraction(self) -> np.ndarray:
        """Marks the tally's numbers that are the bits of a float."""
        return np.isin(self.tally().tokens.to_numpy(), self._fractions.tally().tokens.to_numpy())
