"""Streams of Arrow tables, cut to one size or shuffled."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from kprep.columns.arrow import takeable

BLOCK_ROWS = 2**16
# A shuffle mixes this many rows, or fewer if they take this many bytes.
SHUFFLED_ROWS = 2**18
_SHUFFLED_BYTES = 2**27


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
        table = pa.table(list(map(takeable, given.columns)), names=given.column_names)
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


def joined(tables: Sequence[pa.Table]) -> pa.Table:
    """One table of all the rows. Ray types each block by itself, so types may have to widen."""
    if len(tables) == 1:
        return tables[0]
    try:
        return pa.concat_tables(tables, promote_options="permissive")
    except (pa.ArrowInvalid, pa.ArrowTypeError) as error:
        raise ValueError(
            f"kprep got blocks whose columns differ in type: {error}. Cast each column to one type."
        ) from error
