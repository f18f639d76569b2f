"""The versioned format of what layers store, in their config and in a weights file."""

import json
import zlib
from typing import Any

import numpy as np

FORMAT_VERSION = 1
VERSION_KEY = "kprep_format"
_CHECKSUM_KEY = "kprep_checksum"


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


def write_arrays(store: Any, arrays: dict[str, np.ndarray]) -> None:
    for name, array in arrays.items():
        store[name] = array
    store[VERSION_KEY] = np.int64(FORMAT_VERSION)
    store[_CHECKSUM_KEY] = np.int64(_checksum(arrays))


def read_arrays(store: Any, owner: str) -> dict[str, np.ndarray] | None:
    """The arrays that `write_arrays` stored, or None if the store is not kprep's."""
    names = set(store.keys())
    if not names & {VERSION_KEY, _CHECKSUM_KEY}:
        return None
    arrays = {name: np.array(store[name]) for name in names}
    version, checksum = (arrays.pop(key, np.array(None)) for key in (VERSION_KEY, _CHECKSUM_KEY))
    check_version(version.tolist(), owner)
    if checksum.tolist() != _checksum(arrays):
        raise damaged(owner, "its checksum does not match")
    return arrays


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
    except (TypeError, ValueError):
        raise damaged(owner, "its summary cannot be read") from None
