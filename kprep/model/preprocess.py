"""The part of a model that runs on the host, ahead of the compiled step."""

import copy
import functools
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any, cast

import keras
import numpy as np
import tensorflow as tf

from kprep.columns import Column, Table
from kprep.columns.features import FeatureSpec, check_same_rows, named_columns, read_features
from kprep.columns.layout import dense_if_even
from kprep.columns.numbers import exact_floats, is_float
from kprep.columns.origin import Origin
from kprep.columns.presence import REQUIRED
from kprep.data.blank_tensors import blanks_as_declared
from kprep.kernel.cells import padded_cells
from kprep.kernel.declared import as_fixed_vectors, check_shape
from kprep.kernel.encode import Ids
from kprep.kernel.ids import cast_checked, raise_if_missing
from kprep.kernel.ops import NUMPY, numpy_dtype, ops_for
from kprep.kernel.padding import fit_to_length
from kprep.layers.core.base import PreprocessingLayer, layers_within, plan_of
from kprep.layers.core.cross_fitting import cross_fitting_for, giving, is_cross_fitted
from kprep.layers.core.rules import RuleLayer
from kprep.layers.core.tensors import BACKEND, keeps_64_bits
from kprep.model.host_layers import Move, known_or_traced
from kprep.model.packs import CellPack, NumberPack, Piece, giving_levels
from kprep.model.recording import LayerCall, Nest, Placeholder, Recording, values_in
from kprep.plan import ON_COLUMNS, Executor, Features, Unjoined, Value, as_columns
from kprep.shims import Tensor, from_column, to_column

_WIDTH_HINT = (
    "Keras's own layers get 32 bits on this backend: map wide ids with IntegerLookup or Hashing, "
    'or keep 64 with keras.config.set_x64_mode("explicit_x64") or, on jax, JAX_ENABLE_X64=1.'
)


class Preprocess:
    """Turns a model's raw input into that of its core.

    It pickles, and runs eagerly, in tf.data and in a loader's workers. It takes what the model
    does: a table, a dict, records, or an array for each input. It gives one tensor, or a dict of
    them by the names of the core's inputs.

    Only calling it and `cross_fit` are public. Its other members serve `kprep.Model` and export,
    and may change.

    Attributes:
        origin: The names of the columns that it was first trained on as one matrix.
    """

    # On the class, as a pickle may lack them.
    packs: Sequence[CellPack | NumberPack] = ()
    _packed: frozenset[Placeholder] = frozenset()
    _as_levels: Sequence[Piece] = ()
    cells: frozenset[Placeholder] = frozenset()
    _pads_cells = True
    _original: "Preprocess | None" = None
    origin = Origin()

    def __init__(
        self, graph: Recording, steps: list[LayerCall], outputs: dict[str, Placeholder], owner: str
    ) -> None:
        self._structure = graph.inputs
        self._inputs = values_in(graph.inputs)
        # In the order in which Keras flattens the inputs.
        self.specs = [
            FeatureSpec(name, value.dtype, value.shape[1:], _declared_presence(value, steps))
            for name, value in zip(graph.input_names, self._inputs, strict=True)
        ]
        self.steps = steps
        self.outputs = outputs
        self.owner = owner
        self._writes = [step.writes for step in steps]
        self._masked = {
            value for step in steps if _has_mask(step.operation) for value in step.writes
        }

    def with_packs(
        self, packs: Sequence[CellPack | NumberPack], outputs: dict[str, Placeholder]
    ) -> "Preprocess":
        """A copy that also runs `packs`, and gives other outputs."""
        fused = self._copy()
        fused.packs, fused.outputs = packs, outputs
        fused._packed = frozenset(piece.source for pack in packs for piece in pack.pieces)
        fused._as_levels = [piece for pack in packs for piece in pack.pieces if piece.bins]
        cells = (pack for pack in packs if isinstance(pack, CellPack))
        fused.cells = frozenset(value for pack in cells for value in (pack.ids, pack.values))
        return fused

    def unpadded(self) -> "Preprocess":
        """A copy that leaves lit cells ragged, for a caller that pads each batch by itself."""
        ragged = self._copy()
        ragged._pads_cells = False
        return ragged

    def _copy(self) -> "Preprocess":
        other = copy.copy(self)
        other._original = self._original or self
        return other

    @property
    def inputs(self) -> list[Placeholder]:
        """What stands for each spec's column."""
        return self._inputs

    @property
    def layers(self) -> list[keras.Layer]:
        """The layers that it runs, and those inside them."""
        inner = (layer for step in self.steps for layer in layers_within(step.operation))
        return [layer for layer in inner if isinstance(layer, keras.layers.Layer)]

    @property
    def is_named(self) -> bool:
        """Whether a table's columns go to its inputs by name, not all to one as a matrix."""
        return isinstance(self._structure, dict) or len(self.specs) > 1

    @tf.autograph.experimental.do_not_convert
    def __call__(self, inputs: Any) -> Any:
        tensors = [from_column(column, BACKEND.name) for column in self.encode(self.read(inputs))]
        return self.pack(tensors)

    def cross_fit(self, inputs: Any, labels: Any = None) -> Any:
        """As a call, for rows to train on: target encodings come from the other rows' labels.

        Args:
            inputs: Rows in memory.
            labels: One for each row. Not needed if the table has the column that `adapt` read.
        """
        columns, table = self.read(inputs), named_columns(inputs, self.owner) or {}
        executor = cross_fitting_for(
            lambda executor: self.run_steps(self.steps, columns, executor),
            table,
            labels,
            self.owner,
        )
        return self.pack([from_column(x, BACKEND.name) for x in self.encode(columns, executor)])

    @property
    def cross_fitted(self) -> list[keras.Layer]:
        """Those of its layers whose plain results a model must not be trained on."""
        return list(filter(is_cross_fitted, self.layers))

    def warn_of_plain_training(self) -> None:
        for layer in self.cross_fitted[:1]:
            layer.warn_of_plain_training()

    def note_training(self) -> None:
        for step in self.steps:
            if isinstance(step.operation, PreprocessingLayer):
                step.operation.note_training()

    def pack(self, tensors: Sequence[Tensor | Placeholder]) -> Nest:
        """The core's input, from a tensor for each output."""
        return tensors[0] if len(tensors) == 1 else dict(zip(self.outputs, tensors, strict=True))

    def pack_inputs(self, parts: list[Value]) -> Nest:
        """The model's input, from a part for each spec."""
        return keras.tree.pack_sequence_as(self._structure, parts)

    def read(self, data: Any, is_training: bool = False) -> list[Column]:
        """A column for each raw input."""
        if self._original is not None:
            # What reading learns, all copies must know.
            return self._original.read(data, is_training)
        specs = self.specs
        table = data if isinstance(data, Mapping) else named_columns(data, self.owner)
        if self._reads_by_name(table):
            # A model's graphs are traced on batches.
            is_batch = not tf.executing_eagerly()
            data = blanks_as_declared(data, specs, self.owner)
            named, _ = read_features(data, specs, self.owner, to_column, is_batch)
            columns = list(named.values())
        else:
            if isinstance(table, Table) and len(table) == 1 and specs[0].shape == (None,):
                # As a matrix, a column of missing lists would be one of missing items.
                data = table.fetch(0)
            columns = [
                to_column(part, f"{self.owner}, input {spec.name!r},")
                for spec, part in zip(specs, self._parts(data), strict=True)
            ]
            if len(columns) == 1:
                if is_training:
                    self.origin = self.origin.with_names_of(columns[0])
                columns = [self.origin.lined_up(columns[0])]
            columns = [spec.conform(column) for spec, column in zip(specs, columns, strict=True)]
            check_same_rows({s.name: c for s, c in zip(specs, columns, strict=True)}, self.owner)
        for place, layer in self._first_readers:
            plan_of(layer).warn_of_other_kind(specs[place], columns[place])
        return [_checked(spec, column) for spec, column in zip(specs, columns, strict=True)]

    @functools.cached_property
    def _first_readers(self) -> list[tuple[int, RuleLayer]]:
        """Each layer that reads an input as it comes, with that input's place."""
        places = {value: place for place, value in enumerate(self._inputs)}
        return [
            (places[value], step.operation)
            for step in self.steps
            for value in step.reads
            if value in places and isinstance(step.operation, RuleLayer)
        ]

    def _reads_by_name(self, table: Any) -> bool:
        if not self.is_named:
            return table is not None and self.specs[0].name in table
        is_nested = isinstance(self._structure, dict) and len(self._structure) < len(self.specs)
        return not is_nested and (table is not None or isinstance(self._structure, dict))

    def _parts(self, data: Any) -> list[object]:
        if isinstance(self._structure, Placeholder):
            return [data]
        if len(self.specs) == 1 and not (isinstance(data, list | tuple) and len(data) == 1):
            return [data]
        try:
            return _parts_like(self._structure, data)
        except (KeyError, TypeError, ValueError):
            names = [spec.name for spec in self.specs]
            raise ValueError(
                f"{self.owner} got a {type(data).__name__} that does not match its inputs {names}. "
                "Pass a table with those columns, or one array for each."
            ) from None

    def encode(self, columns: list[Column], executor: Executor = ON_COLUMNS) -> list[Column]:
        """A column for each input of the core, in its dtype.

        Any columns after those of the inputs are what its cross-fitted layers are to give.
        """
        columns, fitted = columns[: len(self.specs)], columns[len(self.specs) :]
        known = self.run_steps(
            self.steps, columns, giving(fitted, executor) if fitted else executor
        )
        for pack in self.packs:
            known.update(pack.run(known, self.owner))
        return [
            self._for_core(value, _as_column(known[value], executor))
            for value in self.outputs.values()
        ]

    def run_steps(
        self, steps: list[LayerCall], columns: list[Column], executor: Executor
    ) -> dict[Placeholder, Value]:
        """The values that these of its steps give."""
        known: dict[Placeholder, Value] = dict(zip(self._inputs, columns, strict=True))
        for step, writes in zip(self.steps, self._writes, strict=True):
            if steps is not self.steps and not any(step is one for one in steps):
                continue
            operation = step.operation
            is_ours = isinstance(operation, PreprocessingLayer)
            plan = plan_of(operation) if is_ours else Move(operation, writes[0].shape)
            if isinstance(plan, Features) and not self._packed.isdisjoint(writes):
                plan = plan.apart()
            pieces = [piece for piece in self._as_levels if piece.source in writes]
            own = giving_levels(plan, pieces, executor) if pieces else executor
            result = own.run(plan, step.input_from(known))
            results = [result] if isinstance(result, Column | Ids) else keras.tree.flatten(result)
            known.update(zip(writes, results, strict=True))
        return known

    def _for_core(self, value: Placeholder, column: Column) -> Column:
        column = known_or_traced(column)
        ops = ops_for(column.values)
        if value in self.cells:
            column = padded_cells(column) if self._pads_cells else column
        elif column.splits:
            is_masked = value in self._masked
            column = fit_to_length(column, None) if is_masked else _as_grid(column)
        if value in self._masked and value.shape[1:] == (None,) and column.is_dense:
            column = _at_least_one_step(column)
        if column.is_strings:
            raise TypeError(f"{column.owner} got strings, but the model takes {value.dtype} there.")
        dtype = numpy_dtype(core_dtype(value.dtype))
        values, missing = column.values, column.missing
        if missing is not None and is_float(dtype) and not is_float(ops.dtype(values)):
            exact = exact_floats(values, column.owner) if ops is NUMPY else ops.cast(values, "f8")
            values = ops.where(missing, np.nan, exact)
        elif missing is not None and not is_float(dtype):
            message = (
                f"{column.owner} got a missing value ({{}}), which {dtype} cannot hold. Fill it."
            )
            values = raise_if_missing(missing, message, then=values)
        try:
            return column.with_values(cast_checked(values, dtype, column.owner))
        except ValueError as error:
            if dtype != np.int32 or core_dtype("int64") == "int64":
                raise
            raise ValueError(f"{error} {_WIDTH_HINT}") from None


def core_dtype(dtype: str) -> str:
    """The dtype in which Keras's data adapters hand `dtype` to a model."""
    return BACKEND.model_dtype(dtype, keeps_64_bits())


def _declared_presence(value: Placeholder, steps: list[LayerCall]) -> str:
    """What the feature spaces that read an input say of it. To be required outweighs the rest."""
    ours = (x for x in steps if isinstance(x.operation, PreprocessingLayer) and value in x.reads)
    tables = [(x.operation.plan, x.args[0]) for x in ours if hasattr(x.operation, "plan")]
    declared = [
        spec.presence
        for table, given in tables
        if isinstance(table, Features) and isinstance(given, Mapping)
        for spec in table.specs
        if given[spec.name] is value
    ]
    return REQUIRED if REQUIRED in declared else max(declared, default="")


def _as_column(result: Value, executor: Executor) -> Column:
    if isinstance(result, Unjoined):
        result = executor.join(result.table, result.parts)
    return cast(Column, as_columns(result))


def _as_grid(lists: Column) -> Column:
    """Lists as a dense column, if they are all of one length."""
    message = (
        f"{lists.owner} gives lists of unequal length, which Keras's layers cannot take. "
        'Encode them with output_mode="multi_hot" or "count", or give the layer a mask, '
        "to have them padded with id 0."
    )
    grid, ops = dense_if_even(lists), ops_for(lists.values)
    if len(grid.splits) > 1 or (grid.splits and ops is NUMPY):
        raise ValueError(message)
    if not grid.splits:
        return grid
    lengths = lists.splits[0][1:] - lists.splits[0][:-1]
    is_short = lengths != ops.longest(lengths)
    values = ops.raise_if(is_short, lengths, message + " One has {} items.", then=lists.values)
    return fit_to_length(lists.with_values(values), None)


def _at_least_one_step(ids: Column) -> Column:
    """Pads rows that are all empty, as they would be beside others. No recurrent layer takes 0."""
    ops = ops_for(ids.values)
    rows, width = ops.shape(ids.values)
    if isinstance(width, int) and width:
        return ids
    padding = ops.zeros_like(ops.range(rows), ops.dtype(ids.values))[:, None]
    return ids.with_values(ops.concat([ids.values, padding], 1)[:, : ops.maximum(width, 1)])


def _has_mask(layer: keras.Operation) -> bool:
    mask = getattr(layer, "mask_token", getattr(layer, "mask_value", None))
    return mask is not None and getattr(layer, "output_mode", None) == "int"


def _checked(spec: FeatureSpec, column: Column) -> Column:
    values = column.values
    if spec.dtype == "float32" and isinstance(values, tf.Tensor) and values.dtype == tf.float64:
        column = column.with_values(tf.cast(values, tf.float32))
    # An input of single values may still take lists, for a layer that reduces them.
    return check_shape(spec, column if spec.is_single else as_fixed_vectors(spec, column))


def _parts_like(structure: Nest, data: Any) -> list[object]:
    """The parts of `data` at the leaves of `structure`, in the order in which Keras flattens."""
    if isinstance(structure, Placeholder):
        return [data]
    if isinstance(structure, dict):
        keys = structure if isinstance(structure, OrderedDict) else sorted(structure)
        pairs = [(structure[key], data[key]) for key in keys]
    elif isinstance(data, list | tuple):
        pairs = list(zip(cast("Sequence[Nest]", structure), data, strict=True))
    else:
        raise TypeError
    return [part for pair in pairs for part in _parts_like(*pair)]
