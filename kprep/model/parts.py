"""What a kprep model holds beyond a Keras one."""

import threading
from typing import Any

import keras

from kprep.columns.origin import Origin
from kprep.layers.core.base import layers_within
from kprep.layers.core.stored import ORIGIN_KEY, reading
from kprep.model.jax_predict import JaxPredictor
from kprep.model.jax_state import JaxState
from kprep.model.padding import CoreShapes
from kprep.model.preprocess import Preprocess

# The key of a model's config that names the backend which wrote it.
SAVED_ON = "kprep_saved_on"


class Parts:
    """Holds the two halves, and more, where Keras does not look for layers to track and save.

    Attributes:
        inputs: Those that a Sequential model learned from its first data.
        host_layers: The layers that only the host runs.
        saved_on: The backend that wrote the model's config, or None if that does not say.
        names_its_class: Whether `save` is writing an `.h5` file, and will mend its class name.
    """

    def __init__(self, model: keras.Model) -> None:
        self.lock = threading.RLock()
        self.preprocess: Any = None
        self.core: Any = None
        self.core_shapes: Any = None
        self.inputs: Any = None
        self.host_layers: list[Any] = []
        self.saved_on: str | None = keras.backend.backend()
        self.names_its_class = False
        self._origin = Origin()
        self.jax_state = JaxState(model)
        self.jax_predictor = JaxPredictor(model, self.jax_state)

    @property
    def origin(self) -> Origin:
        """That of `preprocess`, which is kept while a Sequential model gains or loses a layer."""
        return self._origin if self.preprocess is None else self.preprocess.origin

    def restore(self, config: dict[str, Any]) -> None:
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
            preprocess.origin = self.origin
        else:
            self._origin = self.origin
        self.preprocess = preprocess
        # Last, as other threads take it to mean that all is ready.
        self.core = core


# A plain mixin at run time, as Keras swaps the bases of a functional model's class.
_Base: Any = object


class HasHalves(_Base):
    """The base of the mixins that make up a kprep model."""

    _parts: Parts

    def halves(self, x: Any = None) -> tuple[Preprocess, Any]:
        """Serves `kprep.split` and export, and may change.

        `x` is raw input, for a model that does not know its own yet.
        """
        raise NotImplementedError

    def _host_layers(self) -> list[Any]:
        self.halves()
        return self._parts.host_layers
