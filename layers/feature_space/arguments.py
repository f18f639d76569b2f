"""The features and crosses of a `FeatureSpace`, from the forms in which it is given them."""

from typing import Any

import keras

from kprep.kernel.arguments import check_choice
from kprep.layers.feature_space.features import Cross, Feature

_PLAIN = (
    "float",
    "float_normalized",
    "float_rescaled",
    "integer_categorical",
    "string_categorical",
    "text",
    "datetime",
    "target_encoded",
)


def as_feature(space: keras.Layer, name: str, given: Any) -> Feature:
    if isinstance(given, dict):
        given = keras.saving.deserialize_keras_object(given)
    if isinstance(given, Feature):
        return given
    sizes = {
        **dict.fromkeys(_PLAIN, ()),
        "float_discretized": (space.num_discretization_bins,),
        "integer_hashed": (space.hashing_dim,),
        "string_hashed": (space.hashing_dim,),
    }
    check_choice(space.owner, f"features[{name!r}]", given, tuple(sizes))
    return getattr(space, given)(*sizes[given], name=name)


def as_cross(space: keras.Layer, given: Any) -> Cross:
    if isinstance(given, dict):
        given = keras.saving.deserialize_keras_object(given)
    cross = given if isinstance(given, Cross) else Cross(given, space.crossing_dim)
    having = [name for name, one in space.features.items() if one.output_mode != "float"]
    for name in cross.feature_names:
        if name not in having:
            raise ValueError(
                f"{space.owner} cannot cross {name!r}. Cross the features that give ids: {having}."
            )
    return cross
