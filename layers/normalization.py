"""`Normalization`."""

import math
import numbers
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from kprep.columns import Array, Column, Shape
from kprep.columns.features import evened
from kprep.kernel.api import check_choice
from kprep.kernel.live import Live
from kprep.kernel.ops import NumpyOps, TensorFlowOps, ops_for
from kprep.kernel.scale import as_numbers, standardize
from kprep.layers.adaptable import Adaptable
from kprep.layers.base import register, torch_compile
from kprep.layers.encoding import is_jax_tracer
from kprep.layers.scaling import KerasOps, ScalingLayer, constant
from kprep.shims import to_column
from kprep.shims.batches import Vector
from kprep.stats import Moments, State
from kprep.stats.moments import kept_axes
from kprep.stats.state import as_float64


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
        owner = self._label
        axes = () if axis is None else axis if isinstance(axis, list | tuple) else (axis,)
        if not all(isinstance(one, numbers.Integral) for one in axes):
            raise ValueError(f"{owner} got axis={axis!r}. Pass an integer, several, or None.")
        check_choice(owner, "missing", missing, ("keep", "mean", "error"))
        self.axis = tuple(map(int, axes))
        self.invert, self.missing = bool(invert), missing
        self.input_mean, self.input_variance = self._given(mean, variance)
        self._live = Live()
        self._shape: Any = None
        # The statistics in float64, of which the weights hold what their dtype can.
        self._exact = np.array([0.0, 1.0])

    def _given(self, mean: Any, variance: Any) -> tuple[Any, Any]:
        if mean is None and variance is None:
            return None, None
        mean, variance = (np.array(as_float64(to_column(x, self._label))) for x in (mean, variance))
        is_sound = np.isfinite(mean).all() and (variance >= 0).all()
        if mean.shape != variance.shape or mean.ndim > len(self.axis) or not is_sound:
            raise ValueError(
                f"{self._label} got mean={mean} and variance={variance} for axis={self.axis}. Pass "
                "both, as one number or one for each feature, with no variance below 0."
            )
        return mean, variance

    def build(self, input_shape: Any) -> None:
        if input_shape is None or self._shape is not None:
            return
        shape = tuple(input_shape)
        # A plain column, or one value of it, unless the statistics say that it is a row.
        if len(shape) < 2 and self.axis == (-1,) and np.size(self.input_mean) == 1:
            shape = (None, 1) if self.input_mean is not None or shape in ((), (None,)) else shape
        kept = kept_axes(self.axis, shape, self._label)
        sizes = tuple(shape[axis] for axis in kept)
        given = (0.0, 1.0) if self.input_mean is None else (self.input_mean, self.input_variance)
        try:
            self._exact = np.stack([np.broadcast_to(x, sizes) for x in given])
        except ValueError:
            raise self._shape_error(shape, np.shape(self.input_mean)) from None
        self._shape = tuple(size if axis in kept else None for axis, size in enumerate(shape))
        if self.input_mean is None:
            dtype = self._held_dtype(self._reads)
            self.adapt_mean, self.adapt_variance, self.count = (
                self.add_weight(
                    shape=size,
                    initializer=start,
                    dtype=kind,
                    trainable=False,
                    autocast=False,
                    name=name,
                )
                for name, size, start, kind in (
                    ("mean", sizes, "zeros", dtype),
                    ("variance", sizes, "ones", dtype),
                    ("count", (), "zeros", "int"),
                )
            )

    def _shape_error(self, shape: Any, sizes: Any) -> ValueError:
        return ValueError(
            f"{self._label} has statistics of shape {tuple(sizes)} on axis={self.axis}, but got "
            f"shape {tuple(shape)}. Give it the features that it was built for."
        )

    @property
    def mean(self) -> Any:
        return self._statistic(0)

    @property
    def variance(self) -> Any:
        return self._statistic(1)

    def _statistic(self, which: int) -> Any:
        if self._shape is None:
            return None
        values = self._statistics()[which].reshape([size or 1 for size in self._shape])
        return keras.ops.convert_to_tensor(values, self._held_dtype(self._reads))

    def _statistics(self) -> np.ndarray:
        """The mean and variance in float64: exact, unless the weights were set to others."""
        if self.input_mean is not None:
            return self._exact
        weights = np.stack([self.adapt_mean.numpy(), self.adapt_variance.numpy()])
        return np.where(weights == self._exact.astype(weights.dtype), self._exact, weights)

    def _broadcast_shape(self, shape: Shape) -> list[int]:
        """The shape in which the statistics line up with input of `shape`."""
        sizes = self._exact.shape[1:]
        is_single = math.prod(sizes) == 1
        if is_single and (len(shape) < 2 or not sizes or self.input_mean is not None):
            return []
        lined_up = [size or 1 for size in self._shape]
        while len(lined_up) > len(shape) and self._shape[-len(lined_up)] is None:
            del lined_up[0]
        if len(shape) > len(lined_up) and min(self.axis) >= 0:
            lined_up += [1] * (len(shape) - len(lined_up))
            wanted = [*self._shape, *[None] * (len(shape) - len(self._shape))]
        else:
            wanted = list(self._shape)
        if len(lined_up) > len(shape) or any(
            None not in (ours, theirs) and ours != theirs and not is_single
            for ours, theirs in zip(wanted[::-1], shape[::-1], strict=False)
        ):
            raise self._shape_error(shape, sizes)
        return [] if is_single else lined_up

    def _scaled(
        self, ops: Any, x: Array, dtype: str, shape: Shape, low_bits: Array = None
    ) -> Array:
        if self._shape is None:
            raise ValueError(f"{self._label} is not built. Call adapt or build first.")
        lined_up = self._broadcast_shape(shape)
        # A ragged input's values lack its outer axes.
        lined_up = lined_up[max(len(lined_up) - len(x.shape), 0) :]
        reshape = keras.ops.reshape if ops is KerasOps else ops.reshape
        mean, residue, variance = (reshape(v, lined_up) for v in self._terms(ops, x, dtype))
        deviation = variance**0.5
        # With operators, as `keras.ops.maximum` cuts float64 to 32 bits on torch.
        floor = keras.config.epsilon()
        deviation = deviation + ops.cast(deviation < floor, dtype) * (floor - deviation)
        if low_bits is not None:
            x, residue = (x + low_bits, residue) if self.invert else (x, residue - low_bits)
        return standardize(ops, x, mean, residue, deviation, self.invert, self.missing == "mean")

    def _terms(self, ops: Any, x: Array, dtype: str) -> list[Array]:
        """The mean in `dtype`, what rounding took from it, and the variance."""
        has_weights = self.input_mean is None
        if ops is NumpyOps or not has_weights:
            mean, variance = self._statistics()
            rounded = mean.astype(dtype)
            return [constant(ops, v, dtype, x) for v in (rounded, mean - rounded, variance)]
        if ops is TensorFlowOps and self._backend != "tensorflow":
            mean, variance = tf.split(
                self._live.beside(x, "flat", lambda: self._statistics().ravel()), 2
            )
            rounded = tf.cast(mean, dtype)
            return [
                rounded,
                tf.cast(mean - tf.cast(rounded, "float64"), dtype),
                tf.cast(variance, dtype),
            ]
        # From the weights, which a compiled step is handed afresh at each call.
        mean, variance = self.adapt_mean.value, self.adapt_variance.value
        rounded, residue = self._residues(x, keras.backend.standardize_dtype(mean.dtype))
        mean, variance = (keras.ops.reshape(v, [-1]) for v in (mean, variance))
        residue = keras.ops.cast(residue, dtype) * keras.ops.cast(mean == rounded, dtype)
        return [keras.ops.cast(mean, dtype), residue, keras.ops.cast(variance, dtype)]

    def _residues(self, x: Array, dtype: str) -> list[Array]:
        """The exact mean as the weight would hold it, and the rest of it."""

        def parts() -> np.ndarray:
            mean = self._exact[0].ravel()
            rounded = mean.astype(dtype)
            return np.concatenate([rounded, (mean - rounded).astype(dtype)])

        if self._backend == "tensorflow" and not tf.executing_eagerly():
            both = self._live.beside(x, "residues", parts)
        else:
            if self._backend == "jax" and is_jax_tracer(x):
                self._live.note_jax_trace()
            both = constant(KerasOps, parts(), dtype, x)
        size = math.prod(self._exact.shape[1:])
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

    def _on_columns(self, columns: list[Column]) -> Column:
        # Arrow holds vectors as lists, though they are all of one length.
        has_vectors = bool(self.axis) and (self._shape is None or self._exact[0].size > 1)
        return super()._on_columns([evened(columns[0])] if has_vectors else columns)

    def _checked(self, column: Column) -> Column:
        if self.missing != "error" or column.missing is None:
            return column
        ops, values = ops_for(column.values), column.values
        message = (
            f'{self._label} got a missing value ({{}}). Fill it, or pass missing="mean" or "keep".'
        )
        nan = ops.cast(values, np.float32) * np.nan
        return column.with_values(
            ops.refuse(column.missing, nan, message, then=values), column.missing
        )

    def _why_fixed(self) -> str | None:
        return None if self.input_mean is None else "a mean and a variance"

    def _new_state(self) -> State:
        return Moments(tuple(self.axis), self._label)

    def _as_rows(self, column: Column, vector: Vector) -> Column:
        if len(column.shape) != 1 or not column.is_dense or column.is_strings:
            return column
        is_row = (
            vector is Vector.ROW if self._shape is None else math.prod(self._exact.shape[1:]) > 1
        )
        return column.reshape((1, -1)) if is_row and self.axis in ((-1,), (1,)) else column

    def _prepare(self, state: Moments) -> Callable[[], None]:
        # A feature that had no value passes through unchanged.
        variance = np.where(state.count > 0, state.variance, 1)
        self._check_fit(state.input_shape, state.mean, variance)
        return lambda: self._assign(
            state.input_shape, state.mean, variance, int(np.max(state.count))
        )

    def _check_fit(self, shape: Any, mean: np.ndarray, variance: np.ndarray) -> None:
        if self._shape is not None and np.shape(mean) != self._exact.shape[1:]:
            raise self._shape_error(shape, self._exact.shape[1:])
        dtype = self._held_dtype(self._reads)
        if max(np.abs(mean).max(), variance.max()) > np.finfo(dtype).max:
            raise ValueError(
                f"{self._label} learned a mean or variance that {dtype} cannot hold. Rescale the "
                'data first, or pass dtype="float64".'
            )

    def _assign(self, shape: Any, mean: np.ndarray, variance: np.ndarray, count: int) -> None:
        self._check_fit(shape, mean, variance)
        dtype = self._held_dtype(self._reads)
        if self._shape is None:
            self.build(shape)
        self._exact = np.stack([mean, variance])
        self.adapt_mean.assign(np.asarray(mean, dtype))
        self.adapt_variance.assign(np.asarray(variance, dtype))
        self.count.assign(min(count, 2**31 - 1))
        self._live.refresh()

    def set_weights(self, weights: Any) -> None:
        super().set_weights(weights)
        self._live.refresh()

    def _state_arrays(self) -> dict[str, np.ndarray]:
        if self._shape is None or self.input_mean is not None:
            return {}
        shape = np.array([size or 0 for size in self._shape], np.int64)
        count = np.array(self.count.numpy(), np.int64)
        return {"shape": shape, "statistics": self._statistics(), "count": count}

    def _load_state_arrays(self, arrays: dict[str, np.ndarray]) -> None:
        self._checked_new_state()
        shape = tuple(size or None for size in arrays["shape"].tolist())
        mean, variance = arrays["statistics"]
        self._assign(shape, np.asarray(mean), np.asarray(variance), int(arrays["count"]))

    def _load_keras_variables(self, store: Any) -> None:
        keras.layers.Layer.load_own_variables(self, store)
        self._live.refresh()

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
    def from_config(cls, config: dict[str, Any]) -> Any:
        config = {**config, "axis": keras.saving.deserialize_keras_object(config.get("axis", -1))}
        learned = config.pop("learned", None)
        layer = super().from_config(config)
        if learned:
            layer._load_state_arrays({name: np.array(values) for name, values in learned.items()})
        return layer
