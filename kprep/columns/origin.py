"""What training data declared beyond its values, which later input is held to."""

import functools
import json
import re
import warnings
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from datetime import datetime, timedelta
from typing import Self, TypeVar
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kprep.columns.column import CodedStrings, Column

T = TypeVar("T")
_OFFSET = re.compile(r"([+-])(\d\d):?(\d\d)?")
_OFFSET_AFTER_TIME = r"[T ][\d:.,]+(?P<offset>Z|[+-]\d\d(?::?\d\d)?)$"


@dataclass(frozen=True)
class Origin:
    """Each part is empty where the data did not declare it.

    Attributes:
        names: Those of a table's columns that were read side by side, in order.
        zones: Those of its times: names such as "Asia/Tokyo", or offsets such as "+09:00".
    """

    names: tuple[str, ...] = ()
    zones: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.names or self.zones)

    def with_names_of(self, column: Column) -> Self:
        """The first names that it meets stay."""
        return self.with_names(column.names or ())

    def with_names(self, given: Sequence[object]) -> Self:
        names = tuple(map(str, given))
        return replace(self, names=names) if len(names) > 1 and not self.names else self

    def with_zones_of(self, column: Column) -> Self:
        return replace(self, zones=tuple(sorted({*self.zones, *_zones_of(column)})))

    def merged(self, other: Self, owner: str) -> Self:
        if _places(self.names, other.names, owner) is not None:
            raise ValueError(
                f"{owner} got the columns {list(other.names)} after {list(self.names)}. Give "
                "every batch its columns in one order."
            )
        zones = tuple(sorted({*self.zones, *other.zones}))
        return replace(self, names=self.names or other.names, zones=zones)

    def in_order(self, given: Sequence[T], owner: str) -> list[T]:
        """Those of a table's column names to read, in the order of `names`."""
        places = _places(self.names, tuple(map(str, given)), owner)
        return list(given) if places is None else [given[place] for place in places]

    def lined_up(self, column: Column) -> Column:
        """The column with a table's columns in the order of `names`."""
        places = _places(self.names, _names_of(column), column.owner)
        if places is None:
            return column
        index = (slice(None), places)
        missing = None if column.missing is None else column.missing[index]
        column = column.rearranged(column.values[index], missing)
        column.names = self.names
        return column

    def warn_of_other_zones(self, column: Column) -> None:
        if not self.zones:
            return
        given = _zones_of(column)
        others = [zone for zone in given if not _shows_same_clock(zone, self.zones)]
        # pandas turns times with a zone into NumPy's, which have none, by way of UTC.
        is_bare = not given and column.is_in_numpy and column.values.dtype.kind == "M"
        if is_bare and not column.is_blank and not _shows_same_clock("UTC", self.zones):
            others = ["no zone"]
        if others:
            warnings.warn(
                f"{column.owner} learned from times in {', '.join(self.zones)}, but got them in "
                f"{', '.join(others)}. It reads the wall clock, so the same instant now gives "
                f'other features. Convert them first, as with dt.tz_convert("{self.zones[0]}").',
                stacklevel=2,
            )

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        parts = json.loads(text)
        for part in parts.values():
            if not isinstance(part, list) or not all(isinstance(x, str) for x in part):
                raise ValueError(f"its column names or time zones are {part!r}.")
        return cls(**{key: tuple(part) for key, part in parts.items()})


def _names_of(column: Column) -> tuple[str, ...]:
    return tuple(map(str, column.names or ()))


def _places(known: tuple[str, ...], given: tuple[str, ...], owner: str) -> np.ndarray | None:
    """Where each known name is among those given, or None to read them by position."""
    if not known or not given or known == given:
        return None
    places = {name: place for place, name in enumerate(given)}
    is_unique = len(places) == len(given) and len(set(known)) == len(known)
    if is_unique and places.keys() >= set(known):
        return np.array([places[name] for name in known])
    if len(known) != len(given) or _are_numbers(known) or _are_numbers(given):
        return None
    message = f"{owner} learned from the columns {list(known)}, but got {list(given)}."
    learned = set(known)
    if any(new != old and new in learned for old, new in zip(known, given, strict=True)):
        raise ValueError(f"{message} Give it those columns, or an array in their order.")
    warnings.warn(f"{message} It reads them by position.", stacklevel=2)
    return None


def _are_numbers(names: tuple[str, ...]) -> bool:
    """Whether they are what pandas calls the columns of a plain array."""
    return all(name == str(place) for place, name in enumerate(names))


def _zones_of(column: Column) -> list[str]:
    if column.time_zone is not None:
        return [column.time_zone]
    if not (column.is_strings and column.is_in_numpy):
        return []
    values = column.values
    if isinstance(values, CodedStrings):
        strings = values.in_use().distinct
    else:
        strings = pa.array(values.ravel().tolist(), pa.large_binary())
    found = pc.extract_regex(strings.cast(pa.large_binary()), _OFFSET_AFTER_TIME).drop_null()
    offsets = pc.unique(found.field("offset")).to_pylist()
    return sorted({offset.decode().replace("Z", "+00:00") for offset in offsets})


def _shows_same_clock(zone: str, known: tuple[str, ...]) -> bool:
    if _OFFSET.fullmatch(zone) or all(map(_OFFSET.fullmatch, known)):
        # A fixed offset shows one half of a zone's year.
        ours, theirs = set(_offsets(zone)), {x for one in known for x in _offsets(one)}
        return ours <= theirs or theirs <= ours
    return any(_offsets(zone) == _offsets(one) for one in known)


@functools.lru_cache(maxsize=256)
def _offsets(zone: str) -> tuple[timedelta | str | None, ...]:
    """Its distance from UTC in January and in July. A zone that is not listed equals itself."""
    if fixed := _OFFSET.fullmatch(zone):
        sign, hours, minutes = fixed.groups("0")
        return (int(f"{sign}1") * timedelta(hours=int(hours), minutes=int(minutes)),) * 2
    try:
        clock = ZoneInfo(zone)
    except (KeyError, ValueError, OSError):
        return (zone,)
    return tuple(clock.utcoffset(datetime(2025, month, 15)) for month in (1, 7))
