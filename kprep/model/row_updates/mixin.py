"""The methods of a model that take and use an `embedding_optimizer`."""

import inspect
import types
import warnings
from typing import Any

import keras

from kprep.layers.core.row_reads import reading_with
from kprep.layers.core.tensors import BACKEND
from kprep.model.batching import ENCODED
from kprep.model.parts import HasHalves, parts_of
from kprep.model.preprocess import Preprocess
from kprep.model.row_updates import jax_step
from kprep.model.row_updates.direct_reads import DirectCore
from kprep.model.row_updates.optimizer import RowOptimizer
from kprep.model.row_updates.tables import labels_of_tables, route_reads, table_layers
from kprep.shims import Tensor
from kprep.shims.rows import row_access

_KERAS_COMPILE = inspect.signature(keras.Model.compile)


class RowUpdates(HasHalves):
    """Comes first among a model's bases."""

    def compile(self, *args: Any, embedding_optimizer: Any = None, **kwargs: Any) -> None:
        """As in Keras. `jit_compile` applies to the core.

        Args:
            embedding_optimizer: An optimizer, or its name, that trains the embedding tables in
                place of `optimizer`, and only the rows that a batch touched. SGD and Adagrad
                equal their dense forms. Adam, AdamW, RMSprop and Ftrl are lazy: a row with no
                gradient keeps its values and its state.
        """
        given = _KERAS_COMPILE.bind(self, *args, **kwargs)
        given.apply_defaults()
        options = dict(list(given.arguments.items())[1:])
        if isinstance(saved := options["optimizer"], RowOptimizer):
            options["optimizer"] = saved.inner_optimizer
            embedding_optimizer = embedding_optimizer or saved.embedding_optimizer
        if embedding_optimizer is not None:
            options |= self._options_for_rows(options, embedding_optimizer)
        super().compile(**options)
        parts_of(self).compile_options = options
        parts_of(self).direct = None
        # On the instance, so that the class still shows whether a subclass has its own step.
        is_stock = type(self).train_step is keras.Model.train_step
        if BACKEND.name == "jax" and is_stock and embedding_optimizer is not None:
            self.__dict__["train_step"] = types.MethodType(jax_step.train_step, self)
        elif getattr(vars(self).get("train_step"), "__func__", None) is jax_step.train_step:
            del self.__dict__["train_step"]

    def _options_for_rows(self, options: dict[str, Any], for_tables: Any) -> dict[str, Any]:
        owner, inner = f"Model {self.name!r}", keras.optimizers.get(options["optimizer"])
        if inner is None:
            raise ValueError(f"{owner} got an embedding_optimizer but no optimizer. Pass both.")
        if not table_layers(self):
            raise ValueError(
                f"{owner} got an embedding_optimizer, but has no Embedding, EmbeddingBag or "
                "FeatureSpace.embedding for it to train. Leave it out."
            )
        # Keras would put the loss scaler around both optimizers, but it takes no single rows.
        needs_scaling = options["auto_scale_loss"] and self.dtype_policy.name == "mixed_float16"
        if needs_scaling and not isinstance(inner, keras.optimizers.LossScaleOptimizer):
            inner = keras.optimizers.LossScaleOptimizer(inner, name="loss_scale_optimizer")
        optimizer = RowOptimizer(inner, keras.optimizers.get(for_tables), owner, self._tables)
        changes = {"optimizer": optimizer, "auto_scale_loss": False}
        if BACKEND.name == "torch" and options["jit_compile"] not in ("auto", False, None):
            warnings.warn(
                f"{owner} runs without torch.compile, which cannot give the sparse gradients "
                "that an embedding_optimizer needs.",
                stacklevel=3,
            )
            changes["jit_compile"] = False
        self._tables()
        return changes

    def _tables(self) -> dict[int, str]:
        """Asked again as the optimizer is built, by when a custom layer has made its own."""
        for layer in table_layers(self):
            route_reads(layer)
        return labels_of_tables(self)

    @property
    def embedding_optimizer(self) -> keras.optimizers.Optimizer | None:
        """The one that `compile` was given, if any."""
        return getattr(getattr(self, "optimizer", None), "embedding_optimizer", None)

    def running_halves(self, x: Any = None) -> tuple[Preprocess, Any]:
        halves, parts = super().running_halves(x), parts_of(self)
        if BACKEND.name == "torch" and self.embedding_optimizer is not None:
            with parts.lock:
                if parts.direct is None or parts.direct.core is not halves[1]:
                    parts.direct = DirectCore(*halves)
        return halves

    def call(self, inputs: Any, training: bool | None = None, mask: Any = None) -> Any:
        optimizer = getattr(self, "optimizer", None)
        # On jax the step itself says how to read.
        if BACKEND.name == "jax" or not isinstance(optimizer, RowOptimizer):
            return super().call(inputs, training=training, mask=mask)
        direct = parts_of(self).direct
        with reading_with(_read_sparsely):
            if direct is not None and isinstance(inputs, dict) and ENCODED in inputs:
                return direct(inputs[ENCODED], training)
            return super().call(inputs, training=training, mask=mask)


def _read_sparsely(table: keras.Variable, ids: Tensor) -> Tensor:
    return row_access(BACKEND.name).take(table.value, ids)
