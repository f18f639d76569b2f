"""Reads RE2 patterns, to be matched as the Tokenizer operator defines: the longest match wins.

TensorFlow's RE2 takes the first match that a backtracker would find, and has no switch for that.
For most token patterns the two are provably the same. The others need an `Automaton`.
"""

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
_DEEPEST = 50


@dataclass(frozen=True)
class Character:
    source: str


@dataclass(frozen=True)
class Edge:
    source: str


@dataclass(frozen=True)
class Repeat:
    part: "Part"
    least: int
    most: float
    is_greedy: bool


@dataclass(frozen=True)
class Group:
    branches: list[list["Part"]]


Part: TypeAlias = Character | Edge | Repeat | Group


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
        self.root = _parse(_LEXEME.finditer(source), frozenset(), 0)
        self.first_is_longest = _is_greedy_row(self.root)
        self.may_be_empty = _may_be_empty(self.root)


def _parse(lexemes: Iterator[re.Match[str]], flags: frozenset[str], depth: int) -> Group:
    """Reads to the end of a group. RE2 has already found the syntax sound."""
    branches: list[list[Part]] = [[]]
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
            # RE2 allows this after flags, as in `a*(?i)*`, which would nest with no bound.
            if not row or isinstance(row[-1], Repeat):
                raise ValueError(f"Its pattern has a stray {text}. Put a group before it.")
            row.append(_repeat(row.pop(), text, "U" in flags))
        elif kind == "edge":
            row.append(Edge(text if "m" in flags else {"^": r"\A", "$": r"\z"}.get(text, text)))
        else:
            sources = [text]
            if kind == "quoted":
                sources = [rf"\x{{{ord(each):x}}}" for each in text[2:].removesuffix(r"\E")]
            row += [Character(f"(?{''.join(flags & {'i', 's'})}:{each})") for each in sources]
    return Group(branches)


def _repeat(part: Part, text: str, is_swapped: bool) -> Repeat:
    is_lazy = len(text) > 1 and text.endswith("?")
    counts = {"*": "0,", "+": "1,", "?": "0,1"}.get(text[0], text.strip("{}?")).split(",")
    most = int(counts[-1]) if counts[-1] else math.inf
    return Repeat(part, int(counts[0]), most, is_lazy == is_swapped)


def _is_greedy_row(part: Part) -> bool:
    if isinstance(part, Repeat):
        return part.is_greedy and _is_one_character(part.part)
    if isinstance(part, Group) and not _is_one_character(part):
        return len(part.branches) == 1 and all(map(_is_greedy_row, part.branches[0]))
    return True


def _is_one_character(part: Part) -> bool:
    if isinstance(part, Group):
        return all(len(row) == 1 and _is_one_character(row[0]) for row in part.branches)
    return isinstance(part, Character)


def _may_be_empty(part: Part) -> bool:
    if isinstance(part, Repeat):
        return part.least == 0 or _may_be_empty(part.part)
    if isinstance(part, Group):
        return any(all(map(_may_be_empty, row)) for row in part.branches)
    return isinstance(part, Edge)
