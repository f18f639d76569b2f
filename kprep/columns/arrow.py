"""Arrow arrays, read as columns from their buffers, with no loop over rows."""

import contextlib
import math
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kprep.columns.column import CodedStrings, Column, Shape
from kprep.columns.layout import spread_rows
from kprep.columns.numbers import exact_decimals, splits_of
from kprep.columns.packed import Packed, offsets_of
from kprep.columns.tables import no_tensor_form
from kprep.columns.times import on_wall_clock

# Chunks are never joined in Arrow, whose 32-bit offsets and narrow codes can overflow there.
Arrow: TypeAlias = pa.Array | pa.ChunkedArray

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


def read_arrow(array: Arrow, owner: str) -> Column:
    kind = array.type
    if is_text(kind):
        return _read_strings(array, owner)
    if isinstance(array, pa.ChunkedArray) and array.num_chunks < 2:
        array = array.chunk(0) if array.num_chunks else pa.nulls(0, kind)
    if pa.types.is_integer(kind) or pa.types.is_boolean(kind):
        if not array.null_count:
            return Column(_numpy(array), owner)
        zero = pa.scalar(0).cast(kind)
        return Column(_numpy(array.fill_null(zero)), owner, _nulls(array))
    if pa.types.is_floating(kind):
        return Column(_numpy(array), owner, _nulls(array))
    if pa.types.is_dictionary(kind):
        column = _read_dictionary(array, owner)
        column.is_categorical = True
        return column
    if is_list(kind):
        return _read_lists(array, owner)
    if isinstance(kind, pa.FixedShapeTensorType):
        return _read_tensors(array, owner)
    if _extension_name(kind) in _RAY_TENSORS:
        return _read_even_lists(_storage(array), owner, kind.shape)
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


def _numpy(array: Arrow) -> np.ndarray:
    return array.to_numpy(zero_copy_only=False)


def _nulls(array: Arrow) -> np.ndarray | None:
    return _numpy(array.is_null()) if array.null_count else None


def _items(lists: Arrow) -> Arrow:
    """The items of the lists that are not null."""
    return pc.list_flatten(lists) if isinstance(lists, pa.ChunkedArray) else lists.flatten()


def _storage(array: Arrow) -> Arrow:
    if isinstance(array, pa.ChunkedArray):
        return pa.chunked_array([chunk.storage for chunk in array.chunks])
    return array.storage


def _plain_text(array: Arrow) -> Arrow:
    """Few Arrow functions take views, and 32-bit offsets overflow when chunks are joined."""
    wanted = pa.large_string() if array.type in _STRING_TYPES else pa.large_binary()
    return array if array.type == wanted else array.cast(wanted)


def _decoded(array: pa.DictionaryArray) -> pa.Array:
    values = array.dictionary
    return (_plain_text(values) if is_text(values.type) else takeable(values)).take(array.indices)


def _read_strings(array: Arrow, owner: str) -> Column:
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


def _read_dictionary(array: Arrow, owner: str) -> Column:
    if isinstance(array, pa.ChunkedArray):
        return read_arrow(pa.chunked_array([_decoded(chunk) for chunk in array.chunks]), owner)
    distinct, codes = array.dictionary, array.indices
    if not is_text(distinct.type) or distinct.null_count:
        return read_arrow(_decoded(array), owner)
    distinct, missing = _plain_text(distinct), _nulls(codes)
    if missing is not None:
        codes = codes.cast(pa.int64()).fill_null(len(distinct))
        distinct = pa.concat_arrays([distinct, pa.array([""], distinct.type)])
    return Column(CodedStrings(distinct, _numpy(codes).astype(np.intp, copy=False)), owner, missing)


def _read_lists(array: Arrow, owner: str) -> Column:
    if pa.types.is_fixed_size_list(array.type):
        return _read_even_lists(array, owner, (array.type.list_size,))
    column = read_arrow(_items(array), owner)
    return _in_lists(column, _numpy(pc.list_value_length(array).fill_null(0)))


def _read_even_lists(array: Arrow, owner: str, shape: tuple[int, ...]) -> Column:
    """Lists that each hold `shape` items. In a null one, every item is missing."""
    items, nulls = _items(array), _nulls(array)
    column = read_arrow(items, owner)
    if column.is_dense:
        rows = column.reshape((len(array) - array.null_count, *shape, *column.values.shape[1:]))
        return rows if nulls is None else spread_rows(rows, ~nulls)
    size = math.prod(shape)
    if nulls is not None:
        hidden = np.repeat(nulls, size)
        places = pa.array(np.cumsum(~hidden) - 1, mask=hidden)
        column = read_arrow(takeable(items).take(places), owner)
    return _in_lists(column, np.full(len(array), size))


def _in_lists(items: Column, lengths: np.ndarray) -> Column:
    items.splits, items.from_lists = (splits_of(lengths), *items.splits), True
    return items


def _read_tensors(array: Arrow, owner: str) -> Column:
    kind = array.type
    column = read_arrow(_storage(array), owner).reshape((len(array), *kind.shape))
    if not kind.permutation:
        return column
    axes = [0, *(axis + 1 for axis in kind.permutation)]
    missing = None if column.missing is None else column.missing.transpose(axes)
    return column.with_values(column.values.transpose(axes), missing)


def _read_uneven_tensors(array: Arrow, owner: str) -> Column:
    cells, shapes = _storage(array).flatten()
    rank = len(array.type.shape)
    sizes = np.zeros((len(array), rank), np.int64)
    sizes[_numpy(shapes.is_valid())] = _numpy(_items(shapes)).reshape(-1, rank)
    column = read_arrow(_items(cells), owner)
    column.splits = tuple(
        splits_of(np.repeat(sizes[:, axis], sizes[:, :axis].prod(1))) for axis in range(rank)
    )
    column.from_lists = True
    return column


def _read_extension(array: Arrow, owner: str) -> Column:
    name = array.type.extension_name
    if name in _PANDAS_FIXES:
        raise TypeError(f"{owner} got a {name} column. Convert it with {_PANDAS_FIXES[name]}.")
    column = read_arrow(_storage(array), owner)
    is_bool = name == "arrow.bool8"
    return column.with_values(column.values != 0, column.missing) if is_bool else column


def _read_decimals(array: Arrow, owner: str) -> Column:
    # Through text, as Arrow's own cast to float64 can miss the nearest float.
    text, missing = array.cast(pa.large_string()), _nulls(array)
    if array.type.scale == 0:
        for kind in (pa.int64(), pa.uint64()):
            with contextlib.suppress(pa.ArrowInvalid):
                return read_arrow(text.cast(kind), owner)
        raise ValueError(
            f"{owner} got whole decimals that 64 bits cannot hold. Pass them as strings."
        )
    floats = _numpy(text.cast(pa.float64()).drop_null())
    given = Column(exact_decimals(floats, lambda: array.drop_null().to_pylist(), owner), owner)
    return given if missing is None else spread_rows(given, ~missing)


def _read_times(array: Arrow, owner: str) -> Column:
    kind = array.type
    if pa.types.is_timestamp(kind) and kind.tz is not None:
        # The hour and the weekday that matter are those on the wall clock.
        return Column(on_wall_clock(array), owner, _nulls(array), time_zone=kind.tz)
    if pa.types.is_time(kind):
        ticks = array.cast(pa.int32() if kind.bit_width == 32 else pa.int64())
        array = ticks.cast(pa.int64()).cast(pa.duration(kind.unit))
    return Column(_numpy(array), owner, _nulls(array))


def takeable(column: Arrow) -> Arrow:
    """The same values in a type whose chunks Arrow's `take` can read and join.

    It has no kernel for views or runs, and 32-bit offsets and narrow codes can overflow.
    """
    if column.type in (pa.string(), pa.binary()) and column.nbytes < 2**30:
        return column
    if pa.types.is_run_end_encoded(column.type):
        column = pc.run_end_decode(column)
    kind = _widened(column.type, keeps_codes=True)
    wide = column if kind == column.type else column.cast(kind)
    plain = _widened(kind, keeps_codes=False)
    # Arrow cannot join dictionaries that hold a null, so those are coded afresh.
    return wide.cast(plain).cast(kind) if plain != kind and _has_null_category(wide) else wide


def _widened(kind: pa.DataType, keeps_codes: bool) -> pa.DataType:
    if kind in _STRING_TYPES or kind in _BINARY_TYPES:
        return pa.large_string() if kind in _STRING_TYPES else pa.large_binary()
    if pa.types.is_dictionary(kind):
        values = _widened(kind.value_type, keeps_codes)
        return pa.dictionary(pa.int32(), values) if keeps_codes else values
    if pa.types.is_fixed_size_list(kind):
        return pa.list_(_widened(kind.value_type, keeps_codes), kind.list_size)
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return pa.large_list(_widened(kind.value_type, keeps_codes))
    return kind


def _has_null_category(column: Arrow) -> bool:
    if is_list(column.type):
        return _has_null_category(_items(column))
    return any(chunk.dictionary.null_count for chunk in getattr(column, "chunks", [column]))
