"""`CountEncoding`."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from kprep.columns import Array, Column
from kprep.columns.packed import byte_order
from kprep.kernel.arguments import check_choice
from kprep.kernel.ops import ops_for
from kprep.kernel.tables import StringTable
from kprep.layers.core import stored
from kprep.layers.core.adaptable import Adaptable
from kprep.layers.core.base import Example, register
from kprep.layers.core.numbers import NumberLayer
from kprep.layers.vocabulary import stored_tokens
from kprep.plan import Reads
from kprep.stats import TokenCounts
from kprep.stats.state import State
from kprep.stats.value_counts import ValueCounts


@register
class CountEncoding(Adaptable, NumberLayer):
    """Gives how common each string or number was in the data that `adapt` saw.

    An unseen value gives 0, and being missing is a value like any other. float32 input meets the
    learned numbers rounded to float32.

    Args:
        measure: For a value that was seen n times among N, "count" gives n, "share" gives
            `n / N`, and "log" gives `log(1 + n) / log(1 + N)`, which suits a network.

    >>> layer = kprep.CountEncoding()
    >>> layer.adapt(["a", "b", "a", None])
    >>> keras.ops.convert_to_numpy(layer(["a", "z", None])).tolist()
    [2.0, 0.0, 1.0]
    """

    encoding_name = "count"
    reads = Reads()
    # The counts are those of the strings, or of the integers and then the fractions.
    stored_forms: ClassVar[stored.Forms] = {
        **stored_tokens.FORMS,
        "fractions": ("float64", 1),
        "counts": ("int64", 1),
        "missing": ("int64", 0),
    }

    def __init__(self, measure: str = "count", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        check_choice(self.owner, "measure", measure, ("count", "share", "log"))
        self.measure = measure
        self._strings = StringTable("utf-8", self.traced_state)

    def rule_on_columns(self, *columns: Column) -> Column:
        if not self.learned_arrays():
            raise ValueError(f"{self.owner} has no counts yet. Call adapt first.")
        (column,) = columns
        result = (self._of_strings if column.is_strings else self._of_numbers)(column.values)
        if column.missing is not None:
            missing = self.traced_state.array_for(
                result, "missing", lambda: self._measured(self.learned_arrays()["missing"][None])
            )
            result = ops_for(result).where(column.missing, missing[0], result)
        return column.with_values(result)

    def _of_strings(self, values: Array) -> Array:
        found = ops_for(values).find(self._strings, values)
        by_token = self.traced_state.array_for(
            found, "strings", lambda: self._measured(np.r_[0, self.learned_arrays()["counts"]])
        )
        return ops_for(found).gather(by_token, found + 1)

    def _of_numbers(self, values: Array) -> Array:
        ops, array_for = ops_for(values), self.traced_state.array_for
        dtype = ops.dtype(values)
        form = "int64" if dtype.kind in "biu" else "float64" if dtype.itemsize == 8 else "float32"
        values = ops.cast(values, form)
        keys = array_for(values, f"{form} keys", lambda: self._sorted(form)[0])
        by_key = array_for(values, f"{form} results", lambda: self._sorted(form)[1])
        nearest = ops.search(keys[1:], values)
        is_found = ops.gather(keys, nearest) == values
        return ops.where(is_found, ops.gather(by_key, nearest), np.float64(0))

    def _sorted(self, form: str) -> tuple[np.ndarray, np.ndarray]:
        """The numbers in that dtype and their results, after an entry for those below them all."""
        arrays = self.learned_arrays()
        parts = ["integers"] if form == "int64" else ["integers", "fractions"]
        with np.errstate(over="ignore"):
            numbers = np.concatenate([np.asarray(arrays.get(part, ()), form) for part in parts])
        keys, places = np.unique(numbers, return_inverse=True)
        counts = np.bincount(places, arrays["counts"][: len(numbers)], len(keys))
        return np.insert(keys, 0, 0), self._measured(np.r_[0, counts])

    def _measured(self, counts: np.ndarray) -> np.ndarray:
        arrays = self.learned_arrays()
        total = arrays["counts"].sum() + arrays["missing"]
        if self.measure == "log":
            return np.log1p(counts) / np.log1p(total)
        return counts / (total if self.measure == "share" else 1)

    def new_state(self) -> State:
        return ValueCounts(self.owner)

    def report_state(self) -> State:
        return self.new_state()

    def learn(self, state: TokenCounts) -> Mapping[str, np.ndarray]:
        tally = state.tally()
        # Sorted, so that what is stored does not depend on the order of the rows.
        if state.kind == "string":
            order = byte_order(tally.tokens)
            tokens = stored_tokens.to_arrays(tally.tokens.take(order))
        else:
            numbers = tally.tokens.to_numpy()
            is_ours = isinstance(state, ValueCounts)
            is_fraction = state.is_fraction() if is_ours else np.zeros(len(numbers), bool)  # type: ignore[attr-defined]
            order = np.lexsort([numbers, is_fraction])
            integers, bits = np.split(numbers[order], [np.count_nonzero(~is_fraction)])
            tokens = {"integers": integers, "fractions": bits.view(np.float64)}
        return {**tokens, "counts": tally.counts[order, 0], "missing": np.array(state.missing)}

    def restore(self, arrays: dict[str, np.ndarray]) -> None:
        kind, counts = "integer" if "integers" in arrays else "string", arrays["counts"]
        tokens = stored_tokens.from_arrays(arrays, kind, self.owner)
        fractions = arrays["fractions"] if kind == "integer" else np.zeros(0)
        is_matched = len(counts) == len(tokens) + len(fractions) > 0
        if not is_matched or counts.min() < 1 or arrays["missing"] < 0 or np.isnan(fractions).any():
            raise stored.damaged(self.owner, "it lacks a count for each value")
        if kind == "string":
            self.reads = Reads("strings")
        else:
            self.reads = Reads("numbers", "float64" if len(fractions) else "int64")
        super().restore(arrays)
        self._strings.assign(tokens if kind == "string" else pa.array([], pa.large_binary()))

    def probe_values(self) -> tuple[Sequence[object], Sequence[object]]:
        arrays = self.learned_arrays()
        if "integers" not in arrays:
            return self._strings.to_list(), ()
        numbers = [*arrays["integers"].tolist(), *arrays["fractions"].tolist()]
        return numbers, numbers

    def needs_64_bits(self) -> bool:
        integers = self.learned_arrays().get("integers", np.zeros(0))
        if "int64" in self.narrowing.wide.values():
            return bool(((integers >= 2**31) | (integers < -(2**31))).any())
        return len(self._sorted("float32")[0]) < len(self._sorted("float64")[0])

    @classmethod
    def examples(cls) -> Sequence[Example]:
        return [
            Example(cls(), ["a", "b", None, "a"]),
            Example(cls("log"), [7, 7, -1, None, 7]),
            Example(cls("share"), [0.25, 2.0, 0.25, None]),
        ]
