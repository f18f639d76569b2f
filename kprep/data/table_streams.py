"""Streams of Arrow tables: cut to one size, shuffled, or joined whatever their types."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kprep.columns.arrow import is_list, takeable

BLOCK_ROWS = 2**16
# A shuffle mixes this many rows, or fewer if they take this many bytes.
SHUFFLED_ROWS = 2**18
_SHUFFLED_BYTES = 2**27
# It reads this many files or row groups side by side.
SHUFFLED_PIECES = 8

Block = TypeVar("Block")


def rebatched(tables: Iterable[pa.Table], size: int) -> Iterator[pa.Table]:
    """The same rows in tables of `size`, but for the last."""
    parts: list[pa.Table] = []
    held = 0
    for table in tables:
        start = 0
        while start < table.num_rows:
            parts.append(table.slice(start, size - held))
            start += parts[-1].num_rows
            held += parts[-1].num_rows
            if held == size:
                yield joined(parts)
                parts, held = [], 0
    if parts:
        yield joined(parts)


def shuffled(tables: Iterable[pa.Table], rng: np.random.Generator) -> Iterator[pa.Table]:
    """The same rows, mixed in a buffer. Half of a full buffer stays, to mix with what follows."""
    parts: list[pa.Table] = []
    rows = size = 0
    for given in tables:
        table = pa.table(list(map(_mixable, given.columns)), names=given.column_names)
        parts.append(table)
        rows, size = rows + table.num_rows, size + table.nbytes
        if rows >= SHUFFLED_ROWS or size >= _SHUFFLED_BYTES:
            buffer, order = joined(parts), rng.permutation(rows)
            parts = [buffer.take(order[: rows // 2])]
            leaving = buffer.take(order[rows // 2 :])
            del buffer
            rows, size = parts[0].num_rows, parts[0].nbytes
            yield leaving
    if rows:
        yield joined(parts).take(rng.permutation(rows))


def in_turns(readers: Iterator[Iterator[Block]]) -> Iterator[Block]:
    """A block from each of a few readers in turn, opening another as one ends."""
    active = list(itertools.islice(readers, SHUFFLED_PIECES))
    while active:
        reader = active.pop(0)
        block = next(reader, None)
        if block is None:
            active.extend(itertools.islice(readers, 1))
        else:
            active.append(reader)
            yield block


def _mixable(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """`take` joins the chunks' dictionaries, which fails on narrow codes, nulls and in lists."""
    column = takeable(column)
    kind = _decoded_type(column.type)
    return column if kind == column.type else column.cast(kind)


def _decoded_type(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_dictionary(kind):
        # Repeated strings may pass the 2 GB that 32-bit offsets reach.
        is_string = pa.types.is_string(kind.value_type)
        return pa.large_string() if is_string else _decoded_type(kind.value_type)
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_decoded_type(field.type)) for field in kind])
    if not is_list(kind) or (items := _decoded_type(kind.value_type)) == kind.value_type:
        return kind
    is_fixed = pa.types.is_fixed_size_list(kind)
    return pa.list_(items, kind.list_size) if is_fixed else pa.large_list(items)


def has_values(x: pa.DataType | pa.Array | pa.ChunkedArray) -> bool:
    """Whether a type can hold, or a column does hold, more than nulls, NaNs and empty lists."""
    if isinstance(x, pa.DataType):
        return has_values(x.value_type) if is_list(x) else not pa.types.is_null(x)
    if is_list(x.type):
        return has_values(pc.list_flatten(x))
    if x.type in (pa.float32(), pa.float64()):
        return bool(pc.any(pc.invert(pc.is_nan(x))).as_py())
    return bool(x.null_count < len(x))


def common_type(one: pa.DataType, other: pa.DataType) -> pa.DataType | None:
    """The type that holds both, if there is one."""
    for pair in ((one, other), map(_decoded_type, (one, other))):
        try:
            schemas = [pa.schema({"x": kind}) for kind in pair]
            return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
        except (pa.ArrowInvalid, pa.ArrowTypeError):
            continue
    return None


def as_type(column: pa.Array | pa.ChunkedArray, kind: pa.DataType) -> pa.Array | pa.ChunkedArray:
    """A safe cast. A column that holds no value has whatever type was guessed, and takes any."""
    if column.type == kind:
        return column
    if not has_values(column) and not (is_list(column.type) and is_list(kind)):
        return pa.nulls(len(column), kind)
    return column.cast(kind)


def joined(tables: Sequence[pa.Table]) -> pa.Table:
    """One table of all the rows. Ray types each block by itself, so types may have to widen."""
    if len(tables) == 1:
        return tables[0]
    if all(table.schema == tables[0].schema for table in tables):
        return pa.concat_tables(tables)
    names = dict.fromkeys(name for table in tables for name in table.column_names)
    return pa.table({name: _joined_column(name, tables) for name in names})


def _joined_column(name: str, tables: Sequence[pa.Table]) -> pa.ChunkedArray:
    parts = [
        t[name] if name in t.column_names else pa.chunked_array([pa.nulls(len(t))]) for t in tables
    ]
    kinds = [part.type for part in parts if has_values(part)] or [parts[0].type]
    kind: pa.DataType | None = kinds[0]
    for other in kinds[1:]:
        kind = None if kind is None else common_type(kind, other)
    with contextlib.suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
        if kind is not None:
            cast = [as_type(chunk, kind) for part in parts for chunk in part.chunks]
            return pa.chunked_array(cast, kind)
    raise ValueError(
        f"kprep got blocks that differ in type in column {name!r}: "
        f"{', '.join(dict.fromkeys(map(str, kinds)))}. Cast it to one type."
    )
