"""`kprep.ray.transform`, and the task that encodes a batch."""

import importlib
import warnings
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

import keras
import pyarrow as pa

from kprep.columns import Column
from kprep.columns.tables import check_columns
from kprep.columns.write import arrow_columns
from kprep.data import sources
from kprep.layers.core.base import plan_of
from kprep.layers.core.cross_fitting import cross_fitted_within
from kprep.plan import Executor, as_columns
from kprep.ray.inputs import Names, input_columns, listed, ray_for, selected
from kprep.ray.recipes import built, recipe_of

if TYPE_CHECKING:
    from ray.data import Dataset

_ROWS_FIRST = Executor(has_rows_first=True)


def transform(
    layer: keras.Layer,
    dataset: "Dataset",
    keep: Names = (),
    *,
    column: Names | None = None,
    output: str = "features",
    batch_size: int = 4096,
    **map_options: Any,
) -> "Dataset":
    """Encodes a Ray dataset, and gives a lazy one. Each worker builds the layer once.

    Args:
        layer: A `FeatureSpace` or any other layer, as it is now: a later `adapt` has no effect.
        dataset: A `ray.data.Dataset`.
        keep: Columns to carry over with their rows, such as labels and keys. Ray may reorder
            blocks, so match rows by these and not by position.
        column: The column to encode, or a list of them to read as one table. By default, those
            that a `FeatureSpace` names, or else all but `keep`.
        output: The name of the encoded column. A dict of outputs keeps its own names.
        batch_size: The rows that a worker encodes at once.
        **map_options: Passed to `Dataset.map_batches`, such as `num_cpus` or `memory`.

    Example:
        ```python
        encoded = kprep.ray.transform(space, ray.data.read_parquet("sales"), keep=["sold"])
        encoded.write_parquet("encoded")
        ```
    """
    owner = "kprep.ray.transform"
    ray = ray_for(dataset, owner)
    sources.check_batch_size(batch_size, owner)
    kept, column = listed(keep) or [], input_columns(layer, column, owner)
    recipe = recipe_of(layer, owner, ray.cloudpickle)
    for inner in cross_fitted_within(layer)[:1]:
        if inner.label.name in kept:
            warnings.warn(
                f"{owner} does not cross-fit {inner.owner}, so each row that adapt saw gets its "
                "own label. To train on these rows, pass the raw dataset to kprep.Model.fit.",
                stacklevel=2,
            )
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
        if not plan_of(built(self.recipe)).needs_tensors:
            self._check_names(self._outputs(empty))

    def _check_names(self, outputs: dict[str, Column] | dict[str, pa.Array]) -> None:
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
        result = as_columns(_ROWS_FIRST.run(plan_of(built(self.recipe)), inputs))
        outputs = result if isinstance(result, dict) else {self.output: cast(Column, result)}
        for name, output in outputs.items():
            if output.shape[:1] != (table.num_rows,):
                raise ValueError(
                    f"{self.owner} got shape {output.shape} for {name!r} from {table.num_rows} "
                    "rows. Use a layer that gives one result for each row."
                )
        return outputs
