"""Follows new ids through a model to the weights that need a row for each, or to a refusal."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NoReturn, cast

import keras
import numpy as np

from kprep.columns import Shape
from kprep.layers import CategoryEncoding, HashedCrossing
from kprep.layers.core.base import PreprocessingLayer, plan_of
from kprep.layers.embedding.feature_layers import FeatureIds
from kprep.layers.embedding.table import Table
from kprep.layers.feature_space.outputs import width_of
from kprep.model.extending.new_tokens import Growth
from kprep.model.recording import LayerCall, Nest, Placeholder, record, values_in
from kprep.plan import Features, Output

_layers = keras.layers
# Keras's layers and ops, by the names of their classes.
_KEEP_PLACES = {"Identity", "Dropout", "Cast", "StopGradient"}
_MOVE_IDS = {"Reshape", "Flatten", "Squeeze", "ExpandDims", "GetItem", "Transpose", "RepeatVector"}
_COMPARISONS = {
    "Equal": np.equal,
    "NotEqual": np.not_equal,
    "Greater": np.greater,
    "GreaterEqual": np.greater_equal,
    "Less": np.less,
    "LessEqual": np.less_equal,
}


@dataclass
class Grown:
    """A value that holds new ids, or whose last axis has new columns.

    Attributes:
        sources: For each id or column, the old one that it stands in for.
        offset: What the value adds to each id. A table's grid adds 1.
    """

    is_ids: bool
    sources: np.ndarray
    growths: list[Growth]
    offset: int = 0

    def is_like(self, other: "Grown | None") -> bool:
        return (
            other is not None
            and (self.is_ids, *map(id, self.growths)) == (other.is_ids, *map(id, other.growths))
            and np.array_equal(self.sources, other.sources)
        )

    def at_least(self, size: int) -> np.ndarray:
        """`sources`, with the spare rows or columns that a layer of `size` still has."""
        return np.concatenate([self.sources, np.arange(len(self.sources), size)])


@dataclass
class Changes:
    """What a copy of the model needs to take the new ids.

    Attributes:
        rows: By the `id` of a weight, the old row for each of its new ones.
        sizes: By the `id` of a layer, the new values of its config. They may be none.
        is_exact: Whether every prediction is to stay as it was.
    """

    rows: dict[int, np.ndarray] = field(default_factory=dict)
    sizes: dict[int, dict[str, int]] = field(default_factory=dict)
    is_exact: bool = True


def changes_for(inputs: Nest, outputs: Nest, growths: Sequence[Growth], exact: bool) -> Changes:
    graph = record(inputs, outputs, opens=lambda operation, reads: True)
    follower = _Follower({id(growth.lookup): growth for growth in growths}, exact)
    for step in graph.steps:
        follower.follow(step)
    for value in values_in(graph.outputs):
        if (grown := follower.known.get(value)) is not None:
            _refuse(grown, "reach the model's output, which would change")
    return follower.changes


@dataclass
class _Follower:
    growths: dict[int, Growth]
    exact: bool
    known: dict[Placeholder, Grown | None] = field(default_factory=dict)
    changes: Changes = field(default_factory=Changes)
    _first_inputs: dict[int, Grown | None] = field(default_factory=dict)

    def follow(self, step: LayerCall) -> None:
        operation, given = step.operation, [self.known.get(value) for value in step.reads]
        plan = plan_of(operation) if isinstance(operation, PreprocessingLayer) else None
        if isinstance(plan, Features) and not any(given):
            result = self._through_features(plan)
            results = (
                [result[key] for key in sorted(result)] if isinstance(result, dict) else [result]
            )
        elif any(given) and self._is_same_comparison(step):
            return
        else:
            shapes = [value.shape for value in step.reads]
            results = [self._through(operation, given, shapes)]
        self.known.update(zip(step.writes, results, strict=False))

    def _is_same_comparison(self, step: LayerCall) -> bool:
        """Whether it tells of each new id what it told of the old one, as a mask's test does."""
        compare = _COMPARISONS.get(_keras_name(step.operation))
        if compare is None or len(step.reads) > 1 or len(step.args) != 2:
            return False
        grown = self.known[step.reads[0]]
        if not (grown and grown.is_ids and any(isinstance(x, int | float) for x in step.args)):
            return False
        before, after = (
            compare(
                *(
                    ids + grown.offset if isinstance(x, Placeholder) else cast(np.ndarray, x)
                    for x in step.args
                )
            )
            for ids in (grown.sources, np.arange(len(grown.sources)))
        )
        return bool(np.array_equal(before, after))

    def _through_features(self, table: Features) -> Grown | dict[str, Grown | None] | None:
        ids: dict[str, Grown | None] = {}
        parts = {}
        for output in (*table.only_crossed, *table.outputs):
            given = [ids[name] for name in output.sources] or [None]
            for plan in output.plan.flattened():
                if not isinstance(plan.layer, FeatureIds):
                    given = [self._through(plan.layer, given, [], output)]
                    continue
                # It only lays the ids out for the feature's table.
                embedded = cast(keras.Layer, table.layer).embedded.features[output.name]
                if given[0] and embedded.is_set and not embedded.options.history:
                    self._check_counted_once(given[0])
                given = [given[0] and replace(given[0], offset=1)]
            grown = ids[output.name] = given[0]
            if grown and output.encoding:
                grown = self._encoded(grown, output.encoding, table.num_ids(output))
            parts[output.name] = grown
        parts = {output.name: parts[output.name] for output in table.outputs}
        if not table.is_joined:
            return parts
        if not any(parts.values()):
            return None
        return _side_by_side([*parts.values()], [width_of(table, x) for x in table.outputs])

    def _through(
        self,
        layer: keras.Operation,
        given: list[Grown | None],
        shapes: list[Shape],
        feature: Output | None = None,
    ) -> Grown | None:
        """What a layer gives. Inside a feature the `shapes` of its inputs are not known."""
        grown = next(filter(None, given), None)
        label = f"{type(layer).__name__} {layer.name!r}"
        if _is_table(layer) or _is_dense(layer) or isinstance(layer, CategoryEncoding):
            self._check_same_as_before(layer, given[0], label)
        if grown is None:
            growth = self.growths.get(id(layer))
            if growth is None:
                return None
            ids = Grown(True, growth.sources, [growth])
            is_int = layer.output_mode == "int"
            return ids if is_int else self._encoded(ids, layer.output_mode, layer.num_ids)
        name, is_alone = _keras_name(layer), not any(given[1:])
        if is_alone and (_is_table(layer) if grown.is_ids else _is_dense(layer)):
            self._add_rows(layer, grown, label)
            return None
        if is_alone and grown.is_ids and isinstance(layer, CategoryEncoding):
            columns = self._encoded(grown, layer.output_mode, layer.num_tokens)
            self.changes.sizes[id(layer)] = {"num_tokens": len(columns.sources)}
            return columns
        if is_alone and (name in _KEEP_PLACES or (grown.is_ids and name in _MOVE_IDS)):
            return grown
        if name == "Flatten" and shapes and None not in shapes[0][1:]:
            *steps, width = cast("tuple[int, ...]", shapes[0][1:])
            count = math.prod(steps)
            if layer.data_format != "channels_first":
                return _side_by_side([grown] * count, [width] * count)
        if name == "Concatenate":
            is_last_axis = layer.axis % len(shapes[0]) == len(shapes[0]) - 1
            if is_last_axis and not any(one and one.is_ids for one in given):
                return _side_by_side(given, [shape[-1] for shape in shapes])
            if all(map(grown.is_like, given)):
                return grown
        if isinstance(layer, HashedCrossing) and all(one.is_ids for one in given if one):
            cross = label if feature is None else f"the cross {feature.name!r}"
            growths = [growth for one in given if one for growth in one.growths]
            self._inexact(growths, f"reach {cross}, where new ids fall into other bins")
            return None
        _refuse(grown, f"reach {label}, whose result they would change")

    def _check_same_as_before(self, layer: keras.Layer, grown: Grown | None, label: str) -> None:
        first = self._first_inputs.setdefault(id(layer), grown)
        one, other = (first, grown) if first else (grown, first)
        if one and not one.is_like(other):
            both = Grown(True, one.sources, one.growths + (other.growths if other else []))
            _refuse(both, f"reach {label}, which also takes other ids. Use one lookup for both")

    def _encoded(self, ids: Grown, mode: str, width: int) -> Grown:
        if mode == "multi_hot":
            self._check_counted_once(ids)
        return Grown(False, ids.at_least(width), ids.growths)

    def _check_counted_once(self, ids: Grown) -> None:
        if split := [growth for growth in ids.growths if growth.splits_a_column()]:
            self._inexact(
                split,
                "are multi-hot, and a row of the table holds several that counted once as "
                "unknown, but would now count one by one",
            )

    def _add_rows(self, layer: keras.Layer, grown: Grown, label: str) -> None:
        if layer.quantization_mode:
            _refuse(grown, f"reach {label}, which is quantized. Extend the model before that")
        sources = grown.sources
        self.changes.sizes[id(layer)] = {}
        if grown.is_ids:
            known = grown.growths[0].lookup.vocabulary_size()
            if layer.input_dim < known:
                _refuse(grown, f"reach {label}, which has {layer.input_dim} rows for {known} ids")
            sources = grown.at_least(layer.input_dim)
            self.changes.sizes[id(layer)] = {"input_dim": len(sources)}
        for weight in layer.weights:
            if weight.name in ("embeddings", "lora_embeddings_a", "kernel", "lora_kernel_a"):
                self.changes.rows[id(weight)] = sources

    def _inexact(self, growths: list[Growth], why: str) -> None:
        if self.exact:
            grown = Grown(True, growths[0].sources, growths)
            _refuse(grown, why, ", or exact=False to let the predictions for such rows change")
        self.changes.is_exact = False


def _is_table(layer: keras.Operation) -> bool:
    return isinstance(layer, Table) or type(layer).call is _layers.Embedding.call


def _is_dense(layer: keras.Operation) -> bool:
    return type(layer).call is _layers.Dense.call


def _keras_name(operation: keras.Operation) -> str:
    """The name of its class if that is Keras's, whose ops are not exported."""
    kind = type(operation)
    return kind.__name__ if kind.__module__.startswith("keras.") else ""


def _side_by_side(parts: Sequence[Grown | None], widths: Sequence[int | None]) -> Grown:
    sources, growths, start = [], [], 0
    for part, width in zip(parts, widths, strict=True):
        if width is None or (part and part.is_ids):
            _refuse(next(filter(None, parts)), "are joined to other values as plain ids")
        sources.append(start + (part.sources if part else np.arange(width)))
        growths += part.growths if part else []
        start += width
    return Grown(False, np.concatenate(sources), growths)


def _refuse(grown: Grown, why: str, other_fix: str = "") -> NoReturn:
    labels = list(dict.fromkeys(growth.label for growth in grown.growths))
    raise ValueError(
        f"extend cannot keep the predictions, as the new tokens of {', '.join(map(repr, labels))} "
        f"{why}. Pass skip={labels} to leave those vocabularies as they are{other_fix}."
    )
