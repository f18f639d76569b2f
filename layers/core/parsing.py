"""The base of the layers that parse text, and the state that finds their format."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
import tensorflow as tf

from kprep.columns import Array, Column
from kprep.columns.strings import as_text
from kprep.kernel.arguments import check_choice
from kprep.kernel.characters import Characters
from kprep.layers.core import stored
from kprep.layers.core.adaptable import Adaptable
from kprep.layers.core.base import Config
from kprep.layers.core.strings import StringLayer
from kprep.stats import TokenCounts
from kprep.stats.state import State
from kprep.stats.text import as_texts

# These rule out most formats, which are then spared the other strings.
_FIRST_STRINGS = 64


@dataclass(frozen=True)
class Grammar:
    """How one kind of value is written.

    Attributes:
        noun: What a value is called.
        argument: The layer's argument that gives the format.
        formats: Those that `adapt` chooses among.
        parse: Gives the value of each trimmed string, and whether it is written in a format.
        gap: What stands for a missing value.
    """

    noun: str
    argument: str
    formats: tuple[str, ...]
    parse: Callable[[Characters, str], tuple[Array, Array]]
    gap: np.generic


class FormatSurvey(State):
    """The formats that read every string that any format does. Blank strings are missing.

    Attributes:
        disputed: A string that two formats read as different values, if there was one.
    """

    def __init__(self, grammar: Grammar, skips_invalid: bool, owner: str) -> None:
        super().__init__(owner)
        self._grammar, self._skips_invalid = grammar, skips_invalid
        self.formats = list(grammar.formats)
        self.disputed: str | None = None

    def _settings(self) -> object:
        return self._grammar.formats, self._skips_invalid

    def _update(self, column: Column) -> None:
        counts = TokenCounts("string", owner=self.owner).update(as_texts(column))
        tally = counts.tally()
        strings = tally.tokens.to_numpy(zero_copy_only=False)
        parts = [part for part in np.split(strings, [_FIRST_STRINGS]) if len(part)]
        is_read = np.concatenate([np.zeros(0, bool), *map(self._narrow_by, parts)])
        self.seen += counts.seen
        self.missing += counts.seen - int(tally.counts[is_read, 0].sum())

    def _narrow_by(self, strings: np.ndarray) -> np.ndarray:
        """Drops the formats that fail on a string, and marks the strings that hold a value."""
        grammar, text = self._grammar, Characters.of(strings).trimmed()
        results = {layout: grammar.parse(text, layout) for layout in self.formats}
        is_read = np.any([marks for _, marks in results.values()], axis=0)
        self._check_unread(strings[~is_read & (text.lengths > 0)])
        self._keep([layout for layout, (_, marks) in results.items() if marks[is_read].all()])
        values = np.array([results[layout][0] for layout in self.formats])
        for string in strings[is_read & (values != values[0]).any(axis=0)][:1]:
            self.disputed = as_text(string)
        return is_read

    def _check_unread(self, strings: np.ndarray) -> None:
        if not len(strings):
            return
        grammar, text = self._grammar, Characters.of(strings).trimmed()
        if any(grammar.parse(text, layout)[1].any() for layout in grammar.formats):
            raise self._mixed()
        if not self._skips_invalid:
            raise ValueError(
                f"{self.owner} got {as_text(strings[0])[:100]!r}, which is not a {grammar.noun} in "
                f'a format that it tries. Pass its {grammar.argument}, or invalid="missing" to '
                "take such text for a missing value."
            )

    def _keep(self, formats: Sequence[str]) -> None:
        if not set(formats) & set(self.formats):
            raise self._mixed()
        self.formats = [layout for layout in self.formats if layout in formats]

    def _mixed(self) -> ValueError:
        return ValueError(
            f"{self.owner} got {self._grammar.noun}s in several formats, and no one reads them "
            f'all. Write them in one, or pass its {self._grammar.argument} and invalid="missing".'
        )

    def _merge(self, other: Self) -> None:
        self._keep(other.formats)
        self.disputed = self.disputed or other.disputed


class ParsingLayer(Adaptable, StringLayer):
    """Parses text in a format that is given, or that `adapt` settles. Blank text is missing."""

    grammar: ClassVar[Grammar]
    stored_forms: ClassVar[stored.Forms] = {"format": ("uint8", 1)}

    def __init__(self, layout: str | None, invalid: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        check_choice(self.owner, "invalid", invalid, ("error", "missing"))
        self.invalid = invalid
        self._given = self.layout_in_use = layout
        self._is_in_a_graph = False

    def object_to_choice(self, survey: FormatSurvey) -> None:
        """Raises or warns where several formats read all the data. The first is then taken."""
        raise NotImplementedError

    def with_format(self, layout: str) -> Self:
        """A layer like this, that is given its format."""
        return type(self)(layout, invalid=self.invalid, dtype=self.dtype, name=self.name)

    def rule_on_strings(self, strings: Array, owner: str) -> Column:
        grammar, layout = self.grammar, self.layout_in_use
        if layout is None:
            raise ValueError(
                f"{self.owner} has no format yet. Call adapt, or pass {grammar.argument}."
            )
        if tf.is_symbolic_tensor(strings) and not self._is_in_a_graph:
            self._is_in_a_graph = True
        text = Characters.of(strings).trimmed()
        ops, (values, is_read) = text.ops, grammar.parse(text, layout)
        values = ops.where(is_read, values, grammar.gap)
        if self.invalid == "error":
            message = (
                f"{owner} reads {grammar.noun}s with {grammar.argument}={layout!r}, but got {{}}. "
                'Mend it, or pass invalid="missing" to take such text for a missing value.'
            )
            values = ops.raise_if(~is_read & (text.lengths > 0), strings, message, then=values)
        return Column(values, owner, ops.if_any(~is_read))

    def why_fixed(self) -> str | None:
        return None if self._given is None else f"its {self.grammar.argument}"

    def new_state(self) -> FormatSurvey:
        return FormatSurvey(self.grammar, self.invalid == "missing", self.owner)

    def prepare(self, state: FormatSurvey) -> Callable[[], None]:
        if len(state.formats) > 1:
            self.object_to_choice(state)
        layout = state.formats[0]
        self._check_change(layout)
        return lambda: self.restore({"format": np.frombuffer(layout.encode(), np.uint8)})

    def restore(self, arrays: dict[str, np.ndarray]) -> None:
        layout = arrays["format"].tobytes().decode(errors="replace")
        if layout not in self.grammar.formats:
            raise stored.damaged(self.owner, f"its format is {layout!r}")
        self._check_change(layout)
        self.layout_in_use = layout
        super().restore(arrays)

    def _check_change(self, layout: str) -> None:
        if self._is_in_a_graph and layout != self.layout_in_use:
            raise ValueError(
                f"{self.owner} is in a traced function with {self.grammar.argument}="
                f"{self.layout_in_use!r}, which cannot become {layout!r}. Make a new layer."
            )

    def get_config(self) -> Config:
        return {**super().get_config(), self.grammar.argument: self._given, "invalid": self.invalid}
