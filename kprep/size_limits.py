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


def check_bytes(size: int, owner: str, purpose: str) -> None:
    """Refuses an array, other than an output, whose size an argument sets."""
    if size > limits.dense_bytes:
        raise ValueError(
            f"{owner} would need {size:,} bytes for {purpose}, more than the "
            f"{limits.dense_bytes:,} of kprep.limits.dense_bytes. Use fewer, or raise that limit."
        )
