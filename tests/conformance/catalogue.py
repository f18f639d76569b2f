"""Every public layer's examples, and those of layers from outside kprep, as cases to test."""

import contextlib
import functools
import random
import re
from dataclasses import dataclass

import keras
import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf

import kprep
from kprep.layers.core.base import layers_within

import own_layers
from helpers import arr

PUBLIC_LAYERS = [
    found
    for found in (getattr(kprep, name) for name in kprep.__all__)
    if isinstance(found, type)
    and issubclass(found, keras.layers.Layer)
    and not issubclass(found, keras.Model)
]


@dataclass(frozen=True)
class Case:
    """One example. Its results on plain lists, called eagerly, are what every context must give."""

    kind: type
    number: int

    def __str__(self):
        return f"{self.kind.__name__}-{self.number}"

    def new_example(self):
        return self.kind.examples()[self.number]

    @functools.cached_property
    def example(self):
        return self.new_example()

    @property
    def inputs(self):
        return self.example.inputs

    @property
    def learns(self):
        layer = self.example.layer
        return hasattr(layer, "adapt") and not getattr(layer, "why_fixed", lambda: None)()

    def new_layer(self):
        """Adapted and built, for a test that changes it, as a symbolic call does."""
        # Keras seeds its initializers from this, so each copy gets the same weights.
        random.seed(0)
        layer, labels = self.new_example().layer, self.example.labels
        if labels is not None and isinstance(self.inputs, dict):
            layer.adapt({**self.inputs, "label": labels}, label="label")
        elif self.learns:
            layer.adapt(self.inputs, **({} if labels is None else {"labels": labels}))
        layer(self.inputs)
        return layer

    @functools.cached_property
    def layer(self):
        return self.new_layer()

    @property
    def count(self):
        return len(columns_of(self.inputs)[0])

    def rows(self, places):
        return map_columns(lambda column: [column[n % self.count] for n in places], self.inputs)

    @functools.cached_property
    def tensor_rows(self):
        """The rows that tensors can hold, which have no missing value but a float's NaN."""
        arrays = [pa.array(column) for column in columns_of(self.inputs)]
        exact = [array.to_pylist() for array in arrays if not pa.types.is_floating(array.type)]
        return self.rows([n for n in range(self.count) if not any(_has_gap(x[n]) for x in exact)])

    @functools.cached_property
    def tf_tensors(self):
        return map_columns(kprep.to_tf, self.tensor_rows)

    @property
    def is_dense_numbers(self):
        """Whether the inputs are what the tensors of any backend hold, so a compiler takes them."""
        return all(
            isinstance(x, tf.Tensor) and x.dtype != tf.string and not np.any(np.abs(x) >= 2**31)
            for x in columns_of(self.tf_tensors)
        )

    @property
    def gives_strings(self):
        outputs = named_outputs(self.layer(self.inputs)).values()
        return any(as_array(x).dtype == object for x in outputs)

    @property
    def gives_lists(self):
        outputs = named_outputs(self.layer(self.inputs)).values()
        return any(isinstance(x, tf.RaggedTensor) for x in outputs)

    @property
    def has_dates_as_text(self):
        firsts = [present(column)[0] for column in columns_of(self.inputs)]
        return any(re.match(r"\d{4}-\d\d-\d\d", x) for x in firsts if isinstance(x, str))

    def refusal(self, *contexts):
        """The reason that the layer, or one inside it, declares for any of these contexts."""
        declared = [
            layer.unsupported()
            for layer in layers_within(self.layer)
            if hasattr(layer, "unsupported")
        ]
        return next((one[key] for one in declared for key in contexts if key in one), None)

    @contextlib.contextmanager
    def refused_if_declared(self, *contexts):
        """Around a use that must work, or else raise with the layer's name and declared reason."""
        layers = "|".join(re.escape(layer.name) for layer in layers_within(self.layer))
        reason = self.refusal(*contexts)
        if reason is None:
            yield
        else:
            with pytest.raises((TypeError, ValueError), match=f"({layers}).*{re.escape(reason)}"):
                yield


CASES = [
    Case(kind, number)
    for kind in [*PUBLIC_LAYERS, *own_layers.LAYERS]
    for number in range(len(kind.examples()))
]


def for_cases(condition=lambda case: True):
    return pytest.mark.parametrize("case", list(filter(condition, CASES)), ids=str)


def selected_cases(request):
    """The cases of the tests that use a shared fixture, so that `-k` narrows the shared run too."""
    items = [item for item in request.session.items if request.fixturename in item.fixturenames]
    return list(dict.fromkeys(item.callspec.params["case"] for item in items))


def map_columns(function, inputs):
    """An example's inputs are one column, a tuple of them, or a dict of them."""
    if isinstance(inputs, dict):
        return {name: function(column) for name, column in inputs.items()}
    return tuple(map(function, inputs)) if isinstance(inputs, tuple) else function(inputs)


def named_columns(inputs):
    if isinstance(inputs, tuple):
        return {f"input_{n}": column for n, column in enumerate(inputs)}
    return inputs if isinstance(inputs, dict) else {"input": inputs}


def columns_of(inputs):
    return list(named_columns(inputs).values())


def named_outputs(outputs):
    return outputs if isinstance(outputs, dict) else {"output": outputs}


def is_ragged(column):
    return isinstance(column[0], list) and len({len(row) for row in column}) > 1


def with_last_axis(column):
    """Single values as rows of one, which is how a model's inputs usually are."""
    return column if isinstance(column[0], list) else [[value] for value in column]


def symbolic_inputs(case):
    """A `keras.Input` for each column, for rows that have a last axis."""
    names = iter(named_columns(case.inputs))

    def symbolic(column):
        dtype = keras.backend.standardize_dtype(kprep.to_tf(present(column)).dtype)
        shape = (None,) if is_ragged(column) else np.shape(with_last_axis(column))[1:]
        return keras.Input(shape, dtype=dtype, name=f"{case}-{next(names)}")

    return map_columns(symbolic, case.inputs)


def present(column):
    """The values that are not missing, flat."""
    return [value for value in keras.tree.flatten(column) if value is not None]


def _has_gap(value):
    return any(map(_has_gap, value)) if isinstance(value, list) else value is None


def as_array(x):
    """Any output in NumPy: strings as `str`, and ragged rows padded as ONNX pads them."""
    if isinstance(x, tf.RaggedTensor):
        x = x.to_tensor("" if x.dtype == tf.string else np.nan if x.dtype.is_floating else -1)
    x = x.toarray() if hasattr(x, "toarray") else arr(x)
    if x.dtype.kind != "O":
        return x
    texts = [one.decode() if isinstance(one, bytes) else one for one in x.ravel()]
    return np.array(texts, object).reshape(x.shape)


def assert_agree(got, want):
    """Ids and strings are equal, and floats are equal but for rounding."""
    got, want = named_outputs(got), named_outputs(want)
    assert got.keys() == want.keys()
    for name in want:
        ours, theirs = as_array(got[name]), as_array(want[name])
        assert (ours.shape, ours.dtype.kind) == (theirs.shape, theirs.dtype.kind), name
        if theirs.dtype.kind == "f":
            np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-6, err_msg=name)
        else:
            np.testing.assert_array_equal(ours, theirs, err_msg=name)
