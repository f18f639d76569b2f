"""Finds packed strings among a vocabulary's tokens, by their words."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from kprep.columns import empty_aligned
from kprep.columns.packed import SPREAD, Packed, StringBlock, all_words, longest_in, offsets_of
from kprep.threads import for_each_block

# Enough for a UUID. Past this, finding the distinct strings first is as quick.
_MOST_WORDS = 5
# Every string pays for every word, so the words hold only this share of the tokens for sure.
_SHARE_HELD = 0.99
_EMPTY = -1


class ShortStrings:
    """An open-addressing table of the short ones among distinct `tokens`.

    Attributes:
        longest: The size of the longest string that it can hold.
        has_all: Whether no token is longer.
    """

    def __init__(self, tokens: pa.Array) -> None:
        sizes = np.diff(offsets_of(tokens))
        usual = int(np.quantile(sizes, _SHARE_HELD, method="higher"))
        self._count = min(usual // 8 + 1, _MOST_WORDS)
        self.longest = longest_in(self._count)
        waiting = np.flatnonzero(sizes <= self.longest)
        self.has_all = len(waiting) == len(tokens)
        self._bits = max(4 * len(waiting), 2**13).bit_length()
        self._slots = np.full(1 << self._bits, _EMPTY, np.int32)
        words = all_words(tokens, self._count)
        # An empty slot leads to the last entry, whose size no string has.
        self._words = np.pad(words, ((0, 0), (0, 1)), constant_values=2**64 - 1)
        slots = self._home(list(words[:, waiting]))
        while len(waiting):
            is_free = self._slots[slots] == _EMPTY
            # Backwards, so that of two tokens the earlier and commoner gets the slot.
            self._slots[slots[is_free][::-1]] = waiting[is_free][::-1]
            is_left = self._slots[slots] != waiting
            waiting, slots = waiting[is_left], (slots[is_left] + 1) % len(self._slots)

    def find(self, strings: Packed) -> np.ndarray:
        """The position of each string among the tokens. -1 if it is not there, or is long."""
        found = empty_aligned((len(strings),), np.dtype(np.int64))

        def find_block(part: tuple[slice, StringBlock]) -> None:
            place, block = part
            self._probe(block.words(self._count), found[place])

        for_each_block(find_block, list(strings.blocks()))
        return found

    def _home(self, words: Sequence[np.ndarray]) -> np.ndarray:
        mixed = words[0] * SPREAD
        for word in words[1:]:
            mixed = ((mixed ^ mixed >> np.uint64(32)) + word) * SPREAD
        mixed ^= mixed >> np.uint64(32)
        mixed *= SPREAD
        mixed >>= np.uint64(64 - self._bits)
        return mixed.view(np.int64)

    def _probe(self, words: list[np.ndarray], found: np.ndarray) -> None:
        slots = self._home(words)
        # The slots are in range, and any mode is quicker than the one that checks.
        found[:] = self._slots.take(slots, mode="wrap")
        held, places = found, None
        while True:
            is_other = self._words[0][held] != words[0]
            for index in range(1, self._count):
                is_other |= self._words[index][held] != words[index]
            again = is_other.nonzero()[0]
            again = again[held[again] != _EMPTY]
            if not len(again):
                return
            places = again if places is None else places[again]
            words, slots = [word[again] for word in words], slots[again] + 1
            found[places] = held = self._slots.take(slots, mode="wrap")
