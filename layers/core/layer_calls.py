"""Runs a plan as calls of its layers, which any tracer, gradient or symbolic graph can follow."""

import inspect
from typing import cast

import keras

from kprep.columns import Column
from kprep.columns.features import FeatureSpec, could_be_record
from kprep.kernel.encode import Ids
from kprep.layers.category_encoding import CategoryEncoding
from kprep.layers.core.tensors import (
    BACKEND,
    ExactTensor,
    Symbolic,
    deliver,
    holds_tensors,
    is_symbolic,
    unlinked,
)
from kprep.plan import ON_COLUMNS, Executor, Features, Output, Plan, Value
from kprep.shims import Tensor


class ChainCalls(Executor):
    """For a chain. Ids stay on the host until a layer needs a tensor, and so keep 64 bits."""

    def __init__(self, training: bool | None, mask: Value) -> None:
        super().__init__()
        self._training, self._mask = training, mask

    def run(self, plan: Plan, inputs: Value) -> Value:
        # Later layers get their masks from the tensors.
        mask, self._mask = self._mask, None
        # A backend's own tensor may be traced or carry a gradient, which a column would lose.
        if not (plan.needs_tensors or holds_tensors(inputs) or BACKEND.is_compiling()):
            return ON_COLUMNS.run(plan, inputs)
        layer = plan.layer
        takes_mask = mask is not None and "mask" in inspect.signature(layer.call).parameters
        if isinstance(inputs, Column | Ids | dict):
            inputs = deliver(inputs)
        return layer(inputs, training=self._training, **({"mask": mask} if takes_mask else {}))


class FeatureCalls(Executor):
    """For a table of features. It holds the layers that encode their ids, where Keras sees none."""

    def __init__(self, table: Features) -> None:
        super().__init__()
        self._table = table
        self._expanders: dict[tuple[str, bool], CategoryEncoding] = {}

    def run(self, plan: Plan, inputs: Value) -> Value:
        return plan.layer(inputs)

    def read_table(self, table: Features, inputs: Value) -> tuple[dict[str, Tensor], bool]:  # type: ignore[override]
        self._make_expanders()
        named = cast("dict[str, Tensor]", inputs)
        columns = {spec.name: named[spec.name] for spec in table.specs}
        given = list(columns.values())
        are_tensors = all([hasattr(x, "shape") for x in given])  # noqa: C419  For torch.compile.
        if are_tensors and could_be_record([len(x.shape) for x in given], table.specs):
            return {name: x[None] for name, x in columns.items()}, True
        return columns, False

    @BACKEND.run_while_tracing
    def _make_expanders(self) -> None:
        table = self._table
        table.hold_widths()
        for output in table.outputs:
            for sparse in {False, table.layer.sparse}:
                if output.encoding and (output.name, sparse) not in self._expanders:
                    self._expanders[output.name, sparse] = CategoryEncoding(
                        table.num_ids(output),
                        output.encoding,
                        sparse,
                        out_of_range="ignore",
                        dtype=table.layer.dtype,
                    )

    def read_feature(
        self, table: Features, output: Output, spec: FeatureSpec, column: Tensor
    ) -> Value:
        return column[:, None] if len(getattr(column, "shape", ())) == 1 else column

    def encode(self, table: Features, output: Output, result: Value) -> Value:
        # Keras has no symbolic op that joins torch's sparse tensors to dense ones.
        sparse = table.layer.sparse and not (table.is_joined and is_symbolic(result))
        if output.encoding:
            return self._expanders[output.name, sparse](result)
        is_apart = not (table.is_joined or is_symbolic(result))
        return (
            BACKEND.join_sparse([result])
            if sparse and is_apart and output.is_vector_a_row
            else result
        )

    def join(self, table: Features, parts: dict[str, Value]) -> Value:
        matrices = [keras.ops.cast(x, table.layer.output_dtype) for x in parts.values()]
        if table.layer.sparse and not is_symbolic(matrices):
            return BACKEND.join_sparse(matrices)
        return keras.ops.concatenate(matrices, -1)

    def collect(self, table: Features, parts: dict[str, Value]) -> Value:
        return parts

    def only_row(self, result: Value) -> Value:
        return keras.tree.map_structure(lambda x: x[0], result)


class OutputSpecs(Executor):
    """Gives the shapes and dtypes of a plan's outputs, and links no inner layer to a model."""

    def run(self, plan: Plan, inputs: Value) -> Value:
        return plan.layer(inputs)

    def read_table(self, table: Features, inputs: Value) -> tuple[dict[str, Symbolic], bool]:
        names = [spec.name for spec in table.specs]
        if not isinstance(inputs, dict) or not all(name in inputs for name in names):
            raise ValueError(f"{table.owner} needs an input for each of {names}, as a dict.")
        table.hold_widths()
        return inputs, False

    def read_feature(
        self, table: Features, output: Output, spec: FeatureSpec, column: Symbolic
    ) -> Value:
        is_flat = len(column.shape) == 1
        return type(column)((*column.shape, 1), column.dtype) if is_flat else unlinked(column)

    def encode(self, table: Features, output: Output, result: Symbolic) -> Value:
        sparse = table.layer.sparse and output.is_vector_a_row
        if not output.encoding:
            return ExactTensor(result.shape, result.dtype, sparse=sparse)
        shape = (result.shape[0], table.num_ids(output))
        return ExactTensor(shape, table.layer.output_dtype, sparse=sparse)

    def join(self, table: Features, parts: dict[str, Symbolic]) -> Value:
        for name, spec in parts.items():
            if len(spec.shape) != 2 or spec.shape[1] is None:
                raise ValueError(
                    f"{table.owner} cannot join {name!r}, of shape {spec.shape}, to other "
                    'features. Encode it, or use output_mode="dict".'
                )
        shape = (next(iter(parts.values())).shape[0], sum(x.shape[1] for x in parts.values()))
        return ExactTensor(shape, table.layer.output_dtype, sparse=table.layer.sparse)

    def collect(self, table: Features, parts: dict[str, Symbolic]) -> Value:
        return parts
