"""Reads a vocabulary as users give it: a column of tokens, or a text file with one a line."""

import collections
import os
import re
import unicodedata
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf

from kprep.columns import cast_exact
from kprep.columns.strings import as_bytes, as_text, binary_array
from kprep.data.file_paths import marked_encoding
from kprep.kernel.lookup import Specials
from kprep.shims import to_column
from kprep.shims.numpy import known_values

_LINE_END = re.compile(r"\r\n|\r|\n")
_BLANK = r"(?:[^\S\n]|[\u200b\u200e\u200f\u2060\ufeff])"
# At either end of a longer token, or a no-break space within one.
_UNSEEN = re.compile(rf"(?m)^{_BLANK}.|.{_BLANK}$|.\xa0")
_AS_TABLE_ROW = re.compile(r'".+"|.+[,;]|.+[,;\t][0-9.]+')
_INTEGER = re.compile(r"\s*([+-]?[0-9]{1,19})(\.0*)?\s*")


@dataclass
class Vocabulary:
    """Tokens as they were given.

    Attributes:
        source: The file that they came from, if any.
    """

    tokens: list[Any]
    owner: str
    source: str | None = None

    def place(self, index: int) -> str:
        return (
            f"at index {index}" if self.source is None else f"on line {index + 1} of {self.source}"
        )

    def specials_in_front(self, specials: Specials) -> int:
        """How many of the first tokens are the special ones: all of those, or none."""
        count = specials.first_token
        return count if len(self.tokens) >= count and self.tokens[:count] == specials.tokens else 0

    def checked(self, specials: Specials, invert: bool, kind: str) -> pa.Array:
        """The tokens after the special ones, which must be distinct and not reserved."""
        start = self.specials_in_front(specials)
        tokens = self.tokens[start:]
        distinct = set(tokens)
        if len(distinct) < len(tokens):
            token = next(token for token, n in collections.Counter(tokens).items() if n > 1)
            first = self.tokens.index(token, start)
            again = self.tokens.index(token, first + 1)
            raise ValueError(
                f"{self.owner} got the repeated token {token!r}, {self.place(first)} and "
                f"{self.place(again)}. Keep one of them."
            )
        # Half of the special tokens at the top of a file would shift every id by one.
        is_half = self.source is not None and not start and tokens[:1] == [specials.oov_token]
        for role, token in (("mask", specials.mask_token), ("OOV", specials.oov_token)):
            if token in distinct and (role == "mask" or invert or (is_half and specials.tokens)):
                raise ValueError(
                    f"{self.owner} got its reserved {role} token {token!r} "
                    f"{self.place(self.tokens.index(token, start))}. Leave the special tokens out, "
                    f"or start with exactly {specials.tokens}."
                )
        return binary_array(tokens) if kind == "string" else pa.array(tokens, pa.int64())


def read_vocabulary(
    given: Any, kind: str, specials: Specials, encoding: str, owner: str
) -> Vocabulary:
    """Reads tokens of `kind`, "string" or "integer"."""
    if isinstance(given, str | os.PathLike):
        vocabulary = _read_file(os.fspath(given), kind, specials, encoding, owner)
    else:
        vocabulary = Vocabulary(_read_tokens(given, kind, specials, owner), owner)
    if not vocabulary.tokens:
        raise ValueError(f"{owner} got an empty vocabulary. Give it at least one token.")
    return vocabulary


def _read_tokens(given: Any, kind: str, specials: Specials, owner: str) -> list[Any]:
    if isinstance(given, set | frozenset | Mapping):
        raise TypeError(
            f"{owner} got a {type(given).__name__} as its vocabulary, but a token's id is its "
            "position. Pass a list in the order of the ids."
        )
    # With no OOV token, None stands for its ids, and is not a missing token.
    if isinstance(given, list | tuple) and specials.oov_token is None and specials.num_oov:
        front = specials.first_token
        if len(given) >= front and list(given[:front]) == specials.tokens:
            return specials.tokens + _read_column(given[front:], kind, owner)
    return _read_column(given, kind, owner)


def _read_column(given: Any, kind: str, owner: str) -> list[Any]:
    column = to_column(given, owner)
    if tf.is_symbolic_tensor(column.values):
        raise TypeError(f"{owner} got a traced tensor as its vocabulary. Set it outside the graph.")
    if not column.is_dense or column.shape[1:] not in ((), (1,)) or not column.shape:
        raise ValueError(f"{owner} got a vocabulary of shape {column.shape}. Pass a flat list.")
    if column.missing is not None and column.missing.any():
        index = int(column.missing.argmax())
        raise ValueError(f"{owner} got a missing token at index {index}. Leave it out.")
    values = known_values(column.values).ravel()
    if not values.size:
        return []
    if column.is_strings != (kind == "string"):
        raise TypeError(f"{owner} got the token {values[0]!r}, but takes {kind}s. Convert them.")
    if kind == "integer":
        return cast_exact(values, np.int64, owner).tolist()
    return [as_text(as_bytes(token)) for token in values.tolist()]


def _read_file(path: str, kind: str, specials: Specials, encoding: str, owner: str) -> Vocabulary:
    if "\0" in path:
        # TensorFlow would open the file whose path ends there.
        raise ValueError(f"{owner} got the path {path!r}, which holds a NUL. Pass a file's path.")
    try:
        with tf.io.gfile.GFile(path, "rb") as file:
            data = file.read()
    except tf.errors.OpError as error:
        raise ValueError(
            f"{owner} cannot read the vocabulary file {path}: {error.message}. Pass the path of a "
            "text file, or a list of tokens."
        ) from None
    lines = _LINE_END.split(_decode(data, encoding, path, owner))
    # Only in a vocabulary of characters is a last line with one space a token.
    has_space = kind == "string" and sum(len(line) > 1 for line in lines) <= 1
    while lines and not lines[-1].strip(" \t") and not (has_space and lines[-1] == " "):
        lines.pop()
    vocabulary = Vocabulary(lines, owner, path)
    if kind == "integer":
        vocabulary.tokens = [_integer(vocabulary, index) for index in range(len(lines))]
        return vocabulary
    for index in range(vocabulary.specials_in_front(specials), len(lines)):
        line = lines[index]
        if not line:
            raise ValueError(
                f"{owner} got a blank token {vocabulary.place(index)}, which would shift every "
                f"later id. Remove that line, or start the file with exactly {specials.tokens}."
            )
        if len(line) > 1 and line[0] == "\ufeff":
            raise ValueError(
                f"{owner} got a byte order mark {vocabulary.place(index)}, as joining files "
                "leaves. Remove it, or if it is meant, pass the tokens as a list."
            )
        if len(line) > 1 and line[-1] in " \t":
            raise ValueError(
                f"{owner} got {line[:40]!r} {vocabulary.place(index)}, which ends in a space or a "
                "tab. Remove that, or if it is meant, pass the tokens as a list."
            )
    _warn_of_stray_marks(vocabulary, vocabulary.specials_in_front(specials))
    return vocabulary


def _warn_of_stray_marks(vocabulary: Vocabulary, start: int) -> None:
    """They are part of their tokens, which then match nothing that the user has in mind."""
    tokens = vocabulary.tokens[start:]
    text = "\n".join(tokens)
    if unseen := _UNSEEN.search(text):
        index = text.count("\n", 0, unseen.start())
        problem = "has a space or a character that does not show"
    elif not unicodedata.is_normalized("NFC", text):
        index = [unicodedata.is_normalized("NFC", token) for token in tokens].index(False)
        problem = "has an accent stored as a separate character, or another form that is not NFC"
    elif len(tokens) > 1 and all(map(_AS_TABLE_ROW.fullmatch, tokens)):
        index, problem = 0, "like every line has quotes or a separator, as a spreadsheet saves them"
    else:
        return
    warnings.warn(
        f"{vocabulary.owner} got {tokens[index][:40]!r} {vocabulary.place(start + index)}, which "
        f"{problem}. It is part of the token. Mend it, or if it is meant, pass the tokens "
        "as a list.",
        stacklevel=2,
    )


def _decode(data: bytes, encoding: str, path: str, owner: str) -> str:
    encoding = marked_encoding(data) or encoding
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        # The error's own bytes, which may start after the mark.
        before, problem = (
            error.object[: error.start].decode(encoding, "replace"),
            f"is not {encoding}",
        )
    except (LookupError, UnicodeError):
        before, problem = "", f"is not {encoding}"
    else:
        if "\0" not in text:
            return text
        before, problem = text[: text.index("\0")], "holds a NUL, as UTF-16 read as UTF-8 does"
    raise ValueError(
        f"{owner} cannot read line {len(_LINE_END.split(before))} of {path}, which {problem}. "
        'Save the file as UTF-8, or state its encoding, as in encoding="cp1252" or "utf-16-le".'
    )


def _integer(vocabulary: Vocabulary, index: int) -> int:
    line = vocabulary.tokens[index]
    match = _INTEGER.fullmatch(line)
    # "1.000" is a thousand in much of the world.
    if match is None or match[2] == ".000" or not -(2**63) <= int(match[1]) < 2**63:
        raise ValueError(
            f"{vocabulary.owner} got {line[:40]!r} {vocabulary.place(index)}, which is not a "
            "64-bit integer. Write one in plain digits on each line."
        )
    return int(match[1])
