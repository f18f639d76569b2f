"""A model with every layer, and the raw rows to try it on.

    python tests/saved_models.py save FILE     writes it, and its predictions beside it
    python tests/saved_models.py check FILE... opens each file, and compares its predictions

Files of each released format stay in tests/saved/, unchanged, for every later release to open.
"""

import json
import pathlib
import sys

import keras
import numpy as np

import kprep

ROWS = {
    "city": ["a\nb", "é", None, "é", b"\xff"],
    "town": ["x", "y", "y", "z", "y"],
    "user": [5, 2**32 + 5, 2**63 - 1, None, 5],
    "stamp": [1.7e9, 1.7e9 + 10, 1.7e9 + 20, None, 1.7e9 + 40],
    "tags": [["p", "q"], [], ["q", None], ["r"], ["q"]],
    "day": ["2024-01-01", "2024-06-05T13:00", None, "2025-02-02", "2025-12-31"],
    "note": ["Good day", "a good, GOOD day", "", None, "day"],
    "size": [0, 1, 2, 1, 0],
}


def build():
    keras.utils.set_random_seed(0)
    make = kprep.FeatureSpace
    features = {
        "town": make.string_categorical(num_oov_indices=2),
        "city": "string_categorical",
        "user": "integer_categorical",
        "stamp": "float_normalized",
        "tags": make.string_hashed(5, "count"),
        "day": make.datetime(2),
        "note": make.text(output_mode="tf_idf", ngrams=2),
        "size": make.float_discretized(3, missing="bin"),
    }
    space = make(features, crosses=[("city", "user", "tags")], crossing_dim=7)
    space.adapt(ROWS)
    inputs = space.get_inputs()
    steps = [
        kprep.Hashing(4, mask_value=0, salt=7),
        kprep.CategoryEncoding(4),
        kprep.Rescaling(3, 1),
    ]
    joined = keras.layers.Concatenate()(
        [space.get_encoded_features(), kprep.Pipeline(steps)(inputs["user"])]
    )
    return kprep.Model(inputs, keras.layers.Dense(2)(joined))


def predictions_beside(path):
    return pathlib.Path(path).with_suffix(".json")


def save(path):
    model = build()
    model.save(path)
    model.save_weights(pathlib.Path(path).with_suffix(".weights.h5"))
    predictions_beside(path).write_text(json.dumps(model.predict(ROWS, verbose=0).tolist()) + "\n")


def check(model, path):
    want = json.loads(predictions_beside(path).read_text())
    np.testing.assert_allclose(model.predict(ROWS, verbose=0), want, atol=1e-5)


if __name__ == "__main__":
    command, *paths = sys.argv[1:]
    for path in paths:
        if command == "save":
            save(path)
        else:
            check(keras.saving.load_model(path), path)
            print("agrees")
