"""ONNX both ways. Needs the `onnx` extra, which is imported on first use."""

from kprep.onnx.constants import constant
from kprep.onnx.export_files import external_tensor
from kprep.onnx.exporting import export
from kprep.onnx.imported_layer import OnnxGraph, load
from kprep.onnx.value_types import value_infos

__all__ = ["OnnxGraph", "constant", "export", "external_tensor", "load", "value_infos"]
