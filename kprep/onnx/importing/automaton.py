"""Finds the longest matches of a parsed pattern, in time proportional to the text's length."""

import functools
import math
import re
from collections.abc import Callable, Iterable, Iterator

import pyarrow as pa
import pyarrow.compute as pc

from kprep.onnx.importing.patterns import Character, Edge, Group, Part

_MOST_STATES = 4096
_REMEMBERED_STEPS = 2**14
_MATCHED = 0
_WORD = re.compile(r"\w", re.ASCII)


class Automaton:
    """Each state takes a character, tests an edge or only branches. A set of them is an int's bits.

    A pass from the text's end finds the states that can still lead to a match at each position.
    Keeping to those, a search from any start stops exactly where its longest match ends.
    """

    def __init__(self, pattern: Part) -> None:
        self._tests: list[Character | Edge | None] = [None]
        self._after: list[list[int]] = [[]]
        self._start = 1 << self._add(pattern, _MATCHED)
        self._before: list[list[int]] = [[] for _ in self._tests]
        for state, following in enumerate(self._after):
            for other in following:
                self._before[other].append(state)
        self._back = functools.lru_cache(_REMEMBERED_STEPS)(self._step_back)
        self._forward = functools.lru_cache(_REMEMBERED_STEPS)(self._step_forward)

    def matches(self, text: str, least: int) -> Iterator[str]:
        """The matches of at least `least` characters."""
        start, end_from = 0, self._search(text)
        while start < len(text):
            end = end_from(start)
            if end - start >= least:
                yield text[start:end]
                start = end
            else:
                start += 1

    def gaps(self, text: str) -> Iterator[str]:
        """What lies between the matches. As in onnxruntime, an empty match takes a character."""
        start, position, end_from = 0, 0, self._search(text)
        while position < len(text):
            end = end_from(position)
            if end >= position:
                yield text[start:position]
                start = position = max(end, position + 1)
            else:
                position += 1
        yield text[start:]

    def _search(self, text: str) -> Callable[[int], int]:
        """Gives the end of the longest match from a start, or the position before that start."""
        around = list(zip(["", *map(_stand_in, text)], [*text, ""], strict=True))
        hopeful = [0] * (len(text) + 2)
        for position in reversed(range(len(around))):
            hopeful[position] = self._back(hopeful[position + 1], *around[position])

        def end_from(position: int) -> int:
            states = self._start
            while states := states & hopeful[position]:
                states = self._forward(states, *around[position])
                position += 1
            return position - 1

        return end_from

    def _step_back(self, states: int, before: str, after: str) -> int:
        earlier = (other for state in _members(states) for other in self._before[state])
        found = {_MATCHED, *(state for state in earlier if self._takes(state, after))}
        pending = list(found)
        while pending:
            for state in self._before[pending.pop()]:
                if state not in found and self._passes(state, before, after):
                    found.add(state)
                    pending.append(state)
        return _as_bits(found)

    def _step_forward(self, states: int, before: str, after: str) -> int:
        pending = _members(states)
        found = set(pending)
        while pending:
            state = pending.pop()
            if self._passes(state, before, after):
                pending += set(self._after[state]) - found
                found.update(self._after[state])
        return _as_bits({self._after[state][0] for state in found if self._takes(state, after)})

    def _takes(self, state: int, character: str) -> bool:
        test = self._tests[state]
        return isinstance(test, Character) and bool(character) and _accepts(test.source, character)

    def _passes(self, state: int, before: str, after: str) -> bool:
        """Whether the state can be left here with no character taken."""
        test = self._tests[state]
        return _is_edge(test.source, before, after) if isinstance(test, Edge) else test is None

    def _add(self, part: Part, then: int) -> int:
        """The state from which `part` leads to `then`."""
        if isinstance(part, Character | Edge):
            return self._new(part, [then])
        if isinstance(part, Group):
            starts = [
                functools.reduce(lambda state, each: self._add(each, state), reversed(row), then)
                for row in part.branches
            ]
            return self._new(None, starts)
        start, least = then, part.least
        if part.most == math.inf:
            again = self._new(None, [then])
            once = self._add(part.part, again)
            self._after[again].append(once)
            start, least = (once, least - 1) if least else (again, 0)
        else:
            for _ in range(int(part.most) - least):
                start = self._new(None, [self._add(part.part, start), then])
        for _ in range(least):
            start = self._add(part.part, start)
        return start

    def _new(self, test: Character | Edge | None, after: list[int]) -> int:
        if len(self._tests) == _MOST_STATES:
            raise ValueError(
                f"Its pattern has over {_MOST_STATES:,} parts, counting each repeat. Shorten it."
            )
        self._tests.append(test)
        self._after.append(after)
        return len(self._tests) - 1


def _members(states: int) -> list[int]:
    return [state for state, bit in enumerate(reversed(f"{states:b}")) if bit == "1"]


def _as_bits(states: Iterable[int]) -> int:
    return sum(1 << state for state in states)


@functools.lru_cache(maxsize=2**16)
def _accepts(source: str, character: str) -> bool:
    return bool(pc.match_substring_regex(pa.scalar(character), rf"\A{source}\z").as_py())


def _stand_in(character: str) -> str:
    """One character for all that edges treat alike, so that steps repeat more often."""
    return "a" if _WORD.match(character) else "\n" if character == "\n" else " "


def _is_edge(source: str, before: str, after: str) -> bool:
    if source in (r"\b", r"\B"):
        return (bool(_WORD.match(before)) != bool(_WORD.match(after))) == (source == r"\b")
    neighbour = before if source in ("^", r"\A") else after
    return not neighbour or (neighbour == "\n" and source in "^$")
