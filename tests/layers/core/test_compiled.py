"""The layers inside each backend's compiled step."""

import jax
import keras
import numpy as np
import pytest
import tensorflow as tf
import torch

from kprep import CategoryEncoding, FeatureSpace, HashedCrossing, Hashing, IntegerLookup

from helpers import (
    BACKEND,
    adapted,
    arr,
    assert_same,
    compiled,
    dtype_of,
    lists,
    native,
    run_python,
)

IDS = np.int32([[0, 5, 5], [3, 1, 2], [4, 4, 0], [2, 2, 2]])
CALLS = {
    "one_hot": lambda: CategoryEncoding(6, "one_hot"),
    "multi_hot": lambda: CategoryEncoding(6),
    "count": lambda: CategoryEncoding(6, "count"),
    "hashing": lambda: Hashing(1000, mask_value=0),
    "salted": lambda: Hashing(7, salt=3, output_mode="count"),
    "lookup": lambda: IntegerLookup(vocabulary=[3, 4], output_mode="count"),
    "cross": lambda: crossing(HashedCrossing(1000)),
    "cross_count": lambda: crossing(HashedCrossing(7, "count")),
}


def crossing(layer):
    return lambda x: layer((x, x + 1, x * 2))


@pytest.mark.parametrize("name", CALLS)
def test_compiled_equals_eager(name):
    call = CALLS[name]()
    step = compiled(lambda x: call(x))
    for ids in (IDS, IDS[:, 0].copy()):
        got, want = step(native(ids)), call(ids)
        assert_same(got, want)
        assert dtype_of(got) == dtype_of(want)


@pytest.mark.only("jax")
@pytest.mark.parametrize("name", ["one_hot", "count", "hashing", "cross", "cross_count"])
@pytest.mark.parametrize("shape", [(4,), (4, 1), (4, 3), (2, 2, 3)])
def test_vmap_equals_a_loop(name, shape):
    call, ids = CALLS[name](), IDS.ravel()[: np.prod(shape)].reshape(shape)
    assert_same(jax.vmap(call)(native(ids)), [arr(call(row)) for row in ids])


@pytest.mark.parametrize("names", ["abc", "c"])
def test_a_space_compiles_on_a_batch_and_on_one_record(names):
    table = {"a": IDS[:, 0].astype("float32"), "b": IDS[:, 1].copy(), "c": IDS}
    features = {
        "a": "float",
        "b": "integer_categorical",
        "c": FeatureSpace.integer_hashed(4, "count"),
    }
    space = adapted(FeatureSpace({name: features[name] for name in names}), table)
    step, want = compiled(lambda x: space(x)), arr(space(table))
    assert_same(step({name: native(table[name]) for name in names}), want)
    assert_same(step({name: native(table[name])[1] for name in names}), want[1])
    table["b"] = table["b"] + 1
    space.adapt(table)
    want = arr(space(table))
    assert_same(step({name: native(table[name]) for name in names}), want)
    if BACKEND == "jax":
        assert_same(jax.vmap(space)({name: native(table[name]) for name in names}), want)


@pytest.mark.only("jax")
def test_vmap_over_one_of_two_features_under_jit():
    layer = HashedCrossing(100)
    got = jax.jit(jax.vmap(lambda a, b: layer((a, b)), (0, None)))(IDS, IDS[0])
    assert_same(got, [arr(layer((row, IDS[0]))) for row in IDS])


@pytest.mark.only("jax")
@pytest.mark.parametrize("sparse", [False, True])
def test_bcoo_goes_in_and_out_of_jit(sparse):
    ids = jax.experimental.sparse.BCOO.fromdense(native(IDS), nse=12)
    layer = CategoryEncoding(6, sparse=sparse)
    assert_same(jax.jit(layer)(ids), layer([row[row > 0] for row in IDS]))
    assert_same(jax.jit(layer)(IDS), layer(IDS))


@pytest.mark.only("jax", "tensorflow")
def test_under_xla_bad_ids_light_no_column():
    ids = native(np.float32([[1, 3], [-1, 1.7], [np.nan, 2]]))
    assert lists(compiled(CategoryEncoding(3))(ids)) == [[0, 1, 0], [0, 0, 0], [0, 0, 1]]
    assert lists(compiled(Hashing(1, output_mode="count"))(ids)) == [[2], [1], [2]]


@pytest.mark.only("torch")
def test_under_torch_compile_bad_ids_raise():
    with pytest.raises(ValueError, match="got id 3"):
        compiled(CategoryEncoding(3))(torch.tensor([3]))


@pytest.mark.only("jax")
def test_jit_refuses_ids_that_jax_cannot_hold():
    with pytest.raises(ValueError, match="JAX_ENABLE_X64"):
        jax.jit(Hashing(2**40))(IDS)


@pytest.mark.only("jax")
def test_64_bit_ids_stay_whole_where_jax_allows_them():
    ids = np.int64([5, 2**32 + 5, -(2**63)])
    want = tf.strings.to_hash_bucket_fast(tf.as_string(ids), 2**40).numpy().tolist()
    with jax.enable_x64(True):
        assert lists(jax.jit(Hashing(2**40))(ids)) == lists(Hashing(2**40)(ids)) == want
    script = (
        f"import jax, kprep, numpy; ids = jax.numpy.asarray(numpy.array({ids.tolist()}), 'int64');"
        "layer = kprep.Hashing(2**40); print([jax.jit(layer)(ids).tolist(), layer(ids).tolist()])"
    )
    assert run_python("-c", script, KERAS_X64_MODE="explicit_x64").strip() == str([want, want])


def xor_data():
    a, b = np.random.default_rng(0).integers(0, 2, (2, 256, 1), "int32")
    return [a, b], (a ^ b).astype("float32")


def fitted_loss(model, jit):
    x, y = xor_data()
    model.compile(keras.optimizers.SGD(5.0), "binary_crossentropy", jit_compile=jit)
    history = model.fit(x, y, batch_size=64, epochs=6, verbose=0)
    assert model.jit_compile is jit
    return history.history["loss"][-1]


def test_fit_keeps_jit_on():
    keras.utils.set_random_seed(0)
    a, b = (keras.Input((1,), dtype="int32") for _ in "ab")
    crossed = CategoryEncoding(64)(HashedCrossing(64)((a, b)))
    features = keras.layers.Concatenate()([crossed, Hashing(8, output_mode="one_hot")(a)])
    model = keras.Model([a, b], keras.layers.Dense(1, "sigmoid")(features))
    assert fitted_loss(model, jit=True) < 0.1


def test_a_million_sparse_bins_feed_dense_in_fit():
    keras.utils.set_random_seed(0)
    a, b = (keras.Input((1,), dtype="int32") for _ in "ab")
    crossed = HashedCrossing(10**6, "one_hot", sparse=True)((a, b))
    model = keras.Model([a, b], keras.layers.Dense(1, "sigmoid")(crossed))
    assert fitted_loss(model, jit=BACKEND != "tensorflow") < 0.1


@pytest.mark.only("jax", "tensorflow")
def test_a_plain_model_exports_with_any_batch_size(tmp_path):
    model = keras.Sequential([keras.Input((3,), dtype="int32"), Hashing(7, output_mode="count")])
    model.export(tmp_path / "served", verbose=False)
    served = tf.saved_model.load(tmp_path / "served")
    assert_same(served.serve(IDS), model.layers[0](IDS))
