"""What `kprep.read` can be told about how files were saved."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

FORMATS = ("csv", "tsv", "jsonl", "parquet", "arrow")


@dataclass(frozen=True)
class ReadOptions:
    """`kprep.read` documents these. None means that the user has not said."""

    format: str | None = None
    types: Mapping[str, pa.DataType] = field(default_factory=dict)
    separator: str | None = None
    encoding: str = "utf-8"
    decimal: str | None = None
    thousands: str | None = None
    date_format: str | Mapping[str, str] | None = None
    missing: Sequence[str] = ()
    skip_rows: int = 0
    header: bool | Sequence[str] | None = None
    quoted: bool | None = None
    totals_row: bool | None = None
    exact_text: bool = False

    def __post_init__(self) -> None:
        marks = (",", ".", " ", "'")
        given = self.date_format
        formats = list(given.values()) if isinstance(given, Mapping) else [given or "%"]
        rules = {
            "format": (self.format in (None, *FORMATS), f"one of {FORMATS}"),
            "separator": (
                self.separator is None or _is_separator(self.separator),
                'one ASCII character, such as ";"',
            ),
            "encoding": (_is_encoding(self.encoding), 'a text encoding, such as "cp1252"'),
            "decimal": (self.decimal in (None, ".", ","), '"." or ","'),
            "thousands": (
                self.thousands in (None, *marks) and self.thousands != (self.decimal or "."),
                f"one of {marks} that is not the decimal mark",
            ),
            "date_format": (
                _are_strings(formats) and all("%" in one for one in formats),
                'a format such as "%d/%m/%Y", or a dict of them by column',
            ),
            "missing": (_are_strings(self.missing), "a list of strings"),
            "skip_rows": (
                isinstance(self.skip_rows, int | np.integer) and self.skip_rows >= 0,
                "a number of lines",
            ),
            "header": (
                self.header in (None, True) or (_are_strings(self.header) and bool(self.header)),
                "True, or the column names of a file that has no header",
            ),
            "quoted": (self.quoted in (None, True, False), "True or False"),
            "totals_row": (self.totals_row in (None, True, False), "True or False"),
        }
        for name, (is_valid, wanted) in rules.items():
            if not is_valid:
                raise ValueError(f"kprep.read got {name}={getattr(self, name)!r}. Pass {wanted}.")


def arrow_types(types: Any) -> dict[str, pa.DataType]:
    """Types by column, each given by name, or as Python's, NumPy's or Arrow's."""
    if not isinstance(types, Mapping):
        raise TypeError(f"kprep.read got types={types!r}. Pass a dict by column name.")
    return {name: _arrow_type(name, kind) for name, kind in types.items()}


def _arrow_type(name: str, kind: Any) -> pa.DataType:
    try:
        if isinstance(kind, str):
            aliases = {"int": "int64", "float": "float64", "date": "date32"}
            return pa.type_for_alias({**aliases, "datetime": "timestamp[us]"}.get(kind, kind))
        return kind if isinstance(kind, pa.DataType) else pa.from_numpy_dtype(np.dtype(kind))
    except (TypeError, ValueError, pa.ArrowException):
        raise ValueError(
            f'kprep.read got the type {kind!r} for column {name!r}. Pass "string", "int64", '
            '"float64", "bool", "date", "datetime" or an Arrow type.'
        ) from None


def _are_strings(given: object) -> bool:
    return isinstance(given, list | tuple) and all(isinstance(one, str) for one in given)


def _is_separator(given: object) -> bool:
    return isinstance(given, str) and len(given) == 1 and given.isascii() and given not in '\0\r\n"'


def _is_encoding(given: Any) -> bool:
    try:
        io.TextIOWrapper(io.BytesIO(), given)
    except (LookupError, TypeError):
        return False
    return given is not None
