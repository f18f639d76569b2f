"""`PiecewiseLinearEncoding`."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf

from kprep.columns import Array, Column
from kprep.kernel.arguments import check_choice, checked_size
from kprep.kernel.layout import is_single_column
from kprep.kernel.ops import Ops, ops_for
from kprep.layers.core import stored
from kprep.layers.core.adaptable import Adaptable
from kprep.layers.core.base import Config, Example, register
from kprep.layers.core.numbers import NumberLayer, as_floats
from kprep.layers.core.tensors import Symbolic
from kprep.plan import Reads
from kprep.settings import check_bytes
from kprep.shims import to_column
from kprep.stats.quantiles import Quantiles, cut_points
from kprep.stats.state import State, as_float64


@register
class PiecewiseLinearEncoding(Adaptable, NumberLayer):
    """Encodes a number as a thermometer: 1 for each bin below it, and the part of its own bin.

    Column k is `(x - edges[k]) / (edges[k + 1] - edges[k])`, held in [0, 1]. Unlike one-hot bins,
    this keeps the order of values, and tells apart those in one bin. All values share the edges,
    so give each column of a table a layer of its own.

    Args:
        edges: Two or more rising numbers. By default `adapt` learns them.
        num_bins: The most bins to learn, each with a like share of the values. Quantiles that
            tie are merged, which leaves fewer.
        missing: What a missing value gives: "zeros", or "flag" for a last column that marks it.
        unit_length: Whether to divide the bins by the root of their number. All of them full then
            have length 1, as a one-hot has, and do not drown a network's other inputs.

    >>> layer = kprep.PiecewiseLinearEncoding(edges=[0, 10, 30])
    >>> keras.ops.convert_to_numpy(layer([5, 15, 1000])).tolist()
    [[0.5, 0.0], [1.0, 0.25], [1.0, 1.0]]
    """

    encoding_name = "piecewise linear"
    lists_hold_batches = True
    stored_forms: ClassVar[stored.Forms] = {"edges": ("float64", 1)}
    # Also for the pickles of layers that had none.
    unit_length = False

    def __init__(
        self,
        edges: Any = None,
        num_bins: int = 48,
        *,
        missing: str = "zeros",
        unit_length: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.unit_length = bool(unit_length)
        check_choice(self.owner, "missing", missing, ("zeros", "flag"))
        self.num_bins, self.missing = checked_size(self.owner, "num_bins", num_bins), missing
        check_bytes(8 * self.num_bins, self.owner, "its edges")
        self.reads = Reads("numbers", "float64" if self.dtype == "float64" else "float32")
        self._are_edges_given = edges is not None
        self._width_is_in_use = False
        if edges is not None:
            self.restore({"edges": as_float64(to_column(edges, self.owner)).copy()})

    @property
    def edges(self) -> list[float] | None:
        """The edges that were given or learned."""
        arrays = self.learned_arrays()
        return arrays["edges"].tolist() if arrays else None

    @property
    def width(self) -> int:  # type: ignore[override]
        return self._count_bins() + (self.missing == "flag")

    @property
    def height(self) -> float:
        """What a full bin gives."""
        return self._count_bins() ** -0.5 if self.unit_length else 1.0

    def _count_bins(self) -> int:
        arrays = self.learned_arrays()
        if not arrays:
            raise ValueError(f"{self.owner} has no edges yet. Call adapt first, or pass edges.")
        return len(arrays["edges"]) - 1

    def position(self, ops: Ops, values: Array, edges: Array) -> Array:
        """How many bins each value fills, with the part of the last. A missing one fills none."""
        values = ops.where(ops.isnan(values), edges[0], values)
        # Halved, so that no difference overflows.
        halves = ops.minimum(ops.maximum(values, edges[0]), edges[-1]) / 2
        bins = ops.search(edges[1:-1] / 2, halves)
        low, high = ops.gather(edges, bins) / 2, ops.gather(edges, bins + 1) / 2
        size = ops.maximum(high - low, np.finfo(np.float64).tiny)
        return ops.cast(bins, np.float64) + (halves - low) / size

    def rule(self, ops: Ops, values: Array, /, edges: Array) -> Array:  # type: ignore[override]
        if tf.is_symbolic_tensor(values):
            self.hold_width()
        starts = np.arange(self._count_bins(), dtype=np.float64)
        beyond = self.position(ops, values, edges)[..., None] - starts
        filled = ops.minimum(ops.maximum(beyond, np.float64(0)), np.float64(1))
        if self.unit_length:
            filled = filled * np.float64(self.height)
        if self.missing != "flag":
            return filled
        return ops.concat([filled, ops.cast(ops.isnan(values), np.float64)[..., None]], -1)

    def levels(self, column: Column) -> Column:
        """The encoding in short: the number of full bins, the part of the next, and any flag."""
        ops, values = ops_for(column.values), as_floats(column, "float64")
        position = self.position(ops, values, self.learned_for(column.values)["edges"])
        full = ops.cast(ops.cast(position, np.int64), np.float64)
        flags = [ops.cast(ops.isnan(values), np.float64)] * (self.missing == "flag")
        result = ops.concat([x[..., None] for x in (full, position - full, *flags)], -1)
        is_single = column.is_dense and is_single_column(column.shape)
        return column.with_values(result[..., 0, :] if is_single else result)

    def hold_width(self) -> None:
        """Refuses from now on another number of bins, as a graph or a model has this one."""
        if not self._width_is_in_use:
            self._width_is_in_use = True

    def output_spec_for(self, inputs: list[Symbolic]) -> Symbolic:
        spec = super().output_spec_for(inputs)
        self.hold_width()
        return spec

    def why_fixed(self) -> str | None:
        return "edges" if self._are_edges_given else None

    def new_state(self) -> State:
        return Quantiles(min(0.01, 1 / self.num_bins), self.owner)

    def prepare(self, state: Quantiles) -> Callable[[], None]:
        edges = np.unique(cut_points(state, self.num_bins))
        if len(edges) == 1:
            # A constant gets one bin, next to it on the side of zero, where nothing overflows.
            (only,) = edges
            edges = np.sort([only, only / 2 if abs(only) > 1 else only + 1])
        self._check_edges(edges)
        return lambda: self.restore({"edges": edges})

    def restore(self, arrays: dict[str, np.ndarray]) -> None:
        self._check_edges(arrays["edges"])
        super().restore(arrays)

    def _check_edges(self, edges: np.ndarray) -> None:
        is_list = edges.ndim == 1 and len(edges) > 1 and np.isfinite(edges).all()
        if not is_list or (edges[1:] <= edges[:-1]).any():
            raise ValueError(
                f"{self.owner} got the edges {np.array2string(edges, threshold=10)}. Pass two or "
                "more finite numbers, each above the one before."
            )
        if self._width_is_in_use and len(edges) - 1 != self._count_bins():
            raise ValueError(
                f"{self.owner} is in a model or a traced function with {self._count_bins()} bins, "
                f"and these edges make {len(edges) - 1}. Make a new layer for them."
            )

    def column_names(self) -> Sequence[str]:
        pairs = itertools.pairwise(self.edges or ())
        return [*(f"{low:.10g} to {high:.10g}" for low, high in pairs), "missing"]

    def probe_values(self) -> tuple[Sequence[float], Sequence[float]]:
        edges = self.edges or []
        return [low / 2 + high / 2 for low, high in itertools.pairwise(edges)], edges

    def needs_64_bits(self) -> bool:
        edges = np.array(self.edges or ())
        if "int64" in self.narrowing.wide.values():
            return bool((np.abs(edges) >= 2**31).any())
        with np.errstate(over="ignore"):
            return len(np.unique(edges.astype(np.float32))) < len(edges)

    @classmethod
    def examples(cls) -> Sequence[Example]:
        return [
            Example(cls(num_bins=3, missing="flag"), [4.0, None, 9.0, 1.0, 4.5, -20.0]),
            Example(cls([0, 10, 30]), [[-5, 15], [10, 1000]]),
            Example(cls([0, 1, 2, 4, 8], missing="flag", unit_length=True), [0.5, None, 3.0, 9.0]),
        ]

    def get_config(self) -> Config:
        edges = self.edges if self._are_edges_given else None
        own = {"edges": edges, "num_bins": self.num_bins, "missing": self.missing}
        return {
            **super().get_config(),
            **own,
            **({"unit_length": True} if self.unit_length else {}),
        }
