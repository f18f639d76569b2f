"""How `FeatureSpace.from_data` picks a feature for each column. docs/tables.md has the rules."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from kprep.columns import Column
from kprep.columns.features import FeatureSpec, named_columns, read_features, take_rows
from kprep.columns.layout import pad_missing_rows
from kprep.columns.numbers import is_float
from kprep.columns.strings import as_bytes
from kprep.layers.feature_space.column_names import is_id_name
from kprep.layers.feature_space.doubts import doubt_about
from kprep.layers.feature_space.features import Feature
from kprep.layers.feature_space.features import FeatureFactories as make
from kprep.shims import to_column
from kprep.shims.numpy import known_values
from kprep.stats import Moments, Quantiles
from kprep.stats.quantiles import DurationQuantiles
from kprep.stats.state import State
from kprep.stats.table import CappedCounts, TimeQuantiles

MOST_CATEGORIES = 1000
MOST_HASH_BINS = 4096
MOST_NUMBER_BINS = 64
# Above any count or price, and above the milliseconds since 1970.
ID_MAGNITUDE = 2**42
TEXT_WORDS = 4
_TEXT_SAMPLE = 1000


class Survey:
    """Gathers for each column what every encoding that suits its type would need."""

    owner = "FeatureSpace.from_data"

    def __init__(self, overrides: Mapping[str, Any]) -> None:
        self.overrides = overrides
        self.names: list[str] = []
        self.rows = 0
        self._columns: dict[str, _ColumnSurvey] = {}

    def update(self, batch: Any) -> None:
        table = named_columns(batch, self.owner)
        if not self.names and table is not None:
            self._start(list(table))
        if late := sorted(set(table or ()) - set(self.names), key=str):
            raise ValueError(
                f"{self.owner} got the columns {late}, which its first batch lacked. Give every "
                "batch the same columns."
            )
        specs = [FeatureSpec(name, "", (1,)) for name in self._columns or self.names[:1]]
        given: list[Column] = []

        def read(x: Any, owner: str) -> Column:
            # Kept, as lists of one item each and missing lists are about to look like values.
            given.append(self._read(x, owner))
            return given[-1]

        columns, _ = read_features(batch, specs, self.owner, read)
        for (name, survey), raw in zip(self._columns.items(), given, strict=False):
            is_list = (raw.from_lists and len(raw.shape) == 2) or columns[name].shape[1:] != (1,)
            survey.update(columns[name], is_list)
        self.rows += next(iter(columns.values())).shape[0] or 0

    @staticmethod
    def _read(x: Any, owner: str) -> Column:
        try:
            return to_column(x, owner)
        except TypeError as error:
            raise TypeError(f"{error} Or drop the column, with None for it in overrides.") from None

    def _start(self, names: list[str]) -> None:
        strays = [name for name in self.overrides if name not in names]
        if strays:
            raise ValueError(f"{self.owner} got overrides for {strays}. The columns are {names}.")
        if not names or not all(isinstance(name, str) for name in names):
            raise ValueError(
                f"{self.owner} got the columns {names}. Give each a string as its name."
            )
        self.names = names
        self._columns = {name: _ColumnSurvey(name) for name in names if name not in self.overrides}

    def choices(self) -> tuple[dict[str, Feature], dict[str, dict[str, State]]]:
        """A feature for each column that has values, and its states by role."""
        if not self.rows:
            raise ValueError(f"{self.owner} got no rows. Pass a table that has some.")
        empty = [name for name, survey in self._columns.items() if survey.kind is None]
        if empty:
            warnings.warn(f"{self.owner} leaves out {empty}, which hold no values.", stacklevel=3)
        for name, one in self._columns.items():
            if doubt := one.doubt():
                message = f"{self.owner} takes the column {name!r} for categories. It {doubt}"
                warnings.warn(message, stacklevel=3)
        chosen = {name: one.choice() for name, one in self._columns.items() if name not in empty}
        return {name: one[0] for name, one in chosen.items()}, {
            n: one[1] for n, one in chosen.items()
        }


class _ColumnSurvey:
    """The first batch that has a value settles a column's kind; all batches settle the rest."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.kind: str | None = None
        self.is_list = False
        self.feature: Feature | None = None
        self.states: dict[str, Any] = {}
        # Missing values ahead of the first one that is there: in lists, and as whole rows.
        self._blank_items = self._blank_rows = 0
        self._is_unsigned = self._is_categorical = False

    def update(self, column: Column, is_list: bool) -> None:
        self.is_list |= is_list
        if self.kind is None:
            if column.is_blank:
                self._blank_items += column.values.size * is_list
                self._blank_rows += column.values.size * (not is_list)
                return
            self._start(column)
        if self.is_list and not is_list and self.kind != "vector" and column.is_blank:
            # A missing list is an empty one.
            return
        if "tokens" in self.states and self.kind == "number" and not _is_whole(column):
            del self.states["tokens"]
        if not column.is_strings and column.values.dtype == np.uint64:
            # IntegerLookup holds no such id.
            self._is_unsigned |= bool((column.values >= 2**63).any())
        if self.kind == "vector" and self.feature is not None:
            column = pad_missing_rows(column, self.feature.shape)
            if column.shape[1:] != self.feature.shape:
                raise ValueError(
                    f"{column.owner} got lists of other lengths after vectors of "
                    f"{self.feature.shape[0]}. Give it a feature in overrides."
                )
        for state in self.states.values():
            state.update(column)

    def _start(self, column: Column) -> None:
        owner, name = column.owner, self.name
        if len(column.shape) != 2 or column.is_sparse:
            raise ValueError(
                f"{owner} has shape {column.shape}. Give it a feature in overrides, or None."
            )
        kind = "O" if column.is_strings else column.values.dtype.kind
        values_a_missing_row = 0 if self.is_list else 1
        self._is_categorical = column.is_categorical
        if kind in "Mm":
            self.kind = "date" if kind == "M" else "duration"
            quantiles = TimeQuantiles if kind == "M" else DurationQuantiles
            self.states = {"numbers": quantiles(owner=owner)}
        elif kind == "O" and not self.is_list and _is_text(column):
            self.kind, self.feature = "text", make.text(name=name)
            self.states = {"learn": self.feature.preprocessor.new_state()}
        elif kind in "Ob":
            self.kind = "string" if kind == "O" else "boolean"
            self.states = {"tokens": CappedCounts(owner)}
        elif self.is_list and not _is_whole(column) and pad_missing_rows(column).is_dense:
            self.kind = "vector"
            values_a_missing_row = size = pad_missing_rows(column).shape[1] or 1
            self.feature = make.float_normalized(name, size=size)
            self.states = {"learn": Moments((-1,), owner), "report": Quantiles(owner=owner)}
        else:
            self.kind = "number"
            self.states = {"numbers": Quantiles(owner=owner)}
            # Counted too, where they may turn out to be ids.
            if self.is_list or column.is_categorical or is_id_name(name) or _is_large(column):
                self.states["tokens"] = CappedCounts(owner)
        blanks = self._blank_items + self._blank_rows * values_a_missing_row
        for state in self.states.values():
            state.seen += blanks
            state.missing += blanks

    def doubt(self) -> str | None:
        if "tokens" not in self.states or self.is_list or self._is_categorical:
            return None
        return doubt_about(self.name, self.states["tokens"])

    def choice(self) -> tuple[Feature, dict[str, State]]:
        name, states = self.name, self.states
        if self.feature is not None:
            return self.feature, states
        if "tokens" in states:
            return self._categories(states["tokens"])
        numbers = states["numbers"]
        values, _ = numbers.weighted()
        if self.kind == "date":
            parts = (
                ("month", "weekday", "hour") if (values % 86_400).any() else ("month", "weekday")
            )
            return make.datetime(min(8, len(values)), parts, name), {"learn": numbers}
        bins = min(MOST_NUMBER_BINS, len(values))
        if self.kind == "duration" and (whole := numbers.in_whole_seconds(MOST_NUMBER_BINS)):
            return make.datetime(min(bins, len(whole.weighted()[0])), (), name), {"learn": whole}
        mode = "count" if self.is_list else "one_hot"
        return make.float_discretized(bins, None, mode, name, missing="bin"), {"learn": numbers}

    def _categories(self, tokens: CappedCounts) -> tuple[Feature, dict[str, State]]:
        distinct, mode = len(tokens.tally().tokens), "multi_hot" if self.is_list else "one_hot"
        is_text = self.kind == "string"
        if distinct <= MOST_CATEGORIES and not self._is_unsigned:
            category = make.string_categorical if is_text else make.integer_categorical
            return category(output_mode=mode, name=self.name), {"learn": tokens}
        hashed = make.string_hashed if is_text else make.integer_hashed
        return hashed(MOST_HASH_BINS, mode, self.name), {"report": tokens}


def _present(column: Column) -> np.ndarray:
    values = known_values(column.values)
    values = values.ravel() if column.missing is None else values[~column.missing]
    return values[~np.isnan(values)] if is_float(values.dtype) else values


def _is_whole(column: Column) -> bool:
    if column.is_strings:
        return column.is_blank
    values = _present(column)
    if values.dtype.kind in "biu":
        return True
    return bool(((np.floor(values) == values) & (np.abs(values) < 2.0**63)).all())


def _is_large(column: Column) -> bool:
    values = _present(column)
    return bool((np.abs(values.astype(np.float64)) >= ID_MAGNITUDE).mean() > 0.5)


def _is_text(column: Column) -> bool:
    """Whether strings are sentences: of several words, and mostly unlike each other."""
    if not hasattr(column.values, "reshape"):
        column = column.with_values(known_values(column.values))
    rows = (
        np.arange(column.shape[0] or 0)
        if column.missing is None
        else np.flatnonzero(~column.missing)
    )
    sample = _present(take_rows(column, rows[:: max(1, len(rows) // _TEXT_SAMPLE)])).tolist()
    words = sum(len(as_bytes(text).split()) for text in sample)
    return words >= TEXT_WORDS * len(sample) and 2 * len(set(sample)) > len(sample)
