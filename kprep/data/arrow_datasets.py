"""Reads a `pyarrow.dataset.Dataset` no faster than its blocks are used."""

import contextlib
import itertools
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from kprep.data.table_streams import BLOCK_ROWS

# A shuffle reads this many files or row groups side by side.
_SHUFFLED_PIECES = 8


def row_count(source: Any) -> int | None:
    is_counted = isinstance(source, _datasets().InMemoryDataset) or _format(source) == "parquet"
    return int(source.count_rows()) if is_counted and _fragments(source) is not None else None


def read_blocks(
    source: Any, columns: list[str] | None, rng: np.random.Generator | None
) -> Iterator[pa.Table]:
    """The rows in order, or with `rng`, from a few pieces at a time that are picked at random."""
    # With threads, Arrow reads on however slow its consumer is.
    options: dict[str, Any] = {
        "columns": columns,
        "batch_size": BLOCK_ROWS if rng is None else BLOCK_ROWS // _SHUFFLED_PIECES,
        "use_threads": False,
        "batch_readahead": 1,
        "fragment_readahead": 1,
        "cache_metadata": False,
    }
    if _format(source) == "parquet":
        options["fragment_scan_options"] = _unbuffered(source.format)
    is_csv = _format(source) == "csv" and _reads_utf8(source.format)

    def read(piece: Any) -> Iterator[pa.RecordBatch]:
        if is_csv and piece.filesystem is not None:
            return _csv_batches(piece, source, columns)
        return iter(piece.to_batches(source.schema, **options))

    pieces = _fragments(source)
    if pieces is None or (rng is None and not is_csv):
        batches = source.to_batches(**options)
    elif rng is None:
        batches = itertools.chain.from_iterable(map(read, pieces))
    else:
        if _format(source) == "parquet":
            pieces = (group for piece in pieces for group in piece.split_by_row_group())
        listed = list(pieces)
        batches = _in_turns(read(listed[index]) for index in rng.permutation(len(listed)))
    for batch in batches:
        yield pa.Table.from_batches([batch])


def _datasets() -> Any:
    # Loaded by whoever made the dataset. Importing it here would import pandas for everyone.
    return sys.modules["pyarrow.dataset"]


def _format(source: Any) -> str | None:
    is_files = isinstance(source, _datasets().FileSystemDataset)
    return source.format.default_extname if is_files else None


def _fragments(source: Any) -> Iterator[Any] | None:
    """None for a filtered dataset, whose fragments Arrow keeps to itself."""
    try:
        return source.get_fragments()
    except ValueError:
        return None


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


def _unbuffered(parquet: Any) -> Any:
    """The caller's options less pre-buffering, which keeps a file's bytes until the file ends."""
    options = parquet.default_fragment_scan_options
    copy = _datasets().ParquetFragmentScanOptions(
        pre_buffer=False, use_buffered_stream=True, buffer_size=2**18
    )
    for name in (
        "thrift_string_size_limit",
        "thrift_container_size_limit",
        "page_checksum_verification",
        "arrow_extensions_enabled",
        "parquet_decryption_config",
        "decryption_properties",
    ):
        # Arrow can be built without encryption.
        with contextlib.suppress(NotImplementedError):
            if getattr(options, name, None) is not None:
                setattr(copy, name, getattr(options, name))
    return copy


def _csv_batches(piece: Any, source: Any, columns: list[str] | None) -> Iterator[pa.RecordBatch]:
    """Through the plain CSV reader, as a scan parses far ahead even with no threads."""
    schema = source.schema if columns is None else pa.schema(map(source.schema.field, columns))
    options = source.format.default_fragment_scan_options
    convert = options.convert_options
    convert.column_types = schema
    convert.include_columns = schema.names
    convert.include_missing_columns = True
    keys = _datasets().get_partition_keys(piece.partition_expression)
    with piece.filesystem.open_input_stream(piece.path) as file:
        reader = pyarrow.csv.open_csv(
            file, options.read_options, source.format.parse_options, convert
        )
        for batch in reader:
            arrays = [
                pa.repeat(pa.scalar(keys[field.name], field.type), len(batch))
                if field.name in keys
                else batch[field.name]
                for field in schema
            ]
            yield pa.record_batch(arrays, schema=schema)


def _reads_utf8(csv: Any) -> bool:
    """A dataset's format does not tell its encoding, so it is given a sample to read."""
    options = csv.default_fragment_scan_options.read_options
    word, names = "é€", options.column_names
    line = csv.parse_options.delimiter.join([word] * (len(names) or 1)) + "\n"
    sample = line * (options.skip_rows + options.skip_rows_after_names + 2)
    name = names[0] if names else "f0" if options.autogenerate_column_names else word
    try:
        fragment = csv.make_fragment(pa.py_buffer(sample.encode()))
        table = fragment.to_table(pa.schema({name: pa.binary()}), use_threads=False)
    except (pa.ArrowException, UnicodeError):
        return False
    return bool(table[name].to_pylist()[:1] == [word.encode()])
