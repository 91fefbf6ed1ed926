"""Learning without forgetting."""

import copy

import torch
from torch import Tensor
from torch.nn.functional import kl_div

from cl_interp.models.outputs import logits_of
from cl_interp.training.method import Learner, Method


class LwF(Method):
    """Li and Hoiem (2017): on the new task's images, hold the old outputs' softened probabilities
    near those of the model as it was before this task."""

    def __init__(self, strength: float = 1.0, temperature: float = 2.0) -> None:
        self.strength, self.temperature = strength, temperature

    def begin(self, learner: Learner) -> None:
        self._teacher = copy.deepcopy(learner.model).eval()
        old = range(learner.task)
        heads = {tuple(learner.layout.choices(task, old[-1]).tolist()) for task in old}
        self._heads = [learner.targets.new_tensor(columns) for columns in sorted(heads)]

    def loss(self, learner: Learner, inputs: Tensor, targets: Tensor) -> Tensor:
        logits = learner.outputs(inputs)
        loss = learner.error(logits, targets)
        if not self._heads:
            return loss
        with torch.no_grad():
            former = logits_of(self._teacher(inputs))
        for columns in self._heads:
            now, then = (
                (x[:, columns] / self.temperature).log_softmax(1) for x in (logits, former)
            )
            divergence = kl_div(now, then, reduction="batchmean", log_target=True)
            loss = loss + self.strength * self.temperature**2 * divergence
        return loss
