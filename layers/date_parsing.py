"""`DateParsing`."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from kprep.columns.times import NOT_A_TIME
from kprep.kernel.parse_dates import USUAL_FORMATS, format_fault, parse_dates
from kprep.layers.core.base import Example, register
from kprep.layers.core.parsing import FormatSurvey, Grammar, ParsingLayer
from kprep.layers.core.tensors import BACKEND


@register
class DateParsing(ParsingLayer):
    """Turns dates that are written as text into seconds since 1970, which the date layers take.

    Without a `format`, `adapt` finds the one that reads every date, and refuses to guess where
    several do. A zone is dropped, so times are those on the wall clock. Blank text is missing,
    and in a tensor a missing time is NumPy's NaT, the least int64.

    Args:
        format: As for `strptime`, with `%Y %y %m %b %B %d %a %A %H %I %p %M %S %f %z` and English
            names. If it has no hour, a time of day may follow the date.
        invalid: What other text gives: an "error", or a "missing" time.

    >>> layer = kprep.DateParsing()
    >>> layer.adapt(["01.02.2024", "31.12.2024"])
    >>> layer.format
    '%d.%m.%Y'
    >>> keras.ops.convert_to_numpy(layer(["2.1.1970", "01.01.1970 00:01"])).tolist()
    [86400, 60]
    """

    encoding_name = "parsed"
    grammar = Grammar("date", "format", USUAL_FORMATS, parse_dates, NOT_A_TIME)

    def __init__(self, format: str | None = None, *, invalid: str = "error", **kwargs: Any) -> None:
        super().__init__(format, invalid, **kwargs)
        fault = format_fault(format) if isinstance(format, str) else "Pass a string."
        if format is not None and fault:
            raise ValueError(f"{self.owner} got format={format!r}. {fault}")

    @property
    def format(self) -> str | None:
        """The format that was given or found."""
        return self.layout_in_use

    def object_to_choice(self, survey: FormatSurvey) -> None:
        raise ValueError(
            f"{survey.owner} cannot tell day, month and year apart, as its dates fit each of "
            f"{survey.formats}. Pass the right one, as in DateParsing({survey.formats[0]!r})."
        )

    @property
    def output_dtype(self) -> str:
        return BACKEND.held_dtype("int64")

    def probe_values(self) -> tuple[Sequence[str], Sequence[str]]:
        times = [(1969, 12, 31, 23, 59, 59), (2000, 2, 29, 0, 0, 1), (2025, 9, 3, 12, 30, 0)]
        usual = [datetime(*time).replace(tzinfo=UTC).strftime(self.format or "") for time in times]
        endings = (" ", "T1:02:03.5+01:00", ", 12:15 AM", " 24:00", "0")
        return usual, [*(usual[0] + ending for ending in endings), usual[1].replace("29", "30")]

    @classmethod
    def examples(cls) -> Sequence[Example]:
        return [
            Example(cls(), ["31.12.2024", " 1.2.1969 ", "29.02.2000 11:30 PM"]),
            Example(cls("%a, %d %B %y %H%M%z"), ["Mon, 5 Feb 24 0930Z", "fri, 1 MARCH 69 2359+01"]),
        ]
