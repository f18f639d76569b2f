"""TensorFlow's fingerprints as uint64 arithmetic, which XLA can compile.

Keras hashes an integer as its decimal text, and XLA has no strings. So the text is built in
64-bit words, and FarmHash's Fingerprint64 or SipHash-2-4 is computed on those.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from kprep.columns import Array

if TYPE_CHECKING:
    from kprep.kernel.ops import Ops

U = np.uint64
K0, K1, K2 = U(0xC3A5C85C97CB3127), U(0xB492B66FBE98F273), U(0x9AE16A3B2F90404F)
_CAT_FACTOR = U(0xC6A4A7935BD1E995)
SIP_START = (0x736F6D6570736575, 0x646F72616E646F6D, 0x6C7967656E657261, 0x7465646279746573)
_ZEROS = U(0x3030303030303030)

CROSS_SEED = U(0xDECAFCAFFE)
EMPTY_STRING = K2
# The text of any id fits so many words. The work of hashing it grows with their number.
ALL_WORDS = 3


def concatenate(ops: Ops, first: Array, second: Array) -> Array:
    """FingerprintCat64: one fingerprint of two."""
    mixed = mix(ops, second * _CAT_FACTOR) * _CAT_FACTOR ^ (first ^ _CAT_FACTOR)
    return mix(ops, mix(ops, mixed * _CAT_FACTOR) * _CAT_FACTOR)


@dataclass
class Text:
    """Up to 24 bytes as little-endian words.

    Attributes:
        head: The words from the first byte on, with zeros after the last.
        tail: The words that end at the last byte, last word last.
        may_pass_16: Whether any text may be longer than 16 bytes, which takes more work.
    """

    length: Array
    head: Sequence[Array]
    tail: Sequence[Array]
    may_pass_16: bool = True


def decimal_text(ops: Ops, ids: Array, words: int = ALL_WORDS) -> Text:
    """The decimal text of int64 or uint64 ids. Fewer `words` promise ids below `ids_in(words)`."""
    is_signed = ops.dtype(ids) == np.int64
    size = ops.bitcast(ids, U) if is_signed else ids
    zero = ops.zeros_like(size)
    has_sign = is_signed and words == ALL_WORDS
    sign = ops.shift_right(size, U(63)) if has_sign else zero
    if has_sign:
        size = (size ^ (zero - sign)) + sign

    # Groups of eight digits, last first. The text starts in the last one that is not 0.
    groups, leading, length = [], size, sign + U(1)
    for _ in range(words - 1):
        size, group = ops.divide(size, 10**8)
        groups.append(group)
        goes_on = size > U(0)
        leading, length = ops.where(goes_on, size, leading), length + ops.cast(goes_on, U) * U(8)
    for power in range(1, 8):
        length = length + ops.cast(leading >= U(10**power), U)

    tail = [_eight_digits(ops, group) for group in [size, *groups[::-1]]]
    start = zero + U(8 * words) - length
    if words == 1:
        return Text(length, [ops.shift_right(tail[0], start * U(8))], tail, may_pass_16=False)

    first_word, skip = ops.shift_right(start, U(3)), (start & U(7)) * U(8)
    if has_sign:
        # "-" is three below the "0" that it replaces.
        minus = ops.shift_left(sign * U(3), skip)
        tail = [word - ops.where(first_word == U(n), minus, zero) for n, word in enumerate(tail)]
    padded = [*tail, *[zero] * words]
    moved = [_pick(ops, first_word, padded[index : index + words]) for index in range(words + 1)]
    # Two shifts, as one of 64 bits is undefined.
    head = [
        ops.shift_right(low, skip) | ops.shift_left(ops.shift_left(high, U(1)), skip ^ U(63))
        for low, high in itertools.pairwise(moved)
    ]
    return Text(length, head, tail, may_pass_16=words > 2)


def ids_in(words: int) -> int:
    """The number of ids, from 0 up, whose text fits so many words."""
    return 10 ** (8 * words)


def farmhash(ops: Ops, text: Text) -> Array:
    """Fingerprint64 of text of 1 to 24 bytes."""
    length, first, last = text.length, text.head[0], text.tail[-1]
    factor = length * U(2) + K2

    # From four bytes on, every length ends in the same mix of two words.
    a = first + K2
    left = rotate(ops, last, 37) * factor + a
    right = (rotate(ops, a, 25) + last) * factor
    is_half = length < U(8)
    left = ops.where(is_half, (first & U(0xFFFFFFFF)) * U(8) + length, left)
    right = ops.where(is_half, ops.shift_right(last, U(32)), right)
    if text.may_pass_16:
        a, b, c, d = first * K1, text.head[1], last * factor, text.tail[-2] * K2
        is_long = length > U(16)
        left = ops.where(is_long, rotate(ops, a + b, 43) + rotate(ops, c, 30) + d, left)
        right = ops.where(is_long, a + rotate(ops, b + K2, 18) + c, right)
    mixed = mix(ops, (right ^ mix(ops, (left ^ right) * factor)) * factor) * factor

    middle = ops.shift_right(first, (length & U(2)) * U(4)) & U(0xFF)
    y = (first & U(0xFF)) + middle * U(256)
    z = length + ops.shift_right(last, U(56)) * U(4)
    return ops.where(length < U(4), mix(ops, y * K2 ^ z * K0) * K2, mixed)


def siphash(ops: Ops, text: Text, key: tuple[int, int]) -> Array:
    """SipHash-2-4 of text of up to 23 bytes."""
    zero = ops.zeros_like(text.length)
    state = [zero + U(start ^ key[index % 2] % 2**64) for index, start in enumerate(SIP_START)]
    last_word = ops.shift_right(text.length, U(3))
    ending = ops.shift_left(text.length, U(56))
    for index, word in enumerate([*text.head, zero][:3]):
        word = word | ops.where(last_word == U(index), ending, zero)
        taken = sip_rounds(ops, [*state[:3], state[3] ^ word], 2)
        taken[0] ^= word
        is_past = last_word < U(index)
        state = [ops.where(is_past, old, new) for old, new in zip(state, taken, strict=True)]
    a, b, c, d = sip_rounds(ops, [state[0], state[1], state[2] ^ U(0xFF), state[3]], 4)
    return a ^ b ^ c ^ d


def sip_rounds(ops: Ops, state: list[Array], rounds: int) -> list[Array]:
    a, b, c, d = state
    for _ in range(rounds):
        a, c = a + b, c + d
        b, d = rotate(ops, b, 51) ^ a, rotate(ops, d, 48) ^ c
        a, c = rotate(ops, a, 32) + d, c + b
        b, d = rotate(ops, b, 47) ^ c, rotate(ops, d, 43) ^ a
        c = rotate(ops, c, 32)
    return [a, b, c, d]


def _eight_digits(ops: Ops, number: Array) -> Array:
    """The eight characters of a number under 10**8, by splitting all its parts at once."""
    # Each product and shift is a division that is exact in its range: by 10**4, 100 and 10.
    high = ops.shift_right(number * U(109951163), U(40))
    word = high | ops.shift_left(number - high * U(10**4), U(32))
    high = ops.shift_right(word * U(10486), U(20)) & U(0x0000007F0000007F)
    word = high | ops.shift_left(word - high * U(100), U(16))
    high = ops.shift_right(word * U(103), U(10)) & U(0x000F000F000F000F)
    return (high | ops.shift_left(word - high * U(10), U(8))) + _ZEROS


def _pick(ops: Ops, index: Array, choices: list[Array]) -> Array:
    picked = choices[-1]
    for place, choice in enumerate(choices[:-1]):
        picked = ops.where(index == U(place), choice, picked)
    return picked


def mix(ops: Ops, word: Array) -> Array:
    return word ^ ops.shift_right(word, U(47))


def rotate(ops: Ops, word: Array, bits: int) -> Array:
    """Rotates to the right."""
    return ops.shift_right(word, U(bits)) | ops.shift_left(word, U(64 - bits))
