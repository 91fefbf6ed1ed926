"""A network reduced to its head and that head's inputs, on which damage is easy to plant."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import cl_interp


@dataclass(frozen=True)
class Split:
    """Images in order, as a network saw them."""

    features: Tensor
    """(image, checkpoint, width)"""
    label: Tensor
    fine: Tensor
    """The hidden truth: each image's fine class, which no network or dictionary is told."""

    def rows(self, chosen: Tensor | slice) -> "Split":
        """Some of the images."""
        return Split(self.features[chosen], self.label[chosen], self.fine[chosen])


@dataclass(frozen=True)
class Recording:
    """Task-incremental: task `t` has the next `classes` labels, and checkpoint `t` learned it."""

    train: Split
    test: Split
    weights: Tensor
    """(checkpoint, output, width)"""
    bias: Tensor
    classes: int

    @property
    def tasks(self) -> range:
        """As many as there are checkpoints."""
        return range(len(self.weights))

    def of_task(self, split: Split, task: int) -> Split:
        """One task's images."""
        return split.rows(split.label // self.classes == task)

    def with_later(
        self, change: Callable[[Split], Tensor], weight: Tensor | None = None
    ) -> "Recording":
        """Two tasks: the first checkpoint, and a later one whose features `change` gives. Its head
        is the first's, or has this `weight`."""

        def changed(split: Split) -> Split:
            features = torch.stack([split.features[:, 0], change(split)], 1)
            return replace(split, features=features).rows(split.label < 2 * self.classes)

        weights = torch.stack([self.weights[0], self.weights[0] if weight is None else weight])
        return replace(self, train=changed(self.train), test=changed(self.test), weights=weights)

    def study(self, **settings: Any) -> cl_interp.Study:
        """The study, with default settings but for the analyses and the check of the rebuild."""

        def task(number: int) -> cl_interp.Task:
            splits = (self.of_task(split, number) for split in (self.train, self.test))
            labels = range(number * self.classes, (number + 1) * self.classes)
            return cl_interp.Task(*(TensorDataset(x.features, x.label) for x in splits), labels)

        return cl_interp.Study(
            scenario="task",
            tasks=[task(number) for number in self.tasks],
            checkpoints=[Checkpoint(s, self.weights[s], self.bias) for s in self.tasks],
            analyses=[],
            check=False,
            **settings,
        )


class Checkpoint(nn.Module):
    """A linear head on its own part of inputs that hold every checkpoint's features."""

    def __init__(self, index: int, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.index, self.head = index, nn.Linear(weight.shape[1], len(weight))
        self.head.load_state_dict({"weight": weight, "bias": bias})

    def forward(self, features: Tensor) -> Tensor:
        """Logits."""
        return self.head(features[:, self.index])
