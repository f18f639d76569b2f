"""The layers that hold a vocabulary, as graph nodes."""

import dataclasses
from typing import Any

import numpy as np

from kprep import layers
from kprep.columns.strings import object_array
from kprep.kernel.ids import DROPPED, REDUCING_MODES
from kprep.kernel.tables import StringTable
from kprep.onnx.exporting.fields import (
    Field,
    as_integers,
    either,
    encoded_by,
    is_text,
    padded,
    spread,
)
from kprep.onnx.exporting.graph import ML, STRING, Tensor, tensor_proto
from kprep.onnx.exporting.hashes import hash_bins
from kprep.onnx.exporting.lowering import lowers
from kprep.onnx.exporting.text import tokenized

_UNKNOWN = -2


@lowers(layers.IntegerLookup, layers.StringLookup)
def _lookup(layer: Any, field: Field) -> Field:
    layer._require_tokens()
    return _inverse(layer, field) if layer.invert else encoded_by(layer, _ids(layer, field))


@lowers(layers.TextVectorization)
def _text_vectorization(layer: Any, texts: Field) -> Field:
    layer._require_tokens()
    words = [word for word in spread(layer.get_vocabulary(False)) if is_text(word)]
    sentences = [" ".join(words[start : start + 5]) for start in range(0, len(words), 3)]
    noisy = [f"\t{text.title().replace(' ', ',  ')}!\n{text}" for text in sentences[:16]]
    texts.suggest(words + sentences, noisy)
    ids = _ids(layer, tokenized(texts, layer._tokenizer))
    mode, length = layer.output_mode, layer.output_sequence_length
    if mode in REDUCING_MODES or (ids.absent is None and length is None):
        return encoded_by(layer, ids)
    if len(ids.shape) != 2:
        raise ids.graph.cannot(f"it got tokens of shape {ids.shape}. Give it one list a row.")
    grid = padded(ids, 0 if mode == "int" else DROPPED, length)
    if mode == "one_hot":
        return encoded_by(layer, Field(grid.values.unsqueeze(-1), (*grid.shape, 1)))
    if layer.ragged:
        return encoded_by(layer, dataclasses.replace(grid, shape=(grid.shape[0], None)))
    return encoded_by(layer, dataclasses.replace(grid, absent=None))


def _ids(layer: Any, field: Field) -> Field:
    specials, table = layer._specials, layer._table
    mask = specials.mask_token
    mask_id = 0 if specials.output_mode == "int" else DROPPED
    positions: dict[Any, int]
    if isinstance(table, StringTable):
        if not field.is_strings:
            raise field.graph.cannot(f"it takes strings, but its input holds {field.values.dtype}.")
        # No input can equal a token that is not text.
        positions = {key.decode(): n for key, n in table.by_bytes().items() if is_text(key)}
        masks = [mask] if mask is not None and is_text(mask) else []
    else:
        field = as_integers(field)
        positions = {token: position for position, token in enumerate(table.to_list())}
        masks = [] if mask is None else [mask]
    known = spread(list(positions))
    near = [token + " " if field.is_strings else token + 1 for token in known[:16] + known[-16:]]
    field.suggest(known, [*near, *masks, *(x for x in specials.tokens if x is not None)])
    first = specials.first_token
    by_token = {token: n + first for token, n in positions.items()} | dict.fromkeys(masks, mask_id)

    values, count = field.values, specials.num_oov
    ids = _mapped(values, by_token, specials.first_oov if count == 1 else _UNKNOWN)
    if count > 1:
        is_hashed = field.is_strings or specials.hashes_oov
        buckets = hash_bins(values, count, specials.salt) if is_hashed else values % count
        ids = (ids == _UNKNOWN).where(buckets + specials.first_oov, ids)
    if field.missing is not None:
        oov_id = specials.first_oov if count else _UNKNOWN
        ids = field.missing.where(oov_id if mask is None else mask_id, ids)
    if count == 0:
        ids = field.raise_if(ids == _UNKNOWN, "got a value that is not in its vocabulary", ids)
    return field.giving(ids)


def _mapped(values: Tensor, by_token: dict[Any, int], default: int) -> Tensor:
    if not by_token:
        return values.graph.zeros(np.int64, values.shape()) + default
    keys = list(by_token)
    return values.apply(
        "LabelEncoder",
        dtype="int64",
        domain=ML,
        keys_tensor=tensor_proto(object_array(keys) if values.dtype == STRING else np.array(keys)),
        values_tensor=tensor_proto(np.array(list(by_token.values()), np.int64)),
        default_tensor=tensor_proto(np.array([default], np.int64)),
    )


def _inverse(layer: Any, field: Field) -> Field:
    graph, field = field.graph, as_integers(field)
    tokens = [*layer.get_vocabulary(), layer.oov_token]
    is_strings = isinstance(layer._table, StringTable)
    if is_strings and not all(map(is_text, tokens)):
        raise graph.cannot("its vocabulary holds bytes that are not UTF-8. Decode them first.")
    unknown, ids = len(tokens) - 1, field.values
    field.suggest(spread(range(unknown)), [unknown, unknown + 1])
    # A missing id is 0 already, which is the mask's if there is one.
    missing = None if layer._specials.first_oov else field.missing
    is_unknown = either(ids < 0, ids > unknown, missing)
    assert is_unknown is not None
    table = graph.tensor(object_array(tokens) if is_strings else np.array(tokens, np.int64))
    found = field.giving(table.take(is_unknown.where(unknown, ids)))
    return found if is_strings else encoded_by(layer, found)
