import os
import py_compile
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

import pytest

from cl_interp.errors import InputError
from cl_interp.plugins import imported, load_object


def write(path, code):
    """As an edit that bytecode cannot see: the same size and time, with the old code compiled."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.exists():
        py_compile.compile(str(path))
    path.write_text(code)
    os.utime(path, (1e9, 1e9))


@pytest.mark.parametrize(
    ("file", "statement"),
    [
        ("sibling.py", "from sibling import x"),
        ("package/inner.py", "from package.inner import x"),
        ("package/__init__.py", "from package import x"),
        ("../far/away.py", "import sys; sys.path.append({far!r}); from away import x"),
    ],
)
def test_edits_and_namesakes_are_never_stale(tmp_path, file, statement):
    before = list(sys.path), list(sys.meta_path)
    for study, x in (("a", 1), ("a", 2), ("b", 3)):
        code = statement.format(far=str(tmp_path / "far"))
        write(tmp_path / study / "nets.py", f"{code}\nvalue = x, {x}")
        write(tmp_path / study / file, f"x = {x}")
        assert load_object("nets.py:value", tmp_path / study) == (x, x)
    assert (sys.path, sys.meta_path) == before


@pytest.mark.parametrize("reference", ["pkg/nets.py:Net.width", "pkg.nets:Net.width"])
def test_a_file_inside_a_package(tmp_path, reference):
    write(tmp_path / "pkg/__init__.py", "")
    write(tmp_path / "pkg/nets.py", "from .sizes import w\nclass Net:\n width = w")
    for width in (1, 2):
        write(tmp_path / "pkg/sizes.py", f"w = {width}")
        assert load_object(reference, tmp_path) == width


def test_a_frameworks_own_datasets_package_hides_the_library_only_meanwhile(tmp_path):
    import datasets

    write(tmp_path / "datasets/__init__.py", "x = 7")
    write(tmp_path / "nets.py", "def build():\n from datasets import x\n return x")
    with imported("nets.py:build", tmp_path) as build:
        assert build() == 7
    assert sys.modules["datasets"] is datasets


def test_a_folder_of_data_does_not_hide_a_library(tmp_path):
    import datasets

    (tmp_path / "datasets").mkdir()
    write(tmp_path / "my nets.py", "import datasets")
    assert load_object("my nets.py:datasets", tmp_path) is datasets


def test_a_module_that_the_user_imported_before_an_edit(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path / "library")
    write(tmp_path / "library/editable.py", "x = 1")
    monkeypatch.setitem(sys.modules, "editable", theirs := ModuleType("editable"))
    theirs.__spec__ = ModuleSpec("editable", None, origin=str(tmp_path / "library/editable.py"))
    theirs.x = 0
    assert load_object("editable:x", tmp_path) == 1
    assert sys.modules["editable"] is theirs


def test_an_installed_module(tmp_path):
    assert load_object("os.path:join", tmp_path) is os.path.join


@pytest.mark.parametrize(
    ("reference", "message"),
    [("nets.py", "file.py:name"), ("nets.py:f", "no file.*nets.py"), ("nowhere:f", "no module")],
)
def test_bad_references(tmp_path, reference, message):
    with pytest.raises(InputError, match=f"(?i){message}"):
        load_object(reference, tmp_path)
