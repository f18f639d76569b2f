"""Rows grouped by the values of one or more columns."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kprep.columns import CodedStrings, Column, cast_exact
from kprep.columns.numbers import is_float
from kprep.columns.strings import binary_array

# Integers that span at most this many slots each are numbered by indexing, not by hashing.
_SLOTS_A_ROW = 4
# A value's code in a `Numbering`.
UNSEEN, MISSING, FIRST_TOKEN = 0, 1, 2


@dataclass(frozen=True)
class Coded:
    """Distinct strings or integers, and each row's place among them. Null is the missing value."""

    tokens: pa.Array
    codes: np.ndarray

    @classmethod
    def of(cls, column: Column) -> Self:
        """Takes one known value a row. The empty string counts as missing, as it does in graphs."""
        values = column.values
        if column.is_blank:
            return cls(pa.nulls(1), np.zeros(column.shape[0] or 0, np.int64))
        missing = None if column.missing is None else column.missing.ravel()
        if column.is_strings:
            tokens, codes = _coded_strings(values)
        else:
            values = values.ravel()
            if is_float(values.dtype):
                missing = np.isnan(values)
                values = np.where(missing, 0, values)
            is_unsigned = values.dtype == np.uint64
            whole = values if is_unsigned else _whole(values, column.owner)
            distinct, codes = numbered(whole.view(np.int64))
            tokens = pa.array(distinct)
        if missing is not None and missing.any():
            codes = np.where(missing, len(tokens), codes)
            tokens = pa.concat_arrays([tokens, pa.nulls(1, tokens.type)])
        return cls.of_repeating(tokens, codes) if column.is_strings else cls(tokens, codes)

    @classmethod
    def of_repeating(cls, tokens: pa.Array, codes: np.ndarray) -> Self:
        """From tokens among which a value may stand twice."""
        coded = tokens.dictionary_encode(null_encoding="encode")
        if len(coded.dictionary) == len(tokens):
            return cls(tokens, codes)
        return cls(coded.dictionary, coded.indices.to_numpy().take(codes))

    @classmethod
    def joined(cls, parts: Sequence["Coded"], owner: str) -> Self:
        """The rows of all the parts, in order."""
        kinds = {part.tokens.type for part in parts} - {pa.null()}
        if len(kinds) > 1:
            raise TypeError(f"{owner} got both strings and numbers in one column. Pass one kind.")
        codes = [part.codes for part in parts]
        if not kinds:
            return cls(pa.nulls(1), np.concatenate(codes))
        (kind,) = kinds
        starts = np.cumsum([0, *(len(part.tokens) for part in parts[:-1])])
        tokens = pa.concat_arrays([part.tokens.cast(kind) for part in parts])
        shifted = [own + start for own, start in zip(codes, starts, strict=True)]
        return cls.of_repeating(tokens, np.concatenate(shifted))

    @property
    def is_strings(self) -> bool:
        return bool(self.tokens.type == pa.large_binary())

    def take(self, rows: np.ndarray) -> "Coded":
        return Coded(self.tokens, self.codes[rows])

    def token_column(self, owner: str) -> Column:
        """The tokens as a column, to compute something for each of them once."""
        tokens = self.tokens if self.is_strings else self.tokens.cast(pa.int64())
        missing = tokens.is_null().to_numpy(zero_copy_only=False) if tokens.null_count else None
        if self.is_strings:
            strings = CodedStrings(tokens.fill_null(b""), np.arange(len(tokens)))
            return Column(strings, owner, missing)
        return Column(tokens.fill_null(0).to_numpy(), owner, missing)


@dataclass(frozen=True)
class Numbering:
    """A number from 1 up for each value of a column, or each combination of several that occurs.

    With one column it is the value's code. Each further column pairs the number so far with its
    own code, as `number * size + code`, and the pair's position, plus 1, is the next number.

    Attributes:
        tokens: For each column, its strings or integers.
        pairs: For each column but the first.
    """

    tokens: list[pa.Array]
    pairs: list[pa.Array]

    @classmethod
    def of(cls, columns: Sequence[Coded]) -> tuple[Self, np.ndarray]:
        """The numbering of these rows, and the number of each."""
        tokens, pairs, ids = [], [], np.zeros(0, np.int64)
        for column in columns:
            is_kept = np.bincount(column.codes, minlength=len(column.tokens)) > 0
            is_kept &= column.tokens.is_valid().to_numpy(zero_copy_only=False)
            kept = column.tokens.filter(is_kept)
            tokens.append(kept if column.is_strings else kept.cast(pa.int64()))
            codes = np.where(is_kept, np.cumsum(is_kept) + FIRST_TOKEN - 1, MISSING)[column.codes]
            if len(tokens) > 1:
                distinct, places = numbered(ids * (len(kept) + FIRST_TOKEN) + codes)
                pairs.append(pa.array(distinct))
                codes = places.astype(np.int64) + 1
            ids = codes
        return cls(tokens, pairs), ids

    def sizes(self) -> np.ndarray:
        """The number of codes that each column has."""
        return np.array([len(tokens) + FIRST_TOKEN for tokens in self.tokens], np.int64)

    @property
    def size(self) -> int:
        """A bound on the numbers."""
        return len(self.pairs[-1]) + 1 if self.pairs else int(self.sizes()[0])


def _whole(values: np.ndarray, owner: str) -> np.ndarray:
    try:
        return cast_exact(values, np.int64, owner)
    except ValueError as error:
        raise ValueError(f"{error} To group such numbers, pass a resolution.") from None


def _coded_strings(values: CodedStrings | np.ndarray) -> tuple[pa.Array, np.ndarray]:
    if isinstance(values, CodedStrings):
        tokens, codes = values.fewest()
        tokens = tokens.cast(pa.large_binary())
    else:
        coded = binary_array(np.asarray(values, object).ravel()).dictionary_encode()
        tokens, codes = coded.dictionary, coded.indices.to_numpy()
    is_empty = pc.equal(pc.binary_length(tokens), 0)
    return pc.if_else(is_empty, pa.scalar(None, tokens.type), tokens), codes


def numbered(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct int64 values in no set order, and each value's place among them."""
    if not len(values):
        return values, values
    lowest, highest = int(values.min()), int(values.max())
    if highest - lowest > _SLOTS_A_ROW * len(values):
        if (highest - lowest).bit_length() + len(values).bit_length() < 63:
            return _numbered_by_sorting(values, lowest)
        coded = pa.array(values).dictionary_encode()
        return coded.dictionary.to_numpy(), coded.indices.to_numpy()
    offsets = values - lowest if lowest else values
    is_used = np.zeros(highest - lowest + 1, bool)
    is_used[offsets] = True
    used = np.flatnonzero(is_used)
    if len(used) == len(is_used):
        return used + lowest, offsets
    places = np.empty(len(is_used), np.int64)
    places[used] = np.arange(len(used))
    return used + lowest, places.take(offsets)


def _numbered_by_sorting(values: np.ndarray, lowest: int) -> tuple[np.ndarray, np.ndarray]:
    """Each value carries its row in its low bits, as a plain sort is far quicker than argsort."""
    bits = len(values).bit_length()
    packed = values - lowest
    packed <<= bits
    packed |= np.arange(len(values))
    packed.sort()
    ordered = packed >> bits
    is_new = _run_starts(ordered)
    packed &= (1 << bits) - 1
    places = np.empty(len(values), np.int64)
    places[packed] = np.cumsum(is_new) - 1
    return ordered[is_new] + lowest, places


def _run_starts(ordered: np.ndarray) -> np.ndarray:
    is_new = np.ones(len(ordered), bool)
    np.not_equal(ordered[1:], ordered[:-1], is_new[1:])
    return is_new


def summed(
    columns: Sequence[Coded], rows: int, weights: Sequence[np.ndarray | None]
) -> tuple[list[Coded], list[np.ndarray]]:
    """Each combination that occurs, once, and its sums of the weights. None counts the rows."""
    sizes = [len(column.tokens) for column in columns]
    bound = math.prod(sizes)
    if bound >= 2**63:
        ids, count = group_ids(columns, rows)
        members = np.empty(count, np.int64)
        members[ids] = np.arange(rows)
        return [x.take(members) for x in columns], [np.bincount(ids, x, count) for x in weights]
    combined = _combined(columns, rows)
    if bound <= _SLOTS_A_ROW * rows:
        counts = np.bincount(combined, minlength=bound)
        distinct = np.flatnonzero(counts)
        sums = [(counts if x is None else np.bincount(combined, x))[distinct] for x in weights]
    elif all(x is None for x in weights):
        ordered = np.sort(combined)
        starts = np.flatnonzero(_run_starts(ordered))
        distinct, sums = ordered[starts], [np.diff(starts, append=rows)] * len(weights)
    else:
        distinct, ids = numbered(combined)
        sums = [np.bincount(ids, x, len(distinct)) for x in weights]
    result = []
    for column, size in zip(columns[::-1], sizes[::-1], strict=True):
        rest = distinct // size
        result.append(Coded(column.tokens, distinct - rest * size))
        distinct = rest
    return result[::-1], sums


def _combined(columns: Sequence[Coded], rows: int) -> np.ndarray:
    combined = columns[0].codes.astype(np.int64) if columns else np.zeros(rows, np.int64)
    for column in columns[1:]:
        combined *= len(column.tokens)
        combined += column.codes
    return combined


def group_ids(columns: Sequence[Coded], rows: int) -> tuple[np.ndarray, int]:
    """A number for each row's combination, and how many there are."""
    ids, count = np.zeros(rows, np.int64), 1
    for column in columns:
        distinct, ids = numbered(ids.astype(np.int64) * len(column.tokens) + column.codes)
        count = len(distinct)
    return ids, count
