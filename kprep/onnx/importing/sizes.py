"""Bounds a graph's memory and work by `kprep.limits.dense_bytes`. A few nodes can ask for any."""

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import tensorflow as tf
from numpy.typing import DTypeLike

from kprep.columns import Array
from kprep.kernel.ops import after_check, ops_for
from kprep.kernel.ops.protocol import T
from kprep.onnx.importing.arrays import dtype_of, is_traced
from kprep.settings import limits

MOST_AXES = 32
# About what a string takes beside its text.
_STRING_BYTES = 32
# A call may work through this many times the bytes that it may hold.
_WORK_FACTOR = 8
# A running graph checks its work after this many nodes, as each check takes time too.
_NODES_A_CHECK = 16


def item_bytes(dtype: DTypeLike) -> int:
    """At least 4, as operators widen narrower types while they work."""
    dtype = np.dtype(dtype)
    return _STRING_BYTES if dtype.kind == "O" else max(dtype.itemsize, 4)


def cell_count(sizes: Iterable[int | None]) -> int:
    """An unknown axis counts as 1. So does an empty one, which a reduction would make 1."""
    return math.prod(max(size or 1, 1) for size in sizes)


def bytes_of(x: Array) -> int:
    """What a value takes, as far as that is known."""
    if len(x.shape) > MOST_AXES:
        raise ValueError(f"The result has {len(x.shape)} axes. Use at most {MOST_AXES}.")
    dtype = dtype_of(x)
    text = sum(map(len, x.flat)) if dtype.kind == "O" and not is_traced(x) else 0
    return cell_count(x.shape) * item_bytes(dtype) + text


def check_held(size: int) -> None:
    if size > limits.dense_bytes:
        raise ValueError(f"The graph would then hold {size:,} {_past_the_limit()}")


class WorkBudget:
    """Counts the bytes that a call's nodes work through, which bounds its time.

    Each node may work on as much as was fed at no charge, so a large batch is not refused for
    its size alone.
    """

    def __init__(self, feeds: Iterable[Array]) -> None:
        self._limit, self._spent = _WORK_FACTOR * limits.dense_bytes, 0
        self._feeds = list(feeds)
        self._free = sum(map(bytes_of, self._feeds))
        self._open_nodes: list[list[Array]] = []
        self._spent_in_graph: Array = 0.0

    def charge(self, size: int, values: list[Array]) -> Array:
        """Counts a node whose largest value has `size`, and gives its result, `values[0]`."""
        self._spent += max(size - self._free, 0)
        if self._spent > self._limit:
            raise ValueError(f"The graph would work through {self._spent:,} {self._advice()}")
        result = values[0]
        if not is_traced(result) or all(None not in tuple(x.shape) for x in values):
            return result
        self._open_nodes.append(values)
        if len(self._open_nodes) < _NODES_A_CHECK:
            return result
        sizes = [tf.reduce_max(list(map(_running_bytes, node))) for node in self._open_nodes]
        free = sum(map(_running_bytes, self._feeds))
        self._spent_in_graph += tf.reduce_sum(tf.maximum(tf.stack(sizes) - free, 0))
        self._open_nodes = []
        data = ["The graph would work through", self._spent_in_graph, self._advice()]
        check = tf.raw_ops.Assert(condition=self._spent_in_graph <= self._limit, data=data)
        return after_check(check, result)

    def _advice(self) -> str:
        return (
            f"bytes, more than {_WORK_FACTOR} times kprep.limits.dense_bytes. Use smaller batches, "
            "or raise that limit."
        )


def _running_bytes(x: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.size(x, tf.int64), tf.float64) * item_bytes(dtype_of(x))


def within_limit(sizes: Sequence[int | Array], dtype: DTypeLike, then: T) -> T:
    """Gives `then`, a value or a list, unless a result of these sizes would be too large."""
    size = cell_count(int(n) for n in sizes if not is_traced(n)) * item_bytes(dtype)
    if size > limits.dense_bytes:
        raise ValueError(f"The result would take {size:,} {_past_the_limit()}")
    unknown = [tf.maximum(tf.cast(n, tf.float64), 1) for n in sizes if is_traced(n)]
    return _asserted(math.prod(unknown, start=float(size)), then) if unknown else then


def picked(pick: Callable[..., Array], first: Array, *others: Array) -> Array:
    """`pick` of the sources, whose values it may repeat.

    NumPy refers to a string each time, but a graph copies it, so there the lengths go first.
    """
    if is_traced(first) and first.dtype == tf.string:
        lengths = pick(*map(tf.strings.length, (first, *others)))
        first = _asserted(tf.reduce_sum(tf.cast(lengths, tf.float64)), first)
    return pick(first, *others)


def broadcastable(operands: Sequence[Array], dtype: np.dtype) -> list[Array]:
    """The operands, unless their shapes do not broadcast, or do to too large a result."""
    rank = max(len(x.shape) for x in operands)
    shapes = [[1] * (rank - len(x.shape)) + list(x.shape) for x in operands]
    merged = []
    for along in zip(*shapes, strict=True):
        stated = set(along) - {1, None}
        if len(stated) > 1:
            raise ValueError("The shapes do not broadcast. Each axis needs equal sizes, or 1.")
        merged.append(stated.pop() if stated else None if None in along else 1)
    open_shapes = [shape for shape in shapes if None in shape]
    agree = all(shape == merged for shape in open_shapes) and merged.count(None) < 2
    if merged in shapes and (len(open_shapes) < 2 or agree):
        # The result is no larger than an operand, whatever the unknown sizes are.
        return list(operands)
    if None in merged:
        actual = [[1] * (rank - len(x.shape)) + ops_for(x).shape(x) for x in operands]
        greatest = tf.reduce_max([tf.convert_to_tensor(sizes, tf.int64) for sizes in actual], 0)
        merged = [greatest[axis] if size is None else size for axis, size in enumerate(merged)]
    return within_limit(merged, dtype, list(operands))


def _asserted(size: tf.Tensor, then: T) -> T:
    data = ["The result would take", size, _past_the_limit()]
    return after_check(tf.raw_ops.Assert(condition=size <= limits.dense_bytes, data=data), then)


def _past_the_limit() -> str:
    return (
        f"bytes, more than the {limits.dense_bytes:,} of kprep.limits.dense_bytes. Use smaller "
        "batches, or raise that limit."
    )
