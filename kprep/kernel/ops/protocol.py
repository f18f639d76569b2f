"""`Ops`: all that an engine must provide."""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeAlias, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from kprep.columns import Array, Column
from kprep.columns.arrays import GraphArray
from kprep.columns.strings import shortened

T = TypeVar("T")
Salt: TypeAlias = tuple[int, int] | None
# An int, or in a graph that does not know it yet, an int64 scalar.
Size: TypeAlias = int | GraphArray


class Searchable(Protocol):
    """A vocabulary."""

    def find(self, values: Array) -> Array:
        """The position of each value in NumPy or TensorFlow, or -1."""

    def positions(self) -> dict[bytes, int] | dict[int, int]:
        """The same as a plain dict, for any other engine."""


class Ops:
    """The operations of one engine: NumPy, TensorFlow or an ONNX graph.

    Arrays also take Python's operators and basic indexing. Both operands of an operator need one
    dtype, unless one is a Python number. Where NumPy has a function of the same name, an
    operation does what that does.
    """

    where: Callable[[Array, Array, Array], Array]
    maximum: Callable[[Array, Array], Array]
    minimum: Callable[[Array, Array], Array]
    floor: Callable[[Array], Array]
    isnan: Callable[[Array], Array]
    log: Callable[[Array], Array]
    sqrt: Callable[[Array], Array]
    cast: Callable[[Array, DTypeLike], Array]
    # The same bits as another dtype of the same width.
    bitcast: Callable[[Array, DTypeLike], Array]
    shift_left: Callable[[Array, Array], Array]
    shift_right: Callable[[Array, Array], Array]
    # The remainder of uint64 values by a Python integer, quicker than `%`.
    modulo: Callable[[Array, int], Array]

    dtype: Callable[[Array], np.dtype]
    shape: Callable[[Array], list[Size]]
    reshape: Callable[[Array, Sequence[Size]], Array]
    broadcast_to: Callable[[Array, Sequence[Size]], Array]
    concat: Callable[[Sequence[Array], int], Array]
    stack: Callable[[Sequence[Array], int], Array]
    # Each takes a dtype too, as a second argument.
    zeros_like: Callable[..., Array]
    ones_like: Callable[..., Array]
    range: Callable[[Size], Array]

    # `table[indices]`, and `vector[is_kept]`.
    gather: Callable[[Array, Array], Array]
    select: Callable[[Array, Array], Array]
    # Of a vector: its running sums, its sum, its greatest value or 0, and its stable order.
    cumsum: Callable[[Array], Array]
    total: Callable[[Array], Array]
    longest: Callable[[Array], Size]
    argsort: Callable[[Array], Array]
    # `segment_sum(values, segments, count)` adds each value to its segment's sum.
    segment_sum: Callable[[Array, Array, Size], Array]
    # `search(edges, values)` counts the sorted edges that are at or below each value.
    search: Callable[[Array, Array], Array]
    # `row_ids(splits, count)` gives the row of each of a ragged axis's items.
    row_ids: Callable[[Array, Size], Array]

    # `hash_strings(strings, bins, salt)` is Keras's hash. A fingerprint is all its bits, as int64.
    hash_strings: Callable[[Array, int, Salt], Array]
    fingerprint_strings: Callable[[Array], Array]
    equals_string: Callable[[Array, str | bytes], Array]
    # Strings of any shape as a vector.
    flatten_strings: Callable[[Array], Array]
    # The int64 code points of strings end to end, and their splits. Bad UTF-8 gives U+FFFD.
    code_points: Callable[[Array], tuple[Array, Array]]

    # Whether a result can stay sparse.
    has_sparse = True

    def raise_if(self, bad: Array, values: Array, message: str, then: T) -> T:
        """Gives `then`, unless a value is `bad`: the first such fills the message's `{}`.

        In a graph only what is made from the result waits for the check, so `then` must list
        every tensor from which an op could fail or allocate much.

        XLA cannot raise, so callers must also make bad values harmless.
        """
        raise NotImplementedError

    def raise_if_too_large(self, bad: Array, values: Array, message: str, then: T) -> T:
        """`raise_if` for a size past `kprep.limits`, which an exported graph does not hold."""
        return self.raise_if(bad, values, message, then)

    def scatter(
        self,
        ids: Array,
        rows: Array | None,
        shape: tuple[Size, int],
        dtype: np.dtype,
        is_binary: bool,
        weights: Array | None,
        factors: Array | None,
    ) -> Array:
        """A dense matrix of the ids' summed weights, in no memory beyond its own.

        Args:
            ids: A matrix with one row for each output row; or flat, with `rows` giving each id's
                output row. A negative id lights nothing.
            is_binary: Whether a cell is 1 however many ids light it.
            factors: One for each column, to multiply it by.
        """
        raise NotImplementedError

    def divide(self, x: Array, divisor: int) -> tuple[Array, Array]:
        """The quotient and remainder of uint64 values by a Python integer from 2**16 to 2**32."""
        quotient = x // np.uint64(divisor)
        return quotient, x - quotient * np.uint64(divisor)

    def cell_positions(self, ids: Array, rows: Array | None, depth: int) -> Array:
        """The flat row-major position of each of `scatter`'s ids, or -1."""
        ids = self.cast(ids, np.int64)
        if rows is None:
            rows = self.range(self.shape(ids)[0])[:, None]
        return self.reshape(self.where(ids < 0, np.int64(-1), rows * depth + ids), [-1])

    def spell(
        self, points: Array, splits: Array, source: Array, origins: Array, added: np.ndarray
    ) -> Array:
        """Undoes `code_points`.

        The last three are for ONNX, which can only copy characters: each point is the one at its
        place `origins` among those of the strings `source`, or else is one of `added`.
        """
        raise NotImplementedError

    def is_eager(self) -> bool:
        """Whether results are computed at once, and not added to a graph."""
        return True

    def is_xla(self) -> bool:
        """Whether this is traced for XLA, which cannot raise, and needs every size fixed."""
        return False

    def if_any(self, marks: Array | None) -> Array | None:
        """`marks`, or None if they are known to be all false."""
        return marks

    def constant(self, values: np.ndarray, dtype: str, like: Array) -> Array:
        """Known values in a form that computes with `like`."""
        return np.asarray(values, dtype)

    def find(self, vocabulary: Searchable, values: Array) -> Array:
        """The position of each value, or -1, in an array of its own."""
        return vocabulary.find(values)

    def tokenize(self, tokenizer: Callable[[Column], Column], texts: Column) -> Column:
        return tokenizer(texts)


def raise_if_known(bad: Array, values: Array, message: str, then: T) -> T:
    """`Ops.raise_if`, for values that are at hand."""
    if bad is not False and np.any(bad):
        first = np.asarray(values)[bad].flat[0]
        before, _, after = message.rpartition("{}")
        shown = shortened(first) if isinstance(first, str | bytes) else str(first)
        raise ValueError(before + shown + after)
    return then
