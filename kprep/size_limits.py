"""Sizes past which a call is refused, before anything is allocated."""

from dataclasses import dataclass


@dataclass(slots=True)
class Limits:
    """Settable limits, shared by the whole process as `kprep.limits`.

    A traced function keeps the limits that held when it was traced.

    Attributes:
        dense_bytes: The largest dense output of one call.
        crossed_ids: The most ids that one cross of list features may make.
    """

    dense_bytes: int = 4 * 2**30
    crossed_ids: int = 100_000_000


limits = Limits()
