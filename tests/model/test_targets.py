import keras
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset
import pytest
import tensorflow as tf

import kprep
from kprep import FeatureSpace

TABLE = pd.DataFrame(np.random.default_rng(0).random((40, 2)), columns=["size", "sold"])


def compiled(*layers, loss="mse", kind=kprep.Sequential):
    model = kind([*layers])
    model.compile(keras.optimizers.SGD(0.0), loss)
    return model


def on_columns(*names, **options):
    return compiled(FeatureSpace(dict.fromkeys(names, "float")), keras.layers.Dense(1), **options)


@pytest.mark.once
def test_a_label_among_the_features_is_pointed_out():
    named, matrix = on_columns("size", "sold"), compiled(kprep.Rescaling(1), keras.layers.Dense(1))
    for model, x, y in (
        (named, TABLE, "sold"),
        (named, pa.dataset.dataset(pa.table(TABLE)), "sold"),
        (named, TABLE[:3], TABLE["sold"][:3]),
        (named, TABLE, TABLE["sold"].to_numpy()),
        (matrix, TABLE, TABLE["sold"]),
    ):
        with pytest.warns(UserWarning, match="'sold' as a feature"):
            model.fit(x, y, verbose=0)
    # Neither a label made from a feature, nor a weight that is one, is a mistake.
    named.fit(TABLE, TABLE["sold"].shift(1, fill_value=0), sample_weight="size", verbose=0)


@pytest.mark.once
def test_a_loss_with_no_labels_says_so():
    model, batches = on_columns("size"), tf.data.Dataset.from_tensor_slices(dict(TABLE)).batch(8)
    for call in (
        lambda: model.fit(TABLE),
        lambda: model.fit(TABLE, validation_split=0.5),
        lambda: model.fit(batches),
        lambda: model.fit(batches.map(lambda x: (x, x["sold"])), validation_data=TABLE),
        lambda: model.evaluate(iter([TABLE])),
        lambda: model.train_on_batch(TABLE),
        lambda: model.test_on_batch(TABLE),
    ):
        with pytest.raises(ValueError, match="got no labels"):
            call()


def test_a_model_with_its_own_loss_needs_no_labels():
    class Own(kprep.Sequential):
        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
            return keras.ops.mean(y_pred * 0) + 3

    assert on_columns("size", kind=Own).fit(TABLE, verbose=0).history["loss"] == [3]


@pytest.mark.parametrize(
    ("classes", "loss"), [(3, "sparse_categorical_crossentropy"), (1, "binary_crossentropy")]
)
def test_class_weight_weighs_the_label_of_each_step(classes, loss):
    dense = keras.layers.Dense(classes, "softmax" if classes > 1 else "sigmoid", False, "zeros")
    model = compiled(keras.Input((4, 1)), kprep.Rescaling(1), dense, loss=loss)
    labels = np.array([[0, 1, 1, 1], [0, 0, 0, 0]])
    got = model.fit(np.ones((2, 4, 1)), labels, class_weight={1: 9}, verbose=0).history["loss"]
    assert got == pytest.approx([np.log(max(classes, 2)) * (5 + 3 * 9) / 8], 1e-5)


@pytest.mark.once
def test_class_weight_on_several_labels_a_row_is_pointed_out():
    model = compiled(kprep.Rescaling(1), keras.layers.Dense(2))
    with pytest.warns(UserWarning, match="not one-hot"):
        model.train_on_batch([[1.0]], [[1, 1]], class_weight={1: 2})
    model.train_on_batch([[1.0]], [[0.1, 0.9]], class_weight={1: 2})
