"""Strings as bytes, as text and as Arrow arrays, with no loss in any direction.

A token is its bytes, as in TensorFlow. As text, bytes that are not UTF-8 become lone surrogates.
"""

import reprlib
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

_LONGEST_SHOWN = 80
_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = _LONGEST_SHOWN


def as_bytes(string: str | bytes) -> bytes:
    if isinstance(string, bytes):
        return string
    try:
        return string.encode("utf-8", "surrogateescape")
    except UnicodeEncodeError:
        # Half of a surrogate pair, as JSON that was cut short can hold.
        return string.encode("utf-8", "surrogatepass")


def as_text(string: str | bytes) -> str:
    return string.decode("utf-8", "surrogateescape") if isinstance(string, bytes) else string


def binary_array(strings: Sequence[str | bytes] | np.ndarray) -> pa.Array:
    try:
        return pa.array(strings, pa.large_binary())
    except UnicodeEncodeError:
        return pa.array(list(map(as_bytes, strings)), pa.large_binary())


def text_list(strings: pa.Array) -> list[str]:
    try:
        return strings.cast(pa.large_string()).to_numpy(zero_copy_only=False).tolist()
    except pa.ArrowInvalid:
        return list(map(as_text, strings.to_pylist()))


def object_array(items: Sequence[object]) -> np.ndarray:
    """A flat array. NumPy's own string dtypes drop trailing NULs and pad to the longest."""
    return np.fromiter(items, object, len(items))


def shortened(value: object) -> str:
    """A value as Python writes it, cut to a length that a message can hold."""
    shown = _SHORT.repr(value.tolist() if isinstance(value, np.ndarray | np.generic) else value)
    return shown if len(shown) <= _LONGEST_SHOWN else shown[: _LONGEST_SHOWN - 3] + "..."
