"""What a layer learned is not replaced by accident, and input of another kind is pointed out."""

import keras
import numpy as np
import pytest

import kprep
from kprep import FeatureSpace

from helpers import adapted, arr, assert_same


def test_feature_that_is_used_again_learns_apart():
    fruit = FeatureSpace.string_categorical(output_mode="int")
    first = FeatureSpace({"a": fruit, "b": fruit}, "dict")
    second = FeatureSpace({"a": fruit}, "dict")
    first.adapt({"a": ["fig"], "b": ["yam"]}, verbose=0)
    second.adapt({"a": ["nut"]}, verbose=0)
    third = FeatureSpace.from_data({"a": ["pea"]}, {"a": fruit}, verbose=0, output_mode="dict")
    layers = [*first.preprocessors.values(), second.preprocessors["a"], third.preprocessors["a"]]
    assert [x.get_vocabulary(False) for x in layers] == [["fig"], ["yam"], ["nut"], ["pea"]]
    assert first.preprocessors["a"] is fruit.preprocessor


def test_from_data_teaches_the_layer_that_it_was_given():
    fruit = FeatureSpace.string_categorical()
    FeatureSpace.from_data({"a": ["pea"]}, {"a": fruit}, verbose=0)
    assert fruit.preprocessor.get_vocabulary(False) == ["pea"]


@pytest.mark.parametrize("kind", [kprep.Sequential, keras.Sequential])
def test_adapting_again_warns_once_a_model_is_trained_or_loaded(kind, tmp_path):
    films = adapted(kprep.IntegerLookup(name="films"), [7, 7, 9])
    model = kind([keras.Input((), dtype="int32"), films, keras.layers.Embedding(4, 1)])
    model.compile("sgd", "mse")
    model.predict(np.int32([7]), verbose=0)
    films.adapt([9, 9, 7], verbose=0)
    model.fit(np.int32([7, 9]), np.float32([0, 1]), verbose=0)
    # A token that comes after the others moves none of them.
    films.adapt([9, 9, 9, 7, 7, 1], verbose=0)
    model.save(tmp_path / "m.keras")
    for layer in (films, keras.saving.load_model(tmp_path / "m.keras").get_layer("films")):
        with pytest.warns(UserWarning, match="'films'.* 2 of its 3 tokens"):
            layer.adapt([7, 7, 7, 9, 9, 1], verbose=0)


def test_dropout_still_trains_beside_a_layer_that_watches_for_training():
    x = keras.Input((1,), dtype="int32")
    hot = kprep.CategoryEncoding(2, "one_hot")(x)
    model = keras.Model(x, keras.layers.Dropout(0.5)(hot))
    ones = keras.ops.ones((64, 1), "int32")
    assert set(arr(model(ones, training=True))[:, 1]) == {0, 2}
    assert set(arr(model(ones))[:, 1]) == {1}


def test_adapting_a_trained_space_again_names_each_layer():
    space = FeatureSpace.from_data({"shop": ["a", "a", "b"], "size": [1, 2, 3]}, verbose=0)
    model = kprep.Sequential([space, keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    model.train_on_batch({"shop": ["a"], "size": [1]}, [1.0])
    with pytest.warns(UserWarning, match="trained model") as caught:
        space.adapt({"shop": ["b", "b", "a"], "size": [4, 5, 6]}, verbose=0)
    assert sorted(str(x.message).split("'")[1][:4] for x in caught) == ["shop", "size"]


def test_hashing_points_out_another_kind_of_value():
    space = FeatureSpace({"shop": "string_hashed", "user": "integer_hashed"})
    space({"shop": [None], "user": [None]})
    with pytest.warns(UserWarning, match="'shop', takes strings, but got numbers"):
        space({"shop": [41], "user": [41]})
    with pytest.warns(UserWarning, match="'user', takes integers, but got strings"):
        space({"shop": ["0041"], "user": ["0041"]})
    model = kprep.Sequential([keras.Input((1,), dtype="string", name="shop"), kprep.Hashing(8)])
    with pytest.warns(UserWarning, match="'shop', takes strings"):
        assert_same(model([41]), model(["41"]))
