"""The batches on which an export is compared with its layer."""

import math
import string
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from kprep.columns import Column, cast_exact
from kprep.columns.numbers import splits_of
from kprep.columns.strings import as_text, object_array
from kprep.columns.times import as_seconds
from kprep.onnx.exporting.builder import STRING, is_text
from kprep.onnx.exporting.inputs import GraphInput
from kprep.shims.numpy import known_values

# The size of an axis that the graph leaves open.
_OPEN_SIZE = 3
_MOST_VALUES = 2**20
_INTEGERS: list[object] = [
    *(0, 1, -1, 2, 2**31, 2**32 + 5, 2**53 + 1, 2**63 - 1, -(2**63)),
    # Hashing takes another path for each length of decimal text.
    *(sign * (10**power - less) for power in range(1, 19) for sign, less in ((1, 0), (-1, 1))),
]
_FLOATS: list[object] = [
    *(0.0, -0.0, 1.0, -1.0, 0.1, 2.5, 1e-30, 1e6, -1e30, 2.0**63),
    *(math.inf, -math.inf, math.nan),
]
_STRINGS: list[object] = [
    *("", " ", "None", "a\0", "\0b", "Éß İ", "日本語\u00a0\u3000", "😀\U0010ffff", "\x1c\x7f\x85"),
    f"A{string.punctuation}b",
    f" a{string.whitespace}B c-d, e ",
    # Likewise, for each range of lengths in bytes.
    *((string.ascii_letters * 4)[:n] for n in (1, 3, 4, 7, 8, 16, 17, 32, 33, 64, 65, 128, 129)),
]


@dataclass
class Probe:
    """For each feed, its values and the marks of those that are missing."""

    feeds: Sequence[GraphInput]
    values: list[np.ndarray]
    marks: list[np.ndarray]

    def __len__(self) -> int:
        return len(self.values[0])

    def __getitem__(self, rows: slice) -> "Probe":
        return Probe(self.feeds, [x[rows] for x in self.values], [x[rows] for x in self.marks])

    def inputs(self) -> dict[str, np.ndarray]:
        """What the graph is fed."""
        inputs = {}
        for feed, values, marks in zip(self.feeds, self.values, self.marks, strict=True):
            inputs[feed.name] = values
            if feed.is_nullable:
                inputs[feed.marks_name] = marks
        return inputs

    def columns(self, owner: str) -> list[Column]:
        """What the layer is given."""
        columns = []
        for feed, values, marks in zip(self.feeds, self.values, self.marks, strict=True):
            if feed.is_list:
                columns.append(Column(values[~marks], owner, splits=(splits_of((~marks).sum(1)),)))
                continue
            values = values.copy()
            if marks.any():
                values[marks] = feed.placeholder
            columns.append(Column(values, owner, marks if marks.any() else None))
        return columns


def usual_batch(feeds: Sequence[GraphInput]) -> Probe:
    """Values that the layers expect, with none missing."""
    pools = [_usual(feed) for feed in feeds]
    rows = [_rows_for(feed, pool) for feed, pool in zip(feeds, pools, strict=True)]
    return _batch(feeds, pools, max(4, *rows))


def unusual_batches(feeds: Sequence[GraphInput]) -> Iterator[Probe]:
    """For each feed in turn, its unknown, boundary and missing values beside the others' usual."""
    usual = [_usual(feed) for feed in feeds]
    for index, feed in enumerate(feeds):
        common = {"O": _STRINGS, "f": _FLOATS + _INTEGERS[:9]}.get(feed.dtype.kind, _INTEGERS)
        pools = [*usual]
        pools[index] = np.concatenate([_around_edges(feed), _held(common, feed.dtype)])
        yield _batch(feeds, pools, _rows_for(feed, pools[index]))
        if feed.is_nullable:
            batch = _batch(feeds, usual, 2**_OPEN_SIZE)
            marks = batch.marks[index].reshape(len(batch), -1)
            # Row numbers in binary: every pattern of gaps in a short list.
            marks[:] = np.arange(len(batch))[:, None] >> np.arange(marks.shape[1]) % _OPEN_SIZE & 1
            yield batch


def _usual(feed: GraphInput) -> np.ndarray:
    known = _held(feed.usual, feed.dtype)
    return known if len(known) else _held(["a", "b", "c", 0, 1, 1, 0, 1], feed.dtype)


def _around_edges(feed: GraphInput) -> np.ndarray:
    """The values at which results change, and the nearest numbers on both sides of each."""
    edges = _held(feed.edges, feed.dtype)
    if feed.dtype == STRING:
        return edges
    if feed.dtype.kind != "f":
        return _held([int(x) + step for x in edges for step in (-1, 0, 1)], feed.dtype)
    with np.errstate(all="ignore"):
        # TensorFlow takes a subnormal number for zero, so zero's neighbours are normal ones.
        tiny = np.finfo(feed.dtype).tiny
        near = [np.where(edges == 0, d * tiny, np.nextafter(edges, d * np.inf)) for d in (-1, 1)]
    return np.concatenate([edges, *near], dtype=feed.dtype)


def _held(values: Sequence[object], dtype: np.dtype) -> np.ndarray:
    """Those of `values` that `dtype` can hold."""
    if dtype == STRING:
        return object_array(
            [as_text(x) for x in values if isinstance(x, str | bytes) and is_text(x)]
        )
    numbers = [x for x in values if isinstance(x, int | float | np.integer | np.floating)]
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            return np.array(numbers, np.float64).astype(dtype)
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.array([int(x) for x in numbers if low <= x <= high], dtype)


def _row_shape(feed: GraphInput) -> list[int]:
    return [_OPEN_SIZE if size is None else size for size in feed.shape]


def _rows_for(feed: GraphInput, pool: np.ndarray) -> int:
    return math.ceil(len(pool) / max(math.prod(_row_shape(feed)), 1))


def _batch(feeds: Sequence[GraphInput], pools: list[np.ndarray], rows: int) -> Probe:
    widest = max(1, *(math.prod(_row_shape(feed)) for feed in feeds))
    rows = min(rows, max(_MOST_VALUES // widest, 2**_OPEN_SIZE))
    values = [
        np.resize(np.roll(pool, index), [rows, *_row_shape(feed)])
        for index, (feed, pool) in enumerate(zip(feeds, pools, strict=True))
    ]
    return Probe(feeds, values, [np.zeros(x.shape, bool) for x in values])


def example_batch(feeds: Sequence[GraphInput], columns: Sequence[Column]) -> Probe:
    values, marks = zip(*map(_as_fed, feeds, columns), strict=True)
    return Probe(feeds, list(values), list(marks))


def _as_fed(feed: GraphInput, column: Column) -> tuple[np.ndarray, np.ndarray]:
    owner = column.owner
    column = column.with_values(known_values(column.values), column.missing)
    if feed.dtype == np.int64:
        column = as_seconds(column)
    values = column.values
    marks = np.zeros(values.shape, bool) if column.missing is None else np.array(column.missing)
    if values.dtype.kind == "f":
        marks |= np.isnan(values)
    if column.is_sparse or not (column.is_strings == (feed.dtype == STRING) or column.is_blank):
        raise TypeError(f"{owner} got an example that is sparse or not {feed.dtype}. Convert it.")
    if marks.any() and feed.dtype.kind in "biu" and not feed.is_nullable:
        raise ValueError(
            f"{owner} has a missing value, which {feed.dtype} input cannot hold. Pass "
            f"nullable=[{feed.name!r}] to add an input that marks them."
        )
    fed = np.full(values.shape, feed.placeholder, feed.dtype)
    present = values[~marks]
    if feed.dtype == STRING:
        fed[~marks] = object_array(list(map(as_text, present)))
        if not all(map(is_text, fed.flat)):
            raise ValueError(f"{owner} holds bytes that are not UTF-8. Decode them first.")
    elif present.size:
        fed[~marks] = cast_exact(present, feed.dtype, owner)
    if not column.splits:
        return fed, marks
    splits = column.splits[0]
    return as_grid(fed, splits, feed.placeholder), as_grid(marks, splits, True)


def as_grid(items: np.ndarray, splits: np.ndarray, padding: object) -> np.ndarray:
    """Lists as rows, padded on the right."""
    lengths = np.diff(splits)
    is_item = np.arange(lengths.max(initial=0)) < lengths[:, None]
    grid = np.full(is_item.shape + items.shape[1:], padding, items.dtype)
    grid[is_item] = items
    return grid
