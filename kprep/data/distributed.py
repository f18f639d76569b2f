"""A `tf.distribute.DistributedDataset` as a stream of whole batches."""

from collections.abc import Iterator
from typing import TypeVar

import tensorflow as tf

from kprep.process import has_tf_cluster
from kprep.shims.backend import TfTensor

T = TypeVar("T")


class JoinedBatches:
    """Joins the replicas' parts of each batch, so that the host encodes them at once."""

    def __init__(self, dataset: tf.distribute.DistributedDataset) -> None:
        self._dataset = dataset

    @property
    def is_endless(self) -> bool:
        return self._dataset.cardinality == tf.data.INFINITE_CARDINALITY

    def __len__(self) -> int:
        count = self._dataset.cardinality
        if count is None or count < 0:
            raise TypeError("The dataset does not know its length.")
        return int(count)

    def __iter__(self) -> Iterator[object]:
        for element in self._dataset:
            yield tf.nest.map_structure(_joined, element)


def undistributed(data: T, owner: str) -> T | JoinedBatches:
    """Any other data is given back."""
    if not isinstance(data, tf.distribute.DistributedDataset):
        return data
    if has_tf_cluster():
        raise ValueError(
            f"{owner} got a dataset that is distributed over several workers, and can read only "
            "this one's share. Pass the tf.data.Dataset that it was made from."
        )
    return JoinedBatches(data)


def _joined(given: TfTensor | tf.distribute.DistributedValues) -> TfTensor:
    if not isinstance(given, tf.distribute.DistributedValues):
        return given
    parts = given.values
    with tf.device("CPU:0"):
        if isinstance(parts[0], tf.SparseTensor):
            return tf.sparse.concat(0, list(parts), expand_nonconcat_dims=True)
        # A replica that got no rows has made-up sizes on its other axes.
        return tf.concat([x for x in parts if x.shape[0] != 0] or parts[:1], 0)
