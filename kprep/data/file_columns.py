"""One column across files: its type is settled once, and every block is then read as that."""

import collections
import re
import warnings
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from kprep.data import text_values
from kprep.data.file_options import ReadOptions
from kprep.data.table_streams import as_type, common_type, has_values
from kprep.data.text_values import BadValue, TextType, advice, matches

_NUMBERS = frozenset({"integer", "code", "long", "number"})
_TIMES = frozenset({"date", "time", "zoned"})
# Whole numbers beside at least this many distinct other values are ids, such as 1601 and C1602.
_OTHER_IDS = 5
_DATE_NAME = re.compile(r"(?i)(^|[\W_])(date|day|datum)$|^date([\W_]|$)")
_MOST_SPELLINGS = 1000
# In place of a learned dtype, for a column that is read and then dropped.
UNUSED = "unused"


@dataclass(frozen=True)
class Place:
    """Where a block lies.

    Attributes:
        separator: That of a CSV file, whose every value is text. None for other formats.
    """

    path: str
    rows_before: int = 0
    separator: str | None = None

    def of(self, value: str, text: pa.Array) -> str:
        at = pc.index(pc.utf8_trim_whitespace(text), value).as_py()
        row = f"row {self.rows_before + at + 1:,} of " if at >= 0 else ""
        return f"{value[:60]!r} in {row}{self.path}"


class FileColumn:
    """Surveys some blocks, settles on a type, and then reads any block.

    Args:
        learned: The dtype that a layer or model takes from this column, "number" for any but
            text, or None if the values must show it.
        tokens: The categories that it knows.
    """

    def __init__(
        self, name: str, learned: str | None, options: ReadOptions, tokens: pa.Array | None = None
    ) -> None:
        self.name, self._learned, self._options = name, learned, options
        self._tokens = pa.array([], pa.string()) if tokens is None else tokens
        self._stated = options.types.get(name)
        self.kind: pa.DataType = pa.null()
        self._kind_from = ""
        self._text: TextType | None = None
        self._patterns = text_values.forms(options)
        self._counts: collections.Counter[str] = collections.Counter()
        # For each form, its first value and where that is.
        self._examples: dict[str, tuple[str, str]] = {}
        self._first: pa.Array | None = None
        self._zones: set[str] = set()
        self._words: set[str] = set()
        self._has_fractions = self._was_numbers = self._is_quoted = False
        self._fits_int64 = True

    @property
    def is_open(self) -> bool:
        """Whether only more rows can show its type."""
        is_known = self._stated is not None or self._learned in ("string", UNUSED)
        return not (is_known or self._counts or has_values(self.kind))

    def survey_typed(self, kind: pa.DataType, path: str) -> None:
        joined = common_type(self.kind, kind) if self._stated is None else kind
        if joined is None:
            raise self._type_error(kind, path)
        if joined != self.kind:
            self.kind, self._kind_from = joined, path

    def survey_text(self, text: pa.Array, place: Place, is_quoted: bool) -> None:
        """`is_quoted` is for JSON's strings, which declare that they are not numbers."""
        self._is_quoted = is_quoted
        if self._stated is not None or self._learned == UNUSED:
            return
        if self._learned == "string" and self._first is not None:
            return
        values, counts = pc.value_counts(text).flatten()
        values = text_values.bare(self._with_stated_nulls(values))
        values, counts = values.drop_null(), counts.filter(values.is_valid())
        if self._first is None and len(values):
            self._first = values[: _MOST_SPELLINGS + 1]
        if self._learned == "string":
            return
        self._was_numbers |= bool(self._counts) and self._counts.keys() <= _NUMBERS - {"code"}
        for form, pattern in (*self._patterns.items(), ("text", "(?s).*")):
            if not len(values):
                break
            is_match = matches(values, pattern)
            found = values.filter(is_match)
            if len(found):
                self._counts[form] += pc.sum(counts.filter(is_match)).as_py()
                if form not in self._examples:
                    self._examples[form] = found[0].as_py(), place.of(found[0].as_py(), text)
                self._note(form, found)
                values, counts = (x.filter(pc.invert(is_match)) for x in (values, counts))

    def _note(self, form: str, values: pa.Array) -> None:
        if form == "text":
            self._words.update(values[: max(0, _OTHER_IDS - len(self._words))].to_pylist())
        elif form == "long" and self._fits_int64:
            self._fits_int64 = all(len(x) < 21 and abs(int(x)) < 2**63 for x in values.to_pylist())
        elif form in ("time", "zoned"):
            self._has_fractions |= pc.any(pc.match_substring(values, ".")).as_py()
        if form == "zoned":
            zones = pc.replace_substring_regex(
                values, f"^.*:\\d\\d(?:\\.\\d+)?{text_values.ZONE}$", r"\1"
            )
            self._zones.update(map(_offset, pc.unique(zones).to_pylist()))

    def settle(self, holds_text: bool) -> None:
        """Chooses the type, or raises if the values leave it in doubt."""
        if has_values(self.kind) and self._counts:
            raise ValueError(
                f"kprep got the text {next(iter(self._examples.values()))[1]}, in column "
                f"{self.name!r}, which is {self.kind} in {self._kind_from}. Give it one type."
            )
        if holds_text and pa.types.is_null(self.kind):
            self._text = self._text_type()
            self.kind = self._text.kind
        elif self._stated is not None:
            self.kind = self._stated

    def _text_type(self) -> TextType:
        formats, learned, seen = self._options.date_format, self._learned, self._counts.keys()
        if not isinstance(formats, str | None) and self.name in formats:
            return self._formatted(formats[self.name])
        if self._stated is not None:
            is_time = pa.types.is_temporal(self._stated) and isinstance(formats, str)
            return TextType(self._stated, str(formats) if is_time else None)
        if learned in ("string", UNUSED):
            self._warn_of_spellings()
            return TextType(pa.string())
        if isinstance(formats, str) and self._is_mostly({"other date"}):
            return self._formatted(formats)
        if self._is_mostly(_TIMES) and (learned or seen <= _TIMES or not self._is_quoted):
            zone = min(self._zones) if len(self._zones) == 1 and seen == {"zoned"} else None
            time = pa.timestamp("us" if self._has_fractions else "s", zone)
            return TextType(time if seen & {"time", "zoned"} else pa.date32())
        if seen == {"boolean"} and (learned or not self._is_quoted):
            return TextType(pa.bool_())
        is_whole = seen <= {"integer", "long"} and self._fits_int64
        if learned is not None:
            self._warn_of_serial_dates()
            is_integer = "int" in learned or (learned == "number" and is_whole)
            return TextType(pa.int64() if is_integer else pa.float64())
        if not seen:
            return TextType(pa.null())
        if not self._is_quoted and (is_whole or ("number" in seen and seen <= _NUMBERS - {"code"})):
            self._warn_of_serial_dates()
            return TextType(pa.int64() if is_whole else pa.float64(), is_guess=True)
        self._check_text()
        return TextType(pa.string())

    def _formatted(self, date_format: str) -> TextType:
        has_clock = re.search("%[HIXc]", date_format)
        kind = pa.timestamp("us" if "%f" in date_format else "s") if has_clock else pa.date32()
        return TextType(kind if self._stated is None else self._stated, date_format)

    def _is_mostly(self, forms: frozenset[str] | set[str], or_half: bool = False) -> bool:
        count = sum(self._counts[form] for form in forms)
        return count > 0 and 2 * count + or_half > self._counts.total()

    def _check_text(self) -> None:
        """Numbers or dates that are about to pass for categories."""
        seen, as_text = self._counts.keys(), f"types={{{self.name!r}: 'string'}}"
        is_ids = len(self._words) >= _OTHER_IDS or bool(seen & {"code", "long"})
        is_ids &= not seen & {"number", "other number"}
        is_numbers = self._is_mostly(_NUMBERS | {"other number"}, or_half=True) and not is_ids
        if self._is_quoted:
            if is_numbers and "number" in seen:
                value, where = self._examples["number"]
                self._warn(
                    f"holds numbers as strings, such as {where}",
                    f"{advice(self.name, value, self._options)}, or pass {as_text}",
                )
        elif is_numbers or (self._was_numbers and not seen <= _NUMBERS):
            odd = [form for form in self._examples if form not in _NUMBERS] or ["code"]
            value, where = self._examples["other number" if "other number" in odd else odd[0]]
            is_first = odd[0] == "text" and " in row 1 of " in where
            as_text += ". If that row is the header, pass skip_rows=" if is_first else ""
            raise ValueError(
                f"kprep got {where}, in column {self.name!r}, which seems to hold numbers. "
                f"{advice(self.name, value, self._options)}. If the column is text, pass {as_text}."
            )
        if self._is_mostly({"other date"}):
            value, where = self._examples["other date"]
            self._warn(
                f"holds dates such as {where}",
                f"{advice(self.name, value, self._options)}, or pass {as_text}",
            )
        else:
            self._warn_of_spellings()

    def _warn_of_spellings(self) -> None:
        if self._first is None or len(self._first) > _MOST_SPELLINGS:
            return
        pair = text_values.respelled(text_values.tidy(self._first), text_values.tidy(self._tokens))
        if pair is not None:
            self._warn(
                f"holds {pair[1]!r}, which is another category than {pair[0]!r}",
                "Spell them alike, or if they differ, pass "
                f"kprep.read(..., types={{{self.name!r}: 'string'}})",
            )

    def _warn_of_serial_dates(self) -> None:
        # Days since 1900 that fall between 1982 and 2036.
        is_dated = _DATE_NAME.search(self.name) and self._first is not None
        if is_dated and pc.all(matches(self._first, r"[34]\d{4}([.,]\d+)?")).as_py():
            warnings.warn(
                f"kprep reads column {self.name!r} as numbers, but it seems to hold "
                f"serial dates, such as {next(iter(self._examples.values()))[1]}. Save them as "
                f"dates, or pass kprep.read(..., types={{{self.name!r}: 'float64'}}).",
                stacklevel=2,
            )

    def _warn(self, problem: str, fix: str) -> None:
        message = f"kprep reads column {self.name!r} as text, but it {problem}. {fix}."
        warnings.warn(message, stacklevel=2)

    def read(self, values: pa.Array, place: Place, is_tidied: bool) -> pa.Array:
        """A block's values in the settled type."""
        if self._text is None or not pa.types.is_string(values.type):
            fits = self._stated is not None or _can_hold(self.kind, values.type)
            try:
                cast = as_type(values, self.kind) if fits or not has_values(values) else None
            except (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError):
                cast = None
            if cast is None:
                raise self._type_error(values.type, place.path)
            return text_values.tidy(cast) if is_tidied else cast
        text = self._with_stated_nulls(values)
        if pa.types.is_string(self.kind) or pa.types.is_large_string(self.kind):
            return (text_values.tidy(text) if is_tidied else text).cast(self.kind)
        if place.separator == ";" and self._options.decimal is None and self._stated is None:
            self._check_points(text, place)
        try:
            return self._text.parse(text, self._options)
        except BadValue as error:
            (value,) = error.args
            why = "was learned as" if self._learned and self._stated is None else "is read as"
            raise ValueError(
                f"kprep got {place.of(value, text)}, in column {self.name!r}, which "
                f"{why} {self.kind}. {advice(self.name, value, self._options)}."
            ) from None

    def _check_points(self, text: pa.Array, place: Place) -> None:
        """Where semicolons separate values, a point often separates thousands."""
        pointed = text_values.bare(text.filter(pc.match_substring(text, ".")))
        if len(pointed) and pc.all(matches(pointed, r"-?[1-9]\d{0,2}\.\d{3}")).as_py():
            raise ValueError(
                f"kprep got {place.of(pointed[0].as_py(), text)}, in column {self.name!r}, "
                "where the point may mark decimals or thousands. Pass "
                'kprep.read(..., decimal="."), or decimal="," and thousands=".".'
            )

    def _with_stated_nulls(self, text: pa.Array) -> pa.Array:
        if not self._options.missing:
            return text
        words = pa.array([word.strip() for word in self._options.missing])
        return pc.if_else(pc.is_in(pc.utf8_trim_whitespace(text), words), None, text)

    def _type_error(self, kind: pa.DataType, path: str) -> ValueError:
        source = f" in {self._kind_from}" if self._kind_from and self._stated is None else ""
        return ValueError(
            f"kprep got {kind} in column {self.name!r} of {path}, but that column is {self.kind}"
            f"{source}. Give it one type, or state one that holds every value, as in "
            f"kprep.read(..., types={{{self.name!r}: 'string'}})."
        )


def _can_hold(kind: pa.DataType, other: pa.DataType) -> bool:
    """Arrow's cast would also make text of a number, or a number of text."""
    return kind == other or (common_type(kind, other) is not None and has_values(kind))


def _offset(zone: str) -> str:
    """A zone as Arrow names it."""
    digits = zone.strip().replace(":", "").ljust(5, "0")
    return "UTC" if digits[0] in "ZU" or not int(digits) else f"{digits[:3]}:{digits[3:]}"
