"""Tells paths from values, and reads them as a layer or a model needs."""

import os
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import pyarrow as pa

from kprep.columns.features import LEARNED_DTYPE, FeatureSpec
from kprep.data import sources
from kprep.data.file_columns import UNUSED
from kprep.data.file_paths import is_path
from kprep.data.file_tables import Files
from kprep.data.read import read
from kprep.data.saved_index import index_columns, is_unnamed_index


class ModelInputs(Protocol):
    """What a model's host half tells of its inputs."""

    @property
    def specs(self) -> Sequence[FeatureSpec]: ...
    @property
    def is_named(self) -> bool: ...
    @property
    def layers(self) -> Iterable[object]: ...
    @property
    def owner(self) -> str: ...


def as_files(x: Any, takes_values: bool = True) -> Any:
    """`x` as `Files` if it is a path or a list of them. Anything else is given back.

    Args:
        takes_values: Whether a string may be a value, such as a date. It is then a path only if
            it looks like one.
    """
    paths = x if isinstance(x, list | tuple) else [x]
    is_only_string = isinstance(x, str) and not takes_values
    return read(x) if is_only_string or (len(paths) and all(map(is_path, paths))) else x


def for_features(
    x: Any,
    specs: Sequence[FeatureSpec],
    layers: Iterable[object] = (),
    labels: Sequence[str] = (),
    untyped: Sequence[str] = (),
) -> Any:
    """For what takes columns by name. Files give those alone, in the types that were learned.

    Args:
        untyped: Further columns, to be read in the types that their values show.
    """
    x = as_files(x, takes_values=False)
    if not isinstance(x, Files):
        return x
    wanted = [*_label_specs(labels), *specs]
    typed = [spec for spec in wanted if spec.dtype != LEARNED_DTYPE]
    return x.select([*untyped, *(spec.name for spec in wanted)]).expecting(typed, layers=layers)


def for_one_input(
    x: Any,
    dtype: str | None,
    owner: str,
    name: str | None = None,
    layers: Iterable[object] = (),
    labels: Sequence[str] = (),
) -> Any:
    """For what takes values of `dtype`: the column called `name`, or else all but the labels.

    A `dtype` of None stands for any. Where text is taken, a string is text and only a path object
    names a file, unless labels are named, which only a table can hold.
    """
    first = x[0] if isinstance(x, list | tuple) and len(x) else x
    if dtype in ("string", None) and isinstance(first, str) and not labels:
        if isinstance(x, str) and is_path(x) and os.path.isfile(x):
            warnings.warn(
                f"{owner} takes text, so it reads {x!r} as one text and not as the file of that "
                f"name. For the file, pass kprep.read({x!r}) or a pathlib.Path.",
                stacklevel=2,
            )
        return x
    x = as_files(x, takes_values=not labels)
    if not isinstance(x, Files):
        return x
    if name in x.names:
        x = x.select([name, *labels])
    return x.expecting(_label_specs(set(labels) - {name}), dtype, layers)


def for_model(x: Any, model: ModelInputs, labels: Sequence[str]) -> Any:
    """For `fit`, `evaluate` and `predict`. `labels` are the columns that they name."""
    specs = model.specs
    if not model.is_named:
        return for_one_input(x, specs[0].dtype, model.owner, specs[0].name, model.layers, labels)
    x = as_files(x, takes_values=False)
    if not isinstance(x, Files):
        return x
    # The label that a layer knows may be strings, and its target encodings may need times.
    layers = list(model.layers)
    known = [name for layer in layers for name in getattr(layer, "training_columns", ())]
    untyped = [name for name in known if labels and (name in labels or name in x.names)]
    return for_features(x, specs, layers, [name for name in labels if name not in known], untyped)


def for_survey(x: Any, specs: Sequence[FeatureSpec], dropped: Iterable[str]) -> Any:
    """For `from_data`, which reads every column. Those it drops are left as text, unchecked."""
    x = as_files(x, takes_values=False)
    unread = [FeatureSpec(name, UNUSED, ()) for name in dropped]
    typed = [spec for spec in specs if spec.dtype != LEARNED_DTYPE]
    return x.expecting([*unread, *typed]) if isinstance(x, Files) else x


def saved_index(x: Any) -> list[str]:
    """The columns of a table's batches that were the index of a DataFrame."""
    if isinstance(x, pa.Table | pa.RecordBatch):
        return index_columns(x.schema)
    if isinstance(x, Files):
        named = index_columns(getattr(x.readers[0], "schema", pa.schema([])))
        return [name for name in named if name in x.names and x.selected is None]
    named = index_columns(x.schema) if isinstance(getattr(x, "schema", None), pa.Schema) else []
    return [name for name in all_columns(x) or () if name in named or is_unnamed_index(name)]


def all_columns(x: Any) -> list[str] | None:
    """Those of a streamed table, with a saved index. None for any other data."""
    return sources.column_names(x) if sources.is_table_source(x) else None


def _label_specs(labels: Iterable[str]) -> list[FeatureSpec]:
    return [FeatureSpec(name, "number", ()) for name in labels]
