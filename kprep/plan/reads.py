"""What a layer declares about its input."""

from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from kprep.columns import Array, CodedStrings, Column, Shape
from kprep.columns.layout import dense_if_even
from kprep.columns.times import as_seconds
from kprep.kernel.arguments import check_choice
from kprep.kernel.ids import as_integers
from kprep.kernel.scale import as_numbers
from kprep.stats.text import as_texts

_USUAL_DTYPES = {
    "strings": "string",
    "integers": "int64",
    "numbers": "float32",
    "times": "int64",
    "any": "string",
}


@dataclass(frozen=True)
class Reads:
    """The input that a layer takes. Anything else is refused before its rule runs.

    Attributes:
        kind: "strings"; "integers", which whole floats become; "numbers"; "times", which become
            integer seconds since 1970; or "any", to get the input as it is.
        dtype: What to assume where no input shows it, as in an export with no example.
        shape: Likewise, the shape of one row.
        one_a_row: Whether a row is a single value, and never a list.
        several: Whether it takes a list of separate inputs, as a cross does.
        vectors: Whether lists of one length are the rows of a matrix.
    """

    kind: str = "any"
    dtype: str = ""
    shape: Shape = (1,)
    one_a_row: bool = False
    several: bool = False
    vectors: bool = False

    def __post_init__(self) -> None:
        check_choice("Reads", "kind", self.kind, tuple(_USUAL_DTYPES))
        object.__setattr__(self, "dtype", self.dtype or _USUAL_DTYPES[self.kind])

    @property
    def required_dtype(self) -> str | None:
        """The dtype to read a file as, or None if its values may choose."""
        return None if self.kind == "any" else self.dtype

    def convert(self, column: Column) -> tuple[Column, Array | None]:
        """The column as this kind, and for XLA, which cannot raise, marks on its bad values."""
        kind = self.kind
        if self.vectors and column.splits:
            # Arrow holds vectors as lists.
            column = dense_if_even(column)
        if kind == "any":
            return column, None
        if kind == "strings":
            return as_texts(column), None
        if kind == "numbers":
            return as_numbers(column), None
        if kind == "times" and _is_known(column.values):
            column = as_seconds(column)
        elif kind == "times" and column.is_strings:
            raise TypeError(
                f"{column.owner} got strings in a graph, which cannot read them as times. Pass "
                "integer seconds since 1970, or call the layer ahead of the graph."
            )
        return as_integers(column)


def _is_known(values: Array) -> bool:
    is_eager = isinstance(values, tf.Tensor) and not tf.is_symbolic_tensor(values)
    return is_eager or isinstance(values, np.ndarray | CodedStrings)
