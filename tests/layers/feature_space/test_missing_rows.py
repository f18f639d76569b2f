"""A row gives the same alone as among others, though a batch of missing values has no type."""

import keras
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import tensorflow as tf

import kprep
from kprep import FeatureSpace

from helpers import Batches, adapted, assert_same, in_graph, in_tf_data, lists

TAGS, NUMBERS = [["a"], None, ["b", "a"]], [[1.0], None, [2.0, 1.0]]
VECTORS = [[1.5, 2.5], None, [3.5, 6.5]]


def forms_of(rows):
    """The column "x" of these rows, with only the type that each container infers."""
    columns = {"x": rows}
    yield from (pd.DataFrame(columns), pl.DataFrame(columns), pa.table(columns))
    yield from ([{"x": row} for row in rows], {"x": pd.Series(rows)})
    yield pd.DataFrame({"x": [np.nan if row is None else row for row in rows]})


@pytest.mark.once
@pytest.mark.parametrize(
    ("make", "rows"),
    [
        (lambda: FeatureSpace.string_categorical(output_mode="multi_hot"), TAGS),
        (lambda: FeatureSpace.string_categorical(None, 0, "count"), TAGS),
        (lambda: FeatureSpace.string_hashed(4, "count"), TAGS),
        (lambda: FeatureSpace.integer_categorical(output_mode="count"), NUMBERS),
        (lambda: FeatureSpace.float_discretized(2, output_mode="count", missing="bin"), NUMBERS),
        (lambda: FeatureSpace.float_normalized(size=2), VECTORS),
    ],
    ids=["tags", "no_oov", "hashed", "integers", "bins", "vector"],
)
def test_a_missing_list_lights_nothing_alone_or_among_others(make, rows):
    space = adapted(FeatureSpace({"x": make()}), pd.DataFrame({"x": rows}))
    want = lists(space({"x": rows}))
    assert not any(want[1])
    assert any(want[0])
    assert lists(space({"x": None})) == want[1]
    for chosen in ([0, 1, 2], [1], [1, 1], [0, 1]):
        for form in forms_of([rows[at] for at in chosen]):
            assert lists(space(form)) == [want[at] for at in chosen]


@pytest.mark.once
def test_a_missing_list_crosses_into_nothing():
    tags = FeatureSpace.string_hashed(4, "count")
    space = FeatureSpace({"x": tags, "n": "integer_hashed"}, "dict", [("x", "n")])
    assert not any(lists(space([{"x": None, "n": 1}])["x_X_n"])[0])


@pytest.mark.once
def test_nan_is_dropped_from_lists_of_one_length_too():
    feature = FeatureSpace.integer_categorical(output_mode="count", vocabulary=[1])
    space = FeatureSpace({"x": feature})
    assert lists(space({"x": [[1.0, np.nan], [np.nan, 2.0]]})) == [[0, 1], [1, 0]]
    singles = {"x": np.array([1.0, np.nan]), "n": np.zeros(2)}
    space = FeatureSpace({"x": feature, "n": "float"})
    assert lists(space(singles)) == lists(in_tf_data(space, singles)) == [[0, 0, 1], [0, 0, 0]]


@pytest.mark.once
@pytest.mark.parametrize("size", [1, 2])
def test_from_data_keeps_a_vector_that_has_missing_rows(size):
    rows = [row and row[:size] for row in VECTORS]
    whole = pd.DataFrame({"x": rows})
    for data in (whole, iter([whole[:2], whole[1:2], whole[2:]])):
        space = FeatureSpace.from_data(data)
        want = [[-1] * size, [0] * size, [1] * size]
        assert lists(space(whole)) == lists(in_tf_data(space, kprep.to_tf(whole))) == want


@pytest.mark.once
def test_a_vector_of_another_length_is_still_refused():
    space = FeatureSpace.from_data({"x": VECTORS})
    for rows in ([[1.0, 2.0, 3.0], None], [[np.nan] * 3]):
        with pytest.raises(ValueError, match=r"got a list of 3|got shape \(1, 3\)"):
            space({"x": rows})
    with pytest.raises(tf.errors.InvalidArgumentError, match="column .'x.*list of.*1.*takes 2"):
        in_graph(lambda x: space({"x": x}), [[1.0, 2.0], [3.0]])


@pytest.mark.parametrize(
    ("make", "shape", "dtype", "rows"),
    [
        (lambda: kprep.StringLookup(output_mode="count"), (None,), "string", TAGS),
        (lambda: kprep.Normalization(missing="mean"), (2,), "float32", VECTORS),
    ],
    ids=["list", "vector"],
)
def test_a_model_predicts_a_missing_row_alone_as_among_others(make, shape, dtype, rows):
    layer = adapted(make(), pd.Series(rows))
    total = keras.layers.Dense(1, kernel_initializer="ones")
    model = kprep.Sequential([keras.Input(shape, dtype=dtype, name="x"), layer, total])
    assert_same(model.predict([{"x": row} for row in rows], verbose=0)[1], [0])
    assert_same(model.predict([{"x": None}], verbose=0), [[0]])
    streamed = kprep.to_dataset(pa.table({"x": rows}), 2)
    assert_same(model.predict(streamed, verbose=0), model.predict(rows, verbose=0))


def model_on_tags():
    space = FeatureSpace({"x": FeatureSpace.string_categorical(None, 1, "count", vocabulary=["a"])})
    return kprep.Model(space.get_inputs(), space.get_encoded_features())


@pytest.mark.once
def test_a_column_of_missing_lists_or_single_values_is_no_record():
    model, singles = model_on_tags(), pd.DataFrame({"x": ["a", "b", "a"]})
    for missing in ([None] * 3, np.array([None] * 3)):
        assert lists(model.predict({"x": missing}, verbose=0)) == [[0, 0]] * 3
    for form in (singles, dict(singles), kprep.to_dataset(singles, 3)):
        assert lists(model.predict(form, verbose=0)) == [[0, 1], [1, 0], [0, 1]]
    assert lists(model.predict({"x": ["a", "b", "a"]}, verbose=0)) == [[1, 2]]


@pytest.mark.once
def test_a_table_of_one_column_of_missing_lists_is_no_matrix():
    lookup = kprep.StringLookup(vocabulary=["a"], output_mode="count")
    model = kprep.Sequential([keras.Input((None,), dtype="string"), lookup])
    assert lists(model.predict(pd.DataFrame({"tags": [None]}), verbose=0)) == [[0, 0]]


@pytest.mark.parametrize("is_text", [False, True])
def test_an_empty_sequence_alone_gets_a_step_of_padding(is_text):
    if is_text:
        layer, shape, rows = kprep.TextVectorization(vocabulary=["a"]), (), ["", "a a"]
    else:
        layer = kprep.StringLookup(vocabulary=["a"], mask_token="")
        shape, rows = (None,), pa.array([[], ["a", "a"]])
    embedding = keras.layers.Embedding(3, 2)
    inputs = keras.Input(shape, dtype="string", name="x")
    model = kprep.Sequential([inputs, layer, embedding, keras.layers.GlobalMaxPooling1D()])
    want = embedding.get_weights()[0][[0, 2]]
    assert_same(model(rows[:1]), want[:1])
    assert_same(model.predict(kprep.to_dataset(pa.table({"x": rows}), 1), verbose=0), want)


@pytest.mark.once
@pytest.mark.parametrize(
    ("rows", "share"), [(TAGS, 0), (VECTORS, 1 / 3), (["a", None, "b"], 1 / 3)]
)
@pytest.mark.parametrize("order", [[0, 1, 2], [1, 0, 2]])
def test_the_missing_share_does_not_depend_on_the_batches(rows, share, order):
    records = [{"x": rows[at]} for at in order]
    for data in (records, ([record] for record in records)):
        assert FeatureSpace.from_data(data).summary()["x"]["missing"] == pytest.approx(share)


@pytest.mark.once
def test_normalization_takes_missing_vectors_from_the_start():
    layer = adapted(kprep.Normalization(), Batches([pd.Series([row]) for row in [None, *VECTORS]]))
    assert lists(layer.mean) == [[2.5, 4.5]]
    assert lists(kprep.Normalization(mean=[1, 2], variance=[1, 1])([[2, 2], []])) == [[1, 0], []]


@pytest.mark.once
@pytest.mark.parametrize(
    ("later", "message"),
    [({"x": [0.5, 1], "y": 1}, r"\['y'\], which its first batch"), ({"x": [0.5]}, "in overrides")],
)
def test_from_data_refuses_what_its_first_batch_rules_out(later, message):
    with pytest.raises(ValueError, match=message):
        FeatureSpace.from_data(iter([[{"x": [0.5, 1]}], [later]]))
