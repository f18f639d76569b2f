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
def test_the_api_page_has_every_public_name_with_its_real_arguments():
    rows = dict(
        re.findall(r"^\| `([\w.]+)(\(.*?\))?` \|", (ROOT / "docs/api.md").read_text(), re.M)
    )
    modules = {name: getattr(kprep, name) for name in ("onnx", "protocol", "ray", "stats")}
    public = set(kprep.__all__) - {"layers", *modules}
    public |= {f"{name}.{one}" for name, module in modules.items() for one in module.__all__}
    assert public <= set(rows)
    for name, arguments in rows.items():
        if name not in ("config", "limits", "protocol.Ops"):
            found = operator.attrgetter(name)(kprep)
            signature = inspect.signature(found.__init__ if inspect.isclass(found) else found)
            parameters = [p for p in signature.parameters.values() if p.name != "self"]
            plain = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
            assert arguments == str(plain), name
