"""The arguments of `fit`, `evaluate` and `predict`, beside a plain Keras model's."""

import keras
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset
import pytest

import kprep

from helpers import Batches

TABLE = pd.DataFrame(np.random.default_rng(0).random((100, 4), "float32"), columns=[*"abyw"])
X, Y, WEIGHTS = TABLE[["a", "b"]].to_numpy(), TABLE["y"].to_numpy(), TABLE["w"].to_numpy()


def model_of(kind, outputs=None):
    inputs = keras.Input((2,))
    total = keras.layers.Dense(1, kernel_initializer="ones")(kprep.Rescaling(2)(inputs))
    named = {name: keras.layers.Identity(name=name)(total) for name in outputs or ()}
    model = kind(inputs, named or total)
    model.compile(keras.optimizers.SGD(0.0), dict.fromkeys(named, "mse") or "mse")
    return model


def losses(model, *data, **options):
    history = model.fit(*data, shuffle=False, verbose=0, **options).history
    return history["loss"] + history["val_loss"]


def test_steps_with_no_batch_size_share_out_all_of_the_rows():
    def results(model):
        steps = {"steps_per_epoch": 2, "validation_steps": 1}
        return [
            *model.predict(X, steps=2, verbose=0).ravel(),
            model.evaluate(X, Y, steps=2, verbose=0),
            *losses(model, X, Y, validation_split=0.4, **steps),
            *losses(model, X, Y, validation_data=(X, Y), **steps),
        ]

    assert results(model_of(kprep.Model)) == pytest.approx(results(model_of(keras.Model)), 1e-5)


def test_a_validation_table_has_the_named_labels_and_weights():
    arrays = (X, Y, WEIGHTS)
    want = losses(model_of(keras.Model), X, Y, sample_weight=WEIGHTS, validation_data=arrays)
    model = model_of(kprep.Model)
    labelled = Batches([(X, Y, WEIGHTS)])
    for held_out in (TABLE, (TABLE,), [TABLE, "y", "w"], labelled):
        got = losses(model, TABLE, "y", sample_weight="w", validation_data=held_out)
        assert got == pytest.approx(want, 1e-5)


@pytest.mark.once
def test_a_validation_table_has_the_named_labels_of_each_output():
    want = sum(np.mean((2 * X.sum(1) - labels) ** 2) for labels in (Y, WEIGHTS))
    model = model_of(kprep.Model, "uv")
    for table in (TABLE, pa.dataset.dataset(pa.table(TABLE))):
        got = losses(model, table, {"u": "y", "v": "w"}, validation_data=table)
        assert got == pytest.approx([want, want], 1e-5)
    two_rows = [model.evaluate(TABLE[:2], y, verbose=0) for y in (["y", "w"], {"u": "y", "v": "w"})]
    assert two_rows[0] == two_rows[1]


@pytest.mark.once
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"y": np.append(Y[1:], np.nan)}, "y, got a missing value"),
        ({"sample_weight": np.append(Y[1:], np.nan)}, "sample_weight, got a missing value"),
        ({"class_weight": "balanced"}, "Pass a dict"),
        ({"validation_data": (X, Y, Y, Y)}, "validation_data of 4 parts"),
        ({"validation_data": X}, r"Pass \(x, y\)"),
        ({"x": Batches([(TABLE, Y)]), "y": "y"}, "batches that hold their own"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_mistakes_are_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        model_of(kprep.Model).fit(**{"x": X, "y": Y, "verbose": 0, **options})
