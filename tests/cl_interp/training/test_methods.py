"""Each method's defining property."""

import copy
import math
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from cl_interp import InputError
from cl_interp.training import (
    EWC,
    L2,
    ContinualBackprop,
    DarkReplay,
    FeatureDistillation,
    FTLEPenalty,
    GMixup,
    HoldFeatures,
    L2Init,
    LwF,
    Mixup,
    Replay,
    Ridge,
    Schedule,
    Spectral,
    train,
)
from cl_interp.training.penalties import fisher
from tests.cl_interp.training.blobs import QUICK, accuracy, flat, learner, network, tasks, trained


def penalty(method, of):
    return method.loss(of, of.inputs, of.targets) - of.loss(of.inputs, of.targets)


def second_task(method, model, scenario="class"):
    first, second = (learner(model.eval(), task, scenario) for task in (0, 1))
    method.begin(first)
    method.end(first)
    method.begin(second)
    return second


@torch.no_grad()
def move(model, step):
    nn.utils.vector_to_parameters(flat(model) + step, model.parameters())


def jacobian(model, inputs):
    outputs = model(inputs).flatten()
    rows = (torch.autograd.grad(y, [*model.parameters()], retain_graph=True) for y in outputs)
    return torch.stack([torch.cat([part.flatten() for part in row]) for row in rows])


def test_replay_keeps_a_quota_of_each_old_class_and_with_it_the_task():
    study = trained(Replay(5))
    labels = torch.cat([task.train.tensors[1] for task in study.tasks])
    assert [labels[ids].bincount().tolist() for ids in study.replay] == [[], [5] * 2, [5] * 4]
    assert accuracy(study, 0) > 0.8 > 0.3 > accuracy(trained(), 0)


@pytest.mark.parametrize("method", [Replay(0), DarkReplay(0), Spectral(0)], ids=repr)
def test_an_empty_buffer_is_plain_training(method):
    study = trained(method)
    assert study.replay is None
    assert torch.equal(flat(study.checkpoints[-1]), flat(trained().checkpoints[-1]))


def test_dark_replay_holds_every_logit_of_the_kept_images():
    method, model = DarkReplay(4, alpha=3.0, beta=0.0), network()
    second = second_task(method, model)
    assert abs(penalty(method, second)) < 1e-6
    model[-1].bias.data[5] += 2  # a class still to come
    assert_close(penalty(method, second), torch.tensor(3 * 2**2 / 6))
    assert accuracy(trained(DarkReplay(5, alpha=0.0)), 0) > 0.8


def test_the_spectral_penalty_is_the_drift_in_the_kernels_leading_modes():
    method, model = Spectral(3, modes=4, strength=2.0), network()
    second = second_task(method, model)
    kept = tasks()[0].train.tensors[0][method.replayed()]
    modes, before = torch.linalg.svd(jacobian(model, kept)).U[:, :4], model(kept).detach()
    move(model, 0.1 * torch.randn_like(flat(model)))
    drift = (model(kept) - before).flatten()
    expected = 2 / 4 * (drift @ modes).square().sum()
    assert_close(penalty(method, second), expected, rtol=0.02, atol=0)
    assert expected < 0.9 * 2 / 4 * drift.square().sum()


def test_l2_is_weight_decay_under_sgd():
    plain = Schedule(2, 20, 0.1, weight_decay=0.0, optimizer=torch.optim.SGD)
    decayed = trained(schedule=replace(plain, weight_decay=0.05))
    assert_close(
        flat(trained(L2(0.05), schedule=plain).checkpoints[-1]), flat(decayed.checkpoints[-1])
    )


def test_l2_init_pulls_toward_the_first_weights_in_every_task():
    method, model = L2Init(0.5), network()
    method.begin(learner(model, 0))
    move(model, step := 0.1 * torch.randn_like(flat(model)))
    method.begin(second := learner(model, 1))
    assert_close(penalty(method, second), 0.25 * step.square().sum())


def test_ridge_reaches_ridge_regression_about_the_tasks_starting_weights():
    torch.manual_seed(0)
    schedule = Schedule(400, 60, 0.05, weight_decay=0.0, criterion="squared")
    study = train(
        nn.Linear(8, 4), tasks(2), scenario="class", method=Ridge(20.0), schedule=schedule
    )
    start, end = (torch.cat([m.weight.T, m.bias[None]]).detach() for m in study.checkpoints)
    inputs, labels = study.tasks[1].train.tensors
    x = nn.functional.pad(inputs, (0, 1), value=1)
    step = torch.linalg.solve(x.T @ x + 20 * torch.eye(9), x.T @ (torch.eye(4)[labels] - x @ start))
    assert_close(end, start + step, atol=1e-3, rtol=0)


@pytest.mark.parametrize("criterion", ["cross-entropy", "squared"])
def test_fisher_information_matches_a_linear_models_closed_form(criterion):
    torch.manual_seed(0)
    first = learner(nn.Linear(8, 6, bias=False), criterion=criterion)
    image = first.inputs[:1] / 2
    p = first.logits(image).softmax(1)[0].detach()
    variance = p * (1 - p) if criterion == "cross-entropy" else torch.ones(2)
    expected = nn.functional.pad(variance, (0, 4))[:, None] * image.square()
    assert_close(fisher(first, image.expand(1500, -1)).view(6, 8), expected, rtol=0.15, atol=0)


def test_ewc_holds_the_weights_that_the_old_task_used():
    method, model = EWC(images=16), network()
    second = second_task(method, model, "task")
    model[-1].weight.data[2:] += 1
    assert penalty(method, second) == 0
    model[-1].weight.data[0] += 1
    assert penalty(method, second) > 1


@pytest.mark.parametrize("scenario", ["task", "class"])
def test_lwf_holds_the_old_outputs_on_the_new_images(scenario):
    method, model = LwF(), network()
    second = second_task(method, model, scenario)
    then = (model(second.inputs)[:, :2] / 2).softmax(1).detach()
    model[-1].bias.data[2:] += 3

    def held():
        new = torch.nn.functional.cross_entropy(model(second.inputs)[:, 2:4], second.targets - 2)
        return method.loss(second, second.inputs, second.targets) - new

    assert abs(held()) < 1e-6
    model[-1].bias.data[0] += 3
    now = (model(second.inputs)[:, :2] / 2).softmax(1)
    assert_close(held(), (then * (then / now).log()).sum(1).mean())


def test_held_features_are_penalised_for_moving_and_the_others_are_free():
    model, axes = network(unit=torch.nn.Identity), torch.eye(16)
    skewed = torch.stack([axes[0], 5 * axes[0] + axes[1], axes[1]])
    some, every = HoldFeatures(skewed, 2.0), FeatureDistillation(2.0)
    second, _ = second_task(some, model), second_task(every, model)
    variance = model[:-1](second.inputs).var(0, correction=0).sum()
    model[2].bias.data[5] += 3
    assert abs(penalty(some, second)) < 1e-5
    model[2].bias.data[1] += 4
    assert_close(penalty(some, second), 2 * 16 / variance)
    assert_close(penalty(every, second), 2 * 25 / variance)


def test_holding_features_keeps_them_in_place_when_a_task_is_learned_again():
    first = trained(scenario="task").checkpoints[0]
    inputs = tasks()[1].test.tensors[0]
    direction = first[-1].weight.data[:1] - first[-1].weight.data[1:2]

    def moved(method):
        study = train(first, tasks(2), scenario="task", method=method, schedule=QUICK, start=1)
        assert torch.equal(flat(study.checkpoints[0]), flat(first)) and accuracy(study, 1, 1) > 0.9
        return ((study.checkpoints[1][:-1](inputs) - first[:-1](inputs)) @ direction.T).norm()

    assert moved(HoldFeatures(direction, 10.0)) < moved(None) / 4


def test_directions_that_do_not_fit_are_refused():
    with pytest.raises(InputError, match="at least one direction"):
        HoldFeatures(torch.zeros(0, 16))
    with pytest.raises(InputError, match="width 3"):
        trained(HoldFeatures(torch.ones(1, 3)))
    with pytest.raises(InputError, match="`start` is 3"):
        trained(start=3)


def test_mixup_mixes_inputs_and_targets_alike():
    second, targets = learner(network(), 1), torch.arange(4).repeat(50)
    mixed, goals = Mixup().mix(second, torch.eye(4)[targets], targets)
    assert_close(mixed, goals)
    assert 0.6 < (goals.amax(1) < 0.999).float().mean() < 0.9


def test_mixup_within_classes_moves_the_inputs_but_not_the_targets():
    second, targets = learner(network(), 1), torch.tensor([0, 1] * 20 + [3])
    inputs = torch.stack([targets, torch.arange(41)], 1).float()
    mixed, goals = Mixup(same_class=True).mix(second, inputs, targets)
    assert_close(goals, torch.eye(4)[targets])
    assert_close(mixed[:, 0], inputs[:, 0])
    assert (mixed[:-1, 1] != inputs[:-1, 1]).all()


@given(st.floats(0, 1), st.floats(0.1, 0.3))
def test_g_mixup_raises_the_target_of_a_mixture_within_a_class(m, amplification):
    first, second, ratios = torch.tensor([2, 2]), torch.tensor([2, 3]), torch.full([2], m)
    alpha, method = amplification * min(m, 1 - m), GMixup(amplification=amplification)
    squared, smoothed = (
        method.goals(learner(network(), 1, "task", x), first, second, ratios)
        for x in ("squared", "cross-entropy")
    )
    assert_close(squared, torch.tensor([[0, 0, 1 + alpha, 0], [0, 0, m, 1 - m]]))
    own, between = min(0.95 + alpha, 1), 0.05 + 0.9 * m
    assert_close(smoothed, torch.tensor([[0, 0, own, 1 - own], [0, 0, between, 1 - between]]))


def test_the_ftle_penalty_is_the_squared_log_of_the_largest_stretch():
    model = nn.Sequential(nn.Linear(8, 3), nn.Linear(3, 6))
    first = replace(learner(model), epoch=4)
    expected = 0.05 * 4 * torch.linalg.matrix_norm(model[0].weight, 2).log() ** 2
    found = penalty(FTLEPenalty(), first)
    assert_close(found, expected, atol=1e-6, rtol=1e-3)
    ours, exact = (torch.autograd.grad(x, model[0].weight)[0] for x in (found, expected))
    assert_close(ours, exact, atol=1e-4, rtol=1e-2)
    assert model.training


def test_continual_backprop_renews_the_least_useful_mature_unit_and_disturbs_nothing():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 4), nn.ReLU(), nn.Linear(4, 6))
    model[0].bias.data[2] = -100
    method, first, before = (
        ContinualBackprop(rate=0.25, maturity=3),
        learner(model),
        copy.deepcopy(model),
    )
    method.begin(first)
    for _ in range(4):
        assert torch.equal(flat(model), flat(before))
        model(first.inputs)
        method.stepped(first)
    method.end(first)
    assert (model[0].weight != before[0].weight).any(1).tolist() == [False, False, True, False]
    assert model[:2](first.inputs)[:, 2].max() > 0
    assert_close(model(first.inputs), before(first.inputs))
    assert not model[2]._forward_pre_hooks


def test_continual_backprop_learns_and_needs_a_hidden_layer():
    assert accuracy(trained(ContinualBackprop(rate=0.01, maturity=5)), 2) > 0.9
    with pytest.raises(InputError, match="`layers`"):
        train(nn.Linear(8, 6), tasks(), scenario="class", method=ContinualBackprop())


def test_the_manuals_new_method_works():
    manual = (Path(__file__).parents[3] / "docs" / "training.md").read_text("utf-8")
    names = {}
    exec(manual.split("## Adding a method")[1].split("```python")[1].split("```")[0], names)

    def moved(method):
        first, *_, last = trained(method, "task", QUICK).checkpoints
        inputs = tasks()[2].train.tensors[0]
        return math.dist(*(model[:-1](inputs).norm(dim=1).tolist() for model in (first, last)))

    assert moved(names["HoldNorms"](10)) < moved(None) / 2
