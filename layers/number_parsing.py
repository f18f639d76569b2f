"""`NumberParsing`."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from kprep.columns import Column
from kprep.kernel.arguments import check_choice
from kprep.kernel.ops import ops_for
from kprep.kernel.parse_numbers import DECIMAL_MARKS, parse_numbers
from kprep.layers.core.base import Example, register
from kprep.layers.core.parsing import FormatSurvey, Grammar, ParsingLayer
from kprep.layers.core.tensors import BACKEND


@register
class NumberParsing(ParsingLayer):
    """Turns numbers that are written as text into floats, with NaN for blank text.

    A number may have spaces around it, a sign, an exponent, and thousands that are grouped by a
    comma or point, a space or an apostrophe. Ahead of a feature's layer, it gives float64.

    Args:
        decimal: The decimal mark, "." or ",". By default `adapt` finds the one that reads every
            number. Where both do it takes ".", and warns if that matters, as for "1,200".
        invalid: What other text gives: an "error", or a "missing" number.

    >>> layer = kprep.NumberParsing()
    >>> layer.adapt(["1,200.50", " 12 "])
    >>> keras.ops.convert_to_numpy(layer(["-3,000", "2.5e1", ""])).tolist()
    [-3000.0, 25.0, nan]
    """

    encoding_name = "parsed"
    grammar = Grammar("number", "decimal", DECIMAL_MARKS, parse_numbers, np.float64("nan"))

    def __init__(
        self, decimal: str | None = None, *, invalid: str = "error", **kwargs: Any
    ) -> None:
        super().__init__(decimal, invalid, **kwargs)
        check_choice(self.owner, "decimal", decimal, (*DECIMAL_MARKS, None))
        check_choice(self.owner, "dtype", self.dtype, ("float32", "float64"))

    @property
    def decimal(self) -> str | None:
        """The decimal mark that was given or found."""
        return self.layout_in_use

    def object_to_choice(self, survey: FormatSurvey) -> None:
        if survey.disputed:
            warnings.warn(
                f"{survey.owner} cannot tell the decimal mark from numbers like "
                f'{survey.disputed!r}, and takes ".". Settle it with NumberParsing(decimal=...).',
                stacklevel=2,
            )

    def as_output(self, result: Column) -> Column:
        with np.errstate(over="ignore"):
            values = ops_for(result.values).cast(result.values, self.dtype)
        return super().as_output(result.with_values(values, result.missing))

    @property
    def output_dtype(self) -> str:
        return BACKEND.held_dtype(self.dtype)

    def probe_values(self) -> tuple[Sequence[str], Sequence[str]]:
        marks = str.maketrans(".,", ".," if self.decimal == "." else ",.")
        usual = [
            x.translate(marks) for x in ("12", " -1,200.50 ", ".5e-3", "0.1234567890123456789")
        ]
        return usual, ["1,20", "1.20", "1e", "-", "1e999", "1 000", "9" * 40]

    @classmethod
    def examples(cls) -> Sequence[Example]:
        return [
            Example(cls(), ["1,200.50", " 12 ", None, "-.5e-3", ""]),
            Example(cls(",", invalid="missing"), [["1.200,5", "n/a"], ["−7", "1 000"]]),
        ]
