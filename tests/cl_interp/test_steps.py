"""Checkpoints within a task: a planted dip just after the switch."""

import pandas as pd
import pytest
import torch

import cl_interp
from tests.cl_interp import planted
from tests.cl_interp.planted import AXES, OLD, Net


def faded(share):
    return planted.moved(Net(), OLD, share * AXES[:, OLD])


def test_the_recorder_shows_the_dip_in_the_account_and_the_features(tmp_path, visit):
    tasks, shares = planted.tasks(), {5: 0.05, 100: 0.5}
    recorder = cl_interp.Recorder(
        tmp_path, tasks, scenario="task", analyses=[], dictionary=planted.QUICK
    )
    recorder.record(Net())
    for step, share in shares.items():
        recorder.record_step(faded(share), step)
    recorder.record(faded(0.9))
    result, (x, y) = recorder.run(), tasks[0].test.tensors
    right = [
        (faded(s)(x)[:, :2].argmax(1) == y).double().mean() for s in (1, *shares.values(), 0.9)
    ]
    assert result.tables["steps"].lost.tolist() == pytest.approx(
        [float(right[0] - x) for x in right[1:]]
    )
    true_features = result.directions(0)[:, 0] @ Net().embed.weight
    lengths = [(true_features @ faded(s).embed.weight.T).norm(dim=1) for s in (1, 0.05, 0.5, 0.9)]
    found = result.catalogue.steps.groupby("feature").strength.agg(list)
    wanted = (torch.stack(lengths, 1) / lengths[0][:, None])[found.index.tolist()]
    torch.testing.assert_close(torch.tensor(found.tolist()), wanted, atol=1e-3, rtol=0)
    assert wanted[:, 1].min() < 0.5
    page = visit("#/steps", file=tmp_path / "report.html")
    assert "lost most at task 1, step 5:" in page.locator("main").inner_text()

    restarted = cl_interp.Recorder(tmp_path, tasks, scenario="task")
    restarted.record_step(faded(0.2), 7, task=1)
    restarted.record(faded(0.8), task=1)
    assert {x.step for x in restarted.study.checkpoints} == {None, 7}


def test_a_study_file_finds_the_steps_in_order(tmp_path):
    for name in ("task0", "task1", "run3_step_1000", "run3_step_20"):
        torch.save(Net().state_dict(), tmp_path / f"{name}.pt")
    x, y = planted.examples([0, 1, 2, 3], 40, 0).tensors
    pd.DataFrame({"x": x.tolist(), "y": y}).to_parquet(tmp_path / "data.parquet")
    (tmp_path / "study.toml").write_text(
        """scenario = "class"
        tasks = 2
        checkpoints = "task*.pt"
        steps = ["", "run3_*.pt"]
        model.factory = "tests.cl_interp.planted:Net"
        data.source = "data.parquet"
        """
    )
    numbered = cl_interp.read_study(tmp_path / "study.toml").numbered
    assert [(x.task, x.step) for x in numbered.values()] == [
        (0, None),
        (1, None),
        (1, 20),
        (1, 1000),
    ]
