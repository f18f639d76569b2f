"""`TextVectorization`."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import keras

from kprep.columns import Column, Shape
from kprep.data.batches import VectorMeaning
from kprep.kernel.arguments import check_choice, checked_size
from kprep.kernel.ids import DROPPED, REDUCING_MODES
from kprep.kernel.ops import NUMPY, ops_for, to_engine
from kprep.kernel.padding import fit_to_length
from kprep.kernel.text import (
    SPLIT,
    STANDARDIZE,
    Tokenizer,
    text_shape,
)
from kprep.layers.core.base import Config, Example, register
from kprep.layers.core.tensors import BACKEND, ExactTensor, Symbolic
from kprep.layers.vocabulary.lookup import LookupLayer
from kprep.plan import Reads
from kprep.shims import Tensor
from kprep.stats.state import State
from kprep.stats.text import TextCounts

_LONGEST_NGRAM = 1024


@register
class TextVectorization(LookupLayer):
    """Splits texts into tokens, and maps those to ids or vectors.

    Id 0 is padding and id 1 is "[UNK]"; in vector modes "[UNK]" is column 0. A missing text has
    no tokens.

    Args:
        max_tokens: The largest size of the vocabulary, counting padding and "[UNK]". `adapt`
            keeps the commonest tokens.
        standardize: How to clean a text. "lower_and_strip_punctuation", "lower" and
            "strip_punctuation" know only ASCII. "unicode" handles the case, punctuation and
            spaces of any script. None does nothing. A function gets a tf tensor, or a NumPy
            array in an eager call on jax or torch.
        split: "whitespace", "character", None if the last axis holds tokens already, or a
            function from a tf tensor of texts to a ragged one of tokens.
        ngrams: The greatest number of tokens to join, or a tuple of each number to use.
        output_mode: "int" for the ids, or "one_hot", "multi_hot", "count" or "tf_idf" for vectors.
        output_sequence_length: In "int" mode, the length to cut or pad to. By default, the
            length of the batch's longest text.
        pad_to_max_tokens: Whether vectors are `max_tokens` wide, however small the vocabulary.
        vocabulary: A column of tokens, or the path of a text file with one on each line.
        idf_weights: In "tf_idf" mode with a `vocabulary`, a weight for each of its tokens.
        sparse: Whether to give the backend's sparse tensor. Not for "int" mode.
        ragged: In "int" mode, whether to give a `tf.RaggedTensor` in place of padding.
        encoding: The encoding of a vocabulary file, and of bytes that are not UTF-8.
        name: The layer's name.
        min_frequency: How often `adapt` must see a token to keep it.

    >>> layer = kprep.TextVectorization(vocabulary=["good", "day"], output_sequence_length=3)
    >>> keras.ops.convert_to_numpy(layer(["Good day!", "A day"])).tolist()
    [[2, 3, 0], [1, 3, 0]]
    """

    encoding_name = "text"
    rows_a_step = 2**15

    def __init__(
        self,
        max_tokens: int | None = None,
        standardize: str | Callable[[Tensor], Tensor] | None = "lower_and_strip_punctuation",
        split: str | Callable[[Tensor], Tensor] | None = "whitespace",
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
        self._tokenizer = Tokenizer(standardize, split, widths, not BACKEND.weights_are_tf)
        self.reads = Reads("strings", one_a_row=split is not None)

    def adapt(  # type: ignore[override]
        self,
        data: Any,
        batch_size: int | None = None,
        steps: int | None = None,
        *,
        verbose: int = 1,
    ) -> None:
        """Learns the vocabulary in one pass. If this fails, the layer stays as it was.

        Args:
            data: Texts, in any form that `StringLookup.adapt` takes.
            batch_size: Has no effect, as in Keras.
            steps: The most batches to read.
            verbose: 0 for no progress bar. Otherwise one appears after a second.
        """
        super().adapt(data, steps, verbose=verbose)

    def build(self, input_shape: Shape | None = None) -> None:
        """There is nothing to build. As in Keras, the shape may be left out."""

    def new_state(self) -> State:
        tokenizer = self._tokenizer
        return TextCounts(tokenizer.plain or tokenizer, self.output_mode == "tf_idf", self.owner)

    def as_rows(self, column: Column, vector: VectorMeaning) -> Column:
        if self._tokenizer.split is not None:
            text_shape(column.shape, self.owner, column.is_dense)
            return column
        return super().as_rows(column, vector)

    def ids_shape(self, shapes: Sequence[Shape]) -> Shape:
        shape, widths = tuple(shapes[0]), self._tokenizer.ngrams
        if self._tokenizer.split is not None:
            shape = (*text_shape(shape, self.owner), None)
        elif widths is not None and (not shape or shape[-1] is not None):
            length = (shape[-1] or 0) if shape else 1
            shape = (*shape[:-1], sum(max(length - width + 1, 0) for width in widths))
        if self.output_sequence_length is None or not shape:
            return shape
        return (*shape[:-1], None if self.ragged else self.output_sequence_length)

    def output_spec_for(self, inputs: list[Symbolic]) -> Symbolic:
        spec = super().output_spec_for(inputs)
        is_ragged = self.ragged and (self._tokenizer.split is not None or inputs[0].ragged)
        return ExactTensor(spec.shape, spec.dtype, spec.sparse, ragged=is_ragged)

    def rule_on_columns(self, *columns: Column) -> Column:
        (texts,) = columns
        ops = ops_for(texts.values)
        ids = super().rule_on_columns(to_engine(ops.tokenize(self._tokenizer, texts)))
        if self.output_mode in REDUCING_MODES and len(ids.splits) < 2:
            return ids
        if self.output_mode == "int":
            ids = fit_to_length(ids, self.output_sequence_length, self.ragged)
        elif ids.splits:
            ids = fit_to_length(ids, None, padding=DROPPED)
            if self.output_mode == "one_hot":
                # The new axis keeps that of the tokens, even where no text has more than one.
                ids = ids.with_values(ids.values[..., None])
        if not (ids.splits and texts.is_dense) or self.ragged:
            return ids
        # The axes around the texts were never ragged.
        outer = text_shape(
            list(texts.values.shape) if ops is NUMPY else ops.shape(texts.values), self.owner
        )
        ops = ops_for(ids.values)
        return Column(ops.reshape(ids.values, [*outer, *ops.shape(ids.values)[1:]]), ids.owner)

    def unsupported(self) -> dict[str, str]:
        tokenizer = self._tokenizer
        functions = [
            name for name in ("standardize", "split") if callable(getattr(tokenizer, name))
        ]
        if functions:
            return {
                "onnx": f"its {functions[0]} is a Python function. Use a built-in choice, or apply "
                f"the function before the graph and pass {functions[0]}=None."
            }
        if tokenizer.standardize == "unicode":
            return {
                "onnx": 'no operator lowers every script as standardize="unicode" does. Use '
                "another choice, or standardize before the graph and pass standardize=None."
            }
        if tokenizer.split == "character":
            return {
                "onnx": "no standard operator splits a text into characters. Split before the "
                "graph, and pass split=None."
            }
        return {}

    def probe_values(self) -> tuple[Sequence[object], Sequence[object]]:
        words = list(map(str, self.get_vocabulary(False)))
        some = words[:: len(words) // 256 + 1]
        sentences = [" ".join(some[start : start + 5]) for start in range(0, len(some), 3)]
        noisy = [f"\t{text.title().replace(' ', ',  ')}!\n{text}" for text in sentences[:16]]
        return some + sentences, noisy

    @classmethod
    def examples(cls) -> Sequence[Example]:
        return [
            Example(cls(output_sequence_length=3), ["Good day!", None, "A good, good day out"]),
            Example(cls(ngrams=2, output_mode="tf_idf"), ["to be or not to be", "", "Be"]),
            Example(
                cls(standardize="unicode", split="character", output_mode="count"), ["Été", "été!"]
            ),
        ]

    def get_config(self) -> Config:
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
    def from_checked_config(cls, config: Config) -> Self:
        functions = {
            name: keras.saving.deserialize_keras_object(config[name])
            for name in ("standardize", "split")
            if isinstance(config.get(name), dict)
        }
        return super().from_checked_config({**config, **functions})


def _ngram_widths(owner: str, ngrams: int | Sequence[int] | None) -> tuple[int, ...] | None:
    if ngrams is None:
        return None
    is_listed = isinstance(ngrams, list | tuple) and len(ngrams) > 0
    given = ngrams if is_listed and isinstance(ngrams, list | tuple) else [ngrams]
    widths = tuple(checked_size(owner, "ngrams", n) for n in given)
    if max(widths) > _LONGEST_NGRAM:
        raise ValueError(f"{owner} got ngrams={ngrams!r}. Join at most {_LONGEST_NGRAM} tokens.")
    return widths if is_listed else tuple(range(1, widths[0] + 1))
