"""Texts to lists of tokens, in standard operators."""

import string
from collections.abc import Callable
from dataclasses import replace
from typing import cast

from kprep.columns import Column
from kprep.kernel.layout import as_lists, without_missing
from kprep.kernel.padding import fit_to_length
from kprep.kernel.text import Tokenizer, text_shape
from kprep.onnx.exporting.loops import loop, only_if
from kprep.onnx.exporting.tensor import GraphTensor

_OTHER_SPACES = "\t\n\v\f\r"


def tokenized(texts: Column, tokenizer: Callable[[Column], Column]) -> Column:
    """What `tokenizer` gives, for texts in a graph."""
    if not isinstance(tokenizer, Tokenizer) or not (
        replace(tokenizer, split=tokenizer.split or "whitespace").plain
    ):
        raise ValueError("ONNX can only lower ASCII, strip punctuation and split at whitespace.")
    ops, steps = cast(GraphTensor, texts.values).ops, str(tokenizer.standardize)
    # The string operators need a row, so a spare text goes last.
    flat = ops.concat([ops.reshape(texts.values, [-1]), ["x"]], 0)
    if "lower" in steps:
        # The C locale changes ASCII alone, as the layer does.
        flat = flat.apply("StringNormalizer", case_change_action="LOWER", locale="C")
    if "strip" in steps:
        flat = _replaced(flat, string.punctuation, "")
    if tokenizer.split is None:
        tokens = texts.with_values(ops.reshape(flat[:-1], ops.shape(texts.values)), texts.missing)
        tokens = without_missing(tokens) if tokens.splits else tokens
    elif len(text_shape(texts.shape, texts.owner, texts.is_dense)) > 1:
        raise ValueError(f"it got shape {texts.shape}. Give it one text a row.")
    else:
        # Runtimes disagree on what whitespace is, so the split is at spaces alone.
        words = _pieces(_replaced(flat, _OTHER_SPACES, " "), " ")[:-1]
        tokens = without_missing(as_lists(Column(words, texts.owner, words == "")))
    return tokens if tokenizer.ngrams is None else _ngrams(tokens, tokenizer.ngrams)


def _pieces(texts: GraphTensor, delimiter: str) -> GraphTensor:
    """A row of pieces for each text, padded with empty ones."""
    graph = texts.ops.graph
    names = [graph.new_name(), graph.new_name()]
    graph.add("StringSplit", [texts.name], names, delimiter=delimiter)
    return replace(texts, name=names[0], shape=(*texts.shape, None))


def _replaced(texts: GraphTensor, characters: str, replacement: str) -> GraphTensor:
    """ONNX has no replace, so texts are split at each character and joined again.

    The replacement may also be added to the end of a text.
    """

    def without(texts: GraphTensor, character: str) -> GraphTensor:
        pieces = _pieces(texts, character)

        def piece(index: GraphTensor | int) -> GraphTensor:
            return pieces.apply("Gather", index, shape=texts.shape, axis=1)

        def join(index: GraphTensor, joined: GraphTensor) -> list[GraphTensor]:
            return [(joined + replacement if replacement else joined) + piece(index + 1)]

        return loop(cast(GraphTensor, texts.ops.shape(pieces)[1]) - 1, [piece(0)], join)[0]

    def without_all() -> GraphTensor:
        result = texts
        for character in characters:
            result = without(result, character)
        return result

    choices = "".join(rf"\x{ord(character):02x}" for character in characters)
    has_any = texts.apply("RegexFullMatch", dtype=bool, pattern=f"(?s).*[{choices}].*")
    return only_if(has_any, without_all, texts)


def _ngrams(tokens: Column, widths: tuple[int, ...]) -> Column:
    ops, words = (
        cast(GraphTensor, tokens.values).ops,
        fit_to_length(tokens, None, padding="").values,
    )
    joined = [words]
    for shift in range(1, max(widths)):
        joined.append(joined[-1][..., :-1] + " " + words[..., shift:])
    grams = ops.concat([joined[width - 1] for width in widths], -1)
    if not tokens.splits:
        return Column(grams, tokens.owner)
    (splits,) = tokens.splits
    is_padding = ops.range(ops.shape(words)[1]) >= (splits[1:] - splits[:-1])[:, None]
    ends_in_padding = ops.concat([is_padding[:, width - 1 :] for width in widths], 1)
    return without_missing(as_lists(Column(grams, tokens.owner, ends_in_padding)))
