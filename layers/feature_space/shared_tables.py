"""Gives the features that name one table the same layer to make their ids."""

import copy
from collections.abc import Mapping

import keras

from kprep.layers.core.encoding import EncodingLayer
from kprep.layers.core.stored import ORIGIN_KEY
from kprep.layers.feature_space.chain import FeatureChain, has_to_learn, layers_of
from kprep.layers.feature_space.features import Cross, Feature

# What a feature may hold from its time in another space, and will learn anew.
_LEARNED = ("vocabulary", "vocabulary_size", "bin_boundaries", ORIGIN_KEY)


def table_of(name: str, described: Feature | Cross) -> str:
    """The name of its table, or its own if it names none."""
    return (described.embedding and described.embedding.table) or name


def with_shared_layers(features: Mapping[str, Feature], owner: str) -> dict[str, Feature]:
    """The features, each with the last layer of the first that names its table."""
    shared = dict(features)
    firsts: dict[str, str] = {}
    for name, feature in features.items():
        if feature.embedding is None:
            continue
        first = firsts.setdefault(table_of(name, feature), name)
        *earlier, own = layers_of(feature.preprocessor)
        layer = layers_of(features[first].preprocessor)[-1]
        if own is not layer:
            check_alike(layer, own, f"{owner} cannot give {first!r} and {name!r} one table")
            shared[name] = copy.copy(feature)
            shared[name].preprocessor = FeatureChain([*earlier, layer]) if earlier else layer
    return shared


def check_alike(first: keras.Layer, other: keras.Layer, refusal: str) -> None:
    """Raises unless two layers would give a value the same id."""
    if first is other:
        return
    if type(first) is not type(other) or not isinstance(first, EncodingLayer):
        raise ValueError(
            f"{refusal}, as their ids come from {type(first).__name__} and "
            f"{type(other).__name__}. Use kprep's features of one kind."
        )
    ours, theirs = first.get_config(), other.get_config()
    ignored = {
        "name",
        "dtype",
        "trainable",
        *(_LEARNED if has_to_learn(first) and has_to_learn(other) else ()),
    }
    if differing := [key for key in ours if key not in ignored and ours[key] != theirs.get(key)]:
        raise ValueError(f"{refusal}, as they differ in {differing}. Give them the same arguments.")
