"""A number for each value of a column, or each combination of several, that `adapt` saw."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from kprep.columns import Array, Column
from kprep.columns.times import as_seconds
from kprep.kernel.declared import with_same_rows, with_sizes
from kprep.kernel.ids import as_integers
from kprep.kernel.ops import ops_for, to_engine
from kprep.kernel.scale import as_numbers
from kprep.kernel.tables import IntegerTable, StringTable, TokenTable
from kprep.kernel.traced_state import TracedState
from kprep.stats.groups import FIRST_TOKEN, MISSING, UNSEEN, Numbering
from kprep.stats.label_means import MOST_STEPS, ONE_VALUE_ADVICE, holds_times


class ValueIndex:
    """Finds rows in a `Numbering`, on any engine. It hashes nothing, so no two values collide."""

    def __init__(self, traced_state: TracedState) -> None:
        self._traced_state = traced_state
        # Kept across adapts, so that graphs that read a table follow its new tokens.
        self._tables: dict[str, TokenTable] = {}
        self.numbering = Numbering([], [])

    def assign(self, numbering: Numbering) -> None:
        self.numbering = numbering
        for name, table in self._tables.items():
            tokens = self._tokens().get(name)
            if tokens is not None:
                table.assign(tokens)

    def _tokens(self) -> dict[str, pa.Array]:
        numbering = self.numbering
        named = {f"{x.type} {place}": x for place, x in enumerate(numbering.tokens)}
        return named | {f"pairs {place}": x for place, x in enumerate(numbering.pairs, 1)}

    def _table(self, name: str) -> TokenTable:
        if name not in self._tables:
            tokens = self._tokens()[name]
            state = self._traced_state.resource(name, TracedState, lambda _: None)
            is_text = tokens.type == pa.large_binary()
            table = StringTable("utf-8", state) if is_text else IntegerTable(state)
            table.assign(tokens)
            self._tables[name] = table
        return self._tables[name]

    def ids(
        self, columns: Sequence[Column], resolutions: Sequence[float | None]
    ) -> tuple[Array, Array | None]:
        """Each row's number, as a vector; and for XLA, which cannot raise, marks on bad rows."""
        pairs = zip(columns, resolutions, strict=True)
        keys, marks = zip(*(_as_keys(*pair) for pair in pairs), strict=True)
        if len(keys) > 1:
            keys = tuple(with_same_rows(keys, columns[0].owner))
        ids = self._codes(0, keys[0])
        for place, column in enumerate(keys[1:], 1):
            size = self._traced_state.array_for(ids, "sizes", self.numbering.sizes)[place]
            joined = ids * size + self._codes(place, column)
            ids = ops_for(joined).find(self._table(f"pairs {place}"), joined) + 1
        broken = None
        for own in marks:
            broken = own if broken is None else broken if own is None else broken | own
        return ids, broken

    def _codes(self, place: int, column: Column) -> Array:
        values, missing, tokens = column.values, column.missing, self.numbering.tokens[place]
        if column.is_blank:
            return to_engine(Column(np.full(values.shape, MISSING))).values
        ops = ops_for(values)
        if column.is_strings:
            is_empty = ops.equals_string(values, "")
            missing = is_empty if missing is None else missing | is_empty
        if not len(tokens):
            codes = ops.zeros_like(missing if column.is_strings else values, np.int64)
        elif column.is_strings != (tokens.type == pa.large_binary()):
            got, known = ("strings", "numbers") if column.is_strings else ("numbers", "strings")
            raise TypeError(f"{column.owner} got {got}, but was adapted to {known}. Convert them.")
        else:
            found = ops.find(self._table(f"{tokens.type} {place}"), values)
            ops = ops_for(found)
            codes = ops.where(found < 0, np.int64(UNSEEN), found + FIRST_TOKEN)
        return codes if missing is None else ops.where(missing, np.int64(MISSING), codes)


def _as_keys(column: Column, resolution: float | None) -> tuple[Column, Array | None]:
    """A vector of strings or of integers, by the rule that `LabelMeans` gathered them with."""
    column = _as_vector(column)
    if column.is_blank:
        return column, None
    if holds_times(column, resolution):
        if not ops_for(column.values).is_eager():
            raise TypeError(
                f"{column.owner} got strings in a graph, and has a resolution. Pass numbers, or "
                "times as seconds since 1970."
            )
        column = to_engine(as_seconds(column))
    if resolution is not None:
        column, ops = as_numbers(column), ops_for(column.values)
        steps = ops.floor(ops.cast(column.values, np.float64) / np.float64(resolution))
        most = np.float64(MOST_STEPS)
        steps = ops.where(steps > most, most, ops.where(steps < -most, -most, steps))
        if column.missing is not None:
            steps = ops.where(column.missing, np.float64("nan"), steps)
        column = column.with_values(steps)
    return (column, None) if column.is_strings else as_integers(column)


def _as_vector(column: Column) -> Column:
    shape = column.shape
    if not column.is_dense or shape[1:] not in ((), (1,), (None,)):
        raise ValueError(
            f"{column.owner} got shape {shape}, but takes one value a row. {ONE_VALUE_ADVICE}"
        )
    if len(shape) == 1:
        return column
    if column.is_in_numpy:
        return column.reshape((-1,))
    ops = ops_for(column.values)
    values = with_sizes(column.values, (1,), column.owner) if shape else column.values
    missing = None if column.missing is None else ops.reshape(column.missing, [-1])
    return Column(ops.reshape(values, [-1]), column.owner, missing)
