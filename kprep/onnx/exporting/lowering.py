"""Which function writes each kind of layer as graph nodes."""

from collections.abc import Callable
from typing import Any, TypeAlias

import keras

from kprep.onnx.exporting.fields import check_width
from kprep.onnx.exporting.graph import Graph, cannot_export

# Takes a layer and its inputs, and gives its outputs, with a `Field` in place of each tensor.
Lowering: TypeAlias = Callable[[Any, Any], Any]

LOWERINGS: dict[type, Lowering] = {}


def lowers(*kinds: type) -> Callable[[Lowering], Lowering]:
    """Makes a function the lowering of these classes. A subclass, which may compute something
    else, does not inherit it.
    """

    def register(lowering: Lowering) -> Lowering:
        LOWERINGS.update(dict.fromkeys(kinds, lowering))
        return lowering

    return register


def lower(graph: Graph, layer: Any, inputs: Any) -> Any:
    """Adds a layer's nodes."""
    outer = graph.owner
    owner = graph.owner = label_of(layer) + (outer and f" in {outer}")
    result = lowering_of(layer, owner)(layer, inputs)
    graph.owner = owner
    for field in keras.tree.flatten(result):
        check_width(field)
    graph.owner = outer
    return result


def lowering_of(layer: Any, owner: str) -> Lowering:
    kind = type(layer)
    if kind not in LOWERINGS:
        raise cannot_export(
            owner,
            f"kprep has no ONNX form for {kind.__module__}.{kind.__name__}. Use kprep's own "
            "layers, and put any others after them in a kprep.Model.",
        )
    return LOWERINGS[kind]


def label_of(layer: Any) -> str:
    return f"{type(layer).__name__} {layer.name!r}"
