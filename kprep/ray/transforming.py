"""`kprep.ray.transform`, and the task that encodes a batch."""

import importlib
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from kprep.columns import Column, read_column
from kprep.columns.tables import check_columns
from kprep.columns.write import arrow_columns
from kprep.data import sources
from kprep.layers import FeatureSpace
from kprep.layers.core.base import call_with_columns, runs_on_columns
from kprep.model.recording import layers_within
from kprep.ray.inputs import Names, input_columns, listed, ray_for, selected, steps_of
from kprep.ray.recipes import built, recipe_of


def transform(
    layer: Any,
    dataset: Any,
    keep: Names = (),
    *,
    column: Names | None = None,
    output: str = "features",
    batch_size: int = 4096,
    **map_options: Any,
) -> Any:
    """A lazy Ray dataset of the layer's output, which each worker builds the layer once for.

    Args:
        layer: A `FeatureSpace` or any other layer, as it is now: a later `adapt` has no effect.
        dataset: A `ray.data.Dataset`.
        keep: Columns to carry over with their rows, such as labels and keys. Ray may reorder
            blocks, so match rows by these and not by position.
        column: The column to encode, or a list of them to read as one table. By default, those
            that a `FeatureSpace` names, or else all but `keep`.
        output: The name of the encoded column. A dict of outputs keeps its own names.
        batch_size: The rows that a worker encodes at once.
        map_options: Passed to `Dataset.map_batches`, such as `num_cpus` or `memory`.
    """
    owner = "kprep.ray.transform"
    ray = ray_for(dataset, owner)
    sources.check_batch_size(batch_size, owner)
    kept, column = listed(keep) or [], input_columns(layer, column, owner)
    recipe = recipe_of(layer, owner, ray.cloudpickle)
    encoder = _Encoder(recipe, column, kept, output, owner)
    inputs = listed(column)
    dataset = selected(dataset, None if inputs is None else [*inputs, *kept], owner)
    schema = dataset.schema(fetch_if_missing=False)
    if schema is not None:
        check_columns(kept, schema.names, owner)
        if isinstance(schema.base_schema, pa.Schema):
            # Mistakes show now, and not in a worker's traceback when the dataset is first used.
            encoder.check(schema.base_schema.empty_table().select(schema.names))
    return dataset.map_batches(
        encoder.encode, batch_size=batch_size, batch_format="pyarrow", **map_options
    )


@dataclass(frozen=True)
class _Encoder:
    """Encodes a table's `column` into `output`, beside the columns in `keep`."""

    recipe: bytes
    column: str | list[str] | None
    keep: list[str]
    output: str
    owner: str

    def encode(self, table: pa.Table) -> pa.Table:
        tensors = importlib.import_module("ray.data.extensions").ArrowTensorArray.from_numpy
        arrays = {}
        for name, column in self._outputs(table).items():
            arrays.update(arrow_columns(name, column, tensors))
        self._check_names(arrays)
        return pa.table({**arrays, **{name: table[name] for name in self.keep}})

    def check(self, empty: pa.Table) -> None:
        """Raises the errors that a table of this schema is sure to."""
        # Other layers need not take an empty batch.
        if all(map(runs_on_columns, layers_within(built(self.recipe)))):
            self._check_names(self._outputs(empty))

    def _check_names(self, outputs: dict[str, Any]) -> None:
        for name in set(outputs) & set(self.keep):
            raise ValueError(
                f"{self.owner} got {name!r} in keep, and has an output of that name. Keep a copy "
                "of the column under another name."
            )

    def _outputs(self, table: pa.Table) -> dict[str, Column]:
        column = self.column
        if column is None:
            names = [name for name in table.column_names if name not in self.keep]
            if not names:
                raise ValueError(f"{self.owner} got every column in keep. Pass column as well.")
            column = names[0] if len(names) == 1 else names
        names = [column] if isinstance(column, str) else column
        check_columns([*names, *self.keep], table.column_names, self.owner)
        inputs = table[column] if isinstance(column, str) else table.select(names)
        result = _called(built(self.recipe), inputs, self.owner)
        outputs = result if isinstance(result, dict) else {self.output: result}
        for name, output in outputs.items():
            if output.shape[:1] != (table.num_rows,):
                raise ValueError(
                    f"{self.owner} got shape {output.shape} for {name!r} from {table.num_rows} "
                    "rows. Use a layer that gives one result for each row."
                )
        return outputs


def _called(layer: Any, inputs: pa.Table | pa.ChunkedArray, owner: str) -> Any:
    """The layer's output as a column, or a dict of them."""
    steps = steps_of(layer)
    first = steps[0]
    if isinstance(first, FeatureSpace):
        columns, steps = [first._on_host(inputs)], steps[1:]
    elif runs_on_columns(first):
        columns = [read_column(x, first.owner) for x in first._features(inputs)]
    else:
        columns = [read_column(inputs, owner)]
    for step in steps:
        if not runs_on_columns(step):
            columns = [call_with_columns(step, columns[0], owner)]
            continue
        if getattr(step, "_vector_is_row", False):
            # To such a layer a vector is one row's values, and here it is one value a row.
            columns = [x.reshape((-1, 1)) if len(x.shape) == 1 else x for x in columns]
        columns = [step._on_columns(columns)]
    return columns[0]
