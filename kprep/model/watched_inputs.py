"""A model's host half as `check`, `inspect` and `score` see it: features over its inputs."""

import collections
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

import keras

from kprep.columns import Column, Table
from kprep.columns.features import FeatureSpec, named_columns, read_features
from kprep.columns.presence import REQUIRED
from kprep.data import file_inputs
from kprep.data.batches import Batches, batches_of
from kprep.layers import DateDifference, FeatureSpace
from kprep.layers.core.adaptable import Adaptable
from kprep.layers.core.base import PreprocessingLayer, plan_of
from kprep.layers.core.profiles import Profile
from kprep.layers.core.rules import RuleLayer
from kprep.layers.feature_space.parts import SpacePart
from kprep.layers.feature_space.watching import ROWS_A_TRIAL, Subject, Watched, encoding_of
from kprep.model.preprocess import Preprocess
from kprep.model.recording import LayerCall, Placeholder
from kprep.shims import to_column

_CELLS_A_TRIAL = 2**23


def subject_of(preprocess: Preprocess, required: Collection[str] = ()) -> Subject:
    specs, owner = preprocess.specs, preprocess.owner
    names = [spec.name for spec in specs]
    needed = [replace(spec, presence=REQUIRED) for spec in specs if spec.name in required]

    def check_required(table: Any) -> None:
        if needed:
            read_features(table, needed, owner, to_column)

    def read(table: Any) -> dict[str, Column]:
        return dict(zip(names, preprocess.read(table), strict=True))

    def encode(table: Any) -> None:
        check_required(table)
        preprocess.encode(preprocess.read(table))

    def batches(data: Any) -> Batches:
        data = file_inputs.for_model(data, preprocess, ())
        return batches_of(data, None, owner, columns=names if preprocess.is_named else None)

    cells = sum(math.prod(n or 1 for n in x.shape[1:]) for x in preprocess.outputs.values())
    return Subject(
        owner,
        specs,
        read,
        encode,
        lambda: _features(preprocess),
        batches,
        lambda data: _as_table(preprocess, data),
        max(1, min(ROWS_A_TRIAL, _CELLS_A_TRIAL // max(cells, 1))),
        check_required,
    )


def _as_table(preprocess: Preprocess, data: Any) -> Any:
    """An array for each input, under their names."""
    specs, table = preprocess.specs, named_columns(data, preprocess.owner)
    if table is not None and (preprocess.is_named or specs[0].name in table):
        return data
    if len(specs) == 1:
        is_matrix = isinstance(table, Table)
        owner = f"{preprocess.owner}, input {specs[0].name!r},"
        part = preprocess.origin.lined_up(to_column(data, owner)) if is_matrix else data
        return data if isinstance(data, Mapping) else Table([specs[0].name], lambda _: part)
    is_listed = isinstance(data, list | tuple) and len(data) == len(specs)
    return Table([spec.name for spec in specs], data.__getitem__) if is_listed else data


def _features(preprocess: Preprocess) -> list[Watched]:
    """Those of its spaces, then one for each other layer that reads an input, or for the input."""
    specs = dict(zip(preprocess.inputs, preprocess.specs, strict=True))
    features = []
    for space, given in _spaces(preprocess.steps):
        for one in space.watched_features():
            if all(given.get(spec.name) in specs for spec in one.specs):
                features.append(replace(one, specs=tuple(specs[given[x.name]] for x in one.specs)))
    readers = list(_readers(preprocess.steps, specs))
    uses = collections.Counter(id(layers[-1]) for _, layers, _ in readers)
    for spec, layers, width in readers:
        # A layer that reads several inputs does not say which of them it learned from.
        adapted = _adapted(layers[-1]) if uses[id(layers[-1])] == 1 else {}
        description = {"encoding": encoding_of(layers, [spec]), "width": width}
        features.append(Watched(spec.name, (spec,), layers, description, adapted))
    read = {spec.name for one in features for spec in one.specs}
    times = _read_as_times(preprocess.steps)
    for value, spec in specs.items():
        if spec.name not in read:
            # A layer of several dates describes none of them, so one of a single date stands in.
            layers = [DateDifference(since="1970-01-01", name="date")] if value in times else []
            description = {"encoding": encoding_of((), [spec]), "width": (1, *spec.shape)[-1]}
            features.append(Watched(spec.name, (spec,), layers, description))
    return _with_distinct_names(features)


def _spaces(steps: Sequence[LayerCall]) -> list[tuple[FeatureSpace, dict[str, Placeholder]]]:
    """Each call of a space, with its input. One with embeddings is on the host in parts."""
    calls: list[tuple[FeatureSpace, dict[str, Placeholder]]] = []
    for step in steps:
        layer = step.operation
        if isinstance(layer, FeatureSpace | SpacePart) and isinstance(step.args[0], Mapping):
            space, given = cast(FeatureSpace, layer.plan.layer), dict(step.args[0])
            for other, known in calls:
                if other is space and all(known.get(k, x) is x for k, x in given.items()):
                    known.update(given)
                    break
            else:
                calls.append((space, given))
    return calls


def _read_as_times(steps: Sequence[LayerCall]) -> set[Placeholder]:
    rules = (step for step in steps if isinstance(step.operation, RuleLayer))
    return {value for step in rules if step.operation.reads.kind == "times" for value in step.reads}


def _readers(
    steps: Sequence[LayerCall], specs: Mapping[Placeholder, FeatureSpec]
) -> Iterator[tuple[FeatureSpec, list[keras.Layer], int | None]]:
    """Follows each input as far as a layer that learned or gives ids, or else the last one."""
    paths: dict[Placeholder, tuple[FeatureSpec, list[keras.Layer]]] = {
        value: (spec, []) for value, spec in specs.items()
    }
    passed_on = set()
    for step in steps:
        if len(step.reads) != 1 or step.reads[0] not in paths or len(step.writes) != 1:
            continue
        (spec, layers), output = paths[step.reads[0]], step.writes[0]
        is_ours = isinstance(step.operation, PreprocessingLayer)
        added = [x.layer for x in plan_of(step.operation).flattened()] if is_ours else []
        if not all(isinstance(layer, RuleLayer) for layer in added):
            continue
        passed_on.add(step.reads[0])
        ends = [place for place, layer in enumerate(added) if _is_described(layer)]
        if ends:
            yield spec, [*layers, *added[: ends[0] + 1]], (1, *output.shape[1:])[-1]
        else:
            paths[output] = spec, [*layers, *added]
    for value, (spec, layers) in paths.items():
        if layers and value not in passed_on:
            yield spec, layers, (1, *value.shape[1:])[-1]


def _is_described(layer: keras.Layer) -> bool:
    return isinstance(layer, Adaptable) or hasattr(type(layer), "num_ids")


def _adapted(layer: keras.Layer) -> Profile:
    figures = layer.adapted_profile() if isinstance(layer, Adaptable) else {}
    # Values that each came once are a list of them, which says nothing of their shares.
    return {} if "sketch" in figures and figures["distinct"] >= figures["values"] else figures


def _with_distinct_names(features: list[Watched]) -> list[Watched]:
    named: dict[str, Watched] = {}
    for one in features:
        name = one.name
        while name in named:
            name += f"/{one.layer.name if one.layer else 'input'}"
        named[name] = replace(one, name=name)
    return list(named.values())
