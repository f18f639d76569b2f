"""The Ray task that encodes a batch, with a layer that its worker builds once."""

import functools
import importlib
import json
import pickle
from dataclasses import dataclass
from typing import Any

import keras
import pyarrow as pa

from kprep.columns import Column, read_column, sources
from kprep.columns.write import arrow_columns
from kprep.layers import Pipeline, TextVectorization
from kprep.layers.base import runs_on_columns
from kprep.shims import from_column, to_column


def reads_by_name(layer: Any) -> bool:
    return hasattr(layer, "input_names") and hasattr(layer, "_on_host")


def recipe_of(layer: Any, owner: str, cloudpickle: Any) -> bytes:
    """What a worker needs to build the layer as it is now."""
    if not isinstance(layer, keras.layers.Layer):
        raise TypeError(f"{owner} got a {type(layer).__name__}. Pass a layer or a FeatureSpace.")
    # As JSON, because a config holds Keras's tracked containers, which do not unpickle.
    config = json.dumps(keras.saving.serialize_keras_object(layer))
    known = {type(step).__name__: type(step) for step in _steps(layer)}
    known |= keras.saving.get_custom_objects()
    custom = {
        name: value
        for name, value in known.items()
        if json.dumps(name) in config
        and getattr(value, "__module__", "").split(".")[0] not in ("keras", "kprep")
    }
    # The configs of kprep's layers hold what they learned, in more bits than their weights do.
    weights = [None if runs_on_columns(step) else step.get_weights() for step in _steps(layer)]
    recipe = bytes(cloudpickle.dumps((config, custom, weights)))
    try:
        _built(recipe)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{owner} cannot build {layer.name!r} again from its config, as workers must. Register "
            "its own functions and classes with keras.saving.register_keras_serializable."
        ) from error
    return recipe


@functools.lru_cache(maxsize=4)
def _built(recipe: bytes) -> Any:
    config, custom, weights = pickle.loads(recipe)
    layer = keras.saving.deserialize_keras_object(json.loads(config), custom_objects=custom)
    steps = _steps(layer)
    for step, arrays in zip(steps, weights, strict=True):
        if arrays:
            step.set_weights(arrays)
    last = steps[-1]
    is_text = isinstance(last, TextVectorization)
    if is_text and last.output_mode == "int" and last.output_sequence_length is None:
        # Padding to the longest text would make a row depend on the batch that it fell in.
        last.ragged = True
    return layer


def _steps(layer: Any) -> list[Any]:
    if not isinstance(layer, Pipeline):
        return [layer]
    return [step for inner in layer.layers for step in _steps(inner)]


@dataclass(frozen=True)
class Encoder:
    """Encodes a table's `column` into `output`, beside the columns in `keep`."""

    recipe: bytes
    column: str | list[str] | None
    keep: list[str]
    output: str
    owner: str

    def encode(self, table: pa.Table) -> pa.Table:
        tensors = importlib.import_module("ray.data.extensions").ArrowTensorArray.from_numpy
        arrays = {}
        for name, column in self._outputs(table).items():
            arrays.update(arrow_columns(name, column, tensors))
        self._check_names(arrays)
        return pa.table({**arrays, **{name: table[name] for name in self.keep}})

    def check(self, empty: pa.Table) -> None:
        """Raises the errors that a table of this schema is sure to."""
        layer = _built(self.recipe)
        if reads_by_name(layer) or runs_on_columns(layer):
            self._check_names(self._outputs(empty))

    def _check_names(self, outputs: dict[str, Any]) -> None:
        for name in set(outputs) & set(self.keep):
            raise ValueError(
                f"{self.owner} got {name!r} in keep, and has an output of that name. Keep a copy "
                "of the column under another name."
            )

    def _outputs(self, table: pa.Table) -> dict[str, Column]:
        column = self.column
        if column is None:
            names = [name for name in table.column_names if name not in self.keep]
            if not names:
                raise ValueError(f"{self.owner} got every column in keep. Pass column as well.")
            column = names[0] if len(names) == 1 else names
        names = [column] if isinstance(column, str) else column
        sources.check_columns([*names, *self.keep], table.column_names, self.owner)
        inputs = table[column] if isinstance(column, str) else table.select(names)
        result = _called(_built(self.recipe), inputs, self.owner)
        outputs = result if isinstance(result, dict) else {self.output: result}
        for name, output in outputs.items():
            if output.shape[:1] != (table.num_rows,):
                raise ValueError(
                    f"{self.owner} got shape {output.shape} for {name!r} from {table.num_rows} "
                    "rows. Use a layer that gives one result for each row."
                )
        return outputs


def _called(layer: Any, inputs: pa.Table | pa.ChunkedArray, owner: str) -> Any:
    """The layer's output as a column, or a dict of them."""
    if reads_by_name(layer):
        return layer._on_host(inputs)
    steps = _steps(layer)
    is_ours = runs_on_columns(steps[0])
    label = steps[0]._label if is_ours else owner
    columns = [read_column(x, label) for x in (steps[0]._features(inputs) if is_ours else [inputs])]
    for step in steps:
        if not runs_on_columns(step):
            (column,) = columns
            output = step(from_column(column, keras.backend.backend()), training=False)
            columns = [to_column(output, owner)]
            continue
        if getattr(step, "_vector_is_row", False):
            # To such a layer a vector is one row's values, and here it is one value a row.
            columns = [x.reshape((-1, 1)) if len(x.shape) == 1 else x for x in columns]
        columns = [step._on_columns(columns)]
    return columns[0]
