"""Columns that were declared required, which every row must have, or optional."""

import difflib
from collections.abc import Collection
from typing import Any

import numpy as np

from kprep.columns.column import Column
from kprep.columns.layout import missing_of

REQUIRED, OPTIONAL = "required", "optional"


def presence_by_column(
    names: Collection[str], required: Any, optional: Any, owner: str
) -> dict[str, str]:
    """What users declared. Each argument names columns, or is True for all that are left."""
    declared: dict[str, str] = {}
    given = {REQUIRED: required, OPTIONAL: optional}
    for presence, columns in given.items():
        if isinstance(columns, bool):
            continue
        is_listed = isinstance(columns, Collection) and not isinstance(columns, str)
        if not is_listed or any(name not in list(names) for name in columns):
            raise ValueError(
                f"{owner} got {presence}={columns!r}. Pass True, or a list of some of its "
                f"columns: {list(names)}."
            )
        if both := sorted(declared.keys() & set(columns)):
            raise ValueError(f"{owner} got {both} as both required and optional. Choose one.")
        declared |= dict.fromkeys(columns, presence)
    rest = [presence for presence, columns in given.items() if columns is True]
    if len(rest) > 1:
        raise ValueError(f"{owner} got True for both required and optional. List one's columns.")
    return {name: declared.get(name, "".join(rest)) for name in names}


def lacks_a_value(given: Any, column: Column, is_single: bool, is_record: bool) -> bool:
    """Whether a row is missing. A list may be empty, so only None shows that one is."""
    if is_single:
        return column.is_in_numpy and column.is_dense and missing_of(column) is not None
    has_rows = not is_record and isinstance(given, list | tuple | np.ndarray)
    return given is None or (has_rows and any(row is None for row in given))


def misspelling_hint(name: str, keys: Collection[Any]) -> str:
    """Points out the one of `keys`, which no feature reads, that is most like `name`."""
    others = {key.lower(): key for key in keys if isinstance(key, str)}
    close = difflib.get_close_matches(name.lower(), [x for x in others if len(x) < 99], 1, 0.75)
    return f" Is {others[close[0]]!r} meant to be {name!r}?" if close else ""
