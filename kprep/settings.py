"""What users can set for the whole process: `kprep.config` and `kprep.limits`."""

from dataclasses import dataclass

_ENGINES = ("auto", "tensorflow")


class Config:
    """How kprep computes, shared by the whole process as `kprep.config`.

    Attributes:
        engine: What runs an eager call. "auto" picks NumPy or TensorFlow, whichever is quicker
            for the job, and "tensorflow" always runs TensorFlow's ops. The results are the same.
    """

    __slots__ = ("engine",)

    def __init__(self) -> None:
        self.engine = "auto"

    def __setattr__(self, name: str, value: object) -> None:
        if name == "engine" and value not in _ENGINES:
            raise ValueError(f"kprep.config got engine={value!r}. Use one of {_ENGINES}.")
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        return f"Config(engine={self.engine!r})"


config = Config()


@dataclass(slots=True)
class Limits:
    """Sizes past which a call is refused before anything is allocated: `kprep.limits`.

    A traced function keeps the limits that held when it was traced.

    Attributes:
        dense_bytes: The largest dense output of one call, in bytes. 4 GiB by default.
        crossed_ids: The most ids that one cross of list features may make. 100 million by default.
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
