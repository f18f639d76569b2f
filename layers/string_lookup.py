"""`StringLookup`."""

from collections.abc import Sequence
from typing import Any

from kprep.columns import Column
from kprep.kernel.encode import Ids
from kprep.kernel.ops import from_engine
from kprep.layers.core.base import Config, Example, register
from kprep.layers.vocabulary.lookup import LookupLayer


@register
class StringLookup(LookupLayer):
    """Maps strings to their ids in a vocabulary, which is given or learned by `adapt`.

    An unknown string gets an out-of-vocabulary (OOV) id. A missing value gets the mask's id if
    there is a mask, and otherwise the first OOV id. In a list it is dropped.

    Args:
        max_tokens: The largest size of the vocabulary, counting the mask and OOV ids. `adapt`
            keeps the commonest tokens.
        num_oov_indices: The number of ids that unknown strings are hashed to. With 0 they raise.
        mask_token: A token that has id 0 in "int" mode, and sets no column in the others.
        oov_token: What stands for the OOV ids in the vocabulary and in an inverse lookup.
        vocabulary: A column of tokens, or the path of a text file with one on each line.
        idf_weights: In "tf_idf" mode with a `vocabulary`, a weight for each of its tokens.
        invert: Whether to map ids to strings. On jax and torch they are NumPy object arrays.
        output_mode: "int" for the ids, or "one_hot", "multi_hot", "count" or "tf_idf" for vectors.
        pad_to_max_tokens: Whether vectors are `max_tokens` wide, however small the vocabulary.
        sparse: Whether to give the backend's sparse tensor. Not for "int" mode.
        encoding: The encoding of a vocabulary file, and of bytes that are not UTF-8.
        name: The layer's name.
        salt: An integer or a pair of them, as the key for hashing unknown strings.
        min_frequency: How often `adapt` must see a token to keep it.

    >>> layer = kprep.StringLookup()
    >>> layer.adapt(["red", "green", None, "green"])
    >>> layer.get_vocabulary()
    ['[UNK]', 'green', 'red']
    >>> keras.ops.convert_to_numpy(layer(["red", "blue"])).tolist()
    [2, 0]
    """

    def __init__(
        self,
        max_tokens: int | None = None,
        num_oov_indices: int = 1,
        mask_token: str | None = None,
        oov_token: str | None = "[UNK]",
        vocabulary: Any = None,
        idf_weights: Any = None,
        invert: bool = False,
        output_mode: str = "int",
        pad_to_max_tokens: bool = False,
        sparse: bool = False,
        encoding: str = "utf-8",
        name: str | None = None,
        salt: int | Sequence[int] | None = None,
        *,
        min_frequency: int = 1,
        **kwargs: Any,
    ) -> None:
        # Keras writes this into its configs, though it means nothing for strings.
        kwargs.pop("oov_method", None)
        super().__init__(
            max_tokens=max_tokens,
            num_oov_indices=num_oov_indices,
            mask_token=mask_token,
            oov_token=oov_token,
            vocabulary=vocabulary,
            idf_weights=idf_weights,
            invert=invert,
            output_mode=output_mode,
            pad_to_max_tokens=pad_to_max_tokens,
            sparse=sparse,
            encoding=encoding,
            name=name,
            salt=salt,
            min_frequency=min_frequency,
            **kwargs,
        )

    @property
    def output_dtype(self) -> str:
        return "string" if self.invert else super().output_dtype

    def as_output(self, result: Column) -> Column | Ids:
        return from_engine(result) if self.invert else super().as_output(result)

    @classmethod
    def examples(cls) -> Sequence[Example]:
        return [
            Example(cls(), ["red", "green", None, "green"]),
            Example(
                cls(vocabulary=["a", "b"], num_oov_indices=3, output_mode="one_hot"),
                ["b", "zebra", "ñ"],
            ),
            Example(cls(mask_token="", output_mode="count"), [["a", "a", ""], [], ["b"]]),
            Example(cls(vocabulary=["a", "b"], invert=True), [2, 0, 1]),
        ]

    def get_config(self) -> Config:
        return {**super().get_config(), **self.specials_config()}
