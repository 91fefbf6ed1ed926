"""A metric, a classifier and a dictionary are each one new file, which a study file names."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from sklearn.decomposition import PCA
from sklearn.neighbors import NearestCentroid
from torch import nn

import cl_interp
from cl_interp import Axes, Checkpoint, InputError
from tests.cl_interp import pictures, planted

PAGE = (Path(__file__).parents[2] / "docs/extending.md").read_text()


def run_with(demo, file, *, top="", model="", dictionary="fits = 1\nlatents = 16"):
    """The demo's first and last checkpoints, with one file from the manual beside the study."""
    (source,) = re.findall(rf'^```python title="{file}"\n(.*?)^```', PAGE, re.DOTALL | re.M)
    (demo / file).write_text(source)
    text = (demo / "study.toml").read_text().replace("[model]\n", f"[model]\n{model}\n")
    text = f"{top}\npairs = [[0, 4]]\nanalyses = []\n{text}\n[dictionary]\n{dictionary}\n"
    (demo / "study.toml").write_text(text)
    return cl_interp.run(demo / "study.toml", demo)


def test_a_metric(demo):
    result = run_with(demo, "brier.py", top='metric = "brier.py:BRIER"')
    targets = nn.functional.one_hot(result.context.rows(0, "test").targets, 10)

    def brier(checkpoint, classes):
        chances = result.context.logits(checkpoint, 0, "test")[:, :classes].softmax(1)
        return float((chances - targets[:, :classes]).square().sum(1).mean())

    (account,) = result.summary["accounts"]
    assert account["lost"] == pytest.approx(brier(4, 10) - brier(0, 2), abs=1e-5)
    assert account["causes"]["competition"] == pytest.approx(brier(4, 10) - brier(4, 2), abs=1e-5)
    assert f"to −{brier(4, 10):.3g} Brier units" in result.sections[0].finding
    assert cl_interp.Result.load(demo).html() == result.html()
    with pytest.raises(InputError, match="`metric` of your own"):
        cl_interp.run(demo, demo)


def test_a_classifier(demo):
    result = run_with(demo, "means.py", model='classifier = "means.py:nearest_mean"')
    context = result.context
    features = torch.cat([context.activations(4, task, "train") for task in range(5)])
    targets = torch.cat([context.rows(task, "train").targets for task in range(5)])
    theirs = NearestCentroid().fit(features.numpy(), targets.numpy())
    expected = theirs.score(context.activations(4, 0, "test"), context.rows(0, "test").targets)
    assert result.summary["accounts"][0]["accuracy_after"] == pytest.approx(expected)
    edited = result.edited(0)(context.inputs(0, "test")).argmax(1).cpu()
    assert torch.equal(edited, context.predictions(4, 0))
    assert "not of the saved heads" in result.html()


def test_a_dictionary(demo):
    result = run_with(demo, "axes.py", dictionary='method = "axes.py:principal_axes"\nlatents = 3')

    def joined(task, split):
        return torch.cat([result.context.activations(s, task, split) for s in range(5)], 1).numpy()

    theirs = PCA(3).fit(torch.cat([torch.tensor(joined(task, "train")) for task in range(5)]))
    scores = torch.tensor(theirs.transform(joined(0, "test")))
    halves = torch.cat([scores, -scores], 1).relu()
    halves = halves[:, halves.any(0)]
    cosines = torch.cosine_similarity(halves[:, :, None], result.latents(0)[:, None], dim=0)
    assert cosines.amax(1).min() > 0.999 and result.features.stability.notna().all()


def test_log_likelihood_is_minus_the_cross_entropy(tmp_path):
    study = planted.study(
        planted.damaged("drift"), scenario="task", metric="log-likelihood", dictionary=planted.QUICK
    )
    result = cl_interp.run(study, tmp_path / "nats")
    inputs, labels = study.tasks[0].test.tensors
    before, after = (
        nn.functional.cross_entropy(net(inputs)[:, :2], labels).item() for net in study.checkpoints
    )
    (account,) = result.summary["accounts"]
    assert account["causes"]["drift"] == pytest.approx(after - before, abs=0.005)
    assert "nats" in result.sections[0].finding
    (tmp_path / "points").mkdir()
    other = {name: x for name, x in result.summary.items() if name != "metric"}
    (tmp_path / "points/summary.json").write_text(json.dumps(other))
    with pytest.raises(InputError, match="same `metric`"):
        cl_interp.compare([tmp_path / "nats", tmp_path / "points"])


def test_a_checkpoints_position_is_not_its_task(tmp_path):
    first, midway, last = planted.Net(), planted.damaged("competition"), planted.damaged("shift")
    shuffled = [
        Checkpoint(last, task=1, step=200),
        Checkpoint(first, task=0),
        Checkpoint(midway, task=1, step=50),
    ]
    study = replace(planted.study(last, tasks=planted.tasks(100, 100)), checkpoints=shuffled)
    context, (inputs, labels) = cl_interp.record(study, tmp_path), study.tasks[0].test.tensors
    assert torch.equal(context.right(1, 0), last(inputs).argmax(1) == labels)
    assert torch.equal(context.right(2, 0), midway(inputs).argmax(1) == labels)
    assert cl_interp.Context.open(tmp_path).manifest.checkpoints[2].step == 50
    with pytest.raises(InputError, match="own `step`"):
        replace(study, checkpoints=[*shuffled, Checkpoint(last, task=1, step=50)])


def test_a_sites_axes_can_be_given(tmp_path):
    study = replace(pictures.trained(pictures.convnet), sites=["0"], tokens="all")
    maps = study.checkpoints[0].eval()[0](study.tasks[0].test.tensors[0]).detach()
    for axis in (1, 3):
        context = cl_interp.record(replace(study, axes={"0": Axes(channels=axis)}), tmp_path)
        (stored,) = context.batches(0, 0, "test", "0")
        torch.testing.assert_close(stored, maps.movedim(axis, 3).flatten(1, 2), atol=5e-3, rtol=0)
