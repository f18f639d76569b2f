"""TensorFlow's hashes of strings of any length, as graph arithmetic."""

from typing import cast

import numpy as np

from kprep.columns import Array
from kprep.kernel import string_fingerprint as formulas
from kprep.kernel.fingerprint import SIP_START, U, sip_rounds
from kprep.kernel.ops import Salt
from kprep.kernel.string_fingerprint import BLOCK
from kprep.onnx.exporting.builder import MICROSOFT
from kprep.onnx.exporting.loops import loop, only_if
from kprep.onnx.exporting.tensor import GraphTensor

_LOW_32 = 2**32 - 1
# A character takes one more byte of UTF-8 for each of these that it matches.
_WIDER = tuple(rf"[\x{{{first:x}}}-\x{{10ffff}}]" for first in (0x80, 0x800, 0x10000))


def string_hashes(strings: GraphTensor, salt: Salt) -> GraphTensor:
    """All 64 bits of each string's FarmHash, or with a salt its SipHash."""
    ops = strings.ops
    if ops.graph.standard_only:
        raise ValueError(
            "it hashes strings, and no standard operator gives a string's bytes. Leave out "
            "standard_only=True, or give the strings ids with a StringLookup that has one OOV "
            "index."
        )
    # The tokenizer needs a row and a character, so a spare string goes last.
    data = _Bytes(ops.concat([ops.reshape(strings, [-1]), ["."]], 0))
    hashed = _siphash(data, salt) if salt else _farmhash(data)
    return ops.reshape(hashed[:-1], ops.shape(strings))


class SplitStrings:
    """The characters of a vector of strings, end to end. There must be at least one.

    Attributes:
        counts: The number in each string.
        widths: The number of bytes in each.
        utf8: Those bytes as a little-endian number.
    """

    def __init__(self, strings: GraphTensor) -> None:
        ops = strings.ops
        options: dict[str, Array] = {
            "mark": 0,
            "mincharnum": 1,
            "pad_value": "",
            "separators": [""],
        }
        grid = strings.apply("Tokenizer", shape=(None, None), domain=MICROSOFT, **options)
        is_character = grid != ""
        characters = ops.select(ops.reshape(grid, [-1]), ops.reshape(is_character, [-1]))
        widths = ops.tensor(1)
        for pattern in _WIDER:
            widths = widths + characters.apply("RegexFullMatch", dtype=bool, pattern=pattern)
        self.characters, self.counts = characters, ops.count_true(is_character)
        self.widths, self.utf8 = widths, _utf8(characters, widths)


class _Bytes:
    """The UTF-8 of a vector of strings, end to end."""

    def __init__(self, strings: GraphTensor) -> None:
        ops = self.ops = strings.ops
        split = SplitStrings(strings)
        counts, widths = split.counts, split.widths
        shifts = np.arange(0, 32, 8, dtype=U)
        spread = ops.shift_right(split.utf8[:, None], shifts) & 0xFF
        is_byte = widths[:, None] > np.arange(4)
        stream = ops.select(ops.reshape(spread, [-1]), ops.reshape(is_byte, [-1]))

        # With margins, every formula can read from every string, whichever one it then takes.
        words = ops.concat([np.zeros(BLOCK, U), stream, np.zeros(2 * BLOCK, U)], 0)
        for size in (1, 2, 4):
            words = words[:-size] | ops.shift_left(words[size:], 8 * size)
        self._words = words
        offsets = ops.concat([[0], ops.cumsum(widths)], 0) + BLOCK
        last = ops.cumsum(counts)
        self.start, self.end = ops.gather(offsets, last - counts), ops.gather(offsets, last)
        self.length = self.end - self.start

    def word(self, place: GraphTensor, offset: int = 0) -> GraphTensor:
        """The eight bytes from a place on, little-endian."""
        return self.ops.gather(self._words, place + offset if offset else place)

    def words(self, place: GraphTensor, count: int) -> list[GraphTensor]:
        return [self.word(place, 8 * index) for index in range(count)]

    def last_words(self, count: int) -> list[GraphTensor]:
        return [self.word(self.end, 8 * index) for index in range(-count, 0)]


def _utf8(characters: GraphTensor, widths: GraphTensor) -> GraphTensor:
    """Each character's bytes as a number, by undoing its MurmurHash3 one step at a time."""
    ops = characters.ops

    def divided(x: GraphTensor, factor: int) -> GraphTensor:
        return x * pow(factor, -1, 2**32) & _LOW_32

    def rotated(x: GraphTensor, bits: int) -> GraphTensor:
        return (ops.shift_right(x, bits) | ops.shift_left(x, 32 - bits)) & _LOW_32

    x = characters.apply("MurmurHash3", dtype="uint32", domain=MICROSOFT, seed=0, positive=1)
    x = x.cast(U)
    x = divided(x ^ ops.shift_right(x, 16), 0xC2B2AE35)
    x = divided(x ^ ops.shift_right(x, 13) ^ ops.shift_right(x, 26), 0x85EBCA6B)
    x = x ^ ops.shift_right(x, 16) ^ widths.cast(U)
    # Four bytes are a whole block, which is mixed once more than a shorter tail.
    x = ops.where(widths == 4, rotated(divided(x - 0xE6546B64, 5), 13), x)
    return divided(rotated(divided(x, 0x1B873593), 15), 0xCC9E2D51)


def _farmhash(data: _Bytes) -> GraphTensor:
    ops, length = data.ops, data.length.cast(U)

    def up_to_64() -> GraphTensor:
        hashed = formulas.up_to_64(ops, length, data.words(data.start, 4), data.last_words(4))
        return ops.where(is_medium, hashed, short)

    short = formulas.up_to_32(ops, length, data.words(data.start, 2), data.last_words(2))
    is_medium, is_long = data.length > 32, data.length > BLOCK
    medium = only_if(is_medium, up_to_64, cast(GraphTensor, short))
    return only_if(is_long, lambda: ops.where(is_long, _past_64(data), medium), medium)


def _past_64(data: _Bytes) -> Array:
    ops = data.ops
    blocks = ops.maximum(data.length - 1, 0) // BLOCK

    def step(index: GraphTensor, *state: GraphTensor) -> list[GraphTensor]:
        is_active = blocks > index
        place = data.start + ops.where(is_active, index * BLOCK, 0)
        taken = formulas.after_block(ops, state, data.words(place, 8))
        return [ops.where(is_active, new, old) for new, old in zip(taken, state, strict=True)]

    first = cast("list[GraphTensor]", formulas.first_state(ops, data.word(data.start)))
    state = loop(ops.longest(blocks), first, step)
    return formulas.past_64(ops, data.length.cast(U), state, data.last_words(8))


def _siphash(data: _Bytes, key: tuple[int, int]) -> GraphTensor:
    ops, length = data.ops, data.length.cast(U)
    last_word = data.length // 8
    rest = ops.shift_left(U(1), (length & 7) * 8) - 1
    ending = data.word(data.start + last_word * 8) & rest | ops.shift_left(length, 56)

    def step(index: GraphTensor, *state: GraphTensor) -> list[GraphTensor]:
        is_whole = last_word > index
        word = ops.where(
            is_whole, data.word(data.start + ops.where(is_whole, index * 8, 0)), ending
        )
        taken = sip_rounds(ops, [*state[:3], state[3] ^ word], 2)
        taken[0] ^= word
        is_past = last_word < index
        return [ops.where(is_past, old, new) for old, new in zip(state, taken, strict=True)]

    zero = ops.zeros_like(length)
    start = [zero + (word ^ key[index % 2] % 2**64) for index, word in enumerate(SIP_START)]
    a, b, c, d = loop(ops.longest(last_word) + 1, start, step)
    a, b, c, d = cast("list[GraphTensor]", sip_rounds(ops, [a, b, c ^ 0xFF, d], 4))
    return a ^ b ^ c ^ d
