"""The versioned format of what layers store, in their config and in a weights file."""

import contextlib
import json
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

FORMAT_VERSION = 2
VERSION_KEY = "kprep_format"
ORIGIN_KEY = "kprep_origin"
PROFILE_KEY = "kprep_profile"
_CHECKSUM_KEY = "kprep_checksum"
# The dtype and rank of each array that a layer may store. None is any rank.
Forms = Mapping[str, tuple[str, int | None]]


class Store(Protocol):
    """A layer's part of a weights file. Keras's classes for it are private."""

    def keys(self) -> Iterable[str]: ...

    def __getitem__(self, name: str) -> ArrayLike: ...

    def __setitem__(self, name: str, array: ArrayLike) -> None: ...


def check_version(version: object, owner: str) -> None:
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


def check_config(given: Mapping[str, object], restored: Mapping[str, object], owner: str) -> None:
    """Refuses a config that the constructor accepted only by a default, or by truthiness.

    Args:
        restored: kprep's own part of the config of the layer that was made from `given`.
    """
    for key, value in restored.items():
        if key not in given:
            raise damaged(owner, f"it has no {key!r}")
        if isinstance(value, bool) and given[key] not in (True, False):
            raise damaged(owner, f"its {key!r} is {given[key]!r}, not true or false")


def write_arrays(store: Store, arrays: dict[str, np.ndarray]) -> None:
    for name, array in arrays.items():
        store[name] = array
    store[VERSION_KEY] = np.int64(FORMAT_VERSION)
    store[_CHECKSUM_KEY] = np.int64(_checksum(arrays))


def read_arrays(store: Store, forms: Forms | None, owner: str) -> dict[str, np.ndarray] | None:
    """The arrays that `write_arrays` stored, or None if the store is not kprep's."""
    with reading(owner):
        names = set(store.keys())
        # Keras's own lookups store idf_weights too.
        if not names & {VERSION_KEY, _CHECKSUM_KEY, *(forms or ())} - {"idf_weights"}:
            return None
        arrays = {name: np.array(store[name]) for name in names}
        version, checksum = (arrays.pop(k, np.array(None)) for k in (VERSION_KEY, _CHECKSUM_KEY))
        check_version(version.tolist(), owner)
        if checksum.tolist() != _checksum(arrays):
            raise damaged(owner, "its checksum does not match")
        texts = dict.fromkeys((ORIGIN_KEY, PROFILE_KEY), ("uint8", 1))
        return _in_forms(arrays, forms and {**forms, **texts}, owner)


def arrays_from_lists(lists: object, forms: Forms | None, owner: str) -> dict[str, np.ndarray]:
    """The arrays that a config holds as lists."""
    if not isinstance(lists, Mapping):
        raise damaged(owner, f"what it learned is {lists!r}")
    return _in_forms({name: np.array(values) for name, values in lists.items()}, forms, owner)


def as_json(arrays: dict[str, np.ndarray]) -> str:
    """Arrays as text for a config, with their dtypes and shapes."""
    by_name = sorted(arrays.items())
    return json_text({n: [x.dtype.name, x.shape, x.ravel().tolist()] for n, x in by_name})


def from_json(text: str, forms: Forms | None, owner: str) -> dict[str, np.ndarray]:
    parts = from_json_text(text, owner).items()
    arrays = {name: np.array(flat, dtype).reshape(shape) for name, (dtype, shape, flat) in parts}
    return _in_forms(arrays, forms, owner)


def of_another_kind(owner: str, names: Iterable[str]) -> ValueError:
    return ValueError(
        f"The saved state of {owner} is damaged, or is that of another kind of layer: it holds "
        f"{sorted(names)}. Load it into a model like the one that saved it."
    )


def _in_forms(
    arrays: dict[str, np.ndarray], forms: Forms | None, owner: str
) -> dict[str, np.ndarray]:
    if forms is None:
        return arrays
    if not arrays.keys() <= forms.keys():
        raise of_another_kind(owner, arrays)
    for name, array in arrays.items():
        dtype, rank = forms[name]
        # JSON keeps neither an empty list's type, nor that a whole number was a float.
        is_typed = not array.size or (array.dtype != bool and np.can_cast(array.dtype, dtype))
        if not is_typed or rank not in (None, array.ndim):
            raise damaged(owner, f"its {name} are {array.dtype} of shape {array.shape}")
    return {name: array.astype(forms[name][0], copy=False) for name, array in arrays.items()}


def _checksum(arrays: dict[str, np.ndarray]) -> int:
    checksum = 0
    for name, array in sorted(arrays.items()):
        checksum = zlib.crc32(f"{name} {array.dtype.str} {array.shape}".encode(), checksum)
        checksum = zlib.crc32(array.tobytes(), checksum)
    return checksum


def json_text(value: object) -> str:
    """Plain data as one string, which Keras neither walks nor reads meaning into."""
    return json.dumps(value)


def from_json_text(text: str, owner: str) -> Any:
    try:
        return json.loads(text)
    except (TypeError, ValueError, RecursionError):
        raise damaged(owner, "a part of it is not JSON") from None
