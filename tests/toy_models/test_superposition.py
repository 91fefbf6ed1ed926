import torch

from cl_interp.features.geometry import strength
from toy_models import superposition
from toy_models.tasks import seeded


def test_sparse_features_are_stored_in_superposition_and_dense_ones_are_not():
    density = torch.tensor([1.0, 0.03])
    (path,) = superposition.learn_in_turn(8, 3, density, seeded(0), tasks=1)
    dense, sparse = (strength(path[-1].directions) > 0.7).sum(1)
    assert dense == 3
    assert sparse >= 6


def test_nothing_is_forgotten_when_old_outputs_leave_the_loss():
    density = torch.tensor([0.1])
    first, second = superposition.learn_in_turn(
        6, 3, density, seeded(0), tasks=2, steps=200, score_absent=False
    )
    fate = superposition.first_task(first[-1], second[-1], 6, density, seeded(1))
    assert fate["score_before"].mean() > 0.7
    assert torch.equal(fate["score_after"], fate["score_before"])
    assert (fate["capacity_after"] < fate["capacity_before"]).all()


def test_dense_newcomers_hold_old_outputs_down_in_place_of_a_bias():
    density = torch.tensor([0.5, 0.03])
    first, second = superposition.learn_in_turn(16, 8, density, seeded(0), tasks=2)
    old, new = second[-1].directions.split(16, dim=1)
    held_down = (old @ new.mT).sum(-1).mean(-1) * density / 2
    fate = superposition.first_task(first[-1], second[-1], 16, density, seeded(1))
    assert held_down[0] < -0.3 and fate["score_after"][0].median() < -1
    assert held_down[1].abs() < 0.05 and fate["score_after"][1].abs().max() < 0.1


def test_a_crowded_model_forgets_more():
    table = superposition.sweep(ratios=[0.25, 2.0], densities=[0.1], followed=16, steps=200)
    scores = table[table.after == 1].groupby("ratio")[["score_before", "score_after"]].mean()
    assert (scores.score_before > 0.8).all()
    assert scores.score_after[0.25] > 0.6 > 0.2 > scores.score_after[2.0]
