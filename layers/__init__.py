"""Keras 3 preprocessing layers, under the names that they have in `keras.layers`."""

from kprep.layers.category_encoding import CategoryEncoding
from kprep.layers.count_encoding import CountEncoding
from kprep.layers.cyclic_date_encoding import CyclicDateEncoding
from kprep.layers.date_difference import DateDifference
from kprep.layers.date_encoding import DateEncoding
from kprep.layers.date_parsing import DateParsing
from kprep.layers.discretization import Discretization
from kprep.layers.embedding_bag import EmbeddingBag
from kprep.layers.feature_space import FeatureSpace
from kprep.layers.hashed_crossing import HashedCrossing
from kprep.layers.hashing import Hashing
from kprep.layers.integer_lookup import IntegerLookup
from kprep.layers.ngram_hashing import NgramHashing
from kprep.layers.normalization import Normalization
from kprep.layers.number_parsing import NumberParsing
from kprep.layers.piecewise_linear_encoding import PiecewiseLinearEncoding
from kprep.layers.pipeline import Pipeline
from kprep.layers.rescaling import Rescaling
from kprep.layers.robust_scaling import RobustScaling
from kprep.layers.string_cleaning import StringCleaning
from kprep.layers.string_lookup import StringLookup
from kprep.layers.string_splitting import StringSplitting
from kprep.layers.target_encoding import TargetEncoding
from kprep.layers.text_vectorization import TextVectorization

__all__ = [
    "CategoryEncoding",
    "CountEncoding",
    "CyclicDateEncoding",
    "DateDifference",
    "DateEncoding",
    "DateParsing",
    "Discretization",
    "EmbeddingBag",
    "FeatureSpace",
    "HashedCrossing",
    "Hashing",
    "IntegerLookup",
    "NgramHashing",
    "Normalization",
    "NumberParsing",
    "PiecewiseLinearEncoding",
    "Pipeline",
    "Rescaling",
    "RobustScaling",
    "StringCleaning",
    "StringLookup",
    "StringSplitting",
    "TargetEncoding",
    "TextVectorization",
]
