"""Walks any source of data for `adapt`, a batch at a time and without its labels."""

import enum
import itertools
import numbers
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import tensorflow as tf

from kprep.columns import Column
from kprep.columns.tables import check_columns
from kprep.data import sources
from kprep.data.collating import loader_batches
from kprep.data.distributed import JoinedBatches, undistributed
from kprep.shims.frameworks import framework_of

_SCALARS_A_BATCH = 4096


class VectorMeaning(enum.Enum):
    """What a source's element of rank 1 is."""

    COLUMN = "one value from each of many rows"
    ROW = "the values of one row"
    UNSIZED = "either, but of no fixed length, so not a row of features"


@dataclass
class Labelled:
    """A batch that came with its labels."""

    x: object
    y: object


@dataclass
class Batches:
    """A source's batches, and their number if it is known."""

    elements: Iterable[object]
    count: int | None
    vector: VectorMeaning

    def __iter__(self) -> Iterator[object]:
        return iter(self.elements)

    def vector_of(self, batch: object) -> VectorMeaning:
        is_series = hasattr(batch, "__arrow_c_stream__") or hasattr(batch, "__arrow_c_array__")
        return VectorMeaning.COLUMN if is_series else self.vector


def batches_of(
    data: Any,
    steps: int | None,
    owner: str,
    lists_hold_batches: bool = False,
    columns: Sequence[str] | None = None,
    keeps_labels: bool = False,
) -> Batches:
    """Reads data in memory as one batch, and anything else that iterates as a stream of them.

    Args:
        steps: The most elements to take from a stream.
        lists_hold_batches: Whether a list of arrays is a stream, as for Keras's numeric layers.
        columns: The columns to read from an Arrow or Ray dataset, or None for all.
        keeps_labels: Whether a stream's `(x, y)` element is given as `Labelled`, and not as `x`.
    """
    if steps is not None and (not isinstance(steps, numbers.Integral) or steps < 1):
        raise ValueError(f"{owner} got steps={steps!r}. Pass a positive integer, or None.")
    if isinstance(data, tf.data.Dataset):
        return _from_tf_data(data, steps, owner, keeps_labels)
    if sources.is_table_source(data):
        return _from_table_source(data, steps, owner, columns)
    data = undistributed(data, owner)
    if not is_stream(data) and not (lists_hold_batches and _is_list_of_batches(data)):
        return Batches([data], 1, VectorMeaning.COLUMN)
    count = length_of(data)
    is_endless = data.is_endless if isinstance(data, JoinedBatches) else is_py_dataset(data)
    if steps is None and is_endless and count is None:
        raise _endless(owner)
    elements = all_batches(data, owner)
    from_loader = is_loader(data)

    def without_labels(element: object) -> object:
        # Keras's lookups read any other source's list of arrays as rows.
        is_rows = isinstance(element, list) and not (from_loader or lists_hold_batches)
        return element if is_rows else _taken(parts_of(element, from_loader), keeps_labels)

    return Batches(
        # Not `map`, which would take a StopIteration from within for the end of the data.
        (without_labels(element) for element in itertools.islice(elements, steps)),
        min((n for n in (count, steps) if n is not None), default=None),
        VectorMeaning.COLUMN if from_loader else VectorMeaning.ROW,
    )


def _taken(parts: tuple[object, ...], keeps_labels: bool) -> object:
    return Labelled(*parts[:2]) if keeps_labels and len(parts) > 1 else parts[0]


def parts_of(element: object, from_loader: bool) -> tuple[object, ...]:
    """A stream's element as `(x,)`, `(x, y)` or `(x, y, sample_weight)`.

    A tuple is that already. So is a short list, as a `DataLoader` makes, if it holds batches and
    not rows or records.
    """
    if isinstance(element, tuple) and element:
        return element
    if not isinstance(element, list) or not 1 <= len(element) <= 3 or _are_records(element):
        return (element,)
    ends = element[0], element[-1]
    has_batch = any(isinstance(end, Mapping) or _has_axes(end) for end in ends)
    # torch collates strings into a tuple.
    has_strings = from_loader and isinstance(ends[0], tuple)
    return tuple(element) if has_batch or has_strings else (element,)


def _are_records(items: list[Any]) -> bool:
    if not all(isinstance(item, Mapping) for item in items):
        return False
    values = (value for item in items for value in item.values())
    has_scalar = not all(isinstance(v, list | tuple | Mapping) or _has_axes(v) for v in values)
    return has_scalar or (len(items) > 1 and not items[0].keys().isdisjoint(items[-1]))


def _has_axes(x: object) -> bool:
    return isinstance(x, pa.Array | pa.ChunkedArray) or len(getattr(x, "shape", ())) > 0


def is_stream(data: object) -> bool:
    if isinstance(data, tf.data.Dataset | pa.RecordBatchReader) or is_py_dataset(data):
        return True
    if sources.is_table_source(data):
        return True
    in_memory = (
        isinstance(data, list | tuple | range | str | bytes | Mapping | Column)
        or framework_of(data) is not None
        or any(hasattr(data, name) for name in ("__array__", "__arrow_c_stream__", "tocoo"))
    )
    return not in_memory and isinstance(data, Iterable)


def is_loader(data: object) -> bool:
    """Whether `data` gives whole batches, as a `DataLoader` or a `PyDataset` does."""
    if isinstance(data, JoinedBatches):
        return True
    loaders = sys.modules.get("torch.utils.data")
    return (loaders is not None and isinstance(data, loaders.DataLoader)) or is_py_dataset(data)


def is_py_dataset(data: object) -> bool:
    return isinstance(data, sys.modules["keras"].utils.PyDataset)


def _py_dataset_batches(data: Any, owner: str) -> Iterator[object]:
    """A `PyDataset`'s batches. If it has no length, a StopIteration from it is its end."""
    count = length_of(data)
    for index in itertools.count() if count is None else range(count):
        try:
            batch = data[index]
        except StopIteration as error:
            if count is None:
                return
            raise _stopped_early(owner, index, count) from error
        yield batch


def all_batches(data: Any, owner: str) -> Iterator[object]:
    """A stream's elements. A StopIteration from within looks like its end, but for its length."""
    if is_py_dataset(data):
        yield from _py_dataset_batches(data, owner)
        return
    count, done = None if isinstance(data, Iterator) else length_of(data), 0
    for element in loader_batches(data):
        yield element
        done += 1
    if count is None or done >= count:
        return
    if _has_exact_length(data):
        raise _stopped_early(owner, done, count)
    warnings.warn(str(_stopped_early(owner, done, count)), stacklevel=2)


def _has_exact_length(data: Any) -> bool:
    """Whether it is read by index. The length of any other may be a guess, or count rows."""
    if is_loader(data) and not isinstance(data, JoinedBatches):
        return not isinstance(data.dataset, sys.modules["torch.utils.data"].IterableDataset)
    return isinstance(data, getattr(sys.modules.get("grain"), "MapDataset", ()))


def _stopped_early(owner: str, done: int, count: int) -> ValueError:
    return ValueError(
        f"{owner} got a dataset that stopped after {done} batches, but has {count} by its length. "
        "A StopIteration inside it, as from next() on an iterator that is used up, loses the "
        "rest. Mend that, or its length."
    )


def length_of(data: Any) -> int | None:
    """The number of a stream's elements, if it tells."""
    try:
        return data.num_batches if is_py_dataset(data) else len(data)
    except (TypeError, NotImplementedError):
        return None


def _from_tf_data(
    data: tf.data.Dataset, steps: int | None, owner: str, keeps_labels: bool
) -> Batches:
    if steps is not None:
        data = data.take(steps)
    if data.cardinality() == tf.data.INFINITE_CARDINALITY:
        raise _endless(owner)
    spec = data.element_spec
    has_labels = keeps_labels and isinstance(spec, tuple) and len(spec) > 1
    if has_labels:
        spec = spec[0]
    elif isinstance(spec, tuple):
        data, spec = data.map(lambda first, *_: first), spec[0]
    shapes = [leaf.shape for leaf in tf.nest.flatten(spec)]
    vector = (
        VectorMeaning.ROW
        if all(shape.is_fully_defined() for shape in shapes)
        else VectorMeaning.UNSIZED
    )
    if any(shape.rank == 0 for shape in shapes):
        # Python takes far longer over an element than TensorFlow does.
        is_even = vector is VectorMeaning.ROW
        data = data.batch(_SCALARS_A_BATCH) if is_even else data.ragged_batch(_SCALARS_A_BATCH)
        vector = VectorMeaning.COLUMN
    count = int(data.cardinality())
    elements = (_taken(parts, True) for parts in data) if has_labels else data
    return Batches(elements, count if count >= 0 else None, vector)


def _from_table_source(
    data: Any, steps: int | None, owner: str, columns: Sequence[str] | None
) -> Batches:
    if columns is not None:
        check_columns(columns, sources.column_names(data), owner)
    rows = sources.row_count(data)
    count = None if rows is None else -(-rows // sources.BLOCK_ROWS)
    tables = itertools.islice(sources.table_batches(data, columns=columns), steps)
    return Batches(
        tables, count if count is None else min(count, steps or count), VectorMeaning.COLUMN
    )


def _is_list_of_batches(data: object) -> bool:
    if not isinstance(data, list | tuple) or not data:
        return False
    return len(getattr(parts_of(data[0], False)[0], "shape", ())) > 0


def _endless(owner: str) -> ValueError:
    return ValueError(f"{owner} got a dataset that never ends. Pass steps to say when to stop.")
