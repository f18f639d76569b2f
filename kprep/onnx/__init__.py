"""ONNX graphs as Keras layers. Needs the `onnx` extra, which is imported on first use."""

from kprep.onnx.constants import constant
from kprep.onnx.imported_layer import OnnxGraph, load

__all__ = ["OnnxGraph", "constant", "load"]
