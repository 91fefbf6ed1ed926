"""Studies whose activations are set by hand, so that the right answer is known."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from cl_interp import Study, Task

SITE = "site"
Split = tuple[Float[Tensor, "_row checkpoint *unit"], Int[Tensor, " _row"]]
"""Each example's activations at every checkpoint, and its label."""


class Given(nn.Module):
    """A checkpoint whose input holds every checkpoint's activations. It reads its own."""

    def __init__(self, checkpoint: int, tail: nn.Module) -> None:
        super().__init__()
        self.checkpoint, self.site, self.tail = checkpoint, nn.Identity(), tail

    def forward(self, inputs: Tensor) -> Tensor:
        """The tail's logits."""
        return self.tail(self.site(inputs[:, self.checkpoint]))


def given_study(
    train: Split,
    test: Split,
    classes: Sequence[Sequence[int]],
    tails: Sequence[nn.Module],
    **settings: Any,
) -> Study:
    """The study of checkpoints that have these activations at `SITE`, and these layers after it."""

    def part(split: Split, labels: Sequence[int]) -> TensorDataset:
        rows = torch.isin(split[1], torch.tensor(labels))
        return TensorDataset(split[0][rows], split[1][rows])

    return Study(
        tasks=[Task(part(train, x), part(test, x), list(x)) for x in classes],
        checkpoints=[Given(number, tail) for number, tail in enumerate(tails)],
        **{"analyses": (), "check": False, "depth": False} | settings,
    )


def linear_head(weight: Float[Tensor, "output width"], bias: Float[Tensor, " output"]) -> nn.Linear:
    """A layer with these weights."""
    head = nn.Linear(weight.shape[1], len(weight))
    head.load_state_dict({"weight": weight, "bias": bias})
    return head


TASKS, CLASSES, WIDTH, IMAGES, KEPT = 3, 4, 24, 60, 6


@dataclass(frozen=True)
class Gaussians:
    """Three class-incremental tasks of Gaussian classes, each along an axis of its own, under the
    best head. Nothing is forgotten but for what the fields plant."""

    kept: float = 1.0
    """What each further task leaves of an old class's mean."""
    biased: bool = False
    """The head favours the newest task."""
    turned: bool = False
    """Old classes' means move to unused axes, and the head does not follow."""
    anchored: bool = False
    """Old classes' means lie mostly in the span of the current ones."""
    shared: bool = False
    """All tasks use the same few axes."""
    collapsed: bool = False
    """The current classes, and the replayed images, are tighter; the latter lie further out."""
    skewed: bool = False
    """The noise is far larger along one direction."""
    draw: int = 0
    """Another number gives other noise."""

    def study(self, seed: int, **settings: Any) -> Study:
        """The checkpoints and data, with `KEPT` images of each old class replayed."""
        random = torch.Generator().manual_seed(1000 * self.draw + seed)
        labels = torch.arange(TASKS * CLASSES).repeat_interleave(IMAGES)
        replayed = torch.arange(len(labels)) % IMAGES < KEPT
        train, test = (
            torch.stack([self._activations(now, labels, x, random) for now in range(TASKS)], 1)
            for x in (replayed, torch.zeros_like(replayed))
        )
        classes = torch.arange(TASKS * CLASSES).view(TASKS, CLASSES).tolist()
        heads = [self._head(now) for now in range(TASKS)]
        study = given_study(
            (train, labels), (test, labels), classes, heads, scenario="class", seed=seed, **settings
        )
        kept = [study.examples(t, "train").ids[replayed[: CLASSES * IMAGES]] for t in range(TASKS)]
        return replace(
            study, replay=[[int(x) for ids in kept[:now] for x in ids] for now in range(TASKS)]
        )

    def _means(self, now: int, read: bool = False) -> Float[Tensor, "label width"]:
        """The class means at a checkpoint; or where its head `read`s them."""
        labels = torch.arange(TASKS * CLASSES)
        age, axes = (now - labels // CLASSES).clamp_min(0)[:, None], 3 * torch.eye(WIDTH)
        means = axes[labels]
        if self.shared:
            means = axes[labels % CLASSES] + 0.1 * means
        if self.anchored:
            means = means.where(
                age == 0, 0.6 * means + 0.8 * axes[now * CLASSES + labels % CLASSES]
            )
        if self.turned and not read:
            means = means.where(age == 0, axes[labels + TASKS * CLASSES])
        return means * self.kept**age

    def _activations(
        self, now: int, labels: Tensor, replayed: Tensor, random: torch.Generator
    ) -> Tensor:
        means, noise = self._means(now)[labels], torch.randn(len(labels), WIDTH, generator=random)
        if self.skewed:
            noise += 2 * torch.randn(len(labels), 1, generator=random) * torch.arange(WIDTH).cos()
        if self.collapsed:
            memorised = replayed & (labels // CLASSES < now)
            noise[memorised | (labels // CLASSES == now)] *= 0.3
            means[memorised] *= 1.5
        return means + noise

    def _head(self, now: int) -> nn.Linear:
        means = self._means(now, read=True)
        newest = torch.arange(len(means)) // CLASSES == now
        return linear_head(means, 15.0 * self.biased * newest - means.square().sum(1) / 2)
