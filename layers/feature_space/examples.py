"""The spaces on which the conformance tests try `FeatureSpace`."""

import keras

from kprep.layers.core.base import Example


def plain_examples(make: type[keras.Layer]) -> list[Example]:
    """Those with no embeddings."""
    numbers = {"age": [30, 41, 30], "shop": [7, 9, 9]}
    kinds = {"age": make.float_normalized(), "shop": make.integer_categorical()}
    table = {"city": ["Oslo", None, "Rome"], "tags": [["a", "b"], [], ["b"]], "age": [3, 4, 9]}
    mixed = {
        "city": make.string_categorical(),
        "tags": make.string_hashed(4, "multi_hot"),
        "age": make.float_discretized(2),
    }
    apart = {"age": make.float(), "shop": make.integer_hashed(5, "int")}
    return [
        Example(make(kinds), numbers),
        Example(make(mixed, crosses=[("city", "age")], crossing_dim=5), table),
        Example(make(apart, "dict"), numbers),
        Example(make({"age": "float", "shop": "integer_hashed"}, sparse=True), numbers),
    ]
