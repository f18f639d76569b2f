"""The forms that a value has as text, and how text becomes a column of a given type."""

import contextlib
import decimal
import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from kprep.data.file_options import ReadOptions

# Missing in a column of numbers, dates or booleans. Among text they stay: NA is Namibia's code.
_MISSING_WORDS = pa.array(
    ["", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NaT", "NULL", "null", "None", r"\N"]
)
_DAY = r"\d{4}-\d\d-\d\d"
_CLOCK = r"[T ]\d\d:\d\d(:\d\d(\.\d+)?)?"
ZONE = r"(Z| UTC| ?[+-]\d\d(:?\d\d)?)"
_SPACES = " \u00a0\u202f"
_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_LOOSE_NUMBER = rf"(\p{{Nd}}+([.,'’{_SPACES}]\p{{Nd}}{{3}})*([.,．]\p{{Nd}}+)?)"
# What a word processor makes of these marks.
_TYPESET = {"'": "[‘’]", '"': "[“”]", "-": "[‐–—]"}
_UNTIDY = r"[\r\x{a0}\pM\x{1100}-\x{11ff}]"


def forms(options: ReadOptions) -> dict[str, str]:
    """A pattern for each form of value. The first that matches holds, and the rest is text."""
    point = re.escape(options.decimal or ".")
    mark = _SPACES if options.thousands == " " else options.thousands
    grouped = rf"|[1-9]\d{{0,2}}([{mark}]\d{{2,3}})*[{mark}]\d{{3}}" if mark else ""
    return {
        "integer": rf"[+-]?(0|[1-9]\d{{0,17}}{grouped})|[1-9]\d{{15,17}}{point}0+",
        # Digits that a number would not keep: a postcode, or an id that may be past 64 bits.
        "code": r"[+-]?0\d+",
        "long": r"[+-]?\d{19,}",
        "number": rf"[+-]?(((\d+{grouped})({point}\d*)?|{point}\d+)([eE][+-]?\d{{1,3}})?"
        r"|(?i:inf|infinity))",
        "boolean": "(?i:true|false)",
        "date": _DAY,
        "time": _DAY + _CLOCK,
        "zoned": _DAY + _CLOCK + ZONE,
        "other date": r"(\d{1,2}[./-]\d{1,2}[./-]\d{4}|\d{1,2}[/-]\d{1,2}[/-]\d\d|\d\d\.\d\d\.\d\d"
        rf"|\d{{4}}[./-]\d{{1,2}}[./-]\d{{1,2}}|\d{{1,2}}[ -]{_MONTH}[ -]\d{{2,4}}"
        rf"|{_MONTH} \d{{1,2}},? \d{{4}})([T, ]+\d{{1,2}}:\d\d.*)?",
        "other number": rf"[(−–+-]?(\p{{Sc}}[{_SPACES}]?|[A-Z]{{3}} )?-?{_LOOSE_NUMBER}"
        rf"([eE][+-]\d+|[)%-]|[{_SPACES}]?[\p{{Sc}}%]|[{_SPACES}][\pL°/²]{{1,4}})?"
        r"|\d+[.,]\d+\pL{1,3}",
    }


def matches(text: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(text, f"^(?:{pattern})$")


def bare(text: pa.Array) -> pa.Array:
    """Trimmed, with null for the words that stand for a missing number or date."""
    return with_nulls(pc.utf8_trim_whitespace(text), _MISSING_WORDS)


def with_nulls(text: pa.Array, words: pa.Array) -> pa.Array:
    is_missing = pc.is_in(text, words.cast(text.type))
    return pc.if_else(is_missing, None, text) if pc.any(is_missing).as_py() else text


def tidy(text: pa.Array) -> pa.Array:
    """Text without the differences that nobody sees. Lists of it are tidied too."""
    if pa.types.is_list(text.type):
        items = tidy(text.values)
        return pa.ListArray.from_arrays(text.offsets, items, mask=text.is_null())
    if not pa.types.is_string(text.type):
        return text
    text = pc.utf8_trim_whitespace(text)
    # Unicode's classes are slow to compile and to match.
    pattern = r"\r" if pc.all(pc.string_is_ascii(text)).as_py() else _UNTIDY
    is_untidy = pc.match_substring_regex(text, pattern).fill_null(False)
    if not pc.any(is_untidy).as_py():
        return text
    tidied = _mapped(text.filter(is_untidy), _tidy_one, text.type)
    return pc.replace_with_mask(text, is_untidy, tidied)


def _tidy_one(text: str) -> str:
    return unicodedata.normalize("NFC", re.sub("\r\n?", "\n", text).replace("\u00a0", " "))


def respelled(values: pa.Array, tokens: pa.Array) -> tuple[str, str] | None:
    """A token or value, and a new value that is another spelling of it.

    They differ only in case, width, a full stop, or the style of their quotes and dashes.
    """
    new = values.filter(pc.invert(pc.is_in(values, tokens)))
    # A column of sentences holds no categories.
    if not len(new) or pc.max(pc.utf8_length(values)).as_py() > 50:
        return None
    text = pa.concat_arrays([tokens, new])
    keys = pc.utf8_rtrim(pc.utf8_lower(pc.utf8_normalize(text, "NFKD")), ".")
    for plain, typeset in _TYPESET.items():
        keys = pc.replace_substring_regex(keys, typeset, plain)
    new_keys = keys[len(tokens) :]
    firsts = text.take(pc.index_in(new_keys, keys))
    for key, first, value in zip(*(x.to_pylist() for x in (new_keys, firsts, new)), strict=True):
        if first != value and key:
            return first, value
    return None


class BadValue(ValueError):
    """Its one argument is a value that is not of its column's type."""


def _mapped(text: pa.Array, parse: Callable[[str], object], kind: pa.DataType) -> pa.Array:
    """Python's work is done once for each distinct value."""
    coded, values = text.dictionary_encode(), []
    for value in coded.dictionary.to_pylist():
        try:
            values.append(parse(value))
        except (ValueError, ArithmeticError, pa.ArrowException):
            raise BadValue(value) from None
    return pa.array(values, kind).take(coded.indices)


@dataclass(frozen=True)
class TextType:
    """How to read a column of text that holds something else.

    Attributes:
        is_guess: Whether the values seen so far chose `kind`, so that 007 must not become 7.
    """

    kind: pa.DataType
    date_format: str | None = None
    is_guess: bool = False

    def parse(self, text: pa.Array, options: ReadOptions) -> pa.Array:
        """Raises `BadValue` for the first value that does not fit."""
        coded = text.dictionary_encode()
        return self._parse_distinct(coded.dictionary, options).take(coded.indices)

    def _parse_distinct(self, text: pa.Array, options: ReadOptions) -> pa.Array:
        text, kind = bare(text), self.kind
        if self.date_format is not None:
            parsed = _mapped(text, self._formatted_time, pa.timestamp("us"))
            return parsed.cast(kind, safe=False)
        if pa.types.is_timestamp(kind):
            return _cast(_iso_times(text, kind), kind)
        if not (pa.types.is_integer(kind) or pa.types.is_floating(kind)):
            return _cast(text, kind)
        if self.is_guess:
            _refuse(text, pc.match_substring_regex(text, r"^0(\d+$|[xX])"))
        if options.decimal == "," or options.thousands:
            patterns = forms(options)
            numbers = "|".join(patterns[form] for form in ("integer", "number"))
            _refuse(text, pc.invert(matches(text, numbers)))
            for mark in _SPACES if options.thousands == " " else options.thousands or "":
                text = pc.replace_substring(text, mark, "")
            text = pc.replace_substring(text, ",", ".")
        if pa.types.is_floating(kind):
            return _cast(text, kind)
        # Arrow takes neither +7 nor 7.0 for an integer, and is slow to say so of many.
        with contextlib.suppress(pa.ArrowInvalid):
            text[:16].cast(kind)
            return text.cast(kind)
        return _mapped(text, lambda value: pa.scalar(_whole(value), kind).as_py(), kind)

    def _formatted_time(self, value: str) -> datetime:
        return datetime.strptime(value, str(self.date_format)).replace(tzinfo=None)


def _iso_times(text: pa.Array, kind: pa.DataType) -> pa.Array:
    """As Arrow parses them. With no zone in `kind`, times are those on the wall clock."""
    if pc.max(pc.binary_length(text)).as_py() in (None, 10, 16, 19) and kind.tz is None:
        return text
    if kind.unit != "ns":
        text = pc.replace_substring_regex(text, r"(\.\d{6})\d+", r"\1")
    if kind.tz is None:
        return pc.replace_substring_regex(text, rf"(:\d\d(?:\.\d+)?){ZONE}$", r"\1")
    return pc.replace_substring_regex(pc.replace_substring(text, " UTC", "Z"), " ([+-])", r"\1")


def _whole(value: str) -> int:
    number = decimal.Decimal(value)
    if "_" in value or number.adjusted() > 20 or number != number.to_integral_value():
        raise ValueError(value)
    return int(number)


def _cast(text: pa.Array, kind: pa.DataType) -> pa.Array:
    try:
        return text.cast(kind)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return _mapped(text, lambda value: pa.scalar(value).cast(kind).as_py(), kind)


def _refuse(text: pa.Array, is_bad: pa.Array) -> None:
    if pc.any(is_bad).as_py():
        raise BadValue(text.filter(is_bad)[0].as_py())


def advice(name: str, value: str, options: ReadOptions) -> str:
    """The option that would let a column hold `value`."""
    text = pa.array([value])
    found = (form for form, pattern in forms(options).items() if matches(text, pattern)[0].as_py())
    form = next(found, "text")
    if form == "other date":
        layouts = [one for one in _DATE_FORMATS if _is_date(value, one)] or ["%d/%m/%Y %H:%M"]
        choices = " or ".join(f'kprep.read(..., date_format="{one}")' for one in layouts[:2])
        return f"Say how its dates are written, as in {choices}"
    if form in ("code", "long", "number"):
        kind = "float64" if form == "number" else "string"
        return f"State its type, as in kprep.read(..., types={{{name!r}: {kind!r}}})"
    if form != "other number":
        return (
            f"Mend that value or remove its row, or pass kprep.read(..., missing=[{value[:40]!r}]) "
            "if it stands for a missing one"
        )
    fitting = [
        ", ".join(f'{key}="{mark}"' for key, mark in marks.items())
        for marks in _NOTATIONS
        if matches(text, forms(ReadOptions(**marks))["number"])[0].as_py()
    ]
    if not fitting:
        return "Write its numbers plainly, as in -1234.5, with no unit or currency"
    choices = " or ".join(f"kprep.read(..., {marks})" for marks in fitting[:2])
    return f"Say how its numbers are written, with {choices}"


def _is_date(value: str, date_format: str) -> bool:
    try:
        datetime.strptime(value, date_format)
    except ValueError:
        return False
    return True


# These only fill in the advice. None is ever applied unasked.
_DATE_FORMATS = ("%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%Y/%m/%d", "%d-%m-%Y", "%d %b %Y")
_NOTATIONS: list[dict[str, Any]] = [
    {"decimal": ","},
    {"thousands": ","},
    *({"decimal": ",", "thousands": mark} for mark in ". "),
    *({"thousands": mark} for mark in " '"),
]
