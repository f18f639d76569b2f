import os
import pathlib
import signal

import pytest

from kprep.drafts import draft_of
from kprep.interrupts import Interrupts

pytestmark = pytest.mark.once


def contents(folder):
    files = filter(pathlib.Path.is_file, folder.rglob("*"))
    return {str(file.relative_to(folder)): file.read_text() for file in files}


def test_an_error_leaves_the_target_and_no_draft(tmp_path):
    (tmp_path / "a").write_text("old")
    with pytest.raises(KeyboardInterrupt), draft_of(tmp_path / "a") as draft:
        pathlib.Path(draft).write_text("half")
        raise KeyboardInterrupt
    assert [*tmp_path.iterdir()] == [tmp_path / "a"]
    assert contents(tmp_path) == {"a": "old"}


def test_a_link_is_followed_and_permissions_are_kept(tmp_path):
    (tmp_path / "real").write_text("old")
    (tmp_path / "real").chmod(0o600)
    (tmp_path / "link").symlink_to("real")
    with draft_of(tmp_path / "link") as draft:
        pathlib.Path(draft).write_text("new")
        pathlib.Path(draft + ".data").write_text("beside")
    assert contents(tmp_path) == {"link": "new", "real": "new", "link.data": "beside"}
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "real").stat().st_mode & 0o777 == 0o600


def test_a_folder_keeps_the_files_that_its_draft_lacks(tmp_path):
    for names in (["mine", "model"], ["model"]):
        with draft_of(tmp_path / "new" / "1", is_folder=True) as draft:
            os.makedirs(f"{draft}/inner")
            for name in names:
                pathlib.Path(draft, "inner", name).write_text(str(len(names)))
    assert contents(tmp_path / "new") == {"1/inner/mine": "2", "1/inner/model": "1"}


def test_what_cannot_be_renamed_is_given_back(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for target in ("ram://a.keras", tmp_path / "pipe", tmp_path / "absent" / "a", object()):
        with draft_of(target) as draft:
            assert draft is target


@pytest.mark.parametrize("signals", [1, 2])
def test_one_interrupt_waits_and_a_second_does_not(signals):
    interrupts, done, before = Interrupts(), [], signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt), interrupts.watched(), interrupts.held():
        for number in range(signals):
            signal.raise_signal(signal.SIGINT)
            done.append(number)
    assert done == [0]
    assert signal.getsignal(signal.SIGINT) is before
