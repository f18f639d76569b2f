"""Missing values at the encoders that skl2onnx writes.

ONNX has no missing string, so skl2onnx names that category "nan" or "None". A missing string
stays "" for every other operator.
"""

import numpy as np
from numpy.typing import ArrayLike

from kprep.columns import Array
from kprep.columns.strings import object_array
from kprep.kernel.ops import ops_for
from kprep.onnx.importing.arrays import beside, dtype_of, is_traced
from kprep.onnx.importing.nodes import Node, Run


class _Marker(bytes):
    """An empty string that can be told from others while operators only move it."""


MISSING = _Marker()
# A tf tensor holds "" for a missing string too.
EMPTY_OR_MISSING = _Marker()


def marked(strings: np.ndarray, places: np.ndarray, marker: bytes) -> np.ndarray:
    return np.where(places, object_array([marker]).reshape(()), strings)


def missing_to_category(node: Node, keys: np.ndarray, values: ArrayLike = ()) -> Run:
    """Gives a function that turns missing values into the key that scikit-learn had for them.

    It raises for a missing value if the graph has lost what scikit-learn would give.
    """
    names = _missing_keys(keys) if node.is_from_sklearn else []
    if not names:
        return lambda x: x
    has_empty, problem = b"" in keys.tolist(), None
    if len(names) > 1:
        problem = "its categories tell None from NaN. Fit the encoder with only one of them."
    elif names != [b"None"] and np.array_equal(values, np.arange(len(keys))):
        problem = (
            "skl2onnx left out what scikit-learn gives for it. Fit the OrdinalEncoder with "
            "encoded_missing_value=-1, on strings or float64."
        )

    def run(x: Array) -> Array:
        ops = ops_for(x)
        if dtype_of(x) != keys.dtype or (is_traced(x) and has_empty):
            return x
        is_missing = _missing_strings(x, has_empty) if keys.dtype.kind == "O" else ops.isnan(x)
        if problem is not None:
            return ops.raise_if(is_missing, x, f"It got the missing value {{}}, but {problem}", x)
        return ops.where(is_missing, beside(x, names[0], keys.dtype), x)

    return run


def _missing_keys(keys: np.ndarray) -> list[bytes | float]:
    """scikit-learn puts None and then NaN after the other categories."""
    last = keys[-2:].tolist()
    # Where "None" is in its sorted place, it may be a word of the data's own.
    if last == [b"None", b"nan"] and max(keys[:-1]) > b"None":
        return last
    return [key for key in last[-1:] if key in (b"nan", b"None", b"<NA>") or key != key]


def _missing_strings(x: Array, has_empty: bool) -> Array:
    if is_traced(x):
        return x == b""
    found = np.array(x == b"")
    found[found] = [s is MISSING or (s is EMPTY_OR_MISSING and not has_empty) for s in x[found]]
    return found
