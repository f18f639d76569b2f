"""Finds the tokens in a table that a model's lookups do not know."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np
import pyarrow as pa

from kprep.columns import CodedStrings, Column
from kprep.columns.features import take_rows
from kprep.data import file_inputs
from kprep.data.batches import batches_of
from kprep.kernel.encode import Encoding, Ids
from kprep.kernel.tables import NOT_FOUND
from kprep.layers.core.adaptable import with_progress
from kprep.layers.core.base import PreprocessingLayer, layers_within, plan_of
from kprep.layers.vocabulary import stored_tokens
from kprep.layers.vocabulary.lookup import LookupLayer
from kprep.model.host_layers import Move
from kprep.model.preprocess import Preprocess
from kprep.model.recording import LayerCall, Placeholder, values_in
from kprep.plan import Executor, Features, Output, Plan, Value
from kprep.plan.steps import as_column
from kprep.shims.numpy import known_values
from kprep.stats import TokenCounts

_SAMPLE_ROWS = 32
# So many rows of each lookup are kept, for a look at whether multi-hot would change them.
_MOST_CROWDED_ROWS = 2**16


@dataclass
class Growth:
    """What one lookup gains.

    Attributes:
        label: How errors name the lookup, which is also how `skip` does.
        sources: For each id after the growth, the id that its token had before.
        crowded: Rows of its input that hold more than one unknown token.
    """

    lookup: LookupLayer
    label: str
    tokens: pa.Array
    sources: np.ndarray
    crowded: list[Column]

    def give_to(self, copy: LookupLayer) -> None:
        """Sets the grown vocabulary on a copy of the lookup."""
        arrays = self.lookup.learned_arrays()
        arrays |= stored_tokens.to_arrays(pa.concat_arrays([self.lookup.table.tokens, self.tokens]))
        if "idf_weights" in arrays:
            arrays["idf_weights"] = arrays["idf_weights"][self.sources]
        copy.restore(arrays)

    def splits_a_column(self) -> bool:
        """Whether, in some row, tokens that shared an unknown id no longer do."""
        if not self.crowded:
            return False
        grown = type(self.lookup).from_config(self.lookup.get_config())
        self.give_to(grown)
        how = Encoding("multi_hot", len(self.sources), np.dtype("float32"))
        for rows in self.crowded:
            ids = cast(Ids, grown.plan.run(rows, Executor(has_rows_first=True))).column
            cells = np.array(Ids(ids, how).encoded(sparse=True).indices)
            cells[:, -1] = self.sources[cells[:, -1]]
            if len(np.unique(cells, axis=0)) < len(cells):
                return True
        return False


class _Seen:
    """What has reached one lookup."""

    def __init__(self, lookup: LookupLayer, label: str) -> None:
        self.lookup, self.label = lookup, label
        self.counts = cast(TokenCounts, lookup.new_state())
        self.crowded: list[Column] = []
        self._room = _MOST_CROWDED_ROWS

    def add(self, column: Column, ids: Column) -> np.ndarray:
        """Gives the rows that hold an unknown token."""
        lookup = self.lookup
        self.counts.update(column)
        first_token = lookup.vocabulary_size() - lookup.table.size
        values = known_values(ids.values)
        is_unknown = (values < first_token) & (values >= first_token - lookup.num_oov_indices)
        unknowns = np.bincount(_row_of_each(ids)[is_unknown.ravel()])
        if len(crowded := np.flatnonzero(unknowns > 1)[: self._room]):
            self.crowded.append(take_rows(column, crowded))
            self._room -= len(crowded)
        return np.flatnonzero(unknowns)

    def growth(self) -> Growth:
        """The commonest first, within the lookup's `min_frequency` and `max_tokens`."""
        lookup, size = self.lookup, self.lookup.vocabulary_size()
        reserved = [token for token in (lookup.mask_token, lookup.oov_token) if token is not None]
        tokens = self.counts.ranked(None, lookup.min_frequency, reserved).tokens
        tokens = tokens.filter(lookup.table.find(_values_of(tokens)) == NOT_FOUND)
        tokens = tokens[: None if lookup.max_tokens is None else lookup.max_tokens - size]
        # The base's rule, as these are tokens already and no texts to split.
        ids = LookupLayer.rule_on_columns(lookup, Column(_values_of(tokens), lookup.owner))
        sources = np.concatenate([np.arange(size), known_values(ids.values)])
        return Growth(lookup, self.label, tokens, sources, self.crowded)


def _values_of(tokens: pa.Array) -> pa.Array | np.ndarray:
    is_text = not pa.types.is_integer(tokens.type)
    return CodedStrings(tokens, np.arange(len(tokens))) if is_text else tokens.to_numpy()


def _row_of_each(ids: Column) -> np.ndarray:
    if ids.indices is not None:
        return np.asarray(ids.indices)[:, 0]
    count, *inner = tuple(ids.values.shape) or (1,)
    rows = np.arange(count)
    for edges in reversed(ids.splits):
        rows = np.searchsorted(edges, rows, "right") - 1
    return np.repeat(rows, np.prod(inner, dtype=int))


@dataclass
class _Watching(Executor):
    """Shows each lookup's input to its `_Seen`, and makes no matrix that nothing reads.

    Attributes:
        rows: For each lookup that ran, the rows of this batch that hold an unknown token.
    """

    seen: dict[int, _Seen] = field(default_factory=dict)
    rows: list[np.ndarray] = field(default_factory=list)
    is_result_read: bool = True
    _is_repeat: bool = False

    def read_feature(self, table: Features, output: Output, *args: Any) -> Value:
        # A space with embeddings runs a feature again for each cross that it has apart.
        self._is_repeat = any(output is one for one in table.only_crossed)
        return super().read_feature(table, output, *args)

    def encode(self, table: Features, output: Output, result: Value) -> Value:
        self._is_repeat = False
        return super().encode(table, output, result)

    def run(self, plan: Plan, inputs: Value) -> Value:
        result = plan.run(inputs, self)
        if (seen := self.seen.get(id(plan.layer))) is not None and not self._is_repeat:
            column = _in_numpy(as_column(inputs, seen.lookup.owner))
            self.rows.append(seen.add(column, cast(Ids, result).column))
        return result

    def join(self, table: Features, parts: dict[str, Value]) -> Value:
        return super().join(table, parts) if self.is_result_read else None

    def collect(self, table: Features, parts: dict[str, Value]) -> Value:
        return super().collect(table, parts) if self.is_result_read else None


def _in_numpy(column: Column) -> Column:
    if column.is_in_numpy:
        return column
    return column.with_values(known_values(column.values), column.missing)


def find_new_tokens(
    preprocess: Preprocess, labels: dict[int, str], table: Any, verbose: int
) -> tuple[list[Growth], list[Column]]:
    """Reads `table` once, for the lookups that `labels` names by their `id`.

    Gives those that grow, and the model's input for a few rows, with unknown tokens if any has.
    """
    lookups = {id(x): x for x in preprocess.layers if id(x) in labels}
    executor = _Watching(seen={key: _Seen(x, labels[key]) for key, x in lookups.items()})
    steps, read = _steps_up_to(preprocess.steps, set(lookups))
    names = [spec.name for spec in preprocess.specs] if preprocess.is_named else None
    data = file_inputs.for_model(table, preprocess, ())
    sample: list[Column] = []
    has_unknowns = False
    for batch in with_progress(batches_of(data, None, preprocess.owner, columns=names), verbose):
        columns = list(map(_in_numpy, preprocess.read(batch)))
        known: dict[Placeholder, Value] = dict(zip(preprocess.inputs, columns, strict=True))
        executor.rows.clear()
        for step in steps:
            executor.is_result_read = not read.isdisjoint(step.writes)
            result = executor.run(_plan_of(step), step.input_from(known))
            if executor.is_result_read:
                parts = (
                    [result[key] for key in sorted(result)] if type(result) is dict else [result]
                )
                known.update(zip(values_in(step.outputs), parts, strict=True))
        if (count := columns[0].shape[0]) and not has_unknowns:
            has_unknowns = any(map(len, executor.rows))
            each = _SAMPLE_ROWS // max(len(executor.rows), 1) + 1
            rows = np.unique(np.concatenate([[0], *(rows[:each] for rows in executor.rows)]))
            sample = [take_rows(column, rows[rows < count]) for column in columns]
    if not sample:
        raise ValueError(
            f"extend got no rows for {preprocess.owner}. Pass a table that has some, and a "
            "generator that is not used up."
        )
    growths = (seen.growth() for seen in executor.seen.values())
    return [growth for growth in growths if len(growth.tokens)], sample


def _plan_of(step: LayerCall) -> Plan:
    is_ours = isinstance(step.operation, PreprocessingLayer)
    return plan_of(step.operation) if is_ours else Move(step.operation, step.writes[0].shape)


def _steps_up_to(
    steps: Sequence[LayerCall], lookups: set[int]
) -> tuple[list[LayerCall], set[Placeholder]]:
    """The steps that hold the lookups or feed them, and the values that those read."""
    kept: list[LayerCall] = []
    read: set[Placeholder] = set()
    for step in reversed(steps):
        holds_one = any(id(layer) in lookups for layer in layers_within(step.operation))
        if holds_one or not read.isdisjoint(step.writes):
            kept.append(step)
            read.update(step.reads)
    return kept[::-1], read
