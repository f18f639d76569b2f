"""RE2 patterns, matched as the Tokenizer operator defines: the longest match wins.

TensorFlow's RE2 takes the first match that a backtracker would find, and has no switch for that.
For most token patterns the two are provably the same. The others need the google-re2 package.
"""

import re
import time
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc

from kprep.onnx.dependencies import require_re2

# "other" is a lazy repeat, or the flag that makes repeats lazy.
_LEXEME = re.compile(
    r"""
      \\Q(?P<quoted>.*?)(?:\\E|\Z)
    | (?P<edge>[$^]|\\[AbBz])
    | (?P<flags>\(\?[ims-]*\))
    | (?P<other>\(\?[ims-]*U|(?:[*+?]|\{(?:0|[1-9][0-9]*)(?:,[0-9]*)?\})\?)
    | (?P<open>\((?:\?P?<[^>]*>|\?[ims-]*:)?)
    | (?P<optional>[*?]|\{0(?:,(?:0|[1-9][0-9]{0,7})?)?\})
    | (?P<repeated>\+|\{[1-9][0-9]{0,7}(?:,(?:0|[1-9][0-9]{0,7})?)?\})
    | (?P<kept>[|)]|\\C)
    | \[\^?\]?(?:\[:\^?[a-z]+:\]|\\.|[^\]])*\]
    | \\[pPx]\{[^}]*\} | \\[pP]. | \\x.. | \\[0-7]{1,3} | \\. | .
    """,
    re.VERBOSE | re.DOTALL,
)
_SIGNS = {"edge": "e", "flags": "", "other": "!", "open": "(", "optional": "?", "repeated": "+"}
_DEEPEST = 50
# RE2 may read to the end of the text for each match. Plain patterns stay far below this.
_SECONDS_A_BYTE = 1e-4
_SPARE_SECONDS = 1.0


class Pattern:
    """A valid pattern.

    Attributes:
        first_is_longest: It is a row of single characters, each repeated greedily or not at
            all. Of two ways to match such a row, taking the further position after each part
            is a third way, so the greedy one ends last.
        may_be_empty: Such a row can match no characters.
    """

    def __init__(self, source: str) -> None:
        self.source = source
        try:
            pc.match_substring_regex(pa.array([""]), source)
        except pa.ArrowInvalid as error:
            raise ValueError(f"{source!r} is not valid in RE2 ({error}). Rewrite it.") from None
        outline = _outline(source)
        self.first_is_longest = bool(re.fullmatch(r"(c[?+]?|e)*", outline))
        self.may_be_empty = not re.search(r"c(?!\?)", outline)


def _outline(source: str) -> str:
    """The pattern with "c" for each character and `_SIGNS` for the rest, less needless groups."""
    outline = "(" + "".join(map(_sign, _LEXEME.finditer(source))) + ")"
    if r"\C" in outline:
        raise ValueError(r"Its pattern has \C, which can split a character. Rewrite it.")
    for _ in range(_DEEPEST + 1):
        outline = re.sub(r"\(c(\|c)*\)", "c", outline)
        outline = re.sub(r"\(([ce?+]*)\)(?![?+])", r"\1", outline)
    return outline


def _sign(lexeme: re.Match[str]) -> str:
    if lexeme.lastgroup == "quoted":
        return "c" * len(lexeme["quoted"])
    return lexeme["kept"] or _SIGNS.get(lexeme.lastgroup or "", "c")


class LongestMatcher:
    """Splits texts into tokens of at least `least` characters, in the steps that onnxruntime takes.

    Args:
        separates: Whether the tokens lie between the matches, or are the matches.
    """

    def __init__(self, pattern: Pattern, separates: bool, least: int) -> None:
        re2 = require_re2()
        options = re2.Options()
        options.longest_match, options.never_capture, options.log_errors = True, True, False
        try:
            self._search = re2.compile(pattern.source.encode(), options).search
        except re2.error as error:
            raise ValueError(f"RE2 cannot compile its pattern ({error}). Shorten it.") from None
        self._separates, self._least = separates, least

    def split(self, texts: list[bytes]) -> list[list[bytes]]:
        deadline = time.thread_time() + _SPARE_SECONDS
        deadline += _SECONDS_A_BYTE * (len(texts) + sum(map(len, texts)))
        return [
            [token for token in self._pieces(text, deadline) if self._is_long(token)]
            for text in texts
        ]

    def _is_long(self, token: bytes) -> bool:
        return len(token.decode()) >= self._least

    def _pieces(self, text: bytes, deadline: float) -> Iterator[bytes]:
        gap_start = position = 0
        while position < len(text) and (match := self._search(text, position)):
            start, end = match.span()
            if time.thread_time() > deadline:
                raise ValueError(
                    "Its pattern reads the text again and again. Simplify the pattern."
                )
            position = _next_character(text, start)
            if start and _next_character(text, start - 1) != start:
                # An empty match between the bytes of one character.
                continue
            if self._separates:
                yield text[gap_start:start]
                # An empty separator takes a character.
                gap_start = position = max(end, position)
            elif self._is_long(text[start:end]):
                yield text[start:end]
                position = end
        if self._separates:
            yield text[gap_start:]


def _next_character(text: bytes, position: int) -> int:
    position += 1
    while position < len(text) and text[position] & 0xC0 == 0x80:
        position += 1
    return position
