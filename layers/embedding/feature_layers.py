"""The two halves of an embedded feature: the layer that makes its grid, and its table."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any, cast

import keras
import numpy as np

from kprep.columns import Column, Shape
from kprep.kernel import bags
from kprep.kernel.ops import ops_for
from kprep.layers.core.base import register
from kprep.layers.core.encoding import EncodingLayer
from kprep.layers.core.tensors import Symbolic
from kprep.layers.embedding.inputs import BagIds, undropped
from kprep.layers.embedding.options import EmbeddingOptions
from kprep.layers.embedding.table import Table
from kprep.plan import Value
from kprep.shims import Tensor

# Several hashes are drawn from one of this many bins, in which two values almost never meet.
_WIDE_BINS = 2**62


class FeatureIds(BagIds):
    """The grid of a feature's ids.

    Args:
        source: The layer that gives the ids. With several hashes, this one runs in its place.
        rows: The number of rows in the table.
        is_set: Whether an id that repeats in a list counts once.
    """

    def __init__(
        self,
        source: keras.Layer,
        rows: int,
        options: EmbeddingOptions,
        rounds: bool,
        is_set: bool,
        label: str,
    ) -> None:
        mask = getattr(source, "mask_token", getattr(source, "mask_value", None))
        is_hashed = options.hashes > 1
        super().__init__(_WIDE_BINS if is_hashed else rows, rounds, mask is not None, label)
        self._rows, self._options, self._is_set = rows, options, is_set
        self._hasher: EncodingLayer | None = None
        if is_hashed:
            wide = {**source.get_config(), "num_bins": _WIDE_BINS, "dtype": "int64"}
            self._hasher = type(source).from_config(wide)
            self.reads, self.built = source.reads, True

    def split_inputs(self, inputs: Value) -> list[Value]:
        hasher = self._hasher
        return super().split_inputs(inputs) if hasher is None else hasher.split_inputs(inputs)

    def rule_on_columns(self, *columns: Column) -> Column:
        hasher, options = self._hasher, self._options
        column = columns[0]
        if hasher is not None:
            column = cast(Column, undropped(hasher.as_output(hasher.rule_on_columns(*columns))))
        ids = self.checked_ids(column)
        if options.history:
            grid = bags.history_grid(ids, options.history)
        else:
            grid = bags.id_grid(bags.each_once(ids) if self._is_set else ids, self.rounds)
        ops = ops_for(grid)
        if hasher is not None:
            grid = bags.several_hashes(grid, options.hashes, self._rows)
        if options.history:
            # An empty history's first step is unmasked, with no id. A mean over no steps is NaN.
            is_first = (np.arange(options.history) == 0).reshape(-1, *[1] * (hasher is not None))
            grid = ops.where((grid == 0) & is_first, np.int64(-1), grid)
        return Column(ops.cast(grid, np.int32), column.owner)

    def output_shape_for(self, shapes: Sequence[Shape]) -> Shape:
        hasher, options = self._hasher, self._options
        given = shapes[0] if hasher is None else hasher.ids_shape(shapes)
        shape = (
            (given[0], options.history) if options.history else super().output_shape_for([given])
        )
        return shape if hasher is None else (*shape, options.hashes)

    def largest_output(self) -> int:
        return self._rows

    def probe_values(self) -> tuple[Sequence[object], Sequence[object]]:
        return ((), ()) if self._hasher is None else self._hasher.probe_values()


@register
class FeatureTable(Table):
    """A table of a `FeatureSpace`, which gives it its size once that is known.

    It has a config of its own only in the core of a model that was split.
    """

    compute_dtype = "int32"

    def __init__(self, hashes: int, input_dim: int = 0, output_dim: int = 0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.hashes = hashes
        self.embeddings_initializer = keras.initializers.RandomUniform()
        if input_dim:
            self.resize(input_dim, output_dim)

    def resize(self, rows: int, dim: int) -> None:
        """Makes it start anew, unless it is of this size already."""
        if not self.built or (rows, dim) != (self.input_dim, self.output_dim):
            if self.built:
                del self.embeddings
            self.make_rows(rows, dim, initializer=self.embeddings_initializer)

    def combined(
        self, xp: ModuleType, rows: Tensor, ids: Tensor, weights: Tensor, combiner: str | None
    ) -> Tensor:
        if self.hashes > 1:
            rows, ids = xp.sum(rows, axis=-2), ids[..., 0]
        return super().combined(xp, rows, ids, weights, combiner)

    def shape_for(self, ids_shape: Shape, combiner: str | None) -> Shape:
        return super().shape_for(ids_shape[:-1] if self.hashes > 1 else ids_shape, combiner)

    def call(self, inputs: Tensor, *, combiner: str | None, is_grid: bool = True) -> Tensor:
        """Pools a grid. With no `combiner` it gives a vector for each step of a history."""
        return self.vectors(inputs - 1, None, combiner)

    def compute_output_spec(
        self, inputs: Symbolic, *, combiner: str | None, is_grid: bool = True
    ) -> Symbolic:
        return keras.KerasTensor(self.shape_for(inputs.shape, combiner), self.output_dtype)
