"""Files whose values carry their own types: JSON Lines, Parquet and Arrow."""

import contextlib
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence

import pyarrow as pa
import pyarrow.json
import pyarrow.parquet

from kprep.data.file_options import ReadOptions
from kprep.data.file_paths import DataFile
from kprep.data.table_streams import BLOCK_ROWS

_JSON_BLOCK = 2**22


class JsonFile:
    """One object a line. A key that a line lacks is a missing value."""

    def __init__(self, file: DataFile, options: ReadOptions) -> None:
        self.file, self._options = file, options

    def blocks(self, names: Sequence[str] | None) -> Iterator[pa.Table]:
        """Blocks of the keys among `names` that they hold, each typed by itself."""
        with self.file.named_in_errors(), self.file.text(self._options.encoding) as text:
            done = len(list(itertools.islice(text, self._options.skip_rows)))
            while lines := text.readlines(_JSON_BLOCK):
                if any(map(str.strip, lines)):
                    table = self._parsed(lines, done, names)
                    yield table.select([n for n in table.column_names if not names or n in names])
                done += len(lines)

    def _parsed(self, lines: list[str], done: int, names: Sequence[str] | None) -> pa.Table:
        with contextlib.suppress(pa.ArrowInvalid):
            return _json_table(lines)
        # Python names the bad line. It also takes its own NaN, and anything in an unused key.
        records = (
            self._record(line, at) for at, line in enumerate(lines, done + 1) if line.strip()
        )
        try:
            return _json_table(
                json.dumps({name: one[name] for name in names or one if name in one}) + "\n"
                for one in records
            )
        except pa.ArrowInvalid as error:
            raise ValueError(
                f"kprep cannot read {self.file.path}, from line {done + 1} on: {error}. Give each "
                "column one type, and finite numbers, or leave it out with "
                "kprep.read(..., columns=)."
            ) from None

    def _record(self, line: str, number: int) -> dict[str, object]:
        with contextlib.suppress(ValueError):
            record = json.loads(line, parse_constant=lambda x: None if x == "NaN" else float(x))
            if isinstance(record, dict):
                return record
        raise ValueError(
            f"kprep cannot read line {number} of {self.file.path}, {line.strip()[:60]!r}, which is "
            "not one JSON object. Write an object on each line, with no array round them, no "
            "commas between them and no comments."
        )


def _json_table(lines: Iterable[str]) -> pa.Table:
    data = pa.py_buffer("".join(lines).encode())
    reading = pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1)
    table = pyarrow.json.read_json(pa.BufferReader(data), reading)
    # Arrow takes strings for times, block by block. All text is typed by one rule later.
    schema = pa.schema(_times_as_text(pa.struct(table.schema)))
    if schema == table.schema:
        return table
    parsing = pyarrow.json.ParseOptions(explicit_schema=schema)
    return pyarrow.json.read_json(pa.BufferReader(data), reading, parsing)


def _times_as_text(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_times_as_text(field.type)) for field in kind])
    if pa.types.is_list(kind):
        return pa.list_(_times_as_text(kind.value_type))
    return pa.string() if pa.types.is_timestamp(kind) else kind


class ColumnarFile:
    """A Parquet or Arrow file.

    Attributes:
        rows: Their number, if metadata holds it.
        groups: The row groups that can be read by themselves. None stands for the whole file.
    """

    def __init__(self, file: DataFile, options: ReadOptions) -> None:
        self.file = file
        self.rows: int | None = None
        self.groups: Sequence[int | None] = [None]
        with self._opened() as reader:
            if file.format == "parquet":
                self.schema, self.rows = reader.schema_arrow, reader.metadata.num_rows
                self.groups = range(reader.num_row_groups)
            else:
                self.schema = reader.schema
                if isinstance(reader, pa.ipc.RecordBatchFileReader):
                    self.groups = range(reader.num_record_batches)
        self.names: list[str] = self.schema.names

    @contextlib.contextmanager
    def _opened(self) -> Iterator["pa.parquet.ParquetFile | pa.RecordBatchReader"]:
        with self.file.named_in_errors(), self.file.open() as stream:
            # Both formats are read from their end, which a compressed stream cannot reach.
            source = stream if stream.seekable() else pa.BufferReader(stream.read())
            if self.file.format == "parquet":
                yield pyarrow.parquet.ParquetFile(source, pre_buffer=False, buffer_size=2**18)
                return
            is_stream = source.read(6) != b"ARROW1"
            source.seek(0)
            yield pa.ipc.open_stream(source) if is_stream else pa.ipc.open_file(source)

    def blocks(
        self, names: Sequence[str], group: int | None = None, rows: int = BLOCK_ROWS
    ) -> Iterator[pa.Table]:
        """The whole file or one group, in blocks of up to `rows`."""
        groups = self.groups if group is None else [group]
        batches: Iterable[pa.RecordBatch]
        with self._opened() as reader:
            if self.file.format == "parquet":
                # A group at a time, as each may have its own dictionaries.
                batches = (
                    batch
                    for at in groups
                    for batch in reader.iter_batches(rows, [at], list(names), use_threads=False)
                )
            else:
                batches = reader if None in groups else map(reader.get_batch, groups)
            for batch in batches:
                table = pa.Table.from_batches([batch.select(names)])
                yield from (table.slice(start, rows) for start in range(0, len(table), rows))
