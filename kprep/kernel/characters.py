"""Strings as the code points of their characters, on which any engine can do arithmetic."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from kprep.columns import Array, CodedStrings, Column, Shape
from kprep.columns.features import take_rows
from kprep.columns.numbers import splits_of
from kprep.kernel.layout import splits_from
from kprep.kernel.ops import Ops, ops_for

SPACE = ord(" ")
# Unicode's White_Space characters, in ranges.
_SPACES = (
    *((0x09, 0x0D), (0x20, 0x20), (0x85, 0x85), (0xA0, 0xA0), (0x1680, 0x1680)),
    *((0x2000, 0x200A), (0x2028, 0x2029), (0x202F, 0x202F), (0x205F, 0x205F), (0x3000, 0x3000)),
)


class PointTable:
    """Integers by integer key, in arrays that any engine can search."""

    def __init__(self, entries: Mapping[int, int], default: int) -> None:
        keys = sorted(entries)
        # The first entry is for keys below all others.
        self._keys = np.array([-1, *keys], np.int64)
        self._values = np.array([default, *(entries[key] for key in keys)], np.int64)

    def __getitem__(self, keys: Array) -> Array:
        ops = ops_for(keys)
        nearest = ops.search(self._keys[1:], keys)
        is_found = ops.gather(self._keys, nearest) == keys
        return ops.where(is_found, ops.gather(self._values, nearest), self._values[0])


class Replacements:
    """Characters that each give way to some others."""

    def __init__(self, texts: Mapping[int, str]) -> None:
        self.numbers = PointTable({point: n for n, point in enumerate(texts, 1)}, 0)
        # Number 0 is for a character that stays.
        self.lengths = np.array([1, *map(len, texts.values())], np.int64)
        self.starts = splits_of(self.lengths)
        self.points = np.array([0, *map(ord, "".join(texts.values()))], np.int64)


@dataclass(frozen=True)
class Characters:
    """The characters of some strings, end to end.

    Attributes:
        points: Each one's code point, as int64.
        splits: Where each string starts, and the last one ends.
        origins: For each, the place among the first characters of the one that it came from.
    """

    points: Array
    splits: Array
    origins: Array

    @classmethod
    def of(cls, strings: Array) -> Self:
        """Those of strings of any shape, in row-major order."""
        points, splits = ops_for(strings).code_points(strings)
        ops = ops_for(points)
        return cls(points, splits, ops.range(ops.shape(points)[0]))

    @property
    def ops(self) -> Ops:
        return ops_for(self.points)

    @property
    def lengths(self) -> Array:
        return self.splits[1:] - self.splits[:-1]

    @cached_property
    def places(self) -> Array:
        return self.ops.range(self.ops.shape(self.points)[0])

    @cached_property
    def rows(self) -> Array:
        """The string that each character is in."""
        return self.ops.row_ids(self.splits, self.ops.shape(self.points)[0])

    def of_row(self, by_row: Array) -> Array:
        """For each character, the value of its string."""
        return self.ops.gather(by_row, self.rows)

    def at(self, places: Array, is_inside: Array) -> Array:
        """The code points at `places`, or -1 where those are not inside a string."""
        return self.ops.gather(self._padded, self.ops.where(is_inside, places + 1, np.int64(0)))

    @cached_property
    def _padded(self) -> Array:
        return self.ops.concat([np.full(1, -1, np.int64), self.points], 0)

    @cached_property
    def is_first(self) -> Array:
        """Marks the first character of each string."""
        return self.places == self.of_row(self.splits)

    def count(self, marks: Array) -> Array:
        """For each string, the number of its characters that are marked."""
        totals = self.ops.gather(self._running(marks), self.splits)
        return totals[1:] - totals[:-1]

    def count_before(self, marks: Array) -> Array:
        """For each character, the number of marked ones before it in its string."""
        running = self._running(marks)
        return running[:-1] - self.of_row(self.ops.gather(running, self.splits))

    def total(self, values: Array) -> Array:
        """For each string, the sum of its characters' values."""
        return self.ops.segment_sum(values, self.rows, self.ops.shape(self.splits)[0] - 1)

    def _running(self, marks: Array) -> Array:
        return splits_from(self.ops.cast(marks, np.int64))

    def with_points(self, points: Array) -> Self:
        return type(self)(points, self.splits, self.origins)

    def only(self, is_kept: Array) -> Self:
        ops = self.ops
        splits = ops.gather(self._running(is_kept), self.splits)
        points, origins = (ops.select(x, is_kept) for x in (self.points, self.origins))
        return type(self)(points, splits, origins)

    def trimmed(self) -> Self:
        """Without the spaces at both ends of each string."""
        if self.ops.is_eager():
            has_any = self.lengths > 0
            ends = [self.at(places, has_any) for places in (self.splits[:-1], self.splits[1:] - 1)]
            if self.ops.if_any(is_space(self.ops.concat(ends, 0))) is None:
                return self
        is_solid = ~is_space(self.points)
        before = self.count_before(is_solid)
        return self.only(is_solid | (before > 0) & (before < self.of_row(self.count(is_solid))))

    def replaced(self, table: Replacements) -> Self:
        ops, numbers = self.ops, table.numbers[self.points]
        starts = splits_from(ops.gather(table.lengths, numbers))
        sources = ops.row_ids(starts, starts[-1])
        numbers = ops.gather(numbers, sources)
        offsets = ops.range(starts[-1]) - ops.gather(starts, sources)
        new = ops.gather(table.points, ops.gather(table.starts, numbers) + offsets)
        points = ops.where(numbers == 0, ops.gather(self.points, sources), new)
        splits, origins = ops.gather(starts, self.splits), ops.gather(self.origins, sources)
        return type(self)(points, splits, origins)

    def spelled(self, source: Array, added: np.ndarray) -> Array:
        """A vector of the strings.

        Args:
            source: The strings that the first characters were those of.
            added: The code points that may have taken the place of others since.
        """
        return self.ops.spell(self.points, self.splits, source, self.origins, added)


def is_among(points: Array, characters: Iterable[str]) -> Array:
    first, *others = (points == ord(character) for character in characters)
    for marks in others:
        first = first | marks
    return first


def is_space(points: Array) -> Array:
    # Inside a range, an odd number of these are at or below a point.
    edges = np.array([edge for low, high in _SPACES for edge in (low, high + 1)], np.int64)
    return ops_for(points).search(edges, points) % 2 == 1


def is_digit(points: Array) -> Array:
    return (points >= ord("0")) & (points <= ord("9"))


def one_a_row(shape: Shape, owner: str, is_dense: bool = True) -> Shape:
    """The shape of one string a row without its last axis of size 1, or `()` for a lone string."""
    if not is_dense or shape[1:] not in ((), (1,)):
        raise ValueError(
            f"{owner} got shape {shape}, but takes one string a row. Pass shape (rows,) or "
            "(rows, 1)."
        )
    return shape[:1]


def once_for_each_string(texts: Column, rule: Callable[[Array], Column]) -> Column:
    """Applies `rule`, which gives a row for each string of a vector, to flat `texts`.

    Strings that are known to repeat are worked on once.
    """
    values = texts.values
    if not isinstance(values, CodedStrings):
        return rule(ops_for(values).flatten_strings(values))
    # A dictionary may hold strings that no row does, and that the rule would refuse.
    values = values.reshape(-1).in_use()
    distinct = CodedStrings(values.distinct, np.arange(len(values.distinct)))
    return take_rows(rule(distinct), values.codes.astype(np.int64))
