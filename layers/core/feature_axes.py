"""Which axes of an input hold features, and how statistics line up with them."""

import math
from dataclasses import dataclass

from kprep.columns import Shape
from kprep.stats.moments import kept_axes


@dataclass(frozen=True)
class FeatureAxes:
    """The input that a `Normalization` was built for.

    Attributes:
        shape: The size of each axis that holds features, and None for the others.
    """

    axis: tuple[int, ...]
    shape: Shape
    owner: str

    @classmethod
    def of(cls, axis: tuple[int, ...], shape: Shape, owner: str) -> "FeatureAxes":
        kept = kept_axes(axis, shape, owner)
        return cls(axis, tuple(n if at in kept else None for at, n in enumerate(shape)), owner)

    @property
    def sizes(self) -> tuple[int, ...]:
        """The shape of the statistics."""
        return tuple([size for size in self.shape if size is not None])

    def lined_up(self, shape: Shape) -> list[int]:
        """The shape in which the statistics broadcast against input of `shape`."""
        sizes = self.sizes
        if math.prod(sizes) == 1:
            return []
        wanted = list(self.shape)
        while len(wanted) > len(shape) and wanted[0] is None:
            del wanted[0]
        if min(self.axis) >= 0:
            wanted += [None] * (len(shape) - len(wanted))
        differ = any(
            None not in (ours, theirs) and ours != theirs
            for ours, theirs in zip(wanted[::-1], shape[::-1], strict=False)
        )
        if len(wanted) > len(shape) or differ:
            raise self.mismatch(shape, sizes)
        return [size or 1 for size in wanted]

    def mismatch(self, shape: Shape, sizes: Shape) -> ValueError:
        return ValueError(
            f"{self.owner} has statistics of shape {tuple(sizes)} on axis={self.axis}, but got "
            f"shape {tuple(shape)}. Give it the features that it was built for."
        )
