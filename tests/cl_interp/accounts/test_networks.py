"""Accounts of networks that were really trained."""

import copy
from dataclasses import replace

import pytest
import torch

import cl_interp
from tests.cl_interp import pictures


@pytest.mark.parametrize(
    ("build", "site", "tokens"),
    [
        (pictures.vit, "blocks.0", 3),
        (pictures.vit, "blocks.1", "class"),
        (pictures.convnet, "0", "pooled"),
        (pictures.convnet, "0", "all"),
    ],
)
def test_causes_sum_to_the_loss_at_inner_sites(build, site, tokens, tmp_path):
    study = replace(pictures.trained(build), sites=[site], tokens=tokens, pairs=[[0, 2]])
    result = cl_interp.run(study, tmp_path)
    (account,), accuracy = result.summary["accounts"], result.summary["accuracy"]
    assert account["lost"] == pytest.approx(accuracy[0][0] - accuracy[2][0], abs=1e-12)
    assert sum(account["causes"].values()) == pytest.approx(account["lost"], abs=1e-12)
    assert result.latents(0, site).shape == (60, result.features.feature.nunique())
    assert len(result.tables["faces"].heat_after[0]) == (4 if build is pictures.vit else 16)


def test_stale_batchnorm_statistics_are_won_back(tmp_path):
    study = pictures.trained(pictures.convnet, "task")
    before = study.checkpoints[0]
    after = copy.deepcopy(before)
    after[1][1].running_mean += 50
    study = replace(study, tasks=study.tasks[:2], checkpoints=[before, after], check=False)
    (account,) = cl_interp.run(study, tmp_path).summary["accounts"]
    assert account["lost"] > 0.3
    assert account["accuracy_batchnorm"] == pytest.approx(account["accuracy_before"], abs=0.04)


def test_a_live_restoration_scores_what_the_table_says(tmp_path):
    study = replace(pictures.trained(pictures.vit, "task"), sites=["blocks.0"], pairs=[[0, 2]])
    result = cl_interp.run(study, tmp_path)
    blamed = result.features.query("checkpoint == 2").nlargest(10, "blame").feature.tolist()
    inputs, labels = study.tasks[0].test.tensors
    with torch.no_grad():
        logits = result.edited(0, "blocks.0", restore=blamed)(inputs).cpu()
    row = result.tables["restoration"].query(
        "edit == 'restore' and order == 'blame' and features == 10"
    )
    assert (logits[:, :2].argmax(1) == labels).double().mean() == pytest.approx(row.accuracy.item())


def test_the_background_is_in_the_account_and_in_no_list_of_features(tmp_path):
    """Dense activations, in which only the faint units tell the classes apart, and then turn."""
    torch.manual_seed(0)
    scales = torch.cat([3 * 0.95 ** torch.arange(24), torch.full((40,), 0.6)])
    before = torch.nn.Sequential(torch.nn.Linear(64, 64, bias=False), torch.nn.Linear(64, 2))
    before[0].weight.data, before[1].bias.data = scales.diag(), torch.zeros(2)
    before[1].weight.data = torch.eye(64)[[30, 31]]
    after = copy.deepcopy(before)
    after[0].weight.data[24:] = before[0].weight.data[24:].roll(2, 0)

    def split(count):
        inputs = torch.randn(count, 64)
        return torch.utils.data.TensorDataset(inputs, inputs[:, 30:32].argmax(1))

    tasks = [cl_interp.Task(split(4000), split(1000)) for _ in range(2)]
    study = cl_interp.Study(
        scenario="domain", tasks=tasks, checkpoints=[before, after], analyses=[], check=False
    )
    result = cl_interp.run(study, tmp_path)
    (account,), quality = result.summary["accounts"], result.tables["dictionaries"].iloc[0]
    assert account["causes"]["rotation"] > 0.9 * account["lost"] > 0.4
    counts = (
        result.features.feature.nunique(),
        result.latents(0).shape[1],
        len(result.directions(0)),
    )
    assert (
        set(counts) == {quality.features} == {result.tables["restoration"].features.max()} == {32}
    )
    assert quality.background_blame_own > 10 * abs(quality.features_blame_own)
    assert "the lesser part of the story" in result.html()
