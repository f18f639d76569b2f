"""Means and variances, in float64."""

import math
from typing import Self

import numpy as np

from kprep.columns import Array, Column, Shape
from kprep.columns.layout import pad_missing_rows
from kprep.stats.state import State, as_float64

# A batch is widened to float64 this many values at a time, which stay in the core's cache.
_CHUNK = 2**16


class Moments(State):
    """The count, mean and variance of each feature, by Chan's rule for joining two samples.

    Args:
        axis: The axes that hold features, each with statistics of its own. With none, all
            values are one feature.
        owner: The name that its errors give.

    Attributes:
        count: The number of values of each feature that were not missing.
        mean: The mean of each feature.
        variance: The variance of each feature.

    >>> first, second = kprep.stats.Moments().update([1, 2]), kprep.stats.Moments().update([6])
    >>> float(first.merge(second).mean)
    3.0
    """

    def __init__(self, axis: int | tuple[int, ...] = (), owner: str = "Moments") -> None:
        super().__init__(owner)
        self.axis = (axis,) if isinstance(axis, int) else tuple(axis)
        self.input_shape: Shape | None = None
        self.count: Array = np.int64(0)
        self.mean: Array = np.float64(0)
        # The sum of squared distances from the mean.
        self._squares: Array = np.float64(0)

    @property
    def variance(self) -> Array:
        return self._squares / np.maximum(self.count, 1)

    def _settings(self) -> object:
        return self.axis

    def _update(self, column: Column) -> None:
        if column.is_sparse:
            raise TypeError(f"{self.owner} got a sparse tensor. Make it dense first.")
        if len(column.shape) == 1 and self.axis in ((-1,), (1,)) and column.is_blank:
            # Rows that are all missing show nothing of their width.
            self.seen += column.values.size
            self.missing += column.values.size
            return
        if {-1, 1} & set(self.axis):
            self.origin = self.origin.with_names_of(column)
            column = self.origin.lined_up(column)
        if self.axis:
            column = pad_missing_rows(column)
        if len(column.shape) < 2 and self.axis in ((-1,), (1,)):
            column = column.reshape((-1, 1))
        shape = column.shape
        kept = kept_axes(self.axis, shape, self.owner)
        self._check_shape(tuple(n if axis in kept else None for axis, n in enumerate(shape)))
        if not column.values.shape:
            column = column.reshape(1)
        # A ragged column's values lack its outer axes.
        inner = [axis - len(column.splits) for axis in kept]
        reduced = tuple(axis for axis in range(len(column.values.shape)) if axis not in inner)
        rows = column.values.shape[0]
        step = max(1, _CHUNK * rows // max(math.prod(column.values.shape), 1))
        for start in range(0, rows, step) if 0 in reduced else [None]:
            part = slice(start, None if start is None else start + step)
            missing = None if column.missing is None else column.missing[part]
            # What overflows is not finite in the end, which the layer refuses.
            with np.errstate(over="ignore", invalid="ignore"):
                self._add_values(
                    as_float64(column.with_values(column.values[part], missing)), reduced
                )

    def _add_values(self, values: np.ndarray, reduced: tuple[int, ...]) -> None:
        present = np.isfinite(values)
        if present.all():
            count = np.full(1, math.prod(values.shape[axis] for axis in reduced))
            where: bool | np.ndarray = True
        elif np.isinf(values).any():
            raise ValueError(
                f"{self.owner} got an infinite value, which has no mean. Clip it, or make it NaN "
                "to have it skipped."
            )
        else:
            count, where = present.sum(reduced, keepdims=True), present
        mean = values.sum(reduced, keepdims=True, where=where) / np.maximum(count, 1)
        count = np.broadcast_to(count, mean.shape)
        # A second pass takes out the first one's rounding, so a constant's variance is zero.
        gaps = values - mean
        mean += gaps.sum(reduced, keepdims=True, where=where) / np.maximum(count, 1)
        squares = np.square(np.subtract(values, mean, out=gaps), out=gaps).sum(reduced, where=where)
        self._combine(count.squeeze(reduced), mean.squeeze(reduced), squares)
        self.seen += values.size
        self.missing += values.size - int(count.sum())

    def _merge(self, other: Self) -> None:
        if other.input_shape is not None:
            self._check_shape(other.input_shape)
            self._combine(other.count, other.mean, other._squares)

    def _combine(self, count: Array, mean: Array, squares: Array) -> None:
        total = self.count + count
        gap, share = mean - self.mean, count / np.maximum(total, 1)
        self._squares = self._squares + squares + gap * (self.count * share) * gap
        self.mean = self.mean + gap * share
        self.count = total

    def _check_shape(self, shape: Shape) -> None:
        known = self.input_shape
        if known is not None and [n for n in known if n] != [n for n in shape if n]:
            raise ValueError(
                f"{self.owner} got a batch of shape {shape} after one of shape {known}. Give "
                "every batch the same features."
            )
        self.input_shape = known or shape


def kept_axes(axis: tuple[int, ...], shape: Shape, owner: str) -> tuple[int, ...]:
    """`axis` counted from the front, in order."""
    if any(not -len(shape) <= one < len(shape) or shape[one] is None for one in axis):
        raise ValueError(
            f"{owner} has axis={axis}, but got shape {tuple(shape)}. Name axes that are there and "
            "have a fixed size, or pass axis=None to treat all values as one feature."
        )
    return tuple(sorted({one % len(shape) for one in axis}))
