"""`Discretization`."""

import itertools
import math
from collections.abc import Callable
from typing import Any, ClassVar

import keras
import numpy as np

from kprep.columns import Column
from kprep.kernel.arguments import check_choice, checked_size
from kprep.kernel.bucketize import Boundaries, bucketize
from kprep.layers.core import stored
from kprep.layers.core.adaptable import Adaptable
from kprep.layers.core.base import register
from kprep.layers.core.encoding import EncodingLayer
from kprep.shims import to_column
from kprep.stats import Quantiles
from kprep.stats.state import State


@register
class Discretization(Adaptable, EncodingLayer):
    """Puts numbers into bins, between boundaries that are given or learned by `adapt`.

    A bin holds its lower boundary. Integer and float64 input is compared exactly, and float32
    input with the boundaries rounded to float32.

    Args:
        bin_boundaries: Sorted numbers. There is one more bin than boundaries.
        num_bins: The number of bins of like size to learn. A value that would fill one has it
            to itself, and the others share the rest. With fewer distinct values than bins, the
            last bins stay empty.
        epsilon: The largest error in a quantile's rank. Up to 131,072 distinct values there is
            none.
        output_mode: "int" for the bins, or "one_hot", "multi_hot" or "count" to encode them.
        sparse: Whether to give the backend's sparse tensor. Not for "int" mode.
        missing: Where a missing value goes: "last" for the highest bin, "bin" for an extra one
            after all others, or "error". In a list it is dropped.

    >>> layer = kprep.Discretization(num_bins=3)
    >>> layer.adapt([0] * 90 + [1, 2, 3, 4])
    >>> layer.bin_boundaries
    [0.5, 2.5]
    """

    _lists_hold_batches = True
    _stored_forms: ClassVar[stored.Forms] = {"boundaries": ("float64", 1), "rests": ("int64", 1)}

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
        self._reads = "float64" if self.dtype == "float64" else "float32"
        self._boundaries = Boundaries()
        # Held here too, so that a SavedModel finds its variables.
        self.traced_state = self._boundaries.traced_state
        self._has_boundaries = False
        if bin_boundaries is not None:
            self.bin_boundaries = bin_boundaries

    @property
    def bin_boundaries(self) -> list[float] | None:
        return list(self._boundaries.numbers) if self._has_boundaries else None

    @bin_boundaries.setter
    def bin_boundaries(self, boundaries: Any) -> None:
        edges = _sorted_numbers(boundaries, self.owner)
        most = self.num_bins or (self._num_regular_bins if self._has_boundaries else None)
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
    def _num_regular_bins(self) -> int:
        return self.num_bins or len(self._boundaries.numbers) + 1

    @property
    def _depth(self) -> int:
        return self._num_regular_bins + (self.missing == "bin")

    def _ids(self, *columns: Column) -> Column:
        if not self._has_boundaries:
            raise ValueError(
                f"{self.owner} has no boundaries yet. Call adapt first, or pass bin_boundaries."
            )
        missing_bin = self._num_regular_bins
        return bucketize(columns[0], self._boundaries, self.missing, missing_bin, self.output_mode)

    def _needs_64_bits(self) -> bool:
        edges = [x for x in self._boundaries.numbers if math.isfinite(x)]
        if self._wide_input == "int64":
            return any(abs(x) >= 2**31 for x in edges)
        with np.errstate(over="ignore"):
            return len(set(np.array(edges, np.float64).astype(np.float32))) < len(set(edges))

    def _why_fixed(self) -> str | None:
        return "bin_boundaries" if self.num_bins is None else None

    def _new_state(self) -> State:
        # However many bins there are, the error stays a small part of one.
        return Quantiles(min(self.epsilon, 1 / self._num_regular_bins), self.owner)

    def _prepare(self, state: Quantiles) -> Callable[[], None]:
        boundaries = state.boundaries(self._num_regular_bins)
        return lambda: setattr(self, "bin_boundaries", boundaries)

    def _state_arrays(self) -> dict[str, np.ndarray]:
        if not self._has_boundaries:
            return {}
        # With the part that float64 rounds off a wide integer.
        edges = self._boundaries.numbers
        rests = [x - int(float(x)) if isinstance(x, int) else 0 for x in edges]
        return {"boundaries": np.array(edges, np.float64), "rests": np.array(rests, np.int64)}

    def _load_state_arrays(self, arrays: dict[str, np.ndarray]) -> None:
        rounded, rests = arrays["boundaries"].tolist(), arrays["rests"].tolist()
        pairs = list(zip(rounded, rests, strict=False))
        if len(rounded) != len(rests) or not all(
            math.isfinite(x) and float(int(x) + rest) == x for x, rest in pairs if rest
        ):
            raise stored.damaged(self.owner, "its boundaries and their rests do not agree")
        edges = [int(x) + rest if rest else x for x, rest in pairs]
        if edges != self.bin_boundaries:
            self.bin_boundaries = edges

    def get_config(self) -> dict[str, Any]:
        names = ("bin_boundaries", "num_bins", "epsilon", "missing")
        return {**super().get_config(), **{name: getattr(self, name) for name in names}}

    @classmethod
    def _from_config(cls, config: dict[str, Any]) -> Any:
        boundaries = keras.saving.deserialize_keras_object(config.get("bin_boundaries"))
        if boundaries is None or config.get("num_bins") is None:
            return super()._from_config({**config, "bin_boundaries": boundaries})
        if stored.VERSION_KEY not in config:
            # Keras may learn fewer boundaries than were asked for, and is then that much narrower.
            config = {**config, "num_bins": len(boundaries) + 1}
        layer = super()._from_config({**config, "bin_boundaries": None})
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
