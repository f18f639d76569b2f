"""Runs a plan on a graph's tensors, which writes its nodes."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import cast

import keras
import numpy as np

from kprep.columns import Column
from kprep.kernel.concat import as_matrix
from kprep.kernel.encode import Ids
from kprep.kernel.ids import DROPPED, cast_checked
from kprep.kernel.layout import encoded_shape
from kprep.kernel.ops import numpy_dtype
from kprep.kernel.padding import fit_to_length
from kprep.onnx.exporting.inputs import GraphInput
from kprep.onnx.exporting.ops import GraphOps
from kprep.onnx.exporting.tensor import GraphTensor
from kprep.plan import Apply, Executor, Features, Opaque, Output, Plan, Value
from kprep.plan.executor import results_in
from kprep.settings import limits


class NotExportable(ValueError):
    """Names what has no exact ONNX form, and says why."""

    def __str__(self) -> str:
        return "{} cannot be exported to ONNX: {}".format(*self.args)


class GraphExecutor(Executor):
    """Refuses what has no exact form, and notes each layer's probes on the inputs that it reads."""

    def __init__(self, ops: GraphOps, feeds: Sequence[GraphInput]) -> None:
        super().__init__()
        self._ops, self._feeds = ops, {feed.name: feed for feed in feeds}
        # What errors name: the step being written, and the feature that each plan belongs to.
        self._place = ""
        self._features: dict[Plan, str] = {}

    def build(
        self, owner: str, run: Callable[[list[Column], Executor], dict[str, Column]]
    ) -> dict[str, GraphTensor]:
        """The outputs of `run` on the graph's inputs, with their lists padded."""
        with _refusing(owner):
            results = run([feed.column(self._ops, owner) for feed in self._feeds.values()], self)
            return {
                name: _values(fit_to_length(x, None, padding=padding_for(x.values.dtype)))
                for name, x in results.items()
            }

    def run(self, plan: Plan, inputs: Value) -> Value:
        outer = self._place
        around = self._features.get(plan, outer)
        place = self._place = f"{plan.label} in {around}" if around else plan.label
        if isinstance(plan, Features):
            self._features |= {x.plan: f"feature {x.name!r} of {place}" for x in plan.outputs}
        check_supported(plan, place)
        with _refusing(place, getattr(plan, "owner", None) or plan.label):
            result = (
                self._apply(plan, inputs) if isinstance(plan, Apply) else plan.run(inputs, self)
            )
        self._place = outer
        return result

    def _apply(self, plan: Apply, inputs: Value) -> Column | Ids:
        columns = [x for x in keras.tree.flatten(inputs) if isinstance(x, Column)]
        if plan.layer.reads.kind == "times" and any(column.is_strings for column in columns):
            raise ValueError("it takes times there as seconds since 1970. Feed it int64.")
        result = _checked(plan.run(inputs, self))
        for name in frozenset().union(*(_values(column).feeds for column in columns)):
            self._feeds[name].add_probes(*plan.layer.probe_values())
        if isinstance(result, Ids):
            return result
        # A later layer's probes say nothing about the graph's inputs.
        return result.with_values(replace(_values(result), feeds=frozenset()), result.missing)

    def encode(self, table: Features, output: Output, result: Value) -> Value:
        with _refusing(self._features[output.plan]):
            return _checked(cast("Column | Ids", super().encode(table, output, result)))

    def join(self, table: Features, parts: dict[str, Value]) -> Value:
        """As dense matrices. Joining lit cells sorts each list, which is slower in a graph."""
        dtype, matrices = numpy_dtype(table.layer.output_dtype), map(as_matrix, results_in(parts))
        values = [cast_checked(x.values, dtype, x.owner) for x in matrices]
        return _checked(Column(self._ops.concat(values, 1), table.owner))


def _values(column: Column) -> GraphTensor:
    return cast(GraphTensor, column.values)


def check_supported(plan: Plan, place: str) -> None:
    if isinstance(plan, Opaque):
        kind = type(plan.layer)
        raise NotExportable(
            place,
            f"kprep has no ONNX form for {kind.__module__}.{kind.__name__}, which declares no "
            "rule. Use layers that do, and put any others after them in a kprep.Model.",
        )
    if isinstance(plan, Apply) and (reason := plan.layer.unsupported().get("onnx")):
        raise NotExportable(place, reason)


@contextlib.contextmanager
def _refusing(place: str, owner: str | None = None) -> Iterator[None]:
    """Turns an error into a refusal that names `place`, and not `owner` once more."""
    try:
        yield
    except NotExportable:
        raise
    # The last two come from a rule that takes its values for NumPy's.
    except (ValueError, TypeError, AttributeError, OverflowError) as error:
        reason, named = str(error), f"{owner or place} "
        reason = f"it {reason.removeprefix(named)}" if reason.startswith(named) else reason
        raise NotExportable(place, reason) from error


def _checked(result: Column | Ids) -> Column | Ids:
    """`result`, if it can be dense."""
    if isinstance(result, Ids):
        how, given = result.encoding, result.column.shape
        shape, dtype = encoded_shape(given, how.mode, how.depth), how.dtype
        if how.mode == "one_hot" and len(given) > 1 and given[-1] is None:
            raise ValueError(
                'it would give a vector for each item of a list. Use output_mode="multi_hot", '
                '"count" or "int", or fix the length of the lists.'
            )
    else:
        shape, dtype = result.shape, result.values.dtype
    width = math.prod(size for size in shape if size is not None)
    if width * dtype.itemsize > limits.dense_bytes:
        raise ValueError(
            f"its output is dense there, and one row of {width:,} values is more than "
            'kprep.limits.dense_bytes. Use output_mode="int", shorter rows, or a higher limit.'
        )
    return result


def padding_for(dtype: np.dtype) -> object:
    """What fills the rows of a ragged output."""
    return {"O": "", "f": np.nan, "i": DROPPED}.get(dtype.kind, 0)
