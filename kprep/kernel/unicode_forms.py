"""Unicode's case folding and its NFKC form, as arithmetic on code points."""

import functools
import unicodedata
from dataclasses import dataclass

import numpy as np

from kprep.kernel.characters import Characters, PointTable, Replacements

# No later character has a case or a decomposition.
_LAST_MAPPED = 0x2FA1D
_POINTS, _MARK_CLASSES = 0x110000, 256
# A composed character holds at most three marks.
_MOST_MARKS = 3
_FIRST_SYLLABLE, _SYLLABLES = 0xAC00, 11_172


@functools.cache
def replacements(folds_case: bool, decomposes: bool) -> Replacements:
    """What each character becomes in folded case, in the NFKD form, or in both."""

    def changed(text: str) -> str:
        # Twice, as each step can undo the other: the sign for megahertz decomposes to capitals.
        for _ in range(2):
            text = text.casefold() if folds_case else text
            text = unicodedata.normalize("NFKD", text) if decomposes else text
        return text

    texts = ((point, changed(chr(point))) for point in range(_LAST_MAPPED + 1))
    return Replacements({point: text for point, text in texts if text != chr(point)})


@dataclass(frozen=True)
class Compositions:
    """Attributes:
    classes: The combining class of each mark. Any other character has 0.
    pairs: By the key of two characters, the one that they make, or else 0.
    points: All that pairs make.
    """

    classes: PointTable
    pairs: PointTable
    points: np.ndarray


@functools.cache
def compositions() -> Compositions:
    classes, pairs = {}, {}
    for point in range(_LAST_MAPPED + 1):
        character = chr(point)
        if rank := unicodedata.combining(character):
            classes[point] = rank
        parts = _pair_in(character)
        # Some pairs are excluded from composition.
        if len(parts) == 2 and unicodedata.normalize("NFC", parts) == character:
            pairs[ord(parts[0]) * _POINTS + ord(parts[1])] = point
    points = np.array(list(pairs.values()), np.int64)
    return Compositions(PointTable(classes, 0), PointTable(pairs, 0), points)


def _pair_in(character: str) -> str:
    if 0 <= ord(character) - _FIRST_SYLLABLE < _SYLLABLES:
        # Korean syllables are not listed.
        letters = unicodedata.normalize("NFD", character)
        return unicodedata.normalize("NFC", letters[:-1]) + letters[-1]
    listed = unicodedata.decomposition(character)
    return "" if "<" in listed else "".join(chr(int(part, 16)) for part in listed.split())


def composed(text: Characters) -> Characters:
    """Decomposed characters, with their marks in order and joined to them where Unicode can."""
    ops, table = text.ops, compositions()
    classes = table.classes[text.points]
    runs = ops.cumsum(ops.cast((classes == 0) | text.is_first, np.int64))
    order = ops.argsort(runs * _MARK_CLASSES + classes)
    text = Characters(ops.gather(text.points, order), text.splits, ops.gather(text.origins, order))
    for _ in range(_MOST_MARKS):
        text = _joined_once(text, table)
    return text


def _joined_once(text: Characters, table: Compositions) -> Characters:
    """Joins to each base character the first one after it that can be."""
    ops, zero = text.ops, np.zeros(1, np.int64)
    classes, is_first = table.classes[text.points], text.is_first
    is_base = (classes == 0) | is_first
    # The place of the last base before each character.
    bases = ops.concat([zero, ops.select(text.places, is_base)], 0)
    base = ops.gather(bases, ops.concat([zero, ops.cumsum(ops.cast(is_base, np.int64))], 0)[:-1])
    class_before = ops.concat([zero, classes], 0)[:-1]
    is_free = ~is_first & ((base == text.places - 1) | (class_before < classes))
    made = table.pairs[ops.gather(text.points, base) * _POINTS + text.points]
    can_join = is_free & (made > 0)
    earlier = text.count_before(can_join)
    joins = can_join & (earlier == ops.gather(earlier + ops.cast(can_join, np.int64), base))
    made = ops.segment_sum(ops.where(joins, made, np.int64(0)), base, ops.shape(base)[0])
    return text.with_points(ops.where(made > 0, made, text.points)).only(~joins)
