"""Spares `fit` the wait for the end of tf.data's iterators.

To be destroyed, one waits for its tuning thread to wake, which can take longer than a fused epoch.
"""

import contextlib
import threading
from collections.abc import Iterator

import tensorflow as tf


class SpentIterators:
    """Outlasts Keras's hold on each epoch's iterator, and then drops it in another thread."""

    def __init__(self) -> None:
        self._held: list[object] = []
        self._is_on = False

    @contextlib.contextmanager
    def dropped_aside(self, is_on: bool) -> Iterator[None]:
        """Wraps `fit`. Only for arrays: a user's source must not be read once `fit` returns."""
        self._is_on = is_on
        try:
            yield
        finally:
            self._is_on = False
            self._drop()

    def note(self, iterator: object) -> None:
        """To be called with the one that each step reads."""
        is_watched = self._is_on and isinstance(iterator, tf.data.Iterator)
        if is_watched and not (self._held and self._held[0] is iterator):
            self._drop()
            self._held = [iterator]

    def _drop(self) -> None:
        held, self._held = self._held, []
        if held:
            threading.Thread(target=held.clear, name="kprep-drop-iterator").start()
