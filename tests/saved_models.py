"""Two models that have every layer between them, and the raw rows to try them on.

    python tests/saved_models.py save FOLDER   writes them, and their predictions beside them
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
LABELLED_ROWS = {
    **ROWS,
    "price": ["1,200.50", " 12 ", "80", None, "3.5"],
    "sent": ["31.12.2024", "02.01.2025", "03.01.2025", None, "14.02.2026"],
    "genres": ["Comedy|Drama", "DRAMA", "", None, "War"],
    "kept": ["yes", "no", "no", "yes", "no"],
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


def build_trained():
    """It has what format 2 added: encodings, a label, tables, and two optimizers' state."""
    keras.utils.set_random_seed(0)
    make = kprep.FeatureSpace
    genres = make.string_categorical(output_mode="multi_hot")
    features = {
        "price": make.float_piecewise(2).after(kprep.NumberParsing()),
        "stamp": make.float_robust(),
        "note": make.string_ngrams(16),
        "town count": make.count_encoded().reading("town"),
        "pair": make.target_encoded(num_folds=2).reading("town", "size"),
        "sent": make.datetime_cyclic().after(kprep.DateParsing()),
        "genres": genres.after(kprep.StringCleaning(), kprep.StringSplitting("|")),
        "town": make.embedding(make.string_categorical(), 2, table="names"),
        "tags": make.embedding(make.string_categorical(output_mode="count"), table="names"),
        "user": make.embedding(make.integer_hashed(5), 2, hashes=2),
    }
    space = make(features)
    space.adapt(LABELLED_ROWS, label="kept", verbose=0)
    inputs = space.get_inputs()
    bag = kprep.EmbeddingBag(4, 2, "sqrtn")(kprep.Hashing(4)(inputs["tags"]))
    inputs = {**inputs, "day": keras.Input((1,), dtype="string", name="day")}
    days = kprep.DateDifference(since="2024-06-01")(inputs["day"])
    scaled = kprep.Normalization(mean=0, variance=1e4, missing="mean")(days)
    parts = [space.get_encoded_features(), bag, scaled]
    model = kprep.Model(inputs, keras.layers.Dense(1)(keras.layers.Concatenate()(parts)))
    model.compile("adam", "mse", embedding_optimizer=keras.optimizers.Adagrad(0.1))
    model.fit(LABELLED_ROWS, "kept", verbose=0)
    return model


def predictions_beside(path):
    return pathlib.Path(path).with_suffix(".json")


def save(model, path):
    model.save(path)
    model.save_weights(pathlib.Path(path).with_suffix(".weights.h5"))
    predictions = model.predict(LABELLED_ROWS, verbose=0).tolist()
    predictions_beside(path).write_text(json.dumps(predictions) + "\n")


def check(model, path):
    want = json.loads(predictions_beside(path).read_text())
    np.testing.assert_allclose(model.predict(LABELLED_ROWS, verbose=0), want, atol=1e-5)


if __name__ == "__main__":
    command, *paths = sys.argv[1:]
    for path in paths:
        if command == "save":
            save(build(), pathlib.Path(path, "model.keras"))
            save(build_trained(), pathlib.Path(path, "trained.keras"))
        else:
            check(keras.saving.load_model(path), path)
            print("agrees")
