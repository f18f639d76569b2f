"""The engine for known values. One eager TensorFlow op costs as much as a small batch's work."""

import functools
import itertools
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
import tensorflow as tf
from numpy.typing import DTypeLike

from kprep.columns import Array, CodedStrings, empty_aligned
from kprep.columns.numbers import splits_of
from kprep.columns.packed import Packed, offsets_of
from kprep.columns.strings import as_bytes, as_text, object_array
from kprep.kernel.ops.packed_fingerprints import fingerprints
from kprep.kernel.ops.protocol import Ops, Salt, Size, T, raise_if_known
from kprep.kernel.ops.tensorflow import TENSORFLOW
from kprep.shims.numpy import known_values
from kprep.shims.tensorflow import string_tensor, view
from kprep.threads import for_each_block

# A block of a matrix is zeroed and then written while it is still in the cache.
_BLOCK_BYTES = 2**21
# So much memory always comes straight from the system, which has zeroed it.
_FRESH_BYTES = 2**25
_TOUCHED_BYTES = 2**11
_ALL = slice(0, None)
# Under this many values, `argmax` is quicker than `max`, which is slow to start.
_FEW = 4096
_MANY_STRINGS = 2**14
_UNSIGNED = {width: np.dtype(f"u{width}") for width in (1, 2, 4, 8)}


class NumpyOps(Ops):
    where: Callable[..., Array] = staticmethod(np.where)
    maximum: Callable[..., Array] = staticmethod(np.maximum)
    minimum: Callable[..., Array] = staticmethod(np.minimum)
    floor: Callable[..., Array] = staticmethod(np.floor)
    isnan: Callable[..., Array] = staticmethod(np.isnan)
    log: Callable[..., Array] = staticmethod(np.log)
    sqrt: Callable[..., Array] = staticmethod(np.sqrt)
    broadcast_to: Callable[..., Array] = staticmethod(np.broadcast_to)
    shift_left: Callable[..., Array] = staticmethod(np.left_shift)
    shift_right: Callable[..., Array] = staticmethod(np.right_shift)
    concat = staticmethod(np.concatenate)
    stack = staticmethod(np.stack)
    cumsum = staticmethod(np.cumsum)
    zeros_like = staticmethod(np.zeros_like)
    ones_like = staticmethod(np.ones_like)
    total = staticmethod(np.sum)

    @staticmethod
    def dtype(x: Array) -> np.dtype:
        return x.dtype

    @staticmethod
    def shape(x: Array) -> list[Size]:
        return list(x.shape)

    @staticmethod
    def reshape(x: Array, shape: Sequence[Size]) -> Array:
        return x.reshape(shape)

    @staticmethod
    def cast(x: Array, dtype: DTypeLike) -> Array:
        return np.asarray(x, dtype)

    @staticmethod
    def bitcast(x: Array, dtype: DTypeLike) -> Array:
        return x.view(dtype)

    @staticmethod
    def modulo(x: Array, divisor: int) -> Array:
        # NumPy vectorises division by a scalar, but not the remainder.
        return x % divisor if x.size < 512 else x - x // divisor * divisor

    @staticmethod
    def gather(x: Array, indices: Array) -> Array:
        return x.take(indices, axis=0)

    @staticmethod
    def select(x: Array, keep: Array) -> Array:
        return x[keep]

    @staticmethod
    def range(size: Size) -> Array:
        return np.arange(size, dtype=np.int64)

    @staticmethod
    def argsort(x: Array) -> Array:
        return np.argsort(x, kind="stable")

    @staticmethod
    def longest(lengths: Array) -> Size:
        return int(lengths.max(initial=0))

    @staticmethod
    def row_ids(splits: Array, size: Size) -> Array:
        return np.repeat(np.arange(len(splits) - 1), np.diff(splits))

    @staticmethod
    def search(edges: Array, values: Array) -> Array:
        return edges.searchsorted(values, "right")

    @staticmethod
    def segment_sum(values: Array, segments: Array, count: Size) -> Array:
        sums = np.zeros(count, values.dtype)
        np.add.at(sums, segments, values)
        return sums

    @staticmethod
    def hash_strings(strings: Array, bins: int, salt: Salt) -> Array:
        if salt is None and _if_many(strings) is not None:
            hashes = NUMPY.fingerprint_strings(strings).view(np.uint64)
            return NUMPY.modulo(hashes, bins).view(np.int64)
        return _map_strings(lambda tensor: TENSORFLOW.hash_strings(tensor, bins, salt), strings)

    @staticmethod
    def fingerprint_strings(strings: Array) -> Array:
        one_by_one = functools.partial(_map_strings, TENSORFLOW.fingerprint_strings)
        if (packed := _if_many(strings)) is not None:
            return fingerprints(packed, one_by_one).reshape(strings.shape)
        return one_by_one(strings)

    @staticmethod
    def equals_string(strings: Array, string: str | bytes) -> Array:
        if isinstance(strings, CodedStrings):
            return strings.map(lambda distinct: NUMPY.equals_string(distinct, string))
        if isinstance(strings, tf.Tensor):
            return view(TENSORFLOW.equals_string(strings, string))
        is_among = {as_bytes(string), as_text(string)}.__contains__
        marks = np.fromiter(map(is_among, strings.ravel().tolist()), bool, strings.size)
        return marks.reshape(strings.shape)

    @staticmethod
    def flatten_strings(strings: Array) -> Array:
        return known_values(strings).ravel()

    @staticmethod
    def code_points(strings: Array) -> tuple[Array, Array]:
        if isinstance(strings, CodedStrings):
            items = strings.distinct.cast(pa.large_binary()).take(strings.codes.ravel())
            offsets, data = offsets_of(items), np.frombuffer(items.buffers()[2] or b"", np.uint8)
            # ASCII's bytes are its code points.
            if (data := data[: offsets[-1]]).max(initial=0) < 128:
                return data.astype(np.int64), offsets
        texts = [as_bytes(x).decode(errors="replace") for x in known_values(strings).flat]
        points = np.frombuffer("".join(texts).encode("utf-32-le"), "<u4").astype(np.int64)
        return points, splits_of(np.fromiter(map(len, texts), np.int64, len(texts)))

    def spell(
        self, points: Array, splits: Array, source: Array, origins: Array, added: np.ndarray
    ) -> Array:
        text = points.astype("<u4").tobytes().decode("utf-32-le")
        return object_array([text[a:b] for a, b in itertools.pairwise(splits.tolist())])

    def if_any(self, marks: Array | None) -> Array | None:
        return marks if marks is not None and np.count_nonzero(marks) else None

    def raise_if(self, bad: Array, values: Array, message: str, then: T) -> T:
        if isinstance(values, CodedStrings) and np.any(bad):
            values = values.decode()
        return raise_if_known(bad, values, message, then)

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
        count, depth = shape
        is_fresh = count * depth * dtype.itemsize >= _FRESH_BYTES
        dense = empty_aligned(shape, dtype, is_zeroed=is_fresh)
        if not dense.size:
            return dense
        if ids.dtype == np.uint64:
            ids = ids.view(np.int64)
        starts = np.arange(0, dense.size, depth)[:, None] if rows is None else rows * depth
        cells, flat = (starts + ids).ravel(), dense.ravel()
        weights = None if weights is None else weights.ravel()
        lit = ids.ravel() >= 0 if has_dropped(ids) else None
        step = max(1, _BLOCK_BYTES // (depth * dtype.itemsize))

        def write(area: slice, items: slice) -> None:
            # The system zeroes a page at its first touch. Here, other threads can run meanwhile.
            flat[area].view(np.uint8)[:: _TOUCHED_BYTES if is_fresh else 1].fill(0)
            chosen: Array = items if lit is None else np.flatnonzero(lit[items]) + items.start
            if is_binary:
                flat[cells[chosen]] = 1
            else:
                np.add.at(
                    flat, cells[chosen], dtype.type(1) if weights is None else weights[chosen]
                )
            if factors is not None:
                flat[cells[chosen]] *= factors[cells[chosen] % depth]

        def write_rows(first: int) -> None:
            write(
                *(slice(first * width, (first + step) * width) for width in (depth, ids.shape[1]))
            )

        if rows is None and count > step:
            for_each_block(write_rows, range(0, count, step))
        else:
            write(_ALL, _ALL)
        return dense


NUMPY = NumpyOps()


def _if_many(strings: Array) -> Packed | None:
    """The packed strings, if hashing them all is quicker than finding the distinct ones first."""
    packed = strings.packed if isinstance(strings, CodedStrings) else None
    if packed is None or len(packed) < _MANY_STRINGS:
        return None
    return packed if len(packed.array[:1024].unique()) > 256 else None


def _map_strings(function: Callable[[tf.Tensor], tf.Tensor], strings: Array) -> np.ndarray:
    """NumPy has no hash of strings, so an elementwise tf `function` runs on the distinct ones."""
    if isinstance(strings, CodedStrings):
        return strings.map(lambda distinct: _map_strings(function, distinct))
    return view(function(string_tensor(strings) if isinstance(strings, np.ndarray) else strings))


def all_below(ids: np.ndarray, depth: int) -> bool:
    """Whether all ids are in `[0, depth)`, in one pass: unsigned, a negative id is a huge one."""
    if not ids.size:
        return True
    width = ids.itemsize
    unsigned = ids.view(_UNSIGNED[width])
    largest = unsigned.item(unsigned.argmax()) if ids.size < _FEW else int(unsigned.max())
    return largest < depth and largest < 1 << (8 * width - (ids.dtype.kind == "i"))


def has_dropped(ids: np.ndarray) -> bool:
    """Whether any id is negative."""
    if not ids.size:
        return False
    return bool((ids.item(ids.argmin()) if ids.size < _FEW else ids.min()) < 0)
