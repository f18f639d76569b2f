"""Missing values at scikit-learn's encoders, with scikit-learn as the oracle."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import skl2onnx
import tensorflow as tf
from skl2onnx.common.data_types import FloatTensorType, StringTensorType
from sklearn import preprocessing as sk

import kprep.onnx

from helpers import arr, in_graph, lists

pytestmark = pytest.mark.once
NAN = np.nan


def one_hot(**options):
    return sk.OneHotEncoder(sparse_output=False, **{"handle_unknown": "ignore", **options})


def fitted(encoder, rows, kind=StringTensorType):
    x = np.array(rows, object if kind is StringTensorType else "float32")
    encoder.fit(x, np.arange(len(x)) + 0.5)
    types = [("x", kind([None, x.shape[1]]))]
    return x, kprep.onnx.load(skl2onnx.to_onnx(encoder, initial_types=types))


@pytest.mark.parametrize(
    ("encoder", "gap"),
    [
        (one_hot(), NAN),
        (one_hot(), None),
        (one_hot(handle_unknown="error", drop="first"), NAN),
        (sk.OrdinalEncoder(encoded_missing_value=-1), NAN),
        (sk.OrdinalEncoder(), None),
        (sk.TargetEncoder(smooth=1.0), NAN),
    ],
    ids=str,
)
def test_a_missing_string_gets_its_category_everywhere(encoder, gap):
    x, layer = fitted(encoder, [["fig", "a"], [gap, "b"], ["yam", "a"], ["fig", gap]])
    want, frame = encoder.transform(x), pd.DataFrame(x, columns=["p", "q"])
    tensor = kprep.to_tf(x)
    for form in (x, {"x": frame}, {"x": pa.table(frame)}, tensor, tensor.numpy()):
        np.testing.assert_allclose(arr(layer(form)), want, rtol=1e-6)
    np.testing.assert_allclose(in_graph(layer, x), want, rtol=1e-6)
    np.testing.assert_allclose(arr(layer([[None, None]])), encoder.transform(x[[1]][:, [0, 0]]))


@pytest.mark.parametrize("known", ["", "fig"])
def test_an_empty_string_is_not_missing(known):
    encoder = one_hot()
    _, layer = fitted(encoder, [[known], ["yam"], [NAN]])
    x = np.array([[""], [NAN], ["yam"]] * 1000, object)
    for form in (x, x[:3], x[:1], pa.array(x[:, 0], from_pandas=True)):
        assert lists(layer(form)) == encoder.transform(x[: len(form)]).tolist()


def test_a_word_that_spells_nan_is_no_missing_category():
    _, layer = fitted(one_hot(), [["nan"], ["yam"]])
    assert lists(layer([[None], ["nan"]])) == [[0, 0], [1, 0]]


@pytest.mark.parametrize(
    ("encoder", "rows", "kind", "message"),
    [
        (one_hot(), [["fig"], [None], [NAN]], StringTensorType, "None from NaN"),
        (sk.OrdinalEncoder(), [["fig"], [NAN]], StringTensorType, "encoded_missing_value"),
        (sk.OrdinalEncoder(), [[2], [NAN]], FloatTensorType, "encoded_missing_value"),
        (sk.OrdinalEncoder(encoded_missing_value=-1), [[2], [NAN]], FloatTensorType, "float64"),
    ],
)
def test_a_missing_value_whose_result_the_graph_lost_is_refused(encoder, rows, kind, message):
    x, layer = fitted(encoder, rows, kind)
    assert lists(layer(x[:1])) == encoder.transform(x[:1]).tolist()
    with pytest.raises(ValueError, match=message):
        layer(x)
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        in_graph(layer, x)


def test_an_encoder_fitted_on_the_text_nan_still_takes_that_text():
    x, layer = fitted(sk.OrdinalEncoder(), [["fig"], ["nan"]])
    assert lists(layer(x)) == [[0], [1]]


def test_a_missing_number_gets_its_code_from_an_encoder_fitted_on_float64():
    x = np.array([[2], [NAN], [5]])
    encoder = sk.OrdinalEncoder(encoded_missing_value=-1).fit(x)
    model = skl2onnx.to_onnx(encoder, initial_types=[("x", FloatTensorType([None, 1]))])
    assert lists(kprep.onnx.load(model)(x)) == encoder.transform(x).tolist()
