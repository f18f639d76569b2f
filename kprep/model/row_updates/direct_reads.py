"""A core for torch, whose first layers skip the checks that Keras makes at each call.

With no compiler, those checks cost several times what reading and joining a batch's rows does.
"""

from collections.abc import Sequence
from typing import cast

import keras

from kprep.layers.embedding.table import Table
from kprep.model.cores import make_core
from kprep.model.preprocess import Preprocess, core_dtype
from kprep.model.recording import LayerCall, Placeholder, record, values_in
from kprep.shims import Tensor

_MOVING = (keras.layers.Concatenate, keras.layers.Flatten, keras.layers.Reshape)


class DirectCore:
    """Runs the tables that read the core's inputs, and what joins their rows, and then the rest.

    Attributes:
        core: The model whose results it gives.
    """

    def __init__(self, preprocess: Preprocess, core: keras.Model) -> None:
        self.core = core
        self._inputs = list(preprocess.outputs.values())
        graph = record(core.input, core.output, preprocess.pack(self._inputs), lambda *_: False)
        ready = {value for value in self._inputs if not value.sparse}
        self._first: list[tuple[LayerCall, list[Placeholder], Placeholder]] = []
        later = []
        for step in graph.steps:
            if ready.issuperset(step.reads) and _needs_no_checks(step):
                output = cast(Placeholder, step.outputs)
                self._first.append((step, step.reads, output))
                ready.add(output)
            else:
                later.append(step)
        wanted = {value for step in later for value in step.reads} | {*values_in(graph.outputs)}
        made = [*self._inputs, *(output for *_, output in self._first)]
        crossing = {f"direct_{x.number}": x for x in made if x in wanted}
        self._between = preprocess.with_packs((), crossing)
        taken = {step.operation.name for step in later}
        self._rest = make_core(graph, later, self._between, taken, core.name)

    def __call__(self, tensors: Sequence[Tensor], training: bool | None) -> Tensor:
        known = {}
        for value, x in zip(self._inputs, tensors, strict=True):
            is_ready = value.sparse or (keras.ops.is_tensor(x) and "int" in value.dtype)
            known[value] = (
                x if is_ready else keras.ops.convert_to_tensor(x, core_dtype(value.dtype))
            )
        for step, reads, output in self._first:
            layer, given = step.operation, [known[value] for value in reads]
            if isinstance(layer, Table):
                known[output] = layer(*given, **step.kwargs)
            else:
                x = given[0] if isinstance(step.args[0], Placeholder) else given
                # torch.nn.Module's own call, which runs the hooks around `forward`.
                known[output] = super(keras.layers.Layer, layer).__call__(x)  # type: ignore[misc]
        between = [known[value] for value in self._between.outputs.values()]
        return self._rest(self._between.pack(between), training=training)


def _needs_no_checks(step: LayerCall) -> bool:
    """Masks, activity losses and casts are Keras's to see to."""
    layer = step.operation
    if getattr(layer, "activity_regularizer", None) or values_in(step.kwargs) or not step.args:
        return False
    if isinstance(layer, Table):
        return bool(step.kwargs.get("is_grid"))
    if type(layer) is keras.layers.Embedding:
        return not layer.mask_zero
    return type(layer) in _MOVING and all(x.dtype == layer.compute_dtype for x in step.reads)
