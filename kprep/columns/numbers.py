"""NumPy arrays made and cast without surprises."""

import contextlib
import ctypes
import math
import warnings
from collections.abc import Callable, Sequence
from decimal import Decimal

import numpy as np
from numpy.typing import DTypeLike

# TensorFlow and XLA share only buffers that start on such a boundary.
ALIGNMENT = 64


def empty_aligned(shape: tuple[int, ...], dtype: np.dtype, is_zeroed: bool = False) -> np.ndarray:
    """A new array that every framework can take without a copy."""
    allocate = np.zeros if is_zeroed else np.empty
    memory = allocate(math.prod(shape) * dtype.itemsize + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, -address_of(memory) % ALIGNMENT)


def address_of(array: np.ndarray) -> int:
    """Where a writable, contiguous array starts. Quicker than `array.ctypes`."""
    return ctypes.addressof(ctypes.c_char.from_buffer(array))  # type: ignore[arg-type]


def splits_of(lengths: Sequence[int] | np.ndarray) -> np.ndarray:
    """Row splits for rows of the given lengths."""
    splits = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=splits[1:])
    return splits


def is_float(dtype: np.dtype) -> bool:
    # bfloat16 and the float8 types are not of NumPy's kind "f".
    return dtype.kind == "f" or (dtype.kind == "V" and "float" in dtype.name)


def check_numbers(dtype: np.dtype | None, owner: str) -> None:
    """Refuses all but real numbers. None stands for strings."""
    if dtype is None or not (dtype.kind in "biu" or is_float(dtype)):
        got = "strings" if dtype is None else f"{dtype} values"
        raise TypeError(f"{owner} got {got}, but takes numbers. Convert them first.")


def cast_exact(values: np.ndarray, dtype: DTypeLike, owner: str) -> np.ndarray:
    """Casts `values`. A float dtype may round them; any other change is refused."""
    dtype = np.dtype(dtype)
    if values.dtype == dtype:
        return values
    if values.dtype.kind in "OMm" or dtype.kind in "OSU":
        held = "strings" if values.dtype.kind == "O" else f"{values.dtype} values"
        raise TypeError(f"{owner} got {held}, which cannot become {dtype}. Convert them first.")
    if np.can_cast(values.dtype, dtype):
        return values.astype(dtype)
    if values.dtype.kind == "c" and dtype.kind != "c":
        raise TypeError(f"{owner} got complex values, which {dtype} cannot hold.")
    with np.errstate(invalid="ignore", over="ignore"):
        cast = values.astype(dtype)
        if is_float(dtype) or dtype.kind == "c":
            changed = np.isfinite(values) & ~np.isfinite(cast)
        else:
            changed = cast != values
            if is_float(values.dtype) and dtype.kind != "b":
                # The largest integer rounds up to this float, so the two compare as equal.
                changed |= values.astype(np.float64) >= float(np.iinfo(dtype.name).max + 1)
    if changed.any():
        raise ValueError(
            f"{owner} got {values[changed].flat[0]}, which {dtype} cannot hold. "
            "Use a dtype that can."
        )
    return cast


def exact_floats(values: np.ndarray, owner: str) -> np.ndarray:
    """`values` as float64, to stand beside floats. Refuses integers that would round."""
    floats = values.astype(np.float64)
    if values.dtype.kind in "iu" and values.dtype.itemsize == 8:
        for value in values[np.abs(floats) >= 2**53].tolist():
            if float(value) != value:
                raise ValueError(
                    f"{owner} got floats beside the integer {value}, which float64 would round. "
                    "Pass only integers or only floats."
                )
    return floats


def exact_decimals(
    floats: np.ndarray, originals: Callable[[], Sequence[Decimal]], owner: str
) -> np.ndarray:
    """Decimals as `floats`, or as integers if all are whole and float64 could round some.

    `originals` gives the decimals themselves, and is called only for such wide values.
    """
    if not 2**53 <= np.abs(floats).max(initial=0) < math.inf or (floats % 1).any():
        return floats
    decimals = originals()
    whole = list(map(int, decimals))
    if whole != list(decimals):
        return floats
    for dtype in (np.int64, np.uint64):
        with contextlib.suppress(OverflowError):
            return np.array(whole, dtype)
    if len(np.unique(floats)) < len(set(whole)):
        warnings.warn(
            f"{owner} got whole decimals that 64 bits cannot hold, and some are equal as floats. "
            "If they are ids, pass them as strings.",
            stacklevel=2,
        )
    return floats
