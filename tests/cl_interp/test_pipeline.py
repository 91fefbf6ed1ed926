"""The demo, the command line, and what a repeated run redoes."""

import json
import subprocess
import sys
from dataclasses import replace

import pandas as pd
import pytest
from typer.testing import CliRunner

import cl_interp
from cl_interp import Analysis, Findings
from cl_interp.cli import app
from cl_interp.report.page import Section, Table
from tests.cl_interp import planted


def command(*words):
    return CliRunner().invoke(app, [str(word) for word in words])


def stamps(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*.*") if path.is_file()}


def test_the_demo_forgets_and_writes_the_documented_files(finished_demo):
    summary = json.loads((finished_demo / "summary.json").read_text(), parse_constant=pytest.fail)
    assert summary["average_forgetting"] > 0.1
    assert {"format", "probe_accuracy", "repair"} <= summary.keys()
    context = cl_interp.Context.open(finished_demo)
    for account in summary["accounts"]:
        task = account["task"]
        lost = summary["accuracy"][task][task] - summary["accuracy"][4][task]
        logits, targets = context.logits(4, task, "test"), context.rows(task, "test").targets
        within = logits[:, 2 * task : 2 * task + 2].argmax(1) == targets % 2
        assert account["lost"] == pytest.approx(lost)
        assert account["task_accuracy_after"] == pytest.approx(within.double().mean().item())
    features = pd.read_parquet(finished_demo / "features.parquet")
    assert not features.duplicated(["task", "feature", "checkpoint"]).any()
    assert set(features[features.task == 1].checkpoint) == {1, 2, 3, 4}
    assert features[["strength", "blame", "stability", "fate"]].notna().all(axis=None)
    # A feature keeps its number, so at one checkpoint all accounts agree on what it holds.
    assert (features.groupby(["feature", "checkpoint"]).recoverability.nunique() == 1).all()
    assert features.groupby("task").feature.nunique().nunique() == 1


def test_a_finished_run_loads_no_model_and_changes_no_file(demo, monkeypatch):
    cl_interp.run(demo / "study.toml", demo)
    before = stamps(demo)
    monkeypatch.setattr("timm.create_model", lambda *a, **k: pytest.fail("built a model"))
    ended = command("run", demo / "study.toml", "--out", demo)
    assert ended.exit_code == 0 and "fell from" in ended.stdout
    assert command("report", demo, "--out", demo).exit_code == 0
    assert stamps(demo) == before


def test_stages_one_at_a_time_write_what_each_should(demo, tmp_path):
    file, out = demo / "study.toml", tmp_path / "out"
    file.write_text(f"pairs = [[1, 3]]\nanalyses = []\n{file.read_text()}[dictionary]\nfits = 1\n")
    for stage, files in [("record", 0), ("crosscode", 0), ("analyze", 2), ("report", 3)]:
        assert command(stage, file, "--out", out).exit_code == 0
        assert len([path for path in out.iterdir() if path.is_file()]) == files


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("scenario", "senario", "Did you mean 'scenario'"),
        ("task_*", "absent_*", "absent_"),
        ("embed_dim = 48", "embed_dim = 24", "task_0.safetensors"),
        ("[8, 9]]", '[8, "ten"]]', "ten"),
        ("[model]", 'sites = ["block.0"]\n[model]', "blocks.0"),
        (
            "[[0, 1], [2, 3], [4, 5], [6, 7], [8, 9]]",
            "[[1, 0], [3, 2], [5, 4], [7, 6], [9, 8]]",
            'outputs = "labels"',
        ),
    ],
)
def test_a_mistake_ends_in_status_2_and_its_cause(old, new, said, demo):
    file = demo / "study.toml"
    file.write_text(file.read_text().replace(old, new))
    ended = command("run", file, "--out", demo)
    assert ended.exit_code == 2 and said in ended.stderr


def test_an_edit_to_a_file_that_the_factory_reads_is_noticed(demo, tmp_path):
    file = demo / "study.toml"
    file.write_text(
        file.read_text().replace('timm = "vit_tiny_patch16_224"', 'factory = "net.py:build"')
    )
    (demo / "net.py").write_text(
        "import pathlib, timm\n"
        "def build(**sizes):\n"
        "    act = pathlib.Path(__file__).with_name('activation.txt').read_text()\n"
        "    return timm.create_model('vit_tiny_patch16_224', act_layer=act, **sizes)\n"
    )
    logits = []
    for activation in ("gelu", "relu"):
        (demo / "activation.txt").write_text(activation)
        logits.append(cl_interp.record(file, tmp_path / "out").logits(4, 4, "test"))
    assert not logits[0].allclose(logits[1])


def test_a_newly_requested_analysis_runs_once_and_nothing_else_does(tmp_path):
    calls = []

    def norms(context):
        calls.append(1)
        norm = context.activations(1, 0, "test").norm(dim=1).mean().item()
        return Findings({"norms": pd.DataFrame({"norm": [norm]})}, {"norm": norm})

    mine = Analysis(
        "mine", norms, lambda found: Section("Mine", "Norms.", [Table(found.tables["norms"])])
    )
    study = planted.study(planted.damaged("shift"), tasks=planted.tasks(300, 100))
    cl_interp.run(study, tmp_path)
    before = stamps(tmp_path / "store/shards")
    for _ in range(2):
        result = cl_interp.run(replace(study, analyses=[mine]), tmp_path)
    inputs = study.tasks[0].test.tensors[0]
    assert result.summary["norm"] == pytest.approx(
        study.checkpoints[1].embed(inputs).norm(dim=1).mean().item()
    )
    assert calls == [1] and before.items() <= stamps(tmp_path / "store/shards").items()
    assert (tmp_path / "tables/mine_norms.parquet").exists()
    cl_interp.run(study, tmp_path)
    assert not (tmp_path / "tables/mine_norms.parquet").exists()


def test_one_task_has_an_accuracy_and_no_accounts(tmp_path):
    study = cl_interp.Study(
        scenario="class", tasks=planted.tasks()[:1], checkpoints=[planted.Net()]
    )
    result = cl_interp.run(study, tmp_path)
    assert result.summary["accounts"] == [] and result.summary["accuracy"][0][0] > 0.95
    assert {"feature", "fate", "blame"} <= set(result.features.columns)


def test_help_does_not_import_torch():
    code = "import sys, cl_interp.cli; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_compare_says_which_cause_a_method_removes(tmp_path):
    both = planted.damaged("drift")
    both.head.bias.data[2] += 0.4
    for name, net in [("plain", both), ("fixed", planted.damaged("competition"))]:
        for seed in (0, 1):
            study = planted.study(
                net, seed=seed, tasks=planted.tasks(400, 300), dictionary=planted.QUICK
            )
            cl_interp.run(study, tmp_path / f"{name}-seed{seed}")
    runs = sorted(tmp_path.iterdir(), reverse=True)
    ended = command("compare", *runs, "--out", tmp_path / "both")
    assert ended.exit_code == 0
    assert ended.stdout.startswith("fixed loses") and "of drift" in ended.stdout.split("adds")[0]
    methods = json.loads((tmp_path / "both/summary.json").read_text())["methods"]
    assert [(row["method"], row["runs"]) for row in methods] == [("plain", 2), ("fixed", 2)]
    study = replace(study, scenario="task")
    cl_interp.run(study, tmp_path / "other")
    assert command(
        "compare", runs[0], tmp_path / "other", "--out", tmp_path / "both"
    ).stdout.startswith("Not like for like")
    assert command("compare", runs[0], tmp_path / "nowhere").exit_code == 2
    assert command("compare", *runs, "--out", runs[0]).exit_code == 2
