"""`FeatureSpace`, its features, their choice from data, and its reports."""

from kprep.layers.feature_space.space import FeatureSpace

__all__ = ["FeatureSpace"]
