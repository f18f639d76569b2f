"""The base of the layers that rewrite or parse strings."""

from collections.abc import Sequence
from typing import Any

from kprep.columns import Array, Column, Shape
from kprep.kernel.characters import once_for_each_string
from kprep.kernel.ops import from_engine, ops_for
from kprep.layers.core.numbers import sparse_refusal
from kprep.layers.core.rules import RuleLayer
from kprep.layers.core.tensors import ExactTensor, Symbolic
from kprep.plan import Reads


class StringLayer(RuleLayer):
    """A layer that gives a value for each string. It declares `rule_on_strings`."""

    reads = Reads("strings")

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.supports_jit = False

    def rule_on_strings(self, strings: Array, owner: str) -> Column:
        """A row for each of a vector of strings, in which a missing one is empty."""
        raise NotImplementedError

    def rule_on_columns(self, *columns: Column) -> Column:
        (texts,) = columns
        if texts.is_sparse:
            raise sparse_refusal(texts.owner)
        flat = once_for_each_string(texts, lambda x: self.rule_on_strings(x, texts.owner))
        ops = ops_for(texts.values)
        shape = ops.shape(texts.values)
        missing = texts.missing if flat.missing is None else ops.reshape(flat.missing, shape)
        return texts.with_values(ops.reshape(flat.values, shape), missing)

    def as_output(self, result: Column) -> Column:
        return from_engine(result)

    @property
    def output_dtype(self) -> str:
        return "string"

    def output_shape_for(self, shapes: Sequence[Shape]) -> Shape:
        return shapes[0]

    def output_spec_for(self, inputs: list[Symbolic]) -> Symbolic:
        return ExactTensor(inputs[0].shape, self.output_dtype, ragged=inputs[0].ragged)
