"""`HashedCrossing`."""

from collections.abc import Sequence
from typing import Any

from kprep.columns import Column, Shape, as_table
from kprep.kernel.arguments import checked_size
from kprep.kernel.cross import cross_columns, crossed_shape
from kprep.layers.core.base import register
from kprep.layers.core.encoding import EncodingLayer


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

    >>> layer = kprep.HashedCrossing(num_bins=5)
    >>> keras.ops.convert_to_numpy(layer((["A", "B", "A"], [101, 101, 102]))).tolist()
    [1, 4, 3]
    """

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
    def _depth(self) -> int:
        return self.num_bins

    @property
    def _vector_is_row(self) -> bool:
        return False

    def _features(self, inputs: Any) -> list[Any]:
        if isinstance(inputs, list | tuple):
            features = list(inputs)
        else:
            table = as_table(inputs)
            features = [inputs] if table is None else list(table.values())
        if len(features) < 2:
            raise ValueError(
                f"{self.owner} got a {type(inputs).__name__} that is not two or more features. "
                "Call it on a list or tuple of them, as in layer((a, b))."
            )
        return features

    def _input_shape(self, inputs: Any) -> list[Shape]:
        return [self._shape_of(x) for x in self._features(inputs)]

    def _ids_shape(self, shapes: Sequence[Shape]) -> Shape:
        return crossed_shape(shapes, self.output_mode, self.owner)

    def _ids(self, *columns: Column) -> Column:
        return cross_columns(columns, self.num_bins, self.output_mode, self._ids_dtype)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "num_bins": self.num_bins}
