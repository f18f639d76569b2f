"""The index that pandas writes into a file, as if it were a column."""

import re

import pyarrow as pa

# Its names in Parquet and Arrow, and in a CSV file that pandas has read back.
_UNNAMED = re.compile(r"__index_level_\d+__|Unnamed: 0(\.\d+)?")


def is_unnamed_index(name: object) -> bool:
    return isinstance(name, str) and _UNNAMED.fullmatch(name) is not None


def index_columns(schema: pa.Schema) -> list[str]:
    """The columns that were the index of the DataFrame, named or not."""
    saved = (schema.pandas_metadata or {}).get("index_columns", ())
    return [name for name in schema.names if name in saved]
