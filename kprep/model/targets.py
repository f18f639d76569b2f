"""Labels and sample weights, from any container, as NumPy arrays."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from kprep.columns.features import named_columns
from kprep.columns.layout import dense_if_even, missing_of
from kprep.columns.tables import check_columns
from kprep.model.preprocess import core_dtype
from kprep.shims import to_column

_MOST_OUTPUTS = 256


def read_targets(given: Any, x: Any, rows: int, owner: str) -> Any:
    """An array of `rows` rows, or a nest of them. A string names a column of `x`."""
    if given is None:
        return None
    if isinstance(given, str):
        table = named_columns(x, owner) or {}
        check_columns([given], table, owner)
        given = table[given]
    if isinstance(given, Mapping):
        return {key: read_targets(part, x, rows, owner) for key, part in given.items()}
    if isinstance(given, list | tuple) and given and _is_nest(given, x, rows):
        return tuple(read_targets(part, x, rows, owner) for part in given)
    column = dense_if_even(to_column(given, owner))
    if column.is_strings or not column.is_dense or column.values.dtype.kind in "Mm":
        raise TypeError(
            f"{owner} got strings, dates or uneven lists. Encode them as numbers first."
        )
    if missing_of(column) is not None:
        raise ValueError(f"{owner} got a missing value. Drop such rows, or fill them.")
    values = np.atleast_1d(column.values)
    if len(values) != rows:
        raise ValueError(f"{owner} has {len(values)} rows, but x has {rows}. Give them the same.")
    # Keras would wrap a wide integer, and its losses read every label as a float.
    is_float = values.dtype.kind in "bf" or _is_too_wide(values)
    dtype = keras.config.floatx() if is_float else values.dtype
    return values.astype(dtype, copy=not values.flags.writeable)


def _is_too_wide(values: np.ndarray) -> bool:
    return bool((values.astype(core_dtype(values.dtype.name), copy=False) != values).any())


def column_names(targets: Any) -> list[str]:
    """The columns that `read_targets` would read for a nest of targets."""
    if isinstance(targets, str):
        return [targets]
    if isinstance(targets, Mapping):
        targets = list(targets.values())
    # A list of one output's rows may be long, and holds no names.
    if not isinstance(targets, list | tuple) or len(targets) > _MOST_OUTPUTS:
        return []
    return [name for part in targets for name in column_names(part)]


def is_only_names(targets: Any) -> bool:
    names = column_names(targets)
    return bool(names) and len(names) == len(keras.tree.flatten(targets))


def _is_nest(given: Any, x: Any, rows: int) -> bool:
    """Whether a list holds the targets of several outputs, not the rows of one."""
    if len(given) == rows and isinstance(given[0], list | tuple):
        return False
    if isinstance(given[0], str) and given[0] in (named_columns(x, "kprep") or ()):
        return True
    return all(
        part is None or isinstance(part, str) or np.shape(part)[:1] == (rows,) for part in given
    ) and (len(given) != rows or not all(isinstance(part, str | None) for part in given))


def class_weights(y: Any, by_class: Mapping[Any, float], sample_weights: Any) -> np.ndarray:
    """A weight for each row. As in Keras, a class that is not listed has weight 1."""
    if not isinstance(by_class, Mapping):
        raise TypeError(f"The model got class_weight={by_class!r}. Pass a dict by class index.")
    if sample_weights is not None or not isinstance(y, np.ndarray):
        raise ValueError("class_weight needs the labels of a single output, and no sample_weight.")
    if y.ndim > 1:
        y = y[..., 0] if y.shape[-1] == 1 else y.argmax(-1)
    classes, weights = np.round(y), np.ones(y.shape, keras.config.floatx())
    for label, weight in by_class.items():
        weights[classes == int(label)] = weight
    return weights
