"""Points out hashing that `from_data` chose and that tells few values apart."""

import warnings
from collections.abc import Collection, Mapping

from kprep.layers.core.profiles import Profile

# With this many bins for each value, about a tenth of the values share theirs.
_BINS_A_VALUE = 10


def warn_of_collisions(profiles: Mapping[str, Profile], chosen_by_user: Collection[str]) -> None:
    for name, figures in profiles.items():
        if name not in chosen_by_user and figures.get("collisions", 0) > 0.5:
            warnings.warn(
                f"FeatureSpace.from_data hashes the {figures['distinct']:,} values of column "
                f"{name!r} so that {figures['collisions']:.0%} of them collide with another, and "
                "a model cannot tell those apart. In overrides, give it a vocabulary, an embedding "
                f"or some {_BINS_A_VALUE * figures['distinct']:,} bins, or drop it with None.",
                stacklevel=3,
            )
