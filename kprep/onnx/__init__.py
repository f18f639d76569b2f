"""ONNX both ways. Needs the `onnx` extra, which is imported on first use."""

from kprep.onnx.exporting.api import export
from kprep.onnx.exporting.files import external_tensor
from kprep.onnx.exporting.value_types import value_infos
from kprep.onnx.importing.constants import constant
from kprep.onnx.importing.layer import OnnxGraph, load

__all__ = ["OnnxGraph", "constant", "export", "external_tensor", "load", "value_infos"]
