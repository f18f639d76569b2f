"""The types of a column's arrays. `arrays.pyi` has them in full, as no import here may load
TensorFlow."""

from typing import ForwardRef, Union

import numpy as np

GraphArray = ForwardRef("tf.Tensor")
Array = Union[np.ndarray, GraphArray]  # noqa: UP007
