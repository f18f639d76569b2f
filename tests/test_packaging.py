"""The package as pip installs it, away from the checkout."""

import shutil
import subprocess

import pytest

import kprep

from helpers import ROOT, python_path, run_python

pytestmark = pytest.mark.once(on="torch")
SOURCES = ["pyproject.toml", "README.md", "LICENSE", "kprep", "layers"]


def modules_under(folder):
    return {
        path.relative_to(folder) for path in folder.rglob("*") if path.suffix in (".py", ".typed")
    }


def test_a_wheel_and_a_git_url_install_the_whole_package(tmp_path):
    source = tmp_path / "source"
    source.mkdir()
    for name in SOURCES:
        if (ROOT / name).is_dir():
            ignore = shutil.ignore_patterns("__pycache__")
            shutil.copytree(ROOT / name, source / name, symlinks=True, ignore=ignore)
        else:
            shutil.copy(ROOT / name, source)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Sources"]):
        subprocess.run(["git", *command], cwd=source, check=True, capture_output=True)
    # This builds an sdist, and the wheel from that.
    run_python("-m", "build", "--no-isolation", "--outdir", tmp_path, source, cwd=tmp_path)
    (wheel,) = tmp_path.glob("*.whl")

    want = modules_under(ROOT / "kprep") | {"layers" / p for p in modules_under(ROOT / "layers")}
    for name, origin in (("from_wheel", wheel), ("from_git", f"git+{source.as_uri()}")):
        options = ["--no-deps", "--no-index", "--no-build-isolation", "--target", tmp_path / name]
        run_python("-m", "pip", "install", *options, origin, cwd=tmp_path)
        assert modules_under(tmp_path / name / "kprep") == want
        assert not (tmp_path / name / "layers").exists()
        assert list((tmp_path / name).glob("kprep-*.dist-info/licenses/LICENSE"))

    script = "import kprep; print(kprep.layers.__file__, kprep.Hashing(3)(['A']).numpy())"
    printed = run_python(
        "-c", script, cwd=tmp_path, PYTHONPATH=python_path(tmp_path / "from_wheel")
    )
    assert printed.split() == [str(tmp_path / "from_wheel/kprep/layers/__init__.py"), "[1]"]


def test_every_layer_is_also_at_the_top():
    for name in kprep.layers.__all__:
        assert name in kprep.__all__
        assert getattr(kprep, name) is getattr(kprep.layers, name)
