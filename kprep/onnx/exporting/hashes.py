"""TensorFlow's hashes of integers and of strings of any length, as graph arithmetic."""

from typing import Any

import numpy as np

from kprep.kernel import fingerprint
from kprep.kernel.fingerprint import K0, K1, K2, SIP_START, Text, U, mix, rotate, sip_rounds
from kprep.kernel.hashing import Salt
from kprep.onnx.exporting.graph import MICROSOFT, STRING, GraphOps, Tensor

ops = GraphOps
_BLOCK = 64
_LOW_32 = 2**32 - 1
# A character takes one more byte of UTF-8 for each of these that it matches.
_WIDER = tuple(rf"[\x{{{first:x}}}-\x{{10ffff}}]" for first in (0x80, 0x800, 0x10000))


def hash_bins(values: Tensor, bins: int, salt: Salt) -> Tensor:
    """The bin of each string, or of each int64's decimal text."""
    if values.dtype == STRING:
        hashed = hash_strings(values, salt)
    else:
        text = fingerprint.decimal_text(ops, values)
        hashed = fingerprint.siphash(ops, text, salt) if salt else fingerprint.farmhash(ops, text)
    return (hashed % bins).cast(np.int64)


def hash_strings(strings: Tensor, salt: Salt = None) -> Tensor:
    # The tokenizer needs a row and a character, so a spare string goes last.
    data = _Bytes(strings.graph.concat([strings.reshape(-1), ["."]], 0))
    hashed = _siphash(data, salt) if salt else _farmhash(data)
    return hashed.slice(0, -1).reshape(strings.shape())


class _Bytes:
    """The UTF-8 of a vector of strings, end to end."""

    def __init__(self, strings: Tensor) -> None:
        graph = strings.graph
        grid = strings.apply(
            "Tokenizer", domain=MICROSOFT, mark=0, mincharnum=1, pad_value="", separators=[""]
        )
        is_character = ~(grid == "")
        characters = grid.reshape(-1).apply("Compress", is_character.reshape(-1), axis=0)
        widths = graph.tensor(1)
        for pattern in _WIDER:
            is_wider = characters.apply("RegexFullMatch", dtype="bool", pattern=pattern)
            widths = widths + is_wider.cast(np.int64)
        shifts = np.arange(0, 32, 8, dtype=U)
        spread = ops.shift_right(_utf8(characters, widths).unsqueeze(1), shifts) & 0xFF
        is_byte = widths.unsqueeze(1) > np.arange(4)
        stream = spread.reshape(-1).apply("Compress", is_byte.reshape(-1), axis=0)

        # With margins, every formula can read from every string, whichever one it then takes.
        words = graph.concat([np.zeros(_BLOCK), stream, np.zeros(2 * _BLOCK)], 0)
        for size in (1, 2, 4):
            words = words.slice(0, -size) | ops.shift_left(words.slice(size), 8 * size)
        self._words = words
        counts = is_character.cast(np.int64).sum(1)
        offsets = graph.concat([[0], widths.apply("CumSum", 0)], 0) + _BLOCK
        last = counts.apply("CumSum", 0)
        self.start, self.end = offsets.take(last - counts), offsets.take(last)
        self.length = self.end - self.start

    def word(self, place: Tensor, offset: int = 0) -> Tensor:
        """The eight bytes from a place on, little-endian."""
        return self._words.take(place + offset if offset else place)


def _utf8(characters: Tensor, widths: Tensor) -> Tensor:
    """Each character's bytes as a number, by undoing its MurmurHash3 one step at a time."""

    def divided(x: Tensor, factor: int) -> Tensor:
        return x * pow(factor, -1, 2**32) & _LOW_32

    def rotated(x: Tensor, bits: int) -> Tensor:
        return (ops.shift_right(x, bits) | ops.shift_left(x, 32 - bits)) & _LOW_32

    x = characters.apply("MurmurHash3", dtype="uint32", domain=MICROSOFT, seed=0, positive=1)
    x = x.cast(U)
    x = divided(x ^ ops.shift_right(x, 16), 0xC2B2AE35)
    x = divided(x ^ ops.shift_right(x, 13) ^ ops.shift_right(x, 26), 0x85EBCA6B)
    x = x ^ ops.shift_right(x, 16) ^ widths.cast(U)
    # Four bytes are a whole block, which is mixed once more than a shorter tail.
    x = (widths == 4).where(rotated(divided(x - 0xE6546B64, 5), 13), x)
    return divided(rotated(divided(x, 0x1B873593), 15), 0xCC9E2D51)


def _farmhash(data: _Bytes) -> Tensor:
    graph, length = data.length.graph, data.length
    head = [data.word(data.start), data.word(data.start, 8)]
    tail = [data.word(data.end, -16), data.word(data.end, -8)]
    # The kernel's formula for the longest integers holds up to 32 bytes.
    short = fingerprint.farmhash(ops, Text(length.cast(U), head, tail))
    short = (length == 0).where(fingerprint.EMPTY_STRING, short)
    is_medium, is_long = length > 32, length > _BLOCK
    medium = graph.only_if(is_medium, lambda: is_medium.where(_up_to_64(data), short), short)
    return graph.only_if(is_long, lambda: is_long.where(_past_64(data), medium), medium)


def _pair(first: Tensor, second: Tensor, factor: Tensor) -> Tensor:
    return mix(ops, (second ^ mix(ops, (first ^ second) * factor)) * factor) * factor


def _up_to_64(data: _Bytes) -> Tensor:
    factor = data.length.cast(U) * 2 + K2
    head = [data.word(data.start, offset) for offset in (0, 8, 16, 24)]
    tail = [data.word(data.end, -offset) for offset in (8, 16, 24, 32)]
    a, b, c = head[0] * K2, head[1], tail[0] * factor
    y = rotate(ops, a + b, 43) + rotate(ops, c, 30) + tail[1] * K2
    z = _pair(y, a + rotate(ops, b + K2, 18) + c, factor)
    e, f, g = head[2] * factor, head[3], (y + tail[3]) * factor
    left = rotate(ops, e + f, 43) + rotate(ops, g, 30) + (z + tail[2]) * factor
    return _pair(left, e + rotate(ops, f + a, 18) + g, factor)


def _past_64(data: _Bytes) -> Tensor:
    graph = data.length.graph
    blocks = (data.length > 0).where(data.length - 1, 0) // _BLOCK

    def step(index: Tensor, *state: Tensor) -> list[Tensor]:
        is_active = blocks > index
        place = data.start + is_active.where(index * _BLOCK, 0)
        taken = _take_block(data, place, list(state), K1, 1)
        return [is_active.where(new, old) for new, old in zip(taken, state, strict=True)]

    zero = graph.zeros(np.int64, data.length.shape()).cast(U)
    x = data.word(data.start) + 81 * int(K2) % 2**64
    y = zero + (81 * int(K1) + 113) % 2**64
    z = mix(ops, y * K2 + 113) * K2
    x, y, z, v0, v1, w0, w1 = graph.loop(blocks.largest(), [x, y, z, *[zero] * 4], step)
    factor = (z & 0xFF) * 2 + K1
    w0 = w0 + ((data.length - 1).cast(U) & 63)
    v0 = v0 + w0
    state = [x, y, z, v0, v1, w0 + v0, w1]
    x, y, z, v0, v1, w0, w1 = _take_block(data, data.end - _BLOCK, state, factor, 9)
    return _pair(_pair(v0, w0, factor) + mix(ops, y) * K0 + z, _pair(v1, w1, factor) + x, factor)


def _take_block(
    data: _Bytes, place: Tensor, state: list[Tensor], factor: Any, weight: int
) -> list[Tensor]:
    def half(words: list[Tensor], a: Tensor, b: Tensor) -> list[Tensor]:
        a = a + words[0]
        total = a + words[1] + words[2]
        return [total + words[3], rotate(ops, b + a + words[3], 21) + rotate(ops, total, 44) + a]

    x, y, z, v0, v1, w0, w1 = state
    words = [data.word(place, offset) for offset in range(0, _BLOCK, 8)]
    x = rotate(ops, x + y + v0 + words[1], 37) * factor ^ w1 * weight
    y = rotate(ops, y + v1 + words[6], 42) * factor + v0 * weight + words[5]
    z = rotate(ops, z + w0, 33) * factor
    return [z, y, x, *half(words[:4], v1 * factor, x + w0), *half(words[4:], z + w1, y + words[2])]


def _siphash(data: _Bytes, key: tuple[int, int]) -> Tensor:
    graph, length = data.length.graph, data.length.cast(U)
    last_word = data.length // 8
    rest = ops.shift_left(graph.tensor(1, U), (length & 7) * 8) - 1
    ending = data.word(data.start + last_word * 8) & rest | ops.shift_left(length, 56)

    def step(index: Tensor, *state: Tensor) -> list[Tensor]:
        is_whole = last_word > index
        word = is_whole.where(data.word(data.start + is_whole.where(index * 8, 0)), ending)
        taken = sip_rounds(ops, [*state[:3], state[3] ^ word], 2)
        taken[0] ^= word
        is_past = last_word < index
        return [is_past.where(old, new) for old, new in zip(state, taken, strict=True)]

    zero = graph.zeros(np.int64, length.shape()).cast(U)
    start = [zero + (word ^ key[index % 2] % 2**64) for index, word in enumerate(SIP_START)]
    a, b, c, d = graph.loop(last_word.largest() + 1, start, step)
    a, b, c, d = sip_rounds(ops, [a, b, c ^ 0xFF, d], 4)
    return a ^ b ^ c ^ d
