"""Every layer in one `kprep.Model`, which is then saved and opened."""

import keras
import pytest

import kprep

from catalogue import (
    assert_agree,
    columns_of,
    for_cases,
    map_columns,
    named_outputs,
    selected_cases,
    symbolic_inputs,
    with_last_axis,
)

ROWS = range(12)


def through_dense(x):
    """Sparse output is there to feed a `Dense`. On torch, Keras's `predict` cannot give it."""
    return keras.layers.Dense(x.shape[-1], use_bias=False, kernel_initializer="identity")(x)


@pytest.fixture(scope="module")
def predictions(request, tmp_path_factory):
    """By case, what its layer gives alone, and then in each of the models."""
    inputs, outputs, table, alone = {}, {}, {}, {}
    for case in [case for case in selected_cases(request) if not refusal(case)]:
        layer, symbolic, rows = case.new_layer(), symbolic_inputs(case), case.rows(ROWS)
        alone[case] = named_outputs(layer(map_columns(with_last_axis, rows)))
        for x, column in zip(columns_of(symbolic), columns_of(rows), strict=True):
            inputs[x.name], table[x.name] = x, column
        for name, x in named_outputs(layer(symbolic)).items():
            outputs[f"{case} {name}"] = through_dense(x) if x.sparse else x
    if not alone:
        return {}
    model, path = kprep.Model(inputs, outputs), tmp_path_factory.mktemp("model") / "model.keras"
    model.save(path)
    results = [model(table), keras.saving.load_model(path).predict(table, verbose=0)]
    return {
        case: [want, *({name: got[f"{case} {name}"] for name in want} for got in results)]
        for case, want in alone.items()
    }


def refusal(case):
    """Keras's layers take neither strings nor lists of unequal length, so no model gives them."""
    if case.gives_strings:
        return "gives it strings"
    return "gives lists of unequal length" if case.gives_lists else None


@for_cases()
def test_model_agrees_before_and_after_saving(case, predictions):
    if refusal(case):
        layer, symbolic = case.new_layer(), symbolic_inputs(case)
        with pytest.raises(ValueError, match=f"{layer.name}' {refusal(case)}"):
            kprep.Model(symbolic, layer(symbolic))(case.inputs)
        return
    want, called, predicted_after_loading = predictions[case]
    assert_agree(called, want)
    assert_agree(predicted_after_loading, want)
