"""The public conversions, `to_tf` and `from_tf`."""

import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from kprep.columns import Column, Shape, Table, cast_exact
from kprep.columns.layout import drop_items, missing_of, with_layout
from kprep.columns.numbers import exact_floats, is_float
from kprep.columns.tables import check_columns
from kprep.data.shaped import check_spec, checked_against_spec, shaped_tensor
from kprep.data.typed_columns import (
    batch_columns,
    in_time_unit,
    read_batch_column,
    warn_of_duration_ticks,
    warn_of_wide_decimals,
)
from kprep.shims import tensorflow as tf_shim
from kprep.shims.backend import TfTensor
from kprep.shims.frameworks import framework_of, from_column, shim, to_column
from kprep.shims.numpy import known_values
from kprep.shims.tensorflow import leave_accelerators_alone


def to_tf(
    x: Any, dtype: Any = None, spec: Any = None, *, fill: Any = None, time_unit: Any = None
) -> Any:
    """Turns a tensor of any framework, an array, a list, a table or a nest into tf tensors.

    Memory is shared where that is safe, so do not change `x` in place afterwards. A buffer that
    is misaligned, strided or read-only is copied. Sparse tensors give a `tf.SparseTensor`, and
    Arrow lists or rows of unequal length a `tf.RaggedTensor`. A table gives a dict.

    A missing number is NaN, a missing string "" and a missing list an empty row. Where there is
    no NaN, a missing item of a ragged list is dropped. Any other missing integer or boolean
    raises, unless there is a `fill`.

    Args:
        x: What to convert. Dicts, tuples and lists that hold arrays keep their structure. A list
            of plain values becomes one tensor: int64 for integers, and float64 for floats.
        dtype: The dtype to cast to, or a dict of them by column. It wins over a spec's. A float
            dtype may round; any other change raises.
        spec: The `tf.TypeSpec` to meet, or a dict of them by column, as `schema_specs` gives.
        fill: The value to put where one is missing, or a dict of them by column.
        time_unit: "s", "ms", "us" or "ns", or a dict of them by column. Times become int64 counts
            of this unit, rounded down. By default it is the column's own unit, and seconds for
            dates. A duration in a float dtype keeps its fraction.

    >>> kprep.to_tf({"ids": [[1, 2], [3]]})
    {'ids': <tf.RaggedTensor [[1, 2], [3]]>}
    >>> kprep.to_tf({"id": [7, None]}, dtype={"id": "int32"}, fill=-1)["id"].numpy()
    array([ 7, -1], dtype=int32)
    """
    leave_accelerators_alone()
    options = {"dtype": dtype, "spec": spec, "fill": fill, "time_unit": time_unit}
    return _nest_to_tf(x, options, "to_tf")


def from_tf(t: Any, backend: str | None = None) -> Any:
    """Turns a tf tensor, or a nest of them, into a backend's tensors.

    Memory is shared where that is safe, so do not change the result in place while `t` is in
    use. Sparse tensors give jax's BCOO, torch's COO or SciPy's COO. Strings give NumPy object
    arrays, and ragged tensors stay as they are. A value that jax cannot hold raises.

    Args:
        t: The tensor or nest.
        backend: "tensorflow", "jax", "torch" or "numpy". Keras's backend by default.

    >>> kprep.from_tf(tf.constant([1, 2]), "numpy")
    array([1, 2], dtype=int32)
    """
    leave_accelerators_alone()
    target: str = backend or sys.modules["keras"].backend.backend()
    shim(target)
    return _map_nest(lambda leaf: _leaf_from_tf(leaf, target), t)


def _map_nest(function: Callable[[object], object], x: Any) -> object:
    if x is None:
        return None
    if isinstance(x, Mapping):
        return {key: _map_nest(function, value) for key, value in x.items()}
    if not _is_nest(x):
        return function(x)
    return _same_container(x, [_map_nest(function, part) for part in x])


def _same_container(nest: Any, parts: list[object]) -> object:
    return type(nest)(*parts) if hasattr(nest, "_fields") else type(nest)(parts)


def _is_nest(x: object) -> bool:
    if not isinstance(x, list | tuple):
        return False
    if hasattr(x, "_fields") or (isinstance(x, tuple) and any(isinstance(p, list) for p in x)):
        return True
    for part in x:
        if isinstance(part, np.generic | str | bytes | int | float):
            return False
        if isinstance(part, Mapping) or hasattr(part, "shape"):
            return True
        if isinstance(part, list | tuple) and part:
            return _is_nest(part)
    return False


def _nest_to_tf(x: Any, options: Mapping[str, object], owner: str) -> Any:
    columns = None if framework_of(x) else batch_columns(x, owner)
    if columns is not None:
        return columns_to_tf(columns, options, owner)
    if x is None:
        return None
    if _is_nest(x):
        return _same_container(x, [_nest_to_tf(part, options, owner) for part in x])
    only = {name: _option_for_one_array(name, option, owner) for name, option in options.items()}
    return _leaf_to_tf(x, **only, owner=owner)


def columns_to_tf(
    columns: Mapping[str, object], options: Mapping[str, object], owner: str
) -> dict[str, TfTensor]:
    """Converts each column, with its share of each of `to_tf`'s options."""
    check_options(options, list(columns), owner)
    tensors = {}
    for name, column in columns.items():
        own = {key: option_for(name, option) for key, option in options.items()}
        label = f"{owner} column {name!r}"
        if isinstance(columns, Table):
            # A table's column of structs is not a nest.
            only = {key: _option_for_one_array(key, option, label) for key, option in own.items()}
            tensors[name] = _leaf_to_tf(column, **only, owner=label)
        else:
            tensors[name] = _nest_to_tf(column, own, label)
    return tensors


def check_options(options: Mapping[str, object], names: Collection[object], owner: str) -> None:
    for argument, option in options.items():
        if isinstance(option, Mapping):
            check_columns(option, names, f"{owner}, reading its {argument},")


def option_for(name: object, option: object) -> Any:
    return option.get(name) if isinstance(option, Mapping) else option


def _option_for_one_array(argument: str, option: object, owner: str) -> Any:
    if not isinstance(option, Mapping):
        return option
    if len(option) > 1:
        raise ValueError(
            f"{owner} got one array, and a {argument} for each of {list(option)}. Pass one "
            f"{argument}, or a dict of arrays."
        )
    return next(iter(option.values()), None)


def as_dtype(dtype: object, owner: str) -> tf.DType:
    try:
        return tf.as_dtype(dtype)
    except TypeError as error:
        raise TypeError(f'{owner} got dtype={dtype!r}. Pass a dtype such as "int64".') from error


def _leaf_to_tf(
    x: Any,
    dtype: tf.DType | None = None,
    spec: tf.TypeSpec | None = None,
    fill: object = None,
    time_unit: str | None = None,
    owner: str = "to_tf",
    warns_of_ticks: bool = False,
) -> TfTensor:
    if spec is not None:
        check_spec(spec, owner)
        dtype = spec.dtype if dtype is None else dtype
    dtype = None if dtype is None else as_dtype(dtype, owner)
    framework = framework_of(x)
    if framework == "tensorflow" and dtype in (None, x.dtype) and spec is None and fill is None:
        return x.read_value() if isinstance(x, tf.Variable) else x
    # NumPy's view of a jax array is read-only, and so could only be copied.
    shared = shim("jax").shared_tensor(x) if framework == "jax" else None
    if shared is not None:
        return _leaf_to_tf(shared, dtype, spec, fill, time_unit, owner)
    column, shape = (to_column(x, owner), None) if framework else read_batch_column(x, owner)
    if tf.is_symbolic_tensor(column.values):
        if fill is not None:
            raise TypeError(f"{owner} cannot fill a traced tensor. Use tf.where.")
        return checked_against_spec(tf_shim.from_column(typed_column(column, dtype)), spec, owner)
    if spec is not None and not column.is_sparse:
        shape = None if spec.shape.rank is None else tuple(spec.shape)
        if isinstance(column.values, tf.Tensor):
            column = column.with_values(known_values(column.values))
        column = with_layout(column, shape, getattr(spec, "ragged_rank", 0))
    if dtype is not None and dtype.is_floating:
        warn_of_wide_decimals(x, column)
        column = in_time_unit(column, time_unit, keeps_fractions=True)
    if warns_of_ticks and time_unit is None:
        warn_of_duration_ticks(column)
    column = _without_missing(in_time_unit(column, time_unit), dtype, fill, shape)
    return checked_against_spec(shaped_tensor(typed_column(column, dtype), shape), spec, owner)


def _without_missing(
    column: Column, dtype: tf.DType | None, fill: object, shape: Shape | None
) -> Column:
    """Fills missing values, or drops them from lists. The rest are left to `typed_column`."""
    if isinstance(column.values, tf.Tensor):
        return column
    stays_float = is_float(column.values.dtype) if dtype is None else dtype.is_floating
    if dtype is not None and dtype != tf.string and column.is_strings and column.is_blank:
        # What holds no value has whatever type its reader guessed.
        column = column.with_values(np.full(column.values.shape, np.nan))
    if stays_float and fill is None:
        return column
    missing = missing_of(column)
    if missing is None:
        return column
    if fill is not None:
        return _filled(column, missing, dtype, fill)
    in_lists = column.splits and missing.ndim == 1 and (not shape or shape[-1] is None)
    return drop_items(column, missing) if in_lists else column.with_values(column.values, missing)


def _filled(column: Column, missing: np.ndarray, dtype: tf.DType | None, fill: object) -> Column:
    filler = to_column(fill, f"{column.owner}, as its fill,")
    if filler.shape:
        raise ValueError(f"{column.owner} got fill={fill!r}. Pass one number or string.")
    if dtype is None and filler.is_strings and column.is_blank:
        dtype = tf.string
    present = known_values(
        typed_column(Column(column.values[~missing], column.owner), dtype).values
    )
    values = np.empty(missing.shape, present.dtype)
    values[~missing] = present
    values[missing] = cast_exact(filler.values, present.dtype, filler.owner)
    return column.with_values(values)


def typed_column(column: Column, dtype: tf.DType | None) -> Column:
    """The column in `dtype`, with NaN for a missing float and "" for a missing string."""
    values, owner = column.values, column.owner
    if dtype == tf.string and column.is_blank:
        return column.with_values(np.full(values.shape, "", object))
    if column.is_strings and dtype in (None, tf.string):
        return column
    if isinstance(values, tf.Tensor) and tf.is_symbolic_tensor(values):
        return column.with_values(cast_in_graph(values, dtype, owner))
    values = known_values(values)
    if values.dtype.kind in "Mm":
        values = values.view(np.int64)
    target = values.dtype if dtype is None else np.dtype(dtype.as_numpy_dtype)
    if column.missing is not None and column.missing.any():
        if not is_float(target):
            raise ValueError(
                f"{owner} got a missing value, which {target} cannot hold. Pass a fill for "
                "it, or a float dtype to get NaN."
            )
        values = np.where(column.missing, np.nan, exact_floats(values, owner))
    return column.with_values(cast_exact(values, target, owner))


def cast_in_graph(values: tf.Tensor, dtype: tf.DType, owner: str) -> tf.Tensor:
    if tf.string in (values.dtype, dtype):
        raise TypeError(f"{owner} cannot turn {values.dtype.name} into {dtype.name}.")
    cast = tf.cast(values, dtype)
    if dtype.is_floating or dtype.is_complex:
        return cast
    same = tf.reduce_all(tf.cast(cast, values.dtype) == values)
    if tf.bool not in (values.dtype, dtype):
        same &= tf.reduce_all((tf.cast(cast, tf.float32) < 0) == (tf.cast(values, tf.float32) < 0))
    check = tf.debugging.Assert(same, [f"{owner} got a value that {dtype.name} cannot hold."])
    with tf.control_dependencies([check]):
        return tf.identity(cast)


def _leaf_from_tf(t: TfTensor, backend: str) -> object:
    t = _leaf_to_tf(t, owner="from_tf")
    if backend == "tensorflow":
        return t
    column = to_column(t, "from_tf")
    if tf.is_symbolic_tensor(column.values):
        raise TypeError("from_tf got a traced tensor, which has no values. Call it eagerly.")
    # TensorFlow caches its scalars, so one that was changed in place would come back changed.
    is_shareable = column.is_dense and not column.is_strings and column.values.size > 1
    if is_shareable and backend in ("jax", "torch") and not t.dtype.is_complex:
        return shim(backend).from_tensor(t)
    return from_column(column.with_values(np.array(column.values)), backend)
