"""Runs a written graph in onnxruntime, and compares it with the layer that it came from."""

import math
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeAlias

import numpy as np

from kprep.columns import Column
from kprep.columns.strings import as_text, object_array
from kprep.onnx.dependencies import require_onnx, require_onnxruntime
from kprep.onnx.exporting.executor import padding_for
from kprep.onnx.exporting.probes import Probe, as_grid
from kprep.onnx.exporting.tensor import GraphTensor
from kprep.shims.numpy import known_values

# Gives a graph's outputs from the layer itself, given a column for each input.
Run: TypeAlias = Callable[[list[Column]], list[Column]]

# Batches are cut so that their outputs hold about this many values.
_MOST_VALUES = 2**22
_FATAL_ONLY = 4


class Comparison:
    """A graph beside the layer or model that it came from.

    Args:
        is_network: Whether the outputs come from Keras's layers, whose long sums each runtime
            rounds in an order of its own.
    """

    def __init__(
        self,
        path: Path,
        outputs: Mapping[str, GraphTensor],
        run: Run,
        owner: str,
        is_network: bool = False,
    ) -> None:
        self._run, self._owner, self._is_network = run, owner, is_network
        self._names = list(outputs)
        width = sum(math.prod(n or 16 for n in x.shape[1:]) for x in outputs.values())
        self._most_rows = max(_MOST_VALUES // max(width, 1), 1)
        self.rows_compared = 0
        onnx, runtime = require_onnx(), require_onnxruntime()
        options = runtime.SessionOptions()
        # Some probes are meant to fail, and onnxruntime would log each.
        options.log_severity_level = _FATAL_ONLY
        options.intra_op_num_threads = 1
        try:
            onnx.checker.check_model(path, full_check=True)
            self._session = runtime.InferenceSession(path, options, ["CPUExecutionProvider"])
        # onnxruntime's errors have no public class in common.
        except Exception as error:
            raise self._error(f"its graph is not valid: {error}") from error

    def agree_on(self, batch: Probe, may_refuse: bool = True) -> None:
        """Checks that both give the same, or where `may_refuse`, that both refuse a row."""
        for start in range(0, len(batch), self._most_rows):
            self._agree_on(batch[start : start + self._most_rows], may_refuse)

    def agree_on_no_rows(self, batch: Probe) -> None:
        empty = batch[:0]
        got = self._graph_results(empty)
        if isinstance(got, Exception):
            # Some of Keras's layers take no empty batch, and an error is not a wrong result.
            if self._is_network:
                return
            raise self._error(f"its graph fails on an empty batch: {got}")
        wanted = None if self._is_network else self._layer_results(empty)
        if isinstance(wanted, list):
            self._compare(empty, got, wanted)
        elif self._is_network and any(x.ndim and len(x) for x in got):
            raise self._error("its graph gives rows for an empty batch")

    def _agree_on(self, batch: Probe, may_refuse: bool) -> None:
        wanted, got = self._layer_results(batch), self._graph_results(batch)
        if isinstance(wanted, list):
            if isinstance(got, Exception):
                raise self._error(f"its graph fails on {_shown(batch)}: {got}")
            self._compare(batch, got, wanted)
            self.rows_compared += len(batch)
        elif not may_refuse:
            raise wanted
        elif len(batch) > 1:
            self._agree_on(batch[: len(batch) // 2], may_refuse)
            self._agree_on(batch[len(batch) // 2 :], may_refuse)
        elif not isinstance(got, Exception):
            raise self._error(f"its graph takes {_shown(batch)}, which it refuses: {wanted}")

    def _layer_results(self, batch: Probe) -> list[Column] | ValueError:
        try:
            with np.errstate(all="ignore"), warnings.catch_warnings():
                # Probes are extreme on purpose.
                warnings.filterwarnings("ignore", ".*reads integers as seconds")
                return self._run(batch.columns(self._owner))
        except ValueError as error:
            return error

    def _graph_results(self, batch: Probe) -> list[np.ndarray] | Exception:
        options = require_onnxruntime().RunOptions()
        options.log_severity_level = _FATAL_ONLY
        try:
            return self._session.run(None, batch.inputs(), options)
        except Exception as error:
            return error

    def _compare(self, batch: Probe, results: list[np.ndarray], columns: list[Column]) -> None:
        for name, got, column in zip(self._names, results, columns, strict=True):
            wanted = dense_values(column)
            is_same_type = got.dtype == wanted.dtype or self._is_network
            if got.shape != wanted.shape or not is_same_type:
                raise self._error(
                    f"its graph gives {name!r} as {got.dtype} {got.shape}, not {wanted.dtype} "
                    f"{wanted.shape}"
                )
            differs = ~self._is_close(got, wanted)
            if differs.any():
                place = tuple(np.argwhere(differs)[0].tolist())
                row = batch[place[0] : place[0] + 1] if len(got) == len(batch) else batch
                raise self._error(
                    f"its graph gives {got[place]} in {name!r}, not {wanted[place]}, for "
                    f"{_shown(row)}{_hint(row)}"
                )

    def _is_close(self, got: np.ndarray, wanted: np.ndarray) -> np.ndarray:
        if wanted.dtype.kind != "f":
            return np.asarray(got == wanted)
        limits = np.finfo(wanted.dtype)
        if self._is_network:
            scale = np.abs(np.nan_to_num(wanted, posinf=0, neginf=0)).max(initial=1)
            relative = max(1e-4, 4 * float(limits.eps))
            absolute = relative * float(scale)
        else:
            relative, absolute = min(64 * float(limits.eps), 2e-3), float(limits.tiny)
        with np.errstate(all="ignore"):
            return np.isclose(got, wanted, relative, absolute, equal_nan=True)

    def _error(self, problem: str) -> ValueError:
        return ValueError(f"{self._owner} was not exported, as {problem}.")


def dense_values(column: Column) -> np.ndarray:
    """A column as a graph gives it: sparse cells spread out, and lists padded."""
    values = known_values(column.values)
    if column.is_strings:
        # TensorFlow's are bytes.
        values = object_array(list(map(as_text, values.flat))).reshape(values.shape)
    if column.indices is not None:
        dense = np.zeros(column.dense_shape, values.dtype)
        np.add.at(dense, tuple(column.indices.T), values)
        return dense
    if not column.splits:
        return values
    return as_grid(values, column.splits[0], padding_for(values.dtype))


def _shown(batch: Probe) -> str:
    text = repr({name: x[:3].tolist() for name, x in batch.inputs().items()})
    return text if len(text) < 400 else f"{text[:400]}..."


def _hint(batch: Probe) -> str:
    names = [
        feed.name
        for feed, marks in zip(batch.feeds, batch.marks, strict=True)
        if marks.any() and not feed.is_nullable and feed.dtype.kind != "f"
    ]
    return f'. A missing string was fed as "": pass nullable={names} to mark them' if names else ""
