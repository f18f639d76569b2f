"""Tables too large for memory, read a batch at a time: files, Arrow's datasets and Ray's."""

import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from kprep.columns.tables import check_columns
from kprep.data import arrow_datasets
from kprep.data.file_tables import Files
from kprep.data.saved_index import is_unnamed_index
from kprep.data.table_streams import BLOCK_ROWS, has_values, rebatched, shuffled


def is_table_source(x: object) -> bool:
    """Whether `x` is what `kprep.read` gives, a `pyarrow.dataset.Dataset` or a Ray dataset."""
    arrow = sys.modules.get("pyarrow.dataset")
    is_arrow = arrow is not None and isinstance(x, arrow.Dataset)
    return is_arrow or isinstance(x, Files) or is_ray_dataset(x)


def is_ray_dataset(x: object) -> bool:
    ray_data = sys.modules.get("ray.data")
    return ray_data is not None and isinstance(x, ray_data.Dataset)


def column_names(source: Any) -> list[str]:
    """The source's columns. Ray may compute a block to find them."""
    if isinstance(source, Files):
        return source.names
    return list(source.columns() or []) if is_ray_dataset(source) else source.schema.names


def arrow_schema(source: Any, names: Sequence[str]) -> pa.Schema:
    """A schema that has these columns, each with the type of the first block that has a value."""
    if isinstance(source, Files):
        return source.schema
    if not is_ray_dataset(source):
        return arrow_datasets.with_known_types(source, names).schema
    schema = source.schema()
    # The types of pandas blocks do not say what their objects are.
    is_arrow = isinstance(schema.base_schema, pa.Schema)
    kinds = {name: schema.base_schema.field(name).type for name in names} if is_arrow else {}
    untyped = [name for name in names if not has_values(kinds.get(name, pa.null()))]
    for block in _ray_blocks(source, untyped, None) if untyped else ():
        kinds |= {name: block[name].type for name in untyped}
        untyped = [name for name in untyped if not has_values(block[name])]
        if not untyped:
            break
    return pa.schema(kinds) if kinds else schema


def row_count(source: Any) -> int | None:
    """The number of rows if metadata holds it, else None."""
    if isinstance(source, Files):
        return source.row_count
    if is_ray_dataset(source):
        is_computed = isinstance(source, sys.modules["ray.data"].dataset.MaterializedDataset)
        return int(source.count()) if is_computed else None
    return arrow_datasets.row_count(source)


def check_batch_size(batch_size: Any, owner: str) -> None:
    is_whole = isinstance(batch_size, int | np.integer) and not isinstance(batch_size, bool)
    if not is_whole or batch_size < 1:
        raise ValueError(f"{owner} got batch_size={batch_size!r}. Pass a positive integer.")


def table_batches(
    source: Any,
    batch_size: int | None = None,
    columns: Sequence[str] | None = None,
    shuffle: bool = False,
    seed: int | None = None,
) -> Iterator[pa.Table]:
    """Reads the source once, in memory that does not grow with its length.

    Args:
        batch_size: The rows in each table but the last. None for large blocks of any size.
        columns: The columns to read, or None for all but an unnamed index that pandas saved.
        shuffle: Whether to take files, row groups or blocks in random order, and mix their rows
            in a buffer. Otherwise rows come in the source's order.
        seed: Fixes the shuffled order.
    """
    if batch_size is not None:
        check_batch_size(batch_size, "kprep")
    if columns is not None:
        columns = list(dict.fromkeys(columns))
        check_columns(columns, column_names(source), "kprep")
    rng = np.random.default_rng(seed) if shuffle else None
    if isinstance(source, Files):
        blocks = source.blocks(columns, rng)
    else:
        read = _ray_blocks if is_ray_dataset(source) else arrow_datasets.read_blocks
        blocks = read(source, columns, rng)
        if columns is None:
            blocks = (
                b.drop_columns(list(filter(is_unnamed_index, b.column_names))) for b in blocks
            )
    blocks = (block for block in blocks if block.num_rows)
    if rng is not None:
        blocks = shuffled(blocks, rng)
    return rebatched(blocks, batch_size or BLOCK_ROWS)


def _ray_blocks(
    source: Any, columns: list[str] | None, rng: np.random.Generator | None
) -> Iterator[pa.Table]:
    if rng is not None and row_count(source) is not None:
        # On a lazy dataset this would wait for every block, and so hold them all.
        source = source.randomize_block_order(seed=int(rng.integers(2**31)))
    if columns is not None:
        source = source.select_columns(columns)
    # Ray gives blocks as they finish unless told otherwise, and has no such option for one run.
    options = source.context.execution_options
    was_ordered, options.preserve_order = options.preserve_order, True
    try:
        yield from source.iter_batches(batch_size=None, batch_format="pyarrow")
    finally:
        if not was_ordered:
            options.preserve_order = False
