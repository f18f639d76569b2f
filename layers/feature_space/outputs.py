"""A `FeatureSpace`'s plan, and the widths and column names of its outputs."""

from collections.abc import Mapping

import keras

from kprep.columns.features import FeatureSpec
from kprep.layers.core.base import plan_of
from kprep.layers.core.numbers import NumberLayer
from kprep.layers.core.rules import RuleLayer
from kprep.layers.feature_space.features import Cross, Feature
from kprep.plan import Apply, Features, Output
from kprep.settings import check_bytes

_BYTES_A_NAME = 64
# With one id a row, multi-hot is one-hot.
_ENCODINGS = {"one_hot": "multi_hot", "multi_hot": "multi_hot", "count": "count"}


def plan_for(
    space: keras.Layer, features: Mapping[str, Feature], crosses: Mapping[str, Cross]
) -> Features:
    """The features and then the crosses, each in the order of their names."""
    specs = {name: FeatureSpec(name, one.dtype, one.shape) for name, one in features.items()}
    outputs = []
    for name in sorted(features):
        layer, encoding = space.preprocessors[name], _ENCODINGS.get(features[name].output_mode)
        plan = plan_of(layer)
        if isinstance(plan, Apply):
            plan = Apply(layer, f"{space.owner}, column {name!r},")
        outputs.append(
            Output(name, plan, specs[name], (), encoding, isinstance(layer, NumberLayer))
        )
    for name in sorted(crosses):
        cross, plan = crosses[name], plan_of(space.crossers[name])
        encoding = _ENCODINGS.get(cross.output_mode)
        outputs.append(Output(name, plan, None, cross.feature_names, encoding))

    names = [output.name for output in outputs]
    if len(set(names)) < len(features) + len(space.crosses):
        raise ValueError(f"{space.owner} got a cross twice, or a feature named as one: {names}.")
    if len({id(output.layer) for output in outputs}) < len(names):
        raise ValueError(f"{space.owner} got one feature for several columns. Make one for each.")
    for name in names if space.output_mode == "concat" else ():
        if (features[name] if name in features else crosses[name]).output_mode == "int":
            raise ValueError(
                f"{space.owner} cannot join the plain ids of {name!r} to other features. Give "
                'it output_mode="one_hot", or the space output_mode="dict".'
            )
    return Features(space, list(specs.values()), outputs)


def width_of(table: Features, output: Output) -> int | None:
    if output.encoding:
        return table.num_ids(output)
    if output.spec is None:
        return 1
    shape = (None, *output.spec.shape)
    if output.plan.needs_tensors:
        return output.layer(keras.KerasTensor(shape, output.spec.dtype)).shape[-1]
    return output.layer.compute_output_shape(shape)[-1]


def column_names(table: Features, output: Output) -> list[str]:
    """`name=value` where a column stands for a value, else `name` and the column's number."""
    name, layer, width = output.name, output.layer, width_of(table, output)
    if width is None:
        raise ValueError(f"The feature {name!r} has no fixed width, so its columns have no names.")
    check_bytes(_BYTES_A_NAME * width, f"The feature {name!r}", "the names of its columns")
    if output.encoding is None and getattr(layer, "output_mode", None) == "int":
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
