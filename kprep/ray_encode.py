"""The Ray task that encodes a batch, with a layer that its worker builds once."""

import functools
import importlib
import json
import pathlib
import pickle
import tempfile
import warnings
import zipfile
from dataclasses import dataclass
from typing import Any

import keras
import pyarrow as pa

from kprep.columns import Column, read_column, sources
from kprep.columns.write import arrow_columns
from kprep.layers import FeatureSpace, Pipeline, TextVectorization
from kprep.layers.base import call_with_columns, runs_on_columns

_FILE = "layer.keras"


def input_names(layer: Any) -> list[str] | None:
    """The columns that the layer reads, if it names them itself."""
    first = _steps(layer)[0]
    return first.input_names if isinstance(first, FeatureSpace) else None


def recipe_of(layer: Any, owner: str, cloudpickle: Any) -> bytes:
    """What a worker needs to build the layer as it is now."""
    if not isinstance(layer, keras.layers.Layer):
        raise TypeError(f"{owner} got a {type(layer).__name__}. Pass a layer or a FeatureSpace.")
    parts = _parts(layer)
    for part in parts:
        if not (part.built or runs_on_columns(part)):
            raise ValueError(
                f"{owner} got {part.name!r} unbuilt, so each worker would make its own weights. "
                "Call the layer once first."
            )
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        # kprep's layers hold what they learned whether built or not.
        warnings.filterwarnings("ignore", "You are saving a model that has not yet been built")
        # A config alone lacks the weights and vocabularies of Keras's own layers.
        path = pathlib.Path(folder, _FILE)
        keras.saving.save_model(layer, path)
        saved = path.read_bytes()
        with zipfile.ZipFile(path) as archive:
            config = archive.read("config.json").decode()
    known = {type(part).__name__: type(part) for part in parts} | keras.saving.get_custom_objects()
    custom = {
        name: value
        for name, value in known.items()
        if json.dumps(name) in config
        and getattr(value, "__module__", "").split(".")[0] not in ("keras", "kprep")
    }
    recipe = bytes(cloudpickle.dumps((saved, custom)))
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
    saved, custom = pickle.loads(recipe)
    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, _FILE)
        path.write_bytes(saved)
        layer = keras.saving.load_model(path, custom, compile=False)
    last = _steps(layer)[-1]
    is_text = isinstance(last, TextVectorization)
    if is_text and last.output_mode == "int" and last.output_sequence_length is None:
        # Padding to the longest text would make a row depend on the batch that it fell in.
        last.ragged = True
    return layer


def _steps(layer: Any) -> list[Any]:
    if not isinstance(layer, Pipeline):
        return [layer]
    return [step for inner in layer.layers for step in _steps(inner)]


def _parts(layer: Any) -> list[Any]:
    """The layers that do the work, from within pipelines and feature spaces."""
    if isinstance(layer, FeatureSpace):
        return [layer, *(part for one in layer.preprocessors.values() for part in _parts(one))]
    if isinstance(layer, Pipeline):
        return [part for inner in layer.layers for part in _parts(inner)]
    return [layer]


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
        # Other layers need not take an empty batch.
        if all(map(runs_on_columns, _parts(_built(self.recipe)))):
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
    steps = _steps(layer)
    first = steps[0]
    if isinstance(first, FeatureSpace):
        columns, steps = [first._on_host(inputs)], steps[1:]
    elif runs_on_columns(first):
        columns = [read_column(x, first._label) for x in first._features(inputs)]
    else:
        columns = [read_column(inputs, owner)]
    for step in steps:
        if not runs_on_columns(step):
            columns = [call_with_columns(step, columns[0], owner)]
            continue
        if getattr(step, "_vector_is_row", False):
            # To such a layer a vector is one row's values, and here it is one value a row.
            columns = [x.reshape((-1, 1)) if len(x.shape) == 1 else x for x in columns]
        columns = [step._on_columns(columns)]
    return columns[0]
