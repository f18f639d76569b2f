"""A CSV file's cells as text. Arrow parses it; what is not one table is refused by its cause."""

import collections
import csv
import io
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from kprep.data.file_options import ReadOptions
from kprep.data.file_paths import DataFile

if TYPE_CHECKING:
    import _csv

_SEPARATORS = ",;\t|"
# The characters below the header that are looked at for a better message.
_HEAD = 2**16
# Arrow reads many blocks ahead, so its own stay small. Typing costs less on larger ones.
_JOINED_BLOCKS = 4
_TOTAL = re.compile(r"(?i)\s*((grand |sub)?totals?|sum|summe|gesamt|totale|totaal|合计|合計)\W*")


class CsvFile:
    """Reads the header at once, and the rows when asked.

    Attributes:
        names: The columns. As in pandas, a first one with no name is "Unnamed: 0".
        advice: What to pass if the line taken for the header seems to be a title.
    """

    def __init__(self, file: DataFile, options: ReadOptions) -> None:
        self.file, self._options = file, options
        self._trusts_quotes = options.quoted is not None
        with file.named_in_errors(), file.text(options.encoding) as text:
            lines = itertools.islice(enumerate(text), options.skip_rows, None)
            at, line = next((x for x in lines if x[1].strip(f"{_SEPARATORS} \n")), (0, ""))
            if not line:
                raise self._error("holds no rows", "Pass a file that has some")
            if "\0" in line:
                raise UnicodeError("it holds a NUL, as UTF-16 read as UTF-8 does")
            self.separator = options.separator or _separator_of(line, file.format)
            try:
                rows = self._rows(itertools.chain([line], text))
                header = next(rows)
                below = self._rows(io.StringIO(text.read(_HEAD)))
                head = [(at + rows.line_num + below.line_num - 1, row) for row in below]
            except csv.Error as error:
                raise self._quote_error(at + 1, error) from None
        is_named = isinstance(options.header, list | tuple)
        self._lines_above = at if is_named else at + rows.line_num
        self._has_rows = is_named or bool(head)
        self._head = [(at, header), *((at, row) for at, row in head if "".join(row).strip())]
        if isinstance(options.header, list | tuple):
            self._header = list(options.header)
        else:
            self._header = [name.strip() for name in header]
            self._header[0] = self._header[0] or "Unnamed: 0"
            self._check_header()
        self.names = [name for name in self._header if name]
        # The head serves only those checks, and a folder may hold many files.
        self.advice = self._title_advice()
        del self._head

    def _rows(self, lines: Iterable[str], strict: bool = False) -> "_csv.Reader":
        return csv.reader(
            lines,
            delimiter=self.separator,
            skipinitialspace=self.separator != " ",
            quoting=csv.QUOTE_NONE if self._options.quoted is False else csv.QUOTE_MINIMAL,
            strict=strict,
        )

    def _check_header(self) -> None:
        header, body = self._header, [row for _, row in self._head[1:]]
        for at, name in enumerate(header):
            if not name and any("".join(row[at : at + 1]).strip() for row in body):
                fix = "Name it, or if the file has no header, pass kprep.read(..., header=[names])"
                raise self._error(f"has no name for column {at + 1}", self._title_advice() or fix)
        if self._options.separator or not body:
            return
        for mark in _SEPARATORS.replace(self.separator, "").replace(",", ""):
            counts = collections.Counter("".join(row).count(mark) for row in body)
            count, rows = counts.most_common(1)[0]
            if not count or 2 * rows <= len(body):
                continue
            if "".join(header).count(mark) == count:
                raise self._error(
                    f"has both {self.separator!r} and {mark!r} in its header and its rows",
                    f"Say which separates values, as in kprep.read(..., separator={mark!r})",
                )
            if len(header) == 1:
                raise self._error(
                    f"has one name in its header, {header[0][:40]!r}, and {mark!r} in its rows",
                    "If that line is a title, pass kprep.read(..., skip_rows=) with the number of "
                    "lines above the header. If it has one column, pass "
                    f"separator={self.separator!r}",
                )

    def _title_advice(self) -> str | None:
        """Names the first line that would do for a header, if that is not the one in use."""
        width = collections.Counter(len(row) for _, row in self._head[::-1]).most_common(1)[0][0]
        full = (x for x in self._head[:20] if len(x[1]) == width and all(x[1][1:-1] or x[1]))
        at, row = next(full, self._head[0])
        if at == self._head[0][0] or (width == 2 and any(map(str.isdigit, row))):
            return None
        return f"If its header is {row[:4]} on line {at + 1}, pass kprep.read(..., skip_rows={at})"

    def _error(self, problem: str, fix: str) -> ValueError:
        return ValueError(f"kprep cannot read {self.file.path}, which {problem}. {fix}.")

    def _quote_error(self, line: int, error: Exception) -> ValueError:
        return self._error(
            f"has a quote on line {line} that seems to take in the rows after it ({error})",
            "If quotes are part of its text, pass kprep.read(..., quoted=False). If they are as "
            "they should be, pass quoted=True",
        )

    def blocks(self, names: Sequence[str]) -> Iterator[pa.Table]:
        """The cells of these columns, with null for an empty one. Empty rows are left out."""
        positions = [self._header.index(name) for name in names]
        parsed = self._parsed()
        groups = iter(lambda: list(itertools.islice(parsed, _JOINED_BLOCKS)), [])
        joined = (self._without_empty_rows(pa.concat_batches(group)) for group in groups)
        blocks = (block for block in joined if len(block))
        for block, following in itertools.pairwise(itertools.chain(blocks, [None])):
            assert block is not None
            if following is None:
                block = self._without_totals(block)
            yield pa.table([self._unquoted(block.column(at)) for at in positions], list(names))

    def _parsed(self) -> Iterator[pa.RecordBatch]:
        if not self._has_rows:
            return
        options, uneven = self._options, []
        keys = [str(at) for at in range(len(self._header))]

        def on_uneven(row: "pa.csv.InvalidRow") -> str:
            if not row.text.strip(f"{self.separator} \t"):
                return "skip"
            uneven.append(row)
            return "error"

        with self.file.named_in_errors(), self.file.open() as stream:
            # Arrow passes over UTF-8's mark itself, and reads UTF-8 faster than it converts any.
            encoding = self.file.encoding(options.encoding).removesuffix("-sig")
            reading = pyarrow.csv.ReadOptions(
                use_threads=False, skip_rows=self._lines_above, column_names=keys, encoding=encoding
            )
            parsing = pyarrow.csv.ParseOptions(
                delimiter=self.separator,
                quote_char=options.quoted is not False and '"',
                newlines_in_values=True,
                invalid_row_handler=on_uneven,
            )
            converting = pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(keys, pa.string()),
                null_values=[""],
                strings_can_be_null=True,
            )
            try:
                for batch in pyarrow.csv.open_csv(stream, reading, parsing, converting):
                    if not self._trusts_quotes and any(map(_has_line_break, batch.columns)):
                        self._check_quotes()
                    yield batch
            except pa.ArrowInvalid as error:
                is_long = "straddl" in str(error)
                if not self._trusts_quotes and (is_long or (uneven and "\n" in uneven[0].text)):
                    self._check_quotes()
                if is_long:
                    raise self._error("has a row of over 1 MB", "Save it as Parquet") from None
                if uneven:
                    raise self._uneven_error(uneven[0]) from None
                raise

    def _uneven_error(self, row: "pa.csv.InvalidRow") -> ValueError:
        if row.expected_columns == 1 and re.fullmatch(r"\s*[+-]?[\d.]+,\d+\s*", row.text):
            return self._error(
                f"has one name in its header, {self._header[0][:40]!r}, and the row {row.text!r}",
                'If that is one number, pass kprep.read(..., separator=";", decimal=","). If it is '
                "two, name both columns, or pass skip_rows= for a title",
            )
        return self._error(
            f"has {row.expected_columns} columns in its header, {self._header[:4]}, but "
            f"{row.actual_columns} in the row {row.text[:80]!r}",
            self.advice
            or f"Mend or remove that row: a value that holds {self.separator!r} needs quotes, with "
            "no space before them. If that is not the separator, pass kprep.read(..., separator=)",
        )

    def _check_quotes(self) -> None:
        """Arrow lets a quote that never closes join many rows into one value, with no error."""
        with self.file.text(self._options.encoding) as text:
            rows, done = self._rows(itertools.islice(text, self._lines_above, None), True), 0
            try:
                for _ in rows:
                    done = rows.line_num
            except csv.Error as error:
                raise self._quote_error(self._lines_above + done + 1, error) from None
        self._trusts_quotes = True

    def _without_empty_rows(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        columns = [_spaces_as_null(column) for column in batch.columns]
        batch = pa.record_batch(columns, batch.schema.names)
        # In a file of one column, "" is how a missing value is written.
        if len(columns) == 1 or not all(column.null_count for column in columns):
            return batch
        has_value = columns[0].is_valid()
        for column in columns[1:]:
            has_value = pc.or_(has_value, column.is_valid())
        return batch.filter(has_value)

    def _without_totals(self, block: pa.RecordBatch) -> pa.RecordBatch:
        if self._options.totals_row is not None:
            return block.slice(0, len(block) - self._options.totals_row)
        column = next((one for one in block.columns if one[-1].is_valid), None)
        label = "" if column is None or block.num_columns == 1 else column[-1].as_py()
        if _TOTAL.fullmatch(label) and pc.index(column, label).as_py() == len(block) - 1:
            raise self._error(
                f"ends in a row that starts with {label!r}, as one of totals does",
                "Pass kprep.read(..., totals_row=True) to leave it out, or False if it is data",
            )
        return block

    def _unquoted(self, cells: pa.Array) -> pa.Array:
        """Arrow keeps the quotes round a value that comes after a separator and a space."""
        if self._options.quoted is False or not pc.any(pc.starts_with(cells, ' "')).as_py():
            return cells
        inner = pc.replace_substring_regex(cells, r'^ "(.*)"$', r"\1")
        return pc.if_else(pc.equal(inner, cells), cells, pc.replace_substring(inner, '""', '"'))


def _separator_of(header: str, file_format: str) -> str:
    if file_format == "tsv" and "\t" in header:
        return "\t"
    try:
        # Quoted names are left out, as they may hold any of the separators.
        return csv.Sniffer().sniff(re.sub('"[^"]*"|\'', "x", header[:4096]), _SEPARATORS).delimiter
    except csv.Error:
        return "\t" if file_format == "tsv" else ","


def _has_line_break(cells: pa.Array) -> bool:
    data = cells.buffers()[2]
    text = b"" if data is None else data.to_pybytes()
    return b"\n" in text or b"\r" in text


def _spaces_as_null(cells: pa.Array) -> pa.Array:
    is_space = pc.utf8_is_space(cells)
    return pc.if_else(is_space, None, cells) if pc.any(is_space).as_py() else cells
