"""Oracles and small tools that the tests share."""

import contextlib
import os
import pathlib
import subprocess
import sys

import jax
import keras
import numpy as np
import tensorflow as tf
import torch
from hypothesis import strategies as st
from jax.experimental import sparse as jax_sparse

import kprep

from races import assert_refusal_cannot_lose_a_race

ROOT = pathlib.Path(__file__).parent.parent
BACKEND = keras.backend.backend()
BACKENDS = ("tensorflow", "jax", "torch")
DENSE_TYPE = {"tensorflow": tf.Tensor, "jax": jax.Array, "torch": torch.Tensor}[BACKEND]
ID_DTYPE = "int32" if BACKEND == "jax" else "int64"

# Around every change in the number of digits, where hashing takes another path.
EDGE_IDS = sorted(
    {sign * (10**power + step) for power in range(19) for step in (-1, 0) for sign in (1, -1)}
    | {-(2**63), 2**63 - 1, 2**31, 2**32 + 5, 2**53 + 1}
)
any_int64 = st.integers(-(2**63), 2**63 - 1) | st.sampled_from(EDGE_IDS)


def is_sparse(x):
    return isinstance(x, tf.SparseTensor | jax_sparse.BCOO) or getattr(x, "is_sparse", False)


def arr(x):
    """Any dense or sparse output as a NumPy array."""
    if isinstance(x, tf.SparseTensor):
        x = tf.scatter_nd(x.indices, x.values, x.dense_shape)
    elif isinstance(x, jax_sparse.BCOO):
        x = x.todense()
    elif isinstance(x, torch.Tensor):
        x = x.detach().to_dense()
        x = x.float() if x.dtype == torch.bfloat16 else x
    x = np.asarray(x.numpy() if isinstance(x, tf.Tensor) else x)
    return x.astype("float32") if "float16" in x.dtype.name else x


def lists(x):
    return x.to_list() if isinstance(x, tf.RaggedTensor) else arr(x).tolist()


def dtype_of(x):
    return keras.backend.standardize_dtype(x.dtype)


def assert_same(got, want):
    got, want = arr(got), arr(want)
    assert got.shape == want.shape
    np.testing.assert_array_equal(got, want)


class Batches(keras.utils.PyDataset):
    def __init__(self, batches):
        super().__init__()
        self.batches = batches

    def __len__(self):
        return len(self.batches)

    def __getitem__(self, index):
        return self.batches[index]


def adapted(layer, data):
    layer.adapt(data)
    return layer


def native(x):
    """`x` as the backend's own tensor."""
    return kprep.from_tf(kprep.to_tf(x))


def encoded(ids, mode, depth, weights=None):
    """What `mode` means, in plain NumPy."""
    ids = np.asarray(ids)
    if mode == "int":
        return ids
    hot = (ids[..., None] == np.arange(depth)).astype("float32")
    if mode == "one_hot":
        return hot[..., 0, :] if ids.ndim > 1 and ids.shape[-1] == 1 else np.atleast_2d(hot)
    if weights is not None:
        hot = hot * np.asarray(weights)[..., None]
    counts = hot.sum(-2) if ids.ndim else hot
    return np.minimum(counts, 1) if mode == "multi_hot" else counts


def in_graph(function, *inputs, jit=False, knows_no_size=False):
    """Calls `function` in a tf graph that does not know the batch size, or any size."""
    tensors = [kprep.to_tf(x) for x in inputs]
    specs = [kprep.tensor_spec(x, dynamic_batch=True) for x in tensors]
    if knows_no_size:
        specs = [
            tf.TensorSpec([None] * x.ndim, x.dtype) if isinstance(x, tf.Tensor) else spec
            for x, spec in zip(tensors, specs, strict=True)
        ]
    traced = tf.function(function, input_signature=specs, jit_compile=jit, autograph=False)
    try:
        return traced(*tensors)
    except tf.errors.InvalidArgumentError:
        if not jit:
            assert_refusal_cannot_lose_a_race(function, specs, tensors)
        raise


def in_tf_data(layer, x):
    rows = tf.data.Dataset.from_tensor_slices(x).batch(1024)
    return next(iter(rows.map(lambda *batch: layer(batch if len(batch) > 1 else batch[0]))))


def compiled(function, whole=True):
    """`function` under the backend's own compiler. Only torch's can leave parts out."""
    if BACKEND == "tensorflow":
        return tf.function(function, jit_compile=True)
    if BACKEND == "jax":
        return jax.jit(function)
    torch.compiler.reset()
    # Inductor's code generation is slow, and is covered by the tests that call `fit`.
    return torch.compile(function, fullgraph=whole, backend="aot_eager")


@contextlib.contextmanager
def dtype_policy(name):
    before = keras.config.dtype_policy()
    keras.config.set_dtype_policy(name)
    try:
        yield
    finally:
        keras.config.set_dtype_policy(before)


def python_path(first):
    return os.pathsep.join(filter(None, [str(first), os.environ.get("PYTHONPATH")]))


def run_python(*arguments, backend=BACKEND, cwd=ROOT, **environment):
    """Runs a fresh Python, and gives what it printed."""
    ours = {"KERAS_BACKEND": backend, "PYTHONPATH": python_path(ROOT)}
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, **ours, **environment},
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert result.returncode == 0, result.stdout + result.stderr[-4000:]
    return result.stdout
