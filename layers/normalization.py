"""`Normalization`."""

import math
import numbers
from collections.abc import Callable
from typing import Any, ClassVar

import keras
import numpy as np
import tensorflow as tf

from kprep.columns import Array, Column, Shape
from kprep.columns.layout import pad_missing_rows
from kprep.data.batches import VectorMeaning
from kprep.kernel.arguments import check_choice
from kprep.kernel.declared import with_sizes
from kprep.kernel.ops import NumpyOps, TensorFlowOps, ops_for
from kprep.kernel.scale import as_numbers, deviation_of, standardize
from kprep.kernel.traced_state import TracedState
from kprep.layers.core import stored
from kprep.layers.core.adaptable import Adaptable
from kprep.layers.core.base import register, torch_compile
from kprep.layers.core.encoding import is_jax_tracer
from kprep.layers.core.feature_axes import FeatureAxes
from kprep.layers.core.scaling import KerasOps, ScalingLayer, constant, split_rounded
from kprep.shims import framework_of, to_column
from kprep.size_limits import check_bytes
from kprep.stats import Moments
from kprep.stats.state import State, as_float64


@register
class Normalization(Adaptable, ScalingLayer):
    """Shifts and scales each feature to mean 0 and variance 1.

    The statistics are given, or learned in float64 by `adapt`. As in Keras, learned ones are the
    layer's weights, so `set_weights` changes them.

    Args:
        axis: The axis or axes that hold features, each with statistics of its own. None makes
            all values one feature, as is a plain column of rank 1.
        mean: The mean, or one for each feature, in place of `adapt`.
        variance: Likewise.
        invert: Whether to undo the normalization.
        missing: What a missing value gives: NaN for "keep", the mean's result for "mean", or
            "error". A compiled step cannot raise, and keeps the NaN.

    >>> layer = kprep.Normalization(missing="mean")
    >>> layer.adapt([2019, 2021, None])
    >>> keras.ops.convert_to_numpy(layer([2021, None])).tolist()
    [1.0, 0.0]
    """

    _lists_hold_batches = True
    # The first axis may hold features.
    _rows_a_step = None
    _stored_forms: ClassVar[stored.Forms] = {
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
        self.input_mean, self.input_variance = self._given(mean, variance)
        self.traced_state = TracedState()
        self._axes: Any = None
        # The statistics in float64, of which the weights hold what their dtype can.
        self._exact = np.array([0.0, 1.0])

    def _given(self, mean: Any, variance: Any) -> tuple[Any, Any]:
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

    def build(self, input_shape: Any) -> None:
        if input_shape is None or self._axes is not None:
            return
        shape, is_given = tuple(input_shape), self.input_mean is not None
        # A plain column, or one value of it, unless the statistics say that it is a row.
        if len(shape) < 2 and self.axis == (-1,) and np.size(self.input_mean) == 1:
            shape = (None, 1) if is_given or shape in ((), (None,)) else shape
        axes = FeatureAxes.of(tuple(self.axis), shape, self.owner)
        check_bytes(16 * math.prod(axes.sizes), self.owner, "the statistics of its features")
        start = (self.input_mean, self.input_variance) if is_given else (0.0, 1.0)
        try:
            self._exact = np.stack([np.broadcast_to(x, axes.sizes) for x in start])
        except ValueError:
            raise axes.mismatch(shape, np.shape(self.input_mean)) from None
        self._axes = axes
        if not is_given:
            dtype = self._held_dtype(self._reads)
            self.adapt_mean = self._add_statistic("mean", axes.sizes, "zeros", dtype)
            self.adapt_variance = self._add_statistic("variance", axes.sizes, "ones", dtype)
            self.count = self._add_statistic("count", (), "zeros", "int")

    def _input_shape(self, inputs: Any) -> Any:
        shape = super()._input_shape(inputs)
        is_lists = not framework_of(inputs) and None in shape[1:]
        if not (is_lists and self.axis):
            return shape
        return pad_missing_rows(to_column(inputs, self.owner)).shape

    def _add_statistic(self, name: str, shape: Shape, initializer: str, dtype: str) -> Any:
        options = {"trainable": False, "autocast": False, "name": name}
        return self.add_weight(shape=shape, initializer=initializer, dtype=dtype, **options)

    @property
    def _feature_count(self) -> int:
        return self._exact.size // 2

    @property
    def mean(self) -> Any:
        return self._statistic(0)

    @property
    def variance(self) -> Any:
        return self._statistic(1)

    def _statistic(self, which: int) -> Any:
        if self._axes is None:
            return None
        values = self._statistics()[which].reshape([size or 1 for size in self._axes.shape])
        return keras.ops.convert_to_tensor(values, self._held_dtype(self._reads))

    def _statistics(self) -> np.ndarray:
        """The mean and variance in float64: exact, unless the weights were set to others."""
        if self.input_mean is not None:
            return self._exact
        weights = np.stack([self.adapt_mean.numpy(), self.adapt_variance.numpy()])
        return np.where(weights == self._exact.astype(weights.dtype), self._exact, weights)

    def _flat_statistics(self) -> np.ndarray:
        return self._statistics().ravel()

    def _follow_weights(self) -> None:
        """A model sets its layers' weights without telling them."""
        traced = self.traced_state.cached("statistics", self._flat_statistics)
        if not np.array_equal(traced, self._flat_statistics(), equal_nan=True):
            self.traced_state.refresh()

    def _factor_shape(self, shape: Shape) -> list[int]:
        if self._axes is None:
            raise ValueError(f"{self.owner} is not built. Call adapt or build first.")
        return self._axes.lined_up(shape)

    def _scaled(
        self, ops: Any, x: Array, dtype: str, shape: Shape, low_bits: Array = None
    ) -> Array:
        lined_up = self._factor_shape(shape)
        # A ragged input's values lack its outer axes.
        lined_up = lined_up[max(len(lined_up) - len(x.shape), 0) :]
        if ops is TensorFlowOps or (ops is KerasOps and self._backend == "tensorflow"):
            x = with_sizes(x, tuple(None if size == 1 else size for size in lined_up), self.owner)
        terms = self._known_terms(dtype) if ops is NumpyOps else self._traced_terms(ops, x, dtype)
        mean, residue, deviation = [ops.reshape(term, lined_up) for term in terms]
        if low_bits is not None:
            x, residue = (x + low_bits, residue) if self.invert else (x, residue - low_bits)
        return standardize(ops, x, mean, residue, deviation, self.invert, self.missing == "mean")

    def _known_terms(self, dtype: str) -> list[np.ndarray]:
        """The mean in `dtype`, what rounding took from it, and the deviation."""
        floor = keras.config.epsilon()
        weights = () if self.input_mean is not None else (self.adapt_mean, self.adapt_variance)
        # Anyone may assign to a weight, so the terms are kept by the weights' values.
        key = (dtype, floor, *[to_column(w.value, self.owner).values.tobytes() for w in weights])
        latest = self.traced_state.cached("terms", dict)
        terms = latest.get(key)
        if terms is None:
            mean, variance = self._statistics()
            deviation = deviation_of(NumpyOps, variance.astype(dtype), floor, dtype)
            terms = [np.asarray(term, dtype) for term in (*split_rounded(mean, dtype), deviation)]
            latest.clear()
            latest[key] = terms
        return terms

    def _traced_terms(self, ops: Any, x: Array, dtype: str) -> list[Array]:
        """As `_known_terms`, in tensors that follow a later `adapt`."""
        if self.input_mean is not None:
            terms = (*split_rounded(self._exact[0], dtype), self._exact[1])
            mean, residue, variance = [constant(ops, term, dtype, x) for term in terms]
        elif ops is TensorFlowOps and self._backend != "tensorflow":
            with tf.init_scope():
                self._follow_weights()
            exact, variance = tf.split(
                self.traced_state.array_for(x, "statistics", self._flat_statistics), 2
            )
            mean, variance = tf.cast(exact, dtype), tf.cast(variance, dtype)
            residue = tf.cast(exact - tf.cast(mean, "float64"), dtype)
        else:
            # From the weights, which a compiled step is handed afresh at each call.
            mean = KerasOps.reshape(self.adapt_mean.value, [-1])
            rounded, residue = self._exact_mean(x, keras.backend.standardize_dtype(mean.dtype))
            residue = ops.cast(residue, dtype) * ops.cast(mean == rounded, dtype)
            mean, variance = ops.cast(mean, dtype), ops.cast(self.adapt_variance.value, dtype)
        return [mean, residue, deviation_of(ops, variance, keras.config.epsilon(), dtype)]

    def _exact_mean(self, x: Array, dtype: str) -> list[Array]:
        """The adapted mean as a weight holds it, and the rest of it."""

        def parts() -> np.ndarray:
            return np.concatenate(split_rounded(self._exact[0].ravel(), dtype))

        if self._backend == "tensorflow" and not tf.executing_eagerly():
            both = self.traced_state.array_for(x, "mean", parts)
        else:
            if self._backend == "jax" and is_jax_tracer(x):
                self.traced_state.note_jax_trace()
            both = constant(KerasOps, parts(), dtype, x)
        size = self._feature_count
        return [both[:size], both[size:]]

    def _on_tensor(self, x: Any) -> Any:
        if self.missing == "error":
            is_traced = (
                torch_compile.is_traced(x) if torch_compile is not None else is_jax_tracer(x)
            )
            if not is_traced:
                checked = self._checked(as_numbers(self._read(x))).values
                x = checked if isinstance(checked, tf.Tensor) else x
        return super()._on_tensor(x)

    def _takes_vectors(self) -> bool:
        return bool(self.axis) and (self._axes is None or self._feature_count > 1)

    def _checked(self, column: Column) -> Column:
        if self.missing != "error" or column.missing is None:
            return column
        ops, values = ops_for(column.values), column.values
        message = (
            f'{self.owner} got a missing value ({{}}). Fill it, or pass missing="mean" or "keep".'
        )
        nan = ops.cast(values, np.float32) * np.nan
        return column.with_values(
            ops.raise_if(column.missing, nan, message, then=values), column.missing
        )

    def _why_fixed(self) -> str | None:
        return None if self.input_mean is None else "a mean and a variance"

    def _new_state(self) -> State:
        return Moments(tuple(self.axis), self.owner)

    def _as_rows(self, column: Column, vector: VectorMeaning) -> Column:
        if len(column.shape) != 1 or not column.is_dense or column.is_strings:
            return column
        is_row = vector is VectorMeaning.ROW if self._axes is None else self._feature_count > 1
        return column.reshape((1, -1)) if is_row and self.axis in ((-1,), (1,)) else column

    def _prepare(self, state: Moments) -> Callable[[], None]:
        # A feature that had no value passes through unchanged.
        variance = np.where(state.count > 0, state.variance, 1)
        self._check_fit(state.input_shape, state.mean, variance)
        return lambda: self._assign(
            state.input_shape, state.mean, variance, int(np.max(state.count))
        )

    def _check_fit(self, shape: Any, mean: np.ndarray, variance: np.ndarray) -> None:
        if self._axes is not None and np.shape(mean) != self._axes.sizes:
            raise self._axes.mismatch(shape, self._axes.sizes)
        dtype = self._held_dtype(self._reads)
        if not (np.abs([mean, variance]) <= np.finfo(dtype).max).all():
            raise ValueError(
                f"{self.owner} learned a mean or variance that {dtype} cannot hold. Rescale the "
                'data first, or pass dtype="float64".'
            )

    def _assign(self, shape: Any, mean: np.ndarray, variance: np.ndarray, count: int) -> None:
        self._check_fit(shape, mean, variance)
        dtype = self._held_dtype(self._reads)
        if self._axes is None:
            self.build(shape)
        self._exact = np.stack([mean, variance])
        self.adapt_mean.assign(np.asarray(mean, dtype))
        self.adapt_variance.assign(np.asarray(variance, dtype))
        self.count.assign(min(count, 2**31 - 1))
        self.traced_state.refresh()

    def finalize_state(self) -> None:
        """Also brings weights that a model has set into the tf.data pipelines that exist."""
        super().finalize_state()
        self.traced_state.refresh()

    def set_weights(self, weights: Any) -> None:
        super().set_weights(weights)
        self.traced_state.refresh()

    def _state_arrays(self) -> dict[str, np.ndarray]:
        if self._axes is None or self.input_mean is not None:
            return {}
        shape = np.array([size or 0 for size in self._axes.shape], np.int64)
        count = np.array(self.count.numpy(), np.int64)
        return {"shape": shape, "statistics": self._statistics(), "count": count}

    def _load_state_arrays(self, arrays: dict[str, np.ndarray]) -> None:
        self._checked_new_state()
        statistics, count = arrays["statistics"], int(arrays["count"])
        shape = tuple(size or None for size in arrays["shape"].tolist())
        if statistics.shape != (2, *filter(None, shape)):
            fault = f"its statistics have shape {statistics.shape} for input of {shape}"
            raise stored.damaged(self.owner, fault)
        if not np.isfinite(statistics).all() or statistics[1].min() < 0 or count < 0:
            fault = "a statistic is not finite, or a variance or its count is below 0"
            raise stored.damaged(self.owner, fault)
        self._assign(shape, statistics[0, ...], statistics[1, ...], count)

    def _load_keras_variables(self, store: Any) -> None:
        keras.layers.Layer.load_own_variables(self, store)
        self.traced_state.refresh()

    def get_config(self) -> dict[str, Any]:
        given = {"mean": self.input_mean, "variance": self.input_variance}
        return {
            **super().get_config(),
            **{name: np.asarray(values).tolist() for name, values in given.items()},
            "axis": list(self.axis),
            "invert": self.invert,
            "missing": self.missing,
            "learned": {name: values.tolist() for name, values in self._state_arrays().items()},
        }

    @classmethod
    def _from_config(cls, config: dict[str, Any]) -> Any:
        config = {**config, "axis": keras.saving.deserialize_keras_object(config.get("axis", -1))}
        learned = config.pop("learned", {})
        layer = super()._from_config(config)
        if arrays := stored.arrays_from_lists(learned, cls._stored_forms, layer.owner):
            layer._load_state_arrays(arrays)
        return layer
