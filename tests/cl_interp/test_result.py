"""Finished results open as they are, and stay until new ones replace them."""

import shutil
from dataclasses import replace

import pandas as pd
import plotly.graph_objects as go
import pytest
import torch

import cl_interp
from cl_interp import Analysis, Findings, InputError, Result
from cl_interp.analyses import probes
from cl_interp.report.page import Figure, Section
from tests.cl_interp import pictures, planted


def norms(context):
    table = pd.DataFrame({"norm": context.activations(1, 0, "test").norm(dim=1).numpy()})
    return Findings({"norms": table}, {"mean_norm": table.norm.mean()}, {"norms.txt": b"mine"})


def draw(findings):
    figure = go.Figure(go.Histogram(x=findings.tables["norms"].norm))
    return Section("Mine", "<b>Norms</b>", [Figure(figure, "Their <i>spread</i>."), "The end."])


def study():
    analyses = [probes.analysis(c=1e-4), Analysis("mine", norms, draw)]
    trained = pictures.trained(pictures.convnet)
    return replace(trained, analyses=analyses, dictionary=planted.QUICK)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return cl_interp.run(study(), tmp_path_factory.mktemp("finished"))


@pytest.fixture
def folder(finished, tmp_path):
    return shutil.copytree(finished.folder, tmp_path / "copy")


def state(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file()}


def test_a_copy_opens_whole_and_is_left_untouched(finished, folder):
    shutil.rmtree(folder / ".cl-interp")
    before, loaded = state(folder), Result.load(folder)
    assert loaded.summary == finished.summary and loaded.tables.keys() == finished.tables.keys()
    for name, table in finished.tables.items():
        pd.testing.assert_frame_equal(loaded.tables[name], table)
    assert torch.equal(loaded.latents(1), finished.latents(1)) and loaded.latents(1).any()
    assert torch.equal(loaded.directions(0), finished.directions(0))
    assert loaded.context.accuracy() == finished.summary["accuracy"]
    assert state(folder) == before and not (folder / ".cl-interp").exists()


def test_the_report_needs_no_store_and_none_of_the_users_code(folder):
    shutil.rmtree(folder / "store")
    html = Result.load(folder).html()
    assert html == (folder / "report.html").read_text("utf-8")
    assert "data:image/webp" in html and "&lt;i&gt;spread" in html and "<b>Norms" not in html


def test_running_a_folder_again_keeps_its_settings_and_the_users_analysis(folder):
    before = state(folder)
    result = cl_interp.run(folder, folder)
    assert state(folder).items() >= {x for x in before.items() if x[0].name != "lock"}
    assert "mean_norm" in result.summary and (folder / "norms.txt").read_text() == "mine"


def test_results_stay_whole_while_the_store_moves_on(finished, folder):
    cl_interp.record(replace(study(), seed=1, pairs="next"), folder)
    loaded = Result.load(folder)
    assert loaded.html() == finished.html() and torch.equal(loaded.latents(0), finished.latents(0))
    with pytest.raises(InputError, match="since your analysis 'mine' ran"):
        cl_interp.run(folder, folder)
    assert (folder / "tables/mine_norms.parquet").exists()


def test_an_unfinished_or_incomplete_folder_is_named(folder):
    (folder / "tables/accounts.parquet").unlink()
    with pytest.raises(InputError, match=r"accounts\.parquet"):
        Result.load(folder)
    with pytest.raises(InputError, match="no finished run"):
        Result.load(folder / "store")


def test_a_context_cannot_be_changed(finished):
    with pytest.raises(AttributeError):
        finished.context.findings = {}
