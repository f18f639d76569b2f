"""What `fit` trains and validates on. The model gives its one input back, as its metric."""

import warnings

import keras
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset
import pytest

import kprep
from kprep import FeatureSpace

from helpers import Batches, arr

ROWS = 600
_rng = np.random.default_rng(0)
# An id is one row's alone, so only that row's label could tell its label. A shop tells it truly.
TABLE = pd.DataFrame({"id": np.arange(ROWS), "shop": _rng.integers(0, 6, ROWS)})
TABLE["y"] = TABLE["shop"] % 2
TABLE["day"] = _rng.integers(0, 40, ROWS)
LEAKED, NO_SIGNAL = 0, 0.25


def copying_model(column, table=TABLE, label="y", others=None, **options):
    """Its loss is the squared distance between the column's encoding and the label."""
    space = FeatureSpace({column: FeatureSpace.target_encoded(**options), **(others or {})})
    space.adapt(table, label=label)
    dense = keras.layers.Dense(1)
    model = kprep.Model(space.get_inputs(), dense(space.get_encoded_features()))
    dense.kernel.assign(np.float32(space.get_feature_names_out() == column)[:, None])
    model.compile(keras.optimizers.SGD(0.0), "mse", jit_compile=False)
    return model, space


def losses(model, *data, **options):
    history = model.fit(*data, verbose=0, **options).history
    return history["loss"][-1], history.get("val_loss", [None])[-1]


def batches(table=TABLE):
    return [(table[at : at + 100], table["y"][at : at + 100]) for at in range(0, len(table), 100)]


SOURCES = {
    "named label": lambda: (TABLE, "y"),
    "labels apart": lambda: (TABLE[["id", "shop"]], TABLE["y"].to_numpy()),
    "tf.data": lambda: (kprep.to_dataset(TABLE, 100, label="y", shuffle=True, seed=0),),
    "arrow": lambda: (pyarrow.dataset.dataset(pa.table(TABLE)), "y", 100),
    "PyDataset": lambda: (Batches(batches()),),
}


@pytest.mark.parametrize("source", SOURCES)
def test_no_row_trains_on_its_own_label_and_true_signal_stays(source):
    model, _ = copying_model("id")
    assert losses(model, *SOURCES[source](), epochs=2)[0] == pytest.approx(NO_SIGNAL, abs=0.02)
    assert model.evaluate(TABLE, "y", batch_size=100, verbose=0) == LEAKED
    assert losses(copying_model("shop")[0], *SOURCES[source]())[0] < 0.02


def test_fit_trains_on_what_cross_fit_gives_also_in_shuffled_chunks(monkeypatch):
    table = TABLE.assign(y=_rng.normal(size=ROWS) + TABLE["day"] / 10)
    model, space = copying_model("day", table)
    want = np.mean((arr(space.cross_fit(table))[:, 0] - table["y"]) ** 2)
    monkeypatch.setattr(kprep.limits, "dense_bytes", 2000)
    assert losses(model, table, "y", 100)[0] == pytest.approx(want, rel=1e-4)


def test_validation_labels_are_not_in_their_encodings():
    # The held-out rows alone have their shops, which are as telling as any.
    table = TABLE.assign(shop=TABLE["shop"] + 6 * (TABLE["id"] >= 450))
    model, _ = copying_model("shop", table)
    train, held_out = table[:450], table[450:]
    for data, options in [
        (table, {"validation_split": 0.25}),
        (train, {"validation_data": held_out}),
        (train, {"validation_data": kprep.to_dataset(held_out, 75, label="y")}),
        (pyarrow.dataset.dataset(pa.table(train)), {"validation_data": held_out}),
    ]:
        loss, val_loss = losses(model, data, "y", 75, **options)
        assert loss == pytest.approx(0, abs=1e-12 if isinstance(data, pd.DataFrame) else 0.02)
        assert val_loss == pytest.approx(np.mean((held_out["y"] - train["y"].mean()) ** 2), 1e-4)


def test_with_a_time_column_rows_see_the_same_past_from_every_source():
    table = TABLE.assign(y=_rng.normal(size=ROWS) + TABLE["shop"])
    model, _ = copying_model("shop", table, smooth=0, time="day")

    def mean_before(row):
        past = table[table["day"] < row["day"]]
        own = past[past["shop"] == row["shop"]]
        return next(x["y"].mean() for x in (own, past, table) if len(x))

    want = pytest.approx(np.mean((table.apply(mean_before, axis=1) - table["y"]) ** 2), rel=1e-4)
    assert losses(model, table, "y", 100)[0] == want
    assert losses(model, pyarrow.dataset.dataset(pa.table(table)), "y", 100)[0] == want
    in_order = iter(batches(table.sort_values("day")))
    assert losses(model, in_order, steps_per_epoch=6)[0] == want
    with pytest.raises(ValueError, match="Sort it by time"):
        losses(model, iter(batches(table)), steps_per_epoch=6)
    with pytest.raises(ValueError, match="time column 'day'"):
        losses(model, table[["shop", "y"]], "y")


def test_a_standardized_label_gives_the_encodings_of_the_label_itself():
    table = TABLE.assign(y=_rng.normal(size=ROWS) * 50 + TABLE["shop"] * 100)
    model, _ = copying_model("shop", table, standardize=True)
    standard = (table["y"] - table["y"].mean()) / table["y"].std()
    want = losses(model, table, standard, 100)[0]
    assert want < 0.1
    assert losses(model, table[["shop"]], standard, 100)[0] == pytest.approx(want, rel=1e-3)
    with pytest.warns(UserWarning, match="unlike those that adapt saw.*Keep the column 'y'"):
        losses(model, table[["shop"]], np.exp(standard), 100)


def test_a_layer_behind_others_is_cross_fitted():
    hashing, layer = kprep.Hashing(2**30), kprep.TargetEncoding()
    layer.adapt(hashing(TABLE["id"]), TABLE["y"])
    model = kprep.Sequential([hashing, layer, keras.layers.Dense(1, kernel_initializer="ones")])
    model.compile(keras.optimizers.SGD(0.0), "mse", jit_compile=False)
    assert losses(model, TABLE["id"], TABLE["y"], 100)[0] == pytest.approx(NO_SIGNAL, abs=0.02)


def test_it_warns_where_it_cannot_guarantee():
    dataset = kprep.to_dataset(TABLE, 100, label="y")
    model, _ = copying_model("id")
    with pytest.warns(UserWarning, match="may give a row twice"):
        loss, _ = losses(model, dataset.repeat(), steps_per_epoch=12)
    assert loss == pytest.approx(NO_SIGNAL, abs=0.02)
    with pytest.warns(UserWarning, match="If adapt saw the validation rows"):
        losses(model, iter(batches()[:4]), validation_data=dataset.skip(4))
    with pytest.warns(UserWarning, match="If any row is there twice"):
        losses(model, pd.concat([TABLE, TABLE[:100]]), "y", 100)
    with pytest.warns(UserWarning, match="cannot cross-fit it"):
        copying_model("id")[0](TABLE, training=True)
    with pytest.warns(UserWarning, match="cross-fitted on only 100"):
        losses(model, TABLE[:100], "y", 100)
    with pytest.warns(UserWarning, match="cannot cross-fit it"):
        model.train_on_batch(TABLE[:100], "y")


@pytest.mark.parametrize("in_space", [False, True])
def test_a_plain_keras_model_warns_in_training_alone(in_space):
    ids, labels = TABLE[["id"]].to_numpy("int32"), TABLE["y"].to_numpy()
    inputs = keras.Input((1,), dtype="int32")
    if in_space:
        space = FeatureSpace({"id": "target_encoded"})
        space.adapt(TABLE, label="y")
        encoded = space({"id": inputs})
    else:
        layer = kprep.TargetEncoding()
        layer.adapt(ids, labels)
        encoded = layer(inputs)
    model = keras.Model(inputs, keras.layers.Dense(1)(encoded))
    model.compile("sgd", "mse")
    model.predict(ids, batch_size=ROWS, verbose=0)
    with pytest.warns(UserWarning, match="cannot cross-fit it"):
        model.fit(ids, labels, batch_size=ROWS, verbose=0)


def test_a_call_that_kprep_cannot_follow_warns():
    class Own(kprep.TargetEncoding):
        def call(self, inputs):
            return super().call(inputs)

    layer = Own()
    layer.adapt(TABLE["id"], TABLE["y"])
    model = kprep.Sequential([keras.Input((1,), dtype="int32"), layer, keras.layers.Dense(1)])
    model.compile("sgd", "mse", jit_compile=False)
    with pytest.warns(UserWarning, match="cannot cross-fit it"):
        losses(model, TABLE["id"], TABLE["y"], ROWS)


def test_mapping_warns_until_the_layer_has_been_cross_fitted():
    dataset = kprep.to_dataset(TABLE[["id"]], 100)
    with pytest.warns(UserWarning, match="not cross-fitted in Dataset.map"):
        dataset.map(copying_model("id")[1])
    model, space = copying_model("id")
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        model.predict(dataset, verbose=0)
        space.cross_fit(TABLE)
        dataset.map(space)
        dataset.map(copying_model("id", num_folds=None)[1])


def test_a_fused_model_is_cross_fitted_also_once_extended_or_split():
    table = TABLE.assign(user=TABLE["id"] % 200)
    model, _ = copying_model("id", table, others={"user": "integer_categorical"})
    with pytest.warns(UserWarning, match="its core on preprocess.cross_fit"):
        preprocess, core = kprep.split(model, compact=True)
    assert max(x.shape[1] or 0 for x in core.inputs) < 10
    want = np.mean((arr(core(preprocess.cross_fit(table)))[:, 0] - table["y"]) ** 2)
    assert want == pytest.approx(NO_SIGNAL, abs=0.02)
    assert losses(model, table, "y", 100)[0] == pytest.approx(want, rel=1e-4)
    later = table.assign(user=table["user"] + 100)
    grown = kprep.extend(model, later)
    assert losses(grown, later, "y", 100)[0] == pytest.approx(want, rel=1e-4)
    # A model that is trained may be split to serve it.
    kprep.split(grown)


def test_cross_fit_keeps_a_spaces_embeddings():
    embedded = FeatureSpace.embedding(FeatureSpace.integer_categorical(), 3)
    _, space = copying_model("id", others={"shop": embedded})
    got = arr(space.cross_fit(TABLE))
    np.testing.assert_array_equal(got[:, 1:], arr(space(TABLE))[:, 1:])
    np.testing.assert_array_equal(got[:, :1], arr(copying_model("id")[1].cross_fit(TABLE)))


def test_a_time_column_of_text_is_read_by_its_features_parser():
    dates = pd.Timestamp("2024-01-01") + pd.to_timedelta(TABLE["day"], "D")
    table = TABLE.assign(day=dates.dt.strftime("%d.%m.%Y"))
    parsed = {"day": FeatureSpace.datetime_cyclic(["weekday"]).after(kprep.DateParsing())}
    model, space = copying_model("shop", table, others=parsed, time="day")
    want = arr(copying_model("shop", time="day")[1].cross_fit(TABLE))[:, 0]
    np.testing.assert_array_equal(arr(space.cross_fit(table))[:, -1], want)
    loss = losses(model, table, "y", 100)[0]
    assert loss == pytest.approx(np.mean((want - table["y"]) ** 2), rel=1e-4)


def test_a_layer_adapted_to_other_rows_can_train_as_it_is():
    assert losses(copying_model("id", num_folds=None)[0], TABLE, "y", 100)[0] == LEAKED


def test_string_labels_train_and_come_back():
    table = TABLE.assign(y=np.array(["cat", "bee", "ant"])[TABLE["shop"] % 3])
    space = FeatureSpace({"shop": "target_encoded"})
    space.adapt(table, label="y")
    dense = keras.layers.Dense(3, "softmax", kernel_initializer="identity")
    model = kprep.Model(space.get_inputs(), dense(space.get_encoded_features()))
    model.compile("sgd", "sparse_categorical_crossentropy", metrics=["accuracy"])
    history = model.fit(table, "y", 100, verbose=0, class_weight={"cat": 2.0}).history
    assert history["accuracy"] == [1]
    assert model.evaluate(kprep.to_dataset(table, 100, label="y"), verbose=0)[1] == 1
    predictions = model.predict(table, batch_size=100, verbose=0)
    assert space.decode_predictions(predictions).tolist() == table["y"].tolist()
    with pytest.raises(ValueError, match="'dog', which is none of the classes"):
        model.evaluate(table[:1], ["dog"])
