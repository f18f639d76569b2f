"""What each column of a sample holds, once text that is plainly dates or numbers is parsed."""

import functools
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace

import keras
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kprep.columns import CodedStrings, Column
from kprep.columns.strings import as_text
from kprep.columns.times import NOT_A_TIME
from kprep.kernel.dates import date_part
from kprep.layers.core.base import plan_of
from kprep.layers.core.parsing import FormatSurvey, Grammar, ParsingLayer
from kprep.layers.date_parsing import DateParsing
from kprep.layers.feature_space.choice import ID_MAGNITUDE
from kprep.layers.feature_space.column_names import is_id_name
from kprep.layers.feature_space.sampling import OWNER
from kprep.layers.number_parsing import NumberParsing
from kprep.layers.string_cleaning import StringCleaning
from kprep.plan import ON_COLUMNS, Apply, as_columns
from kprep.shims.numpy import known_values
from kprep.stats.label_signal import Grouping

# Text is dates or numbers if no more than so many distinct strings are not, such as "n/a".
_MOST_STRAYS = 3
# So few whole numbers in text do as well as categories.
_FEW_VALUES = 12
# Spellings are cleaned if that leaves no more than this share of the distinct strings.
_CLEANER = 0.9
_FIRST_STRINGS = 256
_DATE = r"^\s*(\d{1,4}[-/. ]\w{1,9}[-/. ]\d{1,4}|[A-Za-z]{3,9} \d\d?,? \d{4}|(19|20)\d{6}\s*$)"
# Loose: the parsers have the last word. Other bytes than ASCII may be a minus or a narrow space.
_NUMBER = r"^\s*[-+]?([\d.,' ]|[^\x00-\x7f])*\d\.?([eE][-+]?\d+)?\s*$"


@dataclass
class SampledColumn:
    """A column's rows, grouped by value.

    Attributes:
        kind: "number", "date", "string", or "id" for whole numbers that only name things.
        values: Rows that are equal have one group, and so have the missing ones.
        distinct: The value of each group: numbers, with seconds for dates, or strings.
        new_parser: Makes the layer that turns the column's text into those values, if one must.
        note: What that layer does, for the summary.
    """

    name: str
    kind: str
    values: Grouping
    distinct: pa.Array
    new_parser: Callable[[], keras.Layer] | None = None
    note: str = ""

    @functools.cached_property
    def counts(self) -> np.ndarray:
        return self.values.counts()

    @functools.cached_property
    def present_counts(self) -> np.ndarray:
        """Without that of the missing rows."""
        return self.counts[self.distinct.is_valid().to_numpy(zero_copy_only=False)]

    @property
    def is_unsigned(self) -> bool:
        """Whether it may hold ids that `IntegerLookup` does not."""
        return bool(self.distinct.type == pa.uint64())

    @property
    def is_numbering(self) -> bool:
        """Whether it holds integers that take up much of their range, as serial numbers do."""
        is_integer = pa.types.is_integer(self.distinct.type)
        return is_integer and np.nanmax(self.numbers) - np.nanmin(self.numbers) < 4 * len(
            self.counts
        )

    @property
    def num_distinct(self) -> int:
        return len(self.distinct) - self.distinct.null_count

    @functools.cached_property
    def numbers(self) -> np.ndarray:
        """Those of `distinct`, with NaN for the missing one."""
        return self.distinct.to_numpy(zero_copy_only=False).astype(np.float64)

    @property
    def dtype(self) -> str:
        """That of an input for the column."""
        if self.new_parser is not None or self.kind == "string":
            return "string"
        return "float64" if self.kind == "number" else "int64"

    def grouped_by(self, keys: np.ndarray) -> Grouping:
        """Coarser groups, from a whole number or NaN for each of `distinct`."""
        keys = np.clip(keys, -(2.0**62), 2.0**62)
        coarse = Grouping.of(np.where(np.isnan(keys), np.nanmin(keys) - 1, keys))
        return Grouping(coarse.ids.take(self.values.ids), coarse.size)

    @functools.cached_property
    def ranks(self) -> np.ndarray:
        """For each of `distinct`, the share of the rows that lie below its middle."""
        order = np.argsort(self.numbers)
        counts, ranks = self.counts[order], np.empty(len(order))
        ranks[order] = (np.cumsum(counts) - counts / 2) / counts.sum()
        return np.where(np.isnan(self.numbers), np.nan, ranks)

    def bins(self, count: int) -> Grouping:
        return self.grouped_by(np.floor(self.ranks * count))

    @functools.cached_property
    def date_parts(self) -> dict[str, Grouping]:
        """The rows by each calendar part that varies."""
        if self.kind != "date":
            return {}
        seconds, is_gap = np.nan_to_num(self.numbers).astype(np.int64), np.isnan(self.numbers)
        parts = {
            part: self.grouped_by(np.where(is_gap, np.nan, date_part(seconds, part)))
            for part in ("month", "weekday", "hour")
        }
        return {part: x for part, x in parts.items() if x.size > 1 + self.distinct.null_count}


def sampled_column(name: str, array: pa.Array, is_categorical: bool) -> SampledColumn | None:
    """None for a column that holds no values."""
    if pa.types.is_large_binary(array.type):
        array = pc.if_else(pc.equal(pc.binary_length(array), 0), None, array)
    if array.null_count == len(array):
        return None
    if pa.types.is_timestamp(array.type):
        return _coded(name, "date", array.cast(pa.int64()))
    if pa.types.is_large_binary(array.type):
        column = _coded(name, "string", array)
        parsed = _as_dates(column) or (None if is_categorical else _as_numbers(column))
        return parsed or _cleaned(column) or column
    is_bool = pa.types.is_boolean(array.type)
    column = _coded(name, "number", array.cast(pa.int8()) if is_bool else array)
    numbers = column.numbers[~np.isnan(column.numbers)]
    is_whole = (
        not pa.types.is_floating(array.type)
        or ((np.floor(numbers) == numbers) & (np.abs(numbers) < 2.0**63)).all()
    )
    is_large = np.median(np.abs(numbers)) >= ID_MAGNITUDE
    if is_whole and (is_categorical or is_large or is_id_name(name)):
        column.kind = "id"
    return column


def _coded(name: str, kind: str, array: pa.Array) -> SampledColumn:
    coded = array.dictionary_encode(null_encoding="encode")
    ids = coded.indices.to_numpy().astype(np.intp)
    return SampledColumn(name, kind, Grouping(ids, len(coded.dictionary)), coded.dictionary)


def parsed(layer: keras.Layer, column: Column) -> Column:
    assert isinstance(plan_of(layer), Apply)
    return as_columns(Apply(layer, column.owner).run(column, ON_COLUMNS))


def _as_column(name: str, strings: pa.Array) -> Column:
    coded = CodedStrings(strings.fill_null(b""), np.arange(len(strings)))
    return Column(coded, f"{OWNER}, column {name!r},")


def _matches(strings: pa.Array, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(strings, pattern).fill_null(False).to_numpy(False)


def _is_mostly(strings: pa.Array, pattern: str) -> bool:
    for part in (strings[:_FIRST_STRINGS], strings):
        hits = np.count_nonzero(_matches(part, pattern))
        if len(part) - hits > _MOST_STRAYS + 1 or not hits:
            return False
    return True


def _formats(grammar: Grammar, column: SampledColumn) -> tuple[list[str], str | None]:
    """Those that read the column, and a string on which they disagree."""
    if len(grammar.formats) < 2:
        return list(grammar.formats), None
    survey, strings = FormatSurvey(grammar, True, OWNER), column.distinct
    try:
        survey.update(_as_column(column.name, strings[:_FIRST_STRINGS]))
        if len(survey.formats) > 1 and survey.seen > survey.missing:
            survey.update(_as_column(column.name, strings[_FIRST_STRINGS:]))
    except ValueError:
        # It has values in several formats.
        return [], None
    return (survey.formats if survey.seen > survey.missing else []), survey.disputed


def _date_grammar_like(example: str) -> Grammar:
    """Only the formats that start as `example` does, since trying each takes long."""
    first, mark = re.match(r"\s*(\w*)(\W?)", example).groups()  # type: ignore[union-attr]
    is_year = len(first) >= 4 and first.isdigit()
    formats = tuple(
        layout
        for layout in DateParsing.grammar.formats
        if layout.startswith("%Y") == is_year
        and layout[2] == ("%" if is_year and len(first) > 4 else mark)
    )
    return replace(DateParsing.grammar, formats=formats)


def _parsed_as(
    kind: type[ParsingLayer], layout: str, column: SampledColumn
) -> SampledColumn | None:
    # Numbers keep every digit, as they do inside a feature.
    new_parser = functools.partial(kind, layout, dtype="float64" if kind is NumberParsing else None)
    result = parsed(new_parser(invalid="missing"), _as_column(column.name, column.distinct))
    values, is_date = known_values(result.values), kind is DateParsing
    is_gap = values == NOT_A_TIME if is_date else np.isnan(values)
    is_gap = is_gap if result.missing is None else is_gap | result.missing
    if np.count_nonzero(is_gap) > _FIRST_STRINGS:
        return None
    strays = [
        as_text(x) for x in column.distinct.filter(is_gap).to_pylist() if x and as_text(x).strip()
    ]
    if len(strays) > _MOST_STRAYS or len(strays) >= np.count_nonzero(~is_gap):
        return None
    array = pa.array(values, mask=is_gap).take(column.values.ids)
    typed = _coded(column.name, "date" if is_date else "number", array)
    typed.new_parser = functools.partial(new_parser, invalid="missing" if strays else "error")
    typed.note = f"text parsed as {layout}" if is_date else "numbers parsed from text"
    typed.note += f", with other text such as {strays[0][:20]!r} as missing" if strays else ""
    return typed


def _as_dates(column: SampledColumn) -> SampledColumn | None:
    if is_id_name(column.name) or not _is_mostly(column.distinct, _DATE):
        return None
    first = column.distinct[:_FIRST_STRINGS]
    example = as_text(first.filter(_matches(first, _DATE))[0].as_py())
    formats, _ = _formats(_date_grammar_like(example), column)
    if len(formats) == 1:
        return _parsed_as(DateParsing, formats[0], column)
    if formats:
        message = (
            f"{OWNER} cannot tell day, month and year apart in column {column.name!r}, which fits "
            f"each of {formats}. Convert it to dates, or give its format in overrides, as "
            f"FeatureSpace.datetime().after(kprep.DateParsing({formats[0]!r}))."
        )
        if "%Y" in formats[0]:
            raise ValueError(message)
        # Such as "1.2.10", which need not be a date at all.
        warnings.warn(f"{message} Until then it is taken for categories.", stacklevel=2)
    return None


def _as_numbers(column: SampledColumn) -> SampledColumn | None:
    strings = column.distinct
    if is_id_name(column.name) or not _is_mostly(strings, _NUMBER):
        return None
    # A postcode keeps its leading zeros, and float64 would round a long code.
    is_code = _matches(strings, r"^\s*(0\d|\d{16})").any()
    if is_code or (len(strings) <= _FEW_VALUES and not _matches(strings, r"\d[.,]\d").any()):
        return None
    marks, disputed = _formats(NumberParsing.grammar, column)
    typed = _parsed_as(NumberParsing, marks[0], column) if marks else None
    if typed and len(marks) > 1 and disputed:
        typed.note += f", taking {marks[0]!r} for the decimal mark in {disputed[:20]!r}"
    return typed


def _cleaned(column: SampledColumn) -> SampledColumn | None:
    # Arrow tells quickly whether cleaning is worth a look.
    plain = pc.ascii_lower(pc.ascii_trim_whitespace(column.distinct.view(pa.large_string())))
    if len(pc.unique(plain)) > _CLEANER * len(plain):
        return None
    strings = parsed(StringCleaning(), _as_column(column.name, column.distinct))
    array = pa.array(known_values(strings.values).tolist(), pa.large_binary())
    array = pc.if_else(pc.equal(pc.binary_length(array), 0), None, array)
    if array.null_count == len(array):
        return None
    cleaned = _coded(column.name, "string", array.take(column.values.ids))
    cleaned.new_parser, cleaned.note = StringCleaning, "case and spaces cleaned"
    return cleaned
