"""Experience replay."""

import torch
from torch import Tensor

from cl_interp.training.loop import Learner, Method


class Replay(Method):
    """Keep `per_class` images of each class, and add as many old images to a batch as new ones."""

    def __init__(self, per_class: int) -> None:
        self.per_class = per_class
        self._buffer: dict[str, Tensor] = {}

    def begin(self, learner: Learner) -> None:
        if learner.task == 0:
            self._buffer = {}

    def loss(self, learner: Learner, inputs: Tensor, targets: Tensor) -> Tensor:
        if not self.replayed_count:
            return learner.cross_entropy(inputs, targets)
        old = self.draw(len(inputs))
        # One forward pass, so that BatchNorm sees old and new images together.
        return learner.cross_entropy(
            torch.cat([inputs, learner.augment(old["inputs"])]),
            torch.cat([targets, old["targets"]]),
            torch.cat([torch.full_like(targets, learner.task), old["tasks"]]),
        )

    def end(self, learner: Learner) -> None:
        order = torch.randperm(len(learner.targets)).to(learner.targets.device)
        classes = learner.targets[order]
        rows = torch.cat([order[classes == c][: self.per_class] for c in classes.unique()])
        kept = self.keep(learner, rows)
        self._buffer = {
            name: torch.cat([self._buffer[name], new]) if self._buffer else new
            for name, new in kept.items()
        }

    def keep(self, learner: Learner, rows: Tensor) -> dict[str, Tensor]:
        """What the buffer holds of these rows of the task just learned."""
        return {
            "inputs": learner.inputs[rows],
            "targets": learner.targets[rows],
            "tasks": torch.full_like(rows, learner.task),
            "ids": learner.ids.to(rows.device)[rows],
        }

    def draw(self, count: int) -> dict[str, Tensor]:
        """Random rows of the buffer."""
        rows = torch.randint(self.replayed_count, (count,), device=self._buffer["ids"].device)
        return {name: values[rows] for name, values in self._buffer.items()}

    @property
    def replayed_count(self) -> int:
        """How many rows the buffer holds."""
        return len(self._buffer.get("ids", ()))

    def replayed(self) -> list[int]:
        return self._buffer["ids"].tolist() if self._buffer else []
