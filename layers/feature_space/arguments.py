"""The features and crosses of a `FeatureSpace`, from the forms in which it is given them."""

import copy
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import keras

from kprep.kernel.arguments import check_choice
from kprep.layers.feature_space.chain import has_to_learn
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
    "count_encoded",
    "float_piecewise",
    "float_robust",
    "string_ngrams",
    "datetime_cyclic",
)
# The features that a space holds already.
_taken: weakref.WeakSet[Feature] = weakref.WeakSet()


def added_features(given: Mapping[str, Feature | str]) -> list[str]:
    """The overrides that read other columns than their name says, and so replace none."""
    return [key for key, x in given.items() if key not in (getattr(x, "columns", None) or [key])]


def as_feature(space: keras.Layer, name: str, given: Any) -> Feature:
    if isinstance(given, Feature):
        return _own(given)
    if isinstance(given, dict):
        # What a saved model shared stays shared.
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


def _own(feature: Feature) -> Feature:
    """A feature that is used again gets a layer of its own, or one adapt would undo another."""
    if feature in _taken and has_to_learn(feature.preprocessor):
        layer, feature = feature.preprocessor, copy.copy(feature)
        feature.preprocessor = type(layer).from_config(layer.get_config())
    _taken.add(feature)
    return feature


def release(features: Iterable[Feature]) -> None:
    """Lets the next space have these features as they are."""
    _taken.difference_update(features)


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
