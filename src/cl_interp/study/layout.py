"""Which classes each task has, and which of the model's outputs stand for them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import torch
from jaxtyping import Float, Int
from torch import Tensor

from cl_interp.metrics import predict

Scenario = Literal["task", "class", "domain"]
Outputs = Literal["learned", "labels"] | tuple[int, ...]
Split = Literal["train", "test"]
SPLITS: tuple[Split, ...] = ("train", "test")


@dataclass(frozen=True)
class Layout:
    """A label is a class's number in the data; its target is the model's output for it."""

    scenario: Scenario
    classes: tuple[tuple[int, ...], ...]
    """Each task's labels, in the order learned."""
    names: dict[int, str]
    """The name of each label."""
    outputs: Outputs = "learned"
    checkpoint_tasks: Mapping[int, int] = field(default_factory=dict)
    """The task of each checkpoint whose id is not its task."""
    vocabulary: int = 0
    """A language model's number of outputs. It has no classes: a label is a token, and its own
    target."""

    @property
    def tasks(self) -> range:
        """Every task's index, which is also the id of its last checkpoint."""
        return range(len(self.classes))

    def task_of(self, checkpoint: int) -> int:
        """The task that a checkpoint was learning, or had just learned."""
        return self.checkpoint_tasks.get(checkpoint, checkpoint)

    @cached_property
    def _target_of(self) -> dict[int, int]:
        target: dict[int, int] = {}
        for labels in self.classes:
            for place, label in enumerate(labels):
                # Domains share their outputs, even where each has labels of its own.
                target.setdefault(label, place if self.scenario == "domain" else len(target))
        if self.outputs == "learned":
            return target
        if self.outputs == "labels":
            return {label: label for label in target}
        return {label: self.outputs[place] for label, place in target.items()}

    def columns(self, task: int) -> Int[Tensor, " column"]:
        """The outputs of this task's classes, in the order of `classes[task]`."""
        if self.vocabulary:
            return torch.arange(self.vocabulary)
        return self.targets(torch.tensor(self.classes[task]))

    def choices(self, task: int, checkpoint: int) -> Int[Tensor, " choice"]:
        """The outputs among which `checkpoint` chooses for this task's images, ascending."""
        if self.vocabulary:
            return self.columns(task)
        newest = max(task, self.task_of(checkpoint))
        among = [task] if self.scenario == "task" else range(newest + 1)
        return torch.cat([self.columns(other) for other in among]).unique()

    def targets(self, labels: Int[Tensor, " image"]) -> Int[Tensor, " image"]:
        """The right output for each label."""
        if self.vocabulary:
            return labels
        present, where = labels.unique(return_inverse=True)
        return torch.tensor([self._target_of[x] for x in present.tolist()], dtype=torch.long)[where]

    def predict(
        self, logits: Float[Tensor, "image output"], task: int, checkpoint: int
    ) -> Int[Tensor, " image"]:
        """The output that `checkpoint` picks for each of this task's images."""
        return predict(logits, self.choices(task, checkpoint))

    def class_names(self, task: int) -> list[str]:
        """The names of a task's classes."""
        return [self.names[label] for label in self.classes[task]]

    def label(self, target: int, task: int | None = None) -> int:
        """The label behind an output, taken from `task` where domains differ."""
        labels = [*(self.classes[task] if task is not None else ()), *self._target_of]
        return next(x for x in labels if self._target_of[x] == target)

    def name(self, target: int, task: int | None = None) -> str:
        """The name of that label."""
        return self.names[self.label(target, task)]
