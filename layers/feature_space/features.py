"""The features and crosses that a `FeatureSpace` is made of."""

import copy
from collections.abc import Sequence
from typing import Any, Self

import keras

from kprep.columns.features import LEARNED_DTYPE, FeatureSpec
from kprep.kernel.arguments import check_choice, checked_size
from kprep.layers.core.base import Config, PreprocessingLayer, register
from kprep.layers.count_encoding import CountEncoding
from kprep.layers.cyclic_date_encoding import CyclicDateEncoding
from kprep.layers.date_difference import DateDifference
from kprep.layers.date_encoding import DateEncoding
from kprep.layers.discretization import Discretization
from kprep.layers.embedding.options import EmbeddingOptions, config_of, options_from
from kprep.layers.feature_space.chain import FeatureChain, layers_of
from kprep.layers.hashing import Hashing
from kprep.layers.integer_lookup import IntegerLookup
from kprep.layers.ngram_hashing import NgramHashing
from kprep.layers.normalization import Normalization
from kprep.layers.piecewise_linear_encoding import PiecewiseLinearEncoding
from kprep.layers.rescaling import Rescaling
from kprep.layers.robust_scaling import RobustScaling
from kprep.layers.string_lookup import StringLookup
from kprep.layers.target_encoding import TargetEncoding
from kprep.layers.text_vectorization import TextVectorization

LIST_MODES = ("multi_hot", "count")


@register
class Feature:
    """One encoding: the dtype of its column, the layer that reads it, and what becomes of that.

    Args:
        dtype: That of its column. For several columns, one for all or one for each.
        preprocessor: A layer, or a list of them that each learn from what those before it give.
        output_mode: "int" or "float" to keep the result, "one_hot" to encode its id, or for a
            list feature "multi_hot" or "count".
        shape: That of one row of input. By default `(None,)` for a list feature, else `(1,)`.
        columns: Those that it reads, as `reading` sets them. By default the one of its own name.
    """

    # Also for the pickles of features that had none.
    columns: tuple[str, ...] | None = None
    embedding: EmbeddingOptions | None = None

    def __init__(
        self,
        dtype: str | Sequence[str],
        preprocessor: keras.Layer | Sequence[keras.Layer],
        output_mode: str,
        shape: Sequence[int | None] | None = None,
        columns: Sequence[str] | None = None,
    ) -> None:
        check_choice(
            "A feature", "output_mode", output_mode, ("int", "float", "one_hot", *LIST_MODES)
        )
        if isinstance(preprocessor, dict):
            preprocessor = keras.saving.deserialize_keras_object(preprocessor)
        if isinstance(preprocessor, list | tuple):
            preprocessor = FeatureChain(preprocessor)
        if not isinstance(preprocessor, keras.layers.Layer):
            raise TypeError(f"A feature got the preprocessor {preprocessor!r}. Pass a Keras layer.")
        standard = keras.backend.standardize_dtype
        is_each = isinstance(dtype, list | tuple)
        is_learned = dtype == LEARNED_DTYPE
        self.dtype = (
            dtype if is_learned else tuple(map(standard, dtype)) if is_each else standard(dtype)
        )
        self.preprocessor = preprocessor
        self.output_mode = output_mode
        default = (None,) if output_mode in LIST_MODES else (1,)
        self.shape = default if shape is None else tuple(shape)
        self.columns = None if columns is None else _column_names(columns)

    def reading(self, *columns: str) -> Self:
        """This feature for a column that is not named as it is, or for several columns.

        So one column can have several encodings. Several columns reach the layer as a list.

        >>> make = kprep.FeatureSpace
        >>> old = make.float_discretized(bin_boundaries=[65]).reading("age")
        >>> space = make({"age": make.float(), "old": old})
        >>> keras.ops.convert_to_numpy(space({"age": 70})).tolist()
        [70.0, 0.0, 1.0]
        """
        feature = copy.copy(self)
        feature.columns = _column_names(columns)
        return feature

    def after(self, *layers: keras.Layer) -> Self:
        """This feature for what `layers` make of its column, as when that must first be parsed.

        >>> make = kprep.FeatureSpace
        >>> space = make({"price": make.float_rescaled(2).after(kprep.NumberParsing())})
        >>> space.adapt({"price": ["1.200,50"]})
        >>> keras.ops.convert_to_numpy(space({"price": "2,5"})).tolist()
        [5.0]
        """
        feature = copy.copy(self)
        feature.preprocessor = FeatureChain([*layers, *layers_of(self.preprocessor)])
        reads = [layer.reads for layer in layers if isinstance(layer, PreprocessingLayer)]
        if reads and reads[0].kind != "any":
            feature.dtype = "float64" if reads[0].kind == "numbers" else reads[0].dtype
        if any(one.one_a_row for one in reads):
            feature.shape = (1,)
        return feature

    def specs(self, name: str) -> list[FeatureSpec]:
        """The columns that it reads, as the feature called `name`."""
        columns = self.columns or (name,)
        dtypes = [self.dtype] * len(columns) if isinstance(self.dtype, str) else self.dtype
        if self.dtype == LEARNED_DTYPE:
            dtypes = getattr(self.preprocessor, "input_dtypes", ()) or dtypes
        if len(dtypes) != len(columns):
            raise ValueError(
                f"The feature {name!r} has the dtypes {list(dtypes)} for the columns "
                f"{list(columns)}. Give one dtype for each, and name the columns with reading()."
            )
        return [FeatureSpec(*pair, self.shape) for pair in zip(columns, dtypes, strict=True)]

    def get_config(self) -> Config:
        return {
            **({} if self.columns is None else {"columns": list(self.columns)}),
            "dtype": self.dtype if isinstance(self.dtype, str) else list(self.dtype),
            "preprocessor": keras.saving.serialize_keras_object(self.preprocessor),
            "output_mode": self.output_mode,
            "shape": list(self.shape),
            **config_of(self.embedding),
        }

    @classmethod
    def from_config(cls, config: Config) -> Self:
        return _from_config(cls, config)


def _from_config(kind: Any, config: Config) -> Any:
    described = kind(**{key: value for key, value in config.items() if key != "embedding"})
    described.embedding = options_from(config.get("embedding"))
    return described


def _column_names(columns: Sequence[str]) -> tuple[str, ...]:
    if isinstance(columns, str) or not columns or not all(isinstance(x, str) for x in columns):
        raise ValueError(
            f'A feature got the columns {columns!r}. Name one or more, as in reading("a", "b").'
        )
    return tuple(columns)


@register
class Cross:
    """A cross of the ids of two or more features, hashed into `crossing_dim` bins."""

    embedding: EmbeddingOptions | None = None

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
            **config_of(self.embedding),
        }

    @classmethod
    def from_config(cls, config: Config) -> Self:
        return _from_config(cls, keras.saving.deserialize_keras_object(config))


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
        """Hashes the ids of the features in `feature_names` together, into `crossing_dim` bins."""
        return Cross(feature_names, crossing_dim, output_mode)

    @classmethod
    def feature(
        cls,
        dtype: str | Sequence[str],
        preprocessor: keras.Layer | Sequence[keras.Layer],
        output_mode: str,
        shape: Sequence[int | None] | None = None,
    ) -> Feature:
        """A feature that is encoded by a layer of your choice.

        Args:
            dtype: The column's dtype. For several columns, one for all or one for each.
            preprocessor: A layer, or a list of them. Each learns from what those before it give.
            output_mode: "int" or "float" keeps the layer's output, and "one_hot" encodes its id.
                "multi_hot" and "count" encode a list of ids.
            shape: The shape of one row. By default `(None,)` for a list feature, else `(1,)`.
        """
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
        """A number, or a vector of `size` of them, scaled to mean 0 and variance 1.

        `missing` is as for `Normalization`, but here a missing value gives 0 by default.
        """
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
        """A number's bin, among `num_bins` that are learned or between `bin_boundaries`.

        Those two arguments and `missing` are as for `Discretization`.
        """
        if bin_boundaries is not None and num_bins == len(bin_boundaries) + 1:
            num_bins = None
        layer = Discretization(bin_boundaries, num_bins, missing=missing, name=_named(name))
        return Feature("float64", layer, output_mode)

    @classmethod
    def float_piecewise(
        cls,
        num_bins: int = 48,
        edges: Any = None,
        name: str | None = None,
        *,
        missing: str = "flag",
        unit_length: bool = False,
    ) -> Feature:
        """A number as a thermometer over bins, as `PiecewiseLinearEncoding` gives it."""
        layer = PiecewiseLinearEncoding(
            edges, num_bins, missing=missing, unit_length=unit_length, name=_named(name)
        )
        return Feature("float64", layer, "float")

    @classmethod
    def float_robust(cls, name: str | None = None, *, size: int = 1) -> Feature:
        """A number, or a vector of `size` of them, in [-3, 3]. A missing one gives 0."""
        return Feature("float64", RobustScaling(name=_named(name)), "float", (size,))

    @classmethod
    def count_encoded(
        cls, dtype: str = "string", measure: str = "log", name: str | None = None
    ) -> Feature:
        """How common a string or a number is, as `CountEncoding` gives it."""
        return Feature(dtype, CountEncoding(measure, name=_named(name)), "float")

    @classmethod
    def string_ngrams(
        cls, num_bins: int = 1024, ngram_size: int = 3, name: str | None = None
    ) -> Feature:
        """A string's hashed character n-grams, as `NgramHashing` gives them."""
        return Feature("string", NgramHashing(num_bins, ngram_size, name=_named(name)), "float")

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
        """An integer's id in a learned or given vocabulary. See `IntegerLookup`'s arguments."""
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
        """A string's id in a learned or given vocabulary. See `StringLookup`'s arguments."""
        options = {"vocabulary": vocabulary, "min_frequency": min_frequency, "name": _named(name)}
        return Feature("string", StringLookup(max_tokens, num_oov_indices, **options), output_mode)

    @classmethod
    def string_hashed(
        cls, num_bins: int, output_mode: str = "one_hot", name: str | None = None
    ) -> Feature:
        """A string's hash bin, one of `num_bins`."""
        return Feature("string", Hashing(num_bins, name=_named(name)), output_mode)

    @classmethod
    def integer_hashed(
        cls, num_bins: int, output_mode: str = "one_hot", name: str | None = None
    ) -> Feature:
        """An integer's hash bin, one of `num_bins`."""
        return Feature("int64", Hashing(num_bins, name=_named(name)), output_mode)

    @classmethod
    def text(
        cls, max_tokens: int | None = 2000, name: str | None = None, **options: Any
    ) -> Feature:
        """The words in a text, multi-hot. `max_tokens` and `options` go to `TextVectorization`."""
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
        """A time's period and calendar parts. `num_bins` and `parts` go to `DateEncoding`."""
        return Feature("int64", DateEncoding(num_bins, parts, name=_named(name)), "float")

    @classmethod
    def target_encoded(
        cls, smooth: Any = "auto", name: str | None = None, **options: Any
    ) -> Feature:
        """The mean label of a value, or with `reading` of a combination of several columns.

        `options` are those of `TargetEncoding`.
        """
        return Feature(LEARNED_DTYPE, TargetEncoding(smooth, name=_named(name), **options), "float")

    @classmethod
    def datetime_cyclic(
        cls, parts: Sequence[str] = ("day_of_year", "weekday", "hour"), name: str | None = None
    ) -> Feature:
        """A time's parts on circles, as `CyclicDateEncoding` gives them."""
        return Feature("int64", CyclicDateEncoding(parts, name=_named(name)), "float")

    @classmethod
    def date_difference(cls, end: str, start: str, name: str | None = None) -> Feature:
        """The time from the column `start` to the column `end`, scaled as by `float_robust`."""
        return cls.float_robust(name).after(DateDifference()).reading(end, start)

    @classmethod
    def float(cls, name: str | None = None) -> Feature:
        """A number as it is. A missing one gives NaN."""
        return cls.float_rescaled(name=name)
