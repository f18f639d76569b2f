"""Builds the compiled half of a model from its recorded steps."""

from dataclasses import replace

import keras

from kprep.layers.core.base import plan_of
from kprep.layers.core.rules import RuleLayer
from kprep.layers.core.tensors import Symbolic
from kprep.model.preprocess import Preprocess, core_dtype
from kprep.model.recording import LayerCall, Nest, Placeholder, Recording, filled_in


def make_core(
    graph: Recording, steps: list[LayerCall], preprocess: Preprocess, taken: set[str], name: str
) -> keras.Model:
    known: dict[Placeholder, Nest] = {
        value: keras.Input(
            batch_shape=value.shape,
            dtype=core_dtype(value.dtype),
            # torch has no sparse Input, but passes a sparse tensor through a dense one.
            sparse=value.sparse and keras.backend.backend() != "torch",
            name=key,
        )
        for key, value in preprocess.outputs.items()
    }
    inputs = preprocess.pack(list(known.values()))
    owners: dict[str, keras.Operation] = {}
    for step in steps:
        operation = step.operation
        is_ours = isinstance(operation, RuleLayer) and not plan_of(operation).needs_tensors
        if is_ours and operation.narrowing.wide:
            # Its input is checked on the way into the core.
            step = replace(step, kwargs={**step.kwargs, "is_whole": True})
        if owners.setdefault(operation.name, operation) is operation:
            step.run(known, operation)
        else:
            _run_nested(step, known, unused_name(operation.name, taken))
    return keras.Model(inputs, filled_in(graph.outputs, known), name=name)


def _run_nested(step: LayerCall, known: dict[Placeholder, Symbolic], name: str) -> None:
    """Layers of two nested models may share a name, which those of one model may not."""
    reads = list(dict.fromkeys(step.reads))
    inner = {
        value: keras.Input(batch_shape=value.shape, dtype=known[value].dtype) for value in reads
    }
    step.run(inner, step.operation)
    nested = keras.Model([inner[v] for v in reads], [inner[v] for v in step.writes], name=name)
    results = keras.tree.flatten(nested([known[value] for value in reads]))
    known.update(zip(step.writes, results, strict=True))


def unused_name(name: str, taken: set[str]) -> str:
    while name in taken:
        name += "_"
    taken.add(name)
    return name
