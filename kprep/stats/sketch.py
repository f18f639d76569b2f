"""A small record of which values were seen, however many there were."""

import base64
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

SLOTS = 2**19
GROUPS = 64
_TOKENS_AT_ONCE = 2**14


@dataclass(frozen=True)
class ValueSketch:
    """Each value marks the one of `SLOTS` slots that it hashes to, and counts in one of `GROUPS`.

    A value whose slot has no mark was never seen. Merging loses nothing, in any order.

    Attributes:
        slots: Those that are marked, in order.
        counts: The number of values in each group.
    """

    slots: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    counts: np.ndarray = field(default_factory=lambda: np.zeros(GROUPS))

    @classmethod
    def of(cls, hashes: np.ndarray, counts: np.ndarray) -> "ValueSketch":
        """For distinct values, by their `token_hashes` and how often each occurs."""
        groups = hashes // SLOTS & (GROUPS - 1)
        return cls(_distinct(hashes & (SLOTS - 1)), np.bincount(groups, counts, GROUPS))

    def merged(self, other: "ValueSketch") -> "ValueSketch":
        slots = _distinct(np.concatenate([self.slots, other.slots]))
        return ValueSketch(slots, self.counts + other.counts)

    @property
    def free_share(self) -> float:
        """The chance that it can tell that a new value is new."""
        return 1 - len(self.slots) / SLOTS

    def lacks(self, hashes: np.ndarray) -> np.ndarray:
        """Marks the values that were surely not seen."""
        slots = hashes % SLOTS
        return np.searchsorted(self.slots, slots) == np.searchsorted(self.slots, slots, "right")

    def slots_text(self) -> str:
        """About a byte for each marked slot, and never more than 120 kB."""
        # The gaps are short, so their upper bytes are runs of zeros once they are side by side.
        gaps = np.diff(self.slots, prepend=-1).astype("<u4").view(np.uint8).reshape(-1, 4)
        packer = zlib.compressobj(strategy=zlib.Z_RLE)
        return base64.b64encode(packer.compress(gaps.T.tobytes()) + packer.flush()).decode()

    @classmethod
    def from_text(cls, text: str) -> "ValueSketch":
        """The slots that `slots_text` wrote. Any other text raises ValueError."""
        try:
            raw = zlib.decompressobj().decompress(base64.b64decode(text), 4 * SLOTS)
        except zlib.error as error:
            raise ValueError(str(error)) from error
        gaps = np.frombuffer(raw, np.uint8).reshape(4, -1).T.copy().view("<u4").ravel()
        if not gaps.all() or gaps.sum(dtype=np.int64) > SLOTS:
            raise ValueError("Its slots are out of order.")
        return cls(np.cumsum(gaps, dtype=np.int64) - 1)


def token_hashes(tokens: pa.Array) -> np.ndarray:
    """53 bits for each string, or each integer's decimal text. Saved sketches rely on them."""
    if pa.types.is_integer(tokens.type):
        tokens = tokens.cast(pa.large_string())
    tokens = tokens.cast(pa.large_binary())
    starts = range(0, len(tokens), _TOKENS_AT_ONCE)
    parts = [_hashed(tokens[start : start + _TOKENS_AT_ONCE]) for start in starts]
    return np.concatenate([np.zeros(0, np.int64), *parts])


def combination_hashes(columns: Sequence[tuple[pa.Array, np.ndarray]]) -> np.ndarray:
    """As `token_hashes`, for rows. Each column is its tokens, and each row's place among them."""
    first, *others = (token_hashes(tokens)[places] for tokens, places in columns)
    for hashes in others:
        mixed = _mixed(_mixed(first.view(np.uint64)) + hashes.view(np.uint64))
        first = (mixed >> np.uint64(11)).view(np.int64)
    return first


def _hashed(tokens: pa.Array) -> np.ndarray:
    """Sums each token's bytes, each times a number that its position fixes, and mixes the sum."""
    _, offsets, data = tokens.buffers()
    edges = np.frombuffer(offsets, np.int64)[tokens.offset : tokens.offset + len(tokens) + 1]
    text = np.frombuffer(data or b"", np.uint8)[edges[0] : edges[-1]]
    edges, lengths = edges - edges[0], np.diff(edges)
    factors = _mixed(np.arange(1, lengths.max() + 1, dtype=np.uint64)) | np.uint64(1)
    positions = np.arange(len(text))
    positions -= np.repeat(edges[:-1], lengths)
    products = factors.take(positions, mode="wrap")
    products *= text
    totals, is_held = lengths.astype(np.uint64), lengths > 0
    totals[is_held] += np.add.reduceat(products, edges[:-1][is_held])
    return (_mixed(totals) >> np.uint64(11)).astype(np.int64)


def _mixed(x: np.ndarray) -> np.ndarray:
    """The output function of SplitMix64."""
    x = x * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def _distinct(slots: np.ndarray) -> np.ndarray:
    ordered = np.sort(slots.astype(np.int32))
    return ordered[np.diff(ordered, prepend=-1) > 0].astype(np.int64)
