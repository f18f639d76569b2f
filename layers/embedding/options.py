"""What `FeatureSpace.embedding` adds to a feature or a cross."""

from dataclasses import asdict, dataclass
from typing import Any

from kprep.kernel.arguments import check_choice, checked_size
from kprep.layers.core.base import Config
from kprep.layers.embedding.table import COMBINERS

_MOST_HASHES = 16


@dataclass(frozen=True)
class EmbeddingOptions:
    """The arguments of `FeatureSpace.embedding`."""

    dim: int | None
    table: str | None
    combiner: str
    history: int | None
    hashes: int

    def __post_init__(self) -> None:
        owner = "An embedding"
        for name in ("dim", "history", "hashes"):
            if name == "hashes" or getattr(self, name) is not None:
                object.__setattr__(self, name, checked_size(owner, name, getattr(self, name)))
        if self.hashes > _MOST_HASHES:
            raise ValueError(f"{owner} got hashes={self.hashes}. Use at most {_MOST_HASHES}.")
        check_choice(owner, "combiner", self.combiner, COMBINERS)
        if self.table is not None and not (isinstance(self.table, str) and self.table):
            raise ValueError(f"{owner} got table={self.table!r}. Pass a name, or None.")


def config_of(options: EmbeddingOptions | None) -> Config:
    """What joins the config of a feature or a cross."""
    return {} if options is None else {"embedding": asdict(options)}


def options_from(config: Any) -> EmbeddingOptions | None:
    return None if config is None else EmbeddingOptions(**config)
