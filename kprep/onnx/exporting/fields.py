"""A graph's counterpart of a column, and the rules that every lowering shares."""

import dataclasses
import functools
import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kprep.columns import Shape
from kprep.columns.strings import as_bytes
from kprep.kernel.ids import DROPPED
from kprep.kernel.layout import encoded_shape, is_single_column
from kprep.kernel.ops import numpy_dtype
from kprep.onnx.exporting.graph import STRING, Graph, GraphOps, Tensor
from kprep.settings import limits

_MOST_PROBES = 256


@dataclass(eq=False)
class GraphInput:
    """One input of a graph.

    Attributes:
        shape: That of one row.
        is_list: Whether rows are lists, padded to one length.
        is_nullable: Whether a second input marks its missing values, or a list's padding.
        known: Values that the layers reading it expect, for the check to try.
        edges: Values at which those layers' results change.
    """

    name: str
    dtype: np.dtype
    shape: Shape
    is_list: bool = False
    is_nullable: bool = False
    known: list[Any] = dataclasses.field(default_factory=list)
    edges: list[Any] = dataclasses.field(default_factory=list)

    @property
    def marks_name(self) -> str:
        return f"{self.name}.missing"


@dataclass(frozen=True, eq=False)
class Field:
    """Values in a graph.

    Attributes:
        missing: Marks integers and strings that only hold a place (0 or ""). Floats use NaN.
        absent: For lists, marks the places on the last axis that hold no item.
        feeds: The inputs whose values these still are.
    """

    values: Tensor
    shape: Shape
    missing: Tensor | None = None
    absent: Tensor | None = None
    feeds: tuple[GraphInput, ...] = ()

    @property
    def graph(self) -> Graph:
        return self.values.graph

    @property
    def is_strings(self) -> bool:
        return bool(self.values.dtype == STRING)

    def giving(self, values: Tensor) -> "Field":
        """A result for each value, laid out as they are."""
        return Field(values, self.shape, absent=self.absent)

    def suggest(self, known: Iterable[Any] = (), edges: Iterable[Any] = ()) -> None:
        """Names values for the export's check to try."""
        known, edges = list(known), list(edges)
        for feed in self.feeds:
            feed.known += known
            feed.edges += edges

    def raise_if(self, bad: Tensor, problem: str, then: Tensor) -> Tensor:
        return self.graph.raise_if(
            bad if self.absent is None else bad & ~self.absent, problem, then
        )


def read_feed(graph: Graph, feed: GraphInput) -> Field:
    values, shape = Tensor(graph, feed.name, feed.dtype), (None, *feed.shape)
    if not feed.is_nullable:
        return Field(values, shape, feeds=(feed,))
    marks = Tensor(graph, feed.marks_name, bool)
    if feed.dtype.kind == "f":
        values = marks.where(np.nan, values)
    elif feed.dtype == STRING:
        values = marks.where("", values)
    else:
        values = marks.where(0, values.cast(np.int64)).cast(feed.dtype)
    if feed.is_list:
        return Field(values, shape, absent=marks, feeds=(feed,))
    return Field(values, shape, None if feed.dtype.kind == "f" else marks, feeds=(feed,))


def spread(values: Sequence[Any]) -> list[Any]:
    """All of a few values, or some of many with both ends among them."""
    places = np.linspace(0, len(values) - 1, min(len(values), _MOST_PROBES))
    return [values[round(place)] for place in places.tolist()]


def is_text(token: str | bytes) -> bool:
    """Whether it is valid UTF-8, as every string in ONNX is."""
    try:
        as_bytes(token).decode()
    except UnicodeDecodeError:
        return False
    return True


def either(*marks: Tensor | None) -> Tensor | None:
    given = [one for one in marks if one is not None]
    return functools.reduce(operator.or_, given) if given else None


def require_numbers(field: Field) -> None:
    if field.is_strings:
        raise field.graph.cannot("it takes numbers, but its input holds strings. Convert them.")


def as_numbers(field: Field) -> Field:
    """The field with NaN marked as missing, or in a list as absent."""
    require_numbers(field)
    if field.values.dtype.kind != "f":
        return field
    nan = GraphOps.isnan(field.values)
    if field.absent is not None:
        return dataclasses.replace(field, absent=field.absent | nan)
    return dataclasses.replace(field, missing=nan)


def as_integers(field: Field) -> Field:
    field = as_numbers(field)
    x = field.values
    if x.dtype.kind != "f":
        return dataclasses.replace(field, values=x.cast(np.int64))
    x = GraphOps.isnan(x).where(0, x.cast(np.float64))
    whole = (x.apply("Floor") == x) & (x >= -(2.0**63)) & (x < 2.0**63)
    ids = whole.where(x, 0).cast(np.int64)
    ids = field.raise_if(~whole, "got a float that is not a whole number within int64", ids)
    return dataclasses.replace(field, values=ids)


def checked_ids(field: Field, depth: int, ignore: bool) -> Field:
    """Ids that are in `[0, depth)` or `DROPPED`."""
    field = as_integers(field)
    ids = field.values
    outside = (ids < 0) | (ids >= depth)
    if field.missing is not None:
        outside = outside | field.missing
    if not ignore:
        ids = field.raise_if(outside, f"got an id that is missing or outside [0, {depth})", ids)
    return field.giving(outside.where(DROPPED, ids))


def held_dtype(graph: Graph, name: str) -> np.dtype:
    dtype = STRING if name == "string" else numpy_dtype(name)
    if dtype.kind not in "biufO":
        raise graph.cannot(f"onnxruntime cannot give {name}. Use float32 or float16.")
    return dtype


def cast_exact(values: Tensor, dtype: np.dtype) -> Tensor:
    """Casts numbers. A float dtype may round, and any other change fails the run."""
    if dtype.kind == "f" or values.dtype == dtype:
        return values.cast(dtype)
    if dtype.kind == "b":
        low, high = 0, 1
    else:
        low, high = np.iinfo(dtype).min, min(np.iinfo(dtype).max, 2**63 - 1)
    ids = as_integers(Field(values, ())).values
    problem = f"got a value that {dtype} cannot hold"
    return values.graph.raise_if((ids < low) | (ids > high), problem, ids).cast(dtype)


def check_width(field: Field) -> None:
    width = math.prod(size for size in field.shape if size is not None)
    if width * field.values.dtype.itemsize > limits.dense_bytes:
        raise field.graph.cannot(
            f"its output is dense there, and one row of {width:,} values is more than "
            'kprep.limits.dense_bytes. Use output_mode="int", shorter rows, or a higher limit.'
        )


def encoded(
    ids: Field, output_mode: str, depth: int, dtype: np.dtype, idf: np.ndarray | None = None
) -> Field:
    """Encodes int64 ids that are in `[0, depth)` or `DROPPED`."""
    graph, x = ids.graph, ids.values
    if output_mode == "int":
        return ids.giving(cast_exact(x, dtype))
    if ids.absent is not None:
        x = ids.absent.where(DROPPED, x)
    if output_mode == "one_hot" and not is_single_column(ids.shape):
        if len(ids.shape) > 1 and ids.shape[-1] is None:
            raise graph.cannot(
                'it would give a vector for each item of a list. Use output_mode="multi_hot", '
                '"count" or "int", or fix the length of the lists.'
            )
        x = x.unsqueeze(-1)
    shape = encoded_shape(ids.shape, output_mode, depth)
    grid = x if len(shape) == 2 else x.apply("Flatten", axis=len(shape) - 1)
    summing = np.dtype(np.float32 if dtype.kind == "f" and dtype.itemsize < 8 else np.float64)
    # ScatterElements would wrap a dropped id to the last column, so it adds zero to the first.
    is_lit = grid >= 0
    vectors = graph.zeros(summing, grid.size(0), depth).apply(
        "ScatterElements",
        is_lit.where(grid, 0),
        is_lit.cast(summing),
        axis=1,
        reduction="max" if output_mode in ("one_hot", "multi_hot") else "add",
    )
    if idf is not None:
        vectors = vectors * idf
    if len(shape) != 2:
        vectors = vectors.reshape(x.shape(0, -1), depth)
    return Field(cast_exact(vectors, dtype), shape)


def encoded_by(layer: Any, ids: Field) -> Field:
    """Ids in the layer's output mode and dtype."""
    dtype = held_dtype(ids.graph, layer._output_dtype)
    idf = getattr(layer, "idf_weights", None)
    return encoded(ids, layer.output_mode, layer._depth, dtype, idf)


def padded(lists: Field, padding: Any, length: int | None = None) -> Field:
    """Moves each row's items to its front, and cuts or pads it to `length` or to the longest."""
    graph, values = lists.graph, lists.values
    sizes = values.shape()
    kept = graph.zeros(np.int64, sizes) + 1
    if lists.absent is not None:
        kept = lists.absent.where(0, kept)
    width = kept.sum(1).largest().reshape(1) if length is None else graph.vector([length])
    places = kept.apply("CumSum", 1, exclusive=1)
    # Each item's number goes to its place, and those with none to a spare column.
    places = ((kept > 0) & (places < width)).where(places, width)
    numbers = (values.apply("Size", dtype="int64").range() + 1).reshape(sizes)
    sources = graph.zeros(np.int64, values.size(0), width + 1)
    sources = sources.apply("ScatterElements", places, numbers, axis=1, reduction="add")
    sources = sources.slice(0, width, axis=1)
    items = graph.concat([[padding], values.reshape(-1)], 0).take(sources)
    return Field(items, (lists.shape[0], length), absent=sources == 0)


def padding_for(dtype: np.dtype) -> Any:
    """What fills the rows of a ragged output."""
    return {"O": "", "f": np.nan, "i": DROPPED}.get(dtype.kind, 0)
