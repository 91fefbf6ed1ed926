"""Recordings in which the later checkpoint is known: damaged in one way, or mere noise."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import normalize

import crosscoders
from benchmarks.controls.recording import Recording, Split


def _random() -> torch.Generator:
    return torch.Generator().manual_seed(0)


def _rotation(width: int, random: torch.Generator) -> Tensor:
    return torch.linalg.qr(torch.randn(width, width, generator=random)).Q


def _old(recording: Recording) -> Split:
    return recording.of_task(recording.train, 0)


def ends(recording: Recording) -> Recording:
    """The real first and last checkpoints."""
    return recording.with_later(lambda split: split.features[:, -1])


def turned_rigidly(recording: Recording) -> Recording:
    """The first checkpoint, rotated about the old task's mean."""
    mean = _old(recording).features[:, 0].mean(0)
    rotation = _rotation(len(mean), _random())
    return recording.with_later(lambda split: (split.features[:, 0] - mean) @ rotation + mean)


def span_removed(recording: Recording) -> Recording:
    """The first checkpoint, without the span of the old classes' means."""
    old = _old(recording)
    h, mean = old.features[:, 0], old.features[:, 0].mean(0)
    means = torch.stack([h[old.label == label].mean(0) - mean for label in old.label.unique()])
    span = torch.linalg.qr(means[1:].T).Q  # Centred means of equal classes sum to zero.
    return recording.with_later(
        lambda x: x.features[:, 0] - (x.features[:, 0] - mean) @ span @ span.T
    )


def mapped(recording: Recording, matrix: Tensor) -> Recording:
    """The last checkpoint's features times an invertible matrix, which its head undoes."""
    weight = recording.weights[-1] @ torch.linalg.inv(matrix.double()).T.float()
    return recording.with_later(lambda split: split.features[:, -1] @ matrix, weight)


def invertible(width: int) -> Tensor:
    """A random matrix whose singular values range from 0.1 to 10."""
    random = _random()
    return _rotation(width, random) * torch.logspace(-1, 1, width) @ _rotation(width, random)


def shuffled(recording: Recording) -> Recording:
    """The last checkpoint, with its features given to other images of the same task."""

    def change(split: Split) -> Tensor:
        features = split.features[:, -1].clone()
        for task in recording.tasks:
            rows = (split.label // recording.classes == task).nonzero()[:, 0]
            features[rows] = features[rows[torch.randperm(len(rows), generator=_random())]]
        return features

    return recording.with_later(change)


def with_outlier(recording: Recording) -> Recording:
    """One training image of the old task is 255 times as large, as if it had not been scaled."""
    features = recording.train.features.clone()
    features[(recording.train.label == 0).nonzero()[0]] *= 255
    return replace(recording, train=replace(recording.train, features=features))


def gaussian(recording: Recording) -> Recording:
    """One Gaussian with the features' mean and covariance. The real heads label it."""
    real, random = recording.train.features, _random()
    variances, axes = torch.linalg.eigh(real.flatten(1).T.cov().double())
    root = (axes * variances.clamp_min(0).sqrt()).T.float()

    def draw(split: Split) -> Split:
        noise = torch.randn(len(split.label), len(root), generator=random) @ root
        features, task = (
            real.mean(0) + noise.view_as(split.features),
            split.label // recording.classes,
        )
        logits = torch.einsum("nsw,sow->nso", features, recording.weights) + recording.bias
        by_task = logits.unflatten(2, (-1, recording.classes))
        own = by_task[torch.arange(len(task)), task, task].argmax(1)
        return Split(features, task * recording.classes + own, split.fine)

    return replace(recording, train=draw(recording.train), test=draw(recording.test))


def features_changed(recording: Recording, how: str) -> Recording:
    """The first checkpoint, with the latents that help its margin "deleted", "shrunk" to 15 to 30%,
    or "turned" by 75°, each its own way. They are those of a plain TopK autoencoder of the old
    task, which the pipeline never sees."""
    old, random = _old(recording), _random()
    config = crosscoders.Config(latents=128, k=6, steps=600, seed=12345)
    coder = crosscoders.train(old.features[:, :1], config)
    directions, head = coder.directions[:, 0], recording.weights[0, : recording.classes]
    contrast = head[old.label] - head.mean(0)
    helps = (coder.encode(old.features[:, :1]) * (contrast @ directions.T)).mean(0) > 0
    away = torch.randn(directions.shape, generator=random)
    away -= normalize(directions) * (away * normalize(directions)).sum(1, keepdim=True)
    away = normalize(away) * directions.norm(dim=1, keepdim=True)
    angle = torch.tensor(75.0).deg2rad()
    wanted = {
        "deleted": 0 * directions,
        "shrunk": (0.15 + 0.15 * torch.rand(len(directions), 1, generator=random)) * directions,
        "turned": angle.cos() * directions + angle.sin() * away,
    }[how]
    change = (wanted - directions) * helps[:, None]
    return recording.with_later(
        lambda x: x.features[:, 0] + coder.encode(x.features[:, :1]) @ change
    )
