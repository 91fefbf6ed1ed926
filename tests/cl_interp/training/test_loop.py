from dataclasses import replace
from functools import partial

import pytest
import torch

from cl_interp import InputError
from cl_interp.training import (
    EWC,
    DarkReplay,
    L2Init,
    LwF,
    Method,
    Replay,
    Schedule,
    Spectral,
    train,
    train_stream,
)
from tests.cl_interp.training.blobs import QUICK, accuracy, flat, learner, network, tasks, trained


@pytest.mark.parametrize("criterion", ["cross-entropy", "squared"])
@pytest.mark.parametrize("scenario", ["task", "class", "domain"])
def test_each_checkpoint_has_learned_its_task(scenario, criterion):
    study = trained(scenario=scenario, schedule=replace(QUICK, criterion=criterion))
    assert min(accuracy(study, task, task) for task in range(3)) > 0.9


def test_a_seed_fixes_the_run_and_the_callers_state_is_untouched():
    model, data = network(), tasks()
    weights, state = flat(model), torch.get_rng_state()
    runs = [train(model, data, scenario="class", schedule=QUICK, seed=s) for s in (1, 1, 2)]
    first, again, other = (flat(run.checkpoints[-1]) for run in runs)
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert torch.equal(flat(model), weights) and torch.equal(torch.get_rng_state(), state)


def test_old_heads_stay_frozen_in_the_task_scenario_even_under_weight_decay():
    study = trained(scenario="task", schedule=replace(QUICK, weight_decay=1.0))
    first, last = study.checkpoints[0], study.checkpoints[-1]
    assert torch.equal(first[-1].weight[:2], last[-1].weight[:2])
    assert torch.equal(first[-1].bias[:2], last[-1].bias[:2])
    assert not torch.equal(first[-1].weight[4:], last[-1].weight[4:])


@pytest.mark.parametrize(("scenario", "columns"), [("task", slice(2, 4)), ("class", slice(0, 4))])
def test_losses_cover_the_scenarios_outputs_alone(scenario, columns):
    one, squared = (learner(network(), 1, scenario, x) for x in ("cross-entropy", "squared"))
    logits, own = one.model(one.inputs)[:, columns], one.targets - columns.start
    errors = logits - torch.eye(logits.shape[1])[own]
    expected = torch.nn.functional.cross_entropy(logits, own)
    torch.testing.assert_close(one.loss(one.inputs, one.targets), expected)
    torch.testing.assert_close(
        squared.loss(one.inputs, one.targets), errors.square().sum(1).mean() / 2
    )


@pytest.mark.parametrize(
    "method",
    [Method(), Replay(3), DarkReplay(3), Spectral(3), EWC(images=8), LwF(), L2Init()],
    ids=repr,
)
def test_a_stopped_run_resumes_to_the_same_weights(method, tmp_path):
    schedule = replace(QUICK, epochs=2)
    whole = trained(method, schedule=schedule, out=tmp_path)
    (tmp_path / "task_2.safetensors").unlink()
    batches, loss = [], type(method).loss

    def counting(*given):
        batches.append(1)
        return loss(*given)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(method), "loss", counting)
        resumed = trained(method, schedule=schedule, out=tmp_path)
    assert len(batches) == 2 * 3
    assert torch.equal(flat(whole.checkpoints[-1]), flat(resumed.checkpoints[-1]))
    assert whole.replay == resumed.replay


def test_another_runs_checkpoints_are_refused_and_kept(tmp_path):
    def run(method, momentum):
        optimizer = partial(torch.optim.SGD, momentum=momentum)
        trained(method, schedule=Schedule(1, optimizer=optimizer), out=tmp_path)

    run(Replay(2), 0.9)
    saved = (tmp_path / "task_0.safetensors").read_bytes()
    run(Replay(2), 0.9)
    for other in [(Replay(3), 0.9), (Replay(2), 0.5)]:
        with pytest.raises(InputError, match="not from this training run"):
            run(*other)
    assert (tmp_path / "task_0.safetensors").read_bytes() == saved


def test_another_activation_or_augmentation_is_another_run(tmp_path):
    def run(activation, augment):
        torch.manual_seed(0)
        inputs = tasks()[0].train.tensors[0].shape[1]
        model = torch.nn.Sequential(torch.nn.Linear(inputs, 8), activation, torch.nn.Linear(8, 6))
        train(model, tasks(), scenario="class", schedule=Schedule(1, augment=augment), out=tmp_path)

    for _ in range(2):
        run(torch.nn.ReLU(), lambda x: x + 1)
    for other in [(torch.nn.Tanh(), lambda x: x + 1), (torch.nn.ReLU(), lambda x: x - 1)]:
        with pytest.raises(InputError, match="not from this training run"):
            run(*other)


def test_mistakes_are_named():
    with pytest.raises(InputError, match="diverged"):
        trained(
            schedule=Schedule(learning_rate=1e9, optimizer=torch.optim.SGD, criterion="squared")
        )
    with pytest.raises(InputError, match="'squared'"):
        Schedule(criterion="square")
    with pytest.raises(InputError, match="epochs"):
        Schedule(epochs=0)
    with pytest.raises(InputError, match="per_class"):
        Replay(-1)


def test_a_stream_trains_in_place_and_may_be_longer_than_a_study():
    model, (inputs, labels) = network(2), tasks()[0].train.tensors
    flipping = ((inputs, (labels + task) % 2) for task in range(3))
    for learned in train_stream(model, flipping, 2, schedule=replace(QUICK, epochs=30)):
        assert (model(inputs).argmax(1) == learned.targets).float().mean() > 0.9
    *_, last = train_stream(model, [(inputs, labels)] * 201, 2, schedule=Schedule(1))
    assert (last.task, int(last.ids[0])) == (200, 200 * len(inputs))
