"""Nodes that a graph runs many times, or not at all."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from kprep.onnx.exporting.builder import value_info
from kprep.onnx.exporting.tensor import GraphTensor


def loop(
    count: GraphTensor, state: Sequence[GraphTensor], step: Callable[..., Sequence[GraphTensor]]
) -> list[GraphTensor]:
    """Replaces `state` with `step(index, *state)`, `count` times. Shapes must stay as they are."""
    graph, going = count.ops.graph, count.ops.tensor(True)

    def fresh(tensors: Sequence[GraphTensor]) -> list[GraphTensor]:
        return [replace(x, name=graph.new_name()) for x in tensors]

    index, goes_on, *inner = fresh([count, going, *state])
    with graph.subgraph() as body:
        given = [x.apply("Identity") for x in (goes_on, *step(index, *inner))]
    body.input.extend(value_info(x.name, x.dtype, ()) for x in (index, goes_on))
    body.input.extend(value_info(x.name, x.dtype, None) for x in inner)
    body.output.extend(value_info(x.name, x.dtype, None) for x in given)
    results = fresh(state)
    graph.add(
        "Loop", [x.name for x in (count, going, *state)], [x.name for x in results], body=body
    )
    return results


def only_if(
    marks: GraphTensor, make: Callable[[], GraphTensor], otherwise: GraphTensor
) -> GraphTensor:
    """What `make` builds, whose nodes run only if any of a vector of `marks` is true."""
    return loop(marks.ops.longest(marks.cast(np.int64)), [otherwise], lambda *_: [make()])[0]
