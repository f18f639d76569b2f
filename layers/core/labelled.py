"""A batch's labels: given beside it, in a column of it, or in the stream that it came from."""

from typing import Any

from kprep.columns import Table
from kprep.columns.features import named_columns
from kprep.columns.tables import check_columns
from kprep.data.batches import Labelled, is_stream
from kprep.shims import to_column
from kprep.stats.labels import Labels


def check_labels_suit(data: Any, labels: Any, owner: str) -> None:
    if is_stream(data) and not (labels is None or isinstance(labels, str)):
        raise ValueError(
            f"{owner} got labels beside a stream of batches. Put them in the batches, as (x, y), "
            "or name their column."
        )


def split_labels(batch: Any, labels: Any, owner: str) -> tuple[Any, Labels | None]:
    """The batch less its labels, and those. `labels` are values, a column's name, or None."""
    x, y = (batch.x, batch.y) if isinstance(batch, Labelled) else (batch, None)
    name = labels if isinstance(labels, str) else None
    if name is None:
        y = y if labels is None else labels
    else:
        table = named_columns(x, owner) or {}
        if name in table or y is None:
            check_columns([name], table, owner)
            rest = [key for key in table if key != name]
            x, y = Table(rest, lambda place: table[rest[place]]), table[name]
    place = "its labels" if name is None else f"its label {name!r}"
    return x, None if y is None else Labels(to_column(y, f"{owner}, in {place},"), name)
