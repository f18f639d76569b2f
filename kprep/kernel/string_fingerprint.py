"""FarmHash's Fingerprint64 of strings of any length, as uint64 arithmetic on their words.

Words are little-endian. They may run past a string's ends, and what they hold there is unused.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from kprep.columns import Array
from kprep.kernel.fingerprint import EMPTY_STRING, K0, K1, K2, Text, U, farmhash, mix, rotate

if TYPE_CHECKING:
    from kprep.kernel.ops import Ops

# A string longer than this many bytes is taken in blocks of as many.
BLOCK = 64
Words = Sequence[Array]


def up_to_32(ops: Ops, length: Array, head: Words, tail: Words) -> Array:
    """From a string's first two words and its last two."""
    # The formula for the longest integers holds that far.
    return ops.where(length == U(0), EMPTY_STRING, farmhash(ops, Text(length, head, tail)))


def up_to_64(ops: Ops, length: Array, head: Words, tail: Words) -> Array:
    """From the first four words and the last four of a string of over 32 bytes."""
    factor = length * U(2) + K2
    a, b, c = head[0] * K2, head[1], tail[3] * factor
    y = rotate(ops, a + b, 43) + rotate(ops, c, 30) + tail[2] * K2
    z = _pair(ops, y, a + rotate(ops, b + K2, 18) + c, factor)
    e, f, g = head[2] * factor, head[3], (y + tail[0]) * factor
    left = rotate(ops, e + f, 43) + rotate(ops, g, 30) + (z + tail[1]) * factor
    return _pair(ops, left, e + rotate(ops, f + a, 18) + g, factor)


def first_state(ops: Ops, first_word: Array) -> list[Array]:
    """That of a longer string, ahead of its first block."""
    zero = ops.zeros_like(first_word)
    y = zero + U((81 * int(K1) + 113) % 2**64)
    z = mix(ops, y * K2 + U(113)) * K2
    return [first_word + U(81 * int(K2) % 2**64), y, z, *[zero] * 4]


def after_block(
    ops: Ops, state: Words, words: Words, factor: Array = K1, weight: int = 1
) -> list[Array]:
    """The state after eight more words, which must leave at least a byte of the string."""

    def half(words: Words, a: Array, b: Array) -> list[Array]:
        a = a + words[0]
        total = a + words[1] + words[2]
        return [total + words[3], rotate(ops, b + a + words[3], 21) + rotate(ops, total, 44) + a]

    x, y, z, v0, v1, w0, w1 = state
    x = rotate(ops, x + y + v0 + words[1], 37) * factor ^ w1 * U(weight)
    y = rotate(ops, y + v1 + words[6], 42) * factor + v0 * U(weight) + words[5]
    z = rotate(ops, z + w0, 33) * factor
    return [z, y, x, *half(words[:4], v1 * factor, x + w0), *half(words[4:], z + w1, y + words[2])]


def past_64(ops: Ops, length: Array, state: Words, tail: Words) -> Array:
    """From the state after all of a string's blocks, and its last eight words."""
    x, y, z, v0, v1, w0, w1 = state
    factor = (z & U(0xFF)) * U(2) + K1
    w0 = w0 + ((length - U(1)) & U(BLOCK - 1))
    v0 = v0 + w0
    x, y, z, v0, v1, w0, w1 = after_block(ops, [x, y, z, v0, v1, w0 + v0, w1], tail, factor, 9)
    first = _pair(ops, v0, w0, factor) + mix(ops, y) * K0 + z
    return _pair(ops, first, _pair(ops, v1, w1, factor) + x, factor)


def _pair(ops: Ops, first: Array, second: Array, factor: Array) -> Array:
    return factor * mix(ops, (second ^ mix(ops, (first ^ second) * factor)) * factor)
