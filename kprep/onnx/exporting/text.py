"""Texts to lists of tokens, in standard operators."""

import dataclasses
import string

import numpy as np

from kprep.kernel.text import Tokenizer, text_shape
from kprep.onnx.exporting.fields import Field, padded
from kprep.onnx.exporting.graph import STRING, Graph, Tensor

_OTHER_SPACES = "\t\n\v\f\r"


def tokenized(texts: Field, tokenizer: Tokenizer) -> Field:
    graph = texts.graph
    _check_tokenizer(graph, tokenizer)
    if not texts.is_strings:
        raise graph.cannot(f"it takes strings, but its input holds {texts.values.dtype}.")
    steps = str(tokenizer.standardize)
    # The string operators need a row, so a spare text goes last.
    flat = graph.concat([texts.values.reshape(-1), ["x"]], 0)
    if "lower" in steps:
        # The C locale changes ASCII alone, as the layer does.
        flat = flat.apply("StringNormalizer", case_change_action="LOWER", locale="C")
    if "strip" in steps:
        flat = _replaced(flat, string.punctuation, "")
    if tokenizer.split is None:
        values = flat.slice(0, -1).reshape(texts.values.shape())
        tokens = dataclasses.replace(texts, values=values, feeds=())
    else:
        text_shape(texts.shape, graph.owner, texts.absent is None)
        if len(texts.shape) > 2:
            raise graph.cannot(f"it got shape {texts.shape}. Give it one text a row.")
        # Runtimes disagree on what whitespace is, so the split is at spaces alone.
        words = _pieces(_replaced(flat, _OTHER_SPACES, " "), " ").slice(0, -1)
        tokens = Field(words, (texts.shape[0], None), absent=words == "")
    return tokens if tokenizer.ngrams is None else _ngrams(tokens, tokenizer.ngrams)


def _check_tokenizer(graph: Graph, tokenizer: Tokenizer) -> None:
    for name in ("standardize", "split"):
        if callable(getattr(tokenizer, name)):
            raise graph.cannot(
                f"its {name} is a Python function. Use a built-in choice, or apply the function "
                f"before the graph and pass {name}=None."
            )
    if tokenizer.standardize == "unicode":
        raise graph.cannot(
            'no operator lowers every script as standardize="unicode" does. Use another choice, '
            "or standardize before the graph and pass standardize=None."
        )
    if tokenizer.split == "character":
        raise graph.cannot(
            "no standard operator splits a text into characters. Split before the graph, and "
            "pass split=None."
        )


def _pieces(texts: Tensor, delimiter: str) -> Tensor:
    split = texts.graph.add_many("StringSplit", [texts], [STRING, np.int64], delimiter=delimiter)
    return split[0]


def _replaced(texts: Tensor, characters: str, replacement: str) -> Tensor:
    """ONNX has no replace, so texts are split at each character and joined again.

    The replacement may also be added to the end of a text.
    """

    def without(texts: Tensor, character: str) -> Tensor:
        pieces = _pieces(texts, character)

        def join(index: Tensor, joined: Tensor) -> list[Tensor]:
            joined = joined + replacement if replacement else joined
            return [joined + pieces.take(index + 1, axis=1)]

        return texts.graph.loop(pieces.size(1).reshape() - 1, [pieces.take(0, axis=1)], join)[0]

    def without_all() -> Tensor:
        result = texts
        for character in characters:
            result = without(result, character)
        return result

    choices = "".join(rf"\x{ord(character):02x}" for character in characters)
    has_any = texts.apply("RegexFullMatch", dtype="bool", pattern=f"(?s).*[{choices}].*")
    return texts.graph.only_if(has_any, without_all, texts)


def _ngrams(tokens: Field, widths: tuple[int, ...]) -> Field:
    graph = tokens.graph
    if len(tokens.shape) != 2:
        raise graph.cannot(f"it got tokens of shape {tokens.shape}. Give it one list a row.")
    lists = padded(tokens, "")
    assert lists.absent is not None
    length, spare = lists.values.size(1), (lists.values.size(0), max(widths))
    words = graph.concat([lists.values, graph.tensor("", STRING).expand(*spare)], 1)
    gaps = graph.concat([lists.absent, graph.tensor(True).expand(*spare)], 1)
    joined = [lists.values]
    for shift in range(1, max(widths)):
        joined.append(joined[-1] + " " + words.slice(shift, length + shift, axis=1))
    grams = Field(
        graph.concat([joined[width - 1] for width in widths], 1),
        (tokens.shape[0], None),
        absent=graph.concat([gaps.slice(n - 1, length + (n - 1), axis=1) for n in widths], 1),
    )
    if tokens.absent is not None:
        return grams
    size = tokens.shape[1]
    count = None if size is None else sum(max(size - width + 1, 0) for width in widths)
    return dataclasses.replace(padded(grams, "", count), absent=None)
