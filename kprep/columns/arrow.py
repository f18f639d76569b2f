"""Arrow arrays, read as columns from their buffers, with no loop over rows."""

import math

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kprep.columns.column import CodedStrings, Column, Shape
from kprep.columns.numbers import splits_of
from kprep.columns.packed import Packed, offsets_of
from kprep.columns.tables import no_tensor_form
from kprep.columns.times import on_wall_clock

# Below this many strings, finding the distinct ones costs more than it saves.
_WORTH_CODING = 256
# Smaller chunks of strings are quicker to join than to work on one by one.
_LEAST_CHUNK = 2**13
_STRING_TYPES = (pa.string(), pa.large_string(), pa.string_view())
_BINARY_TYPES = (pa.binary(), pa.large_binary(), pa.binary_view())
# Ray's types are told by name, so that reading them needs no import of Ray.
_RAY_TENSORS = ("ray.data.arrow_tensor", "ray.data.arrow_tensor_v2")
_RAY_UNEVEN_TENSOR = "ray.data.arrow_variable_shaped_tensor"
_RAY_OBJECT = "ray.data.arrow_pickled_object"
# What these store is not what they mean, so each has a call that turns it into that.
_PANDAS_FIXES = {"pandas.period": ".dt.to_timestamp()", "pandas.interval": ".astype(str)"}


def read_arrow(array: pa.Array | pa.ChunkedArray, owner: str) -> Column:
    kind = array.type
    if is_text(kind):
        return _read_strings(array, owner)
    if isinstance(array, pa.ChunkedArray):
        array = array.chunk(0) if array.num_chunks == 1 else _combined(array)
        return read_arrow(array, owner)
    if pa.types.is_integer(kind) or pa.types.is_boolean(kind):
        if not array.null_count:
            return Column(_numpy(array), owner)
        zero = pa.scalar(0).cast(kind)
        return Column(_numpy(array.fill_null(zero)), owner, _nulls(array))
    if pa.types.is_floating(kind):
        return Column(_numpy(array), owner, _nulls(array))
    if pa.types.is_dictionary(kind):
        return _read_dictionary(array, owner)
    if is_list(kind):
        return _read_lists(array, owner)
    if isinstance(kind, pa.FixedShapeTensorType):
        return _read_tensors(array, owner)
    if _extension_name(kind) in _RAY_TENSORS:
        return _read_ray_tensors(array, owner)
    if _extension_name(kind) == _RAY_UNEVEN_TENSOR:
        return _read_uneven_tensors(array, owner)
    if _extension_name(kind) not in (None, _RAY_OBJECT):
        return _read_extension(array, owner)
    if pa.types.is_null(kind):
        return Column(np.full(len(array), np.nan), owner, np.ones(len(array), bool))
    if pa.types.is_decimal(kind):
        return _read_decimals(array, owner)
    if pa.types.is_temporal(kind) and not pa.types.is_interval(kind):
        return _read_times(array, owner)
    if pa.types.is_run_end_encoded(kind):
        return read_arrow(pc.run_end_decode(array), owner)
    raise no_tensor_form(kind, owner)


def row_layout(kind: pa.DataType) -> tuple[Shape, pa.DataType]:
    """The shape of one row of a column, with None where it varies, and the type of its values."""
    name = _extension_name(kind)
    if pa.types.is_dictionary(kind) or pa.types.is_run_end_encoded(kind):
        return row_layout(kind.value_type)
    if is_list(kind):
        sizes = [kind.list_size if pa.types.is_fixed_size_list(kind) else None]
    elif isinstance(kind, pa.FixedShapeTensorType):
        sizes = [kind.shape[axis] for axis in kind.permutation or range(len(kind.shape))]
    elif name in (*_RAY_TENSORS, _RAY_UNEVEN_TENSOR):
        sizes = list(kind.shape)
    elif name is not None and is_list(kind.storage_type):
        return row_layout(kind.storage_type)
    else:
        return (), kind
    inner, leaf = row_layout(kind.value_type)
    return (*sizes, *inner), leaf


def _extension_name(kind: pa.DataType) -> str | None:
    return kind.extension_name if isinstance(kind, pa.BaseExtensionType) else None


def is_text(kind: pa.DataType) -> bool:
    return kind in _STRING_TYPES or kind in _BINARY_TYPES or pa.types.is_fixed_size_binary(kind)


def is_list(kind: pa.DataType) -> bool:
    return (
        pa.types.is_list(kind)
        or pa.types.is_large_list(kind)
        or pa.types.is_fixed_size_list(kind)
        or pa.types.is_list_view(kind)
        or pa.types.is_large_list_view(kind)
    )


def _numpy(array: pa.Array | pa.ChunkedArray) -> np.ndarray:
    return array.to_numpy(zero_copy_only=False)


def _nulls(array: pa.Array | pa.ChunkedArray) -> np.ndarray | None:
    return _numpy(array.is_null()) if array.null_count else None


def _combined(array: pa.ChunkedArray) -> pa.Array:
    if not array.num_chunks:
        return pa.nulls(0, array.type)
    if pa.types.is_dictionary(array.type):
        # Narrow codes can overflow when dictionaries are joined, and nulls in them cannot be.
        return pa.concat_arrays([_decoded(chunk) for chunk in array.chunks])
    return array.combine_chunks()


def _plain_text(array: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Few Arrow functions take views, and 32-bit offsets overflow when chunks are joined."""
    wanted = pa.large_string() if array.type in _STRING_TYPES else pa.large_binary()
    return array if array.type == wanted else array.cast(wanted)


def _decoded(array: pa.DictionaryArray) -> pa.Array:
    values = array.dictionary
    return (_plain_text(values) if is_text(values.type) else takeable(values)).take(array.indices)


def _read_strings(array: pa.Array | pa.ChunkedArray, owner: str) -> Column:
    array = _plain_text(array)
    if len(array) < _WORTH_CODING:
        values, missing = _numpy(array), _nulls(array)
        if missing is not None:
            values[missing] = ""
        return Column(values, owner, missing)
    if isinstance(array, pa.ChunkedArray) and len(array) < _LEAST_CHUNK * array.num_chunks:
        array = array.combine_chunks()
    chunks = [_nulls_as_empty(chunk) for chunk in getattr(array, "chunks", [array])]
    return Column(CodedStrings.of(Packed(pa.chunked_array(chunks)), -1), owner, _nulls(array))


def _nulls_as_empty(strings: pa.Array) -> pa.Array:
    if not strings.null_count:
        return strings
    offsets, nulls = offsets_of(strings), np.flatnonzero(_numpy(strings.is_null()))
    # A null may hide any bytes, but seldom does.
    if (offsets[nulls] != offsets[nulls + 1]).any():
        return strings.fill_null(pa.scalar("", strings.type))
    buffers = [None, *strings.buffers()[1:]]
    return pa.Array.from_buffers(strings.type, len(strings), buffers, offset=strings.offset)


def _read_dictionary(array: pa.DictionaryArray, owner: str) -> Column:
    distinct, codes = array.dictionary, array.indices
    if not is_text(distinct.type) or distinct.null_count:
        return read_arrow(_decoded(array), owner)
    distinct, missing = _plain_text(distinct), _nulls(codes)
    if missing is not None:
        codes = codes.cast(pa.int64()).fill_null(len(distinct))
        distinct = pa.concat_arrays([distinct, pa.array([""], distinct.type)])
    return Column(CodedStrings(distinct, _numpy(codes).astype(np.intp, copy=False)), owner, missing)


def _read_lists(array: pa.Array, owner: str) -> Column:
    kind = array.type
    if pa.types.is_fixed_size_list(kind):
        size = kind.list_size
        # Unlike flatten(), this keeps the cells of null rows, so that the others stay in place.
        items = array.values.slice(array.offset * size, len(array) * size)
        if array.null_count:
            hidden = np.repeat(_numpy(array.is_null()), size)
            items = takeable(items).take(pa.array(np.arange(len(items)), mask=hidden))
        column = read_arrow(items, owner)
        if column.is_dense:
            return column.reshape((len(array), size, *column.values.shape[1:]))
        lengths = np.full(len(array), size)
    else:
        column = read_arrow(array.flatten(), owner)
        lengths = _numpy(pc.list_value_length(array).fill_null(0))
    column.splits = (splits_of(lengths), *column.splits)
    column.from_lists = True
    return column


def _read_tensors(array: pa.ExtensionArray, owner: str) -> Column:
    kind = array.type
    column = read_arrow(array.storage, owner).reshape((len(array), *kind.shape))
    if not kind.permutation:
        return column
    axes = [0, *(axis + 1 for axis in kind.permutation)]
    missing = None if column.missing is None else column.missing.transpose(axes)
    return column.with_values(column.values.transpose(axes), missing)


def _read_ray_tensors(array: pa.ExtensionArray, owner: str) -> Column:
    shape = array.type.shape
    cells = array.storage.flatten()
    if array.null_count:
        # A null row has no cells, and the others must stay in place.
        hidden = np.repeat(_numpy(array.is_null()), math.prod(shape))
        cells = takeable(cells).take(pa.array(np.cumsum(~hidden) - 1, mask=hidden))
    return read_arrow(cells, owner).reshape((len(array), *shape))


def _read_uneven_tensors(array: pa.ExtensionArray, owner: str) -> Column:
    cells, shapes = array.storage.flatten()
    rank = len(array.type.shape)
    sizes = np.zeros((len(array), rank), np.int64)
    sizes[_numpy(shapes.is_valid())] = _numpy(shapes.flatten()).reshape(-1, rank)
    column = read_arrow(cells.flatten(), owner)
    column.splits = tuple(
        splits_of(np.repeat(sizes[:, axis], sizes[:, :axis].prod(1))) for axis in range(rank)
    )
    column.from_lists = True
    return column


def _read_extension(array: pa.ExtensionArray, owner: str) -> Column:
    name = array.type.extension_name
    if name in _PANDAS_FIXES:
        raise TypeError(f"{owner} got a {name} column. Convert it with {_PANDAS_FIXES[name]}.")
    column = read_arrow(array.storage, owner)
    is_bool = name == "arrow.bool8"
    return column.with_values(column.values != 0, column.missing) if is_bool else column


def _read_decimals(array: pa.Array, owner: str) -> Column:
    # Through text, as Arrow's own cast to float64 can miss the nearest float.
    text = array.cast(pa.string())
    if array.type.scale != 0:
        return read_arrow(text.cast(pa.float64()), owner)
    try:
        return read_arrow(text.cast(pa.int64()), owner)
    except pa.ArrowInvalid as error:
        raise ValueError(
            f"{owner} got whole decimals that 64 bits cannot hold. Pass them as strings."
        ) from error


def _read_times(array: pa.Array, owner: str) -> Column:
    kind = array.type
    if pa.types.is_timestamp(kind) and kind.tz is not None:
        # The hour and the weekday that matter are those on the wall clock.
        return Column(on_wall_clock(array), owner, _nulls(array))
    if pa.types.is_time(kind):
        ticks = array.view(pa.int32() if kind.bit_width == 32 else pa.int64())
        array = ticks.cast(pa.int64()).view(pa.duration(kind.unit))
    return Column(_numpy(array), owner, _nulls(array))


def takeable(column: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Arrow's `take` has no kernel for views or runs."""
    if pa.types.is_run_end_encoded(column.type):
        column = pc.run_end_decode(column)
    kind = _without_views(column.type)
    return column if kind == column.type else column.cast(kind)


def _without_views(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_string_view(kind):
        return pa.large_string()
    if pa.types.is_binary_view(kind):
        return pa.large_binary()
    if pa.types.is_dictionary(kind):
        return pa.dictionary(kind.index_type, _without_views(kind.value_type), kind.ordered)
    if pa.types.is_fixed_size_list(kind):
        return pa.list_(kind.value_field.with_type(_without_views(kind.value_type)), kind.list_size)
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        make = pa.list_ if pa.types.is_list(kind) else pa.large_list
        return make(kind.value_field.with_type(_without_views(kind.value_type)))
    return kind
