"""Decides when compiling is worth its cost."""

from collections.abc import Hashable

_MOST_KEYS = 1024


class Payback:
    """Adds up the work done the slow way, by key, until compiling would have cost no more.

    So a single call never waits for a compiler, and a long run loses little. Threads may lose a
    count between them, which only delays the switch.
    """

    def __init__(self, price: int) -> None:
        self.price = price
        self._spent: dict[Hashable, int] = {}

    def is_due(self, key: Hashable, work: int = 1) -> bool:
        spent = self._spent.get(key, 0)
        if spent >= self.price:
            return True
        if not spent and len(self._spent) >= _MOST_KEYS:
            self._spent.clear()
        self._spent[key] = spent + work
        return False
