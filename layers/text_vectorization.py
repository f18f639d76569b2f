"""`TextVectorization`."""

from collections.abc import Callable, Sequence
from typing import Any

import keras

from kprep.columns import Column, Shape
from kprep.data.batches import VectorMeaning
from kprep.kernel.arguments import check_choice, checked_size
from kprep.kernel.ids import REDUCING_MODES
from kprep.kernel.ops import ops_for
from kprep.kernel.text import (
    SPLIT,
    STANDARDIZE,
    Tokenizer,
    fit_to_length,
    padded_for_one_hot,
    regroup_dense,
    text_shape,
)
from kprep.layers.core.base import ExactTensor, register
from kprep.layers.vocabulary.lookup import LookupLayer
from kprep.stats.state import State
from kprep.stats.text import TextCounts

_LONGEST_NGRAM = 1024


@register
class TextVectorization(LookupLayer):
    """Splits texts into tokens, and maps those to ids or vectors.

    Id 0 is padding and id 1 is "[UNK]"; in vector modes "[UNK]" is column 0. A missing text has
    no tokens. The arguments not listed here are as for `StringLookup`.

    Args:
        standardize: "lower_and_strip_punctuation", "lower" or "strip_punctuation", which know
            only ASCII; "unicode", which lowers any script, strips its punctuation and reads its
            spaces; None; or a function. That gets a tf tensor, or a NumPy array when called
            eagerly on jax or torch.
        split: "whitespace", "character", None if the last axis holds tokens already, or a
            function from a tf tensor of texts to a ragged one of tokens.
        ngrams: The greatest number of tokens to join, or a tuple of each number to use.
        output_sequence_length: In "int" mode, the length to cut or pad to. By default, that of
            the batch's longest text.
        ragged: In "int" mode, whether to give a `tf.RaggedTensor` in place of padding.

    >>> layer = kprep.TextVectorization(vocabulary=["good", "day"], output_sequence_length=3)
    >>> keras.ops.convert_to_numpy(layer(["Good day!", "A day"])).tolist()
    [[2, 3, 0], [1, 3, 0]]
    """

    _reads = "string"
    _rows_a_step = 2**15

    def __init__(
        self,
        max_tokens: int | None = None,
        standardize: str | Callable[..., Any] | None = "lower_and_strip_punctuation",
        split: str | Callable[..., Any] | None = "whitespace",
        ngrams: int | Sequence[int] | None = None,
        output_mode: str = "int",
        output_sequence_length: int | None = None,
        pad_to_max_tokens: bool = False,
        vocabulary: Any = None,
        idf_weights: Any = None,
        sparse: bool = False,
        ragged: bool = False,
        encoding: str = "utf-8",
        name: str | None = None,
        *,
        min_frequency: int = 1,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            num_oov_indices=1,
            mask_token="",
            oov_token="[UNK]",
            invert=False,
            encoding=encoding,
            vocabulary=vocabulary,
            max_tokens=max_tokens,
            idf_weights=idf_weights,
            min_frequency=min_frequency,
            sparse=sparse,
            output_mode=output_mode,
            name=name,
            pad_to_max_tokens=pad_to_max_tokens,
            **kwargs,
        )
        owner = self.owner
        for argument, value, choices in (
            ("standardize", standardize, STANDARDIZE),
            ("split", split, SPLIT),
        ):
            if not callable(value):
                check_choice(owner, argument, value, choices)
        if self.output_mode != "int" and (ragged or output_sequence_length is not None):
            raise ValueError(
                f"{owner} got ragged or output_sequence_length with output_mode="
                f'{self.output_mode!r}. They are for output_mode="int".'
            )
        if output_sequence_length is not None:
            output_sequence_length = checked_size(
                owner, "output_sequence_length", output_sequence_length
            )
        self.output_sequence_length = output_sequence_length
        self.ragged = bool(ragged)
        self._ngrams_is_count = not isinstance(ngrams, list | tuple)
        widths = _ngram_widths(owner, ngrams)
        self._tokenizer = Tokenizer(standardize, split, widths, self._backend != "tensorflow")

    def adapt(  # type: ignore[override]
        self,
        data: Any,
        batch_size: int | None = None,
        steps: int | None = None,
        *,
        verbose: int = 1,
    ) -> None:
        """As `StringLookup.adapt`. `batch_size` has no effect, as in Keras."""
        super().adapt(data, steps, verbose=verbose)

    def build(self, input_shape: Any = None) -> None:
        """There is nothing to build. As in Keras, the shape may be left out."""

    def _new_state(self) -> State:
        tokenizer = self._tokenizer
        return TextCounts(tokenizer.plain or tokenizer, self.output_mode == "tf_idf", self.owner)

    def _as_rows(self, column: Column, vector: VectorMeaning) -> Column:
        if self._tokenizer.split is not None:
            text_shape(column.shape, self.owner, column.is_dense)
            return column
        return super()._as_rows(column, vector)

    def _ids_shape(self, shapes: Sequence[Shape]) -> Shape:
        shape, widths = tuple(shapes[0]), self._tokenizer.ngrams
        if self._tokenizer.split is not None:
            shape = (*text_shape(shape, self.owner), None)
        elif widths is not None and (not shape or shape[-1] is not None):
            length = (shape[-1] or 0) if shape else 1
            shape = (*shape[:-1], sum(max(length - width + 1, 0) for width in widths))
        if self.output_sequence_length is None or not shape:
            return shape
        return (*shape[:-1], None if self.ragged else self.output_sequence_length)

    def compute_output_spec(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        spec = super().compute_output_spec(inputs, *args, **kwargs)
        is_ragged = self.ragged and (self._tokenizer.split is not None or inputs.ragged)
        return ExactTensor(spec.shape, spec.dtype, spec.sparse, ragged=is_ragged)

    def _ids(self, *columns: Column) -> Column:
        (texts,) = columns
        ids = super()._ids(self._tokenizer(texts))
        if self.output_mode in REDUCING_MODES and len(ids.splits) < 2:
            return ids
        if self.output_mode == "one_hot":
            ids = padded_for_one_hot(ids)
        elif self.output_mode == "int":
            ids = fit_to_length(ids, self.output_sequence_length, self.ragged)
        else:
            ids = fit_to_length(ids, None, keep_ragged=False, padding=-1)
        if ids.splits and texts.is_dense and not self.ragged:
            # The axes around the texts were never ragged.
            outer = text_shape(ops_for(texts.values).shape(texts.values), self.owner)
            return regroup_dense(Column(ids.values, ids.owner), outer)
        return ids

    def get_config(self) -> dict[str, Any]:
        tokenizer = self._tokenizer
        widths = tokenizer.ngrams
        return {
            **super().get_config(),
            "standardize": tokenizer.standardize,
            "split": tokenizer.split,
            "ngrams": len(widths) if widths and self._ngrams_is_count else widths,
            "output_sequence_length": self.output_sequence_length,
            "ragged": self.ragged,
        }

    @classmethod
    def _from_config(cls, config: dict[str, Any]) -> Any:
        functions = {
            name: keras.saving.deserialize_keras_object(config[name])
            for name in ("standardize", "split")
            if isinstance(config.get(name), dict)
        }
        return super()._from_config({**config, **functions})


def _ngram_widths(owner: str, ngrams: Any) -> tuple[int, ...] | None:
    if ngrams is None:
        return None
    is_listed = isinstance(ngrams, list | tuple) and len(ngrams) > 0
    widths = tuple(checked_size(owner, "ngrams", n) for n in (ngrams if is_listed else [ngrams]))
    if max(widths) > _LONGEST_NGRAM:
        raise ValueError(f"{owner} got ngrams={ngrams!r}. Join at most {_LONGEST_NGRAM} tokens.")
    return widths if is_listed else tuple(range(1, widths[0] + 1))
