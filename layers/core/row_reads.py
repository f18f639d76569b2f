"""The one way in which layers read a trainable table, so that a model can train it by rows."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator

import keras

from kprep.layers.core.tensors import BACKEND
from kprep.shims import Tensor

# Gives a table's rows at the ids, or None to leave the read to Keras.
Reader = Callable[[keras.Variable, Tensor], Tensor | None]
_reader: contextvars.ContextVar[Reader | None] = contextvars.ContextVar("reader", default=None)


@contextlib.contextmanager
def reading_with(reader: Reader) -> Iterator[None]:
    """Sends this thread's reads to `reader`."""
    token = _reader.set(reader)
    try:
        yield
    finally:
        _reader.reset(token)


def current_reader() -> Reader | None:
    # torch.compile cannot follow a context variable.
    return None if BACKEND.is_compiling() else _reader.get()


def take_rows(table: keras.Variable, ids: Tensor) -> Tensor:
    """The rows at `ids`, a dense tensor of any shape with no negative id."""
    reader = current_reader()
    rows = None if reader is None else reader(table, ids)
    return keras.ops.take(table, ids, axis=0) if rows is None else rows
