"""StringNormalizer, and onnxruntime's Tokenizer."""

import functools
import re
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from kprep.columns import Array
from kprep.columns.strings import object_array
from kprep.kernel.ops import ops_for
from kprep.onnx.importing.arrays import beside, is_traced, through_tf
from kprep.onnx.importing.key_map import KeyMap
from kprep.onnx.importing.nodes import Node, Parameter, Run, Signature
from kprep.onnx.importing.patterns import LongestMatcher, Pattern
from kprep.onnx.importing.sizes import picked, within_limit

# Never part of UTF-8, so it can mark places in a text.
_CUT = b"\xff"
# No code point past these has a case.
_CASED_POINTS = 0x20000
# A match that is too short is searched again from each of its characters.
_LARGEST_MINCHARNUM = 255

# The onnx package has no schema for onnxruntime's own operators.
TOKENIZER = Signature(
    version=1,
    parameters=(Parameter("X", "T", frozenset({"string"})),),
    is_variadic=False,
    attributes={
        "mark": "INT",
        "mincharnum": "INT",
        "pad_value": "STRING",
        "separators": "STRINGS",
        "tokenexp": "STRING",
    },
    required=frozenset({"mark", "mincharnum", "pad_value"}),
)


def string_normalizer(node: Node) -> Run:
    action = node.choice("case_change_action", ("NONE", "LOWER", "UPPER"))
    locale = node.get("locale", b"").decode()
    if re.match(r"(tr|az|crh|ku|tt)(?![a-z])", locale):
        raise ValueError(f"Its locale {locale!r} has its own rules for I. Use en_US.UTF-8 or C.")
    is_ascii = locale in ("C", "POSIX")
    change = None if action == "NONE" else _case_changer(node, action == "UPPER", is_ascii)
    stopwords, fold, find = node.get("stopwords", ()), None, None
    if len(stopwords):
        fold = None if node.flag("is_case_sensitive") else _case_changer(node, False, is_ascii)
        find = KeyMap.of_positions(node, fold(_checked_text(stopwords)) if fold else stopwords)

    def run(x: Array) -> Array:
        ops = ops_for(x)
        shape, texts = ops.shape(x), _checked_text(ops.reshape(x, [-1]))
        if find is not None:
            if len(shape) not in (1, 2):
                raise ValueError("It drops stop words from shape [C] or [1, C]. Reshape the input.")
            if len(shape) == 2:
                message = "It drops stop words from one row, not {}. Pass a row at a time."
                texts = ops.raise_if(shape[0] != 1, shape[0], message, then=texts)
            kept = ops.select(texts, find(fold(texts) if fold else texts) < 0)
            # One empty string stands in when every word is dropped.
            count = ops.maximum(ops.shape(kept)[0], ops.minimum(ops.cast(shape[-1], np.int64), 1))
            texts = ops.concat([kept, beside(x, [b""], object)], 0)[:count]
            shape = [1, -1] if len(shape) == 2 else [-1]
        return ops.reshape(change(texts) if change else texts, shape)

    return run


def _case_changer(node: Node, to_upper: bool, is_ascii: bool) -> Callable[[Array], Array]:
    """Maps each character to one other, as C does. ICU, in TensorFlow, would make ß into SS."""
    table = {} if is_ascii else _case_table(to_upper)
    old, new = (object_array([chr(n).encode() for n in side]) for side in (table, table.values()))
    find = KeyMap(node, old, new, b"")
    plain = bytes.upper if to_upper else bytes.lower

    def change(texts: Array) -> Array:
        if not is_traced(texts):
            return object_array(
                [
                    plain(text if text.isascii() else text.decode().translate(table).encode())
                    for text in texts
                ]
            )
        if table:
            pieces, places = _cut(texts, r"[^\x00-\x7f]", keeps_matches=True)
            changed = find(pieces)
            pieces = tf.where(changed == b"", pieces, changed)
            texts = tf.strings.unsorted_segment_join(pieces, places[:, 0], tf.size(texts))
        return tf.strings.upper(texts) if to_upper else tf.strings.lower(texts)

    return change


@functools.cache
def _case_table(to_upper: bool) -> dict[int, int]:
    """Unicode's simple case mapping, past ASCII."""
    table = {}
    for point in range(0x80, _CASED_POINTS):
        old = chr(point)
        # Where the full mapping is longer, these give the simple one: ᾳ to ᾼ, and İ to i.
        new = min(old.upper(), old.title(), key=len) if to_upper else old.lower()[0]
        if len(new) == 1 and new != old:
            table[point] = ord(new)
    return table


def _checked_text(texts: Array) -> Array:
    # Each byte may become a string of its own.
    if is_traced(texts):
        size = tf.reduce_sum(tf.cast(tf.strings.length(texts), tf.int64))
        shown = tf.strings.unicode_transcode(within_limit([size], object, texts), "UTF-8", "UTF-8")
    else:
        within_limit([sum(map(len, texts))], object, texts)
        shown = object_array([text.decode(errors="replace").encode() for text in texts])
    broken = shown != texts
    # Python cannot decode a TensorFlow error that quotes the broken bytes themselves.
    message = "It takes UTF-8, which {} is not. Decode the text first."
    return ops_for(texts).raise_if(broken, shown, message, then=texts)


def _cut(texts: Array, pattern: str, keeps_matches: bool) -> tuple[Array, Array]:
    """The pieces between matches, with the matches at odd places if kept, and each one's
    (text, place).
    """

    def cut(texts: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        mark = _CUT + rb"\0" + _CUT if keeps_matches else _CUT
        marked = tf.strings.regex_replace(texts, pattern, mark)
        places, pieces, _ = tf.raw_ops.StringSplitV2(input=marked, sep=_CUT)
        return pieces, places

    pieces, places = through_tf(cut, texts)
    return pieces, places


def tokenizer(node: Node) -> Run:
    least, mark = node.get("mincharnum"), int(node.flag("mark"))
    separators, expression = list(node.get("separators", ())), node.get("tokenexp")
    if bool(separators) == bool(expression) or not 1 <= least <= _LARGEST_MINCHARNUM:
        raise ValueError(
            f"Set one of separators and tokenexp, and a mincharnum of 1 to {_LARGEST_MINCHARNUM}."
        )
    if expression == b"." or separators == [b""]:
        separators, expression = [], b"(?s)."
    splitters = [
        _splitter(Pattern(source.decode()), bool(separators), least)
        for source in separators or [expression]
    ]
    specials = object_array([node.get("pad_value"), b"\x02", b"\x03"])

    def run(x: Array) -> Array:
        if len(x.shape) not in (1, 2):
            raise ValueError("It takes texts of shape [C] or [N, C]. Reshape the input.")
        ops = ops_for(x)
        tokens = _checked_text(ops.reshape(x, [-1]))
        count = ops.shape(tokens)[0]
        rows = ops.range(count)
        for split in splitters:
            tokens, parents = split(tokens)
            rows = ops.gather(rows, parents)
        splits = ops.search(rows, ops.range(count + 1) - 1)
        lengths = splits[1:] - splits[:-1]
        longest = ops.longest(lengths)
        # A batch with no token at all gets no marks either.
        width = longest + 2 * mark * (tf.sign(longest) if is_traced(x) else bool(longest))
        lengths = within_limit([count, width], object, lengths)[:, None]
        places = ops.range(width)[None, :] - mark
        picks = ops.where(places < lengths, splits[:-1, None] + places + len(specials), np.int64(0))
        if mark:
            picks = ops.where(places == lengths, np.int64(2), picks)
            picks = ops.where(places < 0, np.int64(1), picks)
        choices = ops.concat([beside(x, specials), tokens], 0)
        grid = picked(lambda source: ops.gather(source, picks), choices)
        return ops.reshape(grid, [*ops.shape(x), width])

    return run


def _splitter(
    pattern: Pattern, separates: bool, least: int
) -> Callable[[Array], tuple[Array, Array]]:
    """Gives tokens of at least `least` characters, and the position of each one's text."""

    def in_tensorflow(texts: Array) -> tuple[Array, Array]:
        pieces, places = _cut(texts, pattern.source, keeps_matches=not separates)
        keep = through_tf(lambda x: tf.strings.length(x, unit="UTF8_CHAR"), pieces) >= least
        if not separates:
            keep &= places[:, 1] % 2 == 1
        ops = ops_for(pieces)
        return ops.select(pieces, keep), ops.select(places[:, 0], keep)

    # After a short match the search goes on from its second character, and not from its end.
    same_steps = not pattern.may_be_empty if separates else least <= 2
    if pattern.first_is_longest and same_steps:
        return in_tensorflow
    matcher = LongestMatcher(pattern, separates, least)

    def in_python(texts: Array) -> tuple[Array, Array]:
        if is_traced(texts):
            found = tf.numpy_function(in_python, [texts], [tf.string, tf.int64], stateful=False)
            return tf.ensure_shape(found[0], [None]), tf.ensure_shape(found[1], [None])
        rows = matcher.split(texts.tolist())
        parents = np.repeat(np.arange(len(rows)), np.array(list(map(len, rows)), np.int64))
        return object_array([token for row in rows for token in row]), parents

    return in_python
