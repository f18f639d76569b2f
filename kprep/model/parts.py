"""What a kprep model holds beyond a Keras one."""

import threading
from collections.abc import Iterable
from typing import Any

import keras

from kprep.columns.origin import Origin
from kprep.layers.core.base import Config, layers_within
from kprep.layers.core.stored import ORIGIN_KEY, reading
from kprep.model import fusion
from kprep.model.jax_predict import JaxPredictor
from kprep.model.jax_state import JaxState
from kprep.model.one_record import RecordEncoder
from kprep.model.padding import CoreShapes
from kprep.model.preprocess import Preprocess
from kprep.model.record_step import Step
from kprep.model.recording import Nest
from kprep.model.spent_iterators import SpentIterators

# The key of a model's config that names the backend which wrote it.
SAVED_ON = "kprep_saved_on"
_SEE_THE_BATCH: tuple[str, ...] = (
    "train_step",
    "test_step",
    "predict_step",
    "compute_loss",
    "compute_metrics",
)
_SEE_THE_BATCH += ("compute_loss_and_updates", "call", "__call__")


def has_own_methods(model: object, names: Iterable[str]) -> bool:
    """Whether the user has replaced any of these methods of Keras's or kprep's."""
    methods = (getattr(model, name) for name in names if hasattr(model, name))
    modules = (getattr(method, "__module__", None) or "" for method in methods)
    return not all(module.startswith(("keras.", "kprep.")) for module in modules)


class Parts:
    """Holds the two halves, and more, where Keras does not look for layers to track and save.

    Attributes:
        fused: The halves with their `Dense` layers fused, or as they are if none is.
        running: The halves that the model's steps run: the fused ones, where they may.
        direct: What runs the core on torch, for a model that trains by rows.
        record_step: That for one plain record, after Keras's own step beside which it was made.
        inputs: Those that a Sequential model learned from its first data.
        host_layers: The layers that only the host runs.
        saved_on: The backend that wrote the model's config, or None if that does not say.
        names_its_class: Whether `save` is writing an `.h5` file, and will mend its class name.
        compile_options: The arguments of Keras's `compile`, by name, once that has run.
    """

    def __init__(self, model: keras.Model) -> None:
        self.lock = threading.RLock()
        self.preprocess: Any = None
        self.core: keras.Model | None = None
        self.fused: Any = None
        self.running: Any = None
        self.direct: Any = None
        self.core_shapes: Any = None
        self.record_encoder: RecordEncoder | None = None
        self.record_step: tuple[object, Step | None] = None, None
        self.inputs: Nest = None
        self.host_layers: list[keras.Layer] = []
        self.saved_on: str | None = keras.backend.backend()
        self.names_its_class = False
        self.compile_options: dict[str, Any] | None = None
        self._origin = Origin()
        self.spent_iterators = SpentIterators()
        self.jax_state = JaxState(model)
        self.jax_predictor = JaxPredictor(model, self.jax_state)

    @property
    def origin(self) -> Origin:
        """That of `preprocess`, which is kept while a Sequential model gains or loses a layer."""
        return self._origin if self.preprocess is None else self.preprocess.origin

    def restore(self, config: Config) -> None:
        """Takes on what a model's config holds beyond Keras's own keys."""
        self.saved_on = config.get(SAVED_ON)
        if ORIGIN_KEY in config:
            with reading(f"Model {config.get('name')!r}"):
                self._origin = Origin.from_json(config[ORIGIN_KEY])
            if self.preprocess is not None:
                self.preprocess.origin = self._origin

    def config(self) -> dict[str, str]:
        origin = {ORIGIN_KEY: self.origin.to_json()} if self.origin else {}
        return {SAVED_ON: keras.backend.backend(), **origin}

    def set_halves(self, preprocess: Preprocess | None, core: keras.Model | None) -> None:
        if preprocess is not None:
            in_core = {id(layer) for layer in layers_within(core)}
            self.host_layers = [layer for layer in preprocess.layers if id(layer) not in in_core]
            self.core_shapes = CoreShapes(core)
            self.fused = self.running = fusion.fuse(preprocess, core, fusion.NARROWEST)
            preprocess.origin = self.origin
        else:
            self._origin = self.origin
        self.preprocess, self.record_step = preprocess, (None, None)
        # Last, as other threads take it to mean that all is ready.
        self.core = core


# A plain mixin at run time, as Keras swaps the bases of a functional model's class.
_Base: Any = object


class HasHalves(_Base):
    """The base of the mixins that make up a kprep model."""

    _parts: Parts

    def halves(self, x: Any = None) -> tuple[Preprocess, keras.Model]:
        """Serves `kprep.split` and export, and may change.

        `x` is raw input, for a model that does not know its own yet.
        """
        raise NotImplementedError

    def running_halves(self, x: Any = None) -> tuple[Preprocess, keras.Model]:
        """As `halves`, but fused, unless the user's own code gets to see what crosses."""
        halves = self.halves(x)
        self._parts.running = halves if has_own_methods(self, _SEE_THE_BATCH) else self._parts.fused
        return self._parts.running

    def _host_layers(self) -> list[keras.Layer]:
        self.halves()
        return self._parts.host_layers


def parts_of(model: HasHalves) -> Parts:
    return model._parts


def parts_if_made(model: HasHalves) -> Parts | None:
    """Keras's constructor lists a model's variables before kprep's has run."""
    return getattr(model, "_parts", None)


def host_layers_of(model: HasHalves) -> list[keras.Layer]:
    return model._host_layers()
