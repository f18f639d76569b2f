"""kprep's encodings as a scikit-learn transformer. It needs the sklearn extra."""

import copy
import re
from collections.abc import Mapping, Sequence
from typing import Any, Self, cast

import numpy as np
import scipy.sparse

from kprep.columns import Column, Table, as_table
from kprep.layers import FeatureSpace
from kprep.layers.core.cross_fitting import cross_fit
from kprep.layers.feature_space.features import Cross, Feature
from kprep.plan import ON_COLUMNS, Value, as_columns
from kprep.shims.numpy import known_values

try:
    from sklearn.base import BaseEstimator, TransformerMixin
    from sklearn.utils import Tags, check_array
    from sklearn.utils.validation import check_is_fitted, validate_data
except ImportError as error:
    raise ImportError(
        "kprep.sklearn needs scikit-learn 1.6 or later. Install the sklearn extra: "
        'pip install "kprep[sklearn]".'
    ) from error

__all__ = ["TableEncoder"]

_OWNER = "TableEncoder"
_NUMBERED_COLUMN = re.compile(r"(?<![^_])x\d+(?![^_#])")


class TableEncoder(TransformerMixin, BaseEstimator):
    """Encodes a table of raw columns as `FeatureSpace.from_data` does, into a float32 matrix.

    `X` is a pandas or Polars DataFrame, an Arrow table, or a matrix, whose columns are called
    "x0", "x1" and so on. With no `y`, it picks the features of `from_data` with no label.

    `fit_transform` cross-fits, so that no row's label is in its own target encodings. Train on its
    result, as a `Pipeline` does, and keep `transform` for other rows.

    Args:
        overrides: By column name, the feature to use instead, or None to drop the column.
        crosses: Tuples of columns, whose combinations are encoded too.
        time: The column that orders the rows. In `fit_transform`, a row's target encodings then
            come from earlier rows.
        sparse: Whether to give a SciPy CSR array.

    Attributes:
        space_: The adapted `FeatureSpace`, with its `summary` and `check`.
        n_features_in_: The number of columns that `fit` saw.
        feature_names_in_: Their names, if they were strings.

    >>> import pandas as pd
    >>> table = pd.DataFrame({"city": ["Oslo", "Rome", "Oslo"]})
    >>> encoder = kprep.sklearn.TableEncoder().set_output(transform="pandas")
    >>> encoder.fit_transform(table, ["yes", "no", "yes"])
       city=[UNK]  city=Oslo  city=Rome
    0         0.0        1.0        0.0
    1         0.0        0.0        1.0
    2         0.0        1.0        0.0
    """

    def __init__(
        self,
        overrides: Mapping[str, Feature | str | None] | None = None,
        crosses: Sequence[Cross | Sequence[str]] | None = None,
        *,
        time: str | None = None,
        sparse: bool = False,
    ) -> None:
        self.overrides = overrides
        self.crosses = crosses
        self.time = time
        self.sparse = sparse

    def fit(self, X: Any, y: Any = None) -> Self:
        """Picks the features and adapts them. `y` holds classes or real numbers, one a row."""
        self._fit(X, y)
        return self

    def fit_transform(self, X: Any, y: Any = None) -> np.ndarray | scipy.sparse.csr_array:
        """Fits, and gives the rows to train on: their target encodings come from other rows."""
        table = self._fit(X, y)
        return _as_matrix(cross_fit(self.space_.plan, table, table, y, _OWNER))

    def transform(self, X: Any) -> np.ndarray | scipy.sparse.csr_array:
        """Encodes rows by all that `fit` saw. They need its columns, in its order."""
        check_is_fitted(self, "space_")
        return _as_matrix(ON_COLUMNS.run(self.space_.plan, self._table(X, reset=False)))

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """A name for each column of the result. `input_features` may name a matrix's columns."""
        check_is_fitted(self, "space_")
        names, columns = self.space_.get_feature_names_out(), self._column_names()
        given = columns if input_features is None else list(input_features)
        if given == columns:
            return names
        if hasattr(self, "feature_names_in_"):
            raise ValueError(f"input_features is not equal to feature_names_in_, {columns}.")
        if len(given) != len(columns):
            raise ValueError(
                f"input_features should have length equal to number of features ({len(columns)}), "
                f"got {len(given)}."
            )
        renaming = dict(zip(columns, map(str, given), strict=True))
        return np.array([_renamed(name, renaming) for name in names], object)

    def _fit(self, X: Any, y: Any) -> Table:
        # A fit that fails must not leave the old space beside the new columns.
        self.__dict__.pop("space_", None)
        if isinstance(y, str):
            raise TypeError(f"{_OWNER} got y={y!r}. Take that column out of X, and pass it as y.")
        table = self._table(X, reset=True)
        # A feature's layer learns in place, and scikit-learn's parameters must stay as they are.
        overrides, crosses = copy.deepcopy((self.overrides, self.crosses))
        space = FeatureSpace.from_data(
            table,
            overrides,
            crosses,
            label=y,
            time=self.time,
            embed=False,
            sparse=self.sparse,
            dtype="float32",
            verbose=0,
        )
        if space.embedded.features:
            raise ValueError(
                f"{_OWNER} got embeddings for {list(space.embedded.features)}, which only a Keras "
                "model can train. Give those columns other features."
            )
        self.space_ = space
        return table

    def _table(self, X: Any, reset: bool) -> Table:
        if isinstance(X, Mapping) and not scipy.sparse.issparse(X):
            raise TypeError(f"{_OWNER} got a dict. Make a DataFrame of it.")
        table = as_table(X)
        if table is None:
            # NumPy would turn the numbers in rows that also hold strings into strings.
            dtype = object if isinstance(X, list | tuple) else None
            X = check_array(X, dtype=dtype, ensure_all_finite=False, estimator=self)
        validate_data(self, X, reset=reset, skip_check_array=True)
        return Table(self._column_names(), (lambda n: X[:, n]) if table is None else table.fetch)

    def _column_names(self) -> list[str]:
        numbered = (f"x{n}" for n in range(self.n_features_in_))
        return list(getattr(self, "feature_names_in_", numbered))

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "space_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = tags.input_tags.categorical = True
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags


def _as_matrix(result: Value) -> np.ndarray | scipy.sparse.csr_array:
    """Not by way of the backend's tensor, which could be on an accelerator."""
    column = cast(Column, as_columns(result))
    values = known_values(column.values)
    if column.indices is None:
        return np.require(values, requirements="W")
    shape = tuple(map(int, column.dense_shape))
    # Many estimators refuse 64-bit indices.
    places = known_values(column.indices).T.astype(np.int32 if max(shape) < 2**31 else np.int64)
    matrix = scipy.sparse.csr_array((values, tuple(places)), shape)
    matrix.eliminate_zeros()
    return matrix


def _renamed(name: str, renaming: Mapping[str, str]) -> str:
    feature, equals, value = name.partition("=")
    return _NUMBERED_COLUMN.sub(lambda x: renaming.get(x[0], x[0]), feature) + equals + value
