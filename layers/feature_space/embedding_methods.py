"""The methods of `FeatureSpace` that describe an embedding, and read and write its vectors."""

import copy
from typing import Any, TypeVar

import pyarrow as pa

from kprep.layers.core.base import Example, PreprocessingLayer
from kprep.layers.embedding.options import EmbeddingOptions
from kprep.layers.feature_space import token_vectors
from kprep.layers.feature_space.chain import layers_of
from kprep.layers.feature_space.embeddings import Embeddings
from kprep.layers.feature_space.features import LIST_MODES, Cross, Feature
from kprep.layers.hashing import Hashing
from kprep.layers.text_vectorization import TextVectorization
from kprep.plan import Value

Described = TypeVar("Described", Feature, Cross)


class EmbeddingMethods(PreprocessingLayer):
    """Comes ahead of the other bases of `FeatureSpace`."""

    embedded: Embeddings

    @classmethod
    def embedding(
        cls,
        feature: Described,
        dim: int | None = None,
        table: str | None = None,
        *,
        combiner: str = "mean",
        history: int | None = None,
        hashes: int = 1,
    ) -> Described:
        """A trainable vector for each id of a categorical, hashed, binned or crossed feature.

        Args:
            feature: What another of these methods gave. With `output_mode="multi_hot"` the
                vectors of a list's distinct ids are pooled, and with "count" those of all its ids.
            dim: The width of a vector. By default `round(1.6 * n**0.56)` for n ids, at most 64.
            table: Features that name one table share its vocabulary and its weights. By default
                it is the feature's own name.
            combiner: How a list is pooled: "mean", "sum" or "sqrtn", as in `EmbeddingBag`.
            history: To keep a list's last so many items in order, as a masked sequence of vectors.
                An empty list gives one step of zeros. The space needs `output_mode="dict"`.
            hashes: For a hashed feature or a cross, how many rows add up to a value's vector. With
                two or more, values that share one row are still told apart.

        >>> make = kprep.FeatureSpace
        >>> film = make.embedding(make.string_categorical(), dim=4, table="films")
        >>> seen = make.embedding(make.string_categorical(), table="films", history=3)
        >>> space = make({"film": film, "seen": seen}, output_mode="dict")
        >>> table = {"film": ["Up", "Heat"], "seen": [[], ["Up", "Jaws"]]}
        >>> space.adapt(table)
        >>> {name: tuple(x.shape) for name, x in space(table).items()}
        {'film': (2, 4), 'seen': (2, 3, 4)}
        >>> space.get_embeddings("films")["token"].to_pylist()
        ['[UNK]', 'Up', 'Jaws', 'Heat']
        """
        options = EmbeddingOptions(dim, table, combiner, history, hashes)
        if not isinstance(feature, Feature | Cross) or feature.embedding is not None:
            raise TypeError(
                f"An embedding got {feature!r}. Pass a feature that is no embedding yet, such as "
                "FeatureSpace.string_categorical(), or a FeatureSpace.cross."
            )
        embedded = copy.copy(feature)
        embedded.embedding = options
        # Plain ids could not be joined to other features, and their vectors can.
        embedded.output_mode = "one_hot" if feature.output_mode == "int" else feature.output_mode
        if isinstance(embedded, Feature):
            _suit_to_table(embedded, options)
        elif history is not None:
            raise ValueError("A cross has no order to keep. Embed it without a history.")
        return embedded

    def get_embeddings(self, name: str, tokens: Any = None) -> pa.Table:
        """The vectors as an Arrow table, with the columns "token" and "vector".

        Args:
            name: That of a table, or of a feature that reads it.
            tokens: A column of the values to give vectors for, known or not. By default there is
                a row for each id, in order, whose token is the id itself if it has no vocabulary.
        """
        return token_vectors.read(self.embedded.named(name), tokens)

    def set_embeddings(self, name: str, vectors: Any) -> int:
        """Starts the tokens of a vocabulary from pretrained vectors, and gives how many it found.

        Other tokens keep their rows, and vectors for tokens outside the vocabulary are left out.
        If this fails, the table stays as it was.

        Args:
            name: That of a table, or of a feature that reads it.
            vectors: A dict of them by token, or a table such as `get_embeddings` gives.
        """
        return token_vectors.write(self.embedded.named(name), vectors)

    @classmethod
    def embedding_examples(cls) -> list[Example]:
        make: Any = cls
        films = {
            "film": make.embedding(make.string_categorical(), 3, "films"),
            "seen": make.embedding(make.string_categorical(), table="films", history=2),
            "tags": make.embedding(make.string_hashed(7, "multi_hot"), 2, hashes=2),
        }
        watched = {"film": ["Up", None, "Heat"], "seen": [[], ["Up", "Jaws", "Heat"], ["Up"]]}
        shops = {
            "age": make.float(),
            "shop": make.embedding(make.integer_hashed(5), hashes=2),
            "size": make.integer_hashed(3),
            "visits": make.embedding(make.integer_hashed(9, "multi_hot"), 2),
        }
        cross = make.embedding(make.cross(("shop", "size"), 6), 2)
        numbers = {"age": [30, 41], "shop": [7, 9], "size": [1, 2], "visits": [[4, 4], [1, 2]]}
        return [
            Example(make(films, "dict"), {**watched, "tags": [["a", "b", "a"], [], ["b"]]}),
            Example(make(shops, crosses=[cross]), numbers),
        ]

    def __call__(self, inputs: Value, *args: Any, **kwargs: Any) -> Value:
        if not self.embedded.has_history or kwargs.get("with_masks"):
            return super().__call__(inputs, *args, **kwargs)
        # A model records this call, whose masks are outputs, and then those that attach them.
        return self.embedded.masked(*super().__call__(inputs, *args, with_masks=True, **kwargs))


def _suit_to_table(feature: Feature, options: EmbeddingOptions) -> None:
    layer = layers_of(feature.preprocessor)[-1]
    if feature.output_mode == "float" or getattr(layer, "output_mode", "int") != "int":
        raise ValueError(
            f"An embedding got a feature whose {type(layer).__name__} gives no ids. Pass a "
            'categorical, hashed or discretized one, or text with output_mode="int".'
        )
    if options.hashes > 1 and not isinstance(layer, Hashing):
        raise ValueError(
            f"An embedding got hashes={options.hashes} for a feature that is not hashed. Use "
            "string_hashed or integer_hashed."
        )
    if feature.output_mode in LIST_MODES:
        return
    if isinstance(layer, TextVectorization):
        feature.output_mode = "count"
    elif options.history:
        feature.output_mode, feature.shape = "count", (None,)
