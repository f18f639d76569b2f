"""A `Dense` layer, run on the cells that its input lights."""

from collections.abc import Sequence
from typing import Any, Self

import keras
import numpy as np
from keras import ops

from kprep.columns import Shape
from kprep.layers.core.base import Config, register
from kprep.layers.core.tensors import BACKEND
from kprep.shims import Tensor

# Gathering one value of the kernel costs about as much as this many products in a matrix.
_GATHER_COST = 32
# And writing one value of the input matrix, as this many.
_WRITE_COST = 16


@register
class FusedDense(keras.layers.Layer):
    """Sums the rows of a `Dense` layer's kernel that ids pick, in place of its matrix product.

    It takes `[ids, values, *numbers]`. It asks the `Dense` anew at each call, so it follows a
    later change such as `enable_lora`.

    Args:
        spans: The runs of the input's columns that `numbers` stand for, each as (start, width).
        steps: The sizes of the input's axes between its first and its last. Each of those vectors
            has its own slot in `ids`.
    """

    def __init__(
        self,
        dense: keras.layers.Dense,
        spans: Sequence[Sequence[int]],
        steps: Sequence[int] = (),
        **kwargs: Any,
    ) -> None:
        # With no policy of its own, it reads the kernel without casting all of it.
        super().__init__(**{**kwargs, "dtype": "float32", "autocast": False})
        self.dense = dense
        self.spans = tuple((int(start), int(width)) for start, width in spans)
        self.steps = tuple(steps)
        runs = [np.arange(start, start + width) for start, width in self.spans]
        self._places = np.concatenate([np.zeros(0), *runs]).astype(np.int32)
        self.supports_masking = True
        self.built = True

    def compute_output_spec(self, inputs: Sequence[Tensor], **kwargs: object) -> Tensor:
        return keras.KerasTensor(self._shape_for(inputs[0].shape), self.dense.compute_dtype)

    def compute_output_shape(self, input_shape: Sequence[Shape]) -> Shape:
        return self._shape_for(input_shape[0])

    def _shape_for(self, ids_shape: Shape) -> Shape:
        return (ids_shape[0], *self.steps, self.dense.units)

    def compute_mask(self, inputs: Sequence[Tensor], previous_mask: object) -> None:
        """A row with an encoding in it is never masked."""

    def call(self, inputs: Sequence[Tensor]) -> Tensor:
        dense = self.dense
        # A matrix product in 16 bits also adds up in 32.
        summing = "float64" if dense.compute_dtype == "float64" else "float32"

        def rounded(x: Tensor) -> Tensor:
            return _cast(_cast(x, dense.compute_dtype), summing)

        ids, values, *numbers = inputs[0], *[rounded(x) for x in inputs[1:]]
        values = BACKEND.shaped_like(values, ids)
        width = dense.input_spec.axes[-1]
        if self.steps:
            ids, values = (ops.reshape(x, (-1, *self.steps, 1)) for x in (ids % width, values))
        if len(numbers) > 1:
            numbers = [ops.concatenate(numbers, -1)]
        places = BACKEND.constant(self._places, "int32", ids) if numbers else None
        if dense.quantization_mode or _is_nearly_full(ids.shape[-1], width, dense.units):
            if numbers:
                ids = ops.concatenate([ids, ops.zeros_like(numbers[0], "int32") + places], -1)
                values = ops.concatenate([values, numbers[0]], -1)
            return dense(BACKEND.count(ids, values, width, summing, False))

        kernel = _cast(ops.convert_to_tensor(dense.kernel), summing)
        rows, number_rows = BACKEND.take_rows(kernel, ids, places)
        x = ops.sum(rounded(rows) * values[..., None], -2)
        if numbers:
            x = x + ops.matmul(numbers[0], rounded(number_rows))
        return self._finished(_cast(x, dense.compute_dtype))

    def _finished(self, x: Tensor) -> Tensor:
        """What follows the product in a call of the `Dense`."""
        dense = self.dense
        if dense.bias is not None:
            x = x + _cast(ops.convert_to_tensor(dense.bias), dense.compute_dtype)
        if dense.activation is not None:
            x = dense.activation(x)
        if dense.activity_regularizer is not None:
            loss = dense.activity_regularizer(x)
            dense.add_loss(ops.divide_no_nan(loss, ops.cast(ops.shape(x)[0], loss.dtype)))
        return x

    def get_config(self) -> Config:
        dense = keras.saving.serialize_keras_object(self.dense)
        spans = [list(span) for span in self.spans]
        return {**super().get_config(), "dense": dense, "spans": spans, "steps": list(self.steps)}

    @classmethod
    def from_config(cls, config: Config) -> Self:
        return cls(**{**config, "dense": keras.saving.deserialize_keras_object(config["dense"])})


def _cast(x: Tensor, dtype: str) -> Tensor:
    return x if keras.backend.standardize_dtype(x.dtype) == dtype else ops.cast(x, dtype)


def _is_nearly_full(slots: object, width: int, units: int) -> bool:
    """Whether lists are so long that the matrix costs less. An export leaves `slots` open."""
    is_long = isinstance(slots, int) and slots > _GATHER_COST // 2
    return is_long and slots * units * _GATHER_COST > width * (units + _WRITE_COST)  # type: ignore[operator]
