"""Gradient descent on a batch of readers, task after task. No network's step depends on another."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from cl_interp.errors import InputError, require_one_of
from toy_models.reader import Reader, cross_entropy, expected_loss, squared_loss
from toy_models.tasks import Task, sample, seeded

LOSSES = ("squared", "cross-entropy")
LONGEST_STEP = 0.2
"""A bound on steps sized by the loss, which would leap where the gradient nearly vanishes."""


@dataclass(frozen=True, kw_only=True)
class Training:
    """How each task is learned."""

    steps: int = 200
    rate: float = 1.0
    """The learning rate; with `until`, the share of the loss that each step aims to remove."""
    until: Tensor | float | None = None
    """A loss at which each network stops. Steps are then sized by the loss (Polyak's rule), so that
    networks of any depth learn at one pace and end at one loss."""
    loss: str = "squared"
    """One of `LOSSES`."""
    learn_probes: bool = False
    weight_decay: float = 0.0
    examples: int = 512
    """The size of the training set. A linear network under squared loss needs none: it descends
    the exact expected loss."""
    seed: int = 0

    def __post_init__(self) -> None:
        require_one_of("loss", self.loss, LOSSES)
        if min(self.steps, self.rate, self.examples) <= 0:
            raise InputError("`steps`, `rate` and `examples` must be above 0.")


def learn(
    reader: Reader, task: Task, probe: int, training: Training, every: int | None = None
) -> list[Reader]:
    """The network at the start, after every `every` steps if that is given, and at the end."""
    objective = _objective(reader, task, probe, training)
    reader = _with_batch(reader, objective(reader).shape)
    path = [reader]
    for step in range(1, training.steps + 1):
        reader, loss = _step(reader, objective, training)
        if not loss.isfinite().all():
            raise InputError(f"Training diverged at step {step}. Lower `rate` ({training.rate}).")
        arrived = training.until is not None and bool((loss <= 1.001 * training.until).all())
        if arrived or step == training.steps:
            break
        if every and step % every == 0:
            path.append(reader)
    return [*path, reader]


def learn_in_turn(reader: Reader, tasks: Sequence[Task], training: Training) -> list[Reader]:
    """The checkpoint after each task. Task `i` is read by probe `i`, or by the only probe."""
    probes = reader.probes.shape[-3]
    if probes not in (1, len(tasks)):
        raise InputError(f"There are {probes} probes for {len(tasks)} tasks. Give 1, or one each.")
    checkpoints = []
    for index, task in enumerate(tasks):
        own = replace(training, seed=training.seed + index)
        reader = learn(reader, task, index % probes, own)[-1]
        checkpoints.append(reader)
    return checkpoints


def _objective(
    reader: Reader, task: Task, probe: int, training: Training
) -> Callable[[Reader], Tensor]:
    if training.loss == "squared" and reader.linear:
        return partial(expected_loss, task=task, probe=probe)
    features = sample(task.density, training.examples, seeded(training.seed))
    loss = squared_loss if training.loss == "squared" else cross_entropy
    return partial(loss, task=task, probe=probe, features=features)


def _with_batch(reader: Reader, batch: torch.Size) -> Reader:
    """Give every network weights of its own, where a sweep began from shared ones."""
    embedding, *layers = (w.expand(*batch, -1, -1) for w in (reader.embedding, *reader.layers))
    probes = reader.probes.expand(*batch, -1, -1, -1)
    return replace(reader, embedding=embedding, layers=tuple(layers), probes=probes)


def _step(
    reader: Reader, objective: Callable[[Reader], Tensor], training: Training
) -> tuple[Reader, Tensor]:
    """The network after one step, and its loss before."""

    def rebuilt(weights: list[Tensor]) -> Reader:
        *matrices, probes = weights if training.learn_probes else [*weights, reader.probes]
        return replace(reader, embedding=matrices[0], layers=tuple(matrices[1:]), probes=probes)

    learned = [reader.embedding, *reader.layers, *[reader.probes] * training.learn_probes]
    weights = [w.detach().requires_grad_() for w in learned]
    with torch.enable_grad():
        loss = objective(rebuilt(weights))
        gradients = torch.autograd.grad(loss.sum(), weights)
    loss = loss.detach()
    rate = torch.full_like(loss, training.rate)
    if training.until is not None:
        slope = torch.stack([g.flatten(loss.ndim).square().sum(-1) for g in gradients]).sum(0)
        fall = torch.minimum(rate * loss, loss - training.until).relu()
        rate = torch.where(slope > 0, torch.minimum(fall / slope, LONGEST_STEP / slope.sqrt()), 0)
    moved = [
        w - rate.view(loss.shape + (1,) * (w.ndim - loss.ndim)) * (g + training.weight_decay * w)
        for w, g in zip(learned, gradients, strict=True)
    ]
    return rebuilt(moved), loss
