"""Runs the notebooks, and every Python example in the README and the docs."""

import inspect
import operator
import re

import nbclient
import nbformat
import pytest

import kprep

from helpers import BACKENDS, ROOT, python_path

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if EXAMPLE.search(page.read_text())], ids=lambda page: page.name
)
def test_examples_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for example in EXAMPLE.findall(page.read_text()):
        exec(compile(example, page.name, "exec"), names)
    assert "kprep" in names


@pytest.mark.once
def test_links_between_pages_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


# A kernel takes long to start, so the backends share the notebooks out.
@pytest.mark.parametrize(
    "path",
    [
        pytest.param(path, id=path.name, marks=pytest.mark.only(BACKENDS[(index + 1) % 3]))
        for index, path in enumerate(NOTEBOOKS)
    ],
)
def test_notebook_runs(path, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", python_path(ROOT))
    notebook = nbformat.read(path, as_version=4)
    nbclient.NotebookClient(
        notebook, timeout=900, startup_timeout=300, resources={"metadata": {"path": tmp_path}}
    ).execute()
    assert all(cell.execution_count for cell in notebook.cells if cell.cell_type == "code")


@pytest.mark.once
def test_the_api_page_has_every_public_name_and_no_name_that_is_gone():
    page = (ROOT / "docs/api.md").read_text()
    entries = dict(re.findall(r"^::: kprep\.([\w.]+)\n((?: .*\n)*)", page, re.MULTILINE))
    modules = [name for name in kprep.__all__ if inspect.ismodule(getattr(kprep, name))]
    public = set(kprep.__all__) - {*modules, *kprep.layers.__all__}
    public |= {f"{name}.{one}" for name in modules for one in getattr(kprep, name).__all__}
    assert public <= set(entries)
    for name, options in entries.items():
        found = operator.attrgetter(name)(kprep)
        for member in re.findall(r"- (\w+)", options):
            assert hasattr(found, member), f"{name} has no {member}"
