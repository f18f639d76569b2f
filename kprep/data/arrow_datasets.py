"""Reads a `pyarrow.dataset.Dataset` no faster than its blocks are used."""

import contextlib
import io
import itertools
import sys
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from kprep.data.file_columns import FileColumn, Place
from kprep.data.file_options import ReadOptions
from kprep.data.table_streams import BLOCK_ROWS, SHUFFLED_PIECES, has_values, in_turns

if TYPE_CHECKING:
    from pyarrow.dataset import Dataset, Fragment

# A CSV file is handed to Arrow this many of its blocks at a time.
_CSV_BLOCKS = 8


def row_count(source: "Dataset") -> int | None:
    is_counted = isinstance(source, _datasets().InMemoryDataset) or _format(source) == "parquet"
    return int(source.count_rows()) if is_counted and _fragments(source) is not None else None


def read_blocks(
    source: "Dataset", columns: list[str] | None, rng: np.random.Generator | None
) -> Iterator[pa.Table]:
    """The rows in order, or with `rng`, from a few pieces at a time that are picked at random."""
    source = with_known_types(source, columns)
    # With threads, Arrow reads on however slow its consumer is.
    options: dict[str, object] = {
        "columns": columns,
        "batch_size": BLOCK_ROWS if rng is None else BLOCK_ROWS // SHUFFLED_PIECES,
        "use_threads": False,
        "batch_readahead": 1,
        "fragment_readahead": 1,
        "cache_metadata": False,
    }
    if _format(source) == "parquet":
        options["fragment_scan_options"] = _unbuffered(source.format)
    is_csv = _format(source) == "csv" and not source.format.parse_options.newlines_in_values

    def read(piece: "Dataset | Fragment") -> Iterator[pa.RecordBatch]:
        try:
            if is_csv and piece.filesystem is not None:
                yield from _csv_batches(piece, source.schema, options)
            else:
                yield from piece.to_batches(source.schema, **options)
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError) as error:
            raise ValueError(
                f"kprep cannot read {getattr(piece, 'path', 'a block')} with its dataset's types, "
                f"{dict(zip(source.schema.names, map(str, source.schema.types), strict=True))}: "
                f"{error}. Give the dataset a schema that fits, or pass the paths themselves."
            ) from error

    pieces = _fragments(source)
    if pieces is None or (rng is None and _format(source) is None):
        batches = source.to_batches(**options)
    elif rng is None:
        batches = itertools.chain.from_iterable(map(read, pieces))
    else:
        if _format(source) == "parquet":
            pieces = (group for piece in pieces for group in piece.split_by_row_group())
        listed = list(pieces)
        batches = in_turns(read(listed[index]) for index in rng.permutation(len(listed)))
    for batch in batches:
        yield pa.Table.from_batches([batch])


def _datasets() -> ModuleType:
    # Loaded by whoever made the dataset. Importing it here would import pandas for everyone.
    return sys.modules["pyarrow.dataset"]


def _format(source: "Dataset") -> str | None:
    is_files = isinstance(source, _datasets().FileSystemDataset)
    return source.format.default_extname if is_files else None


def _fragments(source: "Dataset") -> Iterator["Fragment"] | None:
    """None for a filtered dataset, whose fragments Arrow keeps to itself."""
    try:
        return source.get_fragments()
    except ValueError:
        return None


def _unbuffered(parquet: "Dataset") -> "Dataset":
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


def _csv_batches(
    piece: "Dataset | Fragment", schema: pa.Schema, options: dict[str, object]
) -> Iterator[pa.RecordBatch]:
    """A scan parses a whole file ahead of its consumer, so it is given a few lines at a time.

    Only the dataset's own format can parse them, as it does not tell its encoding.
    """
    size = piece.format.default_fragment_scan_options.read_options.block_size

    def parsed(lines: bytes) -> pa.Table:
        part = piece.format.make_fragment(pa.py_buffer(lines), None, piece.partition_expression)
        return part.to_table(schema, **options)

    with io.BufferedReader(piece.filesystem.open_input_stream(piece.path)) as file:
        head = file.read(size) + file.readline()
        if b"\0" in head:
            # In UTF-16 a line does not end at a byte.
            yield from piece.to_batches(schema, **options)
            return
        first = parsed(head)
        yield from first.to_batches()
        while lines := file.read(_CSV_BLOCKS * size) + file.readline():
            # The head brings the header, and whatever the format skips above and below it.
            yield from parsed(head + lines).slice(len(first)).to_batches()


def with_known_types(source: "Dataset", columns: Sequence[str] | None) -> "Dataset":
    """Arrow types a dataset by its first file or block, even where that holds no value."""
    schema = source.schema
    if _format(source) is None or not source.files:
        return source
    for at, field in enumerate(schema):
        if (columns is None or field.name in columns) and _may_be_untyped(source, field):
            find = _csv_type if _format(source) == "csv" else _stored_type
            schema = schema.set(at, field.with_type(find(source, field)))
    if schema == source.schema:
        return source
    pieces = _fragments(source)
    if pieces is None:
        return source.replace_schema(schema)
    # Unlike replace_schema, this lets floats become strings.
    return _datasets().FileSystemDataset(list(pieces), schema, source.format, source.filesystem)


def _may_be_untyped(source: "Dataset", field: pa.Field) -> bool:
    """pandas saves a column of nothing but NaN as floats, whatever it holds in other files."""
    if field.type != pa.float64() or _format(source) != "parquet" or len(source.files) < 2:
        return not has_values(field.type)
    first = source.format.make_fragment(source.files[0], source.filesystem)
    if field not in first.physical_schema or _fragments(source) is None:
        return False
    batches = first.to_batches(columns=[field.name], use_threads=False, batch_size=1024)
    return all(batch.column(0).null_count == len(batch) for batch in batches)


def _stored_type(source: "Dataset", field: pa.Field) -> pa.DataType:
    schemas = (source.format.inspect(path, source.filesystem) for path in source.files)
    kinds = (schema.field(field.name).type for schema in schemas if field.name in schema.names)
    # Whole numbers in one file may have fractions in the next, so floats stay floats.
    is_float = pa.types.is_floating(field.type)
    others = (k for k in kinds if k != field.type and not (is_float and pa.types.is_integer(k)))
    return next(filter(has_values, others), field.type)


def _csv_type(source: "Dataset", field: pa.Field) -> pa.DataType:
    """The type of the first block that has a value."""
    at = source.schema.get_field_index(field.name)
    as_text = source.replace_schema(source.schema.set(at, field.with_type(pa.string())))
    column = FileColumn(field.name, None, ReadOptions())
    for block in read_blocks(as_text, [field.name], None):
        column.survey_text(block.column(0).combine_chunks(), Place("the dataset"), is_quoted=False)
        if not column.is_open:
            break
    column.settle(holds_text=True)
    return column.kind
