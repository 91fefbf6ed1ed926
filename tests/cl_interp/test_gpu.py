"""The whole pipeline on a GPU gives what it gives on the CPU."""

from dataclasses import replace

import pytest
import torch

import cl_interp
from tests.cl_interp import pictures, planted

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("cause", ["drift", "degradation"])
def test_planted_damage_gets_the_loss(cause, tmp_path):
    result = cl_interp.run(planted.study(planted.damaged(cause)), tmp_path)
    (account,) = result.summary["accounts"]
    assert result.context.device.type == "cuda"
    assert account["causes"][cause] / account["lost"] == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(("build", "site"), [(pictures.vit, "blocks.0"), (pictures.convnet, "0")])
def test_an_inner_account_is_the_cpus(build, site, tmp_path, monkeypatch):
    study = replace(pictures.trained(build), sites=[site], pairs=[[0, 2]])
    ours = cl_interp.run(study, tmp_path / "gpu")
    assert ours.edited(0, site, restore=[0])(study.tasks[0].test.tensors[0]).is_cuda
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    theirs = cl_interp.run(study, tmp_path / "cpu")
    (on_gpu,), (on_cpu,) = (result.summary["accounts"] for result in (ours, theirs))
    assert on_gpu["causes"] == pytest.approx(on_cpu["causes"], abs=0.06)
