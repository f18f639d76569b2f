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


def require_re2() -> ModuleType:
    return _require("re2", "google-re2")


def _require(name: str, package: str | None = None) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name != name:
            raise
        raise ImportError(
            f"kprep.onnx needs the {package or name} package. Install the onnx extra: "
            'pip install "kprep[onnx]".'
        ) from error
