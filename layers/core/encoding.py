"""The base of the layers that turn values into ids, and ids into vectors."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kprep.columns import Array, Column, Shape
from kprep.kernel.arguments import check_choice, check_sparse
from kprep.kernel.encode import Encoding, Ids
from kprep.kernel.ids import DROPPED, REDUCING_MODES, drop_where
from kprep.kernel.layout import encoded_shape
from kprep.kernel.ops import numpy_dtype, ops_for
from kprep.layers.core.base import Config
from kprep.layers.core.numbers import values_for_rule
from kprep.layers.core.rules import RuleLayer
from kprep.layers.core.tensors import BACKEND, ExactTensor, Symbolic

_MODE_ALIASES = {"binary": "multi_hot", "tf-idf": "tf_idf"}


class EncodingLayer(RuleLayer):
    """A layer that gives ids. It declares `reads`, `num_ids` and a `rule`.

    The rule gives each value an id below `num_ids`, or -1 for none. A missing value gets -1, and
    in a list it is dropped.

    Args:
        output_mode: "int" for the ids, or "one_hot", "multi_hot" or "count" to encode them.
        sparse: Whether to give the backend's sparse tensor. Not for "int" mode.

    Attributes:
        output_modes: Those that it offers.
    """

    output_modes: tuple[str, ...] = ("int", "one_hot", "multi_hot", "count")
    # For "tf_idf": each column's factor, in the engine of its argument.
    column_weights: Callable[[Array], Array] | None = None

    def __init__(self, output_mode: str = "int", sparse: bool = False, **kwargs: Any) -> None:
        output_mode = _MODE_ALIASES.get(str(output_mode), output_mode)
        super().__init__(**kwargs)
        check_choice(self.owner, "output_mode", output_mode, self.output_modes)
        check_sparse(self.owner, sparse, output_mode)
        self.output_mode = output_mode
        self.sparse = bool(sparse)
        self.supports_jit = BACKEND.compiles_sparse or not self.sparse

    @property
    def num_ids(self) -> int:
        """The number of ids there are."""
        raise NotImplementedError(f"{self.owner} needs num_ids.")

    @property
    def knows_width(self) -> bool:
        """Whether it can tell `num_ids` yet. Until then, its symbolic output has an open width."""
        return True

    def rule_on_columns(self, *columns: Column) -> Column:
        column = columns[0]
        ops = ops_for(column.values)
        values = values_for_rule(self.reads, columns)
        ids = self.rule(ops, *values, **self.learned_for(column.values))
        ids = ops.cast(ids, np.int64)
        for x in columns:
            ids = drop_where(x.missing, ids)
        outside = (ids < DROPPED) | (ids >= self.num_ids)
        message = f"The rule of {column.owner} gave id {{}}, outside [0, {self.num_ids}). Mend it."
        ids = ops.raise_if(outside, ids, message, then=ids)
        return column.with_values(drop_where(outside, ids), column.missing)

    def ids_shape(self, shapes: Sequence[Shape]) -> Shape:
        """The shape of the rule's result, for inputs of these shapes."""
        return shapes[0]

    def as_output(self, result: Column) -> Column | Ids:
        mode, dtype = self.output_mode, numpy_dtype(self.output_dtype)
        depth = self.largest_output() + 1 if mode == "int" else self.num_ids
        return Ids(result, Encoding(mode, depth, dtype, self.sparse, self.column_weights))

    def largest_output(self) -> int:
        return self.num_ids - 1 if self.output_mode == "int" else 0

    @property
    def vector_is_row(self) -> bool:
        reads = self.reads
        return self.output_mode in REDUCING_MODES and not (reads.one_a_row or reads.several)

    @property
    def output_dtype(self) -> str:
        dtype = self.dtype
        if self.output_mode != "int":
            return BACKEND.held_dtype(dtype)
        return "int64" if "float" in dtype else dtype

    def output_shape_for(self, shapes: Sequence[Shape]) -> Shape:
        depth = self.num_ids if self.output_mode != "int" and self.knows_width else None
        return encoded_shape(self.ids_shape(shapes), self.output_mode, depth)

    def output_spec_for(self, inputs: list[Symbolic]) -> Symbolic:
        shape = self.output_shape_for([x.shape for x in inputs])
        sparse = self.sparse or (self.output_mode == "int" and any(x.sparse for x in inputs))
        inner = shape[1:] if self.output_mode == "int" else shape[1:-1]
        ragged = not sparse and None in inner and any(x.ragged for x in inputs)
        dtype = BACKEND.held_dtype(self.output_dtype)
        return ExactTensor(shape, dtype=dtype, sparse=sparse, ragged=ragged)

    def shared_config(self) -> Config:
        return {**super().shared_config(), "output_mode": self.output_mode, "sparse": self.sparse}
