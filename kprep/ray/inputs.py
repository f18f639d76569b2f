"""The dataset and the columns that a layer is to read."""

import importlib
from collections.abc import Sequence
from types import ModuleType
from typing import TYPE_CHECKING

import keras

from kprep.columns.tables import check_columns
from kprep.data import sources
from kprep.layers import FeatureSpace
from kprep.layers.core.base import plan_of

if TYPE_CHECKING:
    from ray.data import Dataset

Names = str | Sequence[str]


def ray_for(dataset: object, owner: str) -> ModuleType:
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


def listed(names: Names | None) -> list[str] | None:
    return None if names is None else [names] if isinstance(names, str) else list(names)


def input_columns(layer: keras.Layer, column: Names | None, owner: str) -> str | list[str] | None:
    names = input_names(layer) if isinstance(layer, keras.Layer) else None
    if names is not None:
        if column is not None:
            raise ValueError(
                f"{owner} got column={column!r}, but {layer.name!r} names its own columns. Leave "
                "it out."
            )
        return names
    if listed(column) == []:
        raise ValueError(f"{owner} got an empty list of columns. Name one, or pass None for all.")
    return column if isinstance(column, str) else listed(column)


def selected(dataset: "Dataset", names: list[str] | None, owner: str) -> "Dataset":
    """Lets Ray read only these columns. Tasks check them if Ray would have to compute to tell."""
    schema = dataset.schema(fetch_if_missing=False)
    if names is None or schema is None:
        return dataset
    check_columns(names, schema.names, owner)
    return dataset.select_columns(list(dict.fromkeys(names)))


def input_names(layer: keras.Layer) -> list[str] | None:
    """The columns that the layer reads, if it names them itself."""
    first = plan_of(layer).flattened()[0].layer
    return first.input_names if isinstance(first, FeatureSpace) else None
