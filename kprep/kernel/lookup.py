"""Values to their ids in a vocabulary, and back."""

from dataclasses import dataclass

import numpy as np

from kprep.columns import Array, CodedStrings, Column
from kprep.columns.strings import object_array
from kprep.kernel.hashing import hash_integers
from kprep.kernel.ids import DROPPED, as_integers, drop_where, drops_missing, raise_if_missing
from kprep.kernel.layout import without_missing
from kprep.kernel.ops import NUMPY, Salt, has_dropped, ops_for
from kprep.kernel.tables import NOT_FOUND, StringTable, Token, TokenTable


@dataclass(frozen=True)
class Specials:
    """The ids ahead of the tokens: the mask's, in "int" mode only, then the OOV buckets.

    Attributes:
        hashes_oov: Whether an unknown integer's bucket is its hash, not its remainder.
    """

    mask_token: Token | None
    oov_token: Token | None
    num_oov: int
    output_mode: str
    hashes_oov: bool = False
    salt: Salt = None

    @property
    def first_oov(self) -> int:
        return int(self.mask_token is not None and self.output_mode == "int")

    @property
    def first_token(self) -> int:
        return self.first_oov + self.num_oov

    @property
    def tokens(self) -> list[Token | None]:
        return [self.mask_token] * self.first_oov + [self.oov_token] * self.num_oov


def look_up(column: Column, table: TokenTable, specials: Specials) -> Column:
    """The id of each string or integer. In vector modes the mask is `DROPPED`."""
    values, missing, is_text = column.values, column.missing, column.is_strings
    found = ops_for(values).find(table, values)
    ops = ops_for(found)
    if not is_text and ops.dtype(values) == np.uint64:
        found = ops.where(values >= np.uint64(2**63), np.int64(NOT_FOUND), found)
    # With one OOV id, `NOT_FOUND` lands on it.
    is_plain = specials.num_oov == 1 and specials.mask_token is None
    if ops is NUMPY and missing is None and (is_plain or not has_dropped(found)):
        found += specials.first_token
        return column.with_values(np.asarray(found))

    is_unknown = found == NOT_FOUND
    ids = found + specials.first_token
    is_mask = (
        None if specials.mask_token is None else _is_mask(column, specials.mask_token, is_unknown)
    )
    if specials.num_oov == 0:
        is_stray = is_unknown if is_mask is None else is_unknown & ~is_mask
        ids = _raise_if_unknown(column, is_stray, ids, specials)
        ids = drop_where(is_unknown, ids)
    elif specials.num_oov > 1:
        ids = ops.where(is_unknown, _oov_buckets(column, specials) + specials.first_oov, ids)
    mask_id = np.int64(0 if specials.output_mode == "int" else DROPPED)
    if is_mask is not None:
        ids = ops.where(is_mask, mask_id, ids)
    if missing is not None:
        oov_id = np.int64(specials.first_oov if specials.num_oov else DROPPED)
        ids = ops.where(missing, oov_id if is_mask is None else mask_id, ids)
    return column.with_values(ops.cast(ids, np.int64), missing)


def _is_mask(column: Column, token: Token, is_unknown: Array) -> Array:
    values = column.values
    if not column.is_strings:
        ops = ops_for(values)
        is_equal = ops.cast(values, np.int64) == token
        return (
            is_equal & (values < np.uint64(2**63)) if ops.dtype(values) == np.uint64 else is_equal
        )
    assert isinstance(token, str)
    if not isinstance(values, np.ndarray | CodedStrings):
        return ops_for(values).equals_string(values, token)
    # The mask is never in the table, so only unknown values need a look.
    is_mask = np.zeros(values.shape, bool)
    is_mask[is_unknown] = NUMPY.equals_string(values[np.asarray(is_unknown)], token)
    return is_mask


def _oov_buckets(column: Column, specials: Specials) -> Array:
    values, count = column.values, specials.num_oov
    if column.is_strings:
        return ops_for(values).hash_strings(values, count, specials.salt)
    if specials.hashes_oov:
        return hash_integers(values, count, specials.salt)
    ops = ops_for(values)
    if ops.dtype(values) == np.uint64:
        return ops.cast(values % np.uint64(count), np.int64)
    return ops.cast(values, np.int64) % count


def _raise_if_unknown(column: Column, is_stray: Array, ids: Array, specials: Specials) -> Array:
    ops, values, missing = ops_for(ids), column.values, column.missing
    fix = "Pass num_oov_indices=1 to give such values an id."
    if missing is not None:
        is_stray = is_stray & ~missing
        if specials.mask_token is None and not drops_missing(column, specials.output_mode):
            message = f"{column.owner} got a missing value ({{}}), and has no mask or OOV id. {fix}"
            ids = raise_if_missing(missing, message, then=ids)
    message = f"{column.owner} got {{}}, which is not in its vocabulary. {fix}"
    return ops.raise_if(is_stray, values, message, then=ids)


def look_up_inverse(column: Column, table: TokenTable, specials: Specials) -> Column:
    """The token of each id. An id out of range gives the OOV token."""
    column, broken = as_integers(column)
    ops = ops_for(column.values)

    def make() -> np.ndarray:
        tokens = [*specials.tokens, *table.readable(), specials.oov_token]
        return (
            object_array(tokens) if isinstance(table, StringTable) else np.array(tokens, np.int64)
        )

    tokens = table.traced_state.array_for(column.values, "inverse", make)
    unknown = ops.shape(tokens)[0] - np.int64(1)
    ids = drop_where(broken, ops.cast(column.values, np.int64))
    if column.missing is not None:
        ids = ops.where(column.missing, np.int64(0 if specials.first_oov else DROPPED), ids)
    ids = ops.where((ids < 0) | (ids > unknown), unknown, ids)
    found = ops.gather(tokens, ids)
    if ops is NUMPY:
        found = np.asarray(found, tokens.dtype)
    if column.splits:
        return without_missing(column.with_values(found, column.missing))
    return column.with_values(found)
