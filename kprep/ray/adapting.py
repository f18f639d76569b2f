"""`kprep.ray.adapt`."""

import pickle
from types import ModuleType
from typing import TYPE_CHECKING

import pyarrow as pa

from kprep.data import sources
from kprep.data.batches import VectorMeaning
from kprep.layers.core.adaptable import Adaptable
from kprep.ray.gather import gatherer
from kprep.ray.inputs import Names, input_columns, input_names, listed, ray_for, selected

if TYPE_CHECKING:
    from ray.data import Dataset

_ROWS_A_TASK = 2**18


def adapt(
    layer: Adaptable, dataset: "Dataset", column: Names | None = None, *, label: str | None = None
) -> None:
    """Fits a layer or a `FeatureSpace` in one pass over a Ray dataset, as its `adapt` would.

    Workers gather a state for each block, and the driver merges each as it arrives. A block
    that Ray computes again counts once. If the job fails, the layer stays as it was.

    Args:
        layer: Any of kprep's layers that has `adapt`.
        dataset: A `ray.data.Dataset`.
        column: The column to learn from, or a list of them to read as one table. By default,
            those that a `FeatureSpace` names, or else all.
        label: The label's column, which target encodings need.

    Example:
        ```python
        space = kprep.FeatureSpace({"city": "string_categorical"})
        kprep.ray.adapt(space, ray.data.read_parquet("sales"))
        ```
    """
    owner = "kprep.ray.adapt"
    ray = ray_for(dataset, owner)
    if not isinstance(layer, Adaptable):
        raise TypeError(
            f"{owner} got a {type(layer).__name__}, which it cannot adapt. Pass one of kprep's "
            "lookups, TextVectorization, Normalization, Discretization or FeatureSpace."
        )
    state = layer.checked_new_state()
    column = input_columns(layer, column, owner)
    names = listed(column)
    if label is not None and (not isinstance(label, str) or label in (names or ())):
        raise ValueError(
            f"{owner} got label={label!r}. Name a column that the layer does not read."
        )
    gather = gatherer(state, column, label, owner, ray.cloudpickle)
    names = names if names is None or label is None else [*names, label]
    results = selected(dataset, names, owner).map_batches(
        gather, batch_size=_rows_a_task(dataset, ray), batch_format="pyarrow"
    )
    # Ray delivers each task's output once, however often it had to run the task.
    for table in results.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
        for result in table["state"] if table.num_rows else ():
            gathered, schema = pickle.loads(result.as_buffer())
            if isinstance(gathered, Exception):
                raise gathered
            if not state.seen:
                _check_shape(layer, schema, column)
            state.merge(gathered)
    layer.learn_from(state)
    layer.reset_state()


def _rows_a_task(dataset: "Dataset", ray: ModuleType) -> int | None:
    """Bundles small blocks in memory, whose tasks would cost more than their statistics do."""
    rows = sources.row_count(dataset)
    if not rows:
        return None
    cpus = max(1, int(ray.cluster_resources().get("CPU", 1)))
    share = min(_ROWS_A_TASK, -(-rows // cpus))
    return share if 2 * rows <= share * dataset.num_blocks() else None


def _check_shape(layer: Adaptable, schema: pa.Schema, column: str | list[str] | None) -> None:
    """Refuses the shapes that the layer's own `adapt` does, which its state cannot know."""
    if input_names(layer) is None:
        empty = schema.empty_table()
        data = empty[column] if isinstance(column, str) else empty
        layer.read_batch(data, VectorMeaning.COLUMN)
