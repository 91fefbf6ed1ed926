"""The sampled account at every block, against planted damage and against the full account."""

import copy
from dataclasses import replace

import pytest
import torch

import cl_interp
from cl_interp.accounts.depth import FEWEST, HALF_WIDTH, MOST, sample_size
from cl_interp.features.account import CAUSES
from tests.cl_interp import pictures, planted


def damaged_at(block, erased):
    """One block turns task 0's features toward unused axes, or erases them."""
    before = planted.Net(depth=3)
    after, old = copy.deepcopy(before), planted.AXES[:, planted.OLD]
    new = 0 * old if erased else planted.turned(planted.OLD, 88.0)
    after.blocks[block].mlp.weight.data += (new - 1.01 * old) @ old.T
    tasks = planted.tasks(test=2000)
    return planted.study(after, before, tasks=tasks, dictionary=planted.QUICK, check=False)


@pytest.mark.parametrize(("block", "cause"), [(0, "drift"), (1, "degradation"), (2, "drift")])
def test_the_default_run_finds_the_block_and_the_cause_of_planted_damage(block, cause, tmp_path):
    result = cl_interp.run(damaged_at(block, erased=cause == "degradation"), tmp_path)
    (whole,), depth = result.summary["accounts"], result.summary["depth"]
    assert [x["site"] for x in depth] == ["blocks.0", "blocks.1", "blocks.2"]
    assert list(result.context.manifest.sites) == ["features"]
    within = whole["lost"] - whole["causes"]["competition"]
    for number, account in enumerate(depth):
        assert account["images"] < 600 and account["lost"] == whole["lost"]
        assert sum(account["causes"].values()) == pytest.approx(whole["lost"])
        expected = "readout" if number < block else cause
        assert account["causes"][expected] == pytest.approx(within, abs=0.06) and within > 0.2
    assert f"enters at blocks.{block}" in result.html()


def test_an_unchanged_network_loses_nothing_at_any_block(tmp_path):
    net = planted.Net(depth=2)
    result = cl_interp.run(planted.study(net, net, dictionary=planted.QUICK, check=False), tmp_path)
    assert len(result.tables["depth"]) == 2
    assert not result.tables["depth"][["shift", "readout", "drift", "degradation"]].any().any()
    assert "enters at" not in result.html()


@pytest.mark.parametrize("build", [pictures.vit, pictures.convnet])
def test_with_few_images_it_is_the_account_of_a_studied_site(build, tmp_path):
    study = replace(pictures.trained(build), pairs=[[0, 2]], dictionary=planted.QUICK)
    quick = cl_interp.run(study, tmp_path / "quick").tables["depth"]
    full = cl_interp.run(replace(study, sites=["depth"]), tmp_path / "full").tables
    assert full["depth"].empty and quick.site.tolist() == full["accounts"].site.tolist()
    for cause in CAUSES:
        assert quick[cause].tolist() == pytest.approx(full["accounts"][cause].tolist(), abs=0.02)


def test_the_folder_alone_keeps_the_depth_and_a_study_can_do_without(tmp_path):
    study = replace(pictures.trained(), pairs=[[0, 2]], dictionary=planted.QUICK)
    depth = cl_interp.run(study, tmp_path).summary["depth"]
    assert depth and cl_interp.run(tmp_path, tmp_path).summary["depth"] == depth
    assert cl_interp.run(replace(study, depth=False), tmp_path).summary["depth"] == []


class Undifferentiable(planted.Residual):
    def forward(self, h):
        return super().forward(h).sigmoid().mul_(2)


def test_a_model_whose_blocks_allow_no_account_still_gets_its_report(tmp_path, caplog):
    net = planted.Net(depth=1)
    net.blocks.append(Undifferentiable())
    result = cl_interp.run(planted.study(net, net, dictionary=planted.QUICK, check=False), tmp_path)
    assert result.summary["accounts"] and not result.summary["depth"]
    assert "no account by block" in caplog.text


def test_the_sample_gives_the_interval_that_is_wanted():
    random = torch.Generator().manual_seed(0)
    losses = (torch.rand(20_000, generator=random) < 0.2).double()
    means = losses[torch.randint(20_000, (4000, sample_size(losses)), generator=random)].mean(1)
    assert ((means - losses.mean()).abs() < HALF_WIDTH).double().mean() == pytest.approx(0.95, 0.02)
    assert (sample_size(0 * losses), sample_size(100 * losses)) == (FEWEST, MOST)
