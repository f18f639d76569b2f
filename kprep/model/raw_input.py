"""What `kprep.Model` and `kprep.Sequential` share: Keras's training loop, on raw data.

The model is itself the one that Keras trains, so callbacks, checkpoints and a custom
`train_step` work as ever. Only its data is encoded first, and marked so, and a call on marked
data runs the core.
"""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from kprep.data import file_inputs
from kprep.data.batches import is_stream
from kprep.layers.core.tensors import is_symbolic, tracer_of
from kprep.model import export
from kprep.model.batching import ENCODED, UNFUSED
from kprep.model.bursts import in_bursts
from kprep.model.compiling import Compiling, keeping_state, own_predictor
from kprep.model.cross_fitting import fitters_for
from kprep.model.feeds import Feeder
from kprep.model.parts import parts_of
from kprep.model.saving import Saving
from kprep.model.serving import Serving, naming_bad_rows
from kprep.model.targets import column_names, is_only_names


class RawInput(Compiling, Saving, Serving):
    """Comes ahead of a Keras model class among the bases."""

    def _with_known_input(self, x: Any, *targets: Any) -> Any:
        """Lets a model that does not know its input learn it from `x`, and gives `x` back.

        The columns that `targets` name are no part of that input.
        """
        return x

    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if is_symbolic(inputs) or _needs_one_step(inputs):
            return super().__call__(inputs, *args, **kwargs)
        return self.call(inputs, *args, **kwargs)

    def call(self, inputs: Any, training: bool | None = None, mask: Any = None) -> Any:
        if isinstance(inputs, dict) and ENCODED in inputs:
            (preprocess, core), tensors = parts_of(self).running, inputs[ENCODED]
            if isinstance(tensors, dict):
                (preprocess, core), tensors = self.halves(), tensors[UNFUSED]
            return core(preprocess.pack(list(tensors)), training=training)
        if is_symbolic(inputs) or _needs_one_step(inputs):
            return super().call(inputs, training=training, mask=mask)
        preprocess, core = self.running_halves(inputs)
        if training is True:
            preprocess.note_training()
            preprocess.warn_of_plain_training()
        return core(preprocess(inputs), training=training)

    def _feeder(self, step: str, batch_size: int | None = None, **options: Any) -> Feeder:
        """`step` is the name of the method that will get the batches."""
        preprocess, _ = self.running_halves()
        if step == "train_step":
            preprocess.note_training()
        return Feeder(
            preprocess.unpadded() if preprocess.packs else preprocess,
            parts_of(self).core_shapes,
            batch_size,
            steps_at_once=self.steps_per_execution,
            needs_labels=step != "predict_step" and self._loss_reads_labels(step),
            is_training=step == "train_step",
            **options,
        )

    def _loss_reads_labels(self, step: str) -> bool:
        """A subclass may make its own labels, or do without."""
        names = (step, "compute_loss")
        is_stock = all(getattr(type(self), name) is getattr(keras.Model, name) for name in names)
        return is_stock and any(loss is not None for loss in keras.tree.flatten(self.loss))

    @naming_bad_rows
    def fit(
        self,
        x: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        epochs: int = 1,
        verbose: Any = "auto",
        callbacks: Any = None,
        validation_split: float = 0.0,
        validation_data: Any = None,
        shuffle: Any = True,
        class_weight: Any = None,
        sample_weight: Any = None,
        initial_epoch: int = 0,
        steps_per_epoch: int | None = None,
        validation_steps: int | None = None,
        validation_batch_size: int | None = None,
        validation_freq: Any = 1,
    ) -> Any:
        """As in Keras, on raw data. `y` and `sample_weight` may also name a column of `x`."""
        x = self._with_known_input(x, y, sample_weight)
        x = file_inputs.for_model(x, self.halves()[0], column_names((y, sample_weight)))
        passes = epochs - initial_epoch
        options = {"shuffle": bool(shuffle), "class_weight": class_weight, "steps": steps_per_epoch}
        train = self._feeder("train_step", batch_size, passes=passes, **options)
        held_out_size = validation_batch_size or batch_size
        held_out = self._feeder("test_step", held_out_size, passes=passes, steps=validation_steps)
        data = validation = None
        train.fitter, held_out.fitter = fitters_for(train.preprocess, validation_data is not None)
        if validation_data is not None:
            # Training data first: it settles the order of a table's columns, and target encodings.
            data = train.arguments(x, y, sample_weight)
            validation = _validation(held_out, validation_data, y, sample_weight)
        elif validation_split:
            if is_stream(x) or not 0 < validation_split < 1:
                raise ValueError(
                    f"{train.preprocess.owner} got validation_split={validation_split}, which "
                    "must be between 0 and 1, and needs data in memory. For a stream, pass "
                    "validation_data."
                )
            rows = train.rows(x, y, sample_weight)
            cut = int(len(rows) * (1 - validation_split))
            rows = train.fitter.in_memory(rows, cut)
            validation = held_out.in_memory(rows.take(np.arange(cut, len(rows))))
            data = train.in_memory(rows.take(np.arange(cut)))
        data = data or train.arguments(x, y, sample_weight)
        arguments = data | {
            "epochs": epochs,
            "verbose": verbose,
            "callbacks": callbacks,
            "validation_data": None if validation is None else _as_validation_data(validation),
            # A stream has been shuffled on the way, if it can be.
            "shuffle": shuffle if "batch_size" in data else False,
            "initial_epoch": initial_epoch,
            "steps_per_epoch": steps_per_epoch,
            "validation_steps": validation_steps,
            "validation_batch_size": None if validation is None else validation.get("batch_size"),
            "validation_freq": validation_freq,
        }
        with (
            self._parts.spent_iterators.dropped_aside("batch_size" in data),
            train.feeding(),
            held_out.feeding(),
            keeping_state(self, is_one_step=False),
            in_bursts(self, arguments) as arguments,
        ):
            return super().fit(**arguments)

    @naming_bad_rows
    def evaluate(
        self,
        x: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        verbose: Any = "auto",
        sample_weight: Any = None,
        steps: int | None = None,
        callbacks: Any = None,
        return_dict: bool = False,
        **kwargs: Any,
    ) -> Any:
        """As in Keras, on raw data."""
        options = {"verbose": verbose, "steps": steps, "callbacks": callbacks}
        options |= {"return_dict": return_dict, **kwargs}
        # Only Keras's own `fit` passes more, along with data that is encoded already.
        if kwargs:
            return super().evaluate(x, y, batch_size, sample_weight=sample_weight, **options)
        x = self._with_known_input(x, y, sample_weight)
        feeder = self._feeder("test_step", batch_size, steps=steps)
        data = feeder.arguments(x, y, sample_weight)
        with feeder.feeding(), keeping_state(self, is_one_step=False):
            return super().evaluate(**data, **options)

    @naming_bad_rows
    def predict(
        self,
        x: Any,
        batch_size: int | None = None,
        verbose: Any = "auto",
        steps: int | None = None,
        callbacks: Any = None,
    ) -> Any:
        """As in Keras, on raw data. One record gives a batch of one."""
        x = self._with_known_input(x)
        feeder = self._feeder("predict_step", batch_size, steps=steps)
        predictor = own_predictor(self)
        with feeder.feeding():
            if predictor is not None:
                return predictor.predict(*feeder.batches(x), verbose, callbacks)
            data = feeder.arguments(x)
            with keeping_state(self, is_one_step=False):
                return super().predict(**data, verbose=verbose, steps=steps, callbacks=callbacks)

    @naming_bad_rows
    def train_on_batch(
        self,
        x: Any,
        y: Any = None,
        sample_weight: Any = None,
        class_weight: Any = None,
        return_dict: bool = False,
    ) -> Any:
        x = self._with_known_input(x, y, sample_weight)
        self.halves()[0].warn_of_plain_training()
        batch = self._feeder("train_step", class_weight=class_weight).one_batch(x, y, sample_weight)
        with keeping_state(self, is_one_step=True):
            return super().train_on_batch(*batch, return_dict=return_dict)

    @naming_bad_rows
    def test_on_batch(
        self, x: Any, y: Any = None, sample_weight: Any = None, return_dict: bool = False
    ) -> Any:
        x = self._with_known_input(x, y, sample_weight)
        batch = self._feeder("test_step").one_batch(x, y, sample_weight)
        with keeping_state(self, is_one_step=True):
            return super().test_on_batch(*batch, return_dict=return_dict)

    @naming_bad_rows
    def predict_on_batch(self, x: Any) -> Any:
        if (predictions := self._predict_plain_record(x)) is not None:
            return predictions
        return self._predict_encoded(self._feeder("predict_step").one_batch(x))

    def _predict_encoded(self, batch: tuple[Any, ...]) -> Any:
        predictor = own_predictor(self)
        if predictor is not None:
            return predictor.predict_on_batch(batch)
        with keeping_state(self, is_one_step=True):
            return super().predict_on_batch(*batch)

    def export(
        self,
        filepath: Any,
        format: str = "tf_saved_model",
        verbose: Any = None,
        input_signature: Any = None,
        **kwargs: Any,
    ) -> None:
        """Writes a SavedModel whose `serve` takes raw input. For ONNX, see `kprep.onnx.export`."""
        if format != "tf_saved_model":
            raise ValueError(
                f'Model {self.name!r} exports format="tf_saved_model", not {format!r}. Use '
                "kprep.onnx.export for ONNX, or export the core that kprep.split gives."
            )
        self.halves()
        preprocess, core = parts_of(self).fused
        export.write_saved_model(preprocess, core, filepath, input_signature, verbose, **kwargs)


def _needs_one_step(inputs: Any) -> bool:
    """Whether the caller is compiling, or may want the gradient of its input."""
    if isinstance(inputs, dict):
        parts = [] if ENCODED in inputs else list(inputs.values())
    else:
        parts = list(inputs[:64]) if isinstance(inputs, list | tuple) else [inputs]
    if not parts or not all(keras.ops.is_tensor(part) for part in parts):
        return False
    return tracer_of(parts) is not None or all("float" in str(part.dtype) for part in parts)


def _validation(feed: Feeder, data: Any, y: Any, weights: Any) -> dict[str, Any]:
    """A table alone has its labels and weights in the columns that the training data names."""
    names_labels = is_only_names(y)
    if not isinstance(data, tuple):
        data = file_inputs.for_model(data, feed.preprocess, column_names((y, weights)))
    is_records = isinstance(data, list) and all(isinstance(row, Mapping) for row in data)
    is_packed = isinstance(data, tuple | list) and not (is_records and names_labels)
    parts = data if is_packed else (data,)
    if len(parts) == 1 and names_labels:
        named_weights = weights if is_only_names(weights) else None
        return feed.arguments(parts[0], y, named_weights, unless_labelled=True)
    lacks_labels = len(parts) == 1 and y is not None and not is_stream(parts[0])
    if lacks_labels or not 1 <= len(parts) <= 3:
        raise ValueError(
            f"{feed.preprocess.owner} got validation_data of {len(parts)} parts. Pass (x, y) or "
            "(x, y, sample_weight)."
        )
    return feed.arguments(*parts)


def _as_validation_data(arguments: dict[str, Any]) -> Any:
    if "batch_size" not in arguments:
        return arguments["x"]
    return tuple(arguments[name] for name in ("x", "y", "sample_weight") if name in arguments)
