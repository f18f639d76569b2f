"""`inspect`: the values of a request that are bad, missing or unknown."""

from collections.abc import Iterator, Mapping
from typing import Any, cast

import numpy as np

from kprep.columns import Column
from kprep.columns.layout import missing_of
from kprep.columns.python import is_missing
from kprep.columns.strings import as_text
from kprep.data.bad_rows import REFUSALS, Finding, bad_rows, finding
from kprep.data.raw_rows import RawRows
from kprep.kernel.ops import to_engine
from kprep.layers.core.profiles import sketch_of, vocabulary_places
from kprep.layers.feature_space.watching import Subject, Watched
from kprep.layers.target_encoding import TargetEncoding
from kprep.plan import Value
from kprep.shims.numpy import known_values
from kprep.stats import TokenCounts
from kprep.stats.groups import UNSEEN
from kprep.stats.sketch import token_hashes


def inspect(subject: Subject, data: Any) -> list[Finding]:
    rows = subject.rows(data, fills_keys=True)
    rows.check_columns()
    every = np.arange(rows.count)
    bad = bad_rows(rows, every, subject.encode, subject.rows_a_trial)
    good = np.delete(every, [one["row"] for one in bad])
    findings = [*bad, *_of_good_rows(subject, subject.features(), rows, good)]
    # Several features may read one column.
    distinct = {(x["row"], str(x["column"]), x["problem"], x["value"]): x for x in findings}
    return [distinct[key] for key in sorted(distinct)]


def _of_good_rows(
    subject: Subject, features: list[Watched], rows: RawRows, places: np.ndarray
) -> Iterator[Finding]:
    if not len(places):
        return
    try:
        columns = subject.read(rows.take(places))
    except REFUSALS:
        if len(places) == 1:
            raise
        # They are of kinds that cannot share a column.
        for half in np.array_split(places, 2):
            yield from _of_good_rows(subject, features, rows, half)
        return
    for name, column in columns.items():
        for row in _missing_rows(rows, name, column, places):
            message = f"Column {name!r} lacks a value.{rows.misspelling_hint(name, row)}"
            yield finding(row, name, None, "missing", message)
    for feature in features:
        for place, token in _unknown_values(feature, columns, subject.owner):
            name, message = feature.specs[0].name, f"Feature {feature.name!r} does not know it."
            yield finding(int(places[place]), name, token, "unknown", message)


def _missing_rows(rows: RawRows, name: str, column: Column, places: np.ndarray) -> list[int]:
    if name not in rows.names:
        return list(places.tolist())
    marks = missing_of(column) if column.is_in_numpy else None
    found = [] if marks is None else places[_row_of_each_value(column)[marks.ravel()]].tolist()
    if not rows.specs[name].is_single:
        # In the column, a missing list has become an empty one.
        values = rows.values(name)
        found += [row for row in places.tolist() if is_missing(values[row])]
    return list(found)


def _unknown_values(
    feature: Watched, columns: Mapping[str, Column], owner: str
) -> list[tuple[int, object]]:
    """Those that are not in its vocabulary or, if it has none, were not in the adapted data."""
    state, layer = feature.new_state(owner), feature.layer
    if isinstance(layer, TargetEncoding):
        return _unknown_to_target(feature, layer, columns)
    if not isinstance(state, TokenCounts) or layer is None:
        return []
    column = feature.described_input(columns)
    tokens = state.update(column).tally().tokens
    places, sketch = vocabulary_places(layer, tokens), sketch_of(feature.adapted)
    if places is not None:
        unknown = set(state.plain_values(tokens.filter(places[1])))
    elif sketch is not None:
        unknown = set(state.plain_values(tokens.filter(sketch.lacks(token_hashes(tokens)))))
    else:
        return []
    if not unknown:
        return []
    return [(row, value) for row, value in tokens_by_row(state, column) if value in unknown]


def tokens_by_row(state: TokenCounts, column: Value) -> list[tuple[int, object]]:
    """Each value that `state` would count of the column, after the number of its row."""
    column = state.tokens_of(cast(Column, column))
    values = known_values(column.values).ravel().tolist()
    is_there = np.ones(len(values), bool) if column.missing is None else ~column.missing.ravel()
    items = zip(_row_of_each_value(column).tolist(), map(as_text, values), is_there, strict=True)
    return [(row, value) for row, value, there in items if there]


def _unknown_to_target(
    feature: Watched, layer: TargetEncoding, columns: Mapping[str, Column]
) -> list[tuple[int, object]]:
    """As with a cross, a new combination of known values is no fault of any one of them."""
    if len(feature.specs) > 1 or layer.resolution is not None:
        return []
    column = cast(Column, feature.described_input(columns))
    is_unknown = known_values(layer.find([to_engine(column)])[0]).ravel() == UNSEEN
    if (marks := missing_of(column)) is not None:
        is_unknown &= ~marks.ravel()
    values = known_values(column.values).ravel().tolist()
    return [(row, as_text(values[row])) for row in np.flatnonzero(is_unknown).tolist()]


def _row_of_each_value(column: Column) -> np.ndarray:
    if column.indices is not None:
        return np.asarray(column.indices[:, 0])
    rows = np.arange(column.shape[0] or 0)
    for edges in column.splits:
        rows = np.repeat(rows, np.diff(edges))
    return np.repeat(rows, np.prod(column.values.shape[1:], dtype=np.int64))
