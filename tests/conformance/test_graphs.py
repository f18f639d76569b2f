"""Every layer in tf.data, and in the backend's compiled step."""

import pytest
import tensorflow as tf

from catalogue import (
    assert_agree,
    columns_of,
    for_cases,
    map_columns,
    named_outputs,
    selected_cases,
)
from helpers import BACKEND, compiled, dtype_of, is_sparse, native


@for_cases()
def test_tf_data_agrees(case):
    want = named_outputs(case.layer(case.tensor_rows))
    rows = tf.data.Dataset.from_tensor_slices({"x": case.tf_tensors}).batch(case.count)
    dates = pytest.raises(TypeError, match="got strings in a graph.* Pass integer seconds")
    with dates if case.has_dates_as_text else case.refused_if_declared("graph"):
        encoded = rows.map(lambda batch: case.layer(batch["x"]))
        got = named_outputs(encoded.get_single_element())
        assert_agree(got, want)
        for name, spec in named_outputs(encoded.element_spec).items():
            assert is_sparse(got[name]) == is_sparse(want[name])
            assert spec.shape.as_list() == [None, *want[name].shape[1:]]


def is_refused(case):
    """torch.compile calls a layer's rule eagerly, so what XLA lacks does not matter there."""
    return BACKEND != "torch" and (case.refusal("graph", "xla") or case.gives_strings)


def leaves_the_graph(case):
    """torch.compile holds neither strings nor sparse tensors in a graph."""
    outputs = named_outputs(case.layer(case.inputs)).values()
    return BACKEND == "torch" and (case.gives_strings or any(map(is_sparse, outputs)))


def run_compiled(cases, **options):
    layers = [case.layer for case in cases]
    step = compiled(lambda xs: [layer(x) for layer, x in zip(layers, xs, strict=True)], **options)
    return dict(zip(cases, step([map_columns(native, x.tensor_rows) for x in cases]), strict=True))


@pytest.fixture(scope="module")
def from_one_step(request):
    cases = selected_cases(request)
    return run_compiled([x for x in cases if not is_refused(x) and not leaves_the_graph(x)])


@for_cases(lambda case: case.is_dense_numbers)
def test_compiled_step_agrees(case, from_one_step):
    if is_refused(case):
        strings = pytest.raises(TypeError, match=f"{case.layer.name}.* strings")
        with strings if case.gives_strings else case.refused_if_declared("graph", "xla"):
            run_compiled([case])
        return
    results = run_compiled([case], whole=False) if leaves_the_graph(case) else from_one_step
    got, want = named_outputs(results[case]), named_outputs(case.layer(case.tensor_rows))
    assert_agree(got, want)
    for name, x in want.items():
        assert is_sparse(got[name]) == is_sparse(x)
        assert case.gives_strings or dtype_of(got[name]) == dtype_of(x)


@pytest.mark.only("tensorflow")
@for_cases(lambda case: any(x.dtype == tf.string for x in columns_of(case.tf_tensors)))
def test_xla_refuses_strings_by_name(case):
    with pytest.raises(
        TypeError, match="',? (.* )?(works on strings|got strings in a graph|cannot run in)"
    ):
        compiled(lambda x: case.layer(x))(case.tf_tensors)
