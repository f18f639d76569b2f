"""A vocabulary's tokens as the numeric arrays that a weights file holds."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kprep.columns.numbers import splits_of
from kprep.columns.packed import offsets_of, strings_in
from kprep.layers.core import stored

FORMS: stored.Forms = {"bytes": ("uint8", 1), "lengths": ("int64", 1), "integers": ("int64", 1)}


def to_arrays(tokens: pa.Array) -> dict[str, np.ndarray]:
    if pa.types.is_integer(tokens.type):
        return {"integers": tokens.to_numpy()}
    offsets = offsets_of(tokens)
    data = np.frombuffer(tokens.buffers()[2] or b"", np.uint8)
    return {"bytes": data[offsets[0] : offsets[-1]], "lengths": np.diff(offsets)}


def from_arrays(arrays: dict[str, np.ndarray], kind: str, owner: str) -> pa.Array:
    if arrays.keys() & ({"bytes", "lengths"} if kind == "integer" else {"integers"}):
        raise stored.of_another_kind(owner, arrays)
    tokens = pa.array(arrays["integers"]) if kind == "integer" else _strings(arrays, owner)
    if len(pc.unique(tokens)) < len(tokens):
        raise stored.damaged(owner, "it holds a token twice")
    return tokens


def _strings(arrays: dict[str, np.ndarray], owner: str) -> pa.Array:
    data, offsets = arrays["bytes"], splits_of(arrays["lengths"])
    if (offsets[1:] < offsets[:-1]).any() or offsets[-1] != data.size:
        raise stored.damaged(owner, "its tokens' lengths do not add up to their bytes")
    return strings_in(data, offsets, pa.large_binary())
