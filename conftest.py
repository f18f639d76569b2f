"""Settings for the tests and for the examples in docstrings."""

import gc
import os
import random
from unittest import mock

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("MPLBACKEND", "Agg")
# Or Ray's workers give way to the other backends' tests, and wait for minutes.
os.environ.setdefault("RAY_worker_niceness", "0")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import torch  # Before TensorFlow, as the other order can crash.

# isort: split
import hypothesis
import jax  # A backend that is missing fails the run.
import keras
import numpy as np
import pytest
import tensorflow as tf

import kprep
from kprep.payback import Payback

# The tests compile much and compute little, and jax's older emitters compile in half the time.
# An XLA that no longer has them, such as TensorFlow's, aborts on the flag. Each reads it only once.
if jax.__version__.startswith("0.10."):
    flags = f"{os.getenv('XLA_FLAGS', '')} --xla_cpu_use_fusion_emitters=false"
    with mock.patch.dict(os.environ, XLA_FLAGS=flags):
        jax.devices()
# It wraps each op that a graph is built of.
tf.debugging.disable_traceback_filtering()

BACKEND = keras.backend.backend()
collect_ignore = ["tests/startup"]

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_collection_finish():
    # Or each full collection would walk every framework's modules.
    gc.freeze()


def pytest_collection_modifyitems(config, items):
    def applies(item):
        only = item.get_closest_marker("only")
        if only and BACKEND not in only.args:
            return False
        once = item.get_closest_marker("once")
        return not once or once.kwargs.get("on", "tensorflow") == BACKEND

    config.hook.pytest_deselected(items=[item for item in items if not applies(item)])
    items[:] = filter(applies, items)


@pytest.fixture(autouse=True)
def _seeded():
    """Keras's initializers and shuffles draw from these."""
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _names_for_examples(doctest_namespace):
    doctest_namespace.update(keras=keras, kprep=kprep, np=np, tf=tf)


@pytest.fixture(params=[False, True], ids=["at_first", "once_compiled"])
def has_compiled(request, monkeypatch):
    """Runs a test on both sides of the switch to compiled code that a long run makes."""
    monkeypatch.setattr(Payback, "is_due", lambda *_: request.param)
    return request.param
