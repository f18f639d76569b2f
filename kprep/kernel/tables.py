"""A vocabulary's tokens, and the search for a value's position among them."""

import contextlib
import itertools
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import tensorflow as tf

from kprep.columns import Array, CodedStrings
from kprep.columns.packed import Packed, offsets_of
from kprep.columns.strings import as_bytes, as_text, object_array, text_list
from kprep.kernel.ids import DROPPED
from kprep.kernel.ops import TENSORFLOW, has_dropped, in_tf_data, ops_for
from kprep.kernel.string_index import LONGEST_INDEXED, StringIndex
from kprep.kernel.traced_state import TracedState
from kprep.process import in_worker
from kprep.shims.tensorflow import string_tensor

Token = str | int
NOT_FOUND = DROPPED
# From this many strings, a search in their own form beats turning them into Python's.
_WORTH_A_TABLE = 2048
# Integer tokens that span at most this many slots each are found by indexing.
_SLOTS_A_TOKEN = 16
_Table: TypeAlias = tf.lookup.experimental.MutableHashTable


class TokenTable:
    """Tokens in an Arrow array. What a search needs is derived on first use."""

    def __init__(self, tokens: pa.Array, traced_state: TracedState | None) -> None:
        self.traced_state = traced_state or TracedState()
        self.assign(tokens)

    def assign(self, tokens: pa.Array) -> None:
        # The size apart, as torch.compile cannot trace an Arrow array's.
        self.tokens, self.size = tokens, len(tokens)
        self.traced_state.refresh()

    def find(self, values: Array) -> Array:
        """The position of each value, or `NOT_FOUND`, in an array of its own."""
        raise NotImplementedError

    def find_once(self, tokens: pa.Array) -> np.ndarray:
        """As `find`, with no index made and kept for later searches."""
        found = pc.index_in(tokens, self.tokens).fill_null(NOT_FOUND)
        return np.asarray(found, np.int64)

    def positions(self) -> dict[bytes, int] | dict[int, int]:
        """The position of each value that is found."""
        return {token: position for position, token in enumerate(self.tokens.to_pylist())}

    def to_list(self) -> list[Token]:
        """The tokens, as values that JSON holds with no loss."""
        raise NotImplementedError

    def readable(self) -> list[Token]:
        """The tokens as users know them."""
        return self.to_list()

    def _entries(self) -> tuple[tf.Tensor, np.ndarray]:
        """The keys and the values of TensorFlow's table."""
        raise NotImplementedError

    def _find_in_tf_table(self, values: tf.Tensor) -> tf.Tensor:
        def refill(table: _Table) -> None:
            keys, positions = self._entries()
            # One op replaces all the entries, so a running pipeline never sees half of them.
            tf.raw_ops.LookupTableImportV2(
                table_handle=table.resource_handle, keys=keys, values=positions
            )

        def create() -> _Table:
            table = _Table(values.dtype, tf.int64, NOT_FOUND)
            refill(table)
            return table

        found = self.traced_state.resource("table", create, refill).lookup(values)
        found.set_shape(values.shape)
        return found


class IntegerTable(TokenTable):
    def __init__(self, traced_state: TracedState | None = None) -> None:
        super().__init__(pa.array([], pa.int64()), traced_state)

    def to_list(self) -> list[Token]:
        return self.tokens.to_numpy().tolist()

    def find(self, values: Array) -> Array:
        ops = ops_for(values)
        values = ops.cast(values, np.int64)
        if ops is TENSORFLOW and in_tf_data():
            return self._find_in_tf_table(values)
        slots = (
            self.traced_state.cached("slots", self._slots)
            if isinstance(values, np.ndarray)
            else None
        )
        if slots is not None:
            lowest, positions = slots
            # Unsigned, a value below the lowest is past the end, where the last slot is empty.
            offsets = np.subtract(values, lowest).view(np.uint64)
            return positions.take(np.minimum(offsets, len(positions) - 1).view(np.int64))
        keys = self.traced_state.array_for(values, "keys", lambda: self._sorted()[0])
        positions = self.traced_state.array_for(values, "positions", lambda: self._sorted()[1])
        nearest = ops.search(keys[1:], values)
        is_found = ops.gather(keys, nearest) == values
        return ops.where(is_found, ops.gather(positions, nearest), np.int64(NOT_FOUND))

    def _entries(self) -> tuple[tf.Tensor, np.ndarray]:
        return tf.constant(self.tokens.to_numpy()), np.arange(len(self.tokens))

    def _sorted(self) -> tuple[np.ndarray, np.ndarray]:
        """Sorted tokens and their positions, after an entry for values below them all."""
        tokens = self.tokens.to_numpy()
        order = np.argsort(tokens)
        return np.insert(tokens[order], 0, -(2**63)), np.insert(order, 0, NOT_FOUND)

    def _slots(self) -> tuple[np.int64, np.ndarray] | None:
        tokens = self.tokens.to_numpy()
        if not len(tokens):
            return None
        lowest = tokens.min()
        span = int(tokens.max()) - int(lowest) + 1
        if span > _SLOTS_A_TOKEN * len(tokens) + 2**14:
            return None
        positions = np.full(span + 1, NOT_FOUND)
        positions[tokens - lowest] = np.arange(len(tokens))
        return lowest, positions


class StringTable(TokenTable):
    """Tokens are bytes, and text is found by its UTF-8.

    With another `encoding`, a token is found in that one too.
    """

    def __init__(self, encoding: str, traced_state: TracedState | None = None) -> None:
        super().__init__(pa.array([], pa.large_binary()), traced_state)
        self._encoding = None if encoding in ("utf-8", "utf-8-sig") else encoding

    def to_list(self) -> list[Token]:
        return list(text_list(self.tokens))

    def readable(self) -> list[Token]:
        if self._encoding is None:
            return self.to_list()
        return [self._decoded(token) for token in self.tokens.to_pylist()]

    def find(self, values: Array) -> Array:
        if isinstance(values, CodedStrings):
            return self._find_coded(values)
        if isinstance(values, np.ndarray):
            return self._find_objects(values.ravel()).reshape(values.shape)
        if ops_for(values) is TENSORFLOW:
            return self._find_in_tf_table(values)
        if values.shape.num_elements() >= _WORTH_A_TABLE and not in_worker():
            return np.array(self._find_in_tf_table(values))
        return self.find(np.asarray(values, object))

    def find_once(self, tokens: pa.Array) -> np.ndarray:
        if self._encoding is None:
            return super().find_once(tokens)
        return self._find_objects(tokens.to_numpy(zero_copy_only=False))

    def _find_coded(self, values: CodedStrings) -> np.ndarray:
        worked_on = values.size if values.packed else min(len(values.distinct), values.size)
        if worked_on < _WORTH_A_TABLE or self._encoding is not None or not len(self.tokens):
            return values.map(self._find_objects)
        if values.packed is not None:
            return self._find_packed(values, values.packed)
        strings, places = values.fewest()
        found = self._find_coded(CodedStrings.of(Packed(strings), -1))
        return found.take(places).reshape(values.shape)

    def _find_packed(self, values: CodedStrings, packed: Packed) -> np.ndarray:
        index, has_all = self.traced_state.cached("index", self._index)
        if index is None:
            return values.map(self._find_objects)
        found = index.find(packed).reshape(values.shape)
        if not has_all:
            sizes = np.concatenate([block.sizes for _, block in packed.blocks()])
            is_long = (sizes > LONGEST_INDEXED).reshape(values.shape)
            if is_long.any():
                found[is_long] = values[is_long].map(self._find_objects)
        return found

    def _index(self) -> tuple[StringIndex | None, bool]:
        """An index of the tokens that one can hold, and whether those are all."""
        (held,) = (np.diff(offsets_of(self.tokens)) <= LONGEST_INDEXED).nonzero()
        has_all = len(held) == len(self.tokens)
        tokens = self.tokens if has_all else self.tokens.take(held)
        return StringIndex(tokens, held) if len(held) else None, has_all

    def _find_objects(self, values: np.ndarray) -> np.ndarray:
        items = values.tolist()
        is_bytes = bool(items) and isinstance(items[0], bytes)
        found = _get_all(self.positions() if is_bytes else self._by_text(), items)
        if has_dropped(found):
            unknown = (found == NOT_FOUND).nonzero()[0]
            # Bytes among text, or text that spells its bytes another way, get a second look.
            rest = values[unknown].tolist()
            if set(map(type, rest)) != {bytes} if is_bytes else not _is_plain_text(rest):
                found[unknown] = _get_all(self.positions(), list(map(as_bytes, rest)))
        return found

    def positions(self) -> dict[bytes, int]:
        def make() -> dict[bytes, int]:
            tokens = self.tokens.to_pylist()
            return {**self._aliases(tokens), **dict(zip(tokens, itertools.count()))}

        return self.traced_state.cached("by_bytes", make)

    def _by_text(self) -> dict[str, int]:
        def make() -> dict[str, int]:
            if self._encoding is None:
                return dict(zip(text_list(self.tokens), itertools.count()))
            return {as_text(token): position for token, position in self.positions().items()}

        return self.traced_state.cached("by_text", make)

    def _aliases(self, tokens: list[bytes]) -> dict[bytes, int]:
        aliases: dict[bytes, int] = {}
        if self._encoding is not None:
            for position, text in enumerate(map(self._decoded, tokens)):
                aliases[as_bytes(text)] = position
                with contextlib.suppress(UnicodeEncodeError):
                    aliases[text.encode(self._encoding)] = position
        return aliases

    def _decoded(self, token: bytes) -> str:
        for encoding in ("utf-8", self._encoding or "utf-8"):
            with contextlib.suppress(UnicodeDecodeError):
                return token.decode(encoding)
        return as_text(token)

    def _entries(self) -> tuple[tf.Tensor, np.ndarray]:
        if self._encoding is None:
            return string_tensor(self.tokens.to_numpy(False)), np.arange(len(self.tokens))
        by_bytes = self.positions()
        return string_tensor(object_array(list(by_bytes))), np.array([*by_bytes.values()])


def _get_all(positions: dict[str, int] | dict[bytes, int], items: list) -> np.ndarray:
    return np.fromiter(map(positions.get, items, itertools.repeat(NOT_FOUND)), np.int64, len(items))


def _is_plain_text(items: list) -> bool:
    try:
        "".join(items).encode()
    except (TypeError, UnicodeEncodeError):
        return False
    return True
