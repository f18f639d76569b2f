"""Lists, NumPy, pandas, Polars and Arrow data, read into one form.

Nothing here imports TensorFlow, so a worker that only gathers statistics starts quickly.
"""

from kprep.columns.column import Array, CodedStrings, Column, Shape
from kprep.columns.numbers import cast_exact, empty_aligned
from kprep.columns.read import read_column
from kprep.columns.tables import Table, as_table

__all__ = [
    "Array",
    "CodedStrings",
    "Column",
    "Shape",
    "Table",
    "as_table",
    "cast_exact",
    "empty_aligned",
    "read_column",
]
