"""TfIdfVectorizer, which counts the n-grams of a pool in rows of tokens."""

from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from kprep.columns import Array
from kprep.kernel.ids import DROPPED
from kprep.kernel.ops import ops_for
from kprep.onnx.importing.arrays import beside, is_traced
from kprep.onnx.importing.key_map import KeyMap
from kprep.onnx.importing.nodes import Node, Run
from kprep.onnx.importing.ops_ml import vectors
from kprep.onnx.importing.sizes import within_limit

# Each token of an n-gram takes a table of its own.
_LONGEST = 32


class _Grams:
    """The pool's n-grams of one length, found a token at a time so that no code can overflow."""

    def __init__(self, node: Node, grams: np.ndarray, columns: np.ndarray, words: int) -> None:
        length, self._words = grams.shape[1], words
        if length > _LONGEST:
            raise ValueError(f"Its pool has {length}-grams. Keep to {_LONGEST} tokens or fewer.")
        self._steps = []
        codes = grams[:, 0]
        for place in range(1, length):
            prefixes, codes = np.unique(codes * words + grams[:, place], return_inverse=True)
            self._steps.append(KeyMap.of_positions(node, prefixes))
        if len(np.unique(codes)) < len(codes):
            raise ValueError(f"Its pool has one {length}-gram twice. List each once.")
        # By code, after an entry for -1.
        self._columns = np.full(words + 1, DROPPED, np.int64)
        self._columns[codes + 1] = columns

    def find(self, ids: Array, skips: int) -> Array:
        """The column of the n-gram that starts at each token, for each number of skips."""
        ops = ops_for(ids)
        rows, length = ops.shape(ids)
        codes = ids
        if self._steps:
            # A stride past the row's end finds nothing.
            least = tf.minimum if is_traced(length) else min
            count = least(length, skips) + 1 if skips else 1
            ids = within_limit([rows, count, length], np.int64, ids)
            # Read again, so that a graph makes nothing of this size ahead of the check.
            codes, length = ids[:, None], ops.shape(ids)[1]
            strides = ops.range(count)[:, None] + 1
            padded = ops.concat([ids, -ops.ones_like(ids[:, :1])], 1)
            for place, step in enumerate(self._steps, 1):
                places = ops.minimum(ops.range(length) + strides * place, length)
                after = tf.gather(padded, places, axis=1) if is_traced(ids) else padded[:, places]
                # A code of -1 makes the sum negative by itself.
                codes = step(ops.where(after < 0, after, codes * self._words + after))
            codes = ops.reshape(codes, [rows, count * length])
        return ops.gather(beside(ids, self._columns), codes + 1)


def tf_idf_vectorizer(node: Node) -> Run:
    mode = node.choice("mode", ("TF", "IDF", "TFIDF"))
    shortest, longest = node.get("min_gram_length"), node.get("max_gram_length")
    skips, columns = node.get("max_skip_count"), node.get("ngram_indexes")
    if not 1 <= shortest <= longest or skips < 0 or not columns.size or columns.min() < 0:
        raise ValueError(
            "It needs 1 <= min_gram_length <= max_gram_length, and a max_skip_count and "
            "ngram_indexes of 0 or more. Set them so."
        )
    depth = int(columns.max()) + 1
    within_limit([depth], np.float32, columns)
    weights = node.get("weights", ())
    weigh = _weigher(weights, columns, depth) if len(weights) and mode != "TF" else None
    pool = node.one_of("pool_int64s", "pool_strings")
    find = KeyMap.of_positions(node, pool)
    lengths = [
        _Grams(node, grams, own, len(pool))
        for grams, own in _by_length(find(pool), node.get("ngram_counts"), columns)
        if shortest <= grams.shape[1] <= longest
    ]

    def run(x: Array) -> Array:
        if len(x.shape) not in (1, 2):
            raise ValueError("It takes tokens of shape [C] or [N, C]. Reshape the input.")
        ids = find(x[None] if len(x.shape) == 1 else x)
        found = [grams.find(ids, skips) for grams in lengths]
        lit = ops_for(x).concat(found or [ids[:, :0]], 1)
        counts = vectors(lit, "multi_hot" if mode == "IDF" else "count", depth)
        if weigh is not None:
            counts = weigh(counts)
        return counts[0] if len(x.shape) == 1 else counts

    return run


def _weigher(weights: np.ndarray, columns: np.ndarray, depth: int) -> Run:
    """Multiplies each output column by the weight of its n-grams."""
    if len(weights) != len(columns) or not np.isfinite(weights).all():
        raise ValueError(
            f"It has {len(weights)} weights. Give a finite one for each of {len(columns)} n-grams."
        )
    used, firsts, places = np.unique(columns, return_index=True, return_inverse=True)
    factors = weights[firsts]
    if (factors[places] != weights).any():
        raise ValueError("N-grams that share a column differ in weight. Give each its own column.")

    # Spread out only for a call, as one large index in a small file can make `depth` huge.
    def weigh(counts: Array) -> Array:
        if is_traced(counts):
            return counts * tf.scatter_nd(used[:, None], factors, np.array([depth]))
        by_column = np.zeros(depth, np.float32)
        by_column[used] = factors
        return counts * by_column

    return weigh


def _by_length(
    pool: np.ndarray, starts: np.ndarray, columns: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The n-grams of each length that has any, a row each, with their output columns."""
    sizes = np.diff(starts, append=len(pool))
    counts, spare = np.divmod(sizes, np.arange(1, len(starts) + 1))
    if (starts < 0).any() or (sizes < 0).any() or spare.any() or counts.sum() != len(columns):
        raise ValueError(
            f"Its ngram_counts {starts} do not part a pool of {len(pool)} into the "
            f"{len(columns)} n-grams of ngram_indexes. Export the model again."
        )
    ends = np.cumsum(counts)
    for index in np.flatnonzero(counts):
        grams = pool[starts[index] : starts[index] + sizes[index]].reshape(-1, index + 1)
        yield grams, columns[ends[index] - counts[index] : ends[index]]
