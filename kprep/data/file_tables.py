"""Files as one table, which is read a block at a time."""

import collections
import dataclasses
import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kprep.columns.features import FeatureSpec
from kprep.columns.tables import check_columns
from kprep.data import text_values
from kprep.data.csv_files import CsvFile
from kprep.data.file_columns import FileColumn, Place
from kprep.data.file_options import ReadOptions
from kprep.data.saved_index import is_unnamed_index
from kprep.data.table_streams import BLOCK_ROWS, SHUFFLED_PIECES, has_values, in_turns
from kprep.data.typed_files import ColumnarFile, JsonFile

# Text is read this far ahead to settle its types, and further for a column with no value yet.
SURVEYED_BYTES = 2**26
_VALUE_AS_NAME = re.compile(r"[+-]?\d+([.,]\d+)?|\d{4}-\d\d-\d\d.*")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Files:
    """What `kprep.read` gives. Only `schema` and `to_table` are public.

    Attributes:
        selected: The columns to read, or None for all.
        learned: What a layer or model takes from some columns.
        learned_dtype: What it takes from each of the others, if that is known.
        tokens: The categories that it knows, of all columns.
    """

    readers: Sequence[Any]
    options: ReadOptions
    selected: Sequence[str] | None = None
    learned: Mapping[str, FeatureSpec] = dataclasses.field(default_factory=dict)
    learned_dtype: str | None = None
    tokens: pa.Array | None = None

    def __repr__(self) -> str:
        more = f" and {len(self.readers) - 1} more" if len(self.readers) > 1 else ""
        return f"<kprep.read: {self.readers[0].file.path}{more}>"

    @property
    def schema(self) -> pa.Schema:
        """The columns and their types. To find those of text, it reads ahead."""
        return pa.schema({name: column.kind for name, column in self._survey[0].items()})

    def to_table(self) -> pa.Table:
        """Every row, in memory."""
        return pa.concat_tables([self.schema.empty_table(), *self.blocks()])

    def select(self, names: Iterable[str]) -> "Files":
        """Only these columns. Their names may differ from a file's in case and outer spaces."""
        names = list(dict.fromkeys(names))
        if not names or not all(isinstance(name, str) for name in names):
            raise ValueError(f"kprep got the columns {names}. Name one or more, as strings.")
        if self.selected is not None:
            absent = [name for name in names if _own_name(name, self.selected) is None]
            check_columns(absent, self.selected, "kprep.read")
        return dataclasses.replace(self, selected=names)

    def expecting(
        self, specs: Iterable[FeatureSpec], dtype: str | None = None, layers: Iterable[object] = ()
    ) -> "Files":
        """The same files, read with the types that were learned.

        Args:
            dtype: That of every column that has no spec.
            layers: Those that will read it. If they learned untidy text, text is left untidy.
        """
        known = [(layer, _tokens_of(layer)) for layer in layers]
        is_untidy = any(not text_values.tidy(tokens).equals(tokens) for _, tokens in known)
        is_exact = self.options.exact_text or is_untidy
        categories = [tokens for layer, tokens in known if not _splits_text(layer)]
        return dataclasses.replace(
            self,
            options=dataclasses.replace(self.options, exact_text=is_exact),
            learned={**self.learned, **{spec.name: spec for spec in specs}},
            learned_dtype=dtype or self.learned_dtype,
            tokens=pa.concat_arrays(categories) if categories else self.tokens,
        )

    @functools.cached_property
    def names(self) -> list[str]:
        """The columns that it gives."""
        if self.selected is not None:
            return list(self.selected)
        if isinstance(self.readers[0], JsonFile):
            headers, size = [], 0
            for block, _ in self._all_raw_blocks(None):
                headers.append(block.column_names)
                size += block.nbytes
                if size >= SURVEYED_BYTES:
                    break
        else:
            headers = [[*reader.names, *reader.file.partition] for reader in self.readers]
        names: list[str] = []
        for header in dict.fromkeys(map(tuple, headers)):
            names += [name for name in dict.fromkeys(header) if _own_name(name, names) is None]
        return [name for name in names if not is_unnamed_index(name) or name in self.learned]

    @property
    def row_count(self) -> int | None:
        """Known from metadata, or if the survey came to the end."""
        return self._survey[1]

    @functools.cached_property
    def _survey(self) -> tuple[dict[str, FileColumn], int | None]:
        """Each column with its type settled, and the number of rows if that came out."""
        if not self.names:
            raise ValueError(f"kprep found no rows in {self!r}. Pass a file that has some.")
        self._check_names()
        first, columns, inside = self.readers[0], {}, {}
        for name in self.names:
            dtype = self.learned[name].dtype if name in self.learned else self.learned_dtype
            column = columns[name] = FileColumn(name, dtype, self.options, self.tokens)
            key = _own_name(name, list(first.file.partition))
            if key is None or key in getattr(first, "names", ()):
                inside[name] = column
                continue
            values = pa.array([one.file.partition.get(key) for one in self.readers], pa.string())
            column.survey_text(values, Place("the names of the folders"), is_quoted=False)
            column.settle(holds_text=True)
        is_columnar = isinstance(first, ColumnarFile)
        rows = self._survey_schemas(inside) if is_columnar else self._survey_rows(inside)
        for column in inside.values():
            column.settle(holds_text=not is_columnar)
        return columns, rows

    def _survey_rows(self, columns: dict[str, FileColumn]) -> int | None:
        is_json, rows, size = isinstance(self.readers[0], JsonFile), 0, 0
        unseen = set(columns) if is_json else set()
        for block, place in self._all_raw_blocks(self.names):
            wanted = [n for n, one in columns.items() if size < SURVEYED_BYTES or one.is_open]
            if size >= SURVEYED_BYTES and not wanted and not unseen:
                return None
            rows, size = rows + len(block), size + block.nbytes
            unseen -= set(block.column_names)
            held = dict(zip(block.column_names, block.columns, strict=True))
            for name, values in ((name, held[name]) for name in wanted if name in held):
                if pa.types.is_string(values.type):
                    columns[name].survey_text(values.combine_chunks(), place, is_quoted=is_json)
                else:
                    columns[name].survey_typed(values.type, place.path)
        if unseen:
            present = dataclasses.replace(self, selected=None).names
            check_columns(sorted(unseen), present, f"kprep, in {self.readers[0].file.path},")
        return rows

    def _survey_schemas(self, columns: dict[str, FileColumn]) -> int | None:
        own_names = [self._own_names(reader, list(columns)) for reader in self.readers]
        for name, column in columns.items():
            typed = [
                (reader, own[name], reader.schema.field(own[name]).type)
                for reader, own in zip(self.readers, own_names, strict=True)
                if own[name] in reader.names
            ]
            if len({kind for _, _, kind in typed}) > 1:
                # A file that holds no value has whatever type its writer chose.
                typed = [one for one in typed if _holds_values(*one[:2])] or typed[:1]
            for reader, _, kind in typed:
                column.survey_typed(kind, reader.file.path)
        counts = [reader.rows for reader in self.readers]
        return None if None in counts else sum(counts)

    def _check_names(self) -> None:
        """A first row of data would be lost as the header."""
        reader = self.readers[0]
        if not isinstance(reader, CsvFile) or self.options.header is not None:
            return
        names = [name for name in reader.names if not is_unnamed_index(name)]
        # As pandas names the columns of a matrix.
        if names == [str(at) for at in range(len(names))]:
            return
        for name in names if self.selected is None else ():
            if name not in self.learned and _VALUE_AS_NAME.fullmatch(name):
                raise ValueError(
                    f"kprep got the column names {names[:6]} from {reader.file.path}, which look "
                    "like a row of data. If the file has no header, pass kprep.read(..., "
                    "header=[names]). If those are its names, pass header=True."
                )

    def _own_names(self, reader: Any, names: Sequence[str]) -> dict[str, str]:
        """What the file calls each of these columns."""
        present = [*reader.names, *(k for k in reader.file.partition if k not in reader.names)]
        counts = collections.Counter(present)
        own = {name: name if name in counts else _own_name(name, present) for name in names}
        absent = [name for name in names if own[name] is None]
        if absent and isinstance(reader, CsvFile) and reader.advice:
            raise ValueError(
                f"kprep found no column {absent[0]!r} in {reader.file.path}. {reader.advice}."
            )
        check_columns(absent, present, f"kprep, in {reader.file.path},")
        for name in own.values():
            if counts[name] > 1:
                raise ValueError(
                    f"kprep found several columns named {name!r} in {reader.file.path}. Rename "
                    "one. If that row is not its header, pass kprep.read(..., skip_rows=), or "
                    "header=[names] for a file that has none."
                )
        return {name: str(found) for name, found in own.items()}

    def _all_raw_blocks(self, names: Sequence[str] | None) -> Iterator[tuple[pa.Table, Place]]:
        for reader in self.readers:
            yield from self._raw_blocks(reader, names)

    def _raw_blocks(
        self, reader: Any, names: Sequence[str] | None, *piece: Any
    ) -> Iterator[tuple[pa.Table, Place]]:
        """A file's blocks as it holds them, under the names that were asked for."""
        partition, rows = reader.file.partition, 0
        if isinstance(reader, JsonFile):
            own, blocks = None, reader.blocks(names)
        else:
            own = self._own_names(reader, names or ())
            inside = [name for name in dict.fromkeys(own.values()) if name in reader.names]
            blocks = reader.blocks(inside or reader.names[:1], *piece)
        for block in blocks:
            held = dict(zip(block.column_names, block.columns, strict=True))
            for key in partition.keys() - held.keys():
                held[key] = pa.repeat(pa.scalar(partition[key], pa.string()), len(block))
            wanted = own or {name: name for name in held if names is None or name in names}
            # Selected from the block, which knows its length even with no column.
            table = block.select([])
            for name, own_name in wanted.items():
                table = table.append_column(name, held[own_name])
            yield table, Place(reader.file.path, rows, getattr(reader, "separator", None))
            rows += len(block)

    def blocks(
        self, names: Sequence[str] | None = None, rng: np.random.Generator | None = None
    ) -> Iterator[pa.Table]:
        """The rows in order, or with `rng`, from a few random pieces at a time."""
        names = self.names if names is None else names
        columns = [self._survey[0][name] for name in names]
        is_columnar = isinstance(self.readers[0], ColumnarFile)
        is_tidied = not (is_columnar or self.options.exact_text)

        def typed(reader: Any, *piece: Any) -> Iterator[pa.Table]:
            for block, place in self._raw_blocks(reader, names, *piece):
                held = dict(zip(block.column_names, block.columns, strict=True))
                arrays = []
                for column in columns:
                    chunks = held[column.name].chunks if column.name in held else None
                    values = chunks[0] if chunks else pa.nulls(len(block))
                    self._check_no_lists(column.name, values, place)
                    arrays.append(column.read(values, place, is_tidied))
                yield pa.table(arrays, list(names))

        if rng is None:
            return itertools.chain.from_iterable(map(typed, self.readers))
        pieces: list[tuple[Any, ...]] = [(reader,) for reader in self.readers]
        if is_columnar:
            rows = BLOCK_ROWS // SHUFFLED_PIECES
            pieces = [(reader, group, rows) for reader in self.readers for group in reader.groups]
        return in_turns(typed(*pieces[index]) for index in rng.permutation(len(pieces)))

    def _check_no_lists(self, name: str, values: pa.Array, place: Place) -> None:
        takes_lists = name in self.learned and not self.learned[name].is_single
        if takes_lists and place.separator and pc.any(pc.starts_with(values, "[")).as_py():
            raise ValueError(
                f"kprep got lists written as text in column {name!r} of {place.path}. A CSV file "
                "holds no lists. Save it as Parquet or JSON Lines."
            )


def _own_name(name: str, present: Sequence[str]) -> str | None:
    """The one among `present` that is `name`, or is but for case and the spaces round it."""
    if name in present:
        return name
    alike = {one for one in present if one.strip().casefold() == name.strip().casefold()}
    return alike.pop() if len(alike) == 1 else None


def _holds_values(reader: ColumnarFile, name: str) -> bool:
    return any(has_values(block.column(0)) for block in reader.blocks([name]))


def _splits_text(layer: object) -> bool:
    return hasattr(layer, "reads") and layer.reads.one_a_row


def _tokens_of(layer: Any) -> pa.Array:
    tokens = layer.get_vocabulary() if hasattr(layer, "get_vocabulary") else ()
    return pa.array([t.encode(errors="replace") for t in tokens if isinstance(t, str)], pa.string())
