"""A `Numbering` as the numeric arrays that a weights file holds."""

import numpy as np
import pyarrow as pa

from kprep.layers.core import stored
from kprep.layers.vocabulary import stored_tokens
from kprep.stats.groups import Numbering

# "tables" has a row for each table of tokens or pairs: whether it holds strings, and its length.
FORMS: stored.Forms = {**stored_tokens.FORMS, "tables": ("int64", 2)}


def to_arrays(numbering: Numbering) -> dict[str, np.ndarray]:
    tables = [*numbering.tokens, *numbering.pairs]
    parts = list(map(stored_tokens.to_arrays, tables))
    arrays = {
        name: np.concatenate([np.zeros(0, dtype), *(x[name] for x in parts if name in x)])
        for name, (dtype, _) in stored_tokens.FORMS.items()
    }
    sizes = [(table.type == pa.large_binary(), len(table)) for table in tables]
    return {**arrays, "tables": np.array(sizes, np.int64)}


def from_arrays(arrays: dict[str, np.ndarray], owner: str) -> Numbering:
    rest, tables = {name: arrays[name] for name in stored_tokens.FORMS}, []

    def taken(name: str, count: int) -> np.ndarray:
        if not 0 <= count <= len(rest[name]):
            raise stored.damaged(owner, "its tables are longer than its values")
        first, rest[name] = rest[name][:count], rest[name][count:]
        return first

    if arrays["tables"].shape[1:] != (2,) or len(arrays["tables"]) % 2 == 0:
        raise stored.damaged(owner, f"its tables have shape {arrays['tables'].shape}")
    for is_text, count in arrays["tables"].tolist():
        if is_text:
            lengths = taken("lengths", count)
            part = {"lengths": lengths, "bytes": taken("bytes", int(lengths.sum()))}
        else:
            part = {"integers": taken("integers", count)}
        tables.append(stored_tokens.from_arrays(part, "string" if is_text else "integer", owner))
    columns = len(tables) // 2 + 1
    if any(map(len, rest.values())) or any(x.type != pa.int64() for x in tables[columns:]):
        raise stored.damaged(owner, "its tables do not fit its values")
    return Numbering(tables[:columns], tables[columns:])
