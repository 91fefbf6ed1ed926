"""Methods that train on mixtures of two images."""

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from cl_interp.training.method import Learner, Method


class Mixup(Method):
    """Zhang et al. (2018): mix two images and their targets in a ratio drawn from
    `Beta(concentration, concentration)`. With `same_class`, only images of one class are paired."""

    def __init__(self, concentration: float = 1.0, same_class: bool = False) -> None:
        self.concentration, self.same_class = concentration, same_class

    def loss(self, learner: Learner, inputs: Tensor, targets: Tensor) -> Tensor:
        return learner.loss(*self.mix(learner, inputs, targets))

    def mix(self, learner: Learner, inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """A batch of mixed images, and their soft targets."""
        scores = torch.rand(len(inputs), len(inputs), device=inputs.device).fill_diagonal_(0)
        scores = scores.where(self.may_pair(targets[:, None] == targets), -1)
        partners, shape = scores.argmax(1), inputs.new_full(targets.shape, self.concentration)
        ratios = torch.distributions.Beta(shape, shape, validate_args=False).sample()
        mixed = inputs[partners].lerp(inputs, ratios.view(-1, *[1] * (inputs.ndim - 1)))
        return mixed, self.goals(learner, targets, targets[partners], ratios)

    def may_pair(self, same_class: Bool[Tensor, "image image"]) -> Bool[Tensor, "image image"]:
        """Which images of a batch may be mixed, given which are of one class."""
        return same_class if self.same_class else torch.ones_like(same_class)

    def goals(
        self,
        learner: Learner,
        first: Int[Tensor, " image"],
        second: Int[Tensor, " image"],
        ratios: Float[Tensor, " image"],
    ) -> Float[Tensor, "image output"]:
        """The targets of mixtures that are `ratios` of the first class."""
        return learner.one_hot(second).lerp(learner.one_hot(first), ratios[:, None])


class GMixup(Mixup):
    """Generalised mixup (*The Dual Nature of Plasticity Loss in Deep Continual Learning*): a
    mixture within one class has its target raised by `α = M (½ − |m − ½|)`, which is our
    reconstruction. Cross-entropy starts from smoothed labels, and caps the target at 1."""

    def __init__(
        self,
        concentration: float = 1.0,
        same_class: bool = False,
        amplification: float = 0.2,
        smoothing: float = 0.1,
    ) -> None:
        super().__init__(concentration, same_class)
        self.amplification, self.smoothing = amplification, smoothing

    def goals(self, learner: Learner, first: Tensor, second: Tensor, ratios: Tensor) -> Tensor:
        mixed = super().goals(learner, first, second, ratios)
        alpha = (self.amplification * (0.5 - (ratios - 0.5).abs()) * (first == second))[:, None]
        if learner.criterion == "squared":
            return mixed * (1 + alpha)
        uniform = learner.allowed[learner.task] / learner.allowed[learner.task].sum()
        # Each unit of smoothing takes `1 − 1/K` from the class's own target; α gives it back.
        smoothing = self.smoothing - alpha / (1 - uniform.max()).clamp(min=1e-6)
        return mixed.lerp(uniform, smoothing.clamp(min=0))
