"""`StringSplitting`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kprep.columns import Array, Column, Shape
from kprep.kernel.characters import Characters, once_for_each_string, one_a_row
from kprep.kernel.layout import splits_from, without_missing
from kprep.layers.core.base import Example, register
from kprep.layers.core.strings import StringLayer
from kprep.layers.core.tensors import ExactTensor, Symbolic
from kprep.plan import Reads


@register
class StringSplitting(StringLayer):
    """Splits a list that is written as one string, such as "Comedy|Drama", into its items.

    Items lose the spaces at their ends, and empty ones are dropped. A missing string is an empty
    list. Bytes that are not UTF-8 become U+FFFD.

    Args:
        separator: One character. So "," serves for ", ", and ":" for "::".

    >>> lookup = kprep.StringLookup(vocabulary=["Comedy", "Drama"], output_mode="multi_hot")
    >>> layer = kprep.Pipeline([kprep.StringSplitting("|"), lookup])
    >>> keras.ops.convert_to_numpy(layer(["Comedy | Drama", None])).tolist()
    [[0.0, 1.0, 1.0], [0.0, 0.0, 0.0]]
    """

    encoding_name = "split"
    reads = Reads("strings", one_a_row=True)

    def __init__(self, separator: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if not isinstance(separator, str) or len(separator) != 1:
            raise ValueError(
                f"{self.owner} got separator={separator!r}. Pass one character: spaces around "
                "items are dropped, and so are empty items."
            )
        self.separator = separator

    def rule_on_columns(self, *columns: Column) -> Column:
        (texts,) = columns
        has_rows = one_a_row(texts.shape, texts.owner, texts.is_dense)
        lists = once_for_each_string(texts, lambda x: self.rule_on_strings(x, texts.owner))
        return Column(
            lists.values, texts.owner, None, lists.splits * len(has_rows), from_lists=True
        )

    def rule_on_strings(self, strings: Array, owner: str) -> Column:
        text = Characters.of(strings)
        ops, is_separator = text.ops, text.points == ord(self.separator)
        splits = splits_from(text.count(is_separator) + 1)
        item_of = text.of_row(splits) + text.count_before(is_separator)
        lengths = ops.segment_sum(ops.cast(~is_separator, np.int64), item_of, splits[-1])
        kept = text.only(~is_separator)
        items = Characters(kept.points, splits_from(lengths), kept.origins).trimmed()
        spelled = items.spelled(strings, np.zeros(0, np.int64))
        return without_missing(Column(spelled, owner, items.lengths == 0, (splits,)))

    def output_shape_for(self, shapes: Sequence[Shape]) -> Shape:
        return (*one_a_row(shapes[0], self.owner), None)

    def output_spec_for(self, inputs: list[Symbolic]) -> Symbolic:
        return ExactTensor(self.output_shape_for([inputs[0].shape]), "string", ragged=True)

    def probe_values(self) -> tuple[Sequence[str], Sequence[str]]:
        return [x.replace("|", self.separator) for x in ("a|b", "| é |", "x||y z|北", "a")], ()

    @classmethod
    def examples(cls) -> Sequence[Example]:
        return [Example(cls("|"), ["Comedy|Drama", "", None, " Sci Fi || 北京 |"])]
