"""The manual's examples and the notebooks run."""

import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

import cl_interp
from tests.cl_interp import planted

ROOT = Path(__file__).parents[1]


def run_examples(page):
    text = (ROOT / "docs" / page).read_text()
    blocks = re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    exec("\n".join(blocks), names := {"__name__": "example"})
    return names


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_python_page():
    names = run_examples("python.md")
    assert names["result"].summary["accounts"][0]["lost"] > 0.5
    assert (names["silenced"] == names["silenced"][0]).all()


def test_the_analysis_on_the_architecture_page():
    study = planted.study(planted.Net(), analyses=[run_examples("architecture.md")["NORMS"]])
    assert "end 1.00 times as long" in cl_interp.run(study, "out").html()


def test_each_public_name_has_a_docstring_and_is_in_the_reference():
    reference = (ROOT / "docs/api.md").read_text()
    for name in cl_interp.__all__:
        assert getattr(cl_interp, name).__doc__ and f".{name}\n" in reference


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook(path):
    notebook = NotebookClient(nbformat.read(path, as_version=4), timeout=600).execute()
    assert notebook.cells[-1].outputs
