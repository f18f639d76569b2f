"""`Hashing`."""

import math
from collections.abc import Sequence
from typing import Any

from kprep.columns import Column
from kprep.kernel.arguments import checked_salt, checked_size
from kprep.kernel.hashing import MaskValue, hash_column
from kprep.layers.core.base import Config, Example, register
from kprep.layers.core.encoding import EncodingLayer
from kprep.layers.core.tensors import narrowest_id_dtype
from kprep.plan import Reads


@register
class Hashing(EncodingLayer):
    """Hashes strings or integers into a fixed number of bins, with no vocabulary.

    The hash is FarmHash's Fingerprint64, or SipHash-2-4 with a `salt`. An integer hashes as its
    decimal text. A missing value hashes as the empty string, and in a list it is dropped.

    Args:
        num_bins: The number of bins, including the mask's.
        mask_value: A value that gets bin 0 to itself, shared only with missing values.
        salt: An integer or a pair of them, as the key of the hash.
        output_mode: "int" for the bins, or "one_hot", "multi_hot" or "count" to encode them.
        sparse: Whether to give the backend's sparse tensor. Not for "int" mode.

    >>> layer = kprep.Hashing(num_bins=3)
    >>> keras.ops.convert_to_numpy(layer(["A", "B", "C", "D", "E"])).tolist()
    [1, 0, 1, 1, 2]
    """

    encoding_name = "hashed"
    hashes_values = True
    compute_dtype = "int64"

    def __init__(
        self,
        num_bins: int,
        mask_value: MaskValue = None,
        salt: int | Sequence[int] | None = None,
        output_mode: str = "int",
        sparse: bool = False,
        **kwargs: Any,
    ) -> None:
        if output_mode == "int" and kwargs.get("dtype") is None:
            kwargs["dtype"] = "int64"
        super().__init__(output_mode, sparse, **kwargs)
        if output_mode == "int" and self.dtype not in ("int32", "int64"):
            raise ValueError(
                f'{self.owner} got dtype={self.dtype!r} with output_mode="int". Ids are '
                'integers: use "int32" or "int64".'
            )
        self.num_bins = checked_size(self.owner, "num_bins", num_bins)
        self.mask_value = _checked_mask(self.owner, mask_value)
        self._salt = checked_salt(self.owner, salt)
        self.reads = Reads(dtype="int64" if isinstance(self.mask_value, int | float) else "string")

    @property
    def salt(self) -> list[int] | None:
        return None if self._salt is None else list(self._salt)

    @property
    def strong_hash(self) -> bool:
        return self._salt is not None

    @property
    def num_ids(self) -> int:
        return self.num_bins

    def rule_on_columns(self, *columns: Column) -> Column:
        dtype = narrowest_id_dtype(self.num_bins - 1)
        return hash_column(columns[0], self.num_bins, self._salt, self.mask_value, dtype)

    def probe_values(self) -> tuple[Sequence[object], Sequence[object]]:
        return (), [] if self.mask_value is None else [self.mask_value]

    def needs_64_bits(self) -> bool:
        return isinstance(self.mask_value, int) and not -(2**31) <= self.mask_value < 2**31

    @classmethod
    def examples(cls) -> Sequence[Example]:
        return [
            Example(cls(7), ["Oslo", None, "", "Tromsø"]),
            Example(cls(5, mask_value=0, salt=3, output_mode="one_hot"), [0, -4, 10**9]),
            Example(cls(6, output_mode="multi_hot"), [["a", "b"], [], ["c"]]),
        ]

    def get_config(self) -> Config:
        config = super().get_config()
        return {
            **config,
            "num_bins": self.num_bins,
            "mask_value": self.mask_value,
            "salt": self.salt,
        }


def _checked_mask(owner: str, mask_value: Any) -> MaskValue:
    if hasattr(mask_value, "item"):
        mask_value = mask_value.item()
    if mask_value is None or isinstance(mask_value, str | bytes | int):
        return mask_value
    if isinstance(mask_value, float) and (mask_value.is_integer() or math.isnan(mask_value)):
        return mask_value if math.isnan(mask_value) else int(mask_value)
    raise ValueError(f"{owner} got mask_value={mask_value!r}. Pass a string or a whole number.")
