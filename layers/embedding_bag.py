"""`EmbeddingBag`."""

from collections.abc import Sequence
from typing import Any, cast

import keras
import numpy as np

from kprep.columns import Column, Shape
from kprep.kernel import bags
from kprep.kernel.arguments import check_choice
from kprep.kernel.ops import from_engine, ops_for, to_engine
from kprep.layers.core.base import Config, Example, register
from kprep.layers.core.tensors import BACKEND, Symbolic, deliver, tracer_of
from kprep.layers.embedding.table import COMBINERS, Table
from kprep.plan import Value
from kprep.shims import Tensor, framework_of, to_column
from kprep.shims.tensorflow import as_tensors


@register
class EmbeddingBag(Table):
    """Gives each list of ids one vector, from a trainable row for each id.

    Lists may be of any length. An empty one gives zeros. An id of -1 and a missing one count for
    nothing, and an id that repeats counts each time. Any other id outside `[0, input_dim)` raises,
    or in a compiled step, which cannot, counts for nothing.

    Args:
        input_dim: The number of ids there are.
        output_dim: The width of a vector.
        combiner: "sum" adds the weighted rows. "mean" divides that by the sum of the weights, and
            "sqrtn" by the root of the sum of their squares. A divisor of 0 gives zeros.
        mask_zero: Whether id 0 is padding too, as it is from `TextVectorization`.
        embeddings_initializer: As in `keras.layers.Embedding`.
        embeddings_regularizer: Likewise.
        embeddings_constraint: Likewise.

    Call arguments:
        inputs: Ids, dense, ragged or sparse. The last axis is the list.
        weights: What each id counts for, laid out as `inputs`. By default 1.

    >>> bag = kprep.EmbeddingBag(3, 2, combiner="mean")
    >>> bag.set_weights([np.array([[1, 0], [0, 1], [4, 4]])])
    >>> keras.ops.convert_to_numpy(bag([[0, 1], [2], []])).tolist()
    [[0.5, 0.5], [4.0, 4.0], [0.0, 0.0]]
    >>> keras.ops.convert_to_numpy(bag([[0, 1]], weights=[[3, 1]])).tolist()
    [[0.75, 0.25]]
    """

    def __init__(
        self,
        input_dim: int,
        output_dim: int,
        combiner: str = "sum",
        *,
        mask_zero: bool = False,
        embeddings_initializer: Any = "uniform",
        embeddings_regularizer: Any = None,
        embeddings_constraint: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_choice(self.owner, "combiner", combiner, COMBINERS)
        self.combiner, self.mask_zero = combiner, bool(mask_zero)
        self.embeddings_initializer = keras.initializers.get(embeddings_initializer)
        self.embeddings_regularizer = keras.regularizers.get(embeddings_regularizer)
        self.embeddings_constraint = keras.constraints.get(embeddings_constraint)
        self.make_rows(
            input_dim,
            output_dim,
            initializer=self.embeddings_initializer,
            regularizer=self.embeddings_regularizer,
            constraint=self.embeddings_constraint,
        )

    @property
    def compute_dtype(self) -> str:
        # float32 holds every id below 2**24, and lets a 1.7 through to be refused.
        return "float32" if self.input_dim <= 2**24 else "int64"

    def call(self, inputs: Value, weights: Value = None, *, is_grid: bool = False) -> Tensor:
        """`is_grid` is how `kprep.Model` says that its host has checked and laid out the input."""
        if is_grid:
            ids: Tensor = cast(Tensor, inputs) - 1
            weights = None if weights is None else BACKEND.shaped_like(weights, ids)
        elif tracer_of([inputs]) is not None:
            ids = self._traced_ids(inputs)
        elif tracer_of([weights]) is not None or BACKEND.tracks_gradient(weights):
            ids = self._laid_out(inputs, None, may_round=False)[0]
        else:
            return self.vectors(*self._laid_out(inputs, weights, may_round=True), self.combiner)
        if weights is not None and not is_grid:
            weights = self._dense(weights)
            self._check_shapes(tuple(ids.shape), tuple(weights.shape))
        return self.vectors(ids, weights, self.combiner)

    def _laid_out(self, inputs: Value, weights: Value, may_round: bool) -> tuple[Tensor, Tensor]:
        """Checked ids and weights as dense tensors."""
        given = [inputs] if weights is None else [inputs, weights]
        columns = [to_column(x, self.owner) for x in given]
        # TensorFlow's own weights may be under a gradient tape, which NumPy would lose.
        is_taped = BACKEND.weights_are_tf and framework_of(weights) == "tensorflow"
        columns = [as_tensors(x) if is_taped else to_engine(x) for x in map(bags.as_bags, columns)]
        ids = bags.ids_below(columns[0], self.input_dim, self.mask_zero)
        rounds = may_round and ids.from_lists
        grid = bags.id_grid(ids, rounds)
        dense_ids = deliver(from_engine(Column(ops_for(grid).cast(grid - 1, np.int32), self.owner)))
        if weights is None:
            return dense_ids, None
        dtype = BACKEND.held_dtype("float64") if self.dtype == "float64" else "float32"
        amounts = Column(bags.weight_grid(ids, columns[1], rounds, dtype), self.owner)
        return dense_ids, deliver(amounts if is_taped else from_engine(amounts))

    def _traced_ids(self, inputs: Tensor) -> Tensor:
        given = self._dense(inputs)
        self._check_shapes(tuple(given.shape), None)
        ids = keras.ops.cast(given, "int32")
        # The way back differs for a fraction, for NaN, and for an id that does not fit.
        is_whole = keras.ops.cast(ids, given.dtype) == given
        is_in_range = (ids >= int(self.mask_zero)) & (ids < self.input_dim)
        return keras.ops.where(is_whole & is_in_range, ids, -1)

    def _dense(self, x: Value) -> Tensor:
        if BACKEND.is_dense(x):
            return x
        column = None if tracer_of([x]) is not None else to_column(x, self.owner)
        if column is None or not column.is_dense:
            raise ValueError(
                f"{self.owner} got ragged or sparse input beside traced tensors, which must be "
                "dense. Pad the ids with -1, or use kprep.Model, which does that."
            )
        return deliver(column)

    def _check_shapes(self, ids: Shape, weights: Shape | None) -> None:
        if len(ids) < 2:
            raise ValueError(
                f"{self.owner} got ids of shape {ids}. Give a list for each row, as an Input of "
                "shape (None,) or (1,) does."
            )
        pairs = zip(ids, weights or ids, strict=False)
        differs = any(a is not None and b is not None and a != b for a, b in pairs)
        if weights is not None and (differs or len(weights) != len(ids)):
            raise ValueError(
                f"{self.owner} got weights of shape {weights} for ids of shape {ids}. Give one "
                "weight for each id, and pad the ids with -1."
            )

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        self._check_shapes(tuple(input_shape), None)
        return self.shape_for(tuple(input_shape), self.combiner)

    def compute_output_spec(
        self, inputs: Symbolic, weights: Symbolic = None, **kwargs: object
    ) -> Symbolic:
        if inputs.dtype == "string":
            raise TypeError(
                f"{self.owner} got strings, but takes ids. Put a StringLookup or Hashing first."
            )
        self._check_shapes(inputs.shape, None if weights is None else weights.shape)
        if inputs.ragged or inputs.sparse:
            self.supports_jit = False
        return keras.KerasTensor(self.compute_output_shape(inputs.shape), self.output_dtype)

    @classmethod
    def examples(cls) -> Sequence[Example]:
        def bag(combiner: str, **options: bool) -> "EmbeddingBag":
            start = keras.initializers.RandomNormal(seed=0)
            return cls(5, 3, combiner, embeddings_initializer=start, **options)

        return [
            Example(bag("sum"), [[0, 4, 4], [], [None, 2]]),
            Example(bag("mean"), [[3, 1], [2, -1], [-1, -1]]),
            Example(bag("sqrtn", mask_zero=True), [[1, 2, 0], [4, 0, 0]]),
        ]

    def get_config(self) -> Config:
        names = ("input_dim", "output_dim", "combiner", "mask_zero")
        return {
            **super().get_config(),
            **{name: getattr(self, name) for name in names},
            "embeddings_initializer": keras.initializers.serialize(self.embeddings_initializer),
            "embeddings_regularizer": keras.regularizers.serialize(self.embeddings_regularizer),
            "embeddings_constraint": keras.constraints.serialize(self.embeddings_constraint),
        }
