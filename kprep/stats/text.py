"""Counts of the tokens in texts."""

from collections.abc import Callable

import numpy as np

from kprep.columns import Array, Column
from kprep.stats.counts import TokenCounts

# Texts are read about this many tokens at a time, so that those are never all in memory.
_TOKENS_AT_ONCE = 2**16
_FIRST_TEXTS = 64


class TextCounts(TokenCounts):
    """Counts of tokens, with each text as a document. `seen` and `missing` count texts."""

    def __init__(
        self, tokenize: Callable[[Column], Column], by_document: bool, owner: str = "TextCounts"
    ) -> None:
        super().__init__("string", by_document, owner)
        self._tokenize = tokenize

    def _update(self, column: Column) -> None:
        column = as_texts(column)
        shape = tuple(column.values.shape)
        seen, missing = self.seen + int(np.prod(shape)), self.missing
        if column.missing is not None:
            missing += int(column.missing.sum())
        if not column.is_dense or not shape:
            self._count(column)
        elif column.missing is not None and column.missing.size == shape[0]:
            # A missing text is no document, and so leaves the idf weights alone.
            self._count_in_chunks(column.values[~column.missing.ravel()])
        else:
            self._count_in_chunks(column.values)
        self.seen, self.missing = seen, missing

    def tokens_of(self, column: Column) -> Column:
        return self._tokenize(as_texts(column))

    def _count_in_chunks(self, texts: Array) -> None:
        start, step = 0, _FIRST_TEXTS
        while start < texts.shape[0]:
            before = self.seen
            self._count(Column(texts[start : start + step], self.owner))
            start += step
            # At most fourfold, as a run of empty texts says nothing of those that follow.
            step = min(step * _TOKENS_AT_ONCE // max(self.seen - before, 1) + 1, 4 * step)

    def _count(self, texts: Column) -> None:
        super()._update(self._tokenize(texts))


def as_texts(column: Column) -> Column:
    """The column as strings, which one that holds only missing values can stand for."""
    if column.is_strings:
        return column
    if not column.is_blank:
        raise TypeError(
            f"{column.owner} got {column.values.dtype.name} values, but takes strings. Convert "
            "them first, or use a layer for numbers."
        )
    shape = column.values.shape
    return column.with_values(np.full(shape, "", object), np.ones(shape, bool))
