"""The one form in which data passes between readers, the kernel and the shims."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from types import EllipsisType
from typing import TypeAlias

import numpy as np
import pyarrow as pa

from kprep.columns.arrays import Array, GraphArray
from kprep.columns.packed import Packed

Shape: TypeAlias = tuple[int | None, ...]
NewShape: TypeAlias = int | Sequence[int]
Index: TypeAlias = int | slice | np.ndarray | tuple[int | slice | EllipsisType | None, ...]

_PLACEHOLDERS: dict[str, str | float] = {"O": "", "f": np.nan, "M": "NaT", "m": "NaT"}


class CodedStrings:
    """Strings held as codes into their distinct values, so each is worked on once.

    As in an Arrow dictionary, `distinct` may hold a string twice. Strings made by `of` are coded
    only when the codes are first asked for.

    Attributes:
        packed: Every string in order, if they were made by `of`.
    """

    __slots__ = ("_coded", "_objects", "packed", "shape")
    dtype = np.dtype(object)

    def __init__(self, distinct: pa.Array, codes: np.ndarray) -> None:
        self._coded: tuple[pa.Array, np.ndarray] | None = (distinct, codes)
        self._objects: np.ndarray | None = None
        self.packed: Packed | None = None
        self.shape: tuple[int, ...] = codes.shape

    @classmethod
    def of(
        cls, packed: Packed, shape: NewShape, objects: np.ndarray | None = None
    ) -> "CodedStrings":
        """`objects` are the same strings, if Python holds them too."""
        strings = cls.__new__(cls)
        strings._coded, strings._objects, strings.packed = None, objects, packed
        strings.shape = np.empty(len(packed), "V0").reshape(shape).shape
        return strings

    def _parts(self) -> tuple[pa.Array, np.ndarray]:
        if self._coded is None:
            assert self.packed is not None
            distinct, codes = self.packed.coded()
            self._coded = (distinct, codes.reshape(self.shape))
        return self._coded

    @property
    def distinct(self) -> pa.Array:
        return self._parts()[0]

    @property
    def codes(self) -> np.ndarray:
        return self._parts()[1]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def reshape(self, shape: NewShape) -> "CodedStrings":
        if self._coded is None and self.packed is not None:
            return CodedStrings.of(self.packed, shape, self._objects)
        return CodedStrings(self.distinct, self.codes.reshape(shape))

    def __getitem__(self, index: Index) -> "CodedStrings":
        if isinstance(index, tuple) and index == (..., None):
            return self.reshape((*self.shape, 1))
        mask = index if isinstance(index, np.ndarray) and index.dtype == bool else None
        if mask is not None and mask.shape == self.shape and self.packed is not None:
            kept = self.packed.array.filter(mask.ravel())
            return CodedStrings.of(Packed(kept, self.packed.gap), -1)
        return CodedStrings(self.distinct, self.codes[index])

    def in_use(self) -> "CodedStrings":
        """Without the distinct strings that no code stands for, as a filter leaves them."""
        is_used = np.bincount(self.codes.ravel(), minlength=len(self.distinct)) > 0
        return CodedStrings(self.distinct.filter(is_used), (np.cumsum(is_used) - 1)[self.codes])

    def fewest(self) -> tuple[pa.Array, np.ndarray]:
        """The fewest strings to work on, and each value's place among them, flat."""
        distinct, codes = self.distinct, self.codes.ravel()
        # A slice of a long column keeps all of its distinct strings.
        if len(distinct) > len(codes):
            return distinct.take(codes), np.arange(len(codes))
        return distinct, codes

    def map(self, function: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Applies an elementwise `function` of a flat object array."""
        if self._objects is not None:
            return function(self._objects).reshape(self.shape)
        strings, places = self.fewest()
        return function(strings.to_numpy(zero_copy_only=False)).take(places).reshape(self.shape)

    def decode(self) -> np.ndarray:
        return self.map(lambda strings: strings)


def decoded(values: Array) -> Array:
    """Coded strings as an object array. Any other values are given back."""
    return values.decode() if isinstance(values, CodedStrings) else values


def placeholder(dtype: np.dtype) -> str | float:
    """What stands in `Column.values` where a value is missing."""
    return _PLACEHOLDERS.get(dtype.kind, 0)


@dataclass(slots=True)
class Column:
    """Values and their layout: dense, ragged or sparse.

    Attributes:
        values: All of a dense column, the flat values of a ragged one, or the stored values
            of a sparse one. Known strings may also be `CodedStrings` or an eager tf tensor.
        owner: The layer or column to name in an error.
        missing: Marks values that only hold a place (0, NaN or ""). None if there are none,
            though floats may still hold NaN.
        splits: Row splits of each ragged axis, outermost first.
        indices: Coordinates of a sparse column's values, one row each.
        dense_shape: A sparse column's sizes: ints, or tf scalars where unknown.
        from_lists: The last axis came from lists, though they may all be of one length.
        is_categorical: The source declared categories: a pandas or Polars categorical, or an
            Arrow dictionary.
        time_zone: The zone of times that all had one. The values are on its wall clock.
        names: The names of a table's columns that were read as the last axis.

    The last three are what the source declared. They stay while values are only moved, and
    `with_values` drops them.
    """

    values: Array
    owner: str = "kprep"
    missing: Array | None = None
    splits: tuple[Array, ...] = ()
    indices: Array | None = None
    dense_shape: tuple[int | GraphArray, ...] = ()
    from_lists: bool = False
    is_categorical: bool = False
    time_zone: str | None = None
    names: tuple[Hashable, ...] | None = None

    def __setstate__(self, state: tuple[None, dict[str, object]]) -> None:
        # Slots have no class-level default for the fields that an older pickle lacks.
        Column.__init__(self, np.empty(0))
        for name, value in state[1].items():
            setattr(self, name, value)

    @property
    def is_sparse(self) -> bool:
        return self.indices is not None

    @property
    def is_dense(self) -> bool:
        return self.indices is None and not self.splits

    @property
    def is_strings(self) -> bool:
        dtype = self.values.dtype
        return dtype.kind == "O" if isinstance(dtype, np.dtype) else dtype.name == "string"

    @property
    def is_in_numpy(self) -> bool:
        """Whether the values are NumPy's or coded strings, and so no framework's tensor."""
        return isinstance(self.values, (np.ndarray, CodedStrings))

    @property
    def is_blank(self) -> bool:
        """Whether it is known to hold no value, so that its dtype says nothing."""
        if not self.is_in_numpy:
            return False
        if self.missing is not None:
            return bool(self.missing.all())
        if isinstance(self.values, np.ndarray) and self.values.dtype.kind == "f":
            return bool(np.isnan(self.values).all())
        return self.values.size == 0

    @property
    def shape(self) -> Shape:
        """Sizes, with None for those that are ragged or not yet known."""
        if self.indices is not None:
            return tuple(size if isinstance(size, int) else None for size in self.dense_shape)
        if not self.splits:
            return tuple(self.values.shape)
        edges = self.splits[0].shape[0]
        rows = None if edges is None else edges - 1
        return (rows, *[None] * len(self.splits), *self.values.shape[1:])

    def with_values(self, values: Array, missing: Array | None = None) -> "Column":
        """The same layout around other values."""
        return Column(
            values,
            self.owner,
            missing,
            self.splits,
            self.indices,
            self.dense_shape,
            self.from_lists,
        )

    def rearranged(self, values: Array, missing: Array | None) -> "Column":
        """As `with_values`, for the same values in other places."""
        column = self.with_values(values, missing)
        column.is_categorical, column.time_zone = self.is_categorical, self.time_zone
        if self.names is not None and values.shape[-1:] == (len(self.names),):
            column.names = self.names
        return column

    def owned_by(self, owner: str) -> "Column":
        column = self.rearranged(self.values, self.missing)
        column.owner = owner
        return column

    def reshape(self, shape: NewShape) -> "Column":
        """Reshapes known values, and their missing marks with them."""
        missing = None if self.missing is None else self.missing.reshape(shape)
        return self.rearranged(self.values.reshape(shape), missing)

    def indexed(self, index: Index) -> "Column":
        """Indexes the values, and their missing marks with them."""
        missing = None if self.missing is None else self.missing[index]
        return self.rearranged(self.values[index], missing)
