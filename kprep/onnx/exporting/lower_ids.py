"""The layers that encode, hash and cross ids, as graph nodes."""

import math
from typing import Any

import numpy as np

from kprep import layers
from kprep.columns.strings import as_text
from kprep.kernel import fingerprint
from kprep.kernel.cross import crossed_shape
from kprep.kernel.hashing import known_bins
from kprep.kernel.layout import is_single_column
from kprep.onnx.exporting.fields import (
    Field,
    as_integers,
    checked_ids,
    either,
    encoded_by,
    is_text,
    spread,
)
from kprep.onnx.exporting.graph import GraphOps, Tensor
from kprep.onnx.exporting.hashes import hash_bins, hash_strings
from kprep.onnx.exporting.lowering import lowers


@lowers(layers.CategoryEncoding)
def _category_encoding(layer: Any, field: Field) -> Field:
    field.suggest(spread(range(layer.num_tokens)), [layer.num_tokens])
    return encoded_by(layer, checked_ids(field, layer.num_tokens, layer.out_of_range == "ignore"))


@lowers(layers.Hashing)
def _hashing(layer: Any, field: Field) -> Field:
    graph, mask, salt = field.graph, layer.mask_value, layer._salt
    salt = None if salt is None else tuple(salt)
    has_mask = mask is not None and layer.num_bins > 1
    bins = layer.num_bins - has_mask
    if has_mask and field.is_strings != isinstance(mask, str | bytes):
        raise graph.cannot(
            f"its input can never equal mask_value={mask!r}. Give a mask_value of the input's type."
        )
    is_bool = field.values.dtype == bool
    field = field if field.is_strings else as_integers(field)
    if is_bool:
        ids = graph.tensor(known_bins(("false", "true"), bins, salt)).take(field.values)
    else:
        ids = hash_bins(field.values, bins, salt)
    if has_mask:
        ids = ids + 1
        if is_text(mask) if field.is_strings else -(2**63) <= mask < 2**63:
            mask = as_text(mask) if field.is_strings else mask
            field.suggest(edges=[mask])
            ids = (field.values == mask).where(0, ids)
    if field.missing is not None:
        ids = field.missing.where(0 if has_mask else known_bins(("",), bins, salt)[0], ids)
    return encoded_by(layer, field.giving(ids))


@lowers(layers.HashedCrossing)
def _hashed_crossing(layer: Any, fields: list[Field]) -> Field:
    graph = fields[0].graph
    shape = crossed_shape([field.shape for field in fields], layer.output_mode, graph.owner)
    keys = [_cross_keys(field) for field in fields]
    if len(shape) > 1:
        keys = [k if len(k.shape) > 1 else Field(k.values.unsqueeze(1), (None, 1)) for k in keys]
    # A batch of one would broadcast against the others.
    rows = graph.concat([key.values.size(0) for key in keys], 0)
    is_grid = len(shape) > 1 and not all(is_single_column(key.shape) for key in keys)

    def on_own_axis(x: Tensor, axis: int) -> Tensor:
        others = [other - len(keys) for other in range(len(keys)) if other != axis]
        return x.unsqueeze(*others) if is_grid else x

    crossed: Any = fingerprint.CROSS_SEED
    for axis, key in enumerate(keys):
        crossed = fingerprint.concatenate(GraphOps, crossed, on_own_axis(key.values, axis))
    ids = (crossed % layer.num_bins).cast(np.int64)
    problem = "got inputs that differ in their number of rows"
    ids = graph.raise_if(~(rows == rows.slice(0, 1)), problem, ids)
    absent = either(*(on_own_axis(k.absent, n) for n, k in enumerate(keys) if k.absent is not None))
    if is_grid:
        sizes = (keys[0].values.shape(0, -1), math.prod([key.values.size(-1) for key in keys]))
        absent = None if absent is None else absent.expand(ids.shape()).reshape(*sizes)
        ids = ids.reshape(*sizes)
    return encoded_by(layer, Field(ids, shape, absent=absent))


def _cross_keys(field: Field) -> Field:
    if field.is_strings:
        return field.giving(hash_strings(field.values))
    field = as_integers(field)
    keys = field.values.cast(np.uint64)
    if field.missing is not None:
        keys = field.missing.where(fingerprint.EMPTY_STRING, keys)
    return field.giving(keys)
