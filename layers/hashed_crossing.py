"""`HashedCrossing`."""

from collections.abc import Sequence
from typing import Any

from kprep.columns import Column, Shape
from kprep.kernel.arguments import checked_size
from kprep.kernel.cross import cross_columns, crossed_shape
from kprep.layers.core.base import Config, Example, register
from kprep.layers.core.encoding import EncodingLayer
from kprep.layers.core.tensors import narrowest_id_dtype
from kprep.plan import Reads


@register
class HashedCrossing(EncodingLayer):
    """Crosses two or more features, and hashes each combination into a bin.

    Call it on a list or tuple of features, or on a table of them. Each holds integers or strings:
    one a row, or a list a row. Lists give each row's Cartesian product, the last feature varying
    fastest. A missing value crosses as the empty string, and in a list it is dropped.

    Args:
        num_bins: The number of bins.
        output_mode: "int" for the bins, "one_hot" for a vector each, or "multi_hot" or "count"
            for a vector a row.
        sparse: Whether to give the backend's sparse tensor. It has no effect in "int" mode.
        name: The layer's name.
        dtype: The dtype of its vectors. Ids are always integers.

    >>> layer = kprep.HashedCrossing(num_bins=5)
    >>> keras.ops.convert_to_numpy(layer((["A", "B", "A"], [101, 101, 102]))).tolist()
    [1, 4, 3]
    """

    reads = Reads(dtype="int64", several=True)

    def __init__(
        self,
        num_bins: int,
        output_mode: str = "int",
        sparse: bool = False,
        name: str | None = None,
        dtype: Any = None,
        **kwargs: Any,
    ) -> None:
        if output_mode == "int" and dtype is None:
            dtype = "int64"
        sparse = sparse and output_mode != "int"
        super().__init__(output_mode, sparse, name=name, dtype=dtype, **kwargs)
        self.num_bins = checked_size(self.owner, "num_bins", num_bins)

    @property
    def num_ids(self) -> int:
        return self.num_bins

    def ids_shape(self, shapes: Sequence[Shape]) -> Shape:
        return crossed_shape(shapes, self.output_mode, self.owner)

    def rule_on_columns(self, *columns: Column) -> Column:
        dtype = narrowest_id_dtype(self.num_bins - 1)
        return cross_columns(columns, self.num_bins, self.output_mode, dtype)

    @classmethod
    def examples(cls) -> Sequence[Example]:
        return [
            Example(cls(5), ([3, 1, 10**9], [-2, 0, 7])),
            Example(cls(6, "one_hot"), (["a", "b", None], [101, 101, 102])),
            Example(cls(9, "count"), ([[1, 2], [], [3]], [["x"], ["y"], ["x", "z"]])),
        ]

    def get_config(self) -> Config:
        return {**super().get_config(), "num_bins": self.num_bins}
