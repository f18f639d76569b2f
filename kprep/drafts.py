"""How kprep writes every file: as a draft beside its target, renamed once it is complete."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kprep.interrupts import Interrupts


@contextlib.contextmanager
def draft_of(target: Any, is_folder: bool = False) -> Iterator[Any]:
    """A path of the same name to write in place of `target`, which an error leaves as it was.

    Files written beside the draft move with it, and ahead of it. A folder that exists keeps the
    files that its draft lacks. What no rename can replace is given back as it is: a URL, an open
    file, a device, or a place that may not be written, for which the writer has its own error.
    """
    if not is_local_path(target):
        yield target
        return
    path = Path(os.path.abspath(target))
    if is_folder:
        path.parent.mkdir(parents=True, exist_ok=True)
    place = path.resolve()
    # A folder may be a mount point, and a rename cannot cross one.
    home = place if is_folder and place.is_dir() else place.parent
    is_of_its_kind = place.is_dir() if is_folder else place.is_file()
    is_replaceable = not place.exists() or (is_of_its_kind and os.access(place, os.W_OK))
    if not (is_replaceable and os.access(home, os.W_OK)):
        yield target
        return
    with tempfile.TemporaryDirectory(prefix=".kprep-", dir=home) as folder:
        draft = Path(folder, path.name)
        yield str(draft)
        for file in filter(Path.is_file, Path(folder).rglob("*")):
            # A disk may report that it is full only now.
            with file.open("rb+") as written:
                os.fsync(written.fileno())
        interrupts = Interrupts()
        with interrupts.watched(), interrupts.held():
            for entry in sorted(Path(folder).iterdir(), key=lambda entry: entry == draft):
                _move(entry, place if entry == draft else path.with_name(entry.name))


def is_local_path(target: object) -> bool:
    return isinstance(target, str | os.PathLike) and "://" not in str(target)


def _move(source: Path, target: Path) -> None:
    if source.is_dir() and target.is_dir():
        for entry in source.iterdir():
            _move(entry, target / entry.name)
        return
    if target.is_file():
        shutil.copymode(target, source)
    # A rename, unless a link or a mount puts the target on another disk.
    shutil.move(source, target)
