"""`Normalization`."""

import math
import numbers
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self, cast

import keras
import numpy as np
import tensorflow as tf

from kprep.columns import Array, Column, Shape
from kprep.columns.layout import pad_missing_rows
from kprep.data.batches import VectorMeaning
from kprep.kernel.arguments import check_choice
from kprep.kernel.declared import with_sizes
from kprep.kernel.ids import raise_if_missing
from kprep.kernel.ops import Ops
from kprep.kernel.scale import as_numbers, standardize
from kprep.layers.core import stored
from kprep.layers.core.adaptable import Adaptable
from kprep.layers.core.base import Config, Example, register
from kprep.layers.core.feature_axes import FeatureAxes
from kprep.layers.core.moment_weights import MomentWeights
from kprep.layers.core.scaling import ScalingLayer
from kprep.layers.core.tensors import BACKEND
from kprep.plan import Value
from kprep.settings import check_bytes
from kprep.shims import Tensor, framework_of, to_column
from kprep.stats import Moments
from kprep.stats.state import State, as_float64


@register
class Normalization(Adaptable, ScalingLayer):
    """Shifts and scales each feature to mean 0 and variance 1.

    The statistics are given, or learned in float64 by `adapt`. As in Keras, learned ones are the
    layer's weights, so `set_weights` changes them. If it adapted to a table, it remembers the
    columns' names, and puts a later table's columns in that order or refuses them.

    Args:
        axis: The axis or axes that hold features, each with statistics of its own. None makes
            all values one feature. A flat list or a single column is one feature too.
        mean: The mean, or one for each feature, in place of `adapt`.
        variance: The variance, or one for each feature. Give it with `mean`.
        invert: Whether to undo the normalization.
        missing: "keep" gives NaN for a missing value, "mean" treats it as the mean, and "error"
            raises. A compiled step cannot raise, and gives NaN instead.

    Attributes:
        mean: The given or learned mean of each feature.
        variance: The given or learned variance of each feature.

    >>> layer = kprep.Normalization(missing="mean")
    >>> layer.adapt([2019, 2021, None])
    >>> keras.ops.convert_to_numpy(layer([2021, None])).tolist()
    [1.0, 0.0]
    """

    encoding_name = "normalized"
    lists_hold_batches = True
    # The first axis may hold features.
    rows_a_step = None
    stored_forms: ClassVar[stored.Forms] = {
        "statistics": ("float64", None),
        "shape": ("int64", 1),
        "count": ("int64", 0),
    }

    def __init__(
        self,
        axis: Any = -1,
        mean: Any = None,
        variance: Any = None,
        invert: bool = False,
        *,
        missing: str = "keep",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        owner = self.owner
        axes = () if axis is None else axis if isinstance(axis, list | tuple) else (axis,)
        if not all(isinstance(one, numbers.Integral) for one in axes):
            raise ValueError(f"{owner} got axis={axis!r}. Pass an integer, several, or None.")
        check_choice(owner, "missing", missing, ("keep", "mean", "error"))
        self.axis = tuple(map(int, axes))
        self.invert, self.missing = bool(invert), missing
        self.input_mean: np.ndarray | None
        self.input_variance: np.ndarray | None
        self.input_mean, self.input_variance = self._given(mean, variance)
        self._axes: FeatureAxes | None = None
        self._moments = MomentWeights(self.traced_state)
        self.reads = replace(
            self.reads, shape=getattr(self.input_mean, "shape", ()) or (1,), vectors=bool(axes)
        )

    def _given(self, mean: Any, variance: Any) -> tuple[np.ndarray, np.ndarray] | tuple[None, None]:
        if mean is None and variance is None:
            return None, None
        mean, variance = (np.array(as_float64(to_column(x, self.owner))) for x in (mean, variance))
        is_sound = np.isfinite(mean).all() and (variance >= 0).all()
        if mean.shape != variance.shape or mean.ndim > len(self.axis) or not is_sound:
            raise ValueError(
                f"{self.owner} got mean={mean} and variance={variance} for axis={self.axis}. Pass "
                "both, as one number or one for each feature, with no variance below 0."
            )
        return mean, variance

    def build(self, input_shape: Shape | None) -> None:
        if input_shape is None or self._axes is not None:
            return
        shape, is_given = tuple(input_shape), self.input_mean is not None
        # A plain column, or one value of it, unless the statistics say that it is a row.
        if len(shape) < 2 and self.axis == (-1,) and np.size(np.asarray(self.input_mean)) == 1:
            shape = (None, 1) if is_given or shape in ((), (None,)) else shape
        axes = FeatureAxes.of(tuple(self.axis), shape, self.owner)
        check_bytes(16 * math.prod(axes.sizes), self.owner, "the statistics of its features")
        start = (self.input_mean, self.input_variance) if is_given else (0.0, 1.0)
        try:
            self._moments.exact = np.stack(
                [np.broadcast_to(np.asarray(x), axes.sizes) for x in start]
            )
        except ValueError:
            raise axes.mismatch(shape, np.asarray(self.input_mean).shape) from None
        self._axes = axes
        has_vectors = self._moments.feature_count > 1
        self.reads = replace(self.reads, shape=axes.shape[1:] or (1,), vectors=has_vectors)
        if not is_given:
            dtype = BACKEND.held_dtype(self.reads.dtype)
            self.adapt_mean = self._add_statistic("mean", axes.sizes, "zeros", dtype)
            self.adapt_variance = self._add_statistic("variance", axes.sizes, "ones", dtype)
            self.count = self._add_statistic("count", (), "zeros", "int")
            self._moments.weights = (self.adapt_mean, self.adapt_variance)

    def shape_to_build(self, inputs: Value) -> Shape:
        shape = cast(Shape, super().shape_to_build(inputs))
        is_lists = not framework_of(inputs) and None in shape[1:]
        if not (is_lists and self.axis):
            return shape
        return pad_missing_rows(to_column(inputs, self.owner)).shape

    def _add_statistic(
        self, name: str, shape: Shape, initializer: str, dtype: str
    ) -> keras.Variable:
        options = {"trainable": False, "autocast": False, "name": name}
        return self.add_weight(shape=shape, initializer=initializer, dtype=dtype, **options)

    @property
    def mean(self) -> Tensor:
        return self._statistic(0)

    @property
    def variance(self) -> Tensor:
        return self._statistic(1)

    def _statistic(self, which: int) -> Tensor:
        if self._axes is None:
            return None
        values = self._moments.values()[which].reshape([size or 1 for size in self._axes.shape])
        return keras.ops.convert_to_tensor(values, BACKEND.held_dtype(self.reads.dtype))

    def factor_shape(self, shape: Shape) -> list[int]:
        if self._axes is None:
            raise ValueError(f"{self.owner} is not built. Call adapt or build first.")
        return self._axes.lined_up(shape)

    def scaled(self, ops: Ops, x: Array, dtype: str, shape: Shape, low_bits: Array = None) -> Array:
        lined_up = self.factor_shape(shape)
        # A ragged input's values lack its outer axes.
        lined_up = lined_up[max(len(lined_up) - len(x.shape), 0) :]
        if not BACKEND.is_traced(x):
            x = with_sizes(x, tuple(None if size == 1 else size for size in lined_up), self.owner)
        terms = self._moments.terms(ops, x, dtype)
        mean, residue, deviation = [ops.reshape(term, lined_up) for term in terms]
        if low_bits is not None:
            x, residue = (x + low_bits, residue) if self.invert else (x, residue - low_bits)
        return standardize(ops, x, mean, residue, deviation, self.invert, self.missing == "mean")

    def rule_on_columns(self, *columns: Column) -> Column:
        return super().rule_on_columns(self._checked(columns[0]))

    def on_tensor(self, x: Tensor) -> Tensor:
        if self.missing == "error" and not BACKEND.is_traced(x):
            checked = self._checked(as_numbers(to_column(x, self.owner))).values
            # A graph runs the check only for what is made from its result.
            x = checked if tf.is_symbolic_tensor(checked) else x
        return super().on_tensor(self._moments.beside_weights(x))

    def _checked(self, column: Column) -> Column:
        if self.missing != "error" or column.missing is None:
            return column
        message = (
            f'{column.owner} got a missing value ({{}}). Fill it, or pass missing="mean" or "keep".'
        )
        values = raise_if_missing(column.missing, message, then=column.values)
        return column.with_values(values, column.missing)

    def unsupported(self) -> dict[str, str]:
        is_ready = self._axes is not None or self.input_mean is not None
        return {} if is_ready else {"onnx": "it has no statistics yet. Call adapt first."}

    def probe_values(self) -> tuple[Sequence[float], Sequence[float]]:
        if self._moments.feature_count > 1 or self.invert:
            return (), ()
        mean, variance = self._moments.values().ravel().tolist()
        return [mean + steps * math.sqrt(abs(variance)) for steps in (0, -1, 2)], ()

    def why_fixed(self) -> str | None:
        return None if self.input_mean is None else "a mean and a variance"

    def new_state(self) -> State:
        return Moments(tuple(self.axis), self.owner)

    def as_rows(self, column: Column, vector: VectorMeaning) -> Column:
        if len(column.shape) != 1 or not column.is_dense or column.is_strings:
            return column
        is_row = (
            vector is VectorMeaning.ROW if self._axes is None else self._moments.feature_count > 1
        )
        return column.reshape((1, -1)) if is_row and self.axis in ((-1,), (1,)) else column

    def prepare(self, state: Moments) -> Callable[[], None]:
        # A feature that had no value passes through unchanged.
        variance = np.where(state.count > 0, state.variance, 1)
        shape = state.input_shape or ()
        self._check_fit(shape, state.mean, variance)
        return lambda: self._assign(shape, state.mean, variance, int(np.max(state.count)))

    def _check_fit(self, shape: Shape, mean: np.ndarray, variance: np.ndarray) -> None:
        if self._axes is not None and np.shape(mean) != self._axes.sizes:
            raise self._axes.mismatch(shape, self._axes.sizes)
        dtype = BACKEND.held_dtype(self.reads.dtype)
        if not (np.abs([mean, variance]) <= np.finfo(dtype).max).all():
            raise ValueError(
                f"{self.owner} learned a mean or variance that {dtype} cannot hold. Rescale the "
                'data first, or pass dtype="float64".'
            )

    def _assign(self, shape: Shape, mean: np.ndarray, variance: np.ndarray, count: int) -> None:
        self._check_fit(shape, mean, variance)
        self.build(shape)
        self.count.assign(np.array(min(count, 2**31 - 1), self.count.dtype))
        self._moments.assign(mean, variance)

    def finalize_state(self) -> None:
        """Also brings weights that a model has set into the tf.data pipelines that exist."""
        super().finalize_state()
        self.traced_state.refresh()

    def set_weights(self, weights: Sequence[np.ndarray]) -> None:
        super().set_weights(weights)
        self.traced_state.refresh()

    def learned_arrays(self) -> dict[str, np.ndarray]:
        if self._axes is None or self.input_mean is not None:
            return {}
        shape = np.array([size or 0 for size in self._axes.shape], np.int64)
        count = np.array(self.count.numpy(), np.int64)
        return {"shape": shape, "statistics": self._moments.values(), "count": count}

    def restore(self, arrays: dict[str, np.ndarray]) -> None:
        self.checked_new_state()
        statistics, count = arrays["statistics"], int(arrays["count"])
        shape = tuple(size or None for size in arrays["shape"].tolist())
        if statistics.shape != (2, *filter(None, shape)):
            fault = f"its statistics have shape {statistics.shape} for input of {shape}"
            raise stored.damaged(self.owner, fault)
        if not np.isfinite(statistics).all() or statistics[1].min() < 0 or count < 0:
            fault = "a statistic is not finite, or a variance or its count is below 0"
            raise stored.damaged(self.owner, fault)
        self._assign(shape, statistics[0, ...], statistics[1, ...], count)

    def load_keras_variables(self, store: stored.Store) -> None:
        keras.layers.Layer.load_own_variables(self, store)
        self.traced_state.refresh()

    @classmethod
    def examples(cls) -> Sequence[Example]:
        return [
            Example(cls(missing="mean"), [2019, 2021, None]),
            Example(cls(), [[1.0, 10.0], [3.0, 30.0], [2.0, -4.0]]),
            Example(cls(mean=2.0, variance=4.0, invert=True), [[0.5], [-1.0]]),
        ]

    def get_config(self) -> Config:
        given = {"mean": self.input_mean, "variance": self.input_variance}
        return {
            **super().get_config(),
            **{name: np.asarray(values).tolist() for name, values in given.items()},
            "axis": list(self.axis),
            "invert": self.invert,
            "missing": self.missing,
            "learned": {name: values.tolist() for name, values in self.learned_arrays().items()},
        }

    @classmethod
    def from_checked_config(cls, config: Config) -> Self:
        config = {**config, "axis": keras.saving.deserialize_keras_object(config.get("axis", -1))}
        learned = config.pop("learned", {})
        layer = super().from_checked_config(config)
        if arrays := stored.arrays_from_lists(learned, cls.stored_forms, layer.owner):
            layer.restore(arrays)
        return layer
