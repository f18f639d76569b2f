"""Finds short strings straight from Arrow's buffers, with no Python object for any of them.

A string of up to 15 bytes and its length fit two 64-bit words, so NumPy can hash and compare a
whole batch at once, and exactly.
"""

import numpy as np
import pyarrow as pa

from kprep.kernel.threads import for_each_block

LONGEST = 15
# Few enough that the temporaries stay in the core's cache.
_STEP = 2**15
_FIRST, _SECOND = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xC2B2AE3D27D4EB4F)
_SIZES = np.arange(LONGEST + 2)
_BYTE_MASKS = np.array([(1 << 8 * size) - 1 for size in range(9)], np.uint64)
_HEAD_MASKS = _BYTE_MASKS[np.minimum(_SIZES, 8)]
_TAIL_MASKS = _BYTE_MASKS[np.clip(_SIZES - 8, 0, 7)]


def offsets_of(strings: pa.Array) -> np.ndarray:
    """Where each item of a large string or large binary array starts, and the last one ends."""
    return np.frombuffer(strings.buffers()[1], np.int64, len(strings) + 1, 8 * strings.offset)


def _words(strings: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Each string's first 8 bytes; and its next 7 under its length, which is 16 if longer."""
    offsets = offsets_of(strings)
    size = int(offsets[-1] - offsets[0])
    data = np.zeros(size // 8 + 3, "<u8")
    if size:
        data.view(np.uint8)[:size] = np.frombuffer(
            strings.buffers()[2], np.uint8, size, int(offsets[0])
        )
    starts = offsets[:-1] - offsets[0]
    # Whole words and shifts, as NumPy is slow to gather unaligned ones. Its shift by 64 gives 0.
    first, skip = starts >> 3, ((starts & 7) << 3).view(np.uint64)
    rest, middle = np.uint64(64) - skip, data[1:].take(first)
    sizes = np.minimum(offsets[1:] - offsets[:-1], LONGEST + 1)
    heads = (data.take(first) >> skip | middle << rest) & _HEAD_MASKS.take(sizes)
    tails = sizes.view(np.uint64) << np.uint64(56)
    if sizes.max() > 8:
        tails |= (middle >> skip | data[2:].take(first) << rest) & _TAIL_MASKS.take(sizes)
    return heads, tails


class ShortStrings:
    """An open-addressing table of the short ones among distinct `tokens`."""

    def __init__(self, tokens: pa.Array) -> None:
        heads, tails = _words(tokens)
        waiting = np.flatnonzero(np.diff(offsets_of(tokens)) <= LONGEST)
        self.has_all = len(waiting) == len(tokens)
        self._bits = max(4 * len(waiting), 2).bit_length()
        self._slots = np.full(1 << self._bits, -1, np.int32)
        # An empty slot leads to this last entry, whose length no string has.
        self._heads = np.append(heads, np.uint64(0))
        self._tails = np.append(tails, np.uint64(2**64 - 1))
        slots = self._home(heads[waiting], tails[waiting])
        while len(waiting):
            is_free = self._slots[slots] < 0
            # Backwards, so that of two tokens the earlier and commoner gets the slot.
            self._slots[slots[is_free][::-1]] = waiting[is_free][::-1]
            is_left = self._slots[slots] != waiting
            waiting, slots = waiting[is_left], (slots[is_left] + 1) % len(self._slots)

    def _home(self, heads: np.ndarray, tails: np.ndarray) -> np.ndarray:
        mixed = heads * _FIRST + tails
        mixed ^= mixed >> np.uint64(32)
        return (mixed * _SECOND >> np.uint64(64 - self._bits)).view(np.int64)

    def find(self, strings: pa.Array) -> np.ndarray:
        """The position of each string among the tokens. -1 if it is not there, or is long."""
        found = np.empty(len(strings), np.int64)

        def find_block(start: int) -> None:
            heads, tails = _words(strings.slice(start, _STEP))
            found[start : start + _STEP] = self._probe(heads, tails)

        for_each_block(find_block, range(0, len(strings), _STEP))
        return found

    def _probe(self, heads: np.ndarray, tails: np.ndarray) -> np.ndarray:
        slots, places = self._home(heads, tails), None
        found = held = self._slots.take(slots).astype(np.int64)
        while True:
            is_other = (self._heads.take(held) != heads) | (self._tails.take(held) != tails)
            again = np.flatnonzero(is_other & (held >= 0))
            if not len(again):
                return found
            places = again if places is None else places[again]
            heads, tails, slots = heads[again], tails[again], (slots[again] + 1) % len(self._slots)
            found[places] = held = self._slots.take(slots)
