"""What a model in service needs: `score`, `inspect` and `check`."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import keras
import numpy as np

from kprep.columns.presence import REQUIRED, presence_by_column
from kprep.data.bad_rows import REFUSALS, Finding, bad_rows
from kprep.data.raw_rows import RawRows
from kprep.layers.feature_space import checking, inspecting
from kprep.layers.feature_space.report import Report
from kprep.model.one_record import RecordEncoder
from kprep.model.parts import HasHalves, has_own_methods, parts_of
from kprep.model.preprocess import Preprocess
from kprep.model.record_step import marked, record_step
from kprep.model.recording import Nest
from kprep.model.watched_inputs import subject_of

F = TypeVar("F", bound=Callable[..., object])
_ROWS_A_STEP = 1024


@dataclass(frozen=True)
class Scores:
    """What `Model.score` gives.

    Attributes:
        predictions: As from `predict`, with a row for each of the request's. A bad row's is NaN,
            or 0 in an output of integers.
        ok: Whether each row was scored.
        bad_rows: For each that was not, a dict of its "row", "column", "value" and "message".
    """

    predictions: Nest
    ok: np.ndarray
    bad_rows: list[Finding]


class Serving(HasHalves):
    """The methods of a model that look into its raw input."""

    def score(self, request: Any, required: Sequence[str] | bool = ()) -> Scores:
        """Predicts each row as it would alone, and reports the rows that it cannot.

        A key that a record lacks is a missing value, unless its column is required.

        Args:
            request: One record, a list of them, a table, or a dict in which single values stand
                for whole columns.
            required: Inputs that no row may lack, or True for all, beside those that a
                `FeatureSpace` declares.

        >>> space = kprep.FeatureSpace({"age": "float"})
        >>> model = kprep.Model(space.get_inputs(), space.get_encoded_features())
        >>> scores = model.score([{"age": 30}, {"age": "old"}])
        >>> scores.predictions.tolist(), scores.bad_rows[0]["value"]
        ([[30.0], [nan]], "'old'")
        """
        preprocess, core = self.running_halves()
        names = [spec.name for spec in preprocess.specs]
        declared = presence_by_column(names, required, (), preprocess.owner)
        if (predictions := self._predict_plain_record(request)) is not None:
            return Scores(predictions, np.ones(1, bool), [])
        subject = subject_of(preprocess, [x for x in names if declared[x] == REQUIRED])
        rows = subject.rows(request, fills_keys=True)
        rows.check_columns()
        ok, bad = np.ones(rows.count, bool), []
        try:
            subject.check_required(rows.take(np.arange(rows.count)))
            parts = list(self._in_steps(rows, np.arange(rows.count), may_halve=False))
        except REFUSALS:
            bad = bad_rows(rows, np.arange(rows.count), subject.encode, subject.rows_a_trial)
            ok[[one["row"] for one in bad]] = False
            parts = list(self._in_steps(rows, np.flatnonzero(ok), may_halve=True))
        return Scores(_spread(parts, rows.count, core.output), ok, bad)

    def _predict_plain_record(self, request: Any) -> Nest:
        """The predictions, or None unless `request` is one record that can take the short way."""
        parts, (preprocess, _) = parts_of(self), self.halves(request)
        if parts.record_encoder is None or parts.record_encoder.preprocess is not preprocess:
            parts.record_encoder = RecordEncoder(preprocess)
        arrays = parts.record_encoder.encode(request)
        # The user's own code may see the batch, and knows only one form of it.
        if arrays is None or self.running_halves() is not parts.fused:
            return None
        # Whatever resets Keras's step, such as `compile`, then resets ours.
        if self.predict_function is None:
            self.make_predict_function()
        if parts.record_step[0] is not self.predict_function:
            is_stock = not has_own_methods(self, ["make_predict_function"])
            parts.record_step = self.predict_function, record_step(self) if is_stock else None
        step = parts.record_step[1]
        return self._predict_encoded((marked(arrays),)) if step is None else step(arrays)

    def _in_steps(
        self, rows: RawRows, places: np.ndarray, may_halve: bool, step: int = _ROWS_A_STEP
    ) -> Iterator[tuple[np.ndarray, Nest]]:
        """Some rows' places at a time, with predictions that start with theirs."""
        for start in range(0, len(places), step):
            part = places[start : start + step]
            # A compiled step is made again for each size, so the last row fills a power of two.
            size = 1 << (len(part) - 1).bit_length() if self.jit_compile else len(part)
            filled = part[np.minimum(np.arange(size), len(part) - 1)]
            try:
                yield part, self.predict_on_batch(rows.take(filled))
            except REFUSALS:
                if not may_halve or len(part) == 1:
                    raise
                # Rows that are sound alone may not share a column, as numbers and strings.
                yield from self._in_steps(rows, part, may_halve, (len(part) + 1) // 2)

    def inspect(self, request: Any) -> list[Finding]:
        """The values of a request that are bad, missing or unknown, as `FeatureSpace.inspect`."""
        return inspecting.inspect(subject_of(self.running_halves()[0]), request)

    def check(self, new_data: Any, verbose: int = 1, *, reference: Any = None) -> Report:
        """As `FeatureSpace.check`, for its spaces' features and each of its other inputs."""
        return checking.check(subject_of(self.running_halves()[0]), new_data, reference, verbose)

    def name_bad_row(self, error: Exception, x: Any) -> None:
        """Serves `naming_bad_rows`, and may change."""
        preprocess = parts_of(self).preprocess
        if preprocess is not None and _is_from(preprocess, error):
            subject_of(self.running_halves()[0]).name_bad_row(error, x)


def naming_bad_rows(method: F) -> F:
    """For a model's method that takes raw data first: its error says which value was bad."""

    @functools.wraps(method)
    def named(model: keras.Model, *args: Any, **kwargs: Any) -> Any:
        try:
            return method(model, *args, **kwargs)
        except REFUSALS as error:
            model.name_bad_row(error, args[0] if args else kwargs.get("x"))
            raise

    return cast(F, named)


def _is_from(preprocess: Preprocess, error: Exception) -> bool:
    owners = [f"{preprocess.owner}, column", f"{preprocess.owner}, input"]
    owners += [layer.owner for layer in preprocess.layers if hasattr(layer, "owner")]
    return any(owner in str(error) for owner in owners)


def _spread(parts: list[tuple[np.ndarray, Nest]], count: int, outputs: Nest) -> Nest:
    """Each output, with the rows of every part in their places."""
    flat = [(places, keras.tree.flatten(predictions)) for places, predictions in parts]
    results = []
    for number, output in enumerate(keras.tree.flatten(outputs)):
        arrays = [(places, np.asarray(predictions[number])) for places, predictions in flat]
        shapes = [array.shape[1:] for _, array in arrays] or [
            tuple(n or 0 for n in output.shape[1:])
        ]
        dtype = np.dtype(arrays[0][1].dtype if arrays else output.dtype)
        blank = 0 if dtype.kind in "biu" else np.nan
        result = np.full((count, *map(max, zip(*shapes, strict=True))), blank, dtype)
        for places, array in arrays:
            area: tuple[np.ndarray | slice, ...] = (places, *map(slice, array.shape[1:]))
            result[area] = array[: len(places)]
        results.append(result)
    return keras.tree.pack_sequence_as(outputs, results)
