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

from helpers import adapted, assert_same, in_graph, in_tf_data, lists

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
