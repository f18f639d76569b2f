"""`split`: finds where a model's preprocessing ends and its compiled part begins."""

import warnings

import keras

from kprep.layers.core.base import PreprocessingLayer
from kprep.layers.core.rules import RuleLayer
from kprep.layers.embedding.table import Table
from kprep.model.cores import make_core, unused_name
from kprep.model.embeddings import with_bags_laid_out
from kprep.model.fusion import fuse
from kprep.model.host_layers import only_moves_values
from kprep.model.parts import HasHalves
from kprep.model.preprocess import Preprocess
from kprep.model.recording import (
    LayerCall,
    Nest,
    Placeholder,
    Recording,
    record,
    symbolic_ends,
    values_in,
)


def split(model: keras.Model, compact: bool = False) -> tuple[Preprocess, keras.Model]:
    """Cuts a model in two, so that `core(preprocess(raw))` is `model(raw)`.

    Every kprep layer that is fed only by the inputs, or by other such layers, goes to
    `preprocess`. So do the `Reshape`, `Flatten`, `Identity` and `Concatenate` layers ahead of
    them. `core` is a plain Keras model of the rest, on the same weights.

    With a target encoding, train `core` on `preprocess.cross_fit(raw, labels)`, and not on a call.

    Args:
        model: A functional model, or a Sequential one that knows its input.
        compact: Whether an encoding that feeds `Dense` layers crosses as the ids of its lit
            columns and their values, from which `core` sums rows of the kernel.

    Returns:
        `(preprocess, core)`. `preprocess` is a function of raw data, and can be pickled.

    Raises:
        ValueError: If strings or wide ids would have to pass through the core.

    >>> city = keras.Input((1,), dtype="string")
    >>> hot = kprep.StringLookup(vocabulary=["Oslo"], output_mode="one_hot")(city)
    >>> preprocess, core = kprep.split(keras.Model(city, keras.layers.Dense(3)(hot)))
    >>> tuple(core(preprocess(["Oslo", "Rome"])).shape)
    (2, 3)
    """
    preprocess, core = halves_of(model)
    for layer in preprocess.cross_fitted[:1]:
        if not layer.usage.is_trained:
            warnings.warn(
                f"split got an untrained model with {layer.owner}, which a call of preprocess does "
                "not cross-fit, so a row that adapt saw gets its own label. Train the whole model "
                "with kprep.Model.fit, or its core on preprocess.cross_fit(x, labels).",
                stacklevel=2,
            )
    return fuse(preprocess, core) if compact else (preprocess, core)


def halves_of(model: keras.Model) -> tuple[Preprocess, keras.Model]:
    if isinstance(model, HasHalves):
        return model.halves()
    ends = symbolic_ends(model)
    if ends is None:
        raise ValueError(
            f"split got {model!r}, whose layers it cannot see. Pass a functional model, or a "
            "Sequential one that starts with an Input."
        )
    return split_graph(*ends, model.name)


def split_graph(inputs: Nest, outputs: Nest, name: str) -> tuple[Preprocess, keras.Model]:
    graph = record(inputs, outputs)
    host, rest = with_bags_laid_out(*_partition(graph))
    _refuse_uncuttable(graph, rest)
    made_later = {value for step in rest for value in step.writes}
    wanted = [value for step in rest for value in step.reads] + values_in(graph.outputs)
    crossing = list(dict.fromkeys(value for value in wanted if value not in made_later))
    taken = {step.operation.name for step in rest}
    origins = dict(zip(values_in(graph.inputs), graph.input_names, strict=True))
    origins |= {value: step.operation.name for step in host for value in step.writes}
    named = {unused_name(origins[value].replace("/", "_"), taken): value for value in crossing}
    preprocess = Preprocess(graph, host, named, f"Model {name!r}")
    return preprocess, make_core(graph, rest, preprocess, taken, f"{name}_core")


def _partition(graph: Recording) -> tuple[list[LayerCall], list[LayerCall]]:
    # Backwards first: a layer that only moves values belongs on the host if ours follow it.
    leads_to_ours: set[Placeholder] = set()
    suited = []
    for step in reversed(graph.steps):
        operation = step.operation
        if isinstance(operation, Table):
            # Even a frozen one, which may be trained later. The host lays out its lists.
            leads_to_ours.update(step.reads)
            is_suited = False
        elif isinstance(operation, PreprocessingLayer):
            is_suited = (
                not operation.trainable_weights
                and len(step.args) == 1
                and not values_in(step.kwargs)
            )
        else:
            is_needed = bool(leads_to_ours.intersection(step.writes))
            is_suited = is_needed and only_moves_values(step)
        if is_suited:
            leads_to_ours.update(step.reads)
        suited.append(is_suited)
    on_host = set(values_in(graph.inputs))
    host: list[LayerCall] = []
    rest: list[LayerCall] = []
    for step, is_suited in zip(graph.steps, reversed(suited), strict=True):
        if is_suited and on_host.issuperset(step.reads):
            on_host.update(step.writes)
            host.append(step)
        else:
            rest.append(step)
    return host, rest


def _refuse_uncuttable(graph: Recording, rest: list[LayerCall]) -> None:
    makers = {value: step for step in rest for value in step.writes}
    for step in rest:
        layer = step.operation
        if any(value.dtype == "string" for value in step.reads):
            raise ValueError(
                f"The model cannot be split at {step.label}, which takes strings but cannot run on "
                "the host. Give strings to kprep's layers first: StringLookup, Hashing, "
                "TextVectorization or FeatureSpace."
            )
        if not isinstance(layer, PreprocessingLayer) or isinstance(layer, Table):
            continue
        is_wide = isinstance(layer, RuleLayer) and layer.needs_64_bits()
        before = next((makers[value] for value in step.reads if value in makers), None)
        needs_host = not layer.supports_jit and not getattr(layer, "sparse", False)
        if needs_host or is_wide:
            raise ValueError(
                f"The model cannot be split at {step.label}, which must run on the host but comes "
                f"after {before.label if before else 'an input that cannot'}. Put it ahead of "
                "Keras's layers, or call it outside the model."
            )
    if any(value.dtype == "string" for value in values_in(graph.outputs)):
        last = [step.label for step in graph.steps if any(v.dtype == "string" for v in step.writes)]
        raise ValueError(
            f"The model cannot be split, as {last[-1] if last else 'an input'} gives it strings as "
            "an output. Call that layer on the model's predictions instead."
        )
