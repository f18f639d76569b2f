"""Every layer exported, and run in onnxruntime."""

import numpy as np
import onnxruntime
import pytest

import kprep

from catalogue import (
    assert_agree,
    for_cases,
    map_columns,
    named_columns,
    present,
    with_last_axis,
)

DTYPES = {"string": object, "int64": np.int64, "float": np.float32, "double": np.float64}


def feeds_for(column, info):
    """A column's rows padded to one length, and the marks on what is missing or padding."""
    dtype, longest = DTYPES[info.type[len("tensor(") : -1]], max(map(len, column))
    values = np.array([row + [None] * (longest - len(row)) for row in column], object)
    marks = np.equal(values, None)
    values[marks] = "" if dtype is object else 0
    if dtype is np.int64 and isinstance(present(column)[0], str):
        values = np.where(marks, "1970", values).astype("datetime64[s]")
    return {info.name: values.astype(dtype), f"{info.name}.missing": marks}


def has_table(case):
    layer = case.example.layer
    return isinstance(layer, kprep.EmbeddingBag) or bool(getattr(layer, "tables", None))


@pytest.mark.once(on="jax")
@for_cases(lambda case: not has_table(case))
def test_onnxruntime_agrees(case, tmp_path):
    check_export(case, tmp_path)


# Keras exports a table, which on jax takes a converter that the tests do without.
@pytest.mark.once(on="torch")
@for_cases(has_table)
def test_onnxruntime_agrees_on_embeddings(case, tmp_path):
    check_export(case, tmp_path)


def check_export(case, tmp_path):
    rows, path = map_columns(with_last_axis, case.inputs), tmp_path / "layer.onnx"
    columns = named_columns(rows)
    with case.refused_if_declared("onnx"):
        kprep.onnx.export(case.layer, path, rows, nullable=columns)
        session, feeds = onnxruntime.InferenceSession(path), {}
        for info in session.get_inputs():
            feeds |= feeds_for(columns[info.name], info) if info.name in columns else {}
        names = [info.name.removesuffix(".encoded") for info in session.get_outputs()]
        got = dict(zip(names, session.run(None, feeds), strict=True))
        assert_agree(got, case.layer(rows))
