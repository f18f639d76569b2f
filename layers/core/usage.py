"""Whether trained weights depend on a layer's ids."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass

import keras


@dataclass
class Usage:
    """A plain object, so that Keras neither tracks nor saves it.

    Attributes:
        is_trained: A model that holds the layer has been trained, or has loaded weights.
    """

    is_in_model: bool = False
    is_trained: bool = False

    @property
    def awaits_training(self) -> bool:
        return self.is_in_model and not self.is_trained

    def note_weights(self) -> None:
        self.is_trained = self.is_trained or self.is_in_model

    def warn_of_new_ids(self, owner: str, change: str, fix: str) -> None:
        if self.is_trained:
            warnings.warn(
                f"{owner} is in a trained model, and adapting it again {change}. The model's "
                f"weights still follow the old ids, so its predictions will be wrong. {fix}",
                stacklevel=2,
            )


class _TrainingSensor(keras.layers.Layer):
    """Keras tells `training` only to layers that go through its own call, which ours skip."""

    def call(self, *, notify: Callable[[], None], training: bool | None = None) -> None:
        if training is True:
            notify()


# Calls `notify` if the Keras model that is running now is training. It has a name and a dtype
# of its own, so that importing kprep leaves Keras's defaults for those unsettled.
if_training = _TrainingSensor(name="kprep_training_sensor", dtype="float32")
