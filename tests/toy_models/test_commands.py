import json
import subprocess
import sys
from functools import partial

import pytest
from typer.testing import CliRunner

from toy_models import depth, superposition
from toy_models.__main__ import COMMANDS, app


def run(name, out):
    result = CliRunner().invoke(app, [name, "--out", str(out)])
    assert result.exit_code == 0, result.exception
    summary = json.loads((out / "summary.json").read_text("utf-8"), parse_constant=pytest.fail)
    assert (summary["format"], summary["experiment"]) == (1, name)
    return summary, (out / "report.html").read_text("utf-8")


def test_scenarios(tmp_path):
    summary, html = run("scenarios", tmp_path)
    rise = {case["case"]: case["measured"] for case in summary["cases"]}
    assert abs(rise["orthogonal probes"]) < 1e-9 < 0.5 < rise["parallel probes"]
    assert f"{rise['parallel probes']:.2f} and {rise['opposite probes']:.2f}" in html
    assert html.count('"frames":[') == 2


def test_depth_leaves_out_networks_that_missed_the_matched_loss(tmp_path, monkeypatch):
    runs = depth.sweep(depths=(1, 3), seeds=4)
    runs.loc[0, ["new_error", "forgetting"]] = 0.5, 99.0
    monkeypatch.setattr(depth, "sweep", lambda seed: runs)
    summary, html = run("depth", tmp_path)
    assert summary["left_out"] == 1 and "1 never got there" in html
    assert len(summary["designs"]) == 12
    assert all((row["forgetting"] > 0) == (row["depth"] > 1) for row in summary["designs"])


def test_superposition(tmp_path, monkeypatch):
    small = {"ratios": (0.25, 1.0, 2.0), "densities": (0.5, 0.1), "followed": 8, "steps": 120}
    monkeypatch.setattr(superposition, "sweep", partial(superposition.sweep, **small))
    summary, _ = run("superposition", tmp_path)
    lost = {c["ratio"]: c["forgotten"] for c in summary["cells"] if c["density"] == 0.1}
    assert lost[2.0] > 0.9 > lost[0.25]


def test_the_pipeline_finds_the_toys_features_fates_and_causes(tmp_path):
    summary, _ = run("bridge", tmp_path)
    for name in ("planted", "trained"):
        toy = summary["toys"][name]
        assert toy["recovered"] >= 0.95
        assert toy["right_fate"] >= 0.9
        assert toy["causes"]["found"] == pytest.approx(toy["causes"]["true"], abs=0.04)
        assert (tmp_path / name / "report.html").exists()


def test_a_file_of_the_users_is_left_alone(tmp_path):
    (tmp_path / "report.html").write_text("mine")
    result = CliRunner().invoke(app, ["depth", "--out", str(tmp_path)])
    assert result.exit_code == 2 and "choose another output folder" in result.output
    assert (tmp_path / "report.html").read_text() == "mine"


def test_help_lists_the_commands_without_importing_torch():
    command = [sys.executable, "-X", "importtime", "-m", "toy_models", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert all(name in done.stdout for name in COMMANDS)
    assert "torch" not in done.stderr
