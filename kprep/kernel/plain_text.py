"""The tokenizer that needs no TensorFlow: quicker on known texts, and light for Ray's workers."""

import itertools
import string
from dataclasses import dataclass

import numpy as np

from kprep.columns import CodedStrings, Column
from kprep.columns.numbers import splits_of
from kprep.columns.strings import as_bytes, object_array

_PUNCTUATION = string.punctuation.encode()


@dataclass(frozen=True)
class PlainTokenizer:
    """Splits known texts at ASCII whitespace, to the byte as TensorFlow's ops do in a graph."""

    lower: bool
    strip_punctuation: bool
    ngrams: tuple[int, ...] | None

    def __call__(self, column: Column) -> Column:
        """Takes one text a value, and gives a list of tokens in its place."""
        values = column.values
        texts = values.decode() if isinstance(values, CodedStrings) else np.asarray(values, object)
        rows = list(map(self._tokens, texts.ravel().tolist()))
        tokens = object_array(list(itertools.chain.from_iterable(rows)))
        return Column(tokens, column.owner, splits=(splits_of(list(map(len, rows))),))

    def _tokens(self, text: str | bytes) -> list[bytes]:
        data = as_bytes(text)
        if self.lower:
            data = data.lower()
        if self.strip_punctuation:
            data = data.translate(None, _PUNCTUATION)
        words = data.split()
        if self.ngrams is None:
            return words
        return [
            b" ".join(words[start : start + width])
            for width in self.ngrams
            for start in range(len(words) - width + 1)
        ]
