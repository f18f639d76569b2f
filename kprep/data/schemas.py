"""The `tf.TypeSpec` of each column of an Arrow, pandas, Polars or Ray schema."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf

from kprep.columns import Shape, Table, as_table
from kprep.columns.arrow import read_arrow, row_layout
from kprep.columns.layout import ragged_rank
from kprep.columns.tables import check_columns, no_tensor_form
from kprep.data import sources
from kprep.data.file_inputs import as_files
from kprep.data.typed_columns import read_batch_column, typed_array


def schema_specs(
    schema: Any, columns: str | Sequence[str] | None = None
) -> tf.TypeSpec | dict[str, tf.TypeSpec]:
    """The specs of the tensors that `to_tf` makes of any batch with this schema.

    The batch axis is None. Lists are ragged; fixed-size lists and tensors keep their shape.

    Args:
        schema: An Arrow, Polars or Ray schema, a DataFrame's `dtypes`, or the table, dataset
            or path itself. In `dtypes`, object is taken to mean strings; in a DataFrame it is
            looked at.
        columns: A list of names for a dict of those alone, or one name for its spec.

    >>> import pyarrow as pa
    >>> kprep.schema_specs(pa.schema({"xy": pa.list_(pa.float32(), 2)}))
    {'xy': TensorSpec(shape=(None, 2), dtype=tf.float32, name=None)}
    """
    if isinstance(columns, str | int):
        return column_specs(schema, [columns], "schema_specs")[columns]
    return column_specs(schema, columns, "schema_specs")


def column_specs(schema: Any, columns: Sequence[str] | None, owner: str) -> dict[str, tf.TypeSpec]:
    kinds = _kinds(schema, owner)
    names = list(kinds if columns is None else columns)
    check_columns(names, list(kinds), owner)
    return {name: _spec(kinds[name], f"{owner} column {name!r}") for name in names}


def spec_for(shape: Shape, dtype: tf.DType) -> tf.TypeSpec:
    rank = ragged_rank(shape)
    return tf.RaggedTensorSpec(shape, dtype, rank) if rank else tf.TensorSpec(shape, dtype)


def _kinds(schema: Any, owner: str) -> Mapping[str, object]:
    """Each column's type by name, or for a pandas DataFrame the column itself."""
    pandas, polars = sys.modules.get("pandas"), sys.modules.get("polars")
    schema = as_files(schema, takes_values=False)
    if sources.is_table_source(schema) and not sources.is_ray_dataset(schema):
        schema = sources.arrow_schema(schema, sources.column_names(schema))
    if pandas is not None and isinstance(schema, pandas.DataFrame):
        return as_table(schema) or {}
    if pandas is not None and isinstance(schema, pandas.Series):
        return Table(schema.index.tolist(), schema.tolist().__getitem__)
    if polars is not None and isinstance(schema, polars.DataFrame | polars.LazyFrame):
        return schema.collect_schema()
    if isinstance(schema, Mapping):
        return schema
    if sources.is_ray_dataset(schema):
        found = schema.schema()
        return {} if found is None else _kinds(found, owner)
    if hasattr(schema, "base_schema"):
        # Ray's own `types` loses those of pandas blocks that NumPy lacks.
        kinds = _kinds(schema.base_schema, owner)
        return {name: kinds[name] for name in schema.names}
    if isinstance(getattr(schema, "schema", None), pa.Schema):
        schema = schema.schema
    if hasattr(schema, "names") and hasattr(schema, "types"):
        return Table(schema.names, list(schema.types).__getitem__)
    raise TypeError(
        f"{owner} got a {type(schema).__name__}. Pass an Arrow, Polars or Ray schema, or a "
        "DataFrame's dtypes."
    )


def _spec(kind: Any, owner: str) -> tf.TypeSpec:
    if isinstance(kind, pa.DataType):
        sizes, leaf = row_layout(kind)
        # Read, not looked up, so that no second table of types can drift from the reader.
        return spec_for(
            (None, *sizes), _tf_dtype(read_arrow(pa.nulls(0, leaf), owner).values.dtype)
        )
    pandas, polars = sys.modules.get("pandas"), sys.modules.get("polars")
    if pandas is not None and isinstance(kind, pandas.Series):
        if kind.dtype == object and not len(kind):
            return _spec(kind.dtype, owner)
        column, shape = read_batch_column(kind, owner)
        return spec_for(shape or (None, *column.shape[1:]), _tf_dtype(column.values.dtype))
    if hasattr(kind, "element_shape"):
        # Ray's tensors in pandas.
        return spec_for((None, *kind.element_shape), _tf_dtype(np.dtype(kind.element_dtype)))
    if pandas is not None and isinstance(kind, pandas.api.extensions.ExtensionDtype):
        empty = pandas.Series([], dtype=kind)
    elif polars is not None and isinstance(kind, polars.DataType | polars.datatypes.DataTypeClass):
        empty = polars.Series([], dtype=kind)
    else:
        return _numpy_spec(kind, owner)
    array = typed_array(empty, owner)
    if array is None:
        raise no_tensor_form(kind, owner)
    return _spec(array.type, owner)


def _numpy_spec(kind: Any, owner: str) -> tf.TypeSpec:
    try:
        if isinstance(kind, np.dtype | type | str):
            return tf.TensorSpec([None], _tf_dtype(np.dtype(kind)))
    except TypeError as error:
        raise no_tensor_form(kind, owner) from error
    raise TypeError(f"{owner} got {kind!r}, which is not a type. Pass a schema, not its data.")


def _tf_dtype(dtype: np.dtype) -> tf.DType:
    if dtype.kind in "OSUT":
        return tf.string
    return tf.int64 if dtype.kind in "Mm" else tf.as_dtype(dtype.newbyteorder("="))
