"""Methods that hold the model near its former self, on the new task's images."""

import copy

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn.functional import kl_div

from cl_interp.errors import InputError
from cl_interp.models.heads import features_installer, find_head
from cl_interp.models.outputs import logits_of
from cl_interp.models.sites import FEATURES, Sites
from cl_interp.training.method import Learner, Method


class LwF(Method):
    """Learning without forgetting (Li and Hoiem, 2017). The new task's loss is among its own
    outputs, and each old task's softened probabilities are held near the former model's."""

    def __init__(self, strength: float = 1.0, temperature: float = 2.0) -> None:
        self.strength, self.temperature = strength, temperature

    def begin(self, learner: Learner) -> None:
        self._teacher = copy.deepcopy(learner.model).eval()
        *old, own = (learner.layout.columns(task).unique() for task in range(learner.task + 1))
        heads = sorted({tuple(columns.tolist()) for columns in old})
        self._heads = [learner.targets.new_tensor(columns) for columns in heads]
        self._own = torch.zeros_like(learner.allowed[0])
        self._own[own] = True

    def loss(self, learner: Learner, inputs: Tensor, targets: Tensor) -> Tensor:
        logits = learner.outputs(inputs)
        loss = learner.error(logits, targets, among=self._own)
        if not self._heads:
            return loss
        with torch.no_grad():
            former = logits_of(self._teacher(inputs))
        for columns in self._heads:
            now, then = (
                (x[:, columns] / self.temperature).log_softmax(1) for x in (logits, former)
            )
            loss = loss + self.strength * kl_div(now, then, reduction="batchmean", log_target=True)
        return loss


class FeatureDistillation(Method):
    """Hold a site's activations near the former model's. The penalty is `strength` times their
    squared change, over their variance in the batch."""

    def __init__(self, strength: float = 1.0, site: str = FEATURES) -> None:
        self.strength, self.site = strength, site

    def begin(self, learner: Learner) -> None:
        head = find_head(learner.model, learner.inputs[:4], learner.head_path)
        models = learner.model, copy.deepcopy(learner.model).eval()
        self._student, self._teacher = (Sites(x, features_installer(x, head)) for x in models)

    def loss(self, learner: Learner, inputs: Tensor, targets: Tensor) -> Tensor:
        logits, now = self._run(self._student, inputs)
        loss = learner.error(logits, targets)
        if learner.task == 0:
            return loss
        with torch.no_grad():
            _, then = self._run(self._teacher, inputs)
        variance = (then - then.mean(0)).square().sum().clamp_min(1e-4 * then.square().sum())
        return loss + self.strength * self.held(now - then).square().sum() / (variance + 1e-12)

    def held(self, change: Tensor) -> Tensor:
        """The part of the activations' change that is penalised."""
        return change

    def _run(self, sites: Sites, inputs: Tensor) -> tuple[Tensor, Tensor]:
        seen: list[Tensor] = []

        def keep(h: Tensor) -> Tensor:
            seen.append(h.clone())
            return h

        return logits_of(sites.run({self.site: keep}, inputs)), seen[0]


class HoldFeatures(FeatureDistillation):
    """Feature distillation within the span of some features' `directions`, such as
    `result.directions(task)[blamed, 0]`. All else is free to change. `channels` is the axis of the
    site's units: 1 for a convolutional map."""

    def __init__(
        self,
        directions: Float[Tensor, "feature width"],
        strength: float = 1.0,
        site: str = FEATURES,
        channels: int = -1,
    ) -> None:
        super().__init__(strength, site)
        if directions.ndim != 2 or not directions.isfinite().all() or not directions.any():
            raise InputError(
                "`directions` must be a (feature, width) tensor with at least one direction, such "
                f"as result.directions(task)[features, 0]; its shape is {tuple(directions.shape)}."
            )
        self.directions, self.channels = directions.detach(), channels
        unit = nn.functional.normalize(self.directions.float())
        _, lengths, axes = torch.linalg.svd(unit, full_matrices=False)
        self._axes = axes[lengths > 1e-4 * lengths[0]]

    def held(self, change: Tensor) -> Tensor:
        if change.shape[self.channels] != self._axes.shape[1]:
            raise InputError(
                f"The directions have width {self._axes.shape[1]}, but {self.site!r} has shape "
                f"{tuple(change.shape)}. Check `site` and `channels`."
            )
        return change.movedim(self.channels, -1) @ self._axes.to(change).T
