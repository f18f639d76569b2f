"""The optional packages, imported on first use."""

import importlib
import os
from types import ModuleType


def require_onnx() -> ModuleType:
    return _require("onnx")


def require_onnxruntime() -> ModuleType:
    # onnxruntime reads this as it loads, and reports usage unless it is set.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    return _require("onnxruntime")


def _require(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name != name:
            raise
        raise ImportError(
            f"kprep.onnx needs the {name} package. Install the onnx extra: "
            'pip install "kprep[onnx]".'
        ) from error
