"""A `FeatureSpace`'s plan, and the widths and column names of its outputs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import cast

import keras
import numpy as np

from kprep.columns.features import LEARNED_DTYPE, FeatureSpec
from kprep.columns.presence import presence_by_column
from kprep.layers.core.base import plan_of
from kprep.layers.core.numbers import NumberLayer
from kprep.layers.core.rules import RuleLayer
from kprep.layers.feature_space.chain import FeatureChain, layers_of
from kprep.layers.feature_space.features import Cross, Feature
from kprep.layers.feature_space.shared_tables import table_of
from kprep.plan import Apply, Chain, Features, Output, Plan
from kprep.settings import check_bytes

_BYTES_A_NAME = 64
# With one id a row, multi-hot is one-hot.
_ENCODINGS = {"one_hot": "multi_hot", "multi_hot": "multi_hot", "count": "count"}


def plan_for(
    space: keras.Layer,
    features: Mapping[str, Feature],
    crosses: Mapping[str, Cross],
    required: Sequence[str] | bool = (),
    optional: Sequence[str] | bool = (),
) -> Features:
    specs = _column_specs(space, features)
    presence = presence_by_column(specs, required, optional, space.owner)
    specs = {name: replace(spec, presence=presence[name]) for name, spec in specs.items()}
    read, crossed = [], []
    for name, feature in features.items():
        layer, own = space.preprocessors[name], tuple(specs[x.name] for x in feature.specs(name))
        _check_inputs(space, name, layer, len(own))
        plan, encoding = (
            _plan_named(layer, owner_of(space, own)),
            _ENCODINGS.get(feature.output_mode),
        )
        gives_numbers = isinstance(layers_of(layer)[-1], NumberLayer)
        read.append(Output(name, plan, own, (), encoding, gives_numbers))
    for name, cross in crosses.items():
        plan, encoding = plan_of(space.crossers[name]), _ENCODINGS.get(cross.output_mode)
        crossed.append(Output(name, plan, (), cross.feature_names, encoding))

    table = Features(space, list(specs.values()), read, crossed)
    outputs = table.outputs
    names = [output.name for output in outputs]
    if len(set(names)) < len(features) + len(space.crosses):
        raise ValueError(f"{space.owner} got a cross twice, or a feature named as one: {names}.")
    # The features of one table share a layer.
    described: dict[str, Feature | Cross] = {**features, **crosses}
    uses = {
        (id(y), table_of(x.name, described[x.name])) for x in outputs for y in layers_of(x.layer)
    }
    layers = [layer for layer, _ in uses]
    if len(set(layers)) < len(layers):
        raise ValueError(f"{space.owner} got one feature for several columns. Make one for each.")
    for name in names if space.output_mode == "concat" else ():
        if (features[name] if name in features else crosses[name]).output_mode == "int":
            raise ValueError(
                f"{space.owner} cannot join the plain ids of {name!r} to other features. Give "
                'it output_mode="one_hot", or the space output_mode="dict".'
            )
    return table


def declared_columns(table: Features) -> dict[str, list[str]]:
    """The `required` and `optional` of a space's config, where it has any."""
    declared: dict[str, list[str]] = {}
    for spec in table.specs:
        if spec.presence:
            declared.setdefault(spec.presence, []).append(spec.name)
    return declared


def owner_of(space: keras.Layer, specs: Sequence[FeatureSpec]) -> str:
    """How errors name a feature: by its columns."""
    names = " and ".join(repr(spec.name) for spec in specs)
    return f"{space.owner}, column{'s' * (len(specs) > 1)} {names},"


def _plan_named(layer: keras.Layer, owner: str) -> Plan:
    if isinstance(layer, FeatureChain):
        return Chain(layer, lambda inner: _plan_named(inner, owner))
    plan = plan_of(layer)
    return Apply(layer, owner) if isinstance(plan, Apply) else plan


def _check_inputs(space: keras.Layer, name: str, layer: keras.Layer, count: int) -> None:
    first = plan_of(layer).flattened()[0]
    if isinstance(first, Apply) and count > 1 and not first.layer.reads.several:
        raise ValueError(
            f"{space.owner} got {count} columns for {name!r}, but {first.label} takes one. Make "
            "a feature for each."
        )


def _column_specs(space: keras.Layer, features: Mapping[str, Feature]) -> dict[str, FeatureSpec]:
    """Each column once, in a dtype that suits every feature that reads it."""
    specs: dict[str, FeatureSpec] = {}
    for name, feature in features.items():
        for spec in feature.specs(name):
            other = specs.setdefault(spec.name, spec)
            dtypes = {spec.dtype, other.dtype} - {LEARNED_DTYPE}
            if other.dtype == LEARNED_DTYPE:
                specs[spec.name] = spec
            if spec.shape != other.shape or ("string" in dtypes and len(dtypes) > 1):
                raise ValueError(
                    f"{space.owner} would read column {spec.name!r} as {other.dtype} of shape "
                    f"{other.shape}, and for {name!r} as {spec.dtype} of shape {spec.shape}. Give "
                    "it features that take the same kind of value."
                )
            if len(dtypes) > 1:
                # Where one feature needs whole numbers the column holds them, and floats would
                # round the large ones.
                whole = [dtype for dtype in dtypes if "int" in dtype]
                dtype = np.result_type(*(whole or dtypes)).name
                specs[spec.name] = FeatureSpec(spec.name, dtype, spec.shape)
    return specs


def width_of(table: Features, output: Output) -> int | None:
    if output.encoding:
        return cast(keras.Layer, table.layer).embedded.width(output.name) or table.num_ids(output)
    if not output.specs:
        return 1
    if output.plan.needs_tensors:
        inputs = [keras.KerasTensor((None, *spec.shape), spec.dtype) for spec in output.specs]
        return output.layer(inputs if len(inputs) > 1 else inputs[0]).shape[-1]
    shapes = [(None, *spec.shape) for spec in output.specs]
    return output.layer.compute_output_shape(shapes if len(shapes) > 1 else shapes[0])[-1]


def column_names(table: Features, output: Output) -> list[str]:
    """`name=value` where a column stands for a value, else `name` and the column's number."""
    name, layer, width = output.name, layers_of(output.layer)[-1], width_of(table, output)
    if width is None:
        raise ValueError(f"The feature {name!r} has no fixed width, so its columns have no names.")
    check_bytes(_BYTES_A_NAME * width, f"The feature {name!r}", "the names of its columns")
    is_plain_id = output.encoding is None and getattr(layer, "output_mode", None) == "int"
    if is_plain_id or name in cast(keras.Layer, table.layer).embedded.features:
        values = []
    elif isinstance(layer, RuleLayer):
        values = list(layer.column_names())
    else:
        values = list(layer.get_vocabulary()) if hasattr(layer, "get_vocabulary") else []
    if width == 1 and not values:
        return [name]
    # A token that repeats, such as that of several OOV ids, is told apart by its number.
    seen: set[str] = set()
    labels = []
    for number, value in enumerate(map(str, values[:width])):
        labels.append(f"{name}={value}#{number}" if value in seen else f"{name}={value}")
        seen.add(value)
    return labels + [f"{name}#{number}" for number in range(len(labels), width)]
