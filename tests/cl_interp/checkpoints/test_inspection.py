import tomllib
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from typer.testing import CliRunner

import cl_interp
from cl_interp import InputError
from cl_interp.checkpoints.inspection import describe
from cl_interp.cli import app
from cl_interp.study.file import read_study
from tests.cl_interp.checkpoints import layouts
from tests.cl_interp.checkpoints.layouts import LAYOUTS, save_run


@pytest.fixture(autouse=True)
def inside_the_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def described(*contents):
    paths = [Path(f"task {8 + task}.pt") for task in range(len(contents))]
    for path, content in zip(paths, contents, strict=True):
        torch.save(content, path)
    return describe(sorted(paths))


@pytest.mark.parametrize("layout", ["pycil", "pycil split", "pycil aux", "facil", "lightning"])
def test_task_sizes_come_from_a_growing_head(layout):
    draft = tomllib.loads(described(*map(LAYOUTS[layout][1], range(3))))
    assert draft["tasks"] == [[0, 1, 2, 3, 4, 5], [6, 7], [8, 9]]
    assert draft["checkpoints"] == ["task 8.pt", "task 9.pt", "task 10.pt"]


def test_a_draft_with_mammoths_class_order_runs_once_filled_in(tmp_path, digits):
    save_run(tmp_path, digits)
    text = described(*map(LAYOUTS["mammoth lucir"][1], range(3)))
    assert tomllib.loads(text)["tasks"] == layouts.TASKS
    text = text.replace("nets.py:build", "nets.py:Plain").replace("path/to/data", str(digits))
    Path("draft.toml").write_text(f"{text}mean = 0.3\nstd = 0.4\n")
    found = cl_interp.record("draft.toml", out="out").accuracy()
    np.testing.assert_allclose(found[2], layouts.accuracy()[2], atol=1e-6)


def test_it_says_which_weights_changed():
    before = layouts.plain(0)
    after = before | {n: 1.25 * x for n, x in before.items() if n.startswith("embed")}
    after |= {"bn1.running_var": torch.full((6,), 2.0)} | layouts.under("fc.", layouts.junk(8))
    lines = [line.strip("# ") for line in described(before, after).splitlines()]
    assert "changed: embed 25%" in lines
    assert "statistics only: bn1" in lines
    assert "unchanged: blocks, conv1" in lines
    assert "reshaped: fc.bias 6 -> 8, fc.weight 6x48 -> 8x48" in lines


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("vit_tiny_patch16_224", {"img_size": 8, "patch_size": 4, "depth": 2, "in_chans": 1}),
        ("resnet18", {}),
    ],
)
def test_a_timm_model_is_recognised(digits, name, args):
    model = timm.create_model(name, num_classes=2, **args).eval()
    text = described({"model": layouts.under("net.", model.state_dict())})
    Path("draft.toml").write_text(text := text.replace("path/to/data", str(digits)))
    if "vit" in name:
        with pytest.raises(InputError, match="`mean`"):
            read_study("draft.toml")
        Path("draft.toml").write_text(text.replace("= []", "= [0.5]"))
    study = read_study("draft.toml")
    x = study.examples(0, "test").read([0]).inputs
    torch.testing.assert_close(study.checkpoint(0).load(lambda _: 0.0).model.eval()(x), model(x))


def test_a_stock_model_that_would_leave_weights_over_is_not_drafted():
    draft = tomllib.loads(described(timm.create_model("seresnet18").state_dict()))
    assert "timm" not in draft["model"]


def test_a_class_order_that_mammoth_never_applied_is_not_drafted():
    saved = [layouts.mammoth(task, cosine=True) for task in range(3)]
    for contents in saved:
        contents["args"]["permute_classes"] = False
    assert tomllib.loads(described(*saved))["tasks"][1] == [6, 7]


def test_the_draft_is_written_as_utf8_beside_its_paths_and_over_nothing():
    torch.save(layouts.plain(0), "задача.pt")
    command = ["inspect", "задача.pt", "--out", "studies/study.toml"]
    assert CliRunner().invoke(app, command).exit_code == 0
    draft = tomllib.loads(Path("studies/study.toml").read_text("utf-8"))
    assert draft["checkpoints"] == ["../задача.pt"]
    assert "exists already" in CliRunner().invoke(app, command).stderr


def test_text_in_a_file_stays_text():
    text = described({"a\nseed = 1\x1b.weight": torch.ones(2), "arch": 'x"\n[replay]'})
    assert tomllib.loads(text).keys() == {"scenario", "tasks", "checkpoints", "model", "data"}
    assert "\x1b" not in text
