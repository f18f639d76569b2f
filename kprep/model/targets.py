"""Labels and sample weights, from any container, as NumPy arrays."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np

from kprep.columns import Column, Shape
from kprep.columns.features import named_columns
from kprep.columns.layout import dense_if_even, missing_of
from kprep.columns.tables import check_columns
from kprep.model.classes import class_positions
from kprep.model.preprocess import Preprocess, core_dtype
from kprep.shims import to_column

_MOST_OUTPUTS = 256
# With fewer rows, a column may equal the labels by chance.
_FEWEST_TELLING_ROWS = 32


def read_targets(
    given: Any, x: Any, rows: int, owner: str, classes_of: Preprocess | None = None
) -> Any:
    """An array of `rows` rows, or a nest of them. A string names a column of `x`.

    Args:
        classes_of: The layers that may know string labels as classes.
    """
    if given is None:
        return None
    if isinstance(given, str):
        table = named_columns(x, owner) or {}
        check_columns([given], table, owner)
        given = table[given]
    if isinstance(given, Mapping):
        return {key: read_targets(part, x, rows, owner, classes_of) for key, part in given.items()}
    if isinstance(given, list | tuple) and given and _is_nest(given, x, rows):
        return tuple(read_targets(part, x, rows, owner, classes_of) for part in given)
    column = dense_if_even(to_column(given, owner))
    if column.is_strings and classes_of is not None:
        column = class_positions(column, classes_of)
    if column.is_strings or not column.is_dense or column.values.dtype.kind in "Mm":
        raise TypeError(
            f"{owner} got strings, dates or uneven lists. Encode them as numbers first. For "
            "classes, FeatureSpace.from_data(table, label=...) does that."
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


def warn_if_label_is_a_feature(
    given: Any, labels: Any, x: Any, columns: Sequence[Column], preprocess: Preprocess
) -> None:
    """Warns of an input that `given` names, or that holds the same values as `labels`."""
    inputs = {spec.name: column for spec, column in zip(preprocess.specs, columns, strict=True)}
    found = [name for name in column_names(given) if name in inputs]
    numbers = {
        name: column.values
        for name, column in inputs.items()
        if column.is_dense and not column.is_strings
    }
    if not preprocess.is_named and numbers:
        # One input, which holds a table's columns if it is a matrix.
        (matrix,) = numbers.values()
        names = list(named_columns(x, preprocess.owner) or ())
        is_table = matrix.shape[1:] == (len(names),)
        numbers = dict(zip(names, matrix.T, strict=True)) if is_table else {}
    # A lone input that equals its labels is an autoencoder's.
    if len(inputs) > 1 or len(numbers) > 1:
        leaves = [leaf for leaf in keras.tree.flatten(labels) if leaf is not None]
        found += [
            name
            for name, values in numbers.items()
            for leaf in leaves
            if _is_copy(values, leaf, is_so_named=str(getattr(given, "name", "")) == name)
        ]
    if found:
        warnings.warn(
            f"{preprocess.owner} takes the column {found[0]!r} as a feature, and it is also the "
            "label, so the model will learn to copy it. Leave it out of the inputs, as with "
            f"FeatureSpace.from_data(table, {{{found[0]!r}: None}}).",
            stacklevel=2,
        )


def _is_copy(values: np.ndarray, labels: np.ndarray, is_so_named: bool) -> bool:
    if not values.size == labels.size == len(labels) > 0 or values.dtype.kind not in "biuf":
        return False
    values, labels = values.ravel(), labels.ravel()
    dtype = labels.dtype if labels.dtype.kind == "f" else None
    with np.errstate(over="ignore"):
        # A few rows settle most columns.
        for rows in (slice(_FEWEST_TELLING_ROWS), slice(None)):
            if not np.array_equal(np.asarray(values[rows], dtype), labels[rows]):
                return False
    return is_so_named or (len(labels) >= _FEWEST_TELLING_ROWS and labels.min() < labels.max())


def with_class_weights(
    y: Any, sample_weights: Any, by_class: Mapping[Any, float], output: Shape, owner: str
) -> tuple[np.ndarray, np.ndarray]:
    """The labels, and a weight for each. As in Keras, a class that is not listed has weight 1.

    Args:
        output: The shape of the model's output, which tells one-hot labels from one for each step.
    """
    try:
        weight_of = {int(label): float(weight) for label, weight in by_class.items()}
    except (AttributeError, TypeError, ValueError):
        raise TypeError(
            f"{owner} got class_weight={by_class!r}. Pass a dict of numbers by class index."
        ) from None
    if sample_weights is not None or not isinstance(y, np.ndarray):
        raise ValueError(
            f"{owner} got class_weight, which needs the labels of a single output, and no "
            "sample_weight."
        )
    if y.ndim == 1:
        classes = y
    elif y.shape[-1] == 1:
        classes = y[..., 0]
    elif y.ndim < len(output):
        classes = y
        # Keras's losses would take the steps for classes, and average over them.
        y = y[..., None] if output[-1] == 1 else y
    else:
        classes = _hot_classes(y, owner)
    classes, weights = np.round(classes), np.ones(classes.shape, keras.config.floatx())
    for label, weight in weight_of.items():
        weights[classes == label] = weight
    return y, weights


def _hot_classes(y: np.ndarray, owner: str) -> np.ndarray:
    if (y.sum(-1) > 1.01).any():
        warnings.warn(
            f"{owner} got class_weight, and several labels a row that are not one-hot. Each row "
            "gets the weight of its largest label's position. To weigh each step, give the output "
            "an axis for the classes; otherwise pass sample_weight.",
            stacklevel=2,
        )
    return np.asarray(y.argmax(-1))
