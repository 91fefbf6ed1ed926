"""Methods that pull the weights toward an anchor."""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from cl_interp.training.method import Learner, Method


class L2(Method):
    """Add `strength/2 · ‖θ‖²` to the loss."""

    def __init__(self, strength: float = 1e-3) -> None:
        self.strength = strength
        self._anchor: Tensor | float = 0.0
        self._importance: Tensor | float = 1.0

    def loss(self, learner: Learner, inputs: Tensor, targets: Tensor) -> Tensor:
        offset = _flat(learner.weights) - self._anchor
        penalty = self.strength / 2 * (self._importance * offset).dot(offset)
        return learner.loss(inputs, targets) + penalty


class L2Init(L2):
    """Add `strength/2 · ‖θ − θ₀‖²`, toward the initial weights (Kumar et al., 2023)."""

    def begin(self, learner: Learner) -> None:
        if learner.task == 0:
            self._anchor = _flat(learner.weights).detach()


class Ridge(L2):
    """Add `strength/2 · ‖θ − θ_start‖²` to the loss *summed* over a task, toward the weights with
    which it began. This is the training that the NTK forecast assumes."""

    def begin(self, learner: Learner) -> None:
        self._anchor = _flat(learner.weights).detach()
        self._importance = 1 / len(learner.inputs)


class EWC(L2):
    """Elastic weight consolidation (Kirkpatrick et al., 2017), in its online form: a pull toward
    the last task's weights, each in proportion to its Fisher information summed over old tasks."""

    def __init__(self, strength: float = 1000.0, images: int = 128) -> None:
        super().__init__(strength)
        self.images = images

    def begin(self, learner: Learner) -> None:
        if learner.task == 0:
            self._importance = 0.0
        self._anchor = _flat(learner.weights).detach()

    def end(self, learner: Learner) -> None:
        rows = torch.randperm(len(learner.inputs))[: self.images]
        self._importance = self._importance + fisher(learner, learner.inputs[rows])


def fisher(learner: Learner, inputs: Tensor) -> Float[Tensor, " weight"]:
    """The mean squared gradient of single images' losses, on targets drawn from the model."""
    total = torch.zeros_like(_flat(learner.weights))
    for image in inputs.split(1):
        logits = learner.logits(image)
        noise = torch.empty_like(logits)
        if learner.criterion == "squared":
            drawn = logits.detach() + noise.normal_()
        else:
            drawn = (learner.masked(logits.detach()) - noise.exponential_().log()).argmax(1)
        parts = torch.autograd.grad(
            learner.error(logits, drawn), learner.weights, materialize_grads=True
        )
        total += _flat(parts).square()
    return total / len(inputs)


def _flat(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat([part.reshape(-1) for part in parts])
