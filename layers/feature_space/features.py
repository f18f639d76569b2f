"""The features and crosses that a `FeatureSpace` is made of."""

from collections.abc import Sequence
from typing import Any, Self

import keras

from kprep.kernel.arguments import check_choice, checked_size
from kprep.layers.core.base import Config, register
from kprep.layers.date_encoding import DateEncoding
from kprep.layers.discretization import Discretization
from kprep.layers.hashing import Hashing
from kprep.layers.integer_lookup import IntegerLookup
from kprep.layers.normalization import Normalization
from kprep.layers.rescaling import Rescaling
from kprep.layers.string_lookup import StringLookup
from kprep.layers.text_vectorization import TextVectorization

LIST_MODES = ("multi_hot", "count")


@register
class Feature:
    """One input column: its dtype, the layer that reads it, and what becomes of the result.

    Args:
        output_mode: "int" or "float" to keep the result, "one_hot" to encode its id, or for a
            list feature "multi_hot" or "count".
        shape: That of one row of input. By default `(None,)` for a list feature, else `(1,)`.
    """

    def __init__(
        self,
        dtype: str,
        preprocessor: keras.Layer,
        output_mode: str,
        shape: Sequence[int | None] | None = None,
    ) -> None:
        check_choice(
            "A feature", "output_mode", output_mode, ("int", "float", "one_hot", *LIST_MODES)
        )
        if isinstance(preprocessor, dict):
            preprocessor = keras.saving.deserialize_keras_object(preprocessor)
        if not isinstance(preprocessor, keras.layers.Layer):
            raise TypeError(f"A feature got the preprocessor {preprocessor!r}. Pass a Keras layer.")
        self.dtype = keras.backend.standardize_dtype(dtype)
        self.preprocessor = preprocessor
        self.output_mode = output_mode
        default = (None,) if output_mode in LIST_MODES else (1,)
        self.shape = default if shape is None else tuple(shape)

    def get_config(self) -> Config:
        return {
            "dtype": self.dtype,
            "preprocessor": keras.saving.serialize_keras_object(self.preprocessor),
            "output_mode": self.output_mode,
            "shape": list(self.shape),
        }

    @classmethod
    def from_config(cls, config: Config) -> Self:
        return cls(**config)


@register
class Cross:
    """A cross of the ids of two or more features, hashed into `crossing_dim` bins."""

    def __init__(
        self, feature_names: Sequence[str], crossing_dim: int, output_mode: str = "one_hot"
    ) -> None:
        if isinstance(feature_names, str) or len(feature_names) < 2:
            raise ValueError(f"A cross got the features {feature_names!r}. Name two or more.")
        check_choice("A cross", "output_mode", output_mode, ("int", "one_hot", *LIST_MODES))
        self.feature_names = tuple(feature_names)
        self.crossing_dim = checked_size("A cross", "crossing_dim", crossing_dim)
        self.output_mode = output_mode

    @property
    def name(self) -> str:
        return "_X_".join(self.feature_names)

    def get_config(self) -> Config:
        names = list(self.feature_names)
        return {
            "feature_names": names,
            "crossing_dim": self.crossing_dim,
            "output_mode": self.output_mode,
        }

    @classmethod
    def from_config(cls, config: Config) -> Self:
        return cls(**keras.saving.deserialize_keras_object(config))


def _named(name: str | None) -> str | None:
    return None if name is None else f"{name.replace('/', '_')}_preprocessor"


class FeatureFactories:
    """The ways to describe a feature, as methods of `FeatureSpace`.

    With `output_mode="multi_hot"` or "count", a feature takes a list a row.
    """

    @classmethod
    def cross(
        cls, feature_names: Sequence[str], crossing_dim: int, output_mode: str = "one_hot"
    ) -> Cross:
        """A cross of two or more features that give ids."""
        return Cross(feature_names, crossing_dim, output_mode)

    @classmethod
    def feature(
        cls,
        dtype: str,
        preprocessor: keras.Layer,
        output_mode: str,
        shape: Sequence[int | None] | None = None,
    ) -> Feature:
        """A feature that any layer reads. `shape` is that of one row."""
        return Feature(dtype, preprocessor, output_mode, shape)

    @classmethod
    def float_rescaled(
        cls, scale: Any = 1.0, offset: Any = 0.0, name: str | None = None
    ) -> Feature:
        """A number times `scale`, plus `offset`. A missing one gives NaN."""
        return Feature("float64", Rescaling(scale, offset, name=_named(name)), "float")

    @classmethod
    def float_normalized(
        cls, name: str | None = None, *, missing: str = "mean", size: int = 1
    ) -> Feature:
        """A number, or a vector of `size` of them, with mean 0 and variance 1."""
        return Feature(
            "float64", Normalization(missing=missing, name=_named(name)), "float", (size,)
        )

    @classmethod
    def float_discretized(
        cls,
        num_bins: int | None = None,
        bin_boundaries: Any = None,
        output_mode: str = "one_hot",
        name: str | None = None,
        *,
        missing: str = "last",
    ) -> Feature:
        """A number's bin, among `num_bins` that are learned or between `bin_boundaries`."""
        if bin_boundaries is not None and num_bins == len(bin_boundaries) + 1:
            num_bins = None
        layer = Discretization(bin_boundaries, num_bins, missing=missing, name=_named(name))
        return Feature("float64", layer, output_mode)

    @classmethod
    def integer_categorical(
        cls,
        max_tokens: int | None = None,
        num_oov_indices: int = 1,
        output_mode: str = "one_hot",
        name: str | None = None,
        *,
        vocabulary: Any = None,
        min_frequency: int = 1,
    ) -> Feature:
        """An integer's id in a vocabulary, which is learned unless it is given."""
        options = {"vocabulary": vocabulary, "min_frequency": min_frequency, "name": _named(name)}
        return Feature("int64", IntegerLookup(max_tokens, num_oov_indices, **options), output_mode)

    @classmethod
    def string_categorical(
        cls,
        max_tokens: int | None = None,
        num_oov_indices: int = 1,
        output_mode: str = "one_hot",
        name: str | None = None,
        *,
        vocabulary: Any = None,
        min_frequency: int = 1,
    ) -> Feature:
        """A string's id in a vocabulary, which is learned unless it is given."""
        options = {"vocabulary": vocabulary, "min_frequency": min_frequency, "name": _named(name)}
        return Feature("string", StringLookup(max_tokens, num_oov_indices, **options), output_mode)

    @classmethod
    def string_hashed(
        cls, num_bins: int, output_mode: str = "one_hot", name: str | None = None
    ) -> Feature:
        """A string's hash bin."""
        return Feature("string", Hashing(num_bins, name=_named(name)), output_mode)

    @classmethod
    def integer_hashed(
        cls, num_bins: int, output_mode: str = "one_hot", name: str | None = None
    ) -> Feature:
        """An integer's hash bin."""
        return Feature("int64", Hashing(num_bins, name=_named(name)), output_mode)

    @classmethod
    def text(
        cls, max_tokens: int | None = 2000, name: str | None = None, **options: Any
    ) -> Feature:
        """The words that a text holds. `options` are those of `TextVectorization`."""
        layer = TextVectorization(
            max_tokens, name=_named(name), **{"output_mode": "multi_hot", **options}
        )
        return Feature("string", layer, "int" if layer.output_mode == "int" else "float")

    @classmethod
    def datetime(
        cls,
        num_bins: int = 8,
        parts: Sequence[str] = ("month", "weekday", "hour"),
        name: str | None = None,
    ) -> Feature:
        """A time's period and calendar parts, as `DateEncoding` gives them."""
        return Feature("int64", DateEncoding(num_bins, parts, name=_named(name)), "float")

    @classmethod
    def float(cls, name: str | None = None) -> Feature:
        """A number as it is. A missing one gives NaN."""
        return cls.float_rescaled(name=name)
