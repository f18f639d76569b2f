"""The versioned format of what layers store, in their config and in a weights file."""

import contextlib
import json
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kprep.columns.column import splits_of

FORMAT_VERSION = 1
VERSION_KEY = "kprep_format"
_CHECKSUM_KEY = "kprep_checksum"
# The dtype and rank of each array that a layer stores. None is any rank.
_FORMS: dict[str, tuple[str, int | None]] = {
    "bytes": ("uint8", 1),
    "lengths": ("int64", 1),
    "integers": ("int64", 1),
    "idf_weights": ("float32", 1),
    "first_token": ("int64", 0),
    "boundaries": ("float64", 1),
    "rests": ("int64", 1),
    "statistics": ("float64", None),
    "shape": ("int64", 1),
    "count": ("int64", 0),
    "profiles": ("uint8", 1),
}
# What a layer may store: nothing, or one of these sets.
_LAYOUTS = (
    {"bytes", "lengths", "first_token"},
    {"bytes", "lengths", "first_token", "idf_weights"},
    {"integers", "first_token"},
    {"integers", "first_token", "idf_weights"},
    {"boundaries", "rests"},
    {"statistics", "shape", "count"},
    {"profiles"},
)


def check_version(version: Any, owner: str) -> None:
    if not isinstance(version, int) or isinstance(version, bool) or version < 1:
        raise damaged(owner, f"its format version is {version!r}")
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{owner} was saved in kprep's format {version}, and this release reads up to "
            f"format {FORMAT_VERSION}. Upgrade kprep."
        )


def damaged(owner: str, reason: str) -> ValueError:
    return ValueError(f"The saved state of {owner} is damaged: {reason}. Restore or save it again.")


@contextlib.contextmanager
def reading(owner: str) -> Iterator[None]:
    """Names `owner` in whatever error its stored state causes, however deep that is raised."""
    try:
        yield
    except (ValueError, TypeError) as error:
        if owner in str(error):
            raise
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"{owner} cannot be restored from its saved state: {error}") from error
    except (ImportError, MemoryError):
        # The machine's lack, not the file's.
        raise
    except Exception as error:
        raise damaged(owner, f"reading it raised {error!r}") from error


def check_config(given: Mapping[str, Any], restored: Mapping[str, Any], owner: str) -> None:
    """Refuses a config that the constructor accepted only by a default, or by truthiness.

    Args:
        restored: The config of the layer that was made from `given`.
    """
    for key, value in restored.items():
        if key in ("name", "trainable", "dtype"):
            continue
        if key not in given:
            raise damaged(owner, f"it has no {key!r}")
        if isinstance(value, bool) and given[key] not in (True, False):
            raise damaged(owner, f"its {key!r} is {given[key]!r}, not true or false")


def write_arrays(store: Any, arrays: dict[str, np.ndarray]) -> None:
    for name, array in arrays.items():
        store[name] = array
    store[VERSION_KEY] = np.int64(FORMAT_VERSION)
    store[_CHECKSUM_KEY] = np.int64(_checksum(arrays))


def read_arrays(store: Any, owner: str) -> dict[str, np.ndarray] | None:
    """The arrays that `write_arrays` stored, or None if the store is not kprep's."""
    with reading(owner):
        names = set(store.keys())
        # Keras's own lookups store idf_weights too.
        if not names & {VERSION_KEY, _CHECKSUM_KEY, *_FORMS} - {"idf_weights"}:
            return None
        arrays = {name: np.array(store[name]) for name in names}
        version, checksum = (arrays.pop(k, np.array(None)) for k in (VERSION_KEY, _CHECKSUM_KEY))
        check_version(version.tolist(), owner)
        if checksum.tolist() != _checksum(arrays):
            raise damaged(owner, "its checksum does not match")
        return _checked(arrays, owner)


def arrays_from_lists(lists: Any, owner: str) -> dict[str, np.ndarray]:
    """The arrays that a config holds as lists."""
    if not isinstance(lists, Mapping):
        raise damaged(owner, f"what it learned is {lists!r}")
    return _checked({name: np.array(values) for name, values in lists.items()}, owner)


def _checked(arrays: dict[str, np.ndarray], owner: str) -> dict[str, np.ndarray]:
    """A checksum shows only that the arrays are as written, not that they make sense."""
    if arrays and set(arrays) not in _LAYOUTS:
        raise damaged(owner, f"it holds {sorted(arrays)}")
    for name, array in arrays.items():
        dtype, rank = _FORMS[name]
        # JSON keeps neither an empty list's type, nor that a whole number was a float.
        is_typed = not array.size or (array.dtype != bool and np.can_cast(array.dtype, dtype))
        if not is_typed or rank not in (None, array.ndim):
            raise damaged(owner, f"its {name} are {array.dtype} of shape {array.shape}")
    typed = {name: array.astype(_FORMS[name][0], copy=False) for name, array in arrays.items()}
    fault = next(_faults(typed), None)
    if fault:
        raise damaged(owner, fault)
    return typed


def _faults(arrays: dict[str, np.ndarray]) -> Iterator[str]:
    if "lengths" in arrays:
        splits = splits_of(arrays["lengths"])
        if (splits[1:] < splits[:-1]).any() or splits[-1] != arrays["bytes"].size:
            yield "its tokens' lengths do not add up to their bytes"
            return
    if "first_token" in arrays:
        tokens = _tokens(arrays)
        if len(pc.unique(tokens)) < len(tokens):
            yield "it holds a token twice"
        weights, ids = arrays.get("idf_weights"), int(arrays["first_token"]) + len(tokens)
        if weights is not None and (len(weights) != ids or not np.isfinite(weights).all()):
            yield f"it lacks a finite idf weight for each of its {ids} ids"
    if "rests" in arrays:
        edges, rests = arrays["boundaries"], arrays["rests"]
        if len(edges) != len(rests) or not all(
            np.isfinite(edge) and float(int(edge) + rest) == edge
            for edge, rest in zip(edges[rests != 0], rests[rests != 0].tolist(), strict=True)
        ):
            yield "its boundaries and their rests do not agree"
    if "statistics" in arrays:
        statistics, shape = arrays["statistics"], arrays["shape"]
        if statistics.shape != (2, *shape[shape != 0].tolist()):
            yield f"its statistics have shape {statistics.shape} for input of {shape.tolist()}"
        elif not np.isfinite(statistics).all() or statistics[1].min() < 0 or arrays["count"] < 0:
            yield "a statistic is not finite, or a variance or its count is below 0"


def _tokens(arrays: dict[str, np.ndarray]) -> pa.Array:
    if "integers" in arrays:
        return pa.array(arrays["integers"])
    buffers = [None, pa.py_buffer(splits_of(arrays["lengths"])), pa.py_buffer(arrays["bytes"])]
    return pa.Array.from_buffers(pa.large_binary(), len(arrays["lengths"]), buffers)


def _checksum(arrays: dict[str, np.ndarray]) -> int:
    checksum = 0
    for name, array in sorted(arrays.items()):
        checksum = zlib.crc32(f"{name} {array.dtype.str} {array.shape}".encode(), checksum)
        checksum = zlib.crc32(array.tobytes(), checksum)
    return checksum


def json_text(value: Any) -> str:
    """Plain data as one string, which Keras neither walks nor reads meaning into."""
    return json.dumps(value)


def from_json_text(text: str, owner: str) -> Any:
    try:
        return json.loads(text)
    except (TypeError, ValueError, RecursionError):
        raise damaged(owner, "its summary cannot be read") from None
