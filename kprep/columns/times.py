"""Dates, times and durations as whole seconds."""

from datetime import datetime

import numpy as np

from kprep.columns.column import CodedStrings, Column


def as_seconds(column: Column) -> Column:
    """Known times as int64 seconds, since 1970 for dates. Numbers are given back as they are.

    Strings are read as ISO 8601. A zone is dropped, so times are those on the wall clock.
    """
    values = column.values
    if column.is_strings:
        if isinstance(values, CodedStrings):
            values = values.in_use().map(lambda strings: _parsed(strings, column.owner))
        else:
            strings = np.asarray(values, object)
            values = _parsed(strings.ravel(), column.owner).reshape(strings.shape)
    if values.dtype.kind not in "Mm":
        return column
    missing = np.isnat(values)
    seconds = values.astype(f"{values.dtype.kind}8[s]").view(np.int64)
    return column.with_values(np.where(missing, 0, seconds), missing if missing.any() else None)


def _parsed(strings: np.ndarray, owner: str) -> np.ndarray:
    return np.array([_parsed_one(string, owner) for string in strings.tolist()], "M8[s]")


def _parsed_one(string: str | bytes, owner: str) -> object:
    if not string:
        return "NaT"
    try:
        text = string.decode() if isinstance(string, bytes) else string
        return datetime.fromisoformat(text).replace(tzinfo=None, microsecond=0)
    except ValueError:
        raise ValueError(
            f"{owner} got {string!r}, which is not a date. Write it as 2024-12-31 or "
            "2024-12-31T23:59, or pass a column of dates."
        ) from None
