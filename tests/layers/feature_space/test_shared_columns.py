"""Features that read other columns than that of their name, and those that chain layers."""

import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf

import kprep
from kprep import FeatureSpace as make

TABLE = {"age": [20, 30, 40, 90], "city": ["Oslo", "Rome", "Oslo", "Rome"], "shop": [1, 2, 2, 7]}


def plain(x):
    return keras.ops.convert_to_numpy(x)


def adapted(output_mode="concat"):
    halves = [kprep.Rescaling(0.5), kprep.Discretization(num_bins=2)]
    ranks = [kprep.StringLookup(), kprep.Normalization()]
    pair = make.feature(["string", "int64"], kprep.HashedCrossing(5), "one_hot")
    features = {
        "years": make.float().reading("age"),
        "half": make.feature("float64", halves, "one_hot").reading("age"),
        "rank": make.feature("string", ranks, "float").reading("city"),
        "pair": pair.reading("city", "shop"),
        "shop": make.float(),
    }
    space = make(features, output_mode, crosses=[make.cross(["half", "pair"], 3)])
    space.adapt(iter([{k: x[:1] for k, x in TABLE.items()}, {k: x[1:] for k, x in TABLE.items()}]))
    return space


def test_each_feature_reads_its_columns_and_later_layers_learn_from_earlier_ones():
    space = adapted("dict")
    got = {name: plain(x) for name, x in space(TABLE).items()}
    assert space.preprocessors["half"].layers[1].bin_boundaries == [17.5]
    assert got["years"].ravel().tolist() == TABLE["age"]
    assert got["half"].argmax(1).tolist() == [0, 0, 1, 1]
    assert got["rank"].ravel().tolist() == [1, -1, 1, -1]
    crossed = kprep.HashedCrossing(5)((TABLE["city"], TABLE["shop"]))
    assert got["pair"].argmax(1).tolist() == plain(crossed).tolist()


def test_inputs_are_by_column_and_reports_by_feature():
    space = adapted()
    dtypes = {name: x.dtype for name, x in space.get_inputs().items()}
    assert dtypes == {"age": "float64", "city": "string", "shop": "int64"}
    names = space.get_feature_names_out().tolist()
    assert names[:3] == ["half=[-inf, 17.5)", "half=[17.5, inf)", "pair#0"]
    assert len(names) == space(TABLE).shape[1] == space.get_encoded_features().shape[1]
    assert list(space.summary()) == ["years", "half", "rank", "pair", "shop", "half_X_pair"]
    assert space.summary()["half"]["distinct"] == 4
    assert space.check({**TABLE, "age": [None, None, 40, 90]})["half"]["new_missing"] == 0.5


def test_the_same_values_when_saved_pickled_in_tf_data_and_in_onnx(tmp_path):
    space = adapted()
    expected = plain(space(TABLE))
    space.save(tmp_path / "space.keras")
    for copy in (
        keras.saving.load_model(tmp_path / "space.keras"),
        pickle.loads(pickle.dumps(space)),
    ):
        np.testing.assert_array_equal(plain(copy(TABLE)), expected)
    (batch,) = tf.data.Dataset.from_tensors(TABLE).map(space)
    np.testing.assert_array_equal(batch, expected)
    # The export checks its graph against the space.
    kprep.onnx.export(space, tmp_path / "space.onnx", example=TABLE)


def test_states_of_chains_merge_after_travelling():
    space, whole = adapted(), adapted()
    space.adapt({"age": [1, 2], "city": ["a", "b"], "shop": [1, 1]})
    state = space.new_state()
    blank = pickle.dumps(state)
    for rows in slice(0, 1), slice(1, 4):
        part = pickle.loads(blank).update({k: x[rows] for k, x in TABLE.items()})
        state.merge(pickle.loads(pickle.dumps(part)))
    space.learn_from(state)
    np.testing.assert_array_equal(plain(space(TABLE)), plain(whole(TABLE)))


def test_a_failed_adapt_leaves_every_layer_of_a_chain_alone():
    space = adapted()
    expected = plain(space(TABLE))
    with pytest.raises(ValueError, match="'age'.*only missing"):
        space.adapt({"age": [None, None], "city": ["a", "b"], "shop": [1, 1]})
    np.testing.assert_array_equal(plain(space(TABLE)), expected)


def test_a_pipeline_keeps_what_it_was_taught_before():
    lookup = kprep.StringLookup()
    lookup.adapt(["Rome"])
    space = make({"city": make.feature("string", kprep.Pipeline([lookup]), "one_hot")})
    space.adapt(TABLE)
    assert lookup.get_vocabulary() == ["[UNK]", "Rome"]


def test_from_data_adds_features_under_new_names():
    space = make.from_data(TABLE, {"years": make.float().reading("age")}, output_mode="dict")
    assert list(space.summary()) == ["age", "city", "shop", "years"]


def test_features_that_do_not_fit_their_columns_are_refused():
    with pytest.raises(ValueError, match="column 'age' as float64 .* for 'word' as string"):
        make({"age": "float", "word": make.string_hashed(3).reading("age")})
    with pytest.raises(ValueError, match="2 columns for 'both'"):
        make({"both": make.float().reading("age", "shop")})
    with pytest.raises(ValueError, match="Name one or more"):
        make.float().reading(["age"])
    with pytest.raises(TypeError, match="cannot adapt Normalization"):
        make.feature("float32", [keras.layers.Normalization()], "float")
