"""`adapt` and `transform` on Ray Data. They use the caller's Ray, and never start their own."""

import importlib
import pickle
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from kprep.columns import sources
from kprep.layers.adaptable import Adaptable
from kprep.ray_encode import Encoder, input_names, recipe_of
from kprep.ray_gather import gatherer
from kprep.shims.batches import Vector

Names = str | Sequence[str]
_ROWS_A_TASK = 2**18


def adapt(layer: Any, dataset: Any, column: Names | None = None) -> None:
    """Fits a layer or a `FeatureSpace` in one pass over a Ray dataset, as its `adapt` would.

    Workers gather a state for each block, and the driver merges each as it arrives. A block
    that Ray computes again counts once. If the job fails, the layer stays as it was.

    Args:
        layer: Any of kprep's layers that has `adapt`.
        dataset: A `ray.data.Dataset`.
        column: The column to learn from, or a list of them to read as one table. By default,
            those that a `FeatureSpace` names, or else all.
    """
    owner = "kprep.ray.adapt"
    ray = _ray_for(dataset, owner)
    if not isinstance(layer, Adaptable):
        raise TypeError(
            f"{owner} got a {type(layer).__name__}, which it cannot adapt. Pass one of kprep's "
            "lookups, TextVectorization, Normalization, Discretization or FeatureSpace."
        )
    state = layer._checked_new_state()
    column = _input_columns(layer, column, owner)
    gather = gatherer(state, column, owner, ray.cloudpickle)
    results = _selected(dataset, _listed(column), owner).map_batches(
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
    layer._learn_from(state)
    layer.reset_state()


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
    ray = _ray_for(dataset, owner)
    sources.check_batch_size(batch_size, owner)
    kept, column = _listed(keep) or [], _input_columns(layer, column, owner)
    recipe = recipe_of(layer, owner, ray.cloudpickle)
    encode = Encoder(recipe, column, kept, output, owner)
    inputs = _listed(column)
    dataset = _selected(dataset, None if inputs is None else [*inputs, *kept], owner)
    schema = dataset.schema(fetch_if_missing=False)
    if schema is not None:
        sources.check_columns(kept, schema.names, owner)
        if isinstance(schema.base_schema, pa.Schema):
            # Mistakes show now, and not in a worker's traceback when the dataset is first used.
            encode.check(schema.base_schema.empty_table().select(schema.names))
    return dataset.map_batches(
        encode.encode, batch_size=batch_size, batch_format="pyarrow", **map_options
    )


def _ray_for(dataset: Any, owner: str) -> Any:
    try:
        importlib.import_module("ray.data")
    except ImportError as error:
        raise ImportError(f'{owner} needs Ray Data. Run: pip install "kprep[ray]"') from error
    if not sources.is_ray_dataset(dataset):
        raise TypeError(
            f"{owner} got a {type(dataset).__name__}. Pass a ray.data.Dataset, or use the layer "
            "itself on data in this process."
        )
    return importlib.import_module("ray")


def _listed(names: Names | None) -> list[str] | None:
    return None if names is None else [names] if isinstance(names, str) else list(names)


def _input_columns(layer: Any, column: Names | None, owner: str) -> str | list[str] | None:
    names = input_names(layer)
    if names is not None:
        if column is not None:
            raise ValueError(
                f"{owner} got column={column!r}, but {layer.name!r} names its own columns. Leave "
                "it out."
            )
        return names
    if _listed(column) == []:
        raise ValueError(f"{owner} got an empty list of columns. Name one, or pass None for all.")
    return column if isinstance(column, str) else _listed(column)


def _selected(dataset: Any, names: list[str] | None, owner: str) -> Any:
    """Lets Ray read only these columns. Tasks check them if Ray would have to compute to tell."""
    schema = dataset.schema(fetch_if_missing=False)
    if names is None or schema is None:
        return dataset
    sources.check_columns(names, schema.names, owner)
    return dataset.select_columns(list(dict.fromkeys(names)))


def _rows_a_task(dataset: Any, ray: Any) -> int | None:
    """Bundles small blocks in memory, whose tasks would cost more than their statistics do."""
    rows = sources.row_count(dataset)
    if not rows:
        return None
    cpus = max(1, int(ray.cluster_resources().get("CPU", 1)))
    share = min(_ROWS_A_TASK, -(-rows // cpus))
    return share if 2 * rows <= share * dataset.num_blocks() else None


def _check_shape(layer: Any, schema: pa.Schema, column: str | list[str] | None) -> None:
    """Refuses the shapes that the layer's own `adapt` does, which its state cannot know."""
    if input_names(layer) is None:
        empty = schema.empty_table()
        data = empty[column] if isinstance(column, str) else empty
        layer._read_batch(data, Vector.COLUMN)
