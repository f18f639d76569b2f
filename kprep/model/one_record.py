"""Encodes one record of plain Python values, for which making columns costs more than the core.

It takes only what is plainly right, and leaves all else, errors included, to `Preprocess`.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, cast

import numpy as np

from kprep.columns import Column
from kprep.columns.features import FeatureSpec
from kprep.data.bad_rows import REFUSALS
from kprep.kernel.concat import as_matrix
from kprep.kernel.encode import Ids
from kprep.kernel.ops import uses_tensorflow
from kprep.layers import FeatureSpace, IntegerLookup, StringLookup
from kprep.layers.embedding.feature_layers import FeatureIds
from kprep.layers.feature_space.outputs import width_of
from kprep.layers.feature_space.parts import SpacePart
from kprep.layers.vocabulary.lookup import LookupLayer
from kprep.model.preprocess import Preprocess, core_dtype
from kprep.model.recording import LayerCall, Placeholder
from kprep.plan import ON_COLUMNS, Features, Output, Plan, Value, as_columns
from kprep.shims import to_column

# Past this, a fused `Dense` saves more than making columns costs.
_WIDEST_ROW = 2**13
_INT64 = range(-(2**63), 2**63)
# By input, the values of its one row.
Items = Mapping[str, list[Any]]


class RecordEncoder:
    """For a host half that is only spaces which join their features, and lookups of single ids."""

    def __init__(self, preprocess: Preprocess) -> None:
        self.preprocess = preprocess
        inputs = dict(zip(preprocess.inputs, preprocess.specs, strict=True))
        makers = {step.writes[0]: step for step in preprocess.steps if len(step.writes) == 1}
        outputs = list(preprocess.outputs.values())
        parts = [_part_for(makers[x], inputs) if x in makers else None for x in outputs]
        is_simple = all(spec.is_single or spec.shape == (None,) for spec in preprocess.specs)
        is_whole = is_simple and all(parts) and len(parts) == len(preprocess.steps)
        self._parts = [part for part in parts if part] if is_whole else []

    def encode(self, request: Any) -> tuple[np.ndarray, ...] | None:
        """The input of the core that is not fused, or None if `request` is no plain record."""
        record = request[0] if type(request) is list and len(request) == 1 else request
        if not self._parts or type(record) is not dict or uses_tensorflow():
            return None
        items: dict[str, Any] = {}
        for spec in self.preprocess.specs:
            value = record.get(spec.name)
            values = items[spec.name] = [value] if spec.is_single else value
            if type(values) is not list or not all(_is_plain(x, spec.dtype) for x in values):
                return None
        try:
            return tuple([part(items) for part in self._parts])
        except REFUSALS:
            return None


def _is_plain(value: object, dtype: str) -> bool:
    if type(value) is str:
        return dtype == "string"
    if type(value) is int:
        return dtype != "string" and value in _INT64
    return type(value) is float and "float" in dtype and not math.isnan(value)


def _part_for(
    step: LayerCall, inputs: Mapping[Placeholder, FeatureSpec]
) -> Callable[[Items], np.ndarray] | None:
    layer, output = step.operation, step.writes[0]
    if not step.args or not all(value in inputs for value in step.reads):
        return None
    given = step.args[0]
    if isinstance(given, Placeholder):
        is_one_id = inputs[given].shape == output.shape[1:] == (1,) and output.dtype == "int64"
        if is_one_id and _is_lookup(getattr(layer, "plan", None), inputs[given]):
            return _LookedUp(layer, inputs[given])
    is_space = type(layer) is SpacePart or (type(layer) is FeatureSpace and not layer.tables)
    if not is_space or not isinstance(given, Mapping):
        return None
    table = layer.plan
    is_read_as_is = all(
        replace(inputs[given[spec.name]], presence=spec.presence) == spec for spec in table.specs
    )
    if not is_read_as_is or table.needs_tensors or table.layer.sparse:
        return None
    if table.is_joined:
        is_narrow = output.dtype == "float32" and (output.shape[1] or 0) <= _WIDEST_ROW
        return _Joined(table) if is_narrow else None
    steps = table.outputs[0].plan.flattened()
    return _Grid(table, output) if isinstance(steps[-1].layer, FeatureIds) else None


def _is_lookup(plan: Plan | None, spec: FeatureSpec) -> bool:
    layer = None if plan is None else plan.layer
    kind = StringLookup if spec.dtype == "string" else IntegerLookup
    is_plain = type(layer) is kind and not layer.invert and layer.output_mode == "int"
    return is_plain and "float" not in spec.dtype


def _column(items: Items, spec: FeatureSpec, owner: str) -> Column:
    values = items[spec.name]
    if spec.is_single and spec.dtype != "string":
        return spec.conform(Column(np.array(values), owner))
    return spec.conform(to_column(values if spec.is_single else [values], owner))


class _LookedUp:
    def __init__(self, lookup: StringLookup | IntegerLookup, spec: FeatureSpec) -> None:
        self._lookup, self._spec = lookup, spec

    def __call__(self, items: Items) -> np.ndarray:
        lookup, spec = self._lookup, self._spec
        ids = lookup.ids_if_known(items[spec.name])
        if ids is None:
            result = ON_COLUMNS.run(lookup.plan, _column(items, spec, lookup.owner))
            ids = np.ravel(cast(Column, as_columns(result)).values).tolist()
        return np.array(ids, core_dtype("int64")).reshape(1, 1)


class _Joined:
    """A space's row. Known tokens light their columns at once, and the rest run their plans."""

    def __init__(self, table: Features) -> None:
        self._table = table
        widths = [width_of(table, output) or 0 for output in table.outputs]
        self._edges = np.cumsum([0, *widths]).tolist()
        self._lookups = {
            x.name: cast(LookupLayer, x.layer)
            for x in table.features
            if x.encoding and _is_lookup(x.plan, x.specs[0])
        }

    def __call__(self, items: Items) -> np.ndarray:
        table, edges = self._table, self._edges
        row = np.zeros((1, edges[-1]), np.float32)
        results: dict[str, Value] = {}
        for output, start, end in zip(table.outputs, edges, edges[1:], strict=False):
            lookup = self._lookups.get(output.name)
            ids = None if lookup is None else lookup.ids_if_known(items[output.specs[0].name])
            if ids is not None:
                cells = row[0, start:end]
                for one in ids:
                    cells[one] = cells[one] + 1 if output.encoding == "count" else 1
                continue
            matrix = as_matrix(_run(table, output, items, results))
            if not matrix.is_dense or matrix.shape != (1, end - start):
                raise ValueError(f"{matrix.owner} gives no plain row.")
            with np.errstate(over="ignore"):
                row[:, start:end] = matrix.values
        return row


class _Grid:
    """An embedded feature's ids, each one more than its row in the table."""

    def __init__(self, table: Features, grid: Placeholder) -> None:
        self._table, (self._output,) = table, table.outputs
        first, *rest = self._output.plan.flattened()
        specs = self._output.specs
        is_one_id = len(rest) == len(specs) == 1 and specs[0].is_single and grid.shape[1:] == (1,)
        is_lookup = is_one_id and _is_lookup(first, specs[0])
        self._lookup = cast(LookupLayer, first.layer) if is_lookup else None

    def __call__(self, items: Items) -> np.ndarray:
        output, lookup = self._output, self._lookup
        ids = None if lookup is None else lookup.ids_if_known(items[output.specs[0].name])
        if ids is not None:
            return np.array([[ids[0] + 1]], np.int32)
        grid = as_columns(_run(self._table, output, items, {}))
        return np.asarray(grid.values, np.int32)


def _run(table: Features, output: Output, items: Items, results: dict[str, Value]) -> Ids | Column:
    """One output by its plan. `results` keeps the ids of those that crosses read."""
    for source in (*table.only_crossed, *table.features) if output.sources else ():
        if source.name in output.sources and source.name not in results:
            _run(table, source, items, results)
    xs = [results[name] for name in output.sources]
    for spec in output.specs:
        column = _column(items, spec, f"{table.owner}, column {spec.name!r},")
        xs.append(ON_COLUMNS.read_feature(table, output, spec, column))
    results[output.name] = ON_COLUMNS.run(output.plan, xs if len(xs) > 1 else xs[0])
    return cast(Ids | Column, ON_COLUMNS.encode(table, output, results[output.name]))
