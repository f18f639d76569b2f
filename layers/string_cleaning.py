"""`StringCleaning`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kprep.columns import Array, Column
from kprep.kernel.characters import SPACE, Characters, is_space
from kprep.kernel.unicode_forms import composed, compositions, replacements
from kprep.layers.core.base import Example, register
from kprep.layers.core.strings import StringLayer


@register
class StringCleaning(StringLayer):
    """Makes strings equal that differ only in case, in spaces or in their Unicode form.

    It goes ahead of a lookup or a hash. Bytes that are not UTF-8 become U+FFFD.

    Args:
        case: Whether to fold case, as `str.casefold` does.
        spaces: Whether to drop white space at both ends, and make each run of it one space.
        unicode: Whether to give the NFKC form, in which an accent is one with its letter, and
            wide letters and ligatures are plain ones.

    >>> lookup = kprep.StringLookup(vocabulary=["new york"])
    >>> layer = kprep.Pipeline([kprep.StringCleaning(), lookup])
    >>> keras.ops.convert_to_numpy(layer([" New  York", "NEW YORK ", "York"])).tolist()
    [1, 1, 0]
    """

    encoding_name = "cleaned"

    def __init__(
        self, case: bool = True, spaces: bool = True, unicode: bool = True, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.case, self.spaces, self.unicode = bool(case), bool(spaces), bool(unicode)

    def rule_on_strings(self, strings: Array, owner: str) -> Column:
        table = replacements(self.case, self.unicode)
        text, added = Characters.of(strings).replaced(table), [np.array([SPACE]), table.points]
        if self.unicode:
            text, added = composed(text), [*added, compositions().points]
        if self.spaces:
            text = _with_single_spaces(text.trimmed())
        return Column(text.spelled(strings, np.concatenate(added)), owner)

    def probe_values(self) -> tuple[Sequence[str], Sequence[str]]:
        return [
            " New \t York ",
            "Straße",
            "e\u0301 É ﬁ ㎒",
            "\u1112\u1161\u11ab",
            "a\u0307\u0323",
        ], ()

    @classmethod
    def examples(cls) -> Sequence[Example]:
        texts = [" New\u00a0 York ", "CAFE\u0301", "", None, "ﬁ 한국"]
        return [Example(cls(), texts), Example(cls(False, unicode=False), texts)]


def _with_single_spaces(text: Characters) -> Characters:
    """For trimmed strings, so that no run of spaces reaches into the next."""
    spaces = is_space(text.points)
    follows_space = is_space(text.at(text.places - 1, text.places > 0))
    plain = text.with_points(text.ops.where(spaces, np.int64(SPACE), text.points))
    return plain.only(~(spaces & follows_space))
