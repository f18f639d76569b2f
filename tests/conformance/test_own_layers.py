"""What the protocol promises to the layers that users write."""

import numpy as np
import pytest
import tensorflow as tf

import kprep
from kprep.protocol import Adaptable, EncodingLayer, Reads, State

from catalogue import assert_agree
from helpers import adapted, in_graph, lists
from own_layers import Equals, Half, MinMax, Parity, Shares

pytestmark = pytest.mark.once


@pytest.fixture(params=["auto", "tensorflow"])
def engine(request, monkeypatch):
    monkeypatch.setattr(kprep.config, "engine", request.param)


def test_layers_give_what_their_rules_say(engine):
    numbers = [2.0, 10.0, 4.0, None]
    assert_agree(adapted(MinMax(), numbers)(numbers), [0, 1, 0.25, np.nan])
    assert lists(adapted(Half(), numbers)([*numbers, np.nan])) == [0, 1, 0, -1, -1]
    assert lists(adapted(Half(), [1, 4])([2, 3])) == [0, 1]
    assert lists(Parity("count")([[4, -3, None, 7], []])) == [[1, 2], [0, 0]]
    assert lists(Shares()(([1], [3]))) == [[0.25, 0.75]]
    assert lists(Equals("a")(["a", "b", None])) == [1, 0, -1]


def test_integers_reach_a_rule_as_int64(engine):
    class Doubled(Parity):
        num_ids = 1000

        def rule(self, ops, values):
            return values * 2

    assert lists(Doubled()(np.uint8([200]))) == [400]
    with pytest.raises(ValueError, match=f"Doubled .* got {2**63}, which is past int64"):
        Doubled()(np.uint64([2**63]))


def test_tensorflow_does_not_round_what_was_learned(monkeypatch):
    class OnIntegers(Half):
        reads = Reads("integers")

    monkeypatch.setattr(kprep.config, "engine", "tensorflow")
    with pytest.raises(tf.errors.InvalidArgumentError, match="int64.*double"):
        adapted(OnIntegers(), [1, 4])([2])


@pytest.mark.parametrize("second", [[1], [[1], [2]], [[1], [2, 3]]])
def test_several_inputs_do_not_broadcast(second):
    with pytest.raises(ValueError, match="Shares .* Give them one dense shape"):
        Shares()(([1, 2], second))


def test_several_inputs_do_not_broadcast_in_a_graph():
    with pytest.raises(tf.errors.InvalidArgumentError, match="number of rows"):
        in_graph(lambda *parts: Shares()(parts), [1, 2], [1])


class Everything(State):
    def __init__(self):
        self.batches = []

    def add(self, values):
        self.batches.append(values)


class Keeper(Adaptable, EncodingLayer):
    num_ids = 1

    def new_state(self):
        return Everything()

    def learn(self, state):
        (self.values,) = state.batches
        return {}


@pytest.mark.parametrize("in_a_space", [False, True])
@pytest.mark.parametrize(
    ("kind", "dtype", "given", "wanted"),
    [
        ("numbers", "float64", [1, None, 2], np.float64([1, 2])),
        ("integers", "int64", [3.0, np.nan], np.int64([3])),
        ("times", "string", ["1970-01-02", None], np.int64([86_400])),
        ("strings", "string", [b"a", None], np.array(["a"], object)),
    ],
)
def test_a_state_gets_what_its_layer_reads(kind, dtype, given, wanted, in_a_space):
    layer = Keeper()
    layer.reads = Reads(kind)
    if in_a_space:
        feature = kprep.FeatureSpace.feature(dtype, layer, "one_hot")
        kprep.FeatureSpace({"x": feature}).adapt({"x": given})
    else:
        layer.adapt(given)
    np.testing.assert_array_equal(layer.values, wanted, strict=True)


@pytest.mark.parametrize("data", [["a"], [None], []])
def test_an_adapt_that_fails_names_the_layer(data):
    with pytest.raises((TypeError, ValueError), match="MinMax 'it'"):
        MinMax(name="it").adapt(data)
