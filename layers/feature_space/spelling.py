"""What the strings of a sampled column look like."""

from dataclasses import dataclass
from typing import Self

import pyarrow as pa
import pyarrow.compute as pc

from kprep.layers.feature_space.choice import TEXT_WORDS
from kprep.layers.feature_space.sampled_columns import SampledColumn

_FIRST_STRINGS = 1000
_SHORT_BYTES = 8


@dataclass(frozen=True)
class Spelling:
    """The look of a column's distinct strings.

    Attributes:
        is_long: Whether they have room for n-grams that many share.
        is_prose: Whether they are words, and not codes.
        is_text: Whether they are sentences, mostly unlike each other.
    """

    is_long: bool
    is_prose: bool
    is_text: bool

    @classmethod
    def of(cls, column: SampledColumn) -> Self:
        some = column.distinct.drop_null()[:_FIRST_STRINGS]
        words = 1 + pc.mean(pc.count_substring(some, " ")).as_py()
        is_ascii = pc.all(pc.string_is_ascii(some.view(pa.large_string()))).as_py()
        return cls(
            is_long=pc.mean(pc.binary_length(some)).as_py() > _SHORT_BYTES,
            is_prose=words > 1.2 or not is_ascii,
            is_text=words >= TEXT_WORDS and 2 * column.num_distinct > column.present_counts.sum(),
        )


def separator_in(column: SampledColumn) -> str | None:
    """What separates the items, if the strings are lists of a few that recur."""
    strings = column.distinct.drop_null()
    for separator in "|;,":
        if pc.mean(pc.match_substring(strings, separator)).as_py() > 0.25:
            items = pc.split_pattern(strings, separator).flatten().view(pa.large_string())
            distinct = len(pc.unique(pc.ascii_trim_whitespace(items)))
            if distinct * (1 if separator == "|" else 3) < len(items):
                return separator
    return None
