"""Keras meets some layers twice as it loads a model, and an error must outlast the second time."""

import h5py
import keras
import pytest

import kprep

from helpers import adapted

# Keras warns of its own second path to a shared layer.
pytestmark = [pytest.mark.once, pytest.mark.filterwarnings("ignore:Skipping nested container")]


def sharing(layer, dtype):
    inner, outer = (keras.Input((1,), dtype=dtype) for _ in range(2))
    nested = keras.Model(inner, layer(inner))
    return keras.Model(outer, [layer(outer), nested(outer)])


def subclassed(layer, dtype):
    class Holder(keras.Model):
        def __init__(self):
            super().__init__()
            self.first = layer
            self.built = True

    return Holder()


@pytest.mark.parametrize("model_of", [sharing, subclassed])
def test_damaged_weights_are_refused_and_whole_ones_then_load(model_of, tmp_path):
    saved = model_of(adapted(kprep.IntegerLookup(), [5, 6]), "int32")
    whole, damaged = tmp_path / "whole.weights.h5", tmp_path / "damaged.weights.h5"
    saved.save_weights(whole)
    saved.save_weights(damaged)
    with h5py.File(damaged, "r+") as file:
        file[file.visit(lambda name: name if name.endswith("integers") else None)][...] = 0
    layer = kprep.IntegerLookup()
    model = model_of(layer, "int32")
    with pytest.raises(ValueError, match="checksum"):
        model.load_weights(damaged)
    model.load_weights(whole)
    assert layer.get_vocabulary() == [-1, 6, 5]


def test_a_vocabulary_that_keras_lost_is_refused(tmp_path):
    layer = adapted(keras.layers.StringLookup(), ["a\nb", "c"])
    words = keras.Input((1,), dtype="string")
    keras.Model(words, keras.layers.Pipeline([layer])(words)).save(tmp_path / "model.keras")
    with pytest.raises(ValueError, match="line break"):
        kprep.load_model(tmp_path / "model.keras")
