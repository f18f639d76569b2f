"""A column with no value and no type, as tf.data hands it to a graph: a vector of NaN."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from kprep.columns.features import FeatureSpec


def blanks_as_declared(batch: object, specs: Sequence[FeatureSpec], owner: str) -> object:
    """The batch, with such a column as the missing strings, lists or vectors that it stands for."""
    if tf.executing_eagerly() or not isinstance(batch, Mapping):
        return batch
    found = {
        spec.name: _missing_rows(batch[spec.name], spec, owner)
        for spec in specs
        if _can_only_be_blank(batch.get(spec.name), spec)
    }
    return {**batch, **found} if found else batch


def _can_only_be_blank(x: Any, spec: FeatureSpec) -> bool:
    if not (isinstance(x, tf.Tensor) and x.dtype == tf.float64 and x.shape.rank == 1):
        return False
    if spec.dtype == "string":
        return x.shape[0] is None and (spec.is_single or spec.shape == (None,))
    return x.shape[0] is None and not spec.is_single and None not in spec.shape


def _missing_rows(x: tf.Tensor, spec: FeatureSpec, owner: str) -> object:
    message = (
        f"{owner}, column {spec.name!r}, got one float64 a row, but takes {spec.dtype} of shape "
        f"{spec.shape}. Convert it first."
    )
    with tf.control_dependencies(
        [tf.debugging.Assert(tf.reduce_all(tf.math.is_nan(x)), [message])]
    ):
        rows = tf.identity(tf.size(x, tf.int64))
    if spec.dtype != "string":
        return tf.fill([rows, *spec.shape], np.float64("nan"))
    if spec.is_single:
        return tf.fill([rows], "")
    splits = tf.zeros([rows + 1], tf.int64)
    return tf.RaggedTensor.from_row_splits(tf.constant([], tf.string), splits, validate=False)
