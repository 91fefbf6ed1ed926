from types import SimpleNamespace

import pandas as pd
import pytest
import torch

from cl_interp.features.fates import FATES
from cl_interp.features.geometry import capacity, drift_angle, strength
from toy_models import bridge


@pytest.fixture(scope="module")
def toy():
    return bridge.planted()


def accuracy(toy, checkpoint):
    task = toy.study.tasks[0]
    inputs, labels = task.test.tensors
    logits = toy.study.checkpoints[checkpoint](inputs)[:, : len(task.classes)]
    return float((logits.argmax(1) == labels).double().mean())


@pytest.mark.parametrize("seed", range(3))
def test_each_planted_fate_is_clear(seed):
    toy = bridge.planted(seed)
    rms = torch.stack([task.train.tensors[0].square().mean(0).sqrt() for task in toy.study.tasks])
    before, after = (toy.directions * rms.amax(0)[:, None, None]).unbind(1)
    table = pd.DataFrame(
        {
            "strength": strength(after) / strength(before),
            "capacity": capacity(after) / capacity(before),
            "drift": drift_angle(before, after),
        },
        index=toy.fates,
    ).round(3)
    assert set(toy.fates) == set(FATES)
    assert (strength(before) > 0).sum() > 1.9 * before.shape[1]
    rules = {
        "kept": "strength == 1 and drift == 0 and capacity > 0.8",
        "faded": "0.2 < strength < 0.5 and drift == 0",
        "overlapped": "strength == 1 and drift == 0 and capacity < 0.5",
        "misaligned": "strength == 1 and drift > 30",
        "deleted": "strength == 0",
        "new": "1 / strength == 0",
    }
    for fate, rule in rules.items():
        assert table.loc[fate].eval(rule).all(), fate


@pytest.mark.parametrize("build", [bridge.planted, bridge.trained])
def test_the_toys_forget_and_their_true_causes_sum_to_that(build):
    toy = build()
    assert accuracy(toy, 0) > 0.95 > 0.7 > accuracy(toy, 1)
    assert sum(toy.causes.values()) == pytest.approx(accuracy(toy, 0) - accuracy(toy, 1), abs=1e-3)


def result_of(toy, chosen, spoil=lambda directions, latents, fates: None):
    """What a perfect pipeline would return for these features, at a scale of its own."""
    directions = 3 * toy.directions[chosen]
    latents, fates = (
        toy.study.tasks[0].test.tensors[0][:, chosen] / 3,
        [toy.fates[i] for i in chosen],
    )
    spoil(directions, latents, fates)
    rows = {"feature": range(len(chosen)), "fate": fates, "checkpoint": 1, "after": 1}
    return SimpleNamespace(
        directions=lambda task, site: directions,
        latents=lambda task, site: latents,
        features=pd.DataFrame(rows),
        summary={"accounts": [{"causes": toy.causes}]},
    )


def test_a_shuffled_truth_scores_full_marks(toy):
    order = torch.randperm(120, generator=torch.Generator().manual_seed(0))
    score = bridge.score(toy, result_of(toy, order))
    assert (score.recovered, score.right_fate) == (1, 1)
    assert score.features.match.tolist() == order.argsort().tolist()


def test_missing_wrong_and_misjudged_features_each_count(toy):
    def spoil(directions, latents, fates):
        directions[0, 1] *= -1
        latents[:, 1] = latents[:, 1].roll(1)
        latents[:, 2] = 0
        fates[3] = "faded"

    score = bridge.score(toy, result_of(toy, torch.arange(110), spoil))
    assert score.recovered == pytest.approx(107 / 120)
    assert score.right_fate == pytest.approx(106 / 120)
    assert (score.features.found_fate == "missed").sum() == 13
