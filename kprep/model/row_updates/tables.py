"""Finds a model's tables, and has Keras's `Embedding` read its own as kprep's layers do."""

from collections.abc import Iterator

import keras
import tensorflow as tf

from kprep.layers.core.row_reads import current_reader, take_rows
from kprep.layers.core.tensors import BACKEND
from kprep.layers.embedding.table import Table
from kprep.shims import Tensor
from kprep.shims.rows import row_access

TABLE_LAYERS = (keras.layers.Embedding, Table)


def all_layers(root: keras.Layer) -> list[keras.Layer]:
    """The layer and all inside it, those that a custom layer holds too, each once."""
    found: dict[int, keras.Layer] = {}

    def visit(layer: keras.Layer) -> None:
        if id(layer) not in found:
            found[id(layer)] = layer
            held = layer.layers if isinstance(layer, keras.Model) else list(vars(layer).values())
            for inner in _layers_in(held):
                visit(inner)

    visit(root)
    return list(found.values())


def _layers_in(held: object) -> Iterator[keras.Layer]:
    if isinstance(held, keras.layers.Layer):
        yield held
    elif isinstance(held, dict | list | tuple):
        for part in held.values() if isinstance(held, dict) else held:
            yield from _layers_in(part)


def table_layers(model: keras.Model) -> list[keras.Layer]:
    return [layer for layer in all_layers(model) if isinstance(layer, TABLE_LAYERS)]


def table_of(layer: keras.Layer) -> keras.Variable | None:
    """None before it is built, and where LoRA or quantization has frozen the table for good."""
    if not layer.built or getattr(layer, "lora_enabled", False) or layer.quantization_mode:
        return None
    return layer.embeddings


def labels_of_tables(model: keras.Model) -> dict[int, str]:
    """How messages name each table, by the `id` of its variable."""
    return {
        id(table): f"{type(layer).__name__} {layer.name!r}"
        for layer in table_layers(model)
        if (table := table_of(layer)) is not None
    }


def route_reads(layer: keras.Layer) -> None:
    """Keras's layer has no hook for its read, so this one instance gets another `call`.

    That is Keras's own wherever no model is reading by rows.
    """
    keras_call = keras.layers.Embedding.call
    if type(layer).call is not keras_call:
        return

    @tf.autograph.experimental.do_not_convert
    def call(inputs: Tensor) -> Tensor:
        table = None if current_reader() is None else table_of(layer)
        if table is None or not BACKEND.is_dense(inputs):
            return keras_call(layer, inputs)
        is_id = keras.backend.standardize_dtype(inputs.dtype) in ("int32", "int64")
        ids = inputs if is_id else keras.ops.cast(inputs, "int32")
        # As in Keras, a negative id counts from the end.
        rows = take_rows(table, row_access(BACKEND.name).from_start(ids, layer.input_dim))
        is_held = table.dtype == layer.compute_dtype
        return rows if is_held else keras.ops.cast(rows, layer.compute_dtype)

    vars(layer)["call"] = call
