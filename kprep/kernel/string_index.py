"""Finds packed strings among a vocabulary's tokens, by their words."""

import numpy as np
import pyarrow as pa

from kprep.columns import empty_aligned
from kprep.columns.numbers import splits_of
from kprep.columns.packed import (
    MOST_WORDS,
    Packed,
    StringBlock,
    all_words,
    differ,
    hashed,
    longest_in,
    offsets_of,
)
from kprep.threads import for_each_block

LONGEST_INDEXED = longest_in(MOST_WORDS)
# Every string pays for every word, so one table is only wide enough for this share of its tokens.
_SHARE_HELD = 0.9
# A table is this many words wider still, if it can then hold them all.
_SPARE_WORDS = 1
_EMPTY = -1
# The rows of some strings, their words, and the slots to try next.
_Searches = tuple[np.ndarray, np.ndarray, np.ndarray]


class StringIndex:
    """An open-addressing table of the shorter tokens, and another index of the rest.

    Args:
        tokens: Distinct strings of up to `LONGEST_INDEXED` bytes, one or more.
        positions: What to give for each.
    """

    def __init__(self, tokens: pa.Array, positions: np.ndarray) -> None:
        counts = np.diff(offsets_of(tokens)) // 8 + 1
        held = np.cumsum(np.bincount(counts))
        usual, most = int(held.searchsorted(_SHARE_HELD * len(tokens))), len(held) - 1
        self._count = most if 1 < usual >= most - _SPARE_WORDS else usual
        self._longer = None
        if self._count < most:
            fits = counts <= self._count
            self._longer = StringIndex(tokens.filter(~fits), positions[~fits])
            tokens, positions = tokens.filter(fits), positions[fits]
        is_in_order = positions[-1] == len(positions) - 1
        # An empty slot leads to the last entry, whose size no string has.
        self._positions = None if is_in_order else np.append(positions, _EMPTY)
        words = all_words(tokens, self._count)
        self._words = np.concatenate([words, np.full((1, self._count), 2**64 - 1, np.uint64)])
        self._bits = max(4 * len(tokens), 2**13).bit_length()
        self._slots = np.full(1 << self._bits, _EMPTY, np.int32)
        waiting, slots = np.arange(len(tokens)), self._home(words)
        while len(waiting):
            is_free = self._slots[slots] == _EMPTY
            # Backwards, so that of two tokens the earlier and commoner gets the slot.
            self._slots[slots[is_free][::-1]] = waiting[is_free][::-1]
            is_left = self._slots[slots] != waiting
            waiting, slots = waiting[is_left], (slots[is_left] + 1) % len(self._slots)

    def find(self, strings: Packed) -> np.ndarray:
        """The position of each string, or -1."""
        return self._find_in([block for _, block in strings.blocks(self._count)])

    def _find_in(self, blocks: list[StringBlock]) -> np.ndarray:
        starts = splits_of(np.array([len(block.bounds[0]) for block in blocks], np.int64))
        found = empty_aligned((int(starts[-1]),), np.dtype(np.int64))
        unsettled: list[_Searches] = []
        long: dict[int, np.ndarray] = {}

        def try_homes(number: int) -> None:
            block, start = blocks[number], starts[number]
            words = block.words(self._count)
            held, (rows, words, slots) = self._probe(words, self._home(words))
            found[start : start + len(held)] = held
            unsettled.append((rows + start, words, slots))
            if self._longer is not None:
                long[number] = np.flatnonzero(block.sizes > longest_in(self._count))

        for_each_block(try_homes, range(len(blocks)))
        # The few that met another token go on together, as each round has a fixed cost.
        if unsettled:
            places, words, slots = map(np.concatenate, zip(*unsettled, strict=True))
            while len(places):
                found[places], (rows, words, slots) = self._probe(words, slots)
                places = places[rows]
        if self._positions is not None:
            found[:] = self._positions[found]
        if self._longer is not None and (long := {n: x for n, x in long.items() if len(x)}):
            others = self._longer._find_in([blocks[n].chosen(rows) for n, rows in long.items()])
            found[np.concatenate([rows + starts[n] for n, rows in long.items()])] = others
        return found

    def _home(self, words: np.ndarray) -> np.ndarray:
        hashes = hashed(words)
        hashes >>= np.uint64(64 - self._bits)
        return hashes.view(np.int64)

    def _probe(self, words: np.ndarray, slots: np.ndarray) -> tuple[np.ndarray, _Searches]:
        """What is in each slot, and the searches that must go on."""
        # The slots are in range, and any mode is quicker than the one that checks.
        held = self._slots.take(slots, mode="wrap").astype(np.intp)
        (again,) = differ(self._words.take(held, axis=0, mode="wrap"), words).nonzero()
        again = again[held[again] != _EMPTY]
        return held, (again, words.take(again, axis=0), slots[again] + 1)
