"""Operators that move and select values without changing them."""

import math

import numpy as np
import tensorflow as tf

from kprep.columns import Array
from kprep.kernel.ops import ops_for
from kprep.onnx.importing.arrays import beside, checked_axis, dtype_of, is_traced
from kprep.onnx.importing.nodes import Node, Operator, Run
from kprep.onnx.importing.sizes import broadcastable, cell_count, picked, within_limit
from kprep.onnx.importing.steering import one_for_each_axis, resolved


def take(x: Array, indices: Array, axis: int, from_end: bool) -> Array:
    """Selects along `axis`. With `from_end`, negative indices count back."""
    sizes = ops_for(x).shape(x)
    size, indices = sizes[axis], resolved(indices)
    if is_traced(size):
        indices = tf.convert_to_tensor(indices)
    ops = ops_for(indices)
    indices = ops.cast(indices, np.int64)
    outside = (indices >= size) | (indices < (-size if from_end else 0))
    message = f"Index {{}} is outside axis {axis}. Check that the input has all of its columns."
    indices = ops.raise_if(outside, indices, message, then=indices)
    indices = ops.where(indices < 0, indices + size, indices)
    if is_traced(indices) or indices.size > size:
        x = within_limit([*sizes[:axis], *ops.shape(indices), *sizes[axis + 1 :]], dtype_of(x), x)
    if not is_traced(x):
        return x.take(indices, axis)
    return picked(lambda source: tf.gather(source, indices, axis=axis), x)


def _gather(node: Node) -> Run:
    return lambda x, indices: take(x, indices, checked_axis(node.get("axis", 0), x), True)


def _concat(node: Node) -> Run:
    def run(*parts: Array) -> Array:
        axis = checked_axis(node.get("axis", 1), parts[0])
        if len({len(part.shape) for part in parts}) > 1 or any(
            len({part.shape[other] for part in parts} - {None}) > 1
            for other in range(len(parts[0].shape))
            if other != axis
        ):
            raise ValueError(f"The shapes may differ only on axis {axis}. Check the row counts.")
        ops = ops_for(parts[0])
        sizes = ops.shape(parts[0])
        sizes[axis] = sum(part.shape[axis] or ops.shape(part)[axis] for part in parts)
        first = within_limit(sizes, dtype_of(parts[0]), parts[0])
        return picked(lambda *sources: ops.concat(sources, axis), first, *parts[1:])

    return run


def _flatten(node: Node) -> Run:
    axis = node.get("axis", 1)

    def run(x: Array) -> Array:
        ops = ops_for(x)
        sizes = ops.shape(x)
        cut = axis if axis == len(sizes) else checked_axis(axis, x)
        return ops.reshape(x, [math.prod(sizes[:cut]), math.prod(sizes[cut:])])

    return run


def _reshape(node: Node) -> Run:
    zero_copies = not node.flag("allowzero")

    def run(x: Array, shape: Array | None = None) -> Array:
        shape = one_for_each_axis(node.one_of("shape") if shape is None else shape, "shape")
        ops, rank = ops_for(x), shape.shape[0]
        if not is_traced(shape):
            return ops.reshape(x, _new_sizes(shape.tolist(), ops.shape(x), zero_copies))
        if zero_copies:
            own = tf.pad(tf.shape(x, tf.int64), [[0, rank]])[:rank]
            shape = tf.where(shape == 0, own, shape)
        return tf.ensure_shape(tf.reshape(x, shape), [None] * rank)

    return run


def _new_sizes(wanted: list[int], sizes: list[int | Array], zero_copies: bool) -> list[int | Array]:
    copied = {axis for axis, size in enumerate(wanted) if size == 0 and zero_copies}
    misfit = ValueError(f"The input does not fit shape {wanted}. Check its number of columns.")
    is_shape = wanted.count(-1) < 2 and min(wanted, default=0) >= -1 and cell_count(wanted) < 2**63
    if not is_shape or max(copied, default=-1) >= len(sizes):
        raise misfit
    result = [sizes[axis] if axis in copied else size for axis, size in enumerate(wanted)]
    # Leaving copied axes out, -1 is known for a batch that is empty or of unknown size.
    rest = [size for axis, size in enumerate(sizes) if axis not in copied]
    if all(isinstance(size, int) for size in rest):
        have = math.prod(rest)
        stated = math.prod(n for axis, n in enumerate(wanted) if n != -1 and axis not in copied)
        if -1 in wanted and stated and have % stated == 0:
            result[wanted.index(-1)] = have // stated
        elif -1 in wanted or (have != stated and not copied):
            raise misfit
    return result


def _where(condition: Array, a: Array, b: Array) -> Array:
    condition, a, b = broadcastable([condition, a, b], dtype_of(a))
    return picked(lambda a, b: ops_for(a).where(condition, a, b), a, b)


def _shape(node: Node) -> Run:
    axes = slice(node.get("start"), node.get("end"))

    def run(x: Array) -> Array:
        sizes = ops_for(x).shape(x)[axes]
        return tf.convert_to_tensor(sizes, tf.int64) if is_traced(x) else np.array(sizes, np.int64)

    return run


def _constant_of_shape(node: Node) -> Run:
    value = node.get("value", np.zeros(1, np.float32))
    if value.size != 1 or value.dtype.kind in "Oc":
        raise ValueError(f"Its value is {value.dtype} {value.shape}. Make it one real number.")

    def run(shape: Array) -> Array:
        fill, shape = beside(shape, value.reshape(())), one_for_each_axis(shape, "shape")
        sizes = tf.unstack(shape) if is_traced(shape) else shape.tolist()
        fill = within_limit(sizes, value.dtype, fill)
        return tf.fill(shape, fill) if is_traced(fill) else np.full(sizes, fill)

    return run


OPERATORS: dict[str, Operator] = {
    "Concat": _concat,
    "ConstantOfShape": _constant_of_shape,
    "Flatten": _flatten,
    "Gather": _gather,
    "Identity": lambda node: lambda x: x,
    "Reshape": _reshape,
    "Shape": _shape,
    "Where": lambda node: _where,
}
