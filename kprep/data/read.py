"""`kprep.read`."""

from collections.abc import Mapping, Sequence
from typing import Any

from kprep.columns.tables import check_columns
from kprep.data.csv_files import CsvFile
from kprep.data.file_options import ReadOptions, arrow_types
from kprep.data.file_paths import find_files
from kprep.data.file_tables import Files
from kprep.data.typed_files import ColumnarFile, JsonFile


def read(
    source: Any,
    *,
    format: str | None = None,
    columns: str | Sequence[str] | None = None,
    types: Mapping[str, Any] | None = None,
    separator: str | None = None,
    encoding: str = "utf-8",
    decimal: str | None = None,
    thousands: str | None = None,
    date_format: str | Mapping[str, str] | None = None,
    missing: str | Sequence[str] = (),
    skip_rows: int = 0,
    header: bool | Sequence[str] | None = None,
    quoted: bool | None = None,
    totals_row: bool | None = None,
    exact_text: bool = False,
) -> Files:
    """CSV, TSV, JSON Lines, Parquet or Arrow files, to pass wherever a table is taken.

    They are read anew in each pass and never held whole. A path alone does as well when no option
    is needed. The result's `schema` is an Arrow schema, and its `to_table()` reads every row.

    Args:
        source: A path, a folder, a glob or a list of them.
        format: "csv", "tsv", "jsonl", "parquet" or "arrow". By default, the file's suffix tells.
        columns: The columns to read. By default, all.
        types: By column, "string", "int64", "float64", "bool", "date", "datetime" or an Arrow type.
        separator: The character between values. By default, the one in the header.
        encoding: The encoding of a text file that has no byte order mark.
        decimal: The decimal mark, "." or ",".
        thousands: The mark between thousands: ",", ".", " " or "'".
        date_format: A `strptime` format for dates that are not ISO 8601, or a dict by column.
        missing: Text that stands for a missing value in any column.
        skip_rows: The number of lines above the header.
        header: The column names, for a file that has none. Or True, to accept a header that
            holds numbers or dates.
        quoted: False if quotes are part of the text. True to skip the check for stray ones.
        totals_row: Whether each file's last row holds totals, and is to be left out.
        exact_text: Whether text keeps the spaces round it, its no-break spaces and its own
            way of writing accents and line ends.

    >>> import pathlib, tempfile
    >>> path = pathlib.Path(tempfile.mkdtemp(), "shops.csv")
    >>> _ = path.write_text("postcode;price\\n00417;1,5\\n")
    >>> kprep.read(path, decimal=",").to_table().to_pylist()
    [{'postcode': '00417', 'price': 1.5}]
    """
    options = ReadOptions(
        format=format,
        types=arrow_types({} if types is None else types),
        separator=separator,
        encoding=encoding,
        decimal=decimal,
        thousands=thousands,
        date_format=date_format,
        missing=_listed(missing),
        skip_rows=skip_rows,
        header=header,
        quoted=quoted,
        totals_row=totals_row,
        exact_text=exact_text,
    )
    kinds = {"csv": CsvFile, "tsv": CsvFile, "jsonl": JsonFile}
    found = find_files(source, format)
    files = Files([kinds.get(file.format, ColumnarFile)(file, options) for file in found], options)
    chosen = files if columns is None else files.select(_listed(columns))
    for option, names in (("types", options.types), ("date_format", date_format)):
        strays = [n for n in names if n not in chosen.names] if isinstance(names, Mapping) else []
        if strays:
            check_columns(strays, files.names, f"kprep.read, reading its {option},")
    return chosen


def _listed(names: str | Sequence[str]) -> Sequence[str]:
    return [names] if isinstance(names, str) else names
