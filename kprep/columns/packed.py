"""Strings packed into Arrow's buffers, and worked on with no Python object for any of them.

A string and its size make a row of 64-bit words, so NumPy can hash, compare and sort a whole
batch of them at once, and exactly.
"""

import functools
import os
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kprep.columns.numbers import splits_of

# Few enough strings that the temporaries stay in the cache, and enough that threads seldom wait.
_BLOCK, _WORDS_A_BLOCK = 2**15, 2**19
# Few enough that the objects are still there when `join` reads them a second time.
_JOINED = 2**11
# A row's last byte is its string's size, so it can have no more words.
MOST_WORDS = 31
# Odd, so that a word times any of them has all of its bits spread into the top ones.
_SPREADS = np.random.default_rng(0).integers(2**64, size=MOST_WORDS, dtype=np.uint64) | np.uint64(1)
_SPREADS[0] = 0x9E3779B97F4A7C15
_HALF = np.uint64(32)
# Up to so many words a row, NumPy is quicker by columns than by rows.
_FEW_WORDS = 3
_SIZE_SHIFT = np.uint64(56)


@dataclass(slots=True)
class Packed:
    """Large strings or large binary with no nulls.

    Attributes:
        gap: The number of bytes at the end of each item that are no part of its string.
    """

    array: pa.Array | pa.ChunkedArray
    gap: int = 0

    @classmethod
    def of_objects(cls, strings: np.ndarray) -> "Packed | None":
        """None unless all are text that UTF-8 holds, with no NUL in it."""
        # `join` checks and copies them more quickly than Arrow's conversion does.
        chunks = []
        for first in range(0, len(strings), _BLOCK):
            block = strings[first : first + _BLOCK]
            pieces = (block[at : at + _JOINED].tolist() for at in range(0, len(block), _JOINED))
            try:
                data = "\0".join([*map("\0".join, pieces), ""]).encode()
            except (TypeError, UnicodeEncodeError):
                return None
            ends = np.flatnonzero(np.frombuffer(data, np.uint8) == 0)
            if len(ends) != len(block):
                return None
            offsets = np.zeros(len(block) + 1, np.int64)
            np.add(ends, 1, out=offsets[1:])
            chunks.append(strings_in(data, offsets, pa.large_string()))
        return cls(pa.chunked_array(chunks, pa.large_string()), gap=1)

    def __len__(self) -> int:
        return len(self.array)

    def blocks(self, words: int = 1) -> Iterator[tuple[slice, "StringBlock"]]:
        """Runs of the strings that suit rows of so many words, each with its place among them."""
        return self.blocks_of(min(_BLOCK, _WORDS_A_BLOCK // words))

    def blocks_of(self, rows: int) -> Iterator[tuple[slice, "StringBlock"]]:
        done = 0
        for chunk in getattr(self.array, "chunks", [self.array]):
            for first in range(0, len(chunk), rows):
                part = chunk.slice(first, rows)
                yield slice(done, done + len(part)), StringBlock.of(part, self.gap)
                done += len(part)

    def coded(self) -> tuple[pa.Array, np.ndarray]:
        """The distinct strings, and each string's position among them."""
        words = self._single_words()
        # Arrow hashes integers several times faster than strings.
        coded = (self.array if words is None else pa.array(words)).dictionary_encode()
        if isinstance(coded, pa.ChunkedArray):
            coded = coded.combine_chunks()
        codes = coded.indices.to_numpy().astype(np.intp)
        if words is None:
            return self._without_gap(coded.dictionary), codes
        return _strings_of(coded.dictionary.to_numpy(), self.array.type), codes

    def counted(self) -> tuple[pa.Array, np.ndarray]:
        """The distinct strings, and how often each occurs."""
        words = self._single_words()
        if words is None:
            distinct, counts = pc.value_counts(self.array).flatten()
            return self._without_gap(distinct), counts.to_numpy()
        words.sort()
        starts = np.append(0, np.flatnonzero(words[1:] != words[:-1]) + 1)[: len(words)]
        return _strings_of(words[starts], self.array.type), np.diff(starts, append=len(words))

    def _single_words(self) -> np.ndarray | None:
        """One word for each string, or None if some string needs more."""
        words = np.empty((len(self), 1), np.uint64)
        for place, block in self.blocks():
            if block.sizes.max() > longest_in(1):
                return None
            words[place] = block.words(1)
        return words[:, 0]

    def _without_gap(self, items: pa.Array) -> pa.Array:
        if not self.gap:
            return items
        return pc.binary_slice(items.view(pa.large_binary()), 0, -self.gap).view(items.type)


@dataclass
class StringBlock:
    """One or more strings in a buffer, in the order in which they lie there.

    Attributes:
        bounds: Where each starts and where the next would, with `gap` bytes between the two.
    """

    data: np.ndarray
    bounds: tuple[np.ndarray, np.ndarray]
    gap: int

    @classmethod
    def of(cls, items: pa.Array, gap: int) -> "StringBlock":
        offsets, data = offsets_of(items), np.frombuffer(items.buffers()[2] or b"", np.uint8)
        return cls(data, (offsets[:-1], offsets[1:]), gap)

    @property
    def sizes(self) -> np.ndarray:
        sizes = self.bounds[1] - self.bounds[0]
        return np.subtract(sizes, self.gap, out=sizes) if self.gap else sizes

    def chosen(self, rows: np.ndarray) -> "StringBlock":
        """Those at the ascending `rows`."""
        return StringBlock(self.data, (self.bounds[0][rows], self.bounds[1][rows]), self.gap)

    def first_bytes(self, width: int, rows: np.ndarray | None = None) -> np.ndarray:
        """A new matrix of the bytes from each string's start on, whatever follows its end.

        Args:
            rows: The ascending places of the strings, if not all are wanted.
        """
        data, starts = self.data, self.bounds[0] if rows is None else self.bounds[0].take(rows)
        if starts[-1] + width > len(data):
            data = np.concatenate([data[starts[0] :], np.zeros(width, np.uint8)])
            starts = starts - starts[0]
        windows = np.ndarray(len(data) - width + 1, f"V{width}", data, 0, (1,))
        return windows[starts].view(np.uint8).reshape(-1, width)

    def words(self, count: int) -> np.ndarray:
        """A row of `count` little-endian words for each string, with its size as the last byte.

        A string that is too long for them is cut, and given the size `8 * count`.
        """
        sizes = self.sizes
        size, (starts, ends) = int(sizes[0]), self.bounds
        is_matrix = ends[-1] - starts[0] == (size + self.gap) * len(sizes) and (sizes == size).all()
        if is_matrix and count <= _FEW_WORDS and starts[-1] + 8 * count <= len(self.data):
            # Codes and dates are all of one size, and so are a matrix as they lie.
            words, held = np.empty((len(sizes), count), np.uint64), min(size, 8 * count)
            raw = np.ndarray(words.shape, "<u8", self.data, starts[0], (size + self.gap, 8))
            for index, mask in enumerate(_masks(count)[held]):
                np.bitwise_and(raw[:, index], mask, out=words[:, index])
            words[:, -1] |= np.uint64(held) << _SIZE_SHIFT
            return words
        sizes, rows = np.minimum(sizes, 8 * count), self.first_bytes(8 * count)
        words = rows.view("<u8")
        words &= _masks(count).take(sizes, axis=0)
        rows[:, -1] = sizes
        return words


def hashed(words: np.ndarray) -> np.ndarray:
    """A hash of each row, to be used by its top bits."""
    # A product carries bits only upwards, so the high ones are first brought down.
    folded = words >> _HALF
    folded ^= words
    count = words.shape[1]
    if count > _FEW_WORDS:
        hashes = np.vecdot(folded, _SPREADS[:count])
    else:
        hashes = folded[:, 0] * _SPREADS[0]
        for index in range(1, count):
            hashes += folded[:, index] * _SPREADS[index]
    hashes ^= hashes >> _HALF
    hashes *= _SPREADS[0]
    return hashes


def differ(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Marks the rows in which two matrices of words differ."""
    rows, count = first.shape
    if count == 1:
        return first[:, 0] != second[:, 0]
    # NumPy is slow to reduce a short axis, so a row's marks are read eight at a time, as words.
    marks = np.empty(rows * count + 8, bool)
    np.not_equal(first, second, out=marks[:-8].reshape(rows, count))
    differs = np.zeros(rows, bool)
    for start in range(0, count, 8):
        own = np.uint64(256 ** min(count - start, 8) - 1)
        differs |= np.ndarray(rows, "<u8", marks, start, (count,)) & own != 0
    return differs


def longest_in(words: int) -> int:
    """The most bytes that so many words hold beside the size."""
    return 8 * words - 1


def offsets_of(strings: pa.Array) -> np.ndarray:
    """Where each item of a large string or large binary array starts, and the last one ends."""
    return np.frombuffer(strings.buffers()[1], np.int64, len(strings) + 1, 8 * strings.offset)


def strings_in(data: bytes | np.ndarray, offsets: np.ndarray, kind: pa.DataType) -> pa.Array:
    """Large strings or large binary on `data`'s memory. Nothing checks the offsets."""
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
    return pa.Array.from_buffers(kind, len(offsets) - 1, buffers)


def all_words(strings: pa.Array, count: int) -> np.ndarray:
    """As `StringBlock.words`."""
    words = np.empty((len(strings), count), np.uint64)
    for place, block in Packed(strings).blocks(count):
        words[place] = block.words(count)
    return words


def byte_order(strings: pa.Array) -> np.ndarray:
    """The positions that sort distinct strings."""
    if len(strings) < 2:
        return np.arange(len(strings))
    # The start that all share, as URLs and codes do, tells nothing.
    ends = pc.min_max(strings.view(pa.large_binary())).as_py().values()
    shared = len(os.path.commonprefix(list(ends)))  # noqa: RUF071  They are no paths.
    block = StringBlock.of(strings, 0)
    rest = StringBlock(block.data, (block.bounds[0] + shared, block.bounds[1]), 0)
    words = rest.first_bytes(8).view("<u8")[:, 0] & _masks(1)[np.minimum(rest.sizes, 8), 0]
    keys = words.byteswap()
    order = np.argsort(keys)
    is_same = keys[order[1:]] == keys[order[:-1]]
    # Long strings that start alike are left to Arrow, which compares them one pair at a time.
    tied = np.flatnonzero(np.append(is_same, False) | np.append(False, is_same))
    order[tied] = order[tied][pc.sort_indices(strings.take(order[tied])).to_numpy()]
    return order


@functools.cache
def _masks(count: int) -> np.ndarray:
    """By a string's size, the bits of each word that hold its bytes."""
    sizes = np.minimum(np.arange(8 * count + 1), longest_in(count))
    is_held = np.arange(8 * count) < sizes[:, None]
    return (is_held * np.uint8(255)).view("<u8")


def _strings_of(words: np.ndarray, kind: pa.DataType) -> pa.Array:
    sizes = (words >> _SIZE_SHIFT).view(np.int64)
    data = words.astype("<u8").view(np.uint8)[(np.arange(8) < sizes[:, None]).ravel()]
    return strings_in(data, splits_of(sizes), kind)
