"""Finds the rows of a table that its encoding refuses, by trying halves of it."""

import collections
import contextlib
import datetime
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias, TypedDict

import numpy as np

from kprep.columns import Table, read_column
from kprep.columns.features import FeatureSpec
from kprep.columns.python import is_missing
from kprep.columns.strings import shortened
from kprep.data.raw_rows import RawRows

# Each one takes several trials to find. A value that repeats is found once.
MOST_BAD_VALUES = 2000
REFUSALS = (ValueError, TypeError)
_LONGEST_MESSAGE = 600
# Raises one of `REFUSALS` if any of the rows is bad.
Attempt: TypeAlias = Callable[[Table], object]


class Finding(TypedDict):
    """What is wrong with one value."""

    row: int
    column: str | None
    value: object
    problem: str
    message: str


def finding(row: int, column: str | None, value: object, problem: str, message: str) -> Finding:
    if len(message) > _LONGEST_MESSAGE:
        message = f"{message[: _LONGEST_MESSAGE // 2]} ... {message[-_LONGEST_MESSAGE // 2 :]}"
    shown = shortened(value)
    return {"row": row, "column": column, "value": shown, "problem": problem, "message": message}


def bad_rows(rows: RawRows, among: np.ndarray, attempt: Attempt, step: int) -> list[Finding]:
    """A finding for each row that would be refused alone. It tries `step` rows at a time."""
    return sorted(_Search(rows, attempt).findings(among, step), key=lambda one: one["row"])


def odd_rows(rows: RawRows, among: np.ndarray) -> list[Finding]:
    """The rows that are sound alone, but of another kind than their column: numbers among text."""
    found: dict[int, Finding] = {}
    for name in rows.names:
        if rows.is_typed(name):
            continue
        values = [rows.values(name)[row] for row in among.tolist()]
        message = refusal(lambda part, name=name: read_column(part, f"Column {name!r}"), values)
        if message is None:
            continue
        kinds = list(map(_kind, values))
        if len(set(kinds) - {None}) < 2:
            # Floats cannot hold the large integers beside them.
            kinds = [kind and type(x).__name__ for kind, x in zip(kinds, values, strict=True)]
        counts = collections.Counter(filter(None, kinds))
        usual = max(counts, key=lambda kind: (kind == _wanted(rows.specs[name]), counts[kind]))
        for row, kind, value in zip(among.tolist(), kinds, values, strict=True):
            if kind not in (None, usual):
                found.setdefault(row, finding(row, name, value, "bad", message))
    return [found[row] for row in sorted(found)]


def name_first_bad_row(
    error: Exception, read: Callable[[], RawRows], attempt: Attempt, step: int
) -> None:
    """Adds the row, column and value to the message of an error that a bad value caused."""
    if len(error.args) != 1 or "kprep.limits" in str(error):
        return
    try:
        rows = read()
        rows.check_columns()
    except REFUSALS:
        return
    every = np.arange(rows.count)

    def trial(table: Table) -> None:
        # A warning that is set to raise must not take the error's place.
        with contextlib.suppress(Warning):
            attempt(table)

    first = next(_Search(rows, trial).findings(every, step), None)
    first = first or next(iter(odd_rows(rows, every)), None)
    if first is not None and first["column"] is not None:
        place = f"row {first['row']}, column {first['column']!r}: {first['value']}"
        error.args = (f"{error} The first bad value is in {place}.",)


def refusal(attempt: Callable[..., object], data: object) -> str | None:
    """The message with which `attempt` refuses `data`, if it does."""
    try:
        attempt(data)
    except REFUSALS as error:
        return str(error)
    return None


class _Search:
    def __init__(self, rows: RawRows, attempt: Attempt) -> None:
        self._rows, self._attempt = rows, attempt
        self._is_found = np.zeros(rows.count, bool)
        self._good_row: int | None = None
        self._rows_by_value: dict[str, dict[str, list[int]]] = {}

    def findings(self, among: np.ndarray, step: int) -> Iterator[Finding]:
        """The first of them is that of the first bad row."""
        is_wanted = np.zeros(self._rows.count, bool)
        is_wanted[among] = True
        pending = [among[at : at + step] for at in range(0, len(among), step)][::-1]
        distinct = 0
        while pending:
            part = pending.pop()
            part = part[~self._is_found[part]]
            message = refusal(self._attempt, self._rows.take(part)) if len(part) else ""
            if message is None:
                self._good_row = int(part[0])
            elif len(part) > 1:
                pending += [part[len(part) // 2 :], part[: len(part) // 2]]
            elif len(part):
                distinct += 1
                if distinct > MOST_BAD_VALUES:
                    raise ValueError(
                        f"{message} The table has over {MOST_BAD_VALUES:,} different bad values, "
                        f"such as this one in row {part[0]}. Mend the column as a whole."
                    )
                yield from self._alike(int(part[0]), message, is_wanted)

    def _alike(self, row: int, message: str, is_wanted: np.ndarray) -> Iterator[Finding]:
        """This bad row, and then the others that hold its bad value."""
        rows, name = self._rows, self._column_at_fault(row, message)
        self._is_found[row] = True
        if name is None:
            yield finding(row, None, {x: rows.values(x)[row] for x in rows.names}, "bad", message)
            return
        values = rows.values(name)
        yield finding(row, name, values[row], "bad", message + rows.misspelling_hint(name, row))
        if name not in self._rows_by_value:
            index = self._rows_by_value[name] = collections.defaultdict(list)
            for place, value in enumerate(values):
                index[_key(value)].append(place)
        for other in self._rows_by_value[name][_key(values[row])]:
            if is_wanted[other] and not self._is_found[other]:
                self._is_found[other] = True
                hint = rows.misspelling_hint(name, other)
                yield finding(other, name, values[other], "bad", message + hint)

    def _column_at_fault(self, row: int, message: str) -> str | None:
        rows = self._rows
        labels = {name: (f", column {name!r},", f", input {name!r},") for name in rows.names}
        named = [name for name, two in labels.items() if any(x in message for x in two)]
        if len(named) == 1 or len(rows.names) == 1:
            return (named or rows.names)[0]
        # The message names only a layer. So each value is tried among sound or missing ones.
        other = np.array([row if self._good_row is None else self._good_row])
        blanks = {name: [None] for name in rows.names} if self._good_row is None else {}
        alone = rows.take(np.array([row]))
        for name in rows.names:
            if refusal(self._attempt, rows.take(other, {**blanks, name: alone[name]})) == message:
                return name
        return None


def _key(value: Any) -> str:
    # An array's own text leaves out its middle.
    return repr(value.tolist() if hasattr(value, "tolist") else value)


def _kind(value: Any) -> str | None:
    if isinstance(value, list | tuple) or np.ndim(value):
        items = filter(None, map(_kind, value))
        return f"list of {kind}" if (kind := next(items, None)) else None
    if is_missing(value):
        return None
    if isinstance(value, datetime.date | np.datetime64):
        return "time"
    return "string" if isinstance(value, str | bytes) else "number"


def _wanted(spec: FeatureSpec) -> str:
    return "list of " * (not spec.is_single) + ("string" if spec.dtype == "string" else "number")
