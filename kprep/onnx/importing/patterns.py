"""RE2 patterns, matched as the Tokenizer operator defines: the longest match wins.

TensorFlow's RE2 takes the first match that a backtracker would find, and has no switch for that.
For most token patterns the two are provably the same. The others are matched here.
"""

import functools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeAlias

import pyarrow as pa
import pyarrow.compute as pc

_LEXEME = re.compile(
    r"""
      (?P<quoted>\\Q.*?(?:\\E|\Z))
    | (?P<edge>[$^]|\\[AbBz])
    | (?P<flags>\(\?[imsU-]*[:)])
    | (?P<open>\((?:\?P?<[^>]*>)?)
    | (?P<repeat>(?:[*+?]|\{(?:0|[1-9][0-9]{0,7})(?:,(?:0|[1-9][0-9]{0,7})?)?\})\??)
    | \[\^?\]?(?:\[:\^?[a-z]+:\]|\\.|[^\]])*\]
    | \\[pPx]\{[^}]*\} | \\[pP]. | \\x.. | \\[0-7]{1,3} | \\. | .
    """,
    re.VERBOSE | re.DOTALL,
)
_WORD = re.compile(r"\w", re.ASCII)
_DEEPEST = 50


@dataclass(frozen=True)
class _Character:
    source: str


@dataclass(frozen=True)
class _Edge:
    source: str


@dataclass(frozen=True)
class _Repeat:
    part: "_Part"
    least: int
    most: float
    is_greedy: bool


@dataclass(frozen=True)
class _Group:
    branches: list[list["_Part"]]


_Part: TypeAlias = _Character | _Edge | _Repeat | _Group


class Pattern:
    """A parsed pattern.

    Attributes:
        first_is_longest: It is a row of single characters, each repeated greedily or not at
            all. Of two ways to match such a row, taking the further position after each part
            is a third way, so the greedy one ends last.
        may_be_empty: It can match no characters.
    """

    def __init__(self, source: str) -> None:
        self.source = source
        try:
            pc.match_substring_regex(pa.array([""]), source)
        except pa.ArrowInvalid as error:
            raise ValueError(f"{source!r} is not valid in RE2 ({error}). Rewrite it.") from None
        self._root = _parse(_LEXEME.finditer(source), frozenset(), 0)
        self.first_is_longest = _is_greedy_row(self._root)
        self.may_be_empty = _may_be_empty(self._root)

    def matches(self, text: str, least: int) -> Iterator[str]:
        """The matches of at least `least` characters."""
        start = 0
        while start < len(text):
            end = max(_ends(self._root, {start}, text), default=start)
            if end - start >= least:
                yield text[start:end]
                start = end
            else:
                start += 1

    def gaps(self, text: str) -> Iterator[str]:
        """What lies between the matches. As in onnxruntime, an empty match takes a character."""
        start = position = 0
        while position < len(text):
            ends = _ends(self._root, {position}, text)
            if ends:
                yield text[start:position]
                start = position = max(*ends, position + 1)
            else:
                position += 1
        yield text[start:]


def _parse(lexemes: Iterator[re.Match[str]], flags: frozenset[str], depth: int) -> _Group:
    """Reads to the end of a group. RE2 has already found the syntax sound."""
    branches: list[list[_Part]] = [[]]
    for lexeme in lexemes:
        text, kind, row = lexeme.group(), lexeme.lastgroup, branches[-1]
        if text == r"\C" or depth > _DEEPEST:
            raise ValueError(rf"Its pattern has \C or over {_DEEPEST} nested groups. Rewrite it.")
        if text == ")":
            break
        if text == "|":
            branches.append([])
        elif kind == "open":
            row.append(_parse(lexemes, flags, depth + 1))
        elif kind == "flags":
            on, _, off = text[2:-1].partition("-")
            changed = flags.union(on).difference(off)
            if text.endswith(":"):
                row.append(_parse(lexemes, changed, depth + 1))
            else:
                flags = changed
        elif kind == "repeat":
            row.append(_repeat(row.pop(), text, "U" in flags))
        elif kind == "edge":
            row.append(_Edge(text if "m" in flags else {"^": r"\A", "$": r"\z"}.get(text, text)))
        else:
            sources = [text]
            if kind == "quoted":
                sources = [rf"\x{{{ord(each):x}}}" for each in text[2:].removesuffix(r"\E")]
            row += [_Character(f"(?{''.join(flags & {'i', 's'})}:{each})") for each in sources]
    return _Group(branches)


def _repeat(part: _Part, text: str, is_swapped: bool) -> _Repeat:
    is_lazy = len(text) > 1 and text.endswith("?")
    counts = {"*": "0,", "+": "1,", "?": "0,1"}.get(text[0], text.strip("{}?")).split(",")
    most = int(counts[-1]) if counts[-1] else math.inf
    return _Repeat(part, int(counts[0]), most, is_lazy == is_swapped)


def _is_greedy_row(part: _Part) -> bool:
    if isinstance(part, _Repeat):
        return part.is_greedy and _is_one_character(part.part)
    if isinstance(part, _Group) and not _is_one_character(part):
        return len(part.branches) == 1 and all(map(_is_greedy_row, part.branches[0]))
    return True


def _is_one_character(part: _Part) -> bool:
    if isinstance(part, _Group):
        return all(len(row) == 1 and _is_one_character(row[0]) for row in part.branches)
    return isinstance(part, _Character)


def _may_be_empty(part: _Part) -> bool:
    if isinstance(part, _Repeat):
        return part.least == 0 or _may_be_empty(part.part)
    if isinstance(part, _Group):
        return any(all(map(_may_be_empty, row)) for row in part.branches)
    return isinstance(part, _Edge)


def _ends(part: _Part, starts: set[int], text: str) -> set[int]:
    """Every position at which `part` can end, having begun at one of `starts`."""
    if not starts:
        return starts
    if isinstance(part, _Character):
        return {at + 1 for at in starts if at < len(text) and _accepts(part.source, text[at])}
    if isinstance(part, _Edge):
        return {at for at in starts if _is_edge(part.source, text, at)}
    if isinstance(part, _Group):
        ends: set[int] = set()
        for row in part.branches:
            ends |= functools.reduce(lambda at, each: _ends(each, at, text), row, starts)
        return ends
    for _ in range(part.least):
        starts = _ends(part.part, starts, text)
    ends, count = set(starts), part.least
    while starts and count < part.most:
        starts = _ends(part.part, starts, text) - ends
        ends |= starts
        count += 1
    return ends


@functools.lru_cache(maxsize=2**16)
def _accepts(source: str, character: str) -> bool:
    return bool(pc.match_substring_regex(pa.scalar(character), rf"\A{source}\z").as_py())


def _is_edge(source: str, text: str, at: int) -> bool:
    before, after = text[at - 1] if at else "", text[at : at + 1]
    if source in (r"\b", r"\B"):
        return (bool(_WORD.match(before)) != bool(_WORD.match(after))) == (source == r"\b")
    neighbour = before if source in ("^", r"\A") else after
    return not neighbour or (neighbour == "\n" and source in "^$")
