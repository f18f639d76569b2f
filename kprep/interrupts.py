"""Makes Ctrl-C, and a timer or a request to stop that raises, wait for a step that must finish."""

import contextlib
import functools
import signal
import threading
from collections.abc import Callable, Iterator

_SIGNALS = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGALRM") if hasattr(signal, name)
]


class Interrupts:
    """Inside `watched`, `held` puts a signal off until it ends. A second signal does not wait.

    They are apart as setting handlers is slow, and `held` may wrap every step of a loop.
    """

    def __init__(self) -> None:
        self._is_held = False
        self._waiting: Callable[[], object] | None = None

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        # Python runs handlers on the main thread alone.
        numbers = _SIGNALS if threading.current_thread() is threading.main_thread() else []
        theirs = {n: handler for n in numbers if callable(handler := signal.getsignal(n))}
        ours = {n: functools.partial(self._receive, handler) for n, handler in theirs.items()}
        try:
            for number, handler in ours.items():
                signal.signal(number, handler)
            yield
        finally:
            self._is_held = False
            for number, handler in theirs.items():
                if signal.getsignal(number) is ours[number]:
                    signal.signal(number, handler)

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        try:
            self._is_held = True
            yield
        finally:
            self._is_held = False
            waiting, self._waiting = self._waiting, None
            if waiting is not None:
                waiting()

    def _receive(self, handler: Callable[..., object], *arguments: object) -> None:
        if self._is_held and self._waiting is None:
            self._waiting = functools.partial(handler, *arguments)
        else:
            self._waiting = None
            handler(*arguments)
