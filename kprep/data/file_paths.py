"""Finds the files that a path, a folder, a glob or a list of them names, and opens them."""

import contextlib
import glob
import io
import json
import lzma
import os
import re
import urllib.parse
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from kprep.data.file_options import FORMATS

_FORMAT_OF_SUFFIX = {
    **{f".{name}": name for name in FORMATS},
    **dict.fromkeys((".tab",), "tsv"),
    **dict.fromkeys((".ndjson", ".json"), "jsonl"),
    **dict.fromkeys((".pq", ".parq"), "parquet"),
    **dict.fromkeys((".feather", ".ipc", ".arrows"), "arrow"),
}
_ARROW_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}
_COMPRESSED = (*_ARROW_CODECS, ".xz", ".zip")
# What people keep beside their data.
_NOTES = re.compile(r"(?i)(readme|licen[cs]e).*|.*\.(md|json|ya?ml|log)")
_WILDCARD = re.compile(r"[*?[]")


@dataclass(frozen=True)
class DataFile:
    """One file.

    Attributes:
        partition: The values that folders such as `year=2024` give to all of its rows.
    """

    path: str
    format: str
    partition: Mapping[str, str | None]

    def open(self) -> pa.NativeFile:
        """Its bytes, decompressed."""
        suffix = Path(self.path).suffix.lower()
        if suffix == ".xz":
            return lzma.open(self.path)
        if suffix != ".zip":
            return pa.input_stream(self.path, compression=_ARROW_CODECS.get(suffix))
        with zipfile.ZipFile(self.path) as archive:
            names = [n for n in archive.namelist() if n[-1] != "/" and not _is_hidden(Path(n))]
            if len(names) != 1:
                raise ValueError(f"kprep found {names} in {self.path}. Unpack it, and pass those.")
            return archive.open(names[0])

    def encoding(self, stated: str) -> str:
        with self.open() as stream:
            return marked_encoding(stream.read(4)) or stated

    @contextlib.contextmanager
    def text(self, encoding: str) -> Iterator[IO[str]]:
        """Its lines, each ended by a line feed."""
        with self.open() as stream:
            yield io.TextIOWrapper(stream, self.encoding(encoding))

    @contextlib.contextmanager
    def named_in_errors(self) -> Iterator[None]:
        """A library's error seldom says which file it is about."""
        try:
            yield
        except (UnicodeError, pa.ArrowException, OSError, EOFError, *_ARCHIVE_ERRORS) as error:
            is_encoding = isinstance(error, UnicodeError) or "invalid UTF8" in str(error)
            fix = (
                'Save it as UTF-8, or state its encoding, as in kprep.read(..., encoding="cp1252").'
                if is_encoding
                else f"Check that it is a whole {self.format} file."
            )
            raise ValueError(f"kprep cannot read {self.path}: {error}. {fix}") from error


_ARCHIVE_ERRORS = (lzma.LZMAError, zipfile.BadZipFile)


def marked_encoding(start: bytes) -> str | None:
    """The encoding that a byte order mark declares, if the text starts with one."""
    encoding = json.detect_encoding(start)
    return encoding if encoding in ("utf-8-sig", "utf-16", "utf-32") else None


def is_path(x: object) -> bool:
    """Whether `x` is a path object, or a string that names a folder or a file of a known format."""
    if not isinstance(x, str):
        return isinstance(x, os.PathLike)
    return _format_of(x) is not None or "*" in x or os.path.exists(os.path.expanduser(x))


def find_files(source: Any, stated_format: str | None) -> list[DataFile]:
    """The files of each path in turn, and those of a folder or a glob in order of name."""
    paths = list(source) if isinstance(source, list | tuple | Iterator) else [source]
    if not paths or not all(isinstance(path, str | os.PathLike) for path in paths):
        raise TypeError(
            f"kprep.read got {source!r:.80}. Pass a path, a folder, a glob or a list of them."
        )
    files = [file for path in paths for file in _files_at(os.fsdecode(path), stated_format)]
    other = next((file for file in files if _family(file) != _family(files[0])), None)
    if other is not None:
        raise ValueError(
            f"kprep got files of two formats, {files[0].path} and {other.path}. Pick one kind with "
            f'a glob, such as "*.{other.format}".'
        )
    return files


def _family(file: DataFile) -> str:
    return "csv" if file.format == "tsv" else file.format


def _files_at(given: str, stated_format: str | None) -> list[DataFile]:
    path = os.path.expanduser(given)
    if "://" in path:
        raise ValueError(
            f"kprep reads local files, not {given}. Download it, or pass "
            "pyarrow.dataset.dataset(...) for a remote store."
        )
    # A name that exists is meant as it is, even with brackets in it.
    is_glob = not os.path.exists(path)
    matches = sorted(glob.glob(path, recursive=True), key=_natural) if is_glob else [path]
    # Folders named key=value count from where the user's path stops naming one place.
    root = Path(os.path.dirname(_WILDCARD.split(path)[0]) if is_glob else path)
    found: list[Path] = []
    for match in map(Path, matches):
        if match.is_dir():
            found += _data_in(match, stated_format)
        elif not (is_glob and _is_hidden(match.relative_to(root))):
            found.append(match)
    if not found:
        raise FileNotFoundError(f"kprep found no data file at {given!r}, from {os.getcwd()}.")
    return [_data_file(one, root, stated_format) for one in dict.fromkeys(found)]


def _data_in(folder: Path, stated_format: str | None) -> list[Path]:
    inside = glob.glob("**", root_dir=folder, recursive=True)
    paths = [folder / name for name in sorted(inside, key=_natural) if not _is_hidden(Path(name))]
    paths = [path for path in paths if path.is_file()]
    # A .json file is data only if nothing else is.
    data = [path for path in paths if not _NOTES.fullmatch(path.name)]
    data = data or [path for path in paths if path.suffix.lower() == ".json"]
    known = [path for path in data if _format_of(path.name)]
    if stated_format is not None or not known:
        return [path for path in data if _format_of(path.name) == stated_format] or data
    if len(known) < len(data):
        left = [path.name for path in data if not _format_of(path.name)]
        warnings.warn(
            f"kprep leaves out {left[:5]} in {folder}, as it does not know their format. Pass a "
            "glob to say which files to read.",
            stacklevel=2,
        )
    return known


def _data_file(path: Path, root: Path, stated_format: str | None) -> DataFile:
    file_format = stated_format or _format_of(path.name)
    if file_format is None:
        raise ValueError(
            f"kprep cannot tell the format of {path} from its name. Pass kprep.read(..., "
            f'format="csv"), or another of {FORMATS}. Save a spreadsheet as CSV first.'
        )
    folders = [part.split("=", 1) for part in path.relative_to(root).parent.parts if "=" in part]
    partition = {
        key: None if value == "__HIVE_DEFAULT_PARTITION__" else urllib.parse.unquote(value)
        for key, value in folders
    }
    return DataFile(os.path.abspath(path), file_format, partition)


def _format_of(name: str) -> str | None:
    stem, suffix = os.path.splitext(name.lower())
    return _FORMAT_OF_SUFFIX.get(os.path.splitext(stem)[1] if suffix in _COMPRESSED else suffix)


def _is_hidden(path: Path) -> bool:
    """As Arrow and Spark have it, so that `_SUCCESS` and checksums are passed over."""
    return any(part.startswith((".", "_")) and "=" not in part for part in path.parts)


def _natural(path: str) -> list[str | tuple[int, str]]:
    """Puts part-2 before part-10."""
    parts = re.split(r"([0-9]+)", path)
    return [(int(part), part) if at % 2 else part for at, part in enumerate(parts)]
