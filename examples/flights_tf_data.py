"""Predicts late arrivals with hashed features and crosses in a tf.data pipeline."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf
from flight_data import is_late, load_flights
from sklearn.metrics import roc_auc_score

import kprep

FEATURES = [("carrier",), ("origin",), ("dest",), ("tailnum",), ("hour",)]
CROSSES = [("origin", "dest"), ("carrier", "origin", "dest"), ("carrier", "origin", "hour")]
BINS = 4096


def pipeline(columns: dict[str, Any], labels: np.ndarray, slots: list[tuple[str, ...]]) -> Any:
    """Batches of ids, each feature or cross in a range of its own."""
    hashing, crossing = kprep.Hashing(BINS), kprep.HashedCrossing(BINS)

    def to_ids(batch: dict[str, tf.Tensor], label: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        ids = [
            crossing([batch[name] for name in slot]) if slot[1:] else hashing(batch[slot[0]])
            for slot in slots
        ]
        return tf.cast(tf.stack(ids, axis=1) + np.arange(len(slots)) * BINS, tf.int32), label

    return tf.data.Dataset.from_tensor_slices((columns, labels)).batch(1024).map(to_ids).cache()


def test_auc(train: Any, test: Any, slots: list[tuple[str, ...]]) -> float:
    model = keras.Sequential([keras.Input((len(slots),), dtype="int32")])
    model.add(kprep.CategoryEncoding(len(slots) * BINS, "multi_hot", sparse=True))
    model.add(keras.layers.Dense(1, "sigmoid", kernel_initializer="zeros"))
    model.compile(keras.optimizers.Adagrad(1.0), "binary_crossentropy")
    model.fit(pipeline(*train, slots), epochs=4, shuffle=False, verbose=0)
    return float(roc_auc_score(test[1], model.predict(pipeline(*test, slots), verbose=0)))


def main() -> None:
    flights = load_flights().sample(frac=1, random_state=0)
    cut = len(flights) * 4 // 5
    train, test = (
        (kprep.to_tf({name: part[name] for (name,) in FEATURES}), is_late(part).to_numpy("float32"))
        for part in (flights[:cut], flights[cut:])
    )
    print(f"{keras.backend.backend()}: {cut:,} flights to train, {len(flights) - cut:,} to test")
    print(f"Test AUC without crosses: {test_auc(train, test, FEATURES):.4f}")
    print(f"Test AUC with crosses:    {test_auc(train, test, FEATURES + CROSSES):.4f}")


if __name__ == "__main__":
    main()
