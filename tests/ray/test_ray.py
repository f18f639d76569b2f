"""Runs on a real local Ray. Functions for workers are nested, so that they travel by value."""

import os
import re
import sys
import time

import keras
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import tensorflow as tf

import kprep
from benchmarks.scale_ray import local_ray
from kprep import schema_specs, to_dataset

from helpers import ROOT, arr, assert_same, lists

pytestmark = pytest.mark.only("jax")
COUNT = 600
_rng = np.random.default_rng(0)
TABLE = pa.table(
    {
        "row": np.arange(COUNT),
        "city": [None if n == 0 else f"c{n}" for n in _rng.geometric(0.2, COUNT) - 1],
        "id": [None if n == 0 else 2**53 + int(n) for n in _rng.integers(0, 9, COUNT)],
        "km": pa.array(_rng.normal(1e6, 3, COUNT), mask=np.arange(COUNT) % 50 == 0),
        "tags": [[f"t{n % 5}"] * (n % 3) for n in range(COUNT)],
        "text": [f"Flight {n % 4}, late" + " again" * (n // 200) for n in range(COUNT)],
    }
)


@pytest.fixture(scope="module")
def ray():
    with local_ray() as ray:
        yield ray


@pytest.fixture(scope="module")
def dataset(ray):
    blocks = [TABLE.take(np.arange(start, start + 150)) for start in range(0, COUNT, 150)]
    return ray.data.from_arrow([*blocks, TABLE.schema.empty_table()])


def learned(layer):
    return {name: array.tolist() for name, array in layer.learned_arrays().items()}


def adapted(layer, data):
    layer.adapt(data, verbose=0)
    return layer


def feature_space(**options):
    features = {
        "city": "string_categorical",
        "id": "integer_hashed",
        "km": "float_discretized",
        "row": "float_normalized",
        "text": "text",
    }
    return kprep.FeatureSpace(features, crosses=[("city", "km")], **options)


def collected(dataset):
    blocks = dataset.iter_batches(batch_size=None, batch_format="pyarrow")
    table = pa.concat_tables(block for block in blocks if block.num_rows)
    return kprep.to_tf(table.take(np.argsort(table["row"].to_numpy())))


# First, while no worker has had a reason to load TensorFlow.
def test_statistics_workers_load_no_tensorflow(ray, dataset, tmp_path):
    def note_modules(block):
        # In the worker that gathers, so from its second task on this shows what gathering loaded.
        names = {"tensorflow", "keras", "kprep", "_kprep_without_tensorflow"} & set(sys.modules)
        (tmp_path / str(os.getpid())).write_text(" ".join(names))
        return block

    watched = dataset.map_batches(note_modules, batch_size=None, batch_format="pyarrow")
    for layer, column in (
        (kprep.TextVectorization(), "text"),
        (kprep.Normalization(), "km"),
        (feature_space(), None),
    ):
        kprep.ray.adapt(layer, watched, column)
    loaded = {name for path in tmp_path.iterdir() for name in path.read_text().split()}
    assert loaded == {"_kprep_without_tensorflow"}


@pytest.mark.parametrize(
    ("make", "column"),
    [
        (lambda: kprep.StringLookup(max_tokens=8), "city"),
        (lambda: kprep.StringLookup(output_mode="tf_idf"), "tags"),
        (kprep.IntegerLookup, "id"),
        (lambda: kprep.Discretization(num_bins=7), "km"),
        (lambda: kprep.TextVectorization(ngrams=2, output_mode="tf_idf"), "text"),
    ],
)
def test_adapt_equals_adapt_in_one_process(dataset, make, column):
    layer = make()
    kprep.ray.adapt(layer, dataset, column)
    assert learned(layer) == learned(adapted(make(), TABLE[column]))


def test_a_feature_space_adapts_in_one_pass(dataset, tmp_path):
    def note_rows(block):
        with (tmp_path / "rows").open("a") as file:
            file.write("." * block.num_rows)
        return block

    space, whole = feature_space(), adapted(feature_space(), TABLE)
    kprep.ray.adapt(space, dataset.map_batches(note_rows, batch_size=None, batch_format="pyarrow"))
    assert len((tmp_path / "rows").read_text()) == COUNT
    assert space.get_feature_names_out().tolist() == whole.get_feature_names_out().tolist()
    assert_same(space(TABLE), whole(TABLE))
    assert str(space.summary()) == str(whole.summary())
    with pytest.raises(ValueError, match="names its own columns"):
        kprep.ray.adapt(space, dataset, "city")


def test_adapt_reads_several_columns_as_one_table(dataset):
    layer = kprep.Normalization()
    kprep.ray.adapt(layer, dataset, ["km", "row"])
    values = TABLE.select(["km", "row"]).to_pandas()
    want = [values.mean(), values.var(ddof=0)]
    np.testing.assert_allclose(learned(layer)["statistics"], want, rtol=1e-9)


def test_a_lost_workers_block_counts_once(dataset, tmp_path):
    def die_once(rows):
        # Ray fuses this with the gathering, so that task dies half way through its block.
        if rows["row"][0].as_py() == 375 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os._exit(1)
        return rows

    layer = kprep.Normalization()
    kprep.ray.adapt(
        layer, dataset.map_batches(die_once, batch_size=75, batch_format="pyarrow"), "row"
    )
    assert (tmp_path / "died").exists()
    assert learned(layer)["count"] == COUNT
    assert learned(layer)["statistics"][0] == [pytest.approx((COUNT - 1) / 2, rel=1e-12)]


def test_a_failed_job_leaves_the_layer_as_it_was(ray, dataset):
    def fail_late(block):
        if block.num_rows and block["row"][0].as_py() == 450:
            raise OSError("the disk is gone")
        return block

    layer = adapted(kprep.StringLookup(name="city"), ["a"])
    failing = dataset.map_batches(fail_late, batch_size=None, batch_format="pyarrow")
    with pytest.raises(Exception, match="the disk is gone"):
        kprep.ray.adapt(layer, failing, "city")
    with pytest.raises(TypeError, match="^StringLookup 'city' got float64 values"):
        kprep.ray.adapt(layer, dataset, "km")
    for lazy_or_not in (dataset, failing.limit(1)):
        with pytest.raises(ValueError, match="no column 'town'.*'city'"):
            kprep.ray.adapt(layer, lazy_or_not, "town")
    with pytest.raises(ValueError, match="no data"):
        kprep.ray.adapt(layer, ray.data.from_arrow(TABLE.schema.empty_table()), "city")
    assert layer.get_vocabulary() == ["[UNK]", "a"]


def test_mistakes_are_named_before_the_result_is_used(dataset, monkeypatch):
    lookup = kprep.StringLookup(vocabulary=["c1"])
    for error, message, function, arguments in (
        (TypeError, "cannot adapt", kprep.ray.adapt, (kprep.Hashing(3), dataset)),
        (TypeError, "Pass a ray.data.Dataset", kprep.ray.adapt, (lookup, TABLE)),
        (ValueError, "nothing to adapt", kprep.ray.adapt, (lookup, dataset, "city")),
        (
            ValueError,
            "one text a row",
            kprep.ray.adapt,
            (kprep.TextVectorization(), dataset, "tags"),
        ),
        (ValueError, "no column 'label'", kprep.ray.transform, (lookup, dataset, ["label"])),
    ):
        with pytest.raises(error, match=message):
            function(*arguments)
    with pytest.raises(ValueError, match="no vocabulary yet"):
        kprep.ray.transform(kprep.StringLookup(), dataset, column="city")
    with pytest.raises(ValueError, match="'row' in keep, and has an output of that name"):
        kprep.ray.transform(lookup, dataset, "row", column="city", output="row")
    monkeypatch.setitem(sys.modules, "ray.data", None)
    with pytest.raises(ImportError, match=r"kprep\[ray\]"):
        kprep.ray.adapt(lookup, dataset)


def test_rays_tensors_keep_their_shape(ray):
    from ray.data.extensions import ArrowTensorArray, TensorArray

    images = np.arange(24, dtype="float32").reshape(4, 2, 3)
    uneven = [images[0], images[1, :1], images[2, :, :1], images[3]]
    frame = pd.DataFrame({"image": TensorArray(images), "uneven": TensorArray(uneven)})
    table = pa.table({name: pa.array(frame[name].array) for name in frame})
    want = {
        "image": tf.TensorSpec([None, 2, 3]),
        "uneven": tf.RaggedTensorSpec([None, None, None], ragged_rank=2),
    }
    for batch, source in (
        (table, ray.data.from_arrow(table)),
        (frame, ray.data.from_pandas(frame)),
    ):
        assert schema_specs(source.schema()) == schema_specs(batch) == want
        for got in (kprep.to_tf(batch[1:]), *to_dataset(source, 1).skip(1).rebatch(3)):
            assert_same(got["image"], images[1:])
            assert lists(got["uneven"]) == [x.tolist() for x in uneven[1:]]
    with_gaps = kprep.to_tf(table.take([None, 1]))
    assert_same(with_gaps["image"], [np.full((2, 3), np.nan), images[1]])
    assert lists(with_gaps["uneven"]) == [[], uneven[1].tolist()]
    assert_same(kprep.to_tf(ArrowTensorArray.from_numpy(images > 5)), images > 5)


def test_python_objects_in_ray_have_no_tensor_form(ray):
    objects = ray.data.from_items([{"odd": range}])
    with pytest.raises(TypeError, match="column 'odd'.*no tensor form"):
        schema_specs(objects)


def test_a_ray_dataset_streams_in_order_or_shuffled(dataset):
    def rows(source, **options):
        batches = list(to_dataset(source, 64, columns=["row", "id"], fill=-1, **options))
        ids = {n: x for b in batches for n, x in zip(lists(b["row"]), lists(b["id"]), strict=True)}
        assert [ids[n] for n in range(COUNT)] == TABLE["id"].fill_null(-1).to_pylist()
        return list(ids)

    def first_is_slow(block):
        if block.num_rows and block["row"][0].as_py() == 0:
            time.sleep(0.5)
        return block

    lazy = dataset.map_batches(first_is_slow, batch_size=None, batch_format="pyarrow")
    assert rows(lazy) == list(range(COUNT))
    assert not lazy.context.execution_options.preserve_order
    shuffled = rows(dataset, shuffle=True, seed=0)
    assert shuffled == rows(dataset, shuffle=True, seed=0) != list(range(COUNT))
    streamed = adapted(kprep.StringLookup(), dataset.select_columns(["city"]))
    assert learned(streamed) == learned(adapted(kprep.StringLookup(), TABLE["city"]))


def test_from_data_and_a_model_stream_a_ray_dataset(dataset):
    names = ["city", "km", "tags"]
    source = dataset.select_columns(names)
    space = kprep.FeatureSpace.from_data(source, verbose=0)
    assert_same(space(TABLE), kprep.FeatureSpace.from_data(TABLE.select(names))(TABLE))
    model = kprep.Model(space.get_inputs(), keras.layers.Dense(1)(space.get_encoded_features()))
    got, want = (model.predict(x, batch_size=200, verbose=0) for x in (source, TABLE))
    np.testing.assert_allclose(got, want, atol=1e-6)
    model.compile(keras.optimizers.SGD(0.0), "mse")
    history = model.fit(dataset, "row", batch_size=200, verbose=0).history
    assert history["loss"] == pytest.approx([model.evaluate(TABLE, "row", verbose=0)], rel=1e-4)


def test_transform_gives_what_a_call_does(dataset):
    def encoded(layer, column):
        got = collected(kprep.ray.transform(layer, dataset, "row", column=column, batch_size=200))
        assert lists(got.pop("row")) == list(range(COUNT))
        return got

    ids = adapted(kprep.IntegerLookup(), TABLE["id"])
    assert_same(encoded(ids, "id")["features"], ids(TABLE["id"]))
    scale = adapted(kprep.Normalization(), TABLE.select(["km", "row"]))
    assert_same(encoded(scale, ["km", "row"])["features"], scale(TABLE.select(["km", "row"])))
    cross = kprep.HashedCrossing(2**30)
    assert_same(encoded(cross, ["city", "id"])["features"], cross((TABLE["city"], TABLE["id"])))
    hot = adapted(kprep.StringLookup(output_mode="multi_hot"), TABLE["city"])
    assert_same(encoded(hot, "city")["features"], hot(TABLE.select(["city"])))
    text = adapted(kprep.TextVectorization(), TABLE["text"])
    assert_same(encoded(text, "text")["features"].to_tensor(), text(TABLE["text"]))
    counts = adapted(kprep.StringLookup(output_mode="count", sparse=True), TABLE["tags"])
    got, want = encoded(counts, "tags"), arr(counts(TABLE["tags"]))
    assert lists(got["features_indices"]) == [row.nonzero()[0].tolist() for row in want]
    assert lists(got["features_values"]) == [row[row > 0].tolist() for row in want]
    embed = kprep.Pipeline([kprep.Hashing(5), keras.layers.Embedding(5, 2)])
    with pytest.raises(ValueError, match="unbuilt, so each worker would make its own weights"):
        encoded(embed, "city")
    want = embed(TABLE["city"])
    assert_same(encoded(embed, "city")["features"], want)


def test_transform_of_a_feature_space(dataset):
    space = adapted(feature_space(), TABLE)
    got = collected(kprep.ray.transform(space, dataset, keep=["row", "tags"]))
    assert list(got) == ["features", "row", "tags"]
    assert_same(got["features"], space(TABLE))
    assert lists(got["tags"]) == lists(kprep.to_tf(TABLE["tags"]))
    with pytest.raises(ValueError, match="Call adapt first"):
        kprep.ray.transform(feature_space(), dataset)


def test_keras_layers_in_a_feature_space_keep_what_they_learned(dataset):
    scale = kprep.FeatureSpace.feature("float32", keras.layers.Normalization(), "float")
    features = {"id": kprep.FeatureSpace.integer_categorical(output_mode="int"), "n": scale}
    space = kprep.FeatureSpace(features, output_mode="dict")
    table = TABLE.append_column("n", TABLE["row"].cast(pa.float32()))
    numbered = dataset.map_batches(
        lambda block: block.append_column("n", block["row"].cast(pa.float32())),
        batch_format="pyarrow",
    )
    kprep.ray.adapt(space, numbered)
    got, want = collected(kprep.ray.transform(space, numbered, "row")), space(table)
    assert arr(want["n"]).std() == pytest.approx(1, rel=1e-4)
    assert_same(got["id"], want["id"])
    np.testing.assert_allclose(arr(got["n"]), arr(want["n"]), atol=1e-6)


def test_a_worker_builds_the_layer_once(dataset, tmp_path):
    class Noted(kprep.Hashing):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            with (tmp_path / str(os.getpid())).open("a") as file:
                file.write("built ")

    two = dataset.select_columns(["row", "city"])
    got = collected(kprep.ray.transform(Noted(7), two, keep=["row"], batch_size=20))
    assert_same(got["features"], kprep.Hashing(7)(TABLE["city"]))
    workers = [path for path in tmp_path.iterdir() if path.name != str(os.getpid())]
    assert {path.read_text() for path in workers} == {"built "}


def test_a_custom_function_reaches_the_workers(dataset):
    def shout(texts):
        return tf.strings.upper(texts)

    layer = kprep.TextVectorization(standardize=shout)
    kprep.ray.adapt(layer, dataset, "text")
    assert layer.get_vocabulary()[2:4] == ["LATE", "FLIGHT"]
    with pytest.raises(ValueError, match="register_keras_serializable"):
        kprep.ray.transform(layer, dataset, column="text")
    keras.saving.register_keras_serializable("test_ray")(shout)
    got = collected(kprep.ray.transform(layer, dataset, "row", column="text"))
    assert_same(got["features"].to_tensor(), layer(TABLE["text"]))


def test_the_ray_examples_in_the_docs_run(ray, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page, names = (ROOT / "docs" / "scale.md").read_text(), {}
    for example in re.findall(r"^```py(?:thon)?\n(.*?)^```", page, re.MULTILINE | re.DOTALL):
        exec(compile(example, "scale.md", "exec"), names)
    assert "ray" in names


def test_target_encodings_adapt_on_ray_and_train_on_other_rows_labels(dataset):
    def new_space():
        both = kprep.FeatureSpace.target_encoded().reading("city", "id")
        return kprep.FeatureSpace({"row": "target_encoded", "both": both})

    space, local, layer = new_space(), new_space(), kprep.TargetEncoding()
    kprep.ray.adapt(space, dataset, label="text")
    kprep.ray.adapt(layer, dataset, ["city", "id"], label="text")
    local.adapt(TABLE, label="text")
    assert space.classes == sorted(set(TABLE["text"].to_pylist()))
    want = arr(local(TABLE))
    np.testing.assert_allclose(arr(space(TABLE)), want, atol=1e-6)
    np.testing.assert_allclose(arr(layer(TABLE.select(["city", "id"]))), want[:, :12], atol=1e-6)

    # It predicts the class that the row's own number encodes to, which only a leak gets right.
    model = kprep.Model(
        space.get_inputs(), space.get_encoded_features()[:, 12:] * keras.ops.ones(1)
    )
    model.compile("sgd", "sparse_categorical_crossentropy", metrics=["accuracy"])
    assert model.evaluate(dataset, "text", batch_size=100, verbose=0)[1] == 1
    history = model.fit(dataset, "text", batch_size=100, verbose=0).history
    assert history["accuracy"][0] < 0.4
    with pytest.warns(UserWarning, match="does not cross-fit"):
        kprep.ray.transform(space, dataset, keep="text")
