"""`Discretization`."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import keras
import numpy as np

from kprep.columns import Column
from kprep.kernel.arguments import check_choice, checked_size
from kprep.kernel.bucketize import Boundaries, bucketize
from kprep.layers.core import stored
from kprep.layers.core.adaptable import Adaptable
from kprep.layers.core.base import Config, Example, register
from kprep.layers.core.encoding import EncodingLayer
from kprep.plan import Reads
from kprep.shims import to_column
from kprep.stats import Quantiles
from kprep.stats.state import State


@register
class Discretization(Adaptable, EncodingLayer):
    """Puts numbers into bins, between boundaries that are given or learned by `adapt`.

    A value on a boundary goes in the bin above it. Integer and float64 input is compared exactly.
    For float32 input, the boundaries are rounded to float32.

    Args:
        bin_boundaries: Sorted numbers. There is one more bin than boundaries.
        num_bins: The number of bins to learn, each with about as many rows. A value that is
            common enough to fill a bin gets one of its own. With fewer distinct values than
            bins, the last bins stay empty.
        epsilon: The largest error in a quantile's rank, as a share of all values. Quantiles are
            exact for up to 131,072 distinct values.
        output_mode: "int" for the bins, or "one_hot", "multi_hot" or "count" to encode them.
        sparse: Whether to give the backend's sparse tensor. Not for "int" mode.
        dtype: The dtype of its vectors. Ids are always integers.
        name: The layer's name.
        missing: Where a missing value goes: "last" for the highest bin, "bin" for an extra one
            after all others, or "error". In a list it is dropped.

    Attributes:
        bin_boundaries: The given or learned boundaries.

    >>> layer = kprep.Discretization(num_bins=3)
    >>> layer.adapt([0] * 90 + [1, 2, 3, 4])
    >>> layer.bin_boundaries
    [0.5, 2.5]
    """

    encoding_name = "bins"
    lists_hold_batches = True
    stored_forms: ClassVar[stored.Forms] = {"boundaries": ("float64", 1), "rests": ("int64", 1)}

    def __init__(
        self,
        bin_boundaries: Any = None,
        num_bins: int | None = None,
        epsilon: float = 0.01,
        output_mode: str = "int",
        sparse: bool = False,
        dtype: Any = None,
        name: str | None = None,
        *,
        missing: str = "last",
        **kwargs: Any,
    ) -> None:
        super().__init__(output_mode, sparse, dtype=dtype, name=name, **kwargs)
        owner = self.owner
        if (bin_boundaries is None) == (num_bins is None):
            raise ValueError(
                f"{owner} got {'neither' if num_bins is None else 'both'} of bin_boundaries and "
                "num_bins. Pass the boundaries, or the number of bins for adapt to learn."
            )
        if not isinstance(epsilon, int | float | np.floating) or not 0 < epsilon <= 1:
            raise ValueError(f"{owner} got epsilon={epsilon!r}. Pass a share above 0, up to 1.")
        check_choice(owner, "missing", missing, ("last", "bin", "error"))
        self.num_bins = None if num_bins is None else checked_size(owner, "num_bins", num_bins)
        self.epsilon = float(epsilon)
        self.missing = missing
        self.reads = Reads("numbers", "float64" if self.dtype == "float64" else "float32")
        self._boundaries = Boundaries(self.traced_state)
        self._has_boundaries = False
        if bin_boundaries is not None:
            self.bin_boundaries = bin_boundaries

    @property
    def bin_boundaries(self) -> list[float] | None:
        return list(self._boundaries.numbers) if self._has_boundaries else None

    @bin_boundaries.setter
    def bin_boundaries(self, boundaries: Any) -> None:
        edges = _sorted_numbers(boundaries, self.owner)
        most = self.num_bins or (self.num_regular_bins if self._has_boundaries else None)
        is_vectors = self.output_mode != "int"
        if most and (
            len(edges) >= most if self.num_bins else is_vectors and len(edges) + 1 != most
        ):
            raise ValueError(
                f"{self.owner} has {most} bins, which {len(edges)} boundaries do not fit. Make a "
                "new layer for them."
            )
        self._has_boundaries = True
        self._boundaries.assign(edges)

    @property
    def num_regular_bins(self) -> int:
        return self.num_bins or len(self._boundaries.numbers) + 1

    @property
    def num_ids(self) -> int:
        return self.num_regular_bins + (self.missing == "bin")

    def rule_on_columns(self, *columns: Column) -> Column:
        if not self._has_boundaries:
            raise ValueError(
                f"{self.owner} has no boundaries yet. Call adapt first, or pass bin_boundaries."
            )
        missing_bin = self.num_regular_bins
        return bucketize(columns[0], self._boundaries, self.missing, missing_bin, self.output_mode)

    def column_names(self) -> Sequence[str]:
        edges = ["-inf", *(f"{edge:.10g}" for edge in self._boundaries.numbers), "inf"]
        ranges = [f"[{low}, {high})" for low, high in itertools.pairwise(edges)]
        return [*ranges, *["unused"] * (self.num_regular_bins - len(ranges)), "missing"]

    def probe_values(self) -> tuple[Sequence[float], Sequence[float]]:
        edges = self._boundaries.numbers
        return [edge for edge in edges if math.isfinite(edge)], edges

    def needs_64_bits(self) -> bool:
        edges = [x for x in self._boundaries.numbers if math.isfinite(x)]
        if "int64" in self.narrowing.wide.values():
            return any(abs(x) >= 2**31 for x in edges)
        with np.errstate(over="ignore"):
            return len(set(np.array(edges, np.float64).astype(np.float32))) < len(set(edges))

    def why_fixed(self) -> str | None:
        return "bin_boundaries" if self.num_bins is None else None

    def new_state(self) -> State:
        # However many bins there are, the error stays a small part of one.
        return Quantiles(min(self.epsilon, 1 / self.num_regular_bins), self.owner)

    def prepare(self, state: Quantiles) -> Callable[[], None]:
        boundaries = state.boundaries(self.num_regular_bins)
        if self._has_boundaries and list(boundaries) != self.bin_boundaries:
            fix = "Keep the old boundaries, or train the model anew."
            self.usage.warn_of_new_ids(self.owner, "moves its boundaries", fix)
        return lambda: setattr(self, "bin_boundaries", boundaries)

    def learned_arrays(self) -> dict[str, np.ndarray]:
        if not self._has_boundaries:
            return {}
        # With the part that float64 rounds off a wide integer.
        edges = self._boundaries.numbers
        rests = [x - int(float(x)) if isinstance(x, int) else 0 for x in edges]
        return {"boundaries": np.array(edges, np.float64), "rests": np.array(rests, np.int64)}

    def restore(self, arrays: dict[str, np.ndarray]) -> None:
        rounded, rests = arrays["boundaries"].tolist(), arrays["rests"].tolist()
        pairs = list(zip(rounded, rests, strict=False))
        if len(rounded) != len(rests) or not all(
            math.isfinite(x) and float(int(x) + rest) == x for x, rest in pairs if rest
        ):
            raise stored.damaged(self.owner, "its boundaries and their rests do not agree")
        edges = [int(x) + rest if rest else x for x, rest in pairs]
        if edges != self.bin_boundaries:
            self.bin_boundaries = edges

    @classmethod
    def examples(cls) -> Sequence[Example]:
        return [
            Example(cls([0, 1.5]), [-1.0, 1.5, 0.25]),
            Example(cls(num_bins=3, output_mode="one_hot", missing="bin"), [4, None, 9, 1, 4]),
            Example(cls([2], output_mode="count"), [[1.0, 3.0, 4.0], [], [2.0]]),
        ]

    def get_config(self) -> Config:
        names = ("bin_boundaries", "num_bins", "epsilon", "missing")
        return {**super().get_config(), **{name: getattr(self, name) for name in names}}

    @classmethod
    def from_checked_config(cls, config: Config) -> Self:
        boundaries = keras.saving.deserialize_keras_object(config.get("bin_boundaries"))
        if boundaries is None or config.get("num_bins") is None:
            return super().from_checked_config({**config, "bin_boundaries": boundaries})
        if stored.VERSION_KEY not in config:
            # Keras may learn fewer boundaries than were asked for, and is then that much narrower.
            config = {**config, "num_bins": len(boundaries) + 1}
        layer = super().from_checked_config({**config, "bin_boundaries": None})
        layer.bin_boundaries = boundaries
        return layer


def _sorted_numbers(boundaries: Any, owner: str) -> tuple[float, ...]:
    """The boundaries as Python numbers, whose integers are exact at any size."""
    if not isinstance(boundaries, list | tuple):
        column = to_column(boundaries, owner)
        is_whole = column.missing is None and not column.is_strings
        boundaries = column.values.tolist() if is_whole and column.values.ndim == 1 else [None]
    edges = tuple(x.item() if isinstance(x, np.generic) else x for x in boundaries)
    if not all(isinstance(x, int | float) and not math.isnan(x) for x in edges):
        raise ValueError(f"{owner} got bin_boundaries that are not a flat list of numbers.")
    for low, high in itertools.pairwise(edges):
        if high < low:
            raise ValueError(f"{owner} got the boundary {high} after {low}. Sort bin_boundaries.")
    return edges
