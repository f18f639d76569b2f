"""The base of the layers that hold a vocabulary."""

import codecs
import numbers
import os
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import tensorflow as tf

from kprep.columns import Array, Column
from kprep.columns.strings import as_text
from kprep.data.batches import VectorMeaning
from kprep.kernel.arguments import check_idf_weights, checked_salt, checked_size
from kprep.kernel.encode import OUTPUT_MODES
from kprep.kernel.lookup import Specials, look_up, look_up_inverse
from kprep.kernel.tables import NOT_FOUND, IntegerTable, StringTable, Token, TokenTable
from kprep.layers.core import stored
from kprep.layers.core.adaptable import Adaptable
from kprep.layers.core.base import Config
from kprep.layers.core.encoding import EncodingLayer
from kprep.layers.core.tensors import Symbolic
from kprep.layers.vocabulary import keras_vocabulary, stored_tokens
from kprep.layers.vocabulary.reading import read_vocabulary
from kprep.plan import Reads
from kprep.settings import check_bytes
from kprep.shims import to_column
from kprep.stats import TokenCounts
from kprep.stats.state import State, as_float64


class LookupLayer(Adaptable, EncodingLayer):
    """Ids are the mask's (in "int" mode), then the OOV buckets, then the tokens in order."""

    encoding_name = "category"
    output_modes = OUTPUT_MODES
    token_kind = "string"
    stored_forms: ClassVar[stored.Forms] = {
        **stored_tokens.FORMS,
        "first_token": ("int64", 0),
        "idf_weights": ("float32", 1),
    }

    def __init__(
        self,
        *,
        max_tokens: int | None,
        num_oov_indices: int,
        mask_token: Token | None,
        oov_token: Token | None,
        vocabulary: Any,
        idf_weights: Any,
        invert: bool,
        output_mode: str,
        sparse: bool,
        pad_to_max_tokens: bool,
        min_frequency: int,
        encoding: str = "utf-8",
        hashes_oov: bool = True,
        salt: int | Sequence[int] | None = None,
        vocabulary_size: int | None = None,
        has_input_vocabulary: bool | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(output_mode, sparse, **kwargs)
        owner = self.owner
        self.num_oov_indices = checked_size(owner, "num_oov_indices", num_oov_indices, least=0)
        check_bytes(8 * self.num_oov_indices, owner, "its OOV tokens")
        self.min_frequency = checked_size(owner, "min_frequency", min_frequency)
        self.mask_token = self._checked_token("mask_token", mask_token)
        self.oov_token = self._checked_token("oov_token", oov_token)
        self.invert, self.pad_to_max_tokens = bool(invert), bool(pad_to_max_tokens)
        self.encoding = encoding
        self._specials = Specials(
            self.mask_token,
            self.oov_token,
            self.num_oov_indices,
            self.output_mode,
            hashes_oov,
            checked_salt(owner, salt),
        )
        if max_tokens is not None or pad_to_max_tokens:
            least = max(2, self._specials.first_token)
            max_tokens = checked_size(owner, "max_tokens", max_tokens, least)
        self.max_tokens = max_tokens
        if invert and (self.output_mode != "int" or oov_token is None):
            raise ValueError(
                f'{owner} got invert=True, which needs output_mode="int" and an oov_token.'
            )
        self.table = self._new_table()
        # An inverse lookup reads its ids itself, as a bad one has a token too.
        self.reads = Reads(dtype="int64") if invert else Reads(f"{self.token_kind}s")
        self._idf: np.ndarray | None = None
        self._has_tokens = False
        self._width_is_in_use = False
        # A file of Keras's gives the size first, and the tokens after the model is built.
        if vocabulary_size is not None:
            vocabulary_size = checked_size(owner, "vocabulary_size", vocabulary_size, least=0)
        self._announced_size = vocabulary_size
        self._is_fixed = (
            vocabulary is not None if has_input_vocabulary is None else has_input_vocabulary
        )
        if self.token_kind == "string":
            self.supports_jit = False
        if vocabulary is not None:
            self.set_vocabulary(vocabulary, idf_weights)
        elif idf_weights is not None:
            raise ValueError(f"{owner} got idf_weights with no vocabulary. Pass both, or adapt it.")

    def _checked_token(self, name: str, token: object) -> Token | None:
        if token is None:
            return None
        if self.token_kind == "string" and isinstance(token, str | bytes):
            return str(as_text(token))
        is_wanted = self.token_kind == "integer"
        if is_wanted and isinstance(token, numbers.Integral) and -(2**63) <= int(token) < 2**63:
            return int(token)
        raise ValueError(f"{self.owner} got {name}={token!r}. Pass one {self.token_kind}, or None.")

    def _new_table(self) -> TokenTable:
        try:
            encoding = codecs.lookup(self.encoding).name
        except (LookupError, TypeError):
            raise ValueError(
                f"{self.owner} got encoding={self.encoding!r}, which is unknown."
            ) from None
        if self.token_kind == "string":
            return StringTable(encoding, self.traced_state)
        return IntegerTable(self.traced_state)

    @property
    def salt(self) -> list[int] | None:
        return None if self._specials.salt is None else list(self._specials.salt)

    @property
    def idf_weights(self) -> np.ndarray | None:
        """In "tf_idf" mode, the weight of each output column."""
        if self._idf is None:
            return None
        check_bytes(4 * self.num_ids, self.owner, "the idf weights of max_tokens columns")
        return np.pad(self._idf, (0, self.num_ids - len(self._idf)))

    def vocabulary_size(self) -> int:
        """The number of ids, counting the mask and OOV ids."""
        return self._specials.first_token + self.table.size

    def get_vocabulary(self, include_special_tokens: bool = True) -> list[Token | None]:
        """The tokens, in the order of their ids.

        Args:
            include_special_tokens: Whether the list starts with the mask and OOV tokens.
        """
        tokens: list[Token | None] = [*self.table.readable()]
        return self._specials.tokens + tokens if include_special_tokens else tokens

    def set_vocabulary(self, vocabulary: Any, idf_weights: Any = None) -> None:
        """Replaces the vocabulary. If this fails, the layer stays as it was.

        Args:
            vocabulary: A column of tokens, or the path of a text file with one on each line. It
                may start with the special tokens, as `get_vocabulary` gives them.
            idf_weights: For "tf_idf" mode, one for each token given. If the special tokens are
                not among those, the OOV ids get the mean.
        """
        check_idf_weights(self.owner, idf_weights, self.output_mode)
        given = read_vocabulary(
            vocabulary, self.token_kind, self._specials, self.encoding, self.owner
        )
        tokens = given.checked(self._specials, self.invert, self.token_kind)
        if idf_weights is not None:
            idf_weights = as_float64(to_column(idf_weights, self.owner))
            if idf_weights.shape != (len(given.tokens),) or not np.isfinite(idf_weights).all():
                raise ValueError(
                    f"{self.owner} got idf_weights of shape {idf_weights.shape} for "
                    f"{len(given.tokens)} tokens. Give one finite weight for each."
                )
            if len(tokens) == len(given.tokens):
                idf_weights = self._with_oov_weights(idf_weights)
        self._assign(tokens, idf_weights)

    def _with_oov_weights(self, weights: np.ndarray) -> np.ndarray:
        mean = weights.mean() if len(weights) else 0
        return np.pad(weights, (self._specials.first_token, 0), constant_values=mean)

    def _assign(self, tokens: pa.Array, idf_weights: np.ndarray | None) -> None:
        self._check_size(self._specials.first_token + len(tokens))
        self._idf = None if idf_weights is None else idf_weights.astype(np.float32)
        self._has_tokens = True
        self.table.assign(tokens)

    def _check_size(self, size: int) -> None:
        if self.max_tokens is not None and size > self.max_tokens:
            raise ValueError(
                f"{self.owner} got a vocabulary of {size} ids, the special ones included, but "
                f"has max_tokens={self.max_tokens}. Raise that, or give fewer tokens."
            )
        if self._width_is_in_use and not self.pad_to_max_tokens and size != self.num_ids:
            raise ValueError(
                f"{self.owner} is in a model or a traced function with width {self.num_ids}, which "
                f"a vocabulary of {size} would change. Pass max_tokens and pad_to_max_tokens=True "
                "to fix the width, or make a new layer."
            )

    def why_fixed(self) -> str | None:
        return "a vocabulary" if self._is_fixed else None

    def new_state(self) -> State:
        return TokenCounts(self.token_kind, self.output_mode == "tf_idf", self.owner)

    def as_rows(self, column: Column, vector: VectorMeaning) -> Column:
        is_document = (
            vector is not VectorMeaning.COLUMN and column.is_dense and len(column.shape) == 1
        )
        if not is_document or self.output_mode != "tf_idf":
            return column
        column.splits = (np.array([0, column.values.shape[0]]),)
        return column

    def prepare(self, state: TokenCounts) -> Callable[[], None]:
        most = None if self.max_tokens is None else self.max_tokens - self._specials.first_token
        reserved = [token for token in (self.mask_token, self.oov_token) if token is not None]
        ranked = state.ranked(most, self.min_frequency, reserved)
        idf_weights = None
        if self.output_mode == "tf_idf":
            idf_weights = np.log(1 + state.documents / (1 + ranked.counts[:, 1]))
            idf_weights = self._with_oov_weights(idf_weights)
        self._check_size(self._specials.first_token + len(ranked.tokens))
        if self.usage.is_trained and (moved := _count_moved(self.table.tokens, ranked.tokens)):
            self.usage.warn_of_new_ids(
                self.owner,
                f"changes the ids of {moved:,} of its {self.table.size:,} tokens",
                "Use kprep.extend to add tokens and keep the ids, or train the model anew.",
            )
        return lambda: self._assign(ranked.tokens, idf_weights)

    def finalize_state(self) -> None:
        super().finalize_state()
        self.reset_state()

    @property
    def num_ids(self) -> int:
        if self.pad_to_max_tokens and self.max_tokens is not None:
            return self.max_tokens
        if not self._has_tokens and self._announced_size is not None:
            return self._announced_size
        self._require_tokens()
        return self.vocabulary_size()

    @property
    def knows_width(self) -> bool:
        return self._has_tokens or self.pad_to_max_tokens or self._announced_size is not None

    @property
    def awaits_saved_tokens(self) -> bool:
        """Whether its config gave the size of a vocabulary that has not been loaded."""
        return not self._has_tokens and (self._announced_size or 0) > self.vocabulary_size()

    def _require_tokens(self) -> None:
        if not self._has_tokens:
            raise ValueError(
                f"{self.owner} has no vocabulary yet. Call adapt or set_vocabulary first, or pass "
                "a vocabulary."
            )

    def hold_width(self) -> None:
        """Refuses from now on a vocabulary of another size, as a graph or a model has this one."""
        if not self._width_is_in_use:
            self._width_is_in_use = True

    def output_spec_for(self, inputs: list[Symbolic]) -> Symbolic:
        spec = super().output_spec_for(inputs)
        if self.output_mode != "int" and self.knows_width:
            self.hold_width()
        return spec

    def rule_on_columns(self, *columns: Column) -> Column:
        self._require_tokens()
        if self.invert:
            return look_up_inverse(columns[0], self.table, self._specials)
        ids = look_up(columns[0], self.table, self._specials)
        if self.output_mode != "int" and tf.is_symbolic_tensor(ids.values):
            self.hold_width()
        return ids

    @property
    def column_weights(self) -> Callable[[Array], Array] | None:  # type: ignore[override]
        if self._idf is None:
            return None
        return lambda x: self.traced_state.array_for(x, "idf", lambda: np.asarray(self.idf_weights))

    def column_names(self) -> Sequence[object]:
        return self.get_vocabulary()

    def probe_values(self) -> tuple[Sequence[object], Sequence[object]]:
        if self.invert:
            return range(self.vocabulary_size()), [self.vocabulary_size()]
        tokens = self.get_vocabulary(False)
        near = [f"{token} " for token in tokens[:16]] if self.token_kind == "string" else tokens
        return tokens, [*near, *(x for x in (self.mask_token, self.oov_token) if x is not None)]

    def report_state(self) -> State | None:
        return None if self.invert else self.new_state()

    def find_tokens(self, tokens: pa.Array) -> np.ndarray:
        return self.table.find_once(tokens)

    def ids_if_known(self, tokens: list[str] | list[int]) -> list[int] | None:
        """For one record: the ids of a few tokens, or None unless each is in the vocabulary."""
        dtype = np.int64 if pa.types.is_integer(self.table.tokens.type) else object
        found, first = self.table.find(np.array(tokens, dtype)).tolist(), self._specials.first_token
        return None if NOT_FOUND in found else [place + first for place in found]

    def learned_arrays(self) -> dict[str, np.ndarray]:
        if not self._has_tokens:
            return {}
        arrays = {} if self._idf is None else {"idf_weights": self._idf}
        arrays["first_token"] = np.array(self._specials.first_token, np.int64)
        return {**arrays, **stored_tokens.to_arrays(self.table.tokens)}

    def restore(self, arrays: dict[str, np.ndarray]) -> None:
        tokens = stored_tokens.from_arrays(arrays, self.token_kind, self.owner)
        if arrays["first_token"] != self._specials.first_token:
            raise ValueError(
                f"{self.owner} has {self._specials.first_token} special ids, but the saved layer "
                f"had {arrays['first_token']}. Give it the same mask_token and num_oov_indices."
            )
        size, is_weighted = self._specials.first_token + len(tokens), self.output_mode == "tf_idf"
        has_idf = is_weighted or "idf_weights" in arrays
        idf_weights = self._sound_idf(arrays["idf_weights"], size) if has_idf else None
        self._assign(tokens, idf_weights if is_weighted else None)

    def _sound_idf(self, weights: np.ndarray, size: int) -> np.ndarray:
        if weights.shape != (size,) or not np.isfinite(weights).all():
            raise stored.damaged(self.owner, f"it lacks {size} finite idf weights")
        return weights

    def load_keras_variables(self, store: stored.Store) -> None:
        if self.output_mode == "tf_idf" and "idf_weights" in set(store.keys()):
            size = self._announced_size or self.vocabulary_size()
            self._idf = self._sound_idf(np.array(store["idf_weights"], np.float32)[:size], size)
            self.traced_state.refresh()

    def load_assets(self, dir_path: str | None) -> None:
        """Reads the vocabulary that Keras's own layer saves beside its weights."""
        path = os.path.join(dir_path or "", "vocabulary.txt")
        is_empty = not (dir_path and os.path.exists(path))
        with self.remembering_failure("assets", is_empty):
            if is_empty or self._has_tokens:
                return
            tokens = keras_vocabulary.read(path, self.token_kind, self._announced_size, self.owner)
            if len(tokens) > self._specials.first_token:
                front = self._specials.tokens
                self.set_vocabulary(front + tokens[len(front) :], self._idf)

    def get_config(self) -> Config:
        tokens: list[Token | None] | None = [*self.table.to_list()] if self._has_tokens else None
        front = self._specials.tokens
        # Without the special tokens where that reads back the same, as users write it.
        if tokens is not None and (self._idf is not None or tokens[: len(front)] in (front, [])):
            tokens = front + tokens
        return {
            **super().get_config(),
            "max_tokens": self.max_tokens,
            "pad_to_max_tokens": self.pad_to_max_tokens,
            "min_frequency": self.min_frequency,
            "encoding": self.encoding,
            "vocabulary": tokens,
            "idf_weights": None if self._idf is None else self._idf.tolist(),
            "vocabulary_size": self.vocabulary_size() if self._has_tokens else None,
            "has_input_vocabulary": self._is_fixed,
        }

    def specials_config(self) -> Config:
        names = ("num_oov_indices", "mask_token", "oov_token", "invert", "salt")
        return {name: getattr(self, name) for name in names}

    @classmethod
    def from_checked_config(cls, config: Config) -> Self:
        owner = f"{cls.__name__} {config.get('name')!r}"
        if isinstance(config.get("vocabulary"), str | os.PathLike):
            raise ValueError(
                f"The config of {owner} names the file {config['vocabulary']}, and a saved model "
                "may not read files outside itself. Pass the path to the layer's constructor."
            )
        config = keras_vocabulary.plain_config(config)
        layer = super().from_checked_config(config)
        size = config.get("vocabulary_size")
        if stored.VERSION_KEY in config and size not in (None, layer.vocabulary_size()):
            raise stored.damaged(owner, f"it has {layer.vocabulary_size()} ids, not {size}")
        return layer


def _count_moved(old: pa.Array, new: pa.Array) -> int:
    shared = min(len(old), len(new))
    stays = pc.equal(old[:shared], new[:shared].cast(old.type))
    return len(old) - stays.true_count
