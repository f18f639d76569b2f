"""Accelerators' faults, on what stands in for them: several CPU devices, and torch's meta device.

A framework counts its devices once, so those checks are in `on_devices.py`, which runs afresh.
"""

import re
import socket
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch

import kprep
from kprep.kernel.ops import tensorflow as tf_ops
from kprep.layers.core import tensors
from kprep.shims import torch as torch_shim

from helpers import ROOT, adapted, arr, assert_same, dtype_of, encoded, run_python

SCRIPT = ROOT / "tests" / "on_devices.py"
IDS = np.array([[0, 2, 2], [4, 1, 0]], "int32")
ROWS = np.array([[1.0, 10.0], [3.0, 30.0]], "float32")


@pytest.fixture
def accelerator(monkeypatch):
    monkeypatch.setattr(tensors.BACKEND, "has_accelerator", lambda: True)


@pytest.mark.only("jax")
def test_jax_on_several_devices_and_processes():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]

    def run(rank):
        devices = "--xla_force_host_platform_device_count=2"
        printed = run_python(SCRIPT, "jax", port, rank, XLA_FLAGS=devices)
        return re.findall(r"^rows (.*)$", printed, re.MULTILINE)

    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(run, (0, 1))
    assert len(set(first)) == 3
    for ours, theirs in zip(first, second, strict=True):
        ours, theirs = ([int(row) for row in line.split()] for line in (ours, theirs))
        assert ours != sorted(ours)
        assert sorted(ours + theirs) == list(range(32))


@pytest.mark.only("tensorflow")
def test_tensorflow_on_several_devices():
    assert run_python(SCRIPT, "tensorflow").split()[-1] == "done"


@pytest.mark.once(on="torch")
def test_no_entry_point_starts_tensorflow_before_gpus_are_hidden():
    assert run_python(SCRIPT, "entry_points").split()[-1] == "done"


@pytest.mark.parametrize("dtype", ["bool", "int32", "float16", "float32"])
@pytest.mark.parametrize("mode", ["multi_hot", "one_hot"])
def test_cells_are_expanded_on_an_accelerator_in_any_dtype(accelerator, mode, dtype):
    for ids in (IDS, IDS[1:, :2], IDS[:0]):
        result = kprep.CategoryEncoding(5, mode, dtype=dtype)(ids)
        assert dtype_of(result) == dtype
        assert_same(result, encoded(ids, mode, 5))


@pytest.mark.once
@pytest.mark.parametrize("mode", ["multi_hot", "count"])
def test_a_graph_for_a_gpu_has_no_op_that_refuses_deterministic_mode(monkeypatch, mode):
    monkeypatch.setattr(tf_ops, "has_gpu", lambda: True)
    function = tf.function(lambda ids: kprep.encode(ids, mode, 5), autograph=False)
    graph = function.get_concrete_function(tf.TensorSpec([None, 3], tf.int32))
    assert not [op.type for op in graph.graph.get_operations() if "Bincount" in op.type]
    assert_same(graph(tf.constant(IDS)), encoded(IDS, mode, 5))


@pytest.mark.once
def test_one_workers_share_of_a_dataset_is_refused(monkeypatch):
    strategy = tf.distribute.MirroredStrategy(["CPU:0"])
    data = strategy.experimental_distribute_dataset(tf.data.Dataset.range(4).batch(2))
    monkeypatch.setenv("TF_CONFIG", '{"cluster": {"worker": ["localhost:1", "localhost:2"]}}')
    with pytest.raises(ValueError, match="several workers"):
        kprep.IntegerLookup().adapt(data)


@pytest.mark.only("torch")
class TestTorch:
    @pytest.mark.parametrize("missing", ["keep", "mean"])
    def test_normalization_brings_input_and_weights_together(self, missing):
        with keras.device("meta"):
            on_device = adapted(kprep.Normalization(missing=missing), ROWS)
        on_host = adapted(kprep.Normalization(missing=missing), ROWS)
        x = torch.tensor(ROWS, requires_grad=True)
        for result in (on_device(x), on_host(x.to("meta"))):
            assert (result.device.type, result.shape) == ("meta", (2, 2))
            assert result.requires_grad

    def test_input_on_the_host_stays_there_without_weights(self):
        layer = kprep.Normalization(mean=2.0, variance=4.0, missing="mean")
        x = torch.tensor([[4.0], [np.nan]])
        with keras.device("meta"):
            assert layer(x).tolist() == [[1.0], [0.0]]

    def test_a_forked_worker_never_reads_weights(self, accelerator):
        with keras.device("meta"):
            unreadable = adapted(kprep.Normalization(), ROWS)
        assigned = adapted(kprep.Normalization(), ROWS)
        assigned(ROWS)
        assigned.adapt_mean.assign([0.0, 0.0])

        def collate(_):
            # Any use of the weights fails from here on, as CUDA's would.
            for weight in assigned.weights:
                torch.utils.swap_tensors(weight.value, torch.nn.Parameter(torch.empty(0), False))
            inputs = ROWS, torch.tensor(ROWS)
            return [layer(x) for layer in (unreadable, assigned) for x in inputs]

        options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 60}
        (results,) = torch.utils.data.DataLoader([0], collate_fn=collate, **options)
        wanted = [[[-1, -1], [1, 1]]] * 2 + [[[1, 1], [3, 3]]] * 2
        assert [x.tolist() for x in results] == wanted

    @pytest.mark.parametrize(
        ("dtype", "start"),
        [("int32", 2**31 - 9), ("int64", 1_700_000_000_001), ("int64", -(2**40))],
    )
    def test_integers_stay_exact_on_a_device_without_float64(self, monkeypatch, dtype, start):
        values = np.array([[0], [2], [4], [6]], dtype) + start
        layers = [adapted(kprep.Normalization(), values), kprep.Rescaling(0.5, -start / 2)]
        wanted = [np.array([[-3], [-1], [1], [3]]) / 5**0.5, [[0], [1], [2], [3]]]
        monkeypatch.setattr(torch_shim, "DEVICES_WITHOUT_FLOAT64", ("cpu", "meta"))
        for layer, want in zip(layers, wanted, strict=True):
            np.testing.assert_allclose(arr(layer(torch.tensor(values))), want, atol=1e-6)
            with _NoFloat64OnMeta():
                assert layer(torch.tensor(values, device="meta")).dtype == torch.float32

    def test_the_custom_op_is_kept_out_of_cuda_graphs(self):
        assert torch.Tag.cudagraph_unsafe in torch.ops.kprep.run.default.tags


class _NoFloat64OnMeta(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        for x in keras.tree.flatten(result):
            assert not (isinstance(x, torch.Tensor) and x.is_meta and x.dtype == torch.float64)
        return result
