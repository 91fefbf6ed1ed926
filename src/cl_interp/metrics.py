"""Metrics: what a checkpoint scores on each example. Forgetting is a fall in the mean score."""

from abc import ABC, abstractmethod

import torch
from jaxtyping import Float, Int
from torch import Tensor

Logits = Float[Tensor, "image output"]
Targets = Int[Tensor, " image"]
"""The right output for each example."""
Choices = Int[Tensor, " choice"]
"""The outputs among which the checkpoint chooses."""


def predict(logits: Logits, choices: Choices) -> Int[Tensor, " image"]:
    """The output with the largest logit among `choices`."""
    choices = choices.to(logits.device)
    return choices[logits[:, choices].argmax(1)]


def margin(logits: Logits, targets: Targets, choices: Choices) -> Float[Tensor, " image"]:
    """The right class's logit minus the strongest wrong one's among `choices`."""
    own = logits.gather(1, targets[:, None])[:, 0]
    if len(choices) == 1:
        return 0 * own
    others = logits[:, choices].masked_fill(choices == targets[:, None], -torch.inf)
    return own - others.max(1).values


class Metric(ABC):
    """Subclass it, and give an instance as a study's `metric`."""

    name: str
    """What the report calls the score."""
    unit: str
    """The unit of a change in it. With "points", scores are shares and show as percentages."""

    @abstractmethod
    def score(self, logits: Logits, targets: Targets, choices: Choices) -> Float[Tensor, " image"]:
        """Each example's score; higher is better. The account decomposes the fall in its mean."""

    def margin(self, logits: Logits, targets: Targets, choices: Choices) -> Float[Tensor, " image"]:
        """A differentiable stand-in for the score, whose fall is blamed on features."""
        return margin(logits, targets, choices)


class Accuracy(Metric):
    """1 if the largest logit is the right one, and 0 if not."""

    name, unit = "accuracy", "points"

    def score(self, logits: Logits, targets: Targets, choices: Choices) -> Float[Tensor, " image"]:
        """1 or 0."""
        return (predict(logits, choices) == targets).float()


class LogLikelihood(Metric):
    """The log of the probability that a softmax over the choices gives the right one."""

    name, unit = "log-likelihood", "nats"

    def score(self, logits: Logits, targets: Targets, choices: Choices) -> Float[Tensor, " image"]:
        """Minus the cross-entropy."""
        return logits.gather(1, targets[:, None])[:, 0] - logits[:, choices].logsumexp(1)

    def margin(self, logits: Logits, targets: Targets, choices: Choices) -> Float[Tensor, " image"]:
        """The score itself, which is differentiable."""
        return self.score(logits, targets, choices)


ACCURACY = Accuracy()
METRICS = {metric.name: metric for metric in (ACCURACY, LogLikelihood())}
"""The metrics that a study can name."""
