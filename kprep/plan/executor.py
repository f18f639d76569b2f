"""Runs a plan on columns: eagerly, in tf.data, on Ray and ahead of a model's compiled step."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import cast

import tensorflow as tf

from kprep.columns import Column
from kprep.columns.features import FeatureSpec, read_features
from kprep.data.blank_tensors import blanks_as_declared
from kprep.kernel.concat import side_by_side, within_limit_together
from kprep.kernel.declared import as_fixed_vectors, check_shape
from kprep.kernel.encode import Encoding, Ids
from kprep.kernel.ids import checked_ids, may_miss
from kprep.kernel.layout import as_lists
from kprep.kernel.ops import numpy_dtype
from kprep.plan.crosses import run_together
from kprep.plan.features import Features, Output
from kprep.plan.steps import Layer, Plan, Value, as_columns
from kprep.shims import to_column


@dataclass
class Executor:
    """What each step of a plan's walk does. Ids stay ids until someone asks for their vectors.

    Attributes:
        has_rows_first: Whether input of rank 1 is one value a row, even for a layer that would
            take it for the values of one row.
        substitute: Gives a layer's result for its columns in place of its rule, or else None.
    """

    has_rows_first: bool = False
    substitute: Callable[[Layer, list[Column]], Column | None] | None = None

    def run(self, plan: Plan, inputs: Value) -> Value:
        return plan.run(inputs, self)

    def read_table(self, table: Features, inputs: Value) -> tuple[dict[str, Column], bool]:
        """The columns by name, and whether `inputs` was one record."""
        if not tf.executing_eagerly():
            table.hold_widths()
            inputs = blanks_as_declared(inputs, table.specs, table.owner)
        return read_features(as_columns(inputs), table.specs, table.owner, to_column)

    def read_feature(
        self, table: Features, output: Output, spec: FeatureSpec, column: Column
    ) -> Value:
        output.plan.warn_of_other_kind(spec, column)
        if len(column.shape) != 2 and (output.encoding or table.is_joined or table.layer.sparse):
            raise ValueError(
                f"{column.owner} got shape {column.shape}. Give a value or a list a row."
            )
        if output.has_fixed_shape:
            # Or it would broadcast, and shift the columns after it.
            return check_shape(spec, as_fixed_vectors(spec, column))
        is_list = output.encoding or output.holds_lists
        may_drop = is_list and column.from_lists and not output.plan.needs_tensors
        return as_lists(column) if may_drop and column.is_dense and may_miss(column) else column

    def crosses_together(self, table: Features, results: dict[str, Value]) -> Mapping[str, Value]:
        """The results of the crosses that are quicker to run at once, from the features' own."""
        are_ids = any([type(x) is Ids for x in results.values()])  # noqa: C419  For torch.compile.
        return run_together(table, results) if are_ids else {}

    def encode(self, table: Features, output: Output, result: Value) -> Value:
        sparse = table.layer.sparse
        if output.encoding is None:
            if type(result) is not Ids or table.is_joined:
                return result
            sparse = sparse and output.is_vector_a_row
            return replace(result, encoding=replace(result.encoding, sparse=sparse))
        ids, depth = cast(Column, as_columns(result)), table.num_ids(output)
        how = result.encoding if type(result) is Ids else None
        if how is None or (how.mode, how.depth) != ("int", depth):
            ids = checked_ids(ids, output.encoding, depth, False, "its number of ids")
        dtype = numpy_dtype(table.layer.output_dtype)
        return Ids(ids, Encoding(output.encoding, depth, dtype, sparse))

    def join(self, table: Features, parts: dict[str, Value]) -> Value:
        dtype = numpy_dtype(table.layer.output_dtype)
        return side_by_side(results_in(parts), dtype, table.layer.sparse, table.owner)

    def collect(self, table: Features, parts: dict[str, Value]) -> Value:
        """The outputs of a table that keeps them apart."""
        checked = within_limit_together(results_in(parts), table.owner)
        return dict(zip(parts, checked, strict=True))

    def only_row(self, result: Value) -> Value:
        """The result for one record, which has no batch axis."""
        if isinstance(result, dict):
            return {name: self.only_row(part) for name, part in result.items()}
        column = cast(Column, as_columns(result))
        if column.indices is not None:
            indices, shape = column.indices[:, 1:], column.dense_shape[1:]
            return Column(column.values, column.owner, indices=indices, dense_shape=shape)
        if column.splits:
            return Column(column.values, column.owner, splits=column.splits[1:])
        return Column(column.values[0], column.owner)


def results_in(parts: dict[str, Value]) -> list[Column | Ids]:
    """The outputs of a table that ran on columns."""
    return cast("list[Column | Ids]", list(parts.values()))


ON_COLUMNS = Executor()
