"""`CategoryEncoding`."""

from typing import Any

import numpy as np
import tensorflow as tf

from kprep.columns import Column
from kprep.kernel.api import weights_for
from kprep.kernel.arguments import check_choice, checked_size
from kprep.kernel.encode import encode_ids
from kprep.kernel.ids import checked_ids
from kprep.layers.core.base import register, torch_compile
from kprep.layers.core.encoding import EncodingLayer, is_jax_tracer
from kprep.shims import framework_of, from_column, shim
from kprep.shims import tensorflow as tf_shim


@register
class CategoryEncoding(EncodingLayer):
    """Encodes integer ids as one-hot, multi-hot or count vectors.

    Args:
        num_tokens: The number of ids there are, and the output's width.
        output_mode: "one_hot" adds an axis, in place of a last axis of size 1. "multi_hot" and
            "count" reduce the last axis, whose lists may differ in length.
        sparse: Whether to give the backend's sparse tensor.
        out_of_range: "raise" on an id outside `[0, num_tokens)`, or "ignore" to let it light no
            column, as for -1 padding. Under XLA, which cannot raise, it is always ignored.

    Call arguments:
        inputs: Ids, dense, ragged or sparse.
        count_weights: In "count" mode, what each id counts for, laid out as `inputs`.

    >>> layer = kprep.CategoryEncoding(num_tokens=4, output_mode="count")
    >>> keras.ops.convert_to_numpy(layer([[0, 3, 3], [1]]))
    array([[1., 0., 0., 2.],
           [0., 1., 0., 0.]], dtype=float32)
    """

    _output_modes = ("one_hot", "multi_hot", "count")

    def __init__(
        self,
        num_tokens: int | None = None,
        output_mode: str = "multi_hot",
        sparse: bool = False,
        *,
        out_of_range: str = "raise",
        **kwargs: Any,
    ) -> None:
        super().__init__(output_mode, sparse, **kwargs)
        self.num_tokens = checked_size(self.owner, "num_tokens", num_tokens)
        check_choice(self.owner, "out_of_range", out_of_range, ("raise", "ignore"))
        self.out_of_range = out_of_range
        # float32 holds every id below 2**24, and lets a 1.7 through to be refused.
        self._reads = "float32" if self.num_tokens <= 2**24 else "int64"
        if torch_compile is not None:
            self._torch_ids_key = torch_compile.register(self._known_ids)

    @property
    def _depth(self) -> int:
        return self.num_tokens

    def _ids(self, *columns: Column) -> Column:
        ignore = self.out_of_range == "ignore"
        return checked_ids(columns[0], self.output_mode, self.num_tokens, ignore, "num_tokens")

    def call(self, inputs: Any, count_weights: Any = None) -> Any:
        if count_weights is None:
            return self._run([inputs])
        if self.output_mode != "count":
            raise ValueError(
                f"{self.owner} got count_weights with output_mode={self.output_mode!r}. "
                'Use output_mode="count".'
            )
        if torch_compile is not None:
            is_live = getattr(count_weights, "requires_grad", False)
            if is_live or any(map(torch_compile.is_traced, (inputs, count_weights))):
                return self._count_natively("torch", inputs, count_weights)
        elif is_jax_tracer(inputs) or is_jax_tracer(count_weights):
            return self._count_natively("jax", inputs, count_weights)
        ids = self._ids(self._read(inputs))
        if self._backend == framework_of(count_weights) == "tensorflow":
            # In TensorFlow's own ops, as the weights may be under a gradient tape.
            ids = tf_shim.as_tensors(ids)
        return self._deliver(ids, weights_for(ids, count_weights))

    def _count_natively(self, framework: str, inputs: Any, weights: Any) -> Any:
        """The kernel checks the ids, and the backend adds the weights, to keep their gradient."""
        if framework == "torch" and torch_compile.is_traced(inputs):
            ids = torch_compile.call(self._torch_ids_key, [inputs], inputs.shape, "int64")
        elif framework == "jax" and is_jax_tracer(inputs):
            ids = self._run_in_jax([inputs], self._plain_ids, "int", sparse=False)
        else:
            ids = self._known_ids([inputs])
        if isinstance(weights, list | tuple | np.ndarray):
            weights = from_column(Column(np.asarray(weights, np.float32)), framework)
        native = torch_compile if framework == "torch" else shim("jax")
        if not native.is_dense(ids) or tuple(ids.shape) != tuple(weights.shape):
            raise ValueError(
                f"{self.owner} got count_weights of shape {tuple(weights.shape)} for ids of "
                f"shape {tuple(ids.shape)}. Traced weights need dense ids of the same shape; "
                'pad with -1 and pass out_of_range="ignore".'
            )
        return native.count(ids, weights, self.num_tokens, self._output_dtype, self.sparse)

    def _plain_ids(self, columns: list[Column]) -> Column:
        ids = self._ids(*columns)
        if not isinstance(ids.values, tf.Tensor):
            ids.values = ids.values.copy()
        return encode_ids(ids, "int", self.num_tokens, np.dtype(np.int64))

    def _known_ids(self, features: list[Any]) -> Any:
        return from_column(self._plain_ids([self._read(features[0])]), self._backend)

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        return {**config, "num_tokens": self.num_tokens, "out_of_range": self.out_of_range}
