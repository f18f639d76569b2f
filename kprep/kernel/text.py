"""Texts to lists of tokens, with TensorFlow's string ops."""

import math
import re
import string
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from kprep.columns import Array, Column
from kprep.columns.strings import as_text, object_array
from kprep.kernel.layout import is_single_column, without_missing
from kprep.kernel.ops import NUMPY, TENSORFLOW, ops_for
from kprep.kernel.ops.protocol import Size
from kprep.kernel.plain_text import PlainTokenizer
from kprep.shims import tensorflow as tf_shim
from kprep.shims import to_column
from kprep.shims.numpy import known_values
from kprep.stats.text import as_texts

STANDARDIZE = ("lower_and_strip_punctuation", "lower", "strip_punctuation", "unicode", None)
SPLIT = ("whitespace", "character", None)
_ASCII_PUNCTUATION = re.escape(string.punctuation)


@dataclass(frozen=True)
class Tokenizer:
    """Standardises, splits and joins into n-grams.

    Attributes:
        gives_numpy: Whether a custom `standardize` gets known texts as a NumPy array, as it
            does from Keras on jax and torch.
    """

    standardize: str | Callable[[Array], Array] | None
    split: str | Callable[[Array], Array] | None
    ngrams: tuple[int, ...] | None
    gives_numpy: bool

    @property
    def plain(self) -> PlainTokenizer | None:
        """An equal that needs no TensorFlow, if there is one."""
        if (
            self.split != "whitespace"
            or callable(self.standardize)
            or self.standardize == "unicode"
        ):
            return None
        steps = self.standardize or ""
        return PlainTokenizer("lower" in steps, "strip" in steps, self.ngrams)

    def __call__(self, column: Column) -> Column:
        """With a `split`, each text becomes a list. Without, the last axis is that list."""
        column = as_texts(column)
        if self.split is None:
            tokens = self._standardized(column)
            return self._joined(without_missing(tokens) if tokens.splits else tokens)
        outer = text_shape(column.shape, column.owner, column.is_dense)
        plain = self.plain if ops_for(column.values) is NUMPY else None
        if plain is not None:
            return _regrouped(plain(column), outer)
        texts = tf_shim.from_array(self._standardized(column).values)
        if len(outer) < len(texts.shape):
            texts = tf.squeeze(texts, -1)
        if callable(self.split):
            return self._joined(as_texts(_read_back(self.split(texts), column.owner)))
        split = _split_words if self.split == "whitespace" else _split_characters
        tokens, splits = split(tf.reshape(texts, [-1]))
        ragged = Column(tokens, column.owner, splits=(_known_or_traced(splits),))
        sizes = TENSORFLOW.shape(texts)
        return _regrouped(self._joined(ragged), sizes)

    def _standardized(self, column: Column) -> Column:
        how = self.standardize
        if how is None:
            return column
        if callable(how):
            return self._customized(column, how)
        texts = tf_shim.from_array(column.values)
        if how == "unicode":
            # Spaces first: lowering stops at a NUL.
            texts = tf.strings.regex_replace(texts, r"[\p{Z}\p{Cc}]", " ")
            texts = tf.strings.lower(texts, encoding="utf-8")
            texts = tf.strings.regex_replace(texts, rf"[\p{{P}}{_ASCII_PUNCTUATION}]", "")
        if "lower" in how:
            texts = tf.strings.lower(texts)
        if "strip" in how:
            texts = tf.strings.regex_replace(texts, f"[{_ASCII_PUNCTUATION}]", "")
        if column.missing is None:
            return column.with_values(texts)
        return column.with_values(_known_or_traced(texts), column.missing)

    def _customized(self, column: Column, function: Callable[[Array], Array]) -> Column:
        if self.gives_numpy and not tf.is_symbolic_tensor(column.values):
            values = known_values(column.values)
            texts = object_array(list(map(as_text, values.flat))).astype(str).reshape(values.shape)
        else:
            texts = tf_shim.from_array(column.values)
        result = as_texts(_read_back(function(texts), column.owner))
        if not tf.TensorShape(result.shape).is_compatible_with(texts.shape):
            raise ValueError(
                f"{column.owner} gave its standardize function shape {texts.shape} and got back "
                f"{result.shape}. Return one text for each."
            )
        if column.missing is None:
            return column.with_values(result.values)
        # Whatever the function made of the empty string, a missing text stays empty.
        values = _known_or_traced(tf.where(column.missing, "", tf_shim.from_array(result.values)))
        return column.with_values(values, column.missing)

    def _joined(self, tokens: Column) -> Column:
        if self.ngrams is None:
            return tokens
        if tokens.is_sparse or (tokens.splits and len(tokens.values.shape) > 1):
            raise ValueError(f"{tokens.owner} makes n-grams of dense or ragged lists only.")
        values = tf_shim.from_array(tokens.values)
        ops = TENSORFLOW
        if tokens.splits:
            grams, splits = _ngrams(values, tokens.splits[-1], self.ngrams)
            return Column(
                grams, tokens.owner, splits=(*tokens.splits[:-1], _known_or_traced(splits))
            )
        *rows, length = ops.shape(values) or [1]
        edges = ops.range(math.prod(rows) + 1) * length
        grams, _ = _ngrams(tf.reshape(values, [-1]), edges, self.ngrams)
        larger = max if isinstance(length, int) else tf.maximum
        count = sum(larger(length - width + 1, 0) for width in self.ngrams)
        return Column(ops.reshape(grams, [*rows, count]), tokens.owner)


def text_shape(shape: Sequence[Size], owner: str, is_dense: bool = True) -> tuple[Size, ...]:
    """The axes that hold texts, less a last one of size 1."""
    if not is_dense or (len(shape) > 1 and not is_single_column(shape)):
        raise ValueError(
            f"{owner} got shape {tuple(shape)}, but splits one text a row. Pass shape (rows,) or "
            "(rows, 1), or split=None if these are tokens already."
        )
    return tuple(shape[:-1] if len(shape) > 1 else shape)


def _regrouped(tokens: Column, outer: Sequence[Size]) -> Column:
    """Lays one list a text out as the texts were."""
    if len(outer) == 0:
        return Column(tokens.values, tokens.owner)
    ops = ops_for(tokens.splits[0])
    levels = [ops.range(math.prod(outer[:axis]) + 1) * outer[axis] for axis in range(1, len(outer))]
    tokens.splits = (*levels, *tokens.splits)
    return tokens


def _read_back(result: Array, owner: str) -> Column:
    """What a user's function gave, which in a graph may still be a constant."""
    column = to_column(result, owner)
    return column if tf.executing_eagerly() else tf_shim.as_tensors(column)


def _known_or_traced(tensor: tf.Tensor) -> Array:
    if tf.is_symbolic_tensor(tensor):
        return tensor
    return np.asarray(tensor, object if tensor.dtype == tf.string else None)


def _split_words(texts: tf.Tensor) -> tuple[tf.Tensor, Array]:
    places, words, _ = tf.raw_ops.StringSplitV2(input=texts, sep="")
    rows = _known_or_traced(places)[:, 0]
    ops = ops_for(rows)
    splits = ops.search(rows, ops.range(TENSORFLOW.shape(texts)[0] + 1) - 1)
    return words, splits


def _split_characters(texts: tf.Tensor) -> tuple[tf.Tensor, Array]:
    splits, points = tf.raw_ops.UnicodeDecode(input=texts, input_encoding="UTF-8")
    known = _known_or_traced(points)
    ops = ops_for(known)
    each = ops.range(ops.shape(known)[0] + 1)
    characters = tf.raw_ops.UnicodeEncode(
        input_values=points, input_splits=each, output_encoding="UTF-8"
    )
    return characters, splits


def _ngrams(tokens: tf.Tensor, splits: Array, widths: tuple[int, ...]) -> tuple[tf.Tensor, Array]:
    return tf.raw_ops.StringNGrams(
        data=tokens,
        data_splits=splits,
        separator=" ",
        ngram_widths=list(widths),
        left_pad="",
        right_pad="",
        pad_width=0,
        preserve_short_sequences=False,
    )
