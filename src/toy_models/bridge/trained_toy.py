"""A toy that gradient descent trained task after task, with nothing planted."""

from collections.abc import Sequence

import torch
from torch.nn.functional import one_hot

from cl_interp.features.blame import class_readouts
from cl_interp.features.coordinates import compare_coordinates
from cl_interp.features.fates import changes, fates
from toy_models.bridge.toy import Toy, as_study
from toy_models.reader import Reader, random_reader
from toy_models.tasks import Task, seeded
from toy_models.training import Training, learn_in_turn

FEATURES, WIDTH, CLASSES, ACTIVE = 120, 48, 20, 4


def trained(seed: int = 0, loss: str = "squared") -> Toy:
    """A two-layer linear network, 120 features in 48 dimensions, with one head for two domains.

    A third of the features fire in the first domain alone and a third in the second alone. The
    rest fire in both, and half of those stand for another class in the second. Cross-entropy makes
    the harder toy: it pulls the features of one class together.
    """
    generator = seeded(seed)
    index = torch.arange(FEATURES)
    sixth, label = 6 * index // FEATURES, index % CLASSES
    frequency = 0.6 + 0.8 * torch.rand(FEATURES, generator=generator)
    designs = [(sixth < 4, label), (sixth >= 2, (label + (sixth == 3)) % CLASSES)]
    tasks = [
        Task(ACTIVE * frequency * used / used.sum(), one_hot(labels).float())
        for used, labels in designs
    ]
    start = random_reader(FEATURES, WIDTH, generator, outputs=CLASSES, depth=2)
    rate = 0.5 if loss == "squared" else 1.0
    training = Training(
        loss=loss, learn_probes=True, steps=300, rate=rate, examples=2048, seed=seed
    )
    readers = learn_in_turn(start, tasks, training)
    return Toy(as_study(readers, tasks, generator), readers, _true_fates(readers, tasks))


def _true_fates(readers: Sequence[Reader], tasks: Sequence[Task]) -> list[str]:
    """The pipeline's rule without noise, on the true directions for latents of unit RMS."""
    power = torch.stack([task.second_moment.diagonal() for task in tasks]).mean(0)
    directions = torch.stack([reader.directions for reader in readers]) * power.sqrt()[:, None]
    readouts = torch.stack([class_readouts(r.probe(0), torch.arange(CLASSES)) for r in readers])
    readouts = readouts[:, tasks[0].weights.argmax(1)]
    old = tasks[0].density > 0
    directions[1] /= compare_coordinates(directions[:, old], readouts[:, old]).scale
    judged = fates(changes(directions, readouts))
    return [fate if used else "new" for fate, used in zip(judged, old, strict=True)]
