"""How far lists of ids are padded on their way into the core."""

import functools
from collections.abc import Sequence

import keras
import numpy as np
import pyarrow.compute as pc

from kprep.columns import Column, Shape
from kprep.columns.column import CodedStrings
from kprep.layers.embedding.table import Table
from kprep.model.recording import LayerCall, record, values_in

# The most bytes need not make the most words, so several long texts are tried.
_LONGEST_ROWS = 8
_LOPSIDED = 4
_layers = keras.layers
_STEP_BY_STEP = (_layers.Embedding, _layers.Dense, _layers.Activation, _layers.Dropout)
_RECURRENT = (_layers.LSTM, _layers.GRU, _layers.SimpleRNN, _layers.Bidirectional)


class CoreShapes:
    """What the shapes and layers of a model's core ask of its batches."""

    def __init__(self, core: keras.Model) -> None:
        self._core = core
        self.outputs: list[Shape] = [tuple(x.shape) for x in core.outputs]
        self.takes_any_length = any(None in x.shape[1:] for x in core.inputs)
        self.gives_each_step = any(None in shape[1:] for shape in self.outputs)

    @functools.cached_property
    def ignores_padding(self) -> bool:
        """Whether more zeros at the end of its lists are known to change no output."""
        if not self.takes_any_length or self.gives_each_step:
            return False
        graph = record(self._core.input, self._core.output)
        steps = [step for step in graph.steps if not _reads_grids(step)]
        read = {value for step in steps for value in step.reads}
        ids = {value for value in values_in(graph.inputs) if None in value.shape[1:]} & read
        if not all(len(value.shape) == 2 and "int" in value.dtype for value in ids):
            return False
        # For each value that holds padding, whether a mask marks it.
        padded = dict.fromkeys(ids, False)
        for step in steps:
            if padded.keys().isdisjoint(step.reads):
                continue
            if len(step.reads) > 1 or not _keeps_padding_apart(step, padded[step.reads[0]]):
                return False
            is_masked = getattr(step.operation, "mask_zero", padded[step.reads[0]])
            padded |= {value: is_masked for value in step.writes if None in value.shape[1:]}
        return True


def _reads_grids(step: LayerCall) -> bool:
    """Whether it is a table that the host has laid lists out for, where 0 is no id."""
    return isinstance(step.operation, Table) and bool(step.kwargs.get("is_grid"))


def _keeps_padding_apart(step: LayerCall, is_masked: bool) -> bool:
    layer, kind = step.operation, type(step.operation)
    if getattr(layer, "activity_regularizer", None) is not None:
        return False
    if kind in _STEP_BY_STEP:
        # On a matrix, an activation such as softmax would run along the steps.
        return len(step.writes[0].shape) == 3
    if kind is _layers.GlobalAveragePooling1D:
        return is_masked and layer.data_format == "channels_last"
    return is_masked and kind in _RECURRENT and not getattr(layer, "go_backwards", False)


def longest_rows(columns: Sequence[Column]) -> tuple[np.ndarray, bool]:
    """The rows with the longest raw lists and texts, and whether they dwarf the usual row."""
    sizes = [size for size in map(_row_sizes, columns) if size is not None]
    if not sizes:
        return np.zeros(0, np.int64), False
    ranked = [np.argsort(-size)[:_LONGEST_ROWS] for size in sizes]
    is_lopsided = any(size.max() > _LOPSIDED * size.mean() for size in sizes)
    return np.stack(ranked, axis=1).ravel(), is_lopsided


def _row_sizes(column: Column) -> np.ndarray | None:
    """Items for lists, and bytes for texts."""
    if column.splits:
        return np.diff(functools.reduce(lambda outer, inner: inner[outer], column.splits))
    if not (column.is_dense and column.is_strings):
        return None
    strings = column.values
    if isinstance(strings, CodedStrings):
        sizes = pc.binary_length(strings.distinct).fill_null(0).to_numpy()[strings.codes]
    else:
        sizes = np.fromiter(map(len, strings.flat), np.int64).reshape(strings.shape)
    return np.asarray(sizes.reshape(len(sizes), -1).max(axis=1, initial=0))


def padded_to(column: Column, length: int) -> Column:
    """A dense column with zeros at the end of each row, up to `length`."""
    values = column.values
    if length <= values.shape[1]:
        return column
    grid = np.zeros((len(values), length, *values.shape[2:]), values.dtype)
    grid[:, : values.shape[1]] = values
    return column.with_values(grid)
