"""Files pass between backends, processes and releases."""

import pickle

import keras
import numpy as np
import pytest

import kprep
from kprep.layers.core import stored

import saved_models
import saved_pickles
from helpers import BACKEND, BACKENDS, ROOT, run_python

KEPT = sorted(ROOT.glob("tests/saved/format_*/model.keras"))


def test_each_format_has_a_kept_file():
    versions = range(1, stored.FORMAT_VERSION + 1)
    assert [path.parent.name for path in KEPT] == [f"format_{version}" for version in versions]


@pytest.mark.parametrize("path", KEPT, ids=lambda path: path.parent.name)
def test_kept_files_open_whole(path):
    for load in (keras.saving.load_model, kprep.load_model):
        model = load(path)
        saved_models.check(model, path)
    space = next(layer for layer in model.layers if isinstance(layer, kprep.FeatureSpace))
    assert space.summary()["city"]["missing"] == 0.2
    space.preprocessors["city"].set_vocabulary(["1", "2", "3"])
    model.set_weights([np.zeros_like(weight) for weight in model.get_weights()])
    model.load_weights(path.with_suffix(".weights.h5"))
    saved_models.check(model, path)


@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("tests/saved/*/trained.keras")), ids=lambda path: path.parent.name
)
def test_kept_trained_files_open_whole(path):
    model = keras.saving.load_model(path)
    saved_models.check(model, path)
    space = next(layer for layer in model.layers if isinstance(layer, kprep.FeatureSpace))
    assert list(space.classes) == ["no", "yes"]
    assert int(model.embedding_optimizer.iterations.numpy()) == 1
    model.set_weights([np.zeros_like(weight) for weight in model.get_weights()])
    model.load_weights(path.with_suffix(".weights.h5"))
    saved_models.check(model, path)


@pytest.mark.parametrize("other", [name for name in BACKENDS if name != BACKEND])
def test_a_model_saved_here_predicts_raw_rows_on_another_backend(other, tmp_path):
    saved_models.save(saved_models.build(), tmp_path / "model.keras")
    printed = run_python(saved_models.__file__, "check", tmp_path / "model.keras", backend=other)
    assert printed.split() == ["agrees"]


@pytest.mark.parametrize("path", KEPT, ids=lambda path: path.parent.name)
def test_kept_pickles_open_whole(path):
    kept = pickle.loads(path.with_name("objects.pickle").read_bytes())
    for function, x, expected in kept["calls"]:
        results = map(keras.tree.flatten, (saved_pickles.plain(function(x)), expected))
        np.testing.assert_allclose(*results, rtol=1e-5, atol=1e-6, err_msg=repr(function))
    assert kept["tokens"].update([["new"]]).seen > kept["tokens"].documents - 1 > 0
    assert kept["moments"].merge(kprep.stats.Moments().update([6])).mean == 3
    assert kept["quantiles"].update(np.arange(8)).boundaries(2) == [np.median(np.arange(8))]
    assert list(kept["ranked"].counts) == [2, 1]
    assert kept["report"]["city"]["missing"] == 0.2
    assert "city" in str(kept["report"])
    space = kprep.FeatureSpace(kept["features"], crosses=[kept["cross"]])
    assert tuple(space({"a": [1], "b": [2.0]}).shape) == (1, 3 + 2 + 5)
    assert kept["limits"] == kprep.limits
