"""Layers and models to ONNX graphs, each checked against what it came from."""

# Each of these registers its lowerings.
from kprep.onnx.exporting import (  # noqa: F401
    lower_bins,
    lower_containers,
    lower_ids,
    lower_lookups,
    lower_scaling,
)
