"""Strings and integers to hash bins."""

import functools

import numpy as np
import tensorflow as tf

from kprep.columns import Array, Column, empty_aligned
from kprep.kernel import fingerprint
from kprep.kernel.blocks import Blockwise, can_compile, in_cache
from kprep.kernel.fingerprint import ALL_WORDS
from kprep.kernel.ids import as_integers, drop_where
from kprep.kernel.in_tf_data import Compiled, in_pieces
from kprep.kernel.ops import NUMPY, TENSORFLOW, Salt, has_dropped, in_tf_data, ops_for
from kprep.kernel.ops.numpy import all_below
from kprep.payback import Payback
from kprep.shims.tensorflow import from_array, view
from kprep.threads import for_each_block

MaskValue = str | bytes | int | float | None
# From so many ids a call, arithmetic beats the string ops: in NumPy on short ids, and in XLA.
_LEAST_IN_NUMPY, _LEAST_COMPILED = 2048, 8192
# Compiling costs as much as hashing this many ids without.
_payback = Payback(2**21)
# Ids below this get a table of their hashes, once as much work has gone into hashing them. A small
# call counts for more than its ids, as the string ops are slow to start.
_TABLED_IDS = 2**20
_table_payback = Payback(_TABLED_IDS)
_TABLE_BLOCK = 2**16


def hash_column(
    column: Column, num_bins: int, salt: Salt, mask_value: MaskValue, dtype: str = "int64"
) -> Column:
    """The bin of each value. With a `mask_value`, it and missing values own bin 0.

    `dtype` holds any bin, and is a hint that spares large batches a cast.
    """
    has_mask = mask_value is not None and num_bins > 1
    bins = num_bins - has_mask
    ops, broken = ops_for(column.values), None
    if column.is_strings:
        ids = ops.hash_strings(column.values, bins, salt)
    else:
        is_bool = ops.dtype(column.values).kind == "b"
        column, broken = as_integers(column)
        if is_bool:
            ids = ops.gather(_known_bins(("false", "true"), bins, salt), column.values)
        else:
            ids = hash_integers(column.values, bins, salt, dtype)
    if has_mask:
        is_mask = _is_mask(column, mask_value)
        ids = ids + 1 if is_mask is None else ops.where(is_mask, np.int64(0), ids + 1)
    if column.missing is not None:
        missing_bin = np.int64(0) if has_mask else _known_bins(("",), bins, salt)[0]
        ids = ops.where(column.missing, missing_bin, ids)
    return column.with_values(drop_where(broken, ids), column.missing)


def hash_integers(ids: Array, bins: int, salt: Salt, dtype: str = "int64") -> Array:
    """The bin of each id's decimal text."""
    ops = ops_for(ids)
    if ops is TENSORFLOW and in_tf_data() and salt is None:
        return _in_tf_data(bins)([ids])
    if ops is TENSORFLOW and not ops.is_xla():
        return _hash_as_strings(ids, bins, salt)
    if ops is not NUMPY:
        return _hash_by_arithmetic(ids, bins, salt, ALL_WORDS)
    is_tabled = salt is None and all_below(ids, _TABLED_IDS)
    if is_tabled and _table_payback.is_due(None, max(ids.size, _LEAST_IN_NUMPY)):
        return _hash_by_table(ids, bins, dtype)
    if ids.size >= _LEAST_IN_NUMPY:
        words = 1 if is_tabled else _words_for(ids)
        key = (bins, salt, words, dtype)
        may_compile = ids.size >= _LEAST_COMPILED and not is_tabled and can_compile()
        if may_compile and _payback.is_due(key, ids.size):
            return _compiled(*key)([ids])
        if words == 1 and salt is None:
            return in_cache(lambda part: _hash_by_arithmetic(part, bins, salt, words), [ids])
    return view(_hash_as_strings(from_array(ids), bins, salt))


def _words_for(ids: np.ndarray) -> int:
    """The number of words that hold the text of each of the ids."""
    return ALL_WORDS if has_dropped(ids) else (len(str(ids.max())) + 7) // 8


def _hash_as_strings(ids: tf.Tensor, bins: int, salt: Salt) -> tf.Tensor:
    return TENSORFLOW.hash_strings(tf.raw_ops.AsString(input=ids), bins, salt)


def _hash_by_arithmetic(ids: Array, bins: int, salt: Salt, words: int) -> Array:
    ops = ops_for(ids)
    ids = ids if ops.dtype(ids) == np.uint64 else ops.cast(ids, np.int64)
    text = fingerprint.decimal_text(ops, ids, words)
    hashed = fingerprint.siphash(ops, text, salt) if salt else fingerprint.farmhash(ops, text)
    return ops.bitcast(ops.modulo(hashed, bins), np.int64)


def _hash_by_table(ids: np.ndarray, bins: int, dtype: str) -> np.ndarray:
    table = _fingerprint_table()
    if ids.size <= _TABLE_BLOCK:
        return np.asarray(NUMPY.modulo(table[ids], bins)).view(np.int64)
    flat, result = ids.reshape(-1), empty_aligned((ids.size,), np.dtype(dtype))

    def hash_block(first: int) -> None:
        part = slice(first, first + _TABLE_BLOCK)
        result[part] = NUMPY.modulo(table.take(flat[part].astype(np.intp, copy=False)), bins)

    for_each_block(hash_block, range(0, ids.size, _TABLE_BLOCK))
    return result.reshape(ids.shape)


@functools.cache
def _fingerprint_table() -> np.ndarray:
    def of_block(ids: np.ndarray) -> np.ndarray:
        text = fingerprint.decimal_text(NUMPY, ids, 1)
        return fingerprint.farmhash(NUMPY, text).view(np.int64)

    return in_cache(of_block, [np.arange(_TABLED_IDS)]).view(np.uint64)


@functools.lru_cache(maxsize=256)
def _compiled(bins: int, salt: Salt, words: int, dtype: str) -> Blockwise:
    return Blockwise(lambda ids: _hash_by_arithmetic(ids, bins, salt, words), dtype)


@functools.lru_cache(maxsize=256)
def _in_tf_data(bins: int) -> Compiled:
    def for_xla(ids: tf.Tensor) -> tf.Tensor:
        return in_pieces(lambda part: _hash_by_arithmetic(part, bins, None, 2), [ids])

    def fit_two_words(ids: tf.Tensor) -> tf.Tensor:
        # Unsigned, a negative id is a huge one.
        return tf.reduce_max(tf.bitcast(tf.cast(ids, tf.int64), tf.uint64)) < fingerprint.ids_in(2)

    return Compiled(for_xla, lambda ids: _hash_as_strings(ids, bins, None), fit_two_words)


@functools.lru_cache(maxsize=256)
def _known_bins(strings: tuple[str, ...], bins: int, salt: Salt) -> np.ndarray:
    with tf.init_scope():
        return np.array(tf.get_static_value(TENSORFLOW.hash_strings(list(strings), bins, salt)))


def _is_mask(column: Column, mask_value: MaskValue) -> Array | None:
    """Marks the values that equal the mask. None if none can."""
    ops, is_text = ops_for(column.values), isinstance(mask_value, str | bytes)
    if is_text != column.is_strings:
        if column.is_blank:
            return None
        raise TypeError(
            f"{column.owner} got {'strings' if column.is_strings else 'numbers'}, which can never "
            f"equal mask_value={mask_value!r}. Give a mask_value of the input's type."
        )
    if isinstance(mask_value, str | bytes):
        return ops.equals_string(column.values, mask_value)
    held = np.iinfo(ops.dtype(column.values))
    # A NaN mask only says where missing values go.
    if mask_value is None or not held.min <= mask_value <= held.max:
        return None
    return column.values == held.dtype.type(mask_value)
