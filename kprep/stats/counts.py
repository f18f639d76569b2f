"""How often each token occurs, and in how many documents."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kprep.columns import CodedStrings, Column, cast_exact
from kprep.columns.numbers import is_float
from kprep.columns.packed import Packed, byte_order, offsets_of
from kprep.columns.strings import as_bytes, as_text, binary_array
from kprep.stats.state import State

_MIN_PENDING = 2**14
_MAX_PARTS = 256


@dataclass(frozen=True)
class Tally:
    """Distinct tokens, and a row of `counts` for each: occurrences, then documents."""

    tokens: pa.Array
    counts: np.ndarray


class TokenCounts(State):
    """Counts of strings or of integers. Memory follows the number of distinct ones.

    Args:
        kind: "string" or "integer".
        by_document: Whether to count the documents that hold each token too. A document is
            one list of the last axis, or one value of a vector.
        owner: The name that its errors give.

    Attributes:
        documents: The number of documents seen, with `by_document`.

    >>> kprep.stats.TokenCounts("integer").update([7, 9, 9]).ranked().tokens.to_pylist()
    [9, 7]
    """

    def __init__(self, kind: str, by_document: bool = False, owner: str = "TokenCounts") -> None:
        super().__init__(owner)
        if kind not in ("string", "integer"):
            raise ValueError(f'{owner} got kind={kind!r}. Use "string" or "integer".')
        self.by_document = by_document
        self.documents = 0
        self.start_as(kind)

    def start_as(self, kind: str) -> None:
        self.kind = kind
        empty = pa.array([], pa.large_binary() if kind == "string" else pa.int64())
        self._parts = [Tally(empty, np.zeros((0, 1 + self.by_document), np.int64))]

    def _settings(self) -> object:
        return self.kind, self.by_document

    def _update(self, column: Column) -> None:
        packed = column.values.packed if isinstance(column.values, CodedStrings) else None
        if packed is not None and self.kind == "string" and not self.by_document:
            tokens, counts = _counted(packed, column.missing)
        else:
            tokens, counts = self._counted_by_code(column)
        size = math.prod(column.values.shape)
        self.seen += size
        self.missing += size - int(counts[:, 0].sum())
        used = counts[:, 0] > 0
        tally = Tally(tokens, counts) if used.all() else Tally(tokens.filter(used), counts[used])
        self.add_tallies([tally])

    def _counted_by_code(self, column: Column) -> tuple[pa.Array, np.ndarray]:
        tokens, codes, present = self._coded(column)
        counts = [np.bincount(codes, minlength=len(tokens))]
        if self.by_document:
            documents, count = _documents_of(column)
            pairs = np.sort(
                (documents if present is None else documents[present]) * len(tokens) + codes
            )
            first_in_document = pairs[np.diff(pairs, prepend=-1) != 0]
            counts.append(
                np.bincount(first_in_document % max(len(tokens), 1), minlength=len(tokens))
            )
            self.documents += count
        return tokens, np.stack(counts, axis=1)

    def _coded(self, column: Column) -> tuple[pa.Array, np.ndarray, np.ndarray | None]:
        """Tokens, a code for each value that is not missing, and which values those are."""
        values = column.values
        present = None if column.missing is None else ~column.missing.ravel()
        if column.is_blank:
            none = np.zeros(math.prod(values.shape), bool)
            return self._parts[0].tokens[:0], np.zeros(0, np.int64), none
        if column.is_strings != (self.kind == "string"):
            got = "strings" if column.is_strings else f"{values.dtype} values"
            raise TypeError(f"{self.owner} got {got}, but takes {self.kind}s. Convert them first.")
        if isinstance(values, CodedStrings):
            codes, tokens = values.codes.ravel(), values.distinct.cast(pa.large_binary())
            if values.packed is None:
                # An Arrow dictionary may hold a string twice.
                coded = tokens.dictionary_encode()
                if len(coded.dictionary) < len(tokens):
                    codes, tokens = coded.indices.to_numpy()[codes], coded.dictionary
            return tokens, codes if present is None else codes[present], present
        flat = np.asarray(values, object if column.is_strings else None).ravel()
        if is_float(flat.dtype):
            present = ~np.isnan(flat)
        flat = flat if present is None else flat[present]
        if column.is_strings:
            coded = binary_array(flat).dictionary_encode()
        else:
            coded = pa.array(cast_exact(flat, np.int64, self.owner)).dictionary_encode()
        return coded.dictionary, coded.indices.to_numpy(), present

    def _merge(self, other: Self) -> None:
        self.documents += other.documents
        self.add_tallies(other._parts)

    @property
    def merged_size(self) -> int:
        """The distinct tokens so far, less those of batches that wait to be merged."""
        return len(self._parts[0].tokens)

    def add_tallies(self, parts: Iterable[Tally]) -> None:
        self._parts = [*self._parts, *parts]
        # New parts wait until they outgrow the first, which keeps the work of joining linear.
        pending = sum(len(part.tokens) for part in self._parts[1:])
        if pending > max(self.merged_size, _MIN_PENDING):
            self.tally()
        elif len(self._parts) > _MAX_PARTS:
            self._parts = [self._parts[0], _joined(self._parts[1:])]

    def plain_values(self, tokens: pa.Array) -> list[str | int | float]:
        """Some of its tokens, as the values that they stand for."""
        return [as_text(x) if isinstance(x, bytes) else x for x in tokens.to_pylist()]

    def tokens_of(self, column: Column) -> Column:
        """What it counts of a batch."""
        return column

    def tally(self) -> Tally:
        if len(self._parts) > 1:
            self._parts = [_joined(self._parts)]
        return self._parts[0]

    def ranked(
        self,
        most: int | None = None,
        min_frequency: int = 1,
        exclude: Iterable[str | bytes | int] = (),
    ) -> Tally:
        """The commonest tokens first. As in Keras, of two that tie the greater comes first.

        Args:
            most: The largest number of tokens to give. By default, all.
            min_frequency: How often a token must have been seen.
            exclude: Tokens to leave out.

        Returns:
            An object with `tokens`, an Arrow array, and `counts`, which has a row for each token:
                its occurrences and, with `by_document`, its documents.
        """
        tally = self.tally()
        keep = tally.counts[:, 0] >= min_frequency
        for token in exclude:
            token = pa.scalar(
                as_bytes(token) if isinstance(token, str) else token, tally.tokens.type
            )
            keep &= pc.not_equal(tally.tokens, token).to_numpy(zero_copy_only=False)
        if most is not None and 0 < most < keep.sum():
            keep &= tally.counts[:, 0] >= np.partition(tally.counts[keep, 0], -most)[-most]
        tokens, counts = tally.tokens.filter(keep), tally.counts.compress(keep, axis=0)
        order = byte_order(tokens) if self.kind == "string" else np.argsort(tokens.to_numpy())
        # NumPy sorts integers of up to 16 bits in linear time.
        keys = counts[:, 0].take(order).astype(np.min_scalar_type(counts.max(initial=0)))
        order = order.take(np.argsort(keys, kind="stable")[::-1][:most])
        return Tally(tokens.take(order), counts.take(order, axis=0))


def _counted(strings: Packed, missing: np.ndarray | None) -> tuple[pa.Array, np.ndarray]:
    tokens, counts = strings.counted()
    if missing is not None:
        # A missing value stands as the empty string.
        counts = counts - (np.diff(offsets_of(tokens)) == 0) * np.count_nonzero(missing)
    return tokens.cast(pa.large_binary()), counts[:, None]


def _joined(parts: list[Tally]) -> Tally:
    parts = [part for part in parts if len(part.tokens)] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    coded = pa.concat_arrays([part.tokens for part in parts]).dictionary_encode()
    counts = np.concatenate([part.counts for part in parts])
    sums = np.zeros((counts.shape[1], len(coded.dictionary)), np.int64)
    for total, column in zip(sums, counts.T, strict=True):
        np.add.at(total, coded.indices.to_numpy(), column)
    return Tally(coded.dictionary, sums.T)


def _documents_of(column: Column) -> tuple[np.ndarray, int]:
    """The document of each value, and the number of documents."""
    if column.indices is not None:
        outer = column.dense_shape[:-1] or column.dense_shape
        return np.ravel_multi_index(tuple(column.indices.T[: len(outer)]), outer), math.prod(outer)
    shape = tuple(column.values.shape)
    if column.splits and len(shape) == 1:
        count, lengths = len(column.splits[-1]) - 1, np.diff(column.splits[-1])
    elif len(shape) > 1:
        count, lengths = math.prod(shape[:-1]), shape[-1]
    else:
        count, lengths = math.prod(shape), 1
    return np.repeat(np.arange(count), lengths), count
