"""One of everything that users can pickle, and what each must give when it is opened.

    python tests/saved_pickles.py FILE     writes them all

The file of each released format stays in tests/saved/, unchanged, for every later release to open.
"""

import pathlib
import pickle
import sys

import keras
import numpy as np

import kprep

import saved_models
from saved_models import LABELLED_ROWS, ROWS


def plain(result):
    return keras.tree.map_structure(lambda x: keras.ops.convert_to_numpy(x).tolist(), result)


def layers():
    def adapted(layer, column):
        layer.adapt(column, verbose=0)
        return layer, column

    space = kprep.FeatureSpace.from_data(ROWS, crosses=[("city", "town")], verbose=0)
    return [
        (kprep.CategoryEncoding(3, "count"), [[0, 2, 2], [1]]),
        (kprep.Hashing(7, mask_value="x", salt=3), ROWS["town"]),
        (kprep.HashedCrossing(11), (ROWS["city"], ROWS["user"])),
        adapted(kprep.StringLookup(output_mode="tf_idf"), ROWS["tags"]),
        adapted(kprep.IntegerLookup(num_oov_indices=2), ROWS["user"]),
        adapted(kprep.TextVectorization(ngrams=2), ROWS["note"]),
        adapted(kprep.Discretization(num_bins=3), ROWS["stamp"]),
        adapted(kprep.DateEncoding(2), ROWS["day"]),
        adapted(kprep.Normalization(missing="mean"), ROWS["stamp"]),
        (kprep.Rescaling(2, 1), ROWS["size"]),
        (kprep.Pipeline([kprep.Hashing(3), kprep.CategoryEncoding(3)]), ROWS["tags"]),
        (space, ROWS),
        (saved_models.build(), ROWS),
        (saved_models.build_trained(), LABELLED_ROWS),
    ]


def preprocess_functions():
    """Between them they hold each kind of step that runs on the host."""
    tags = keras.Input((None,), dtype="string", name="tags")
    size, user = (keras.Input((1,), dtype="int64", name=name) for name in ("size", "user"))
    ids = kprep.StringLookup(vocabulary=["p", "q"], mask_token="")(tags)
    pair = keras.layers.Flatten()(keras.layers.Concatenate()([size, user]))
    outputs = [keras.layers.Embedding(4, 2)(ids), kprep.Hashing(5, output_mode="count")(pair)]
    model = keras.Model({"tags": tags, "size": size, "user": user}, outputs)
    trained = saved_models.build_trained()
    plain_halves = [kprep.split(one) for one in (saved_models.build(), model, trained)]
    halves = [*plain_halves, kprep.split(saved_models.build(), compact=True)]
    return [(preprocess, LABELLED_ROWS) for preprocess, _ in halves]


def save(path):
    calls = [*layers(), *preprocess_functions()]
    space = next(one for one, _ in calls if isinstance(one, kprep.FeatureSpace))
    make = kprep.FeatureSpace
    kept = {
        "calls": [(function, x, plain(function(x))) for function, x in calls],
        "tokens": kprep.stats.TokenCounts("string", by_document=True).update(ROWS["tags"]),
        "moments": kprep.stats.Moments().update([1, 2, None]),
        "quantiles": kprep.stats.Quantiles().update(np.arange(8)),
        "ranked": kprep.stats.TokenCounts("integer").update([4, 4, 9]).ranked(),
        "report": space.check(ROWS, verbose=0),
        "features": {"a": make.integer_hashed(3), "b": make.float_discretized(None, [1.5])},
        "cross": make.cross(("a", "b"), 5),
        "limits": kprep.limits,
    }
    pathlib.Path(path).write_bytes(pickle.dumps(kept))


if __name__ == "__main__":
    save(sys.argv[1])
