"""Tables too large for memory, read a batch at a time: Arrow's datasets and Ray's."""

import contextlib
import itertools
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from kprep.columns.blocks import rebatched, shuffled

BLOCK_ROWS = 2**16
# A shuffle reads this many files or row groups side by side.
_SHUFFLED_PIECES = 8


def is_table_source(x: Any) -> bool:
    """Whether `x` is a `pyarrow.dataset.Dataset` or a Ray dataset."""
    arrow = sys.modules.get("pyarrow.dataset")
    return (arrow is not None and isinstance(x, arrow.Dataset)) or is_ray_dataset(x)


def is_ray_dataset(x: Any) -> bool:
    ray_data = sys.modules.get("ray.data")
    return ray_data is not None and isinstance(x, ray_data.Dataset)


def column_names(source: Any) -> list[str]:
    """The source's columns. Ray may compute a block to find them."""
    return list(source.columns() or []) if is_ray_dataset(source) else source.schema.names


def row_count(source: Any) -> int | None:
    """The number of rows if metadata holds it, else None."""
    if is_ray_dataset(source):
        is_computed = isinstance(source, sys.modules["ray.data"].dataset.MaterializedDataset)
        return int(source.count()) if is_computed else None
    is_in_memory = isinstance(source, sys.modules["pyarrow.dataset"].InMemoryDataset)
    if (is_in_memory or _is_parquet(source)) and _fragments(source) is not None:
        return int(source.count_rows())
    return None


def check_columns(wanted: Iterable[Any], present: Sequence[Any], owner: str) -> None:
    absent = [name for name in wanted if name not in present]
    if absent:
        raise ValueError(
            f"{owner} found no column {', '.join(map(repr, absent))}. "
            f"The columns are {list(present)}."
        )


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
        columns: The columns to read, or None for all.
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
    blocks = (_ray_blocks if is_ray_dataset(source) else _arrow_blocks)(source, columns, rng)
    blocks = (block for block in blocks if block.num_rows)
    if rng is not None:
        blocks = shuffled(blocks, rng)
    return rebatched(blocks, batch_size or BLOCK_ROWS)


def _is_parquet(source: Any) -> bool:
    return getattr(getattr(source, "format", None), "default_extname", None) == "parquet"


def _fragments(source: Any) -> Iterator[Any] | None:
    """None for a filtered dataset, whose fragments Arrow keeps to itself."""
    try:
        return source.get_fragments()
    except ValueError:
        return None


def _arrow_blocks(
    source: Any, columns: list[str] | None, rng: np.random.Generator | None
) -> Iterator[pa.Table]:
    # With threads Arrow reads on however slow its consumer is, and pre-buffering keeps each
    # file's bytes until the file ends.
    options: dict[str, Any] = {"columns": columns, "use_threads": False, "batch_size": BLOCK_ROWS}
    options |= {"batch_readahead": 1, "fragment_readahead": 1, "cache_metadata": False}
    if _is_parquet(source):
        options["fragment_scan_options"] = _unbuffered(source)
    fragments = None if rng is None else _fragments(source)
    if rng is None or fragments is None:
        batches = source.to_batches(**options)
    else:
        pieces = list(fragments)
        if _is_parquet(source):
            pieces = [group for piece in pieces for group in piece.split_by_row_group()]
        options["batch_size"] = BLOCK_ROWS // _SHUFFLED_PIECES
        order = rng.permutation(len(pieces))
        batches = _in_turns(pieces[i].to_batches(source.schema, **options) for i in order)
    for batch in batches:
        yield pa.Table.from_batches([batch])


def _unbuffered(source: Any) -> Any:
    """The caller's Parquet options, which may hold keys, with files read page by page."""
    options = source.format.default_fragment_scan_options
    copy = sys.modules["pyarrow.dataset"].ParquetFragmentScanOptions(
        pre_buffer=False,
        use_buffered_stream=True,
        buffer_size=2**18,
        thrift_string_size_limit=options.thrift_string_size_limit,
        thrift_container_size_limit=options.thrift_container_size_limit,
        page_checksum_verification=options.page_checksum_verification,
        arrow_extensions_enabled=options.arrow_extensions_enabled,
    )
    for name in ("parquet_decryption_config", "decryption_properties"):
        # Arrow can be built without encryption.
        with contextlib.suppress(NotImplementedError):
            if getattr(options, name) is not None:
                setattr(copy, name, getattr(options, name))
    return copy


def _in_turns(readers: Iterator[Iterator[pa.RecordBatch]]) -> Iterator[pa.RecordBatch]:
    """A batch from each of a few readers in turn, opening another as one ends."""
    active = list(itertools.islice(readers, _SHUFFLED_PIECES))
    while active:
        reader = active.pop(0)
        batch = next(reader, None)
        if batch is None:
            active.extend(itertools.islice(readers, 1))
        else:
            active.append(reader)
            yield batch


def _ray_blocks(
    source: Any, columns: list[str] | None, rng: np.random.Generator | None
) -> Iterator[pa.Table]:
    if rng is not None and row_count(source) is not None:
        # On a lazy dataset this would wait for every block, and so hold them all.
        source = source.randomize_block_order(seed=int(rng.integers(2**31)))
    if columns is not None:
        source = source.select_columns(columns)
    # Ray gives blocks as they finish unless told otherwise, and copies its options as it starts.
    options = source.context.execution_options
    before, options.preserve_order = options.preserve_order, True
    try:
        blocks = iter(source.iter_batches(batch_size=None, batch_format="pyarrow"))
        first = list(itertools.islice(blocks, 1))
    finally:
        options.preserve_order = before
    while first:
        yield first.pop()
    yield from blocks
