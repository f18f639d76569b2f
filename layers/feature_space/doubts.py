"""Columns that `from_data` can only take for categories, though they look like something else."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kprep.columns.strings import as_text
from kprep.layers.feature_space.column_names import is_id_name
from kprep.stats import TokenCounts

# In a smaller table, real categories may each occur once.
_FEWEST_TELLING_ROWS = 100
# So few dates or whole numbers do well as categories.
_FEW_VALUES = 12
_NUMBER = r"^\s*[-+]?((\d+|\d{1,3}(,\d{3})+)([.,]\d+)?|\.\d+)([eE][-+]?\d+)?\s*$"
_DATE = r"^\s*(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](\d\d)?\d\d)([T ].*)?$"


def doubt_about(name: str, counted: TokenCounts) -> str | None:
    """Why categories may be wrong for a column of single values, and what to do about it."""
    tally = counted.tally()
    tokens, counts = tally.tokens, tally.counts[:, 0]
    if counted.kind == "string":
        if len(tokens) > _FEW_VALUES and _matches(tokens, _DATE).mean() > 0.9:
            return (
                f"holds dates as text, such as {_first(tokens)!r}, so every later date will be "
                'unknown. Convert it to dates, or give it "datetime" in overrides.'
            )
        if not is_id_name(name) and (doubt := _about_numbers(tokens, counts)):
            return doubt
    if counts.sum() >= _FEWEST_TELLING_ROWS and len(tokens) > 0.9 * counts.sum():
        return (
            "has another value in nearly every row, as row ids do, so it only adds noise. Drop "
            "it, with None for it in overrides."
        )
    return None


def _about_numbers(tokens: pa.Array, counts: np.ndarray) -> str | None:
    is_number = _matches(tokens, _NUMBER)
    numbers, others = tokens.filter(is_number), tokens.filter(~is_number)
    is_mostly = len(numbers) > len(others) and counts[is_number].sum() > 0.6 * counts.sum()
    # A postcode keeps its leading zeros.
    if not is_mostly or _matches(numbers, r"^0\d").any():
        return None
    has_fractions = _matches(numbers, "[.,]").any()
    if not len(others):
        return "holds numbers as text. Convert it to numbers." if has_fractions else None
    if has_fractions or len(numbers) > _FEW_VALUES or counts[~is_number].sum() == 1:
        return (
            f"holds numbers, but also {_first(others)!r}. Mend those cells, or make them missing, "
            'as pd.to_numeric(column, errors="coerce") does.'
        )
    return None


def _matches(tokens: pa.Array, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(tokens, pattern).to_numpy(zero_copy_only=False)


def _first(tokens: pa.Array) -> str:
    return as_text(tokens[0].as_py())[:40]
