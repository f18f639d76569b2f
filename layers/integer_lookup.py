"""`IntegerLookup`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kprep.kernel.arguments import check_choice
from kprep.layers.core.base import Config, Example, register
from kprep.layers.vocabulary.lookup import LookupLayer


@register
class IntegerLookup(LookupLayer):
    """Maps 64-bit integers to their ids in a vocabulary, which is given or learned by `adapt`.

    An unknown integer gets an out-of-vocabulary (OOV) id. A missing value gets the mask's id if
    there is a mask, and otherwise the first OOV id. In a list it is dropped. The layer also runs
    inside a compiled step.

    Args:
        max_tokens: The largest size of the vocabulary, counting the mask and OOV ids. `adapt`
            keeps the commonest tokens.
        num_oov_indices: The number of ids that unknown integers share. With 0 they raise.
        mask_token: An integer that has id 0 in "int" mode, and sets no column in the others.
        oov_token: What stands for the OOV ids in the vocabulary and in an inverse lookup.
        vocabulary: A column of tokens, or the path of a text file with one on each line.
        vocabulary_dtype: Only "int64".
        idf_weights: In "tf_idf" mode with a `vocabulary`, a weight for each of its tokens.
        invert: Whether to map ids back to the integers.
        output_mode: "int" for the ids, or "one_hot", "multi_hot", "count" or "tf_idf" for vectors.
        sparse: Whether to give the backend's sparse tensor. Not for "int" mode.
        pad_to_max_tokens: Whether vectors are `max_tokens` wide, however small the vocabulary.
        oov_method: How an unknown value picks among several OOV ids: by its remainder
            ("floormod") or by its hash ("farmhash").
        salt: An integer or a pair of them, as the key for "farmhash".
        name: The layer's name.
        min_frequency: How often `adapt` must see a token to keep it.

    >>> layer = kprep.IntegerLookup(vocabulary=[12, 36, 2**40])
    >>> keras.ops.convert_to_numpy(layer([2**40, 12, 7])).tolist()
    [3, 1, 0]
    """

    token_kind = "integer"

    def __init__(
        self,
        max_tokens: int | None = None,
        num_oov_indices: int = 1,
        mask_token: int | None = None,
        oov_token: int | None = -1,
        vocabulary: Any = None,
        vocabulary_dtype: str = "int64",
        idf_weights: Any = None,
        invert: bool = False,
        output_mode: str = "int",
        sparse: bool = False,
        pad_to_max_tokens: bool = False,
        oov_method: str = "floormod",
        salt: int | Sequence[int] | None = None,
        name: str | None = None,
        *,
        min_frequency: int = 1,
        **kwargs: Any,
    ) -> None:
        check_choice("IntegerLookup", "vocabulary_dtype", vocabulary_dtype, ("int64",))
        check_choice("IntegerLookup", "oov_method", oov_method, ("floormod", "farmhash"))
        if salt is not None and oov_method != "farmhash":
            raise ValueError('IntegerLookup got a salt, which needs oov_method="farmhash".')
        super().__init__(
            hashes_oov=oov_method == "farmhash",
            max_tokens=max_tokens,
            min_frequency=min_frequency,
            vocabulary=vocabulary,
            idf_weights=idf_weights,
            mask_token=mask_token,
            oov_token=oov_token,
            num_oov_indices=num_oov_indices,
            salt=salt,
            output_mode=output_mode,
            sparse=sparse,
            pad_to_max_tokens=pad_to_max_tokens,
            invert=invert,
            name=name,
            **kwargs,
        )
        self.vocabulary_dtype = vocabulary_dtype
        self.oov_method = oov_method

    def _widest_token(self) -> int:
        """The largest token, with a negative one counted as its complement."""

        def find() -> int:
            specials = [token for token in (self.mask_token, self.oov_token) if token is not None]
            tokens = np.append(self.table.tokens.to_numpy(), np.array(specials, np.int64))
            return int(np.maximum(tokens, ~tokens).max(initial=0))

        return int(self.traced_state.cached("widest", find))

    def needs_64_bits(self) -> bool:
        return not self.invert and self._widest_token() >= 2**31

    def largest_output(self) -> int:
        return self._widest_token() if self.invert else super().largest_output()

    @classmethod
    def examples(cls) -> Sequence[Example]:
        return [
            Example(cls(), [12, 36, None, 12]),
            Example(
                cls(vocabulary=[5, -3], num_oov_indices=2, output_mode="one_hot"), [5, 8, -3, 7]
            ),
            Example(cls(mask_token=0, output_mode="tf_idf"), [[4, 4, 9], [0], [9, 2]]),
            Example(cls(vocabulary=[70, 80], invert=True), [2, 0, 1]),
        ]

    def get_config(self) -> Config:
        return {**super().get_config(), **self.specials_config(), "oov_method": self.oov_method}
