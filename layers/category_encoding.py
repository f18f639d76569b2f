"""`CategoryEncoding`."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from kprep.columns import Column, Shape
from kprep.kernel.api import weights_for
from kprep.kernel.arguments import check_choice, checked_size
from kprep.kernel.encode import Encoding, Ids
from kprep.kernel.ids import checked_ids
from kprep.layers.core.base import Config, Example, follows_plan, register
from kprep.layers.core.encoding import EncodingLayer
from kprep.layers.core.rules import Bridge
from kprep.layers.core.tensors import BACKEND, deliver, tracer_of
from kprep.plan import ON_COLUMNS, Reads, Value
from kprep.shims import Backend, Tensor, framework_of
from kprep.shims.tensorflow import as_tensors


@register
class CategoryEncoding(EncodingLayer):
    """Encodes integer ids as one-hot, multi-hot or count vectors.

    Args:
        num_tokens: The number of ids there are, and the output's width.
        output_mode: "one_hot" adds an axis, in place of a last axis of size 1. "multi_hot" and
            "count" reduce the last axis, whose lists may differ in length.
        sparse: Whether to give the backend's sparse tensor.
        out_of_range: "raise" on an id outside `[0, num_tokens)`, or "ignore" to let it set no
            column, as for -1 padding. Under XLA, which cannot raise, it is always ignored.

    Call arguments:
        inputs: Ids, dense, ragged or sparse.
        count_weights: In "count" mode, what to add for each id in place of 1. It has the shape
            of `inputs`.

    >>> layer = kprep.CategoryEncoding(num_tokens=4, output_mode="count")
    >>> keras.ops.convert_to_numpy(layer([[0, 3, 3], [1]]))
    array([[1., 0., 0., 2.],
           [0., 1., 0., 0.]], dtype=float32)
    """

    reads = Reads(dtype="int64")
    output_modes = ("one_hot", "multi_hot", "count")

    def __init__(
        self,
        num_tokens: int | None = None,
        output_mode: str = "multi_hot",
        sparse: bool = False,
        *,
        out_of_range: str = "raise",
        **kwargs: Any,
    ) -> None:
        super().__init__(output_mode, sparse, **kwargs)
        self.num_tokens = checked_size(self.owner, "num_tokens", num_tokens)
        check_choice(self.owner, "out_of_range", out_of_range, ("raise", "ignore"))
        self.out_of_range = out_of_range
        self._ids_bridge = _IdsBridge(self, checks_narrowing=False)

    @property
    def compute_dtype(self) -> str:
        # float32 holds every id below 2**24, and lets a 1.7 through to be refused.
        return "float32" if self.num_tokens <= 2**24 else "int64"

    @property
    def num_ids(self) -> int:
        return self.num_tokens

    def rule_on_columns(self, *columns: Column) -> Column:
        ignore = self.out_of_range == "ignore"
        return checked_ids(columns[0], self.output_mode, self.num_tokens, ignore, "num_tokens")

    def probe_values(self) -> tuple[Sequence[int], Sequence[int]]:
        return range(self.num_tokens), [self.num_tokens]

    @follows_plan
    def call(self, inputs: Value, count_weights: Value = None, *, is_whole: bool = False) -> Tensor:
        if count_weights is None:
            return super().call(inputs, is_whole=is_whole)
        if self.output_mode != "count":
            raise ValueError(
                f"{self.owner} got count_weights with output_mode={self.output_mode!r}. "
                'Use output_mode="count".'
            )
        tracer = tracer_of([inputs, count_weights])
        if tracer is not None or BACKEND.tracks_gradient(count_weights):
            return self._count_natively(tracer or BACKEND, inputs, count_weights)
        ids = cast(Ids, self.plan.run(inputs, ON_COLUMNS))
        # In TensorFlow's own ops where the weights are its, as they may be under a gradient tape.
        if BACKEND.weights_are_tf and framework_of(count_weights) == "tensorflow":
            ids.column, ids.is_taped = as_tensors(ids.column), True
        ids.weights = weights_for(ids.column, count_weights)
        return deliver(ids)

    def _count_natively(self, backend: Backend, inputs: Value, weights: Tensor) -> Tensor:
        """The kernel checks the ids, and the backend adds the weights, to keep their gradient."""
        bridge = self._ids_bridge
        is_traced = backend.is_traced(inputs)
        ids = backend.call_traced(bridge, [inputs]) if is_traced else bridge.on_tensors([inputs])
        if isinstance(weights, list | tuple | np.ndarray):
            weights = backend.from_column(Column(np.asarray(weights, np.float32)))
        if not backend.is_dense(ids) or tuple(ids.shape) != tuple(weights.shape):
            raise ValueError(
                f"{self.owner} got count_weights of shape {tuple(weights.shape)} for ids of "
                f"shape {tuple(ids.shape)}. Traced weights need dense ids of the same shape; "
                'pad with -1 and pass out_of_range="ignore".'
            )
        return backend.count(ids, weights, self.num_tokens, self.output_dtype, self.sparse)

    @classmethod
    def examples(cls) -> Sequence[Example]:
        return [
            Example(cls(4, "one_hot"), [3, 0, 1]),
            Example(cls(4, "count"), [[0, 3, 3], [1], []]),
            Example(cls(5, sparse=True, out_of_range="ignore"), [[4, -1], [2, 2]]),
        ]

    def get_config(self) -> Config:
        config = super().get_config()
        return {**config, "num_tokens": self.num_tokens, "out_of_range": self.out_of_range}


class _IdsBridge(Bridge):
    """The layer's checked ids, in place of their vectors."""

    dtype, sparse = "int64", False

    def output_shape(self, shapes: Sequence[Shape]) -> Shape:
        return shapes[0]

    def largest_integer(self) -> int:
        return self.layer.num_tokens - 1

    def result(self, inputs: Sequence[Value]) -> Ids:
        ids = cast(Ids, self.layer.plan.run(inputs[0], ON_COLUMNS)).column
        if isinstance(ids.values, np.ndarray):
            # They may be the caller's own array.
            ids = ids.with_values(ids.values.copy(), ids.missing)
        return Ids(ids, Encoding("int", self.layer.num_tokens, np.dtype(np.int64)))
