"""The imported layer: scikit-learn's pipelines, and each place where it runs."""

import multiprocessing
import pickle

import jax
import keras
import numpy as np
import onnx
import onnxruntime
import polars as pl
import pyarrow as pa
import pytest
import skl2onnx
import tensorflow as tf
import torch
from sklearn import preprocessing as sk
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline

import kprep.onnx
from examples.flight_data import load_flights
from kprep.columns import Column

from helpers import BACKEND, DENSE_TYPE, ID_DTYPE, arr, assert_same, dtype_of, lists, native

BIG = 2**40 + 5
MODEL = onnx.parser.parse_model(
    f"""<opset_import: ["": 21, "ai.onnx.ml": 4]>
    graph (string[N, 1] city, int64[N, 1] user) => (float[N, 3] features, int64[N, 1] id) {{
        hot = ai.onnx.ml.OneHotEncoder<cats_strings = ["Oslo", "Köln"]>(city)
        flat = Flatten(hot)
        id = ai.onnx.ml.LabelEncoder<keys_int64s = [5, {BIG}], values_int64s = [1, 2]>(user)
        number = Cast<to = 1>(id)
        features = Concat<axis = 1>(flat, number)
    }}"""
)
ROWS = {"city": ["Köln", "Rome", None], "user": [BIG, 5, 6]}
FEATURES = [[0, 1, 2], [0, 0, 1], [0, 0, -1]]


def parsed(text):
    return kprep.onnx.load(onnx.parser.parse_model(f'<opset_import: ["": 21]> graph {text}'))


@pytest.fixture(scope="module")
def layer():
    return kprep.onnx.load(MODEL, name="imported")


@pytest.fixture(scope="module")
def flights():
    table = load_flights().iloc[::100].reset_index(drop=True)
    floats = ["dep_delay", "air_time", "distance"]
    table[floats] = table[floats].astype("float32")
    table["miles"] = table["distance"].astype("float64")
    table["note"] = table["carrier"] + " Über " + table["origin"] + "-to-" + table["dest"]
    table["note"] += ", " + table["tailnum"].str[:3]
    for name in ("carrier", "origin", "dest", "tailnum", "note"):
        table[name] = table[name].fillna("").astype(object)
    return table


def imputed(step):
    return make_pipeline(SimpleImputer(strategy="median"), step)


DELAYS = ["dep_delay", "air_time"]
UNKNOWN = {"handle_unknown": "use_encoded_value", "unknown_value": -1}
PIPELINES = {
    "encoders": [
        (sk.OneHotEncoder(handle_unknown="ignore"), ["carrier", "dest"]),
        (sk.OneHotEncoder(handle_unknown="ignore"), ["month"]),
        (sk.OneHotEncoder(drop="first"), ["origin"]),
        (sk.OrdinalEncoder(**UNKNOWN), ["flight"]),
        (
            make_pipeline(
                SimpleImputer(missing_values="", strategy="most_frequent"),
                sk.OrdinalEncoder(**UNKNOWN),
            ),
            ["tailnum"],
        ),
    ],
    "scalers": [
        (sk.StandardScaler(), DELAYS),
        (imputed(sk.MinMaxScaler(clip=True)), DELAYS),
        (imputed(sk.RobustScaler()), DELAYS),
        (imputed(sk.Normalizer()), DELAYS),
        (imputed(sk.Binarizer(threshold=15)), DELAYS),
        (imputed(sk.PolynomialFeatures()), DELAYS),
        (sk.PowerTransformer(), ["distance"]),
    ],
    "quantiles": [(sk.QuantileTransformer(n_quantiles=3), ["distance"])],
    "float64": [(make_pipeline(sk.StandardScaler(), sk.Normalizer()), ["miles"])],
    "discretizers": [
        (sk.KBinsDiscretizer(5, encode="onehot-dense", strategy="uniform"), ["distance"]),
        (imputed(sk.KBinsDiscretizer(4, encode="ordinal", strategy="uniform")), DELAYS),
    ],
    "text": [
        (TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True, min_df=3), "note"),
        (CountVectorizer(analyzer="char", binary=True), "note"),
    ],
}


@pytest.mark.once
@pytest.mark.filterwarnings("ignore:The conversion of CountVectorizer may not work")
@pytest.mark.parametrize("name", PIPELINES)
def test_flights_pipeline_agrees_with_onnxruntime(name, flights):
    steps = PIPELINES[name]
    table = flights[sorted({str(column) for _, used in steps for column in np.ravel(used)})]
    fitted = make_column_transformer(*steps, sparse_threshold=0).fit(table[:1200])
    # onnxruntime needs the default, en_US, to be installed.
    options = {kind: {"locale": "C.UTF-8"} for kind in (TfidfVectorizer, CountVectorizer)}
    model = skl2onnx.to_onnx(fitted, table, options=options)
    feeds = {column: table[[column]].to_numpy() for column in table}
    (want,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)

    layer = kprep.onnx.load(model)
    batches = tf.data.Dataset.from_tensor_slices(feeds).batch(2048).map(layer)
    assert batches.element_spec.shape == [None, want.shape[1]]
    for got in (arr(layer(table)), np.concatenate(list(batches))):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        np.testing.assert_allclose(
            got, want, rtol=1e-5, atol=1e-5 if name in ("scalers", "quantiles") else 0
        )
    # skl2onnx reshapes quantiles to (rows, 1), where ONNX reads 0 rows as "keep this size".
    if name != "quantiles":
        assert layer(table[:0]).shape == (0, want.shape[1])


@pytest.mark.once
def test_text_takes_an_empty_batch_in_a_graph():
    texts = np.array([["Über alles"], ["to be"]], object)
    fitted = TfidfVectorizer(ngram_range=(1, 2)).fit(texts.ravel())
    layer = kprep.onnx.load(skl2onnx.to_onnx(fitted, texts))
    traced = tf.function(layer).get_concrete_function(tf.TensorSpec([None], tf.string))
    for batch in ([], [""], ["TO", "..."]):
        assert_same(traced(tf.constant(batch, tf.string)), layer(batch))


def test_takes_dicts_and_tables_and_gives_the_backends_tensors(layer):
    table = pa.table({**ROWS, "extra": [1, 2, 3]})
    coded = table.to_pandas().astype({"city": "category"})
    for rows in (ROWS, table, coded, pl.DataFrame(ROWS), kprep.to_tf(ROWS)):
        outputs = layer(rows)
        assert isinstance(outputs["features"], DENSE_TYPE)
        assert lists(outputs["features"]) == FEATURES
        assert (lists(outputs["id"]), dtype_of(outputs["id"])) == ([[2], [1], [-1]], ID_DTYPE)
    batches = tf.data.Dataset.from_tensor_slices(kprep.to_tf(ROWS)).batch(3).map(layer)
    assert lists(next(iter(batches))["features"]) == FEATURES


def test_strings_and_wide_results():
    assert np.asarray(
        parsed("(int64[N] x) => (string[N] y) { y = Cast<to = 8>(x) }")([BIG])
    ).tolist() == [str(BIG).encode() if BACKEND == "tensorflow" else str(BIG)]
    same, x = parsed("(int64[N] x) => (int64[N] y) { y = Identity(x) }"), np.array([BIG])
    if BACKEND == "jax":
        with pytest.raises(ValueError, match="JAX_ENABLE_X64"):
            same(x)
    else:
        y = same(x)
        x[0] = 0
        assert lists(y) == [BIG]


@pytest.mark.once
@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (
            {"city": ["a"], "users": [1]},
            r"needs the inputs \['user'\], but got \['city', 'users'\]",
        ),
        (["a"], "Pass a dict or a table"),
        ({"city": ["a"], "user": [1.5]}, "Input 'user' of OnnxGraph 'imported' got 1.5"),
        ({"city": ["a", "b"], "user": [1, None]}, "'user'.*missing value"),
        ({"city": [1], "user": [1]}, "Input 'city'"),
        ({"city": [["a", "b"]], "user": [1]}, r"got shape \(1, 2\). Pass shape \(None, 1\)"),
        ({"city": [["a"], []], "user": [1, 2]}, "ragged"),
        ({"city": ["a", "b"], "user": [1]}, r"Concat.*float32 \(2, 2\), float32 \(1, 1\)"),
    ],
)
def test_bad_inputs_are_named(layer, rows, message):
    with pytest.raises((ValueError, TypeError), match=message):
        layer(rows)


@pytest.mark.once
def test_a_result_past_the_limit_is_refused(layer, monkeypatch):
    monkeypatch.setattr(kprep.limits, "dense_bytes", 23)
    with pytest.raises(ValueError, match="OneHotEncoder.*24 bytes, more than the 23"):
        layer(ROWS)
    batches = tf.data.Dataset.from_tensor_slices(kprep.to_tf(ROWS)).batch(3).map(layer)
    with pytest.raises(tf.errors.InvalidArgumentError, match="bytes, more than the 23"):
        next(iter(batches))


@pytest.mark.once
def test_missing_marks_count_while_tracing():
    def run(layer):
        marked = Column(tf.constant([1, 0], tf.int64), missing=tf.constant([False, True]))
        return layer.plan.function(marked).values

    floats, integers = (
        parsed(f"({dtype}[N] x) => ({dtype}[N] y) {{ y = Neg(x) }}") for dtype in ("float", "int64")
    )
    assert_same(tf.function(lambda: run(floats), autograph=False)(), [-1, np.nan])
    with pytest.raises(tf.errors.InvalidArgumentError, match="missing value"):
        tf.function(lambda: run(integers), autograph=False)()


def symbolic_rows():
    return {
        "city": keras.Input((1,), dtype="string", name="city"),
        "user": keras.Input((1,), dtype="int64", name="user"),
    }


def test_trains_and_saves_inside_a_model(tmp_path):
    inputs = symbolic_rows()
    outputs = kprep.onnx.load(MODEL)(inputs)
    assert (outputs["features"].shape, outputs["id"].dtype) == ((None, 3), ID_DTYPE)
    head = keras.layers.Dense(1)
    model = kprep.Model(inputs, head(outputs["features"]))
    model.compile("sgd", "mse")
    model.fit(ROWS, np.ones((3, 1), "float32"), verbose=0)
    want = np.float32(FEATURES) @ arr(head.kernel.value) + arr(head.bias.value)
    model.save(tmp_path / "model.keras")
    for each in (model, keras.saving.load_model(tmp_path / "model.keras")):
        np.testing.assert_allclose(each.predict(ROWS, verbose=0), want, atol=1e-6)


@pytest.mark.only("jax", "torch")
def test_a_plain_model_says_that_keras_cut_its_input():
    wide = parsed(f"(int64[N] x) => (bool[N] y) <int64 c = {{{BIG}}}> {{ y = Equal(x, c) }}")
    x = keras.Input((), dtype="int64")
    with pytest.raises(ValueError, match="Use kprep.Model"):
        keras.Model(x, wide(x)).predict(np.array([BIG]), verbose=0)


def test_under_the_backends_compiler():
    layer, x = parsed("(float[N] x) => (float[N] y) { y = Neg(x) }"), native(np.float32([1, 2]))
    if BACKEND == "torch":
        assert lists(torch.compile(lambda x: layer(x) * 2, backend="eager")(x)) == [-2, -4]
        return
    compiled = jax.jit(layer) if BACKEND == "jax" else tf.function(layer, jit_compile=True)
    with pytest.raises(TypeError, match="outside jax.jit|jit_compile=False"):
        compiled(x)


@pytest.mark.once
def test_chains_in_a_pipeline():
    first = parsed("(int64[N] a, int64[N] b) => (int64[N] y) { y = Add(a, b) }")
    pipeline = kprep.Pipeline([first, kprep.IntegerLookup(vocabulary=[BIG])])
    assert lists(pipeline({"b": [5, 6], "a": [2**40, 0]})) == [1, 0]


@pytest.mark.once
def test_the_saved_graph_is_whole_and_checked(layer):
    config = layer.get_config()
    assert pickle.loads(pickle.dumps(layer)).get_config() == config
    for change, message in (
        ({"model": "AAAA" + config["model"][4:]}, "checksum does not match"),
        ({"model": "model.onnx"}, "not base64"),
        ({"kprep_format": 99}, "Upgrade kprep"),
    ):
        with pytest.raises(ValueError, match=message):
            kprep.onnx.OnnxGraph.from_config({**config, **change})


@pytest.mark.once
def test_a_config_in_format_1_opens():
    model = "CAo6IgoNCgF4EgF5IgNOZWc6ABIBZ1oJCgF4EgQKAggBYgMKAXlCBAoAEBU="
    config = {"name": "negated", "model": model, "checksum": 319327762, "kprep_format": 1}
    saved = {"class_name": "OnnxGraph", "registered_name": "kprep>OnnxGraph", "config": config}
    assert lists(keras.saving.deserialize_keras_object({**saved, "module": "kprep.onnx"})([2])) == [
        -2
    ]


@pytest.mark.once
def test_a_saved_model_finds_the_tables(layer, tmp_path):
    module, rows = tf.Module(), kprep.to_tf(ROWS)
    module.layer, module.serve = layer, tf.function(lambda rows: layer(rows), autograph=False)
    module.serve(rows)
    tf.saved_model.save(module, str(tmp_path))
    restored = tf.saved_model.load(str(tmp_path))
    assert lists(restored.serve(rows)["features"]) == FEATURES


class Notes(torch.utils.data.Dataset):
    """Large enough for every path that would use a thread pool."""

    def __init__(self):
        self.texts = np.array([f"Über gate {n % 300}" for n in range(10_000)], object)
        self.model = skl2onnx.to_onnx(TfidfVectorizer().fit(self.texts[:300]), self.texts)
        self.layer = kprep.onnx.load(self.model)

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return self.layer(self.texts), kprep.onnx.load(self.model)(self.texts)


def test_forked_workers_call_and_load():
    notes = Notes()
    want = notes.layer(notes.texts)
    tf.reduce_sum(tf.ones((2000, 2000)))  # Starts the thread pools that a fork inherits.
    context = multiprocessing.get_context("fork")
    (batch,) = torch.utils.data.DataLoader(
        notes, num_workers=1, multiprocessing_context=context, timeout=60
    )
    for got in batch:
        assert_same(got[0], want)
