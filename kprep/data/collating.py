"""`collate`, and the batches of a `DataLoader` that was left to torch's own."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from kprep.columns.numbers import exact_floats
from kprep.columns.transposed import Transposed, marked_as_transposed
from kprep.shims import framework_of, shim, to_column

_OWNER = "kprep.collate"


def collate(rows: Sequence[Any]) -> Any:
    """Makes a batch of a torch `DataLoader`'s rows, as its `collate_fn`.

    Unlike torch's own, it keeps each row's list in its row, whatever its length, and takes None.
    Records become a dict of lists, in which a key that only some of them have is a missing value.

    Args:
        rows: Each is an input, `(input, label)` or `(input, label, weight)`. An input is a record,
            a value, a list or an array; or, ahead of a label, a tuple with one for each of a
            model's inputs. Labels and weights that are numbers become torch tensors.

    >>> x, y = kprep.collate([({"tags": ["a", "b"]}, 1), ({"tags": ["c"]}, 0)])
    >>> x, y.tolist()
    ({'tags': [['a', 'b'], ['c']]}, [1, 0])
    """
    if not isinstance(rows, list | tuple) or not rows:
        raise ValueError(
            f"{_OWNER} got a {type(rows).__name__} that is no list of rows. Give the DataLoader a "
            "batch_size, or leave out collate_fn if its dataset gives whole batches."
        )
    if not isinstance(rows[0], tuple) or hasattr(rows[0], "_fields"):
        return _inputs(rows)
    inputs, *targets = _parts(rows)
    if len(targets) > 2:
        raise ValueError(
            f"{_OWNER} got tuples of {len(rows[0])}. Give (input, label) or (input, label, "
            "weight), with several inputs in a dict."
        )
    return (_inputs(inputs), *map(_targets, targets))


def _parts(rows: Sequence[Any]) -> list[Sequence[Any]]:
    for place, row in enumerate(rows):
        if not isinstance(row, tuple) or len(row) != len(rows[0]):
            raise ValueError(
                f"{_OWNER} got a tuple of {len(rows[0])} as row 0, and none like it as row "
                f"{place}. Give every row the same form."
            )
    return list(zip(*rows, strict=True))


def _columns(rows: Sequence[Any]) -> dict[Any, list[Any]] | None:
    """The values by key, if the rows are records."""
    records = [row._asdict() if hasattr(row, "_fields") else row for row in rows]
    # A row of a DataFrame is a Series, with names for its values.
    records = [row.to_dict() if _is_named_series(row) else row for row in records]
    if not any(isinstance(record, Mapping) for record in records):
        return None
    if not all(isinstance(record, Mapping) for record in records):
        raise TypeError(f"{_OWNER} got records beside other things. Make every row a dict.")
    names = dict.fromkeys(name for record in records for name in record)
    return {name: [record.get(name) for record in records] for name in names}


def _is_named_series(row: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(row, pandas.Series)


def _inputs(rows: Sequence[Any]) -> Any:
    columns = _columns(rows)
    if columns is not None:
        return {name: _values(column) for name, column in columns.items()}
    if all(isinstance(row, tuple) and len(row) == len(rows[0]) > 0 for row in rows):
        return Transposed(map(_inputs, _parts(rows)))
    return _values(rows)


def _values(rows: Sequence[Any]) -> list[Any]:
    """Plain rows, which nothing can take for a transposed batch."""
    return [
        np.asarray(row) if framework_of(row) else list(row) if isinstance(row, tuple) else row
        for row in rows
    ]


def _targets(rows: Sequence[Any]) -> Any:
    columns = _columns(rows)
    if columns is not None:
        return {name: _targets(column) for name, column in columns.items()}
    if isinstance(rows[0], tuple):
        return tuple(map(_targets, _parts(rows)))
    column = to_column(_values(rows), f"{_OWNER}, in the labels or weights,")
    if column.splits:
        raise ValueError(f"{column.owner} got lists of unequal length. Pad them to one length.")
    if column.is_strings:
        return np.array(rows, object)
    if column.missing is not None:
        column = column.with_values(
            np.where(column.missing, np.nan, exact_floats(column.values, column.owner))
        )
    return shim("torch").from_column(column)


def loader_batches(source: Iterable[Any]) -> Iterable[Any]:
    """The elements of a stream, with what torch's own collate has transposed marked as such."""
    loaders = sys.modules.get("torch.utils.data")
    if loaders is None or getattr(source, "collate_fn", None) is not loaders.default_collate:
        return source
    return map(_with_input_marked, source)


def _with_input_marked(element: Any) -> Any:
    # torch makes a list of an (x, y) pair. Lists among the labels are a model's outputs.
    if type(element) is list and 1 <= len(element) <= 3 and not isinstance(element[0], str | bytes):
        return [marked_as_transposed(element[0]), *element[1:]]
    return marked_as_transposed(element)
