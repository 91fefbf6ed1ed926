"""Accounts of networks that were really trained."""

import copy
from dataclasses import replace

import pytest
import torch
from torch import nn

import cl_interp
from cl_interp.training import Schedule, train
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
def test_an_inner_site_has_features_and_the_networks_own_loss(build, site, tokens, tmp_path):
    study = replace(pictures.trained(build), sites=[site], tokens=tokens, pairs=[[0, 2]])
    result = cl_interp.run(study, tmp_path)
    inputs, labels = study.tasks[0].test.tensors
    first, last = (study.checkpoints[s].eval()(inputs) for s in (0, 2))
    right = [
        (x.argmax(1) == labels).double().mean() for x in (first[:, :2], last[:, :2], last[:, :6])
    ]
    (account,) = result.summary["accounts"]
    assert account["lost"] == pytest.approx(right[0] - right[2])
    assert account["causes"]["competition"] == pytest.approx(right[1] - right[2])
    assert result.latents(0, site).shape == (60, len(result.dictionary(0, site)))
    if tokens in (3, "all"):
        assert len(result.tables["faces"].heat_after[0]) == (4 if build is pictures.vit else 16)


def test_the_account_does_not_depend_on_the_tokens_stored_or_on_the_dictionary(tmp_path):
    study = replace(pictures.trained(pictures.vit), sites=["blocks.0"], pairs=[[0, 2]])
    variants = {"a": {"tokens": "class"}, "b": {"tokens": 3, "dictionary": {"fits": 1, "k": 2}}}
    first, second = (
        cl_interp.run(replace(study, **changes), tmp_path / name).summary["accounts"][0]
        for name, changes in variants.items()
    )
    assert first["causes"] == second["causes"] and first["lost"] > 0.1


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
    table = result.tables["restoration"].query("edit == 'restore' and order == 'blame'")
    expected = table[table.features == len(blamed)].accuracy.item()
    assert (logits[:, :2].argmax(1) == labels).double().mean() == pytest.approx(expected)
    assert not logits.allclose(result.edited(0, "blocks.0")(inputs).cpu(), atol=1e-3)


def test_networks_that_were_trained_apart_get_no_split_and_a_caution(tmp_path):
    torch.manual_seed(0)
    tasks, checkpoints = pictures.tasks()[:2], []
    for _ in tasks:
        layers = nn.Flatten(), nn.Linear(192, 64), nn.ReLU(), nn.Linear(64, 4)
        checkpoints.append(nn.Sequential(*layers))
    schedule = Schedule(epochs=4, batch_size=20, learning_rate=1e-2)
    checkpoints[0] = train(checkpoints[0], tasks, scenario="task", schedule=schedule).checkpoints[0]
    study = cl_interp.Study(
        scenario="task", tasks=tasks, checkpoints=checkpoints, check=False, analyses=[]
    )
    result = cl_interp.run(study, tmp_path)
    (account,) = result.summary["accounts"]
    causes = account["causes"]
    assert [causes[name] for name in ("shift", "readout", "drift")] == [None] * 3
    assert account["misalignment"] > 0.8 * account["lost"] > 0.2
    assert "unrelated" in result.sections[0].blocks[0] and result.tables["restoration"].empty
    assert "never learned" in result.sections[0].finding
    assert result.features.query("checkpoint == 1").drift_angle.isna().all()
