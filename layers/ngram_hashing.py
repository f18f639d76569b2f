"""`NgramHashing`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

from kprep.columns import Column, Shape
from kprep.columns.numbers import is_float
from kprep.kernel.arguments import checked_size
from kprep.kernel.characters import once_for_each_string, one_a_row
from kprep.kernel.encode import Ids
from kprep.kernel.ngrams import ngram_bins, unit_weights
from kprep.kernel.ops import numpy_dtype
from kprep.layers.core.base import Config, Example, register
from kprep.layers.core.encoding import EncodingLayer
from kprep.plan import Reads

_LONGEST_NGRAM = 32


@register
class NgramHashing(EncodingLayer):
    """Encodes a string by its character n-grams, so that strings that look alike land close.

    It suits dirty categories, misspellings and scripts with no spaces. Case is ignored, and a
    space is put at each end. The n-grams are counted in hash bins, and the counts scaled to
    length 1. An empty or missing string gives zeros.

    Args:
        num_bins: The width of the output.
        ngram_size: The number of characters in an n-gram, up to 32.
        sparse: Whether to give the backend's sparse tensor.

    >>> x = keras.ops.convert_to_numpy(kprep.NgramHashing(1024)(["London", "LONDN", "Paris"]))
    >>> [round(float(x[0] @ other), 2) for other in x]
    [1.0, 0.55, 0.0]
    """

    encoding_name = "n-grams"
    reads = Reads("strings", one_a_row=True)

    def __init__(
        self, num_bins: int, ngram_size: int = 3, sparse: bool = False, **kwargs: Any
    ) -> None:
        super().__init__("count", sparse, **kwargs)
        self.num_bins = checked_size(self.owner, "num_bins", num_bins)
        self.ngram_size = checked_size(self.owner, "ngram_size", ngram_size)
        if self.ngram_size > _LONGEST_NGRAM:
            raise ValueError(
                f"{self.owner} got ngram_size={ngram_size}. Pass {_LONGEST_NGRAM} or less."
            )
        if not is_float(numpy_dtype(self.dtype)):
            raise ValueError(f"{self.owner} got dtype={self.dtype!r}. Pass a dtype of floats.")
        self.supports_jit = False

    @property
    def num_ids(self) -> int:
        return self.num_bins

    def ids_shape(self, shapes: Sequence[Shape]) -> Shape:
        return (*one_a_row(shapes[0], self.owner), None)

    def rule_on_columns(self, *columns: Column) -> Column:
        (texts,) = columns
        has_rows = one_a_row(texts.shape, texts.owner, texts.is_dense)
        bins = once_for_each_string(
            texts, lambda strings: ngram_bins(strings, self.ngram_size, self.num_bins, texts.owner)
        )
        return bins if has_rows else Column(bins.values, bins.owner)

    def as_output(self, result: Column) -> Column | Ids:
        ids = cast(Ids, super().as_output(result))
        return replace(ids, weights=unit_weights(result, self.num_bins))

    def probe_values(self) -> tuple[Sequence[str], Sequence[str]]:
        return ["a", "London", "aaaa aaaa", "STRASSE straße", "北京市"], ()

    @classmethod
    def examples(cls) -> Sequence[Example]:
        texts = ["London", "", None, "北京市 İß", "aaaaa"]
        return [Example(cls(16), texts), Example(cls(7, 2, sparse=True), texts)]

    def shared_config(self) -> Config:
        return {key: x for key, x in super().shared_config().items() if key != "output_mode"}

    def get_config(self) -> Config:
        return {**super().get_config(), "num_bins": self.num_bins, "ngram_size": self.ngram_size}
