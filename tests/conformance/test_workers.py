"""Every layer in one forked worker, and on one local Ray."""

import pickle

import numpy as np
import pyarrow as pa
import pytest
import torch

import kprep
from benchmarks.scale_ray import local_ray

import own_layers
from catalogue import (
    as_array,
    assert_agree,
    for_cases,
    named_columns,
    named_outputs,
    selected_cases,
)

# Enough that TensorFlow would turn to its threads, which a fork lacks.
MANY_ROWS = range(4096)


def in_this_worker(case):
    """An error is given back, so that it fails its own case and no other."""
    kprep.config.engine = "tensorflow"
    try:
        outputs = named_outputs(case.layer(case.rows(MANY_ROWS)))
        return {name: as_array(x) for name, x in outputs.items()}
    except Exception as error:
        return error


@pytest.fixture(scope="module")
def from_a_fork(request):
    cases = selected_cases(request)
    wanted = [case.layer(case.rows(MANY_ROWS)) for case in cases]
    loader = torch.utils.data.DataLoader(
        cases,
        batch_size=None,
        collate_fn=in_this_worker,
        num_workers=1,
        multiprocessing_context="fork",
        timeout=120,
    )
    return dict(zip(cases, zip(loader, wanted, strict=True), strict=True))


@for_cases()
def test_forked_worker_agrees(case, from_a_fork):
    got, want = from_a_fork[case]
    if isinstance(got, Exception):
        raise got
    assert_agree(got, want)


@pytest.fixture(scope="module")
def ray():
    # One worker, as each takes long to import TensorFlow.
    with local_ray(cpus=1) as ray:
        # A user's script travels by value too.
        ray.cloudpickle.register_pickle_by_value(own_layers)
        yield ray


def column_argument(case):
    if isinstance(case.inputs, dict):
        return None
    return list(named_columns(case.inputs)) if isinstance(case.inputs, tuple) else "input"


def moving_on_to(table):
    """Adds a batch's outputs to the pickled list in "done", and gives the next case's input."""

    def step(batch):
        done = [*pickle.loads(batch["done"][0].as_py()), batch.drop_columns("done")]
        return table.append_column("done", [[pickle.dumps(done)] * len(table)])

    return step


@pytest.fixture(scope="module")
def from_ray(request, ray):
    """Each case's encoded table. Ray runs a chain as one task, but cannot pickle a long one."""
    cases = selected_cases(request)
    chains = [cases[start : start + 20] for start in range(0, len(cases), 20)]
    return {case: table for chain in chains for case, table in encoded_in_turn(chain, ray).items()}


def encoded_in_turn(cases, ray):
    options = {"batch_size": 4096, "batch_format": "pyarrow"}
    rows = ray.data.from_arrow(pa.table({"done": [pickle.dumps([])]}))
    for case in cases:
        rows = rows.map_batches(moving_on_to(pa.table(named_columns(case.inputs))), **options)
        column = column_argument(case)
        rows = kprep.ray.transform(case.layer, rows, "done", column=column, output="output")
    (row,) = rows.map_batches(moving_on_to(pa.table({"last": [0]})), **options).take_all()
    return dict(zip(cases, pickle.loads(row["done"])[1:], strict=True))


def from_arrow(table, name, like):
    if name in table.column_names:
        return kprep.to_tf(table[name])
    dense = np.zeros_like(like)
    cells = (table[f"{name}_{part}"].to_pylist() for part in ("indices", "values"))
    for row, places, values in zip(dense, *cells, strict=True):
        row[places] = values
    return dense


@pytest.mark.once
@for_cases()
def test_ray_transform_agrees(case, from_ray):
    for name, want in named_outputs(case.layer(case.inputs)).items():
        assert_agree(from_arrow(from_ray[case], name, as_array(want)), want)


@pytest.mark.once
@for_cases(lambda case: case.learns and case.example.labels is None)
def test_ray_adapt_agrees(case, ray):
    layer, table = case.new_example().layer, pa.table(named_columns(case.inputs))
    kprep.ray.adapt(layer, ray.data.from_arrow([table[:1], table[1:]]), column_argument(case))
    assert_agree(layer(case.inputs), case.layer(case.inputs))
