"""DataFrames and Arrow tables, seen as named columns."""

import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa


class Table(Mapping[Any, Any]):
    """Columns by name. Each is fetched only when asked for, so extra ones cost nothing."""

    def __init__(self, names: Sequence[Any], fetch: Callable[[int], Any]) -> None:
        self.names = list(names)
        self.fetch = fetch

    def __getitem__(self, name: object) -> Any:
        if name not in self.names:
            raise KeyError(name)
        if self.names.count(name) > 1:
            raise ValueError(f"The table has several columns named {name!r}. Rename or drop one.")
        return self.fetch(self.names.index(name))

    def __contains__(self, name: object) -> bool:
        return name in self.names

    def __iter__(self) -> Iterator[Any]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)


def as_table(data: Any) -> Table | None:
    """`data` as a `Table` if it is a DataFrame or Arrow's table, batch or structs, else None."""
    pandas = sys.modules.get("pandas")
    if pandas is not None and isinstance(data, pandas.DataFrame):
        # Not through Arrow, which would convert every column and add the index as another.
        names = data.columns.tolist()
        if data.columns.is_unique:
            return Table(names, lambda position: data[names[position]])
        return Table(names, lambda position: data.iloc[:, position])
    if pandas is not None and isinstance(data, pandas.Series):
        return None
    polars = sys.modules.get("polars")
    if polars is not None and isinstance(data, polars.DataFrame):
        # One at a time, so that an error can name the column that Arrow cannot take.
        return Table(data.columns, data.to_series)
    if polars is not None and isinstance(data, polars.Series) and data.dtype != polars.Struct:
        return None
    if isinstance(data, pa.Table | pa.RecordBatch):
        return Table(data.schema.names, data.column)
    array = as_arrow(data, "kprep")
    if array is None or not pa.types.is_struct(array.type):
        return None
    return Table([field.name for field in array.type], array.flatten().__getitem__)


def exports_arrow(data: object) -> bool:
    return hasattr(data, "__arrow_c_array__") or hasattr(data, "__arrow_c_stream__")


def as_arrow(data: Any, owner: str) -> pa.Array | pa.ChunkedArray | None:
    """`data` through Arrow's PyCapsule interface, or None if it has none."""
    if isinstance(data, pa.Array | pa.ChunkedArray):
        return data
    if not exports_arrow(data):
        return None
    polars = sys.modules.get("polars")
    is_polars = polars is not None and isinstance(data, polars.Series)
    # Polars hands over objects as their addresses.
    if is_polars and _holds_objects(data.dtype):
        raise no_tensor_form(data.dtype, owner)
    try:
        return pa.array(data) if hasattr(data, "__arrow_c_array__") else pa.chunked_array(data)
    except pa.ArrowException as error:
        if is_polars:
            raise no_tensor_form(data.dtype, owner) from error
        raise


def pandas_as_arrow(array: Any) -> pa.Array | pa.ChunkedArray | None:
    """A pandas extension array in Arrow's form, or None if Arrow has no type for its values."""
    try:
        if hasattr(array, "categories") and array.categories.inferred_type == "period":
            # pyarrow 22 reads categories through NumPy, where periods are objects.
            codes = pa.array(array.codes, mask=array.codes < 0)
            return pa.DictionaryArray.from_arrays(codes, pa.array(array.categories.array))
        return pa.array(array, from_pandas=True)
    except (pa.ArrowException, TypeError, UnicodeEncodeError):
        return None


def _holds_objects(kind: Any) -> bool:
    """Whether a Polars type is Object, or has that inside it."""
    inner = [field.dtype for field in getattr(kind, "fields", ())]
    inner += [kind.inner] if hasattr(kind, "inner") else []
    return bool(kind.is_object()) or any(map(_holds_objects, inner))


def no_tensor_form(kind: object, owner: str) -> TypeError:
    return TypeError(
        f"{owner} got a column of type {kind}, which has no tensor form. "
        "Pass numbers, strings or lists of them."
    )


def check_columns(wanted: Iterable[object], present: Collection[object], owner: str) -> None:
    absent = [name for name in wanted if name not in present]
    if absent:
        raise ValueError(
            f"{owner} found no column {', '.join(map(repr, absent))}. "
            f"The columns are {list(present)}."
        )
