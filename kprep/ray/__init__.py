"""`adapt` and `transform` on Ray Data. They use the caller's Ray, and never start their own."""

from kprep.ray.adapting import adapt
from kprep.ray.transforming import transform

__all__ = ["adapt", "transform"]
