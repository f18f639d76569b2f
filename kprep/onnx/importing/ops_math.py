"""Unary, binary, comparison and reduce operators: one definition, and a table line for each.

By the time one runs, its node's `Signature` has checked the dtypes and that the operands agree.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import tensorflow as tf

from kprep.columns import Array
from kprep.columns.numbers import is_float
from kprep.kernel.ops import ops_for
from kprep.onnx.importing.arrays import (
    beside,
    checked_axis,
    dtype_of,
    is_traced,
    widened,
)
from kprep.onnx.importing.nodes import Node, Operator, Run
from kprep.onnx.importing.ops_cast import cast
from kprep.onnx.importing.sizes import broadcastable
from kprep.onnx.importing.steering import one_for_each_axis

# A tuple when the axes are known, or else a traced vector.
Axes: TypeAlias = tuple[int, ...] | Array


@dataclass(frozen=True)
class Elementwise:
    """Broadcasts its operands. The result has the first one's dtype, unless it is a test's."""

    on_known: Callable[..., Array]
    on_traced: Callable[..., Array]
    is_test: bool = False

    def __call__(self, node: Node) -> Run:
        if node.flag("broadcast") and "axis" in node.attributes:
            raise ValueError("It broadcasts along an axis. Export with opset 7 or later.")
        return self.run

    def run(self, *operands: Array) -> Array:
        dtype = np.dtype(bool) if self.is_test else dtype_of(operands[0])
        function = self.on_traced if is_traced(operands[0]) else self.on_known
        return cast(function(*map(widened, broadcastable(operands, dtype))), dtype)


@dataclass(frozen=True)
class Reduction:
    """Reads the axes, and keeps the dtype. `fold(x, axes, keepdims)` must take empty input."""

    fold: Callable[[Array, Axes, bool], Array]

    def __call__(self, node: Node) -> Run:
        keepdims, none_means_none = node.flag("keepdims", True), node.flag("noop_with_empty_axes")

        def run(x: Array, axes: Array | None = None) -> Array:
            axes = node.get("axes", np.zeros(0, np.int64)) if axes is None else axes
            axes = one_for_each_axis(axes, "axes")
            rank, count = len(x.shape), axes.shape[0]
            when_empty = () if none_means_none else tuple(range(rank))
            axes = _distinct(axes, x) if count else when_empty
            result = self.fold(widened(x), axes, keepdims)
            if is_traced(axes):
                result = tf.ensure_shape(result, [None] * (rank if keepdims else rank - count))
            return cast(result, dtype_of(x))

        return run


def _distinct(axes: Array, x: Array) -> Axes:
    if is_traced(axes):
        if axes.shape[0] == 1:
            return axes
        places = axes % max(len(x.shape), 1)
        repeats = tf.math.count_nonzero(places[:, None] == places, 1) > 1
        return ops_for(axes).raise_if(
            repeats, axes, "Its axes repeat {}. Name each once.", then=axes
        )
    places = tuple(checked_axis(axis, x) for axis in axes.tolist())
    if len(set(places)) < len(places):
        raise ValueError(f"Its axes {axes.tolist()} repeat. Name each once.")
    return places


def total(x: Array, axes: Axes, keepdims: bool) -> Array:
    if is_traced(x):
        return tf.reduce_sum(x, axes, keepdims)
    # NumPy adds rows one after another, which loses float32 digits in a long batch.
    wide = np.float64 if x.dtype.kind == "f" else x.dtype
    return np.asarray(np.sum(x, axes, wide, keepdims=keepdims), x.dtype)


def largest(x: Array, axes: Axes, keepdims: bool) -> Array:
    if is_traced(x):
        return (tf.reduce_any if x.dtype == tf.bool else tf.reduce_max)(x, axes, keepdims)
    return np.max(x, axes, keepdims=keepdims, initial=_bounds(x.dtype)[0])


def _smallest(x: Array, axes: Axes, keepdims: bool) -> Array:
    if is_traced(x):
        return (tf.reduce_all if x.dtype == tf.bool else tf.reduce_min)(x, axes, keepdims)
    return np.min(x, axes, keepdims=keepdims, initial=_bounds(x.dtype)[1])


def _multiplied(x: Array, axes: Axes, keepdims: bool) -> Array:
    if is_traced(x):
        return tf.reduce_prod(x, axes, keepdims)
    return np.prod(x, axes, x.dtype, keepdims=keepdims)


def _mean(x: Array, axes: Axes, keepdims: bool) -> Array:
    ops, sums = ops_for(x), total(x, axes, keepdims)
    sizes = [tf.size(each, tf.int64) if is_traced(x) else each.size for each in (x, sums)]
    # ONNX leaves the mean of nothing open, and onnxruntime gives 0.
    count = ops.maximum(sizes[0] // ops.maximum(sizes[1], 1), 1)
    if is_float(dtype_of(x)):
        return sums / ops.cast(count, dtype_of(x))
    # The sum may not fit, so quotients and remainders are added apart.
    wide = np.uint64 if dtype_of(x).kind == "u" else np.int64
    x, count = ops.cast(x, wide), ops.cast(count, wide)
    rest = total(x % count, axes, keepdims)
    floor = total(x // count, axes, keepdims) + rest // count
    return floor + ops.cast((floor < 0) & (rest % count != 0), wide)


def _bounds(dtype: np.dtype) -> tuple[float, float]:
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (False, True) if dtype.kind == "b" else (-np.inf, np.inf)


def absolute(x: Array) -> Array:
    return x if dtype_of(x).kind == "u" else abs(x)


def _divide(a: Array, b: Array) -> Array:
    if is_float(dtype_of(a)):
        return a / b
    b = ops_for(b).raise_if(
        b == 0, b, "It divides an integer by {}. Cast to a float first.", then=b
    )
    return tf.truncatediv(a, b) if is_traced(a) else (a - np.fmod(a, b)) // b


def _power(base: Array, exponent: Array) -> Array:
    ops, dtypes = ops_for(base), {dtype_of(base), dtype_of(exponent)}
    if any(map(is_float, dtypes)):
        common = dtypes.pop() if len(dtypes) == 1 else np.dtype(np.float64)
    else:
        common, exponent = np.dtype(np.int64), ops.cast(exponent, np.int64)
        message = "It raises an integer to the power {}. Cast to a float first."
        exponent = ops.raise_if(exponent < 0, exponent, message, then=exponent)
    return ops.cast(base, common) ** ops.cast(exponent, common)


def _clip(node: Node) -> Run:
    def run(x: Array, low: Array | None = None, high: Array | None = None) -> Array:
        dtype, ops, x = dtype_of(x), ops_for(x), widened(x)
        # A bound that is left out is the last finite value, so infinities are clipped too.
        # In version 6 it is float32's, whatever the dtype.
        kind = tf.as_dtype(np.float32 if node.version == 6 else dtype)
        bounds = []
        for name, bound, default in (("min", low, kind.min), ("max", high, kind.max)):
            if bound is None:
                bound = beside(x, node.get(name, default), dtype)
            if any(size not in (1, None) for size in bound.shape):
                raise ValueError(f"Its {name} must be one value. Use Where for a bound a column.")
            bounds.append(ops.reshape(widened(bound), []))
        x = ops.where(x < bounds[0], bounds[0], x)
        return cast(ops.where(x > bounds[1], bounds[1], x), dtype)

    return run


def _arg_max(node: Node) -> Run:
    keepdims, takes_last = node.flag("keepdims", True), node.flag("select_last_index")

    def run(x: Array) -> Array:
        ops, axis, x = ops_for(x), checked_axis(node.get("axis", 0), x), widened(x)
        size = ops.shape(x)[axis]
        x = ops.raise_if(size == 0, size, "Its axis has {} values. Give it some.", then=x)
        places = ops.reshape(ops.range(size), [size] + [1] * (len(x.shape) - axis - 1))
        if is_float(dtype_of(x)):
            # As in onnxruntime, NaN wins only from the first place. skl2onnx's bins rely on it.
            is_nan = ops.isnan(x)
            nan_leads = largest(is_nan & (places == 0), (axis,), True)
            best = largest(ops.where(is_nan, beside(x, -np.inf, dtype_of(x)), x), (axis,), True)
            wins = ops.where(nan_leads, places == 0, x == best)
        else:
            wins = x == largest(x, (axis,), True)
        if takes_last:
            return largest(ops.where(wins, places, np.int64(0)), (axis,), keepdims)
        return _smallest(ops.where(wins, places, ops.cast(size, np.int64)), (axis,), keepdims)

    return run


OPERATORS: dict[str, Operator] = {
    "Abs": Elementwise(absolute, absolute),
    "Log": Elementwise(np.log, tf.math.log),
    "Neg": Elementwise(np.negative, tf.negative),
    "Not": Elementwise(np.logical_not, tf.logical_not),
    "Sqrt": Elementwise(np.sqrt, tf.sqrt),
    "IsNaN": Elementwise(np.isnan, tf.math.is_nan, is_test=True),
    "Add": Elementwise(np.add, tf.add),
    "Sub": Elementwise(np.subtract, tf.subtract),
    "Mul": Elementwise(np.multiply, tf.multiply),
    "Div": Elementwise(_divide, _divide),
    "Pow": Elementwise(_power, _power),
    "And": Elementwise(np.logical_and, tf.logical_and),
    "Or": Elementwise(np.logical_or, tf.logical_or),
    "Equal": Elementwise(np.equal, tf.equal, is_test=True),
    "Greater": Elementwise(np.greater, tf.greater, is_test=True),
    "GreaterOrEqual": Elementwise(np.greater_equal, tf.greater_equal, is_test=True),
    "Less": Elementwise(np.less, tf.less, is_test=True),
    "LessOrEqual": Elementwise(np.less_equal, tf.less_equal, is_test=True),
    "ReduceMax": Reduction(largest),
    "ReduceMean": Reduction(_mean),
    "ReduceMin": Reduction(_smallest),
    "ReduceProd": Reduction(_multiplied),
    "ReduceSum": Reduction(total),
    "ReduceSumSquare": Reduction(lambda x, axes, keepdims: total(x * x, axes, keepdims)),
    "ArgMax": _arg_max,
    "Clip": _clip,
}
