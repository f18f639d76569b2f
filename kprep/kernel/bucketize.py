"""Numbers to the bins that sorted boundaries mark out."""

import math
from collections.abc import Sequence

import numpy as np

from kprep.columns import Array, Column
from kprep.kernel.ids import DROPPED, drops_missing, raise_if_missing
from kprep.kernel.ops import NUMPY, ops_for
from kprep.kernel.traced_state import TracedState

_SIGN_BIT = np.uint64(2**63)


class Boundaries:
    """Sorted Python numbers, and their form for each kind of input."""

    def __init__(self, traced_state: TracedState) -> None:
        self.numbers: Sequence[float] = ()
        self.traced_state = traced_state

    def assign(self, numbers: Sequence[float]) -> None:
        self.numbers = numbers
        self.traced_state.refresh()

    def bins(self, values: Array) -> Array:
        """The number of boundaries at or below each value."""
        ops = ops_for(values)
        dtype = ops.dtype(values)
        if dtype == np.uint64:
            # Flipping the top bit keeps the order, in a dtype that TensorFlow can search.
            values, form = ops.bitcast(values ^ _SIGN_BIT, np.int64), "uint64"
        elif dtype.kind in "biu":
            values, form = ops.cast(values, np.int64), "int64"
        else:
            form = "float64" if dtype.itemsize == 8 else "float32"
            values = ops.cast(values, form)
        return ops.search(
            self.traced_state.array_for(values, form, lambda: self.edges(form)), values
        )

    def count(self, like: Array) -> Array:
        return self.traced_state.array_for(
            like, "count", lambda: np.array([len(self.numbers)], np.int64)
        )[0]

    def edges(self, form: str) -> np.ndarray:
        if form == "float32":
            with np.errstate(over="ignore"):
                return np.array(self.numbers, np.float64).astype(np.float32)
        if form == "float64":
            return np.array(list(map(_float_at_or_above, self.numbers)), np.float64)
        held = np.iinfo(form)
        # An integer is at or above a boundary exactly when it is at or above its ceiling.
        edges = [math.ceil(max(x, held.min)) for x in self.numbers if x <= held.max]
        return np.array([edge - (held.max - 2**63 + 1) for edge in edges], np.int64)


def _float_at_or_above(number: float) -> float:
    rounded = float(number)
    return rounded if rounded >= number else math.nextafter(rounded, math.inf)


def bucketize(
    column: Column, boundaries: Boundaries, on_missing: str, missing_bin: int, output_mode: str
) -> Column:
    """The bin of each value. `on_missing` is "last", "bin" for `missing_bin`, or "error"."""
    ops, missing = ops_for(column.values), column.missing
    ids = boundaries.bins(column.values)
    if missing is not None:
        if on_missing == "error" and not drops_missing(column, output_mode):
            message = (
                f'{column.owner} got a missing value ({{}}). Fill it, or pass missing="bin" or '
                'missing="last" to give it a bin.'
            )
            ids = raise_if_missing(missing, message, then=ids)
        chosen = {"bin": missing_bin, "error": DROPPED}.get(on_missing)
        ids = ops.where(missing, boundaries.count(ids) if chosen is None else np.int64(chosen), ids)
    return column.with_values(np.asarray(ids) if ops is NUMPY else ids, missing)
