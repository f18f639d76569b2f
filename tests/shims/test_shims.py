import collections

import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
from jax.experimental import sparse as jax_sparse

import kprep
from kprep.columns import empty_aligned
from kprep.payback import Payback

from helpers import DENSE_TYPE, arr, assert_same, in_graph, lists

once = pytest.mark.once
DTYPES = ["bool", "int8", "uint8", "int16", "int32", "float16", "bfloat16", "float32", "complex64"]


def test_from_tf_gives_the_keras_backends_tensor():
    assert isinstance(kprep.from_tf(tf.constant([1, 2])), DENSE_TYPE)


@once
@pytest.mark.parametrize("backend", ["jax", "torch", "numpy"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
def test_round_trip_keeps_values_dtype_and_shape(backend, dtype, shape):
    tensor = tf.cast(np.arange(np.prod(shape), dtype="float32").reshape(shape), dtype)
    back = kprep.to_tf(kprep.from_tf(tensor, backend))
    assert back.dtype == tensor.dtype
    assert_same(back, tensor)


@once
def test_aligned_buffers_are_shared_both_ways():
    def address(x):
        return x.data_ptr() if isinstance(x, torch.Tensor) else np.asarray(x).ctypes.data

    for source in (torch.arange(1000), empty_aligned((1000,), np.dtype("int64"))):
        assert address(kprep.to_tf(source)) == address(source)
    tensor = tf.range(1000.0)
    for backend in ("jax", "torch"):
        assert address(kprep.from_tf(tensor, backend)) == address(tensor)
    source = jnp.arange(1000)
    assert address(kprep.to_tf(source)) == source.unsafe_buffer_pointer()


@once
@pytest.mark.parametrize(
    "x",
    [
        torch.arange(1000)[1:],
        torch.arange(12).reshape(3, 4).T,
        torch.ones(1).expand(5),
        torch.ones(3, requires_grad=True),
        np.arange(1000)[1:],
        np.arange(10)[::-1],
        np.arange(4, dtype=">i4"),
        np.frombuffer(bytes(range(16)), "uint8"),
        jnp.arange(1000)[1:],
    ],
)
def test_awkward_buffers_are_copied_and_usable(x):
    assert_same(kprep.to_tf(x) * 1, arr(x))


@once
def test_wide_values_are_kept_or_refused():
    wide = tf.constant([2**40 + 5, 1], tf.int64)
    assert lists(kprep.from_tf(wide, "torch")) == [2**40 + 5, 1]
    assert lists(kprep.from_tf(wide % 7, "jax")) == [(2**40 + 5) % 7, 1]
    for tensor in (wide, tf.constant([0.1, 1], tf.float64)):
        with pytest.raises(ValueError, match="JAX_ENABLE_X64"):
            kprep.from_tf(tensor, "jax")
    assert lists(kprep.to_tf([2**64 - 1])) == [2**64 - 1]
    with pytest.raises(ValueError, match="64 bits cannot hold"):
        kprep.to_tf([2**64])
    with pytest.raises(ValueError, match="float64 would round"):
        kprep.to_tf([2**53 + 1, 0.5])


@once
@pytest.mark.parametrize(
    ("x", "dtype"),
    [
        ([2**31], "int32"),
        ([-1], "uint8"),
        ([1.7], "int64"),
        ([2.0**63], "int64"),
        ([1e60], "float32"),
    ],
)
def test_a_cast_that_changes_a_value_is_refused(x, dtype):
    with pytest.raises(ValueError, match=f"{dtype} cannot hold"):
        kprep.to_tf(x, dtype)


@once
def test_a_cast_in_a_graph_is_checked_too():
    assert lists(in_graph(lambda x: kprep.to_tf(x, "int32"), [3])) == [3]
    with pytest.raises(tf.errors.InvalidArgumentError, match="int32 cannot hold"):
        in_graph(lambda x: kprep.to_tf(x, "int32"), [2**31])


@once
def test_nests_keep_their_structure():
    Pair = collections.namedtuple("Pair", "left right")
    nest = {"a": [torch.ones(2), jnp.zeros(1)], "b": Pair([1, 2], None), "c": ([[1], []], ["x"])}
    got = kprep.to_tf(nest)
    assert [lists(x) for x in got["a"]] == [[1, 1], [0]]
    assert (lists(got["b"].left), got["b"].right) == ([1, 2], None)
    assert [lists(x) for x in got["c"]] == [[[1], []], [b"x"]]
    back = kprep.from_tf(got, "torch")
    assert isinstance(back["a"][1], torch.Tensor)
    assert back["c"][1].dtype == object


@once
def test_strings_cross_whole():
    strings = ["a\0", "", "é", b"\xff", "\udcff"]
    assert lists(kprep.to_tf(strings)) == [b"a\0", b"", "é".encode(), b"\xff", b"\xff"]


@once
def test_sparse_tensors_cross():
    dense = np.float32([[0, 2, 0], [3, 0, 0]])
    for x in (
        torch.tensor(dense).to_sparse(),
        jax_sparse.BCOO.fromdense(dense, nse=4),
        jax_sparse.BCOO.fromdense(dense, n_batch=1),
        jax_sparse.BCOO(
            (jnp.array([1.0, 3, 1]), jnp.array([[0, 1], [1, 0], [0, 1]])), shape=(2, 3)
        ),
    ):
        assert_same(tf.sparse.to_dense(kprep.to_tf(x)), dense)
    assert_same(kprep.from_tf(tf.sparse.from_dense(dense), "torch").to_dense(), dense)
    assert_same(kprep.from_tf(tf.sparse.from_dense(dense), "jax").todense(), dense)
    assert_same(kprep.from_tf(tf.sparse.from_dense(dense), "numpy").toarray(), dense)


@once
def test_changing_a_torch_scalar_leaves_tensorflows_constant_alone():
    kprep.from_tf(tf.constant(7), "torch").add_(1)
    assert int(tf.constant(7)) == 7


@once
@pytest.mark.parametrize(
    ("x", "want"),
    [
        (tf.zeros((2, 3)), tf.TensorSpec((None, 3))),
        (tf.Variable([[1.0]]), tf.TensorSpec((None, 1))),
        (tf.constant(1), tf.TensorSpec((), tf.int32)),
        (np.array([["a"]]), tf.TensorSpec((None, 1), tf.string)),
        (torch.zeros(2, 3, dtype=torch.bfloat16), tf.TensorSpec((None, 3), tf.bfloat16)),
        (jnp.zeros((2, 3), "int32"), tf.TensorSpec((None, 3), tf.int32)),
        (keras.KerasTensor((2, 3), sparse=True), tf.SparseTensorSpec((None, 3))),
        (torch.eye(2).to_sparse(), tf.SparseTensorSpec((None, 2))),
        (jax_sparse.BCOO.fromdense(jnp.eye(2)), tf.SparseTensorSpec((None, 2))),
        (tf.sparse.eye(2), tf.SparseTensorSpec((None, 2))),
        (tf.ragged.constant([[1], []]), tf.RaggedTensorSpec((None, None), tf.int32, 1)),
        (tf.TensorSpec(None), tf.TensorSpec(None)),
        ([1, 2], None),
        ({"a": tf.ragged.constant([[1]])}, None),
        ("text", None),
        (None, None),
    ],
)
def test_tensor_spec(x, want):
    assert kprep.tensor_spec(x, dynamic_batch=True) == want


@once
def test_tensor_spec_leaves_its_argument_unchanged():
    spec = tf.TensorSpec((8, 3))
    assert kprep.tensor_spec(spec, True, "x") == tf.TensorSpec((None, 3), name="x")
    assert spec == tf.TensorSpec((8, 3)) == kprep.tensor_spec(spec)
    rows = tf.data.Dataset.range(3)
    assert kprep.tensor_spec(rows) == tf.data.DatasetSpec.from_value(rows)


@pytest.mark.once
def test_compiling_is_due_only_after_enough_work_on_one_key():
    payback = Payback(10)
    asked = [("a", 6), ("b", 100), ("a", 4), ("a", 1), ("b", 1), ("c", 1)]
    assert [payback.is_due(*one) for one in asked] == [False, False, False, True, True, False]


@pytest.mark.only("jax")
def test_a_batch_of_a_new_size_makes_jax_compile_nothing(caplog):
    layer = kprep.Hashing(9)
    with jax.log_compiles():
        for rows in range(101, 104):
            assert layer(np.arange(rows)).shape == (rows,)
    assert "Compiling" not in caplog.text


@pytest.mark.only("jax")
def test_small_results_reach_jax_whole(has_compiled):
    ids = np.array([3, 0, 2])
    assert_same(kprep.CategoryEncoding(4, "one_hot")(ids), np.eye(4)[ids])


@once
def test_torch_tensors_with_no_values_to_read_are_refused_by_name():
    layer = kprep.Hashing(9, name="ids")
    with pytest.raises(TypeError, match="Hashing 'ids' got a torch tensor of torch.float8"):
        layer(torch.ones(3).to(torch.float8_e4m3fn))
    with pytest.raises(TypeError, match="outside torch.vmap"):
        torch.vmap(layer)(torch.ones(3, 2))
