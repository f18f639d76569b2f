"""Rows on TensorFlow, where a gather's gradient is `IndexedSlices`."""

import tensorflow as tf

from kprep.shims.backend import TfTensor
from kprep.shims.rows import RowAccess
from kprep.shims.tensorflow import in_xla


class TensorFlowRows(RowAccess):
    def from_start(self, ids: TfTensor, height: int) -> TfTensor:
        return tf.where(ids < 0, ids + height, ids)

    def take(self, table: TfTensor, ids: TfTensor) -> TfTensor:
        # From the variable itself. Once rows have been written to it, each plain read copies it.
        return tf.gather(table, ids)

    def summed_by_id(self, gradient: TfTensor, height: int) -> tuple[TfTensor | None, TfTensor]:
        if not isinstance(gradient, tf.IndexedSlices):
            return None, gradient
        ids = gradient.indices
        if not in_xla():
            distinct, places = tf.unique(ids)
        else:
            # XLA's `unique` is a slow loop. It drops what is written past a table's end.
            ordered = tf.sort(ids)
            places = tf.searchsorted(ordered, ids)
            is_first = ordered != tf.concat([ordered[:1] - 1, ordered[:-1]], 0)
            distinct = tf.where(is_first, ordered, tf.cast(height, ids.dtype))
        return distinct, tf.math.unsorted_segment_sum(gradient.values, places, tf.size(distinct))

    def put(self, table: TfTensor, ids: TfTensor, rows: TfTensor) -> None:
        table.scatter_update(tf.IndexedSlices(rows, ids))

    def is_one_of_many_replicas(self) -> bool:
        return bool(tf.distribute.get_strategy().num_replicas_in_sync > 1)


ACCESS = TensorFlowRows()
