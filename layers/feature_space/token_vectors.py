"""An embedding's vectors by token, out of its table and into it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import keras
import numpy as np
import pyarrow as pa

from kprep.columns import Column, as_table
from kprep.columns.column import decoded
from kprep.columns.layout import dense_if_even
from kprep.columns.tables import check_columns
from kprep.kernel.scale import as_numbers
from kprep.kernel.tables import NOT_FOUND
from kprep.layers.core.base import plan_of
from kprep.layers.core.tensors import deliver
from kprep.layers.feature_space.embeddings import Embedded
from kprep.layers.hashed_crossing import HashedCrossing
from kprep.layers.text_vectorization import TextVectorization
from kprep.layers.vocabulary.lookup import LookupLayer
from kprep.plan import ON_COLUMNS
from kprep.shims import to_column
from kprep.shims.numpy import known_values


def read(feature: Embedded, tokens: Any) -> pa.Table:
    source, table = feature.source, feature.table
    if tokens is None:
        vectors = table.embeddings.numpy()
        has_tokens = hasattr(source, "get_vocabulary")
        names = source.get_vocabulary() if has_tokens else np.arange(len(vectors))
        # A vocabulary that is padded to its max_tokens has rows to spare.
        vectors = vectors[: len(names)]
    elif isinstance(source, HashedCrossing):
        raise ValueError(f"{table.owner} is that of a cross. Call the space for its vectors.")
    else:
        column = _one_a_row(tokens, table.owner)
        # A token is one value, or a text whose words are pooled.
        is_text, options = isinstance(source, TextVectorization), feature.options
        single = replace(feature, options=replace(options, history=None), is_list=is_text)
        rows = column.indexed((..., None))
        rows.from_lists = False
        grid = single.to_grid([plan_of(source)]).run(rows, ON_COLUMNS)
        vectors = keras.ops.convert_to_numpy(table(deliver(grid), combiner=options.combiner))
        names = pa.array(known_values(decoded(column.values)), mask=column.missing)
    flat = np.asarray(vectors, np.result_type(np.float32, vectors.dtype)).ravel()
    return pa.table(
        {"token": names, "vector": pa.FixedSizeListArray.from_arrays(flat, table.output_dim)}
    )


def write(feature: Embedded, given: Any) -> int:
    lookup, table = feature.source, feature.table
    if not isinstance(lookup, LookupLayer):
        raise ValueError(
            f"{table.owner} has no vocabulary, so its rows belong to no token. Use "
            "string_categorical or integer_categorical."
        )
    tokens, vectors = _tokens_and_vectors(given, table.owner)
    if vectors.shape != (tokens.shape[0], table.output_dim):
        raise ValueError(
            f"{table.owner} has dim={table.output_dim}, but got vectors of shape {vectors.shape} "
            f"for {tokens.shape[0]} tokens. Give the embedding their width as its dim."
        )
    places, ids = _rows_of(lookup, tokens)
    if not len(ids):
        raise ValueError(
            f"{table.owner} got no vector for any of its tokens, such as "
            f"{lookup.get_vocabulary(False)[:3]}. Spell the tokens as its data does."
        )
    rows = np.array(table.embeddings.numpy())
    with np.errstate(over="ignore"):
        rows[ids] = vectors.values[places]
    is_missing = vectors.missing is not None and vectors.missing[places].any()
    if is_missing or not np.isfinite(rows[ids].astype(np.float64)).all():
        raise ValueError(f"{table.owner} got a vector that is not finite. Leave its token out.")
    table.embeddings.assign(rows)
    return len(ids)


def _one_a_row(tokens: Any, owner: str) -> Column:
    column = to_column(tokens, owner)
    if len(column.shape) != 1 or not column.is_dense:
        raise ValueError(f"{owner} got tokens of shape {column.shape}. Pass a list of them.")
    return column if column.is_in_numpy else column.with_values(known_values(column.values))


def _tokens_and_vectors(given: Any, owner: str) -> tuple[Column, Column]:
    if isinstance(given, Mapping):
        tokens, vectors = list(given), list(given.values())
    elif (table := as_table(given)) is not None:
        check_columns(["token", "vector"], table, owner)
        tokens, vectors = table["token"], table["vector"]
    else:
        raise TypeError(
            f"{owner} got a {type(given).__name__}. Pass a dict of vectors by token, or a table "
            'with the columns "token" and "vector".'
        )
    return _one_a_row(tokens, owner), as_numbers(dense_if_even(to_column(vectors, owner)))


def _rows_of(lookup: LookupLayer, tokens: Column) -> tuple[np.ndarray, np.ndarray]:
    """The places of the tokens that the vocabulary has, and their ids."""
    if tokens.is_strings != (lookup.token_kind == "string") and not tokens.is_blank:
        raise TypeError(f"{tokens.owner} has {lookup.token_kind} tokens, but got another kind.")
    tokens, _ = lookup.reads.convert(tokens)
    found = np.asarray(lookup.table.find(tokens.values))
    is_given = np.ones(len(found), bool) if tokens.missing is None else ~tokens.missing
    places = np.flatnonzero((found != NOT_FOUND) & is_given)
    first_token = lookup.vocabulary_size() - lookup.table.size
    ids = found[places] + first_token
    if len(ids) and (counts := np.bincount(ids)).max() > 1:
        token = lookup.get_vocabulary()[counts.argmax()]
        raise ValueError(f"{tokens.owner} got several vectors for {token!r}. Keep one.")
    unknown = np.flatnonzero((decoded(tokens.values) == lookup.oov_token) & is_given)
    if not len(unknown):
        return places, ids
    # The OOV ids take their token's vectors in turn.
    oov_ids = np.arange(first_token - lookup.num_oov_indices, first_token)
    return np.append(places, np.resize(unknown, len(oov_ids))), np.append(ids, oov_ids)
