"""What `adapt` gathers: small picklable states with `update` and `merge`.

Updating one state with every batch, and merging one state for each, give the same result. These
need only NumPy and Arrow, so a worker that gathers them starts quickly.
"""

from kprep.stats.counts import TokenCounts
from kprep.stats.moments import Moments
from kprep.stats.quantiles import Quantiles

__all__ = ["Moments", "Quantiles", "TokenCounts"]
