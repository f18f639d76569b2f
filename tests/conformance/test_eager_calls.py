"""Every layer, called directly: on both engines, on each container, and on symbolic tensors."""

import copy
import json
import pickle

import jax.numpy as jnp
import keras
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import tensorflow as tf
import torch

import kprep
from kprep.kernel.ops import NUMPY
from kprep.layers.core.base import layers_within
from kprep.layers.core.rules import RuleLayer
from kprep.layers.core.scaling import ScalingLayer

from catalogue import (
    PUBLIC_LAYERS,
    as_array,
    assert_agree,
    for_cases,
    map_columns,
    named_outputs,
    symbolic_inputs,
    with_last_axis,
)
from helpers import DENSE_TYPE, ROOT, dtype_of, is_sparse, lists, native


@pytest.mark.once
def test_every_file_in_layers_holds_a_public_layer():
    files = {path.stem for path in ROOT.glob("layers/[!_]*.py")}
    assert files <= {kind.__module__.split(".")[2] for kind in PUBLIC_LAYERS}


@pytest.mark.once
@pytest.mark.parametrize("kind", PUBLIC_LAYERS, ids=lambda kind: kind.__name__)
def test_layer_declares_examples_of_itself(kind):
    assert kind.examples(), f"Give {kind.__name__} a classmethod examples()."
    assert all(type(example.layer) is kind for example in kind.examples())


@for_cases()
def test_output_is_the_backends_tensor(case):
    for x in named_outputs(case.layer(case.inputs)).values():
        is_special = is_sparse(x) or isinstance(x, tf.RaggedTensor) or as_array(x).dtype == object
        assert is_special or isinstance(x, DENSE_TYPE)
        assert len(as_array(x)) == case.count


@for_cases()
def test_tensorflow_engine_runs_the_rule_and_agrees(case, monkeypatch):
    layer, given = case.layer, [case.inputs]
    given.append(
        map_columns(native, case.tensor_rows) if case.is_dense_numbers else case.tf_tensors
    )
    wanted = [layer(case.inputs), layer(case.tensor_rows)]
    monkeypatch.setattr(kprep.config, "engine", "tensorflow")
    rules = [one for one in dict.fromkeys(layers_within(layer)) if isinstance(one, RuleLayer)]
    # By name, as an embedding with several hashes runs a wider copy of its layer.
    arrays = {one.name: [] for one in rules}
    for kind in {type(one) for one in rules}:

        def watched(self, *columns, rule=kind.rule_on_columns):
            result = rule(self, *columns)
            arrays.get(self.name, []).extend(column.values for column in (*columns, result))
            return result

        monkeypatch.setattr(kind, "rule_on_columns", watched)
    runs_in_tensorflow = not case.refusal("graph")
    if runs_in_tensorflow:
        monkeypatch.setattr(NUMPY, "scatter", lambda *_: pytest.fail("NumPy wrote the output."))

    for x, want in zip(given, wanted, strict=True):
        got = layer(x)
        assert_agree(got, want)
        assert list(map(type, keras.tree.flatten(got))) == list(map(type, keras.tree.flatten(want)))
        for one in rules if runs_in_tensorflow else ():
            # On the backend's tensors, scaling uses the backend's ops, to keep the gradient.
            assert arrays[one.name] or isinstance(one, ScalingLayer)
            assert all(isinstance(values, tf.Tensor) for values in arrays[one.name]), one.name
            arrays[one.name].clear()


@pytest.mark.once(on="jax")
@for_cases()
def test_every_container_agrees(case):
    def objects(column):
        return np.fromiter(column, object, len(column))

    def chunks(column):
        array = pa.array(column)
        return pa.chunked_array([array[:1], array[1:]])

    want = case.layer(case.inputs)
    for container in (objects, pd.Series, pl.Series, pa.array, chunks):
        assert_agree(case.layer(map_columns(container, case.inputs)), want)
    if isinstance(case.inputs, dict):
        table = pa.table(case.inputs)
        for x in (table, table.to_pandas(), pl.from_arrow(table), table.to_pylist()):
            assert_agree(case.layer(x), want)

    want = case.layer(case.tensor_rows)
    assert_agree(case.layer(case.tf_tensors), want)
    for container in (np.array, jnp.array, torch.tensor) if case.is_dense_numbers else ():
        x = map_columns(lambda x, make=container: make(x.numpy()), case.tf_tensors)
        assert_agree(case.layer(x), want)


@pytest.mark.once(on="torch")
@for_cases()
def test_a_row_does_not_depend_on_its_batch(case):
    whole = named_outputs(case.layer(case.inputs))
    arrays = map_columns(pa.array, case.inputs)
    for rows in (*(slice(n, n + 1) for n in range(case.count)), slice(0, 0)):
        part = named_outputs(case.layer(map_columns(lambda x, rows=rows: x[rows], arrays)))
        for name, x in whole.items():
            if isinstance(x, tf.RaggedTensor):
                np.testing.assert_equal(lists(part[name]), lists(x[rows]))
            elif isinstance(part[name], tf.RaggedTensor):
                # Arrow's lists stay lists, and none of them shows no width.
                assert_agree(part[name].to_tensor(shape=[None, *x.shape[1:]]), as_array(x)[rows])
            else:
                assert_agree(part[name], as_array(x)[rows])


@for_cases()
def test_symbolic_output_is_like_the_real_one(case):
    layer = case.new_layer()
    declared = named_outputs(layer(symbolic_inputs(case)))
    real = named_outputs(layer(map_columns(with_last_axis, case.inputs)))
    assert declared.keys() == real.keys()
    for name, x in real.items():
        shape = (None, *(None if n is None else int(n) for n in x.shape[1:]))
        assert declared[name].shape == shape
        # Ragged output is TensorFlow's on every backend, and a model takes it as the backend's.
        held = native(as_array(x)) if isinstance(x, tf.RaggedTensor) else x
        assert declared[name].dtype == ("string" if case.gives_strings else dtype_of(held))
        assert declared[name].sparse == is_sparse(x)


def as_json(config):
    return json.loads(json.dumps(keras.saving.serialize_keras_object(config)))


@pytest.mark.once(on="torch")
@for_cases()
def test_copies_agree(case):
    layer = case.layer
    config = as_json(layer)
    copies = [pickle.loads(pickle.dumps(layer)), copy.deepcopy(layer)]
    if not layer.weights:
        copies.append(keras.saving.deserialize_keras_object(config))
    for other in copies:
        assert_agree(other(case.inputs), layer(case.inputs))
        assert as_json(other.get_config()) == as_json(layer.get_config())


@pytest.mark.once(on="jax")
@for_cases(lambda case: case.learns and case.example.labels is None)
def test_adapting_row_by_row_agrees(case):
    layer = case.new_example().layer
    arrays = map_columns(pa.array, case.inputs)
    for n in reversed(range(case.count)):
        layer.update_state(map_columns(lambda x, n=n: x[n : n + 1], arrays))
    layer.finalize_state()
    assert_agree(layer(case.inputs), case.layer(case.inputs))
