"""`RobustScaling`."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from kprep.columns import Array, Column
from kprep.data.batches import VectorMeaning
from kprep.kernel.arguments import check_choice
from kprep.kernel.declared import with_sizes
from kprep.kernel.ops import Ops
from kprep.layers.core import stored
from kprep.layers.core.adaptable import Adaptable
from kprep.layers.core.base import Example, register
from kprep.layers.core.numbers import NumberLayer
from kprep.plan import Reads
from kprep.stats.column_quantiles import ColumnQuantiles, as_fixed_rows
from kprep.stats.quantiles import Quantiles, cut_points
from kprep.stats.state import State

_BOUND = 3.0
# Squashed, this is the bound to float64's precision, and its square does not overflow.
_FAR = 1e9
# Pairs of percentiles. The first that differ give the scale.
_RANGES = ((25, 75), (10, 90), (1, 99), (0, 100))


@register
class RobustScaling(Adaptable, NumberLayer):
    """Scales numbers by their median and quartiles, and squashes them into [-3, 3].

    With z the distance from the median over the interquartile range, it gives
    `z / sqrt(1 + (z / 3)**2)`. Where that range is 0 a wider one serves, and for a constant, 1.
    A vector is one feature, and at a higher rank each place on the last axis is one.

    Args:
        missing: What a missing value gives: "median" for 0, or "keep" for NaN.

    >>> layer = kprep.RobustScaling()
    >>> layer.adapt([1, 2, 3, 4, 1e9])
    >>> keras.ops.convert_to_numpy(layer([3, 1e9, None])).tolist()
    [0.0, 3.0, 0.0]
    """

    encoding_name = "robust"
    lists_hold_batches = True
    stored_forms: ClassVar[stored.Forms] = {"median": ("float64", 1), "scale": ("float64", 1)}

    def __init__(self, *, missing: str = "median", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        check_choice(self.owner, "missing", missing, ("median", "keep"))
        self.missing = missing
        self._declare_features(1)

    def _declare_features(self, count: int) -> None:
        dtype = "float64" if self.dtype == "float64" else "float32"
        self.reads = Reads("numbers", dtype, (count,), vectors=True)

    def rule_on_columns(self, *columns: Column) -> Column:
        (column,), (count,) = columns, self.reads.shape
        if count == 1:
            return super().rule_on_columns(column)
        column = as_fixed_rows(column, count)
        if not column.is_dense or column.shape[-1:] not in ((count,), (None,)):
            raise ValueError(
                f"{column.owner} learned {count} features, but got shape {column.shape}. Give "
                "each row a value for every feature."
            )
        values = with_sizes(column.values, (count,), column.owner)
        return super().rule_on_columns(column.with_values(values, column.missing))

    def rule(self, ops: Ops, values: Array, /, median: Array, scale: Array) -> Array:  # type: ignore[override]
        if self.reads.shape == (1,):
            median, scale = median[0], scale[0]
        else:
            median, scale = (ops.reshape(x, self.reads.shape) for x in (median, scale))
        with np.errstate(over="ignore"):
            z = _within(ops, (values - median) / scale, _FAR)
        squashed = _within(ops, z / ops.sqrt(1 + z * z / _BOUND**2), _BOUND)
        # XLA's maximum need not keep a NaN.
        filling = np.float64(0 if self.missing == "median" else "nan")
        return ops.where(ops.isnan(values), filling, squashed)

    def new_state(self) -> State:
        return ColumnQuantiles(owner=self.owner)

    def as_rows(self, column: Column, vector: VectorMeaning) -> Column:
        is_row = vector is VectorMeaning.ROW and column.is_dense and len(column.shape) == 1
        return column.reshape((1, -1)) if is_row else column

    def learn(self, state: Quantiles) -> Mapping[str, Sequence[float]]:
        columns = state.columns if isinstance(state, ColumnQuantiles) else [state]
        medians, scales = zip(*map(_median_and_scale, columns), strict=True)
        return {"median": medians, "scale": scales}

    def restore(self, arrays: dict[str, np.ndarray]) -> None:
        median, scale = arrays["median"], arrays["scale"]
        is_paired = len(median) == len(scale) > 0
        if not (is_paired and np.isfinite([median, scale]).all() and (scale > 0).all()):
            raise stored.damaged(self.owner, "it lacks a finite median and scale for each feature")
        self._declare_features(len(median))
        super().restore(arrays)

    def probe_values(self) -> tuple[Sequence[float], Sequence[float]]:
        arrays = self.learned_arrays()
        return (arrays["median"] / 2 + arrays["scale"] / 2).tolist(), arrays["median"].tolist()

    def needs_64_bits(self) -> bool:
        arrays = self.learned_arrays()
        if not arrays:
            return False
        sizes = np.abs(arrays["median"])
        if "int64" in self.narrowing.wide.values():
            return bool((np.maximum(sizes, arrays["scale"]) >= 2**31).any())
        return bool((sizes * np.finfo(np.float32).eps > arrays["scale"]).any())

    @classmethod
    def examples(cls) -> Sequence[Example]:
        return [
            Example(cls(), [1.0, 2.0, None, 4.0, 1e9]),
            Example(cls(missing="keep"), [[1.0, 7.0], [2.0, 7.0], [None, 7.0], [9.0, 7.0]]),
        ]


def _within(ops: Ops, values: Array, bound: float) -> Array:
    return ops.minimum(ops.maximum(values, np.float64(-bound)), np.float64(bound))


def _median_and_scale(state: Quantiles) -> tuple[float, float]:
    if state.seen == state.missing:
        return 0.0, 1.0
    percentiles, limits = cut_points(state, 100).tolist(), np.finfo(np.float64)
    ranges = (percentiles[high] - percentiles[low] for low, high in _RANGES)
    scale = next((size for size in ranges if size >= limits.tiny), 1.0)
    return percentiles[50], min(scale, float(limits.max))
