"""Texts to seconds since 1970, by a format in the style of `strptime`."""

import re
from collections.abc import Sequence

import numpy as np

from kprep.columns import Array
from kprep.kernel.characters import Characters, PointTable, is_among, is_digit
from kprep.kernel.dates import DAY, date_part, days_since_1970

_MONTHS = (
    *("january", "february", "march", "april", "may", "june", "july", "august"),
    *("september", "october", "november", "december"),
)
_WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
# What each directive reads.
_FIELDS = {
    **{"%Y": "year", "%y": "year", "%m": "month", "%b": "month", "%B": "month", "%d": "day"},
    **{"%a": "weekday", "%A": "weekday", "%H": "hour", "%I": "hour", "%p": "half"},
    **{"%M": "minute", "%S": "second", "%f": "fraction", "%z": "zone"},
}
_TWO_DIGITS = ("%y", "%m", "%d", "%H", "%I", "%M", "%S")
_TOKEN = re.compile(r"%.?|\s+|.", re.DOTALL)
_SPACES = " \t\u00a0\u202f"
_LONGEST_FORMAT = 64
_ORDERS = ("%Y %m %d", "%d %m %Y", "%m %d %Y", "%d %m %y", "%m %d %y", "%y %m %d")
# Those that `adapt` chooses among.
USUAL_FORMATS = (
    *(order.replace(" ", mark) for order in _ORDERS for mark in "-/."),
    *("%Y%m%d", "%d %b %Y", "%d-%b-%Y", "%d/%b/%Y", "%d-%b-%y", "%b %d, %Y", "%b %d %Y"),
)


def format_fault(layout: str) -> str | None:
    """What is wrong with a format, if anything."""
    directives = [token for token in _TOKEN.findall(layout) if token[0] == "%" and token != "%%"]
    fields = [_FIELDS.get(token) for token in directives]
    if None in fields or len(layout) > _LONGEST_FORMAT:
        return f"Use up to {_LONGEST_FORMAT} characters, and the directives {' '.join(_FIELDS)}."
    if len(set(fields)) < len(fields) or "year" not in fields:
        return "Give a year, and no part twice."
    return "Use %I and %p together." if ("%I" in directives) != ("%p" in directives) else None


def parse_dates(text: Characters, layout: str) -> tuple[Array, Array]:
    """Each trimmed string's time on its own wall clock, and whether it is written in `layout`.

    If that has no hour, a time of day may follow the date.
    """
    cursor, tokens = _Cursor(text), _TOKEN.findall(layout.strip())
    ops, zero = text.ops, text.ops.zeros_like(text.lengths)
    parts = {"month": zero + 1, "day": zero + 1, "hour": zero, "minute": zero, "second": zero}
    for place, token in enumerate(tokens):
        # With nothing between two numbers, only their widths tell them apart.
        is_packed = (
            sum(x in ("%Y", *_TWO_DIGITS) for x in tokens[max(place - 1, 0) : place + 2]) > 1
        )
        if (value := _read(cursor, token, is_packed)) is not None:
            parts[_FIELDS[token]] = value
    if not {"%H", "%I"} & set(tokens):
        parts |= _read_any_time(cursor)
    year, month, day, hour = (parts[name] for name in ("year", "month", "day", "hour"))
    half = parts.get("half", zero - 1)
    cursor.require((half < 0) | (hour >= 1) & (hour <= 12))
    hour = ops.where(half < 0, hour, hour % 12 + half * 12)
    midnight = days_since_1970(year, month, day) * DAY
    # A day that its month lacks runs into another.
    cursor.require((date_part(midnight, "day") == day - 1) & (month >= 1) & (month <= 12))
    cursor.require((year >= 1) & (hour < 24) & (parts["minute"] < 60) & (parts["second"] < 60))
    seconds = midnight + hour * 3600 + parts["minute"] * 60 + parts["second"]
    return seconds, cursor.is_sound & ~cursor.has_more()


class _Cursor:
    """A place in each string. Where a method takes `when`, it acts on the marked strings alone."""

    def __init__(self, text: Characters) -> None:
        points, self.ops = text.points, text.ops
        is_capital = (points >= ord("A")) & (points <= ord("Z"))
        self._text = text.with_points(self.ops.where(is_capital, points + 32, points))
        self._place, self._end = text.splits[:-1], text.splits[1:]
        self.is_sound = self.everywhere = self._place <= self._end

    def has_more(self) -> Array:
        return self._place < self._end

    def peek(self, ahead: int = 0) -> Array:
        places = self._place + ahead
        return self._text.at(places, places < self._end)

    def require(self, marks: Array, when: Array | None = None) -> None:
        self.is_sound = self.is_sound & (marks if when is None else marks | ~when)

    def advance(self, steps: Array) -> None:
        self._place = self._place + self.ops.cast(steps, np.int64)

    def take(self, choices: str, when: Array | None = None) -> Array:
        """Passes the next character if it is one of `choices`, and says where it was."""
        found = is_among(self.peek(), choices)
        found = found if when is None else found & when
        self.advance(found)
        return found

    def take_word(self, word: str) -> Array:
        found = self.everywhere
        for ahead, letter in enumerate(word):
            found = found & (self.peek(ahead) == ord(letter))
        self.advance(self.ops.cast(found, np.int64) * len(word))
        return found

    def number(self, least: int, most: int, when: Array | None = None) -> Array:
        ops, goes_on = self.ops, self.everywhere if when is None else when
        value = count = ops.zeros_like(self._place)
        for ahead in range(most):
            point = self.peek(ahead)
            goes_on = goes_on & is_digit(point)
            value = ops.where(goes_on, value * 10 + (point - ord("0")), value)
            count = count + ops.cast(goes_on, np.int64)
        self.require(count >= least, when)
        self.advance(count)
        return value

    def name(self, names: Sequence[str]) -> Array:
        """The place of a name among `names`, written whole or as its first three letters."""
        ops, longest = self.ops, max(map(len, names))
        keys = {int(_key(*map(ord, name[:3]))): place for place, name in enumerate(names)}
        found = PointTable(keys, -1)[_key(*map(self.peek, range(3)))]
        self.require(found >= 0)
        found, is_whole = ops.maximum(found, np.int64(0)), self.everywhere
        lengths = ops.gather(np.array(list(map(len, names)), np.int64), found)
        for ahead in range(3, longest):
            letters = np.array([ord(name.ljust(longest)[ahead]) for name in names], np.int64)
            is_same = self.peek(ahead) == ops.gather(letters, found)
            is_whole = is_whole & (is_same | (lengths <= ahead))
        self.advance(ops.where(is_whole, lengths, np.int64(3)))
        return found


def _key(first: Array, second: Array, third: Array) -> Array:
    return (first * 2**21 + second) * 2**21 + third


def _read(cursor: _Cursor, token: str, is_packed: bool) -> Array | None:
    """Passes one part of a format, and gives its value if it has one that counts."""
    if token == "%Y":
        return cursor.number(4, 4)
    if token == "%y":
        # As in POSIX, the years are 1969 to 2068.
        return (cursor.number(2, 2) + 31) % 100 + 1969
    if token in _TWO_DIGITS:
        return cursor.number(1 + is_packed, 2)
    if token in ("%b", "%B"):
        return cursor.name(_MONTHS) + 1
    if token == "%p":
        half = _read_half(cursor)
        cursor.require(half >= 0)
        return half
    if token in ("%a", "%A"):
        cursor.name(_WEEKDAYS)
    elif token == "%f":
        cursor.number(1, 9)
    elif token == "%z":
        cursor.require(_pass_zone(cursor))
    elif token.isspace():
        # A second space may pad a number.
        cursor.require(cursor.take(_SPACES) | cursor.take(_SPACES))
    else:
        cursor.require(cursor.take(token.lower() if token.isascii() else token))
    return None


def _read_half(cursor: _Cursor) -> Array:
    """0 for AM, 1 for PM, and -1 for neither."""
    is_early = cursor.take_word("am")
    is_late = cursor.take_word("pm")
    cursor.require(~(is_early & is_late))
    return cursor.ops.cast(is_early, np.int64) + cursor.ops.cast(is_late, np.int64) * 2 - 1


def _pass_zone(cursor: _Cursor) -> Array:
    is_named = cursor.take("z") | cursor.take_word("utc") | cursor.take_word("gmt")
    is_offset = cursor.take("+-")
    cursor.number(2, 2, is_offset)
    has_minutes = cursor.take(":", is_offset) | is_offset & is_digit(cursor.peek())
    cursor.number(2, 2, has_minutes)
    return is_named | is_offset


def _read_any_time(cursor: _Cursor) -> dict[str, Array]:
    """What may follow a date, as in "T23:59:59.5+01:00" or ", 1:30 PM"."""
    has_time = cursor.has_more()
    cursor.take(",")
    cursor.require(cursor.take("t" + _SPACES), has_time)
    hour = cursor.number(1, 2, has_time)
    cursor.require(cursor.take(":"), has_time)
    minute = cursor.number(2, 2, has_time)
    has_seconds = cursor.take(":")
    second = cursor.number(2, 2, has_seconds)
    cursor.number(1, 9, cursor.take(".,", has_seconds))
    cursor.take(_SPACES)
    half = _read_half(cursor)
    cursor.take(_SPACES)
    _pass_zone(cursor)
    return {"hour": hour, "minute": minute, "second": second, "half": half}
