"""Strings packed into Arrow's buffers, and worked on with no Python object for any of them.

A short string and its length fit a few 64-bit words, so NumPy can hash, compare and sort a whole
batch of them at once, and exactly.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kprep.columns.numbers import splits_of

# Few enough strings that the temporaries stay in the core's cache.
_BLOCK = 2**15
# Few enough that the objects are still there when `join` reads them a second time.
_JOINED = 2**11
# A word times this has all of its bits spread into the top ones.
SPREAD = np.uint64(0x9E3779B97F4A7C15)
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

    def blocks(self) -> Iterator[tuple[slice, "StringBlock"]]:
        """Runs of the strings, each with its place among them."""
        done = 0
        for chunk in getattr(self.array, "chunks", [self.array]):
            for first in range(0, len(chunk), _BLOCK):
                part = chunk.slice(first, _BLOCK)
                yield slice(done, done + len(part)), StringBlock(part, self.gap)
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
        words = np.empty(len(self), np.uint64)
        for place, block in self.blocks():
            (words[place],) = block.words(1)
            if words[place].max() >> _SIZE_SHIFT > longest_in(1):
                return None
        return words

    def _without_gap(self, items: pa.Array) -> pa.Array:
        if not self.gap:
            return items
        return pc.binary_slice(items.view(pa.large_binary()), 0, -self.gap).view(items.type)


class StringBlock:
    """Strings that lie one after another in a buffer. There is at least one."""

    def __init__(self, items: pa.Array, gap: int) -> None:
        self._offsets = offsets_of(items)
        self._data = np.frombuffer(items.buffers()[2] or b"", np.uint8)
        self._gap = gap

    def sizes(self) -> np.ndarray:
        sizes = self._offsets[1:] - self._offsets[:-1]
        return np.subtract(sizes, self._gap, out=sizes) if self._gap else sizes

    def words(self, count: int) -> list[np.ndarray]:
        """Each string's bytes in `count` little-endian words, with its size as the last byte.

        A string that is too long for them is cut, and given the size `8 * count`.
        """
        data, starts, width = self._data, self._offsets[:-1], 8 * count
        if starts[-1] + width > len(data):
            data = np.concatenate([data[starts[0] :], np.zeros(width, np.uint8)])
            starts = starts - starts[0]
        sizes = self.sizes()
        longest = int(np.maximum.reduce(sizes))
        step = longest + self._gap
        if self._offsets[-1] - self._offsets[0] == step * len(starts):
            # Codes and dates are all of one size, and so are a matrix as they lie.
            raw = np.ndarray((len(starts), count), "<u8", data, starts[0], (step, 8))
            sizes = np.array(min(longest, width))
        else:
            windows = np.ndarray(len(data) - width + 1, f"V{width}", data, 0, (1,))
            raw = windows[starts].view("<u8").reshape(-1, count)
            sizes = sizes if longest <= width else np.minimum(sizes, width)
        words = [raw[:, index] & masks[sizes] for index, masks in enumerate(_masks(count))]
        words[-1] |= sizes.view(np.uint64) << _SIZE_SHIFT
        return words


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
    """As `StringBlock.words`, with a row for each word."""
    words = np.empty((count, len(strings)), np.uint64)
    for place, block in Packed(strings).blocks():
        words[:, place] = block.words(count)
    return words


def byte_order(strings: pa.Array) -> np.ndarray:
    """The positions that sort distinct strings."""
    keys = all_words(strings, 1)[0].byteswap()
    order = np.argsort(keys)
    is_same = keys[order[1:]] == keys[order[:-1]]
    # Long strings that start alike are left to Arrow, which compares them one pair at a time.
    tied = np.flatnonzero(np.append(is_same, False) | np.append(False, is_same))
    order[tied] = order[tied][pc.sort_indices(strings.take(order[tied])).to_numpy()]
    return order


@functools.cache
def _masks(count: int) -> np.ndarray:
    """For each word, and then by a string's size, the bits that hold its bytes."""
    sizes = np.minimum(np.arange(8 * count + 1), longest_in(count))
    is_held = np.arange(8 * count) < sizes[:, None]
    return np.ascontiguousarray((is_held * np.uint8(255)).view("<u8").T)


def _strings_of(words: np.ndarray, kind: pa.DataType) -> pa.Array:
    sizes = (words >> _SIZE_SHIFT).view(np.int64)
    data = words.astype("<u8").view(np.uint8)[(np.arange(8) < sizes[:, None]).ravel()]
    return strings_in(data, splits_of(sizes), kind)
