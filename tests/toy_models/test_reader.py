from dataclasses import replace

import pytest
import torch
from torch import nn

from cl_interp.errors import InputError
from toy_models.reader import cross_entropy, expected_loss, random_reader, silent_loss, squared_loss
from toy_models.tasks import Task, random_task, sample, seeded
from toy_models.training import Training, learn, learn_in_turn


def test_moments_match_a_large_sample():
    task = random_task(torch.tensor([0.0, 0.05, 0.4, 1.0]), seeded(0), outputs=2)
    f = sample(task.density, 400_000, seeded(1))
    assert not f[:, 0].any()
    torch.testing.assert_close((f > 0).float().mean(0), task.density, atol=3e-3, rtol=0)
    torch.testing.assert_close(f.T @ f / len(f), task.second_moment, atol=2e-3, rtol=0)
    torch.testing.assert_close(
        f.T @ f @ task.weights / len(f), task.cross_moment, atol=2e-3, rtol=0
    )


def test_importance_is_the_length_of_a_features_weights():
    importance = torch.tensor([1.0, 0.5, 0.1])
    task = random_task(torch.full((2, 3), 0.2), seeded(0), importance, outputs=4)
    torch.testing.assert_close(task.weights.norm(dim=-1), importance.expand(2, 3))


def test_the_exact_losses_match_sampled_ones():
    task = random_task(torch.full((10,), 0.2), seeded(0), outputs=2)
    reader = random_reader(10, 4, seeded(1), outputs=2, depth=3)
    f = sample(task.density, 200_000, seeded(2))
    silent = replace(reader, embedding=0 * reader.embedding)
    assert abs(expected_loss(reader, task, 0) / squared_loss(reader, task, 0, f) - 1) < 0.02
    assert abs(silent_loss(task) / squared_loss(silent, task, 0, f) - 1) < 0.02


def test_training_matches_torchs_own_layers_loss_and_optimiser():
    task = random_task(torch.ones(7), seeded(0), outputs=3)
    reader = random_reader(7, 5, seeded(1), outputs=3, depth=2, relu=True)
    training = Training(
        steps=20, rate=0.3, loss="cross-entropy", learn_probes=True, weight_decay=0.01, examples=64
    )
    layers = [nn.Linear(a, b, bias=False) for a, b in [(7, 5), (5, 5), (5, 3)]]
    weights = [reader.embedding.T, reader.layers[0].T, reader.probe(0)]
    for layer, weight in zip(layers, weights, strict=True):
        layer.weight.data = weight.clone()
    network = nn.Sequential(layers[0], nn.ReLU(), *layers[1:])
    optimiser = torch.optim.SGD(network.parameters(), lr=0.3, weight_decay=0.01)
    f = sample(task.density, 64, seeded(0))
    for _ in range(20):
        optimiser.zero_grad()
        nn.functional.cross_entropy(network(f), (f @ task.weights).argmax(1)).backward()
        optimiser.step()
    trained = learn(reader, task, 0, training)[-1]
    torch.testing.assert_close(trained.encode(f) @ trained.probe(0).T, network(f))


def test_tied_classes_share_the_label():
    task, reader = Task(torch.ones(2), torch.eye(2)), random_reader(2, 2, seeded(0), outputs=2)
    f = torch.ones(1, 2)
    expected = nn.functional.cross_entropy(reader.encode(f) @ reader.probe(0).T, f / 2)
    torch.testing.assert_close(cross_entropy(reader, task, 0, f), expected)


@pytest.mark.parametrize("until", [None, 0.01])
def test_a_network_in_a_batch_trains_as_it_would_alone(until):
    task = random_task(torch.full((3, 8), 0.3, dtype=torch.float64), seeded(0))
    reader = random_reader(8, 4, seeded(1), depth=3, residual=True, dtype=torch.float64)
    training = Training(steps=15, rate=0.1, learn_probes=True, until=until)
    together = learn(reader, task, 0, training)[-1]
    for i in range(3):
        alone = learn(reader, Task(task.density[i], task.weights[i]), 0, training)[-1]
        torch.testing.assert_close(together.directions[i], alone.directions)
        torch.testing.assert_close(together.probes[i], alone.probes)


def test_each_of_many_tasks_is_learned_and_moves_only_its_own_probe():
    generator = seeded(0)
    tasks = [random_task(torch.full((12,), 0.2), generator) for _ in range(4)]
    start = random_reader(12, 4, generator, probes=4)
    checkpoints = learn_in_turn(start, tasks, Training(steps=100, learn_probes=True))
    for i, (before, after) in enumerate(zip([start, *checkpoints], checkpoints, strict=False)):
        assert expected_loss(after, tasks[i], i) < 1e-4
        assert (before.probes != after.probes).flatten(1).any(1).tolist() == [
            j == i for j in range(4)
        ]


TASK, READER = random_task(torch.full((4,), 0.5), seeded(0)), random_reader(4, 2, seeded(0))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: Task(torch.tensor([1.5]), torch.ones(1, 1)), "from 0 to 1"),
        (lambda: Training(loss="hinge"), "cross-entropy"),
        (lambda: Training(steps=0), "above 0"),
        (lambda: random_reader(4, 2, seeded(0), depth=0), "at least 1"),
        (lambda: learn(READER, TASK, 0, Training(rate=1e3)), "Lower `rate`"),
        (lambda: learn(READER, TASK, 0, Training(loss="cross-entropy")), "2 outputs"),
        (
            lambda: learn_in_turn(random_reader(4, 2, seeded(0), probes=2), [TASK] * 3, Training()),
            "2 probes",
        ),
        (
            lambda: expected_loss(random_reader(4, 2, seeded(0), depth=2, relu=True), TASK, 0),
            "ReLU",
        ),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(InputError, match=message):
        mistake()
